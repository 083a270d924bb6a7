"""A tiny YOLO-shaped ONNX file that really finds red and blue squares, and scenes to show it. It needs no PyTorch.

Its weights are set by hand. They measure colour against grey, so low contrast hides the squares from it.
"""

import numpy as np
import onnx
from onnx import helper

import edge_tta
import graphs

SIZE, SIDE = (64, 96), 16  # the input's height and width, and a square's side in its pixels
NAMES = ("red", "blue")
COLOURS = ((220, 60, 60), (60, 60, 220))
STRIDES = (8, 16)
ANCHORS = (((SIDE, SIDE), (10, 30)), ((40, 24), (30, 61)))  # only the first one ever answers
BINS = {"v5": None, "v8": 8, "v10": 8, "v26": 1}  # v10 and v26 end in TopK; unlike trained ones, they repeat boxes
_GAIN = 8  # of a feature where its colour fills the cell: enough for SiLU to pass it as it is

_BODY = """
    a0 = Conv<strides=[2, 2]>(images, stem, stem_bias)  a1 = Sigmoid(a0)  a = Mul(a0, a1)
    b0 = Conv<strides=[4, 4]>(a, fine, fine_bias)  b1 = Sigmoid(b0)  map0 = Mul(b0, b1)
    c0 = Conv<strides=[2, 2]>(map0, coarse, coarse_bias)  c1 = Sigmoid(c0)  map1 = Mul(c0, c1)
"""
_ANCHORED = """
    raw# = Conv<pads=[1, 1, 1, 1]>(map#, head#, head_bias#)
    split# = Reshape(raw#, split_shape#)  cells# = Transpose<perm=[0, 1, 3, 4, 2]>(split#)  s# = Sigmoid(cells#)
    xy#, wh#, scores# = Split<axis=4>(s#, parts)
    xy2# = Mul(xy#, two)  place# = Add(xy2#, grid#)  centre# = Mul(place#, stride#)
    wh2# = Mul(wh#, two)  wh4# = Mul(wh2#, wh2#)  size# = Mul(wh4#, anchors#)
    row# = Concat<axis=4>(centre#, size#, scores#)  rows# = Reshape(row#, rows_shape)
"""
_ANCHOR_FREE = """
    box# = Conv<pads=[1, 1, 1, 1]>(map#, boxes#, boxes_bias#)  flat_box# = Reshape(box#, flat)
    class# = Conv<pads=[1, 1, 1, 1]>(map#, classes#, classes_bias#)  flat_class# = Reshape(class#, flat)
"""
_MEANS = """
    sides = Reshape(boxes, sides_shape)  bins = Transpose<perm=[0, 2, 1, 3]>(sides)  shares = Softmax<axis=1>(bins)
    means = Conv(shares, steps)  distances = Reshape(means, distances_shape)
"""
_DISTANCES = """
    logits = Concat<axis=2>(flat_class0, flat_class1)  scores = Sigmoid(logits)
    before, after = Split<axis=1>(distances, halves)  first = Sub(centres, before)  last = Add(centres, after)
    both = Add(first, last)  middle = Div(both, two)  span = Sub(last, first)
    in_cells = Concat<axis=1>(FORM)  in_pixels = Mul(in_cells, strides)  decoded = Concat<axis=1>(in_pixels, scores)
"""
_BEST = """
    top = ReduceMax<axes=[1], keepdims=0>(scores)  best, places = TopK(top, most)  chosen = Squeeze(places, zero)
    kept = Gather<axis=2>(decoded, chosen)  output0 = Transpose<perm=[0, 2, 1]>(kept)
"""


def _weights(rng, shape):
    return 0.01 * rng.standard_normal(shape, np.float32), np.zeros(shape[0], np.float32)


def _body(rng):
    """Channels 0 and 1 of the fine map are how much of a cell is red, and how much blue."""
    found = {}
    for name, shape in {"stem": (8, 3, 2, 2), "fine": (8, 8, 4, 4), "coarse": (8, 8, 2, 2)}.items():
        found[name], found[f"{name}_bias"] = _weights(rng, shape)
    found["stem"][:2] = (np.array([[1, -1, 0], [0, -1, 1]]) * _GAIN / 4 * 255 / 160)[..., None, None]
    found["stem"][2:] *= 30
    found["fine"][:2] = np.eye(2, 8)[..., None, None] / 16
    return found


def _probes():
    """Kernels for each colour's area in cells, and for how far right and down of the cell the square's centre lies."""
    colours = np.eye(2, 8)[..., None, None] * np.ones((3, 3)) / _GAIN
    right = colours.sum(axis=0) * np.array([-1, 0, 1]) / 4
    return colours, np.stack([right, right.swapaxes(1, 2)])


def _anchored(rng, grids):
    (colours, offsets), width = _probes(), 5 + len(NAMES)
    found = {"parts": np.array([2, 2, width - 4]), "rows_shape": np.array([0, -1, width])}
    for level, (lines, columns) in enumerate(grids):
        weights, bias = _weights(rng, (2 * width, 8, 3, 3))
        bias[4::width] = -9
        if level == 0:
            weights[:width] = [*2.2 * offsets, *0 * offsets, 5 * colours.sum(axis=0), *2 * colours]
            bias[4:width] = -16, -4, -4
        grid = np.stack(np.meshgrid(np.arange(columns), np.arange(lines)), axis=-1) - 0.5
        each = {"head": weights, "head_bias": bias, "split_shape": np.array([0, 2, width, lines, columns])}
        each |= {"grid": np.float32(grid), "anchors": np.float32(ANCHORS[level]).reshape(2, 1, 1, 2)}
        found |= {f"{name}{level}": value for name, value in {**each, "stride": np.float32(STRIDES[level])}.items()}
    levels = "".join(_ANCHORED.replace("#", str(level)) for level in range(2))
    return f"{levels} output0 = Concat<axis=1>(rows0, rows1)", found


def _anchor_free(rng, grids, bins, best_only):
    (colours, offsets), steps, found = _probes(), np.arange(bins, dtype=np.float32), {}
    for level in range(2):
        found[f"boxes{level}"], found[f"boxes_bias{level}"] = _weights(rng, (4 * bins, 8, 3, 3))
        found[f"classes{level}"], found[f"classes_bias{level}"] = _weights(rng, (len(NAMES), 8, 3, 3))
    # A side lies one cell from the square's centre. Logits of k d - k k / 2 make a bell round the distance d.
    slopes, biases = (np.ones(1), np.ones(1)) if bins == 1 else (4 * steps, 4 * (steps - steps**2 / 2))
    found["boxes0"][:] = np.einsum("k,s...->sk...", slopes, np.concatenate([-offsets, offsets])).reshape(-1, 8, 3, 3)
    found["boxes_bias0"][:] = np.tile(biases, 4)
    found["classes0"][:], found["classes_bias0"][:], found["classes_bias1"][:] = 5 * colours, -16, -9
    centres = [np.indices(grid)[::-1].reshape(2, -1) + 0.5 for grid in grids]
    found["centres"] = np.concatenate(centres, axis=1, dtype=np.float32)
    found["strides"] = np.repeat(np.float32(STRIDES), [each.shape[1] for each in centres])
    found |= {"flat": np.array([0, 0, -1]), "halves": np.array([2, 2]), "steps": steps.reshape(1, -1, 1, 1)}
    found |= {"sides_shape": np.array([0, 4, bins, -1]), "distances_shape": np.array([0, 4, -1])}
    found |= {"most": np.array([20]), "zero": np.array([0])}
    text = "".join(_ANCHOR_FREE.replace("#", str(level)) for level in range(2))
    text += "boxes = Concat<axis=2>(flat_box0, flat_box1)" + (_MEANS if bins > 1 else " distances = Identity(boxes)")
    text += _DISTANCES.replace("FORM", "first, last" if best_only else "middle, span")
    return text + (_BEST if best_only else "output0 = Identity(decoded)"), found


def model(kind="v5", size=SIZE):
    """As Ultralytics saves one: norms folded, decoding inside, and the class names in its metadata."""
    rng, grids = np.random.default_rng(0), [(size[0] // stride, size[1] // stride) for stride in STRIDES]
    text, arrays = _anchored(rng, grids) if kind == "v5" else _anchor_free(rng, grids, BINS[kind], kind != "v8")
    text = f"yolo (float[1, 3, {size[0]}, {size[1]}] images) => (float[1, m, n] output0) {{ {_BODY} {text} }}"
    made = graphs.parsed(text, opset=17, two=np.float32(2), **_body(rng), **arrays)
    helper.set_model_props(made, {"stride": "16", "names": str(dict(enumerate(NAMES)))})
    return made


def onnx_file(folder, kind="v5", size=SIZE):
    onnx.save(model(kind, size), folder / f"{kind}.onnx")
    return folder / f"{kind}.onnx"


def bundle(folder, kind="v5", size=SIZE, **options):
    edge_tta.export(onnx_file(folder, kind, size), folder / f"{kind}.etta", **options)
    return folder / f"{kind}.etta"


def scene(index, scale=1, size=SIZE):
    """Frame `index` of a fixed view, `scale` times the input's size: pixels, boxes and class ids.

    A red square rides to the right along the upper half, and a blue one to the left along the lower.
    """
    (height, width), travel = size, 3 * index % (size[1] - SIDE)
    ground = np.random.default_rng(0).integers(90, 150, (height // 4, width // 4, 1), np.uint8)
    pixels = ground.repeat(4, axis=0).repeat(4, axis=1).repeat(3, axis=2)
    places = [(travel, height // 8), (width - SIDE - travel, 5 * height // 8 + 1)]
    for (left, top), colour in zip(places, COLOURS, strict=True):
        pixels[top : top + SIDE, left : left + SIDE] = colour
    boxes = scale * np.float32([(left, top, left + SIDE, top + SIDE) for left, top in places])
    return pixels.repeat(scale, axis=0).repeat(scale, axis=1), boxes, np.arange(2)
