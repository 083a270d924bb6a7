"""A script for the Python that has onnxruntime-training, which is 3.11 at the latest and has no edge-tta.

It turns `forward.onnx` and `names.json`, in the working folder, into the training artifacts.
"""

import json
import sys
from pathlib import Path

import onnx
from onnxruntime.training import artifacts

if __name__ == "__main__":
    names = json.loads(Path("names.json").read_text())
    try:
        artifacts.generate_artifacts(onnx.load("forward.onnx"), optimizer=artifacts.OptimType.SGD, **names)
    except Exception as error:
        Path("refusal.txt").write_text(str(error).strip().rpartition("was false. ")[2], "utf-8")
        sys.exit(1)
