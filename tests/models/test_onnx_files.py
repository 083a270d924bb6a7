"""ONNX files as people have them answer, once normalised and lowered, as ONNX Runtime does on the file itself."""

import copy

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import edge_tta
import graphs
from edge_tta.exporting import checks, trainable
from edge_tta.exporting.graphs import to_onnx
from edge_tta.exporting.lowering import lower
from edge_tta.models.inputs import describe
from edge_tta.models.onnx_files import normalise
from edge_tta.models.opening import OpenedModel

ARRAYS = {"w": (4, 3, 3, 3), "b": (4,), "u": (4, 4, 1, 1), "g": (4,), "h": (4,), "column": (4, 1, 1), "t": (4, 2, 3, 3)}


def parsed(text, opset=18, **arrays):
    return graphs.parsed(f"net {text}", opset, **ARRAYS, **arrays)


def opened(model):
    """The lowered model, checked, with a stand-in image and its answer to that."""
    file = normalise(copy.deepcopy(model), "m.onnx")
    traced = to_onnx(
        OpenedModel(file.proto, describe(None, **{**graphs.PIXELS, **file.preprocessing}), None, "net"), []
    )
    lowered = lower(traced.proto, traced.info, trainable.select(traced.parameters, None, ()))
    checks.check(lowered, traced)
    assert "onnx" not in {op.kind for op in lowered.graph.ops}
    return lowered, *graphs.frames(lowered.info), checks._predict(lowered)


def kinds(lowered):
    return [layer.kind for layer in lowered.info.layers]


def test_channels_last_in_and_out_with_bytes_as_input():
    model = parsed(
        """(uint8[N, 8, 10, 3] x) => (float[N, 6, 8, 4] y) {
        a = Cast<to=1>(x) c = Mul(a, k) d = Transpose<perm=[0, 3, 1, 2]>(c) e = Conv(d, w, b) f = Relu(e)
        i = Conv(f, u) j = Transpose<perm=[0, 2, 3, 1]>(i) y = Softmax(j) }""",
        k=np.float32(1 / 255),
    )
    lowered, batch, _, ours = opened(model)
    assert lowered.info.inputs[0].shape == (8, 10, 3)
    np.testing.assert_allclose(ours, graphs.run(model, batch["x"])[0].transpose(0, 3, 1, 2), atol=1e-5)


def test_float16_with_weights_in_constant_nodes_that_are_out_of_order():
    model = parsed(
        "(float16[1, 3, 8, 8] x) => (float16[1, 4, 6, 6] y) { a = Conv(x, w, b) c = Relu(a) y = Conv(c, u) }"
    )
    while model.graph.initializer:
        tensor = model.graph.initializer.pop()
        value = numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16))
        model.graph.node.append(helper.make_node("Constant", [], [tensor.name], value=value))
    lowered, _, image, ours = opened(model)
    np.testing.assert_allclose(ours, graphs.run(model, image.astype(np.float16))[0], atol=2e-2)
    assert kinds(lowered) == ["conv", "batch_norm", "conv"]


def test_a_fixed_batch_with_its_size_among_the_constants():
    model = parsed(
        """(float[6, 3, 8, 8] x) => (float[6, 148] y) {
        a = Conv(x, w) c = Reshape(a, rows) d = Softmax(c) e = Reshape(d, flat) y = Concat<axis=1>(e, token) }""",
        rows=[24, 36],
        flat=[6, -1],
        token=np.ones((6, 4), np.float32),
    )
    *_, image, ours = opened(model)
    np.testing.assert_allclose(ours, graphs.run(model, image.repeat(6, axis=0))[0][:1], atol=1e-5)


def test_a_batch_whose_frames_mix_is_refused():
    model = parsed("(float[2, 3, 8, 8] x) => (float[2, 4, 6, 6] y) { a = Conv(x, w) y = Softmax<axis=0>(a) }")
    with pytest.raises(edge_tta.InputError, match=r"saved for 2 frames.*batch of 1"):
        normalise(model, "m.onnx")


LAYER_NORM = """a = Conv(x, w) r = Transpose<perm=[0, 2, 3, 1]>(a) m = ReduceMean<axes=[-1]>(r) d = Sub(r, m)
    p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, eps)
    s = Sqrt(e) n = Div(d, s) o = Mul(g, n) z = Add(o, h)"""
GROUP_NORM = """a = Conv(x, w) r = Reshape(a, groups) n = InstanceNormalization(r, ones, zeros) s = Shape(a)
    o = Reshape(n, s) p = Mul(o, column) z = Add(p, column)"""
OLD = """a = Conv(x, w) c = Clip<min=0.0, max=1.0>(a) d = Pad<pads=[0, 0, 1, 1, 0, 0, 0, 2]>(c)
    e = Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(d) f = Slice<starts=[1], ends=[9], axes=[2]>(e) z = Softmax<axis=2>(f)"""
SAME = "a = Conv(x, w) c = SpaceToDepth<blocksize=2>(a) d = DepthToSpace<blocksize=2>(c) z = ConvTranspose<{}>(d, t)"
UNPOOL = """a = Conv(x, w) c, i = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(a) d = Conv(c, u)
    z = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(d, i)"""
FOLDED = ["conv", "batch_norm"]


@pytest.mark.parametrize(
    ("body", "opset", "layers"),
    [
        (LAYER_NORM, 11, ["conv", "layer_norm"]),
        (GROUP_NORM, 13, ["conv", "group_norm"]),
        (OLD, 7, FOLDED),
        (SAME.format('auto_pad="SAME_UPPER", strides=[2, 2]'), 13, [*FOLDED, "conv"]),
        (SAME.format('auto_pad="SAME_LOWER", strides=[2, 1]'), 13, [*FOLDED, "conv"]),
        (SAME.format("output_shape=[12, 11], strides=[2, 2]"), 13, [*FOLDED, "conv"]),
        (UNPOOL, 12, [*FOLDED, "conv"]),
    ],
    ids=["layer norm", "group norm", "opset 7", "same upper", "same lower", "output shape", "unpool"],
)
def test_what_other_exporters_write(body, opset, layers):
    constants = {"two": np.float32(2), "eps": np.float32(1e-3), "groups": [0, 2, -1]}
    constants |= {"ones": graphs.floats(1, 1), "zeros": graphs.floats(0, 0)}
    model = parsed(f"(float[1, 3, 8, 8] x) => (float[1, N] y) {{ {body} y = Flatten(z) }}", opset, **constants)
    lowered, _, image, ours = opened(model)
    np.testing.assert_allclose(ours, graphs.run(model, image)[0], atol=1e-4)
    assert kinds(lowered) == layers


def test_a_frozen_norm_is_folded_into_its_convolution_across_a_transpose():
    model = parsed("""(float[1, 3, 6, 6] x) => (float[1, 64] y) { a = Conv(x, w) c = Mul(column, a)
        d = Transpose<perm=[0, 2, 3, 1]>(c) e = Sub(d, g) f = Mul(e, h) i = Add(f, column) y = Flatten(i) }""")
    lowered, _, image, ours = opened(model)
    np.testing.assert_allclose(ours, graphs.run(model, image)[0], atol=1e-5)
    assert [op.kind for op in lowered.graph.ops][:4] == ["pixels", "conv", "norm", "sum"]  # the last is by row
    assert len(lowered.graph.ops) <= 5


def test_a_class_id_beside_the_scores_is_left_out():
    text = (
        "(float[1, 3, 3, 3] x) => (int64[1] i, float[1, 4] y) { a = Conv(x, w) y = Flatten(a) i = ArgMax<axis=1>(y) }"
    )
    assert opened(parsed(text))[0].info.outputs["logits"] == (4,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[1, 3] x) => (uint8[1, 3] y) { y = QuantizeLinear(x, b) }", "already quantised.*--precision int8"),
        ("(int64[1, 3] x) => (float[1, 3] y) { y = Cast<to=1>(x) }", "'x' of m.onnx is int64"),
    ],
)
def test_what_cannot_be_used_is_refused_with_the_mend(text, message):
    with pytest.raises(edge_tta.InputError, match=message):
        normalise(parsed(text), "m.onnx")


def test_an_empty_file_is_refused():
    with pytest.raises(edge_tta.InputError, match="holds no ONNX model"):
        normalise(onnx.ModelProto(), "m.onnx")


def test_the_owner_of_a_file_is_not_sent_to_wrap():
    text = "(float[1, 3, 8, 8] x) => (float[1, 4, 6, 6] y) { a = Conv(x, w) c = CumSum(a, axis) y = Conv(c, u) }"
    with pytest.raises(edge_tta.InputError, match=r"CumSum \(node 'c'\) has no gradient rule") as raised:
        opened(parsed(text, axis=3))
    assert "wrap" not in str(raised.value)


@pytest.mark.parametrize("side", ["8", "H"])
def test_a_squeeze_that_was_written_as_a_branch(side):
    model = parsed(
        f"""(float[N, 3, {side}, {side}] x) => (float[N, ?, ?] y) {{ a = Conv(x, w) c = Relu(a) d = Conv(c, one)
        s = Shape(d) n = Gather(s, axis) is_one = Equal(n, axis)
        y = If(is_one) <then_branch = yes () => (float[N, ?, ?] p) {{ p = Squeeze(d, axis) }},
                        else_branch = no () => (float[N, ?, ?, ?] q) {{ q = Identity(d) }}> }}""",
        one=(1, 4, 1, 1),
        axis=np.array([1]),
    )
    file = normalise(copy.deepcopy(model), "m.onnx")
    image = np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
    assert "If" not in {node.op_type for node in file.proto.graph.node}
    np.testing.assert_array_equal(graphs.run(file.proto, image)[0], graphs.run(model, image)[0])


@pytest.mark.parametrize(
    "ending", ["e = Identity(d) i = ArgMax<axis=1", "e = Transpose<perm=[0, 2, 3, 1]>(d) i = ArgMax<axis=3"]
)
def test_a_segmenter_that_gives_only_its_mask(ending):
    model = parsed(
        f"""(float[1, 3, 8, 8] x) => (uint8[1, 6, 6] y) {{ a = Conv(x, w) c = Relu(a) d = Conv(c, u)
        {ending}, keepdims=0>(e) y = Cast<to=2>(i) }}"""
    )
    _, _, image, ours = opened(model)
    np.testing.assert_array_equal(ours.argmax(axis=1), graphs.run(model, image)[0])


def test_layer_norms_that_share_their_tensors_each_adapt():
    def norm(x, scale, shift, y):
        return f"""{y}m = ReduceMean<axes=[-1]>({x}) {y}c = Sub({x}, {y}m) {y}p = Pow({y}c, two)
        {y}v = ReduceMean<axes=[-1]>({y}p) {y}e = Add({y}v, eps) {y}s = Sqrt({y}e) {y}d = Div({y}c, {y}s)
        {y}g = Mul({y}d, {scale}) {y} = Add({y}g, {shift}) """

    body = "g2 = Identity(g) h2 = Identity(h) a = Conv(x, w) " + norm("a", "g", "h", "c") + norm("c", "g2", "h2", "y")
    constants = {"two": np.float32(2), "eps": np.float32(1e-3)}
    lowered = opened(parsed(f"(float[1, 3, 6, 6] x) => (float[1, 4, 4, 4] y) {{ {body} }}", 13, **constants))[0]
    assert [parameter.name for parameter in lowered.info.parameters] == ["g", "h", "g2", "h2"]
