"""The streams and model files that the contenders share. What is already in the folder is used again."""

import importlib.util
import itertools
import math
import shutil
import subprocess
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

import edge_tta
from edge_tta.evaluation import orders, shifts
from edge_tta.io import sources, tables
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.info import Input

from .contenders import letterbox, normaliser

SPEC, HD = Input("image", (224, 224, 3)), (720, 1280, 3)
SHUFFLED_FRAMES, VIDEO_FRAMES, CLIP_FRAMES, HD_FRAMES = 512, 1280, 3000, 100


class Stream(NamedTuple):
    stream: str  # raw frames; a video whose decoding is timed; or a clip whose decoding is not
    file: str
    shape: tuple[int, int, int]


def _shots(data, order, frames):
    dataset = tables.read_dataset(data / "imagenet/labels.csv", tuple(map(str, range(1000))))
    labels = np.asarray(dataset.labels)
    for shot in orders.ORDERS[order](np.arange(len(labels)), labels, frames, np.random.default_rng(8)):
        yield sources.read_image(dataset.files[shot.item], SPEC), shot.frames


def _once(path, write):
    """A file appears only when it is whole."""
    if not path.exists():
        write(partial := path.with_name("partial-" + path.name))
        partial.rename(path)
    return str(path)


def _encode(path, pictures, width, height):
    with av.open(path, "w") as file:
        track = file.add_stream("libx264", 25, {"preset": "veryfast"}, width=width, height=height)
        for index, picture in enumerate(pictures):
            picture.pts, picture.time_base = index, Fraction(1, 25)
            file.mux(track.encode(picture))
        file.mux(track.encode())


def shuffled(data, folder):
    """Different images under Gaussian noise of severity 3."""

    def write(path):
        shots = enumerate(_shots(data, "shuffled", SHUFFLED_FRAMES))
        np.stack([shifts.apply("gaussian_noise", pixels, 3, index) for index, (pixels, _) in shots]).tofile(path)

    return Stream("raw", _once(folder / "shuffled.raw", write), SPEC.shape)


def video(data, folder):
    """About 32 slowly panning shots in fog of severity 5, as 640x480 H.264."""

    def pictures():
        for index, (pixels, frames) in enumerate(_shots(data, "video", VIDEO_FRAMES)):
            scene = np.asarray(Image.fromarray(shifts.apply("fog", pixels, 5, index)).resize((520, 520)))
            scene = np.pad(scene, [(0, 0), (80, 80), (0, 0)], "reflect")
            yield from (
                av.VideoFrame.from_ndarray(scene[at : at + 480, at : at + 640].copy()) for at in np.arange(frames) // 2
            )

    return Stream("video", _once(folder / "video.mp4", lambda path: _encode(path, pictures(), 640, 480)), SPEC.shape)


def clip(data, folder):
    """A fixed camera's 720p H.264, played to and fro: a third clear, a third in fog of severity 5, a third clear."""

    def pictures():
        with av.open(data / "detection/pets/pets.avi") as source:
            frames = itertools.islice(source.decode(video=0), CLIP_FRAMES // 6)
            clear = [picture.to_ndarray(format="rgb24")[100:532] for picture in frames]
        for part in (clear, [shifts.apply("fog", pixels, 5) for pixels in clear], clear):
            yield from (
                av.VideoFrame.from_ndarray(pixels).reformat(1280, 720, "yuv420p") for pixels in part + part[::-1]
            )

    return Stream("clip", _once(folder / "clip.mp4", lambda path: _encode(path, pictures(), 1280, 720)), HD)


def hd_frames(data, folder):
    """The clip's first frames, decoded."""

    def write(path):
        with av.open(clip(data, folder).file) as source:
            frames = itertools.islice(source.decode(video=0), HD_FRAMES)
            np.stack([picture.to_ndarray(format="rgb24") for picture in frames]).tofile(path)

    return Stream("raw", _once(folder / "hd.raw", write), HD)


def square_frames(data, folder):
    """The middle of the same frames, which leaves a letterbox no bars."""

    def write(path):
        np.fromfile(hd_frames(data, folder).file, np.uint8).reshape(-1, *HD)[::4, :, 280:1000].tofile(path)

    return Stream("raw", _once(folder / "square.raw", write), (720, 720, 3))


def _for_onnx_runtime(folder, path, inputs, detects):
    import onnxruntime
    from onnxruntime import quantization

    name = onnxruntime.InferenceSession(folder / "fp32.onnx").get_inputs()[0].name

    class Reader(quantization.CalibrationDataReader):
        batches = ({name: each} for each in inputs)

        def get_next(self):
            return next(self.batches, None)

    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    kinds = ["Conv"] if detects else None  # pixels and probabilities in one output cannot share a range
    quantization.quantize_static(
        folder / "fp32.onnx", path, Reader(), per_channel=True, op_types_to_quantize=kinds, **types
    )


def _for_openvino(folder, inputs, detects, transformer):
    import nncf
    import openvino as ov

    model = ov.convert_model(folder / "fp32.onnx", input=[list(inputs[0].shape)])
    ov.save_model(model, folder / "fp32.xml", compress_to_fp16=False)
    body = set()  # a detector's decoding of boxes, after its last real convolutions, stays in float32
    for op in reversed(model.get_ordered_ops()):
        if op.get_friendly_name() in body or (op.get_type_name() == "Convolution" and op.get_output_shape(0)[1] > 1):
            body.update([op.get_friendly_name(), *(each.get_node().get_friendly_name() for each in op.input_values())])
    rest = [op.get_friendly_name() for op in model.get_ops() if detects and op.get_friendly_name() not in body]
    model = nncf.quantize(
        model,
        nncf.Dataset(inputs),
        subset_size=len(inputs),
        preset=nncf.QuantizationPreset.MIXED if detects else None,
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        ignored_scope=nncf.IgnoredScope(names=rest, validate=False),
    )
    ov.save_model(model, folder / "int8.xml", compress_to_fp16=False)


def _for_ncnn(folder, shape):
    program = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
    command = [program, "fp32.onnx", f"inputshape={list(shape)}".replace(" ", ""), "fp16=0"]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)


def model_files(source, folder, stream):
    """Exports for every contender, with the peers' int8 calibrated on the stream itself. Returns what jobs need."""
    folder.mkdir(exist_ok=True)
    for precision in ("fp32", "int8"):
        if not (folder / f"{precision}.etta").exists():
            edge_tta.export(source, folder / f"{precision}.etta", precision=precision)
    info = Bundle(folder / "int8.etta").info
    found = {
        "folder": str(folder),
        "mean": info.inputs[0].mean,
        "std": info.inputs[0].std,
        "detects": info.task == "detect",
    }
    if not (folder / "int8.xml").exists():
        if found["detects"]:
            shutil.copyfile(source, folder / "fp32.onnx")
        elif not (folder / "fp32.onnx").exists():
            edge_tta.export(source, folder / "fp32.onnx", format="onnx")
        frames = np.fromfile(stream.file, np.uint8, 16 * math.prod(stream.shape)).reshape(-1, *stream.shape)
        inputs = [normaliser(found)((letterbox(frame) if found["detects"] else frame)[None]) for frame in frames]
        _once(folder / "int8.onnx", lambda path: _for_onnx_runtime(folder, path, inputs, found["detects"]))
        _for_ncnn(folder, inputs[0].shape)
        _for_openvino(folder, inputs, found["detects"], transformer=not info.batch_norms)
    return found


def cpuid_mask(folder):
    source = Path(__file__).with_name("cpuid_mask.c")
    return _once(
        folder / "cpuid_mask.so",
        lambda path: subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True),
    )
