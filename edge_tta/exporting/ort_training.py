"""The artifacts that ONNX Runtime's on-device training API loads."""

import json
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxscript.optimizer
from onnx import helper, numpy_helper

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array

from ..methods import preparation
from ..models.onnx_files.editing import live_nodes
from ..models.opening import OpenedModel
from . import trainable
from .formats import IR_VERSION, OPSET, batch_norms
from .graphs import drop_final_activation, logits_of, to_onnx

log = logging.getLogger("edge_tta")
_SET_UP = (
    "--format ort-training needs onnxruntime-training, which has no build for a Python after 3.11. Install it in an "
    "environment of its own, as docs/export.md shows, and set EDGE_TTA_ORT_PYTHON to that environment's python"
)


def _add_entropy(graph: onnx.GraphProto) -> str:
    """Makes the mean entropy of the logits the first output, and returns the name of the logits."""
    drop_final_activation(graph)
    logits = logits_of(graph)
    dims = logits.type.tensor_type.shape.dim
    axes: Array = np.array([-1], np.int64)
    graph.initializer.append(numpy_helper.from_array(axes, "entropy.axes"))
    # Its LogSoftmax has a gradient along the last axis only; and it mistakes an idle Transpose for a real one.
    move = {"op_type": "Transpose", "perm": [0, *range(2, len(dims)), 1]} if len(dims) > 2 else {"op_type": "Identity"}
    graph.node.extend(
        [
            helper.make_node(inputs=[logits.name], outputs=["entropy.logits"], **move),
            helper.make_node("LogSoftmax", ["entropy.logits"], ["entropy.log"], axis=-1),
            helper.make_node("Exp", ["entropy.log"], ["entropy.p"]),
            helper.make_node("Mul", ["entropy.p", "entropy.log"], ["entropy.terms"]),
            helper.make_node("ReduceSum", ["entropy.terms", "entropy.axes"], ["entropy.sums"]),
            helper.make_node("ReduceMean", ["entropy.sums"], ["entropy.mean"], keepdims=0),
            helper.make_node("Neg", ["entropy.mean"], ["entropy"]),
        ]
    )
    graph.output.insert(0, helper.make_tensor_value_info("entropy", onnx.TensorProto.FLOAT, []))
    return logits.name


def _generate(python: str, folder: Path) -> None:
    script = Path(__file__).with_name("ort_artifacts.py")
    done = subprocess.run([python, "-I", script], cwd=folder, capture_output=True, text=True, errors="replace")
    if (folder / "refusal.txt").exists():
        reason = (folder / "refusal.txt").read_text("utf-8")
        raise InputError(f"onnxruntime-training cannot differentiate this model: {reason}. Export a bundle")
    if done.returncode:
        raise InputError(f"{_SET_UP}. {python} said: {done.stderr.strip().rpartition('\n')[2]}")


def _mend_artifacts(folder: Path) -> None:
    """As generated, two of the files do not load."""
    optimiser = onnx.load(folder / "optimizer_model.onnx")
    optimiser.ir_version = IR_VERSION  # it is stamped with the installed onnx's, which may be too new
    onnx.save(optimiser, folder / "optimizer_model.onnx")
    evaluation = onnx.load(folder / "eval_model.onnx")
    for node in evaluation.graph.node:
        if node.op_type == "BatchNormalization":  # training mode is switched off, but its outputs are left on
            del node.output[1:]
    onnx.save(evaluation, folder / "eval_model.onnx")


def write(
    source: OpenedModel, path: str | os.PathLike[str], choices: str | Sequence[str] | None, prepare: Sequence[str]
) -> None:
    """`path` is a folder. The training model uses batch statistics, and returns the entropy and the logits."""
    if not (python := shutil.which(os.environ.get("EDGE_TTA_ORT_PYTHON", ""))):
        raise InputError(_SET_UP)
    if os.path.exists(path) and not os.path.isdir(path):
        raise InputError(f"--format ort-training writes a folder, and {path} is a file. Choose another name")
    traced = to_onnx(source, prepare, opset=OPSET, any_batch=True)
    chosen = trainable.select(traced.parameters, choices, preparation.extra_trainable(prepare))
    proto = traced.proto
    proto.graph.input.extend(  # as inputs, they are safe from folding
        helper.make_tensor_value_info(each.name, onnx.TensorProto.FLOAT, each.shape) for each in chosen.values()
    )
    onnxscript.optimizer.fold_constants(proto, onnx_shape_inference=True)
    graph = proto.graph
    for node in batch_norms(graph):
        kept = [attribute for attribute in node.attribute if attribute.name != "training_mode"]
        node.ClearField("attribute")
        node.attribute.extend([*kept, helper.make_attribute("training_mode", 1)])
    for node in (*batch_norms(graph), *(node for node in graph.node if node.op_type == "LayerNormalization")):
        node.output[1:] = [f"{node.output[0]}.{key}" for key in ("mean", "spread")]  # its gradients read these
    logits, nodes = _add_entropy(graph), live_nodes(graph)
    read = {name for node in nodes for name in node.input}
    inputs = [value for value in graph.input if value.name not in chosen]
    lean = helper.make_graph(nodes, graph.name, inputs, graph.output, [t for t in graph.initializer if t.name in read])
    frozen = [t.name for t in lean.initializer if t.name not in chosen and t.data_type == t.FLOAT and t.dims]
    names = {
        "requires_grad": [name for name in chosen if name in read],
        "frozen_params": frozen,
        "loss_input_names": ["entropy"],
        "additional_output_names": [logits],
    }
    # The library writes scratch files into its working folder, and may fail halfway.
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        folder = Path(scratch)
        onnx.save(
            helper.make_model(lean, opset_imports=proto.opset_import, ir_version=IR_VERSION), folder / "forward.onnx"
        )
        (folder / "names.json").write_text(json.dumps(names))
        _generate(os.path.abspath(python), folder)
        _mend_artifacts(folder)
        target.mkdir(exist_ok=True)
        for name in ("checkpoint", "training_model.onnx", "eval_model.onnx", "optimizer_model.onnx"):
            os.replace(folder / name, target / name)
    log.info("wrote the training artifacts to %s", os.fspath(path))
