"""The streams and model files that the contenders share. What is already in the folder is used again."""

import os
import subprocess
import sys

import av
import numpy as np
from contenders import normaliser
from PIL import Image

import edge_tta
from edge_tta.evaluation import orders, shifts
from edge_tta.io import sources, tables
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.info import Input

SPEC = Input("image", (224, 224, 3))
SHUFFLED_FRAMES, VIDEO_FRAMES = 3200, 2560


def _shots(data, order, frames):
    dataset = tables.read_dataset(data, tuple(map(str, range(1000))))
    labels = np.asarray(dataset.labels)
    for shot in orders.ORDERS[order](np.arange(len(labels)), labels, frames, np.random.default_rng(8)):
        yield sources.read_image(dataset.files[shot.item], SPEC), labels[shot.item], shot.frames


def shuffled(data, folder):
    """Different images under Gaussian noise of severity 3, as raw frames. Returns the file and the labels."""
    path, answers = folder / "shuffled.raw", folder / "shuffled.npy"
    if not answers.exists():
        labels = []
        with path.open("wb") as file:
            for index, (pixels, label, _) in enumerate(_shots(data, "shuffled", SHUFFLED_FRAMES)):
                file.write(shifts.apply("gaussian_noise", pixels, 3, index).tobytes())
                labels.append(label)
        np.save(answers, labels)
    return path, np.load(answers)


def video(data, folder):
    """About 64 slowly panning shots in fog of severity 5, as 640x480 H.264."""
    path, answers = folder / "video.mp4", folder / "video.npy"
    if not answers.exists():
        labels = []
        with av.open(path, "w") as file:
            track = file.add_stream("libx264", 25, {"preset": "veryfast"}, width=640, height=480)
            for index, (pixels, label, frames) in enumerate(_shots(data, "video", VIDEO_FRAMES)):
                scene = np.asarray(Image.fromarray(shifts.apply("fog", pixels, 5, index)).resize((520, 520)))
                scene = np.pad(scene, [(0, 0), (80, 80), (0, 0)], "reflect")
                for at in np.arange(frames) // 2:
                    file.mux(track.encode(av.VideoFrame.from_ndarray(scene[at : at + 480, at : at + 640].copy())))
                labels += [label] * frames
            file.mux(track.encode())
        np.save(answers, labels)
    return path, np.load(answers)


def _quantise(folder, frames, normalise):
    """ONNX Runtime's own static quantisation, calibrated on the shifted stream, which is its best case."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = ({"image": normalise(frame[None])} for frame in frames)

        def get_next(self):
            return next(self.batches, None)

    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(folder / "fp32.onnx", folder / "int8.onnx", Reader(), per_channel=True, **types)


def model_files(model, folder, stream, ort_training):
    """Returns the model's normalisation."""
    folder.mkdir(exist_ok=True)
    for precision in ("fp32", "int8"):
        if not (folder / f"{precision}.etta").exists():
            edge_tta.export(f"timm:{model}", folder / f"{precision}.etta", precision=precision)
    spec = Bundle(folder / "fp32.etta").info.inputs[0]
    normalisation = {"mean": spec.mean, "std": spec.std}
    if not (folder / "int8.onnx").exists():
        edge_tta.export(f"timm:{model}", folder / "fp32.onnx", format="onnx")
        frames = np.fromfile(stream, np.uint8, 16 * SPEC.frame_bytes).reshape(-1, *SPEC.shape)
        _quantise(folder, frames, normaliser(normalisation))
    if ort_training and not (folder / "training").exists():
        command = [sys.executable, "-m", "edge_tta", "export", f"timm:{model}", "--format", "ort-training"]
        environment = {**os.environ, "PYTHONPATH": ort_training}
        subprocess.run([*command, "-o", folder / "training"], env=environment, capture_output=True, check=False)
    return normalisation
