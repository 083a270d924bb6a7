"""Small ONNX files, written out in full so that no exporter has to run."""

import re

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from edge_tta.models.inputs import examples, normalised

PIXELS = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.25, 0.3)}


def parsed(text, opset=18, seed=0, **arrays):
    """`text` is a graph in ONNX's syntax. A tuple among `arrays` is the shape of random weights."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')
    rng = np.random.default_rng(seed)
    for name, value in arrays.items():
        if isinstance(value, tuple):
            value = (rng.standard_normal(value) * (2 / np.prod(value[1:] or 20)) ** 0.5).astype(np.float32)
        if re.search(rf"\b{name}\b", text):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def folded(seed=0, ending="Identity"):
    """A classifier with no norms: two convolutions, a squeeze-and-excite gate and a convolutional head."""
    text = f"""net (float[1, 3, 16, 16] image) => (float[1, 5] scores) {{
        a = Conv<pads=[1, 1, 1, 1]>(image, stem, stem_bias)
        b = Relu(a)
        c = Conv<strides=[2, 2]>(b, down, down_bias)
        d = Sigmoid(c)
        e = Mul(c, d)
        pooled = GlobalAveragePool(e)
        f = Conv(pooled, gate)
        g = Sigmoid(f)
        h = Mul(e, g)
        i = Conv(h, head)
        j = GlobalAveragePool(i)
        k = Flatten(j)
        scores = {ending}(k)
    }}"""
    shapes = {"stem": (8, 3, 3, 3), "down": (12, 8, 3, 3), "gate": (12, 12, 1, 1), "head": (5, 12, 1, 1)}
    return parsed(text, seed=seed, stem_bias=(8,), down_bias=(12,), **shapes)


def saved(model, path):
    onnx.save(model, path)
    return path


def run(model, *inputs, outputs=None):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(outputs, dict(zip((each.name for each in session.get_inputs()), inputs, strict=True)))


def frames(info, count=1):
    """Stand-in frames as an engine takes them, and as a channels-first model does."""
    batch = examples(info.inputs, count)
    return batch, normalised(info.inputs, batch)[0]


def floats(*values):
    return np.array(values, np.float32)
