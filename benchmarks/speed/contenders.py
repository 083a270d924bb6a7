"""edge-tta and the runtimes that serve a frozen model, each at its best settings.

A builder returns a function from a batch of uint8 frames to a list of class numbers, or of counts of boxes. It imports
only what it needs, so that the process's peak is the contender's own.
"""

import itertools
import math
from pathlib import Path

import numpy as np

SIDE, THRESHOLD, IOU = 640, 0.25, 0.45  # of detectors


def normaliser(job):
    mean, std = (np.float32(job[key])[:, None, None] for key in ("mean", "std"))
    factor, term = 1 / (255 * std), -mean / std
    return lambda frames: np.ascontiguousarray(frames.transpose(0, 3, 1, 2)) * factor + term


def ours(job):
    import edge_tta
    from edge_tta_runtime.native import BUILD

    assert job["isa"] in (BUILD, "native"), f"the {BUILD} kernels were loaded"
    options = {"batch_size": job["batch"]} if job["method"] in ("tent", "eata") else {}
    bundle = Path(job["folder"]) / f"{job['precision']}.etta"
    adapter = edge_tta.load(bundle, job["method"], threads=job["threads"], **options)

    def answer(frames):
        return [len(adapter(frames[0]).boxes)] if job["detects"] else adapter(frames).class_id.tolist()

    answer.notes = lambda: {"updates": adapter.report()["updates"]}
    return answer


def letterbox(frame):
    import cv2

    gain = SIDE / max(frame.shape[:2])
    height, width = (round(side * gain) for side in frame.shape[:2])
    top, left = (SIDE - height) // 2, (SIDE - width) // 2
    bars = top, SIDE - height - top, left, SIDE - width - left
    return cv2.copyMakeBorder(cv2.resize(frame, (width, height)), *bars, cv2.BORDER_CONSTANT, value=(114,) * 3)


def _count_boxes(output):
    """From YOLOv5's rows of box, objectness and classes, or YOLOv8's columns of box and classes."""
    import cv2

    if len(output) > output.shape[1]:
        rows = output[output[:, 4] > THRESHOLD]
        scores = rows[:, 5:] * rows[:, 4:5]
    else:
        rows = output[:, output[4:].max(axis=0) > THRESHOLD].T
        scores = rows[:, 4:]
    boxes = np.concatenate([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]], axis=1)
    return len(cv2.dnn.NMSBoxesBatched(boxes, scores.max(axis=1), scores.argmax(axis=1), THRESHOLD, IOU))


def _served(job, network):
    """Puts what the model's users put around `network`, which takes one uint8 frame at the model's size."""
    if not job["detects"]:
        return lambda frames: [int(network(frames[0]).argmax())]
    import cv2

    cv2.setNumThreads(1)  # its own workers would fight the runtime's for the cores
    return lambda frames: [_count_boxes(network(letterbox(frames[0])).squeeze())]


def onnx_runtime(job):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    # Idle threads would otherwise spin on while the decoder, or the next contender, needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(Path(job["folder"]) / f"{job['precision']}.onnx", options)
    name, normalise = session.get_inputs()[0].name, normaliser(job)
    return _served(job, lambda frame: session.run(None, {name: normalise(frame[None])})[0])


def openvino(job):
    import openvino as ov

    core = ov.Core()
    steps = ov.preprocess.PrePostProcessor(core.read_model(Path(job["folder"]) / f"{job['precision']}.xml"))
    steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    steps.input().model().set_layout(ov.Layout("NCHW"))
    mean, std = ([255 * value for value in job[key]] for key in ("mean", "std"))
    steps.input().preprocess().convert_element_type(ov.Type.f32).mean(mean).scale(std)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job["threads"],
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = core.compile_model(steps.build(), "CPU", settings).create_infer_request()
    return _served(job, lambda frame: request.infer(frame[None], share_inputs=True, share_outputs=True)[0])


def ncnn(job):
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = job["threads"], False
    stem = Path(job["folder"]) / "fp32.ncnn"
    if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
        raise RuntimeError(f"ncnn cannot load {stem}")
    mean, factor = [255 * value for value in job["mean"]], [1 / (255 * value) for value in job["std"]]

    def network(frame):
        image = ncnn.Mat.from_pixels(frame, ncnn.Mat.PixelType.PIXEL_RGB, *frame.shape[1::-1])
        image.substract_mean_normalize(mean, factor)
        with net.create_extractor() as extractor:
            extractor.input("in0", image)
            return np.asarray(extractor.extract("out0")[1])

    return _served(job, network)


def batches(job):
    if job["stream"] == "video":
        from edge_tta.io.sources import open_source
        from edge_tta.io.sources.reader import Reader
        from edge_tta_runtime.info import Input

        yield from (frame.pixels[None] for frame in Reader(open_source(job["file"], Input("image", job["shape"]))))
    elif job["stream"] == "clip":
        import av

        with av.open(job["file"]) as clip:
            yield from (picture.to_ndarray(format="rgb24")[None] for picture in clip.decode(video=0))
    else:
        with open(job["file"], "rb") as file:
            size = job["batch"] * math.prod(job["shape"])
            for index in itertools.cycle(range(Path(job["file"]).stat().st_size // size)):
                file.seek(index * size)
                yield np.fromfile(file, np.uint8, size).reshape(-1, *job["shape"])
