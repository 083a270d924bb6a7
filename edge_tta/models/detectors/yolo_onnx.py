"""Finds the raw heads in a YOLO's ONNX graph, and cuts off what comes after them.

Exporters write the same decoding in many ways, so no pattern of nodes is looked for. The last convolutions are fed with
random numbers instead, and a head is taken as known once our decoding of those gives what the graph's own does.
"""

import ast
import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.graph.segments import open_session
from edge_tta_runtime.info import Array

from ...tasks.detection.heads import HEADS, corners
from ...tasks.prediction import sigmoid
from ..found import Found
from ..onnx_files import editing
from . import yolo

log = logging.getLogger("edge_tta")
_FLOAT = onnx.TensorProto.FLOAT
_MOVES = ("Transpose", "Reshape", "Cast", "Identity")
_TOLERANCE = 5e-3  # of the input's side, or of a score: a float16 file has its constants rounded


class _Reading(NamedTuple):
    """One way to read the last convolutions."""

    levels: list[list[str]]  # finest first: for each, the values that lie side by side in a row
    width: int
    options: dict[str, Any]


def _metadata(model: onnx.ModelProto) -> dict[str, Any]:
    """Ultralytics writes each value as Python would print it."""

    def parsed(text: str) -> Any:
        try:
            return ast.literal_eval(text)
        except ValueError, SyntaxError, MemoryError, RecursionError:
            return text

    return {entry.key: parsed(entry.value) for entry in model.metadata_props}


def _selects(node: onnx.NodeProto) -> bool:
    """Whether it suppresses boxes, as ONNX's own operator or as a compiler's plug-in."""
    return node.op_type == "NonMaxSuppression" or "nms" in node.op_type.lower()


def _last_convolutions(graph: onnx.GraphProto) -> list[str]:
    """The outputs of the convolutions that lead to no other. One that only averages a softmax is part of decoding."""
    latest: dict[str, frozenset[str]] = {}
    softmaxes: set[str] = set()
    convolutions: list[str] = []
    inner: set[str] = set()
    for node in graph.node:
        before = frozenset().union(*(latest.get(name, ()) for name in editing.reads(node)))
        if node.op_type == "Softmax" or (node.op_type in _MOVES and node.input[0] in softmaxes):
            softmaxes.update(node.output)
        if node.op_type == "Conv" and node.input[0] not in softmaxes:
            convolutions.append(node.output[0])
            inner, before = inner | before, frozenset(node.output)
        if node.op_type != "Shape":
            latest.update(dict.fromkeys(node.output, before))
    return [name for name in convolutions if name not in inner]


def _ending_in(model: onnx.ModelProto, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
    """`model` is used up."""
    model.graph.ClearField("output")
    model.graph.output.extend(outputs)
    editing.prune(model.graph)
    domains = {"", "ai.onnx", *(node.domain for node in model.graph.node)}  # not that of a plug-in for NMS
    editing.keep_only(model.opset_import, [opset.domain in domains for opset in model.opset_import])
    return model


def _run(model: onnx.ModelProto, wanted: Sequence[str], given: Mapping[str, Array]) -> dict[str, Array]:
    """`given` may hold values from within the graph, in place of what it would compute."""
    part = copy.deepcopy(model)
    editing.keep_only(part.graph.node, [given.keys().isdisjoint(node.output) for node in part.graph.node])
    part.graph.ClearField("input")
    part.graph.input.extend(helper.make_tensor_value_info(name, _FLOAT, x.shape) for name, x in given.items())
    part = _ending_in(part, [onnx.ValueInfoProto(name=name) for name in wanted])
    return dict(zip(wanted, open_session(part.SerializeToString()).run(None, given), strict=True))


def _decoded(model: onnx.ModelProto, heads: Iterable[str]) -> list[str]:
    """The values that may hold decoded candidates: what is joined after the heads, before any choice among boxes."""
    after, found, outputs = set(heads), [], {value.name for value in model.graph.output}
    chosen: set[str] = set()
    for node in model.graph.node:
        if _selects(node) or node.op_type in ("TopK", "NonZero", "If", "Loop") or chosen.intersection(node.input):
            chosen.update(node.output)
        elif after.intersection(node.input) and node.op_type != "Shape":
            after.update(node.output)
            found += [name for name in node.output if node.op_type == "Concat" or name in outputs]
    return found


def _rows(maps: Sequence[Array], width: int) -> Array:
    return np.concatenate([each[0] for each in maps]).transpose(1, 2, 0).reshape(-1, width)


def _readings(heads: Mapping[str, Array], size: Sequence[int], table: Array) -> Iterator[tuple[_Reading, Array]]:
    """Each reading that the shapes allow, with `table`, the graph's own candidates, in that reading's order."""
    grids = sorted({x.shape[2:] for x in heads.values()}, reverse=True)
    levels = [[name for name, x in heads.items() if x.shape[2:] == grid] for grid in grids]
    common = {"grids": [list(grid) for grid in grids], "strides": [round(size[0] / grid[0]) for grid in grids]}
    cells, (count, width) = [lines * columns for lines, columns in grids], table.shape
    if {len(level) for level in levels} == {2} and count == sum(cells):
        # Which of a pair is the box cannot be told from its size: there may be 4 classes, or 64.
        for pairs in itertools.product(*((level, level[::-1]) for level in levels)):
            (box, classes), *others = {tuple(heads[name].shape[1] for name in pair) for pair in pairs}
            if not others and box % 4 == 0 and width == 4 + classes:
                options = {"head": "anchor-free", **common, "bins": box // 4, "nms": True}
                yield _Reading(list(pairs), box + classes, options), table
    depths = [heads[level[0]].shape[1] / width for level in levels]
    if (
        len(heads) == len(levels)
        and width > 5
        and all(map(float.is_integer, depths))
        and count == np.dot(depths, cells)
    ):
        parts = np.split(table, np.cumsum(np.multiply(depths, cells), dtype=int)[:-1])
        parts = [part.reshape(-1, n, width).swapaxes(0, 1) for part, n in zip(parts, cells, strict=True)]
        anchors = []
        for (name,), part in zip(levels, parts, strict=True):
            growth = np.square(2 * sigmoid(_rows([heads[name]], width).reshape(part.shape)[..., 2:4]))
            anchors.append(np.median(part[..., 2:4] / growth, axis=0).astype(float).round(4).tolist())
        reading = _Reading(levels, width, {"head": "anchored", **common, "anchors": anchors})
        yield reading, np.concatenate([part.reshape(-1, width) for part in parts])


def _agrees(reading: _Reading, heads: Mapping[str, Array], size: tuple[int, int], table: Array) -> bool:
    logits = np.concatenate([_rows([heads[name] for name in level], reading.width) for level in reading.levels])
    head = HEADS[reading.options["head"]](size, len(logits), reading.options)
    boxes = head.boxes(head.code(logits[:, : head.box_values]), np.arange(len(logits)))
    forms = table[:, :4], corners(table[:, :2], table[:, 2:4])
    return np.allclose(sigmoid(logits[:, head.box_values :]), table[:, 4:], atol=_TOLERANCE) and any(
        np.allclose(boxes, form, rtol=_TOLERANCE, atol=0.5) for form in forms
    )


def _recognise(model: onnx.ModelProto, image: Mapping[str, Array], heads: Mapping[str, Array]) -> _Reading | None:
    wanted, rng = _decoded(model, heads), np.random.default_rng(0)
    heads = {name: rng.standard_normal(x.shape, np.float32) for name, x in heads.items()}
    size = next(iter(image.values())).shape[2:]
    values = _run(model, wanted, {**image, **heads}).values() if wanted else ()
    for table in (each for x in values if x.ndim == 3 and x.size for each in (x[0], x[0].T)):
        for reading, ordered in _readings(heads, size, table):
            if _agrees(reading, heads, size, ordered):
                return reading
    return None


def _cut(model: onnx.ModelProto, reading: _Reading) -> onnx.ModelProto:
    model = _ending_in(model, [onnx.ValueInfoProto(name=name) for level in reading.levels for name in level])
    model.graph.initializer.append(numpy_helper.from_array(np.array([0, -1, reading.width], np.int64), "logits.shape"))
    nodes = []
    parts = [f"logits.{index}" for index in range(len(reading.levels))]
    for part, level in zip(parts, reading.levels, strict=True):
        nodes += [
            helper.make_node("Concat", level, [f"{part}.map"], axis=1),
            helper.make_node("Transpose", [f"{part}.map"], [f"{part}.cells"], perm=[0, 2, 3, 1]),
            helper.make_node("Reshape", [f"{part}.cells", "logits.shape"], [part]),
        ]
    model.graph.node.extend([*nodes, helper.make_node("Concat", parts, ["logits"], axis=1)])
    model = _ending_in(model, [helper.make_tensor_value_info("logits", _FLOAT, [None, None, reading.width])])
    return onnx.shape_inference.infer_shapes(model)


def _unknown(graph: onnx.GraphProto, heads: Mapping[str, Array]) -> InputError:
    if any(map(_selects, graph.node)):
        return InputError(
            "the graph has NMS inside, and no YOLO head before it at which it could be cut off. Save the model without "
            f"NMS, and {yolo.OWN_DECODER}"
        )
    shapes = ", ".join("x".join(map(str, x.shape[1:])) for x in heads.values())
    return InputError(
        f"the model looks like a detector, but its last convolutions ({shapes}) are not followed by the decoding of "
        "YOLOv5, YOLOv8 or a later YOLO, with boxes and classes alone. Save it with that decoding, or "
        f"{yolo.OWN_DECODER}. If it is no detector, give its --task"
    )


def find(model: onnx.ModelProto, size: Any, asked: bool) -> Found | None:
    """`model` is normalised, and is used up if it is a YOLO. `asked` says that the caller calls it a detector."""
    graph, metadata = model.graph, _metadata(model)
    if "stride" in metadata:
        yolo.refuse_other_tasks(metadata.get("task"))
    inputs, kinds = editing.fed(graph), {node.op_type for node in graph.node}
    shape = editing.extents(inputs[0]) if len(inputs) == 1 else []
    suppresses, names = any(map(_selects, graph.node)), _last_convolutions(graph)
    sure = asked or suppresses or metadata.get("task") == "detect"
    tabular = any(len(editing.extents(value)) == 3 for value in graph.output)
    if len(shape) != 4 or not names or not (sure or tabular or "TopK" in kinds or len(graph.output) > 1):
        if suppresses:
            raise _unknown(graph, {})
        return None

    size = yolo.sides(shape[2:] if all(shape[2:]) else size or metadata.get("imgsz"))
    if isinstance(metadata.get("stride"), int) and metadata["stride"] > 0 and not all(shape[2:]):
        yolo.check_size(size, metadata["stride"])
    image = {inputs[0].name: np.zeros((1, shape[1] or 3, *size), np.float32)}
    try:
        heads = _run(model, names, image)
        reading = _recognise(model, image, heads) if all(x.ndim == 4 for x in heads.values()) else None
    except Exception as error:  # ONNX Runtime's errors have no common base
        if not sure:
            return None  # the export's own checks will say what is wrong with it
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the model fails on an image of {size[0]}x{size[1]}: {reason}. Check it, and --size"
        ) from error
    if reading is None:
        grids = {x.shape[2:] for x in heads.values()}
        if sure or (len(grids) > 1 and (1, 1) not in grids):
            raise _unknown(graph, heads)
        return None
    if suppresses:
        log.info("cut off the NMS in the graph; --threshold and --iou of `edge-tta run` take the place of its settings")
    elif "nms" in reading.options:
        reading.options["nms"] = "TopK" not in kinds and metadata.get("end2end") is not True
    return yolo.found(_cut(model, reading), size, shape[1] or 3, metadata.get("names"), reading.options)
