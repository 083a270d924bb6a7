"""Channels last, as Keras and TensorFlow Lite have them, becomes channels first. The transposes cost nothing later."""

import onnx
from onnx import helper

from .editing import Editor, attribute, extents, fed

_TO_FIRST, _TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [new if name == old else name for name in names]


def _channels_first(value: onnx.ValueInfoProto) -> None:
    shape = value.type.tensor_type.shape
    shape.CopyFrom(onnx.TensorShapeProto(dim=[shape.dim[axis] for axis in _TO_FIRST]))


def _ends_channels_last(editor: Editor, name: str) -> bool | None:
    """A convolution's output has its channels first, so the last transpose after one decides. None if neither does."""
    while name in editor.makers:
        node = editor.makers[name]
        if node.op_type in ("Conv", "ConvTranspose", "Transpose"):
            return attribute(node, "perm") == _TO_LAST
        if node.op_type == "Reshape":
            break
        name = next((each for each in node.input if each and editor.source(each) not in editor.stored), "")
    return None


def to_channels_first(graph: onnx.GraphProto) -> None:
    """For images, and for outputs that are maps."""
    editor, images = Editor(graph), [(value, extents(value)) for value in fed(graph)]
    inputs = [value for value, shape in images if len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)]
    maps = [(value, _ends_channels_last(editor, value.name)) for value in graph.output if len(extents(value)) == 4]
    for value in inputs:
        _rename(graph, value.name, inner := f"{value.name}.channels_last")
        graph.node.insert(0, helper.make_node("Transpose", [value.name], [inner], perm=_TO_LAST))
        _channels_first(value)
    for value, is_last in maps:
        if is_last or (is_last is None and inputs):
            _rename(graph, value.name, inner := f"{value.name}.channels_last")
            graph.node.append(helper.make_node("Transpose", [inner], [value.name], perm=_TO_FIRST))
            _channels_first(value)
