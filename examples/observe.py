"""ONNX Runtime serves every frame, while edge-tta learns from one in five.

edge-tta export yolov5n.onnx -o people.etta --precision int8
edge-tta export yolov5n.onnx -o people.live.onnx --format onnx-live
python observe.py people.etta people.live.onnx gate.mp4
"""

import sys

import numpy as np
import onnxruntime

import edge_tta
from edge_tta.io.sources import open_source

bundle, live, place = sys.argv[1:]
providers = [name for name in onnxruntime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
session = onnxruntime.InferenceSession(live, providers=providers)

with edge_tta.load(bundle, memory="256MiB") as adapter:
    spec = adapter.info.inputs[0]
    for frame in open_source(place, spec):  # or your own capture and preprocessing
        images = np.float32((frame.pixels / 255 - spec.mean) / spec.std).transpose(2, 0, 1)[None]
        outputs = session.run(None, {session.get_inputs()[0].name: images, "values": adapter.values})
        if frame.number % 5 == 0:
            adapter.observe(frame.fitted)  # returns at once
        print(frame.number, outputs[0].shape)  # decode them as you did before
