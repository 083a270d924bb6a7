"""YOLOv5n through the real `edge-tta export` and `run`, beside ONNX Runtime with OpenCV's letterbox and NMS.

    python -m benchmarks.accuracy.detection DATA WORK boxes     the same boxes on pets.avi?
    python -m benchmarks.accuracy.detection DATA WORK ap        AP50 on coco, voc and fog, by pycocotools
    python -m benchmarks.accuracy.detection DATA WORK memory    gradient steps on 1080p H.264, and the process's peak

DATA holds yolov5n.onnx, yolov5n.pt, pets/, coco/, voc/ and fog/. Bundles and clips are made in WORK, once.
It needs opencv-python-headless and pycocotools.
"""

import argparse
import ast
import contextlib
import io
import itertools
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import av
import cv2
import numpy as np
import onnxruntime
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.memory.ceilings import LAUNCHER
from edge_tta.tasks.detection.boxes import overlaps, pairs
from edge_tta_runtime.sizes import MIB

SIDE, IOU, MOST = 640, 0.45, 300
EDGE_TTA = [sys.executable, "-m", "edge_tta"]
VOC_NAMES = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
# The command line, in a process that cannot import what a device does not have.
WITHOUT_LIBRARIES = (
    "import sys, runpy; sys.modules.update(torch=None, onnx=None, onnxruntime=None); "
    "runpy.run_module('edge_tta', run_name='__main__')"
)


class Reference:
    """The file as its users run it. Detections have the form of edge-tta's records."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.names = ast.literal_eval(self.session.get_modelmeta().custom_metadata_map["names"])

    def __call__(self, bgr, threshold):
        size = np.array(bgr.shape[1::-1])
        inner = np.round(size * SIDE / size.max()).astype(int)
        (left, top), canvas = (SIDE - inner) // 2, np.full((SIDE, SIDE, 3), 114, np.uint8)
        canvas[top : top + inner[1], left : left + inner[0]] = cv2.resize(bgr, inner)
        rows = self.session.run(None, {"images": cv2.dnn.blobFromImage(canvas, 1 / 255, swapRB=True)})[0][0]
        rows = rows[rows[:, 4] > threshold]
        scores, classes = rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1)
        starts = rows[:, :2] - rows[:, 2:4] / 2
        kept = cv2.dnn.NMSBoxesBatched(np.hstack([starts, rows[:, 2:4]]), scores, classes, threshold, IOU)[:MOST]
        ends = (np.stack([starts, starts + rows[:, 2:4]], axis=1) - [left, top]) * size / inner
        boxes = ends.clip(0, size).reshape(-1, 4).tolist()
        return [
            {"box": boxes[n], "class_id": classes[n], "label": self.names[classes[n]], "confidence": float(scores[n])}
            for n in kept
        ]


def bundle(data, work, suffix, precision):
    path = work / f"yolov5n.{suffix}.{precision}.etta"
    if not path.exists():
        options = ["--precision", precision, "-o", path, "--quiet"]
        subprocess.run([*EDGE_TTA, "export", data / f"yolov5n.{suffix}", *options], check=True)
    return path


def records(path, source, *options):
    command = [*EDGE_TTA, "run", path, source, "--method=frozen", "--threads=1", "--quiet", *options]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def arrays(detections):
    boxes = np.array([each["box"] for each in detections]).reshape(-1, 4)
    return boxes, np.array([each["class_id"] for each in detections]), np.array([x["confidence"] for x in detections])


def frames(path):
    capture = cv2.VideoCapture(str(path))
    while (read := capture.read())[0]:
        yield read[1]


def boxes(data, work):
    reference, clip, stride = Reference(data / "yolov5n.onnx"), data / "pets/pets.avi", 5
    theirs = [arrays(reference(frame, 0.25)) for frame in itertools.islice(frames(clip), 0, None, stride)]
    for precision in ("fp32", "int8"):
        ours = records(bundle(data, work, "onnx", precision), clip, f"--stride={stride}")
        ours, ious, gaps = [arrays(record["detections"]) for record in ours], [], []
        for (one, ids, scores), (other, other_ids, other_scores) in zip(theirs, ours, strict=True):
            for first, second in pairs(one, ids, other, other_ids):
                ious.append(overlaps(one[first, None], other[second, None]).item())
                gaps.append(abs(scores[first] - other_scores[second]))
        counts = [sum(len(frame[0]) for frame in each) for each in (theirs, ours)]
        print(
            f"{precision}: {len(ours)} frames, {counts[0]} boxes of ONNX Runtime, {counts[1]} of ours, "
            f"{len(ious)} paired; their median IoU {np.median(ious):.3f}, mean difference of scores {np.mean(gaps):.4f}"
        )


def voc_labels(folder):
    """In COCO's form. A difficult object counts neither as found nor as missed, like a crowd."""
    images, annotations, names = [], [], {}
    for number, path in enumerate(sorted((folder / "Annotations").glob("*.xml"))):
        images.append({"id": number, "file_name": f"{path.stem}.jpg"})
        for thing in ElementTree.parse(path).findall("object"):
            left, top, right, bottom = (
                float(thing.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")
            )
            name, box = thing.findtext("name"), [left - 1, top - 1, right - left + 1, bottom - top + 1]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": names.setdefault(VOC_NAMES.get(name, name), len(names)),
                    "bbox": box,
                    "area": box[2] * box[3],
                    "iscrowd": int(thing.findtext("difficult", "0")),
                }
            )
    categories = [{"id": number, "name": name} for name, number in names.items()]
    return {"images": images, "annotations": annotations, "categories": categories}


def ap50(labels, detections):
    """`detections` are by file name."""
    classes, results = {each["name"]: each["id"] for each in labels["categories"]}, []
    for image in labels["images"]:
        for each in (each for each in detections[image["file_name"]] if each["label"] in classes):
            left, top, right, bottom = each["box"]
            place = {"image_id": image["id"], "bbox": [left, top, right - left, bottom - top]}
            results.append({**place, "category_id": classes[each["label"]], "score": each["confidence"]})
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}, **labels}
        truth.createIndex()
        scoring = COCOeval(truth, truth.loadRes(results), "bbox")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return 100 * scoring.stats[1]


def ap(data, work):
    reference = Reference(data / "yolov5n.onnx")
    for name in ("coco", "voc", "fog"):
        folder = data / name / ("JPEGImages" if name == "voc" else "images")
        labels = voc_labels(data / name) if name == "voc" else json.loads((data / name / "instances.json").read_text())
        found = {path.name: reference(cv2.imread(str(path)), 0.001) for path in folder.iterdir()}
        print(f"{name}: ONNX Runtime {ap50(labels, found):.2f}", end="", flush=True)
        for suffix, precision in itertools.product(("onnx", "pt"), ("fp32", "int8")):
            lines = records(bundle(data, work, suffix, precision), folder, "--threshold=0.001")
            found = {Path(line["file"]).name: line["detections"] for line in lines}
            print(f", .{suffix} {precision} {ap50(labels, found):.2f}", end="", flush=True)
        print()


def foggy_clip(data, path, clear=150, foggy=350):
    """pets.avi at 1080p. After the clear frames a simulated haze sets in at once."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 10, {"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = 1920, 1080
        for index, frame in enumerate(itertools.islice(frames(data / "pets/pets.avi"), clear + foggy)):
            frame = frame if index < clear else cv2.convertScaleAbs(cv2.GaussianBlur(frame, (0, 0), 2), None, 0.15, 160)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(cv2.resize(frame, (1920, 1080)), "bgr24")))
        file.mux(stream.encode())


def memory(data, work):
    clip, report = work / "pets-fog-1080p.mp4", work / "report.json"
    if not clip.exists():
        foggy_clip(data, clip)
    for method in ("auto", "tent"):
        command = [sys.executable, "-c", WITHOUT_LIBRARIES, "run", bundle(data, work, "onnx", "int8"), clip, "--quiet"]
        command += [f"--method={method}", "--memory=192MiB", "--threads=2", f"--report={report}", "--output=/dev/null"]
        command += ["--max-frames=40"] * (method == "tent")
        peak = int(subprocess.check_output([sys.executable, "-S", "-c", LAUNCHER, *command]))
        said = json.loads(report.read_text())
        print(f"{method}: peak {peak / MIB:.0f} MiB, {said['updates']} updates; {said['plan']['summary']}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("part", choices=["boxes", "ap", "memory"])
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    cv2.setNumThreads(1)
    globals()[given.part](given.data, given.work)
