"""The table of ops: what each kind reads, writes and is told."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """The value is the name in a bundle, and a kind equals its name."""

    PIXELS = "pixels"
    CONV = "conv"
    NORM = "norm"
    LAYER_NORM = "layer_norm"
    SOFTMAX = "softmax"
    MAX_POOL = "max_pool"
    ACTIVATE = "activate"
    MATH = "math"
    SUM = "sum"
    ONNX = "onnx"
    # These are derived on loading, and never stored.
    ACTIVATE_BACKWARD = "activate_backward"
    CONV_BACKWARD = "conv_backward"
    WEIGHT_GRADIENT = "weight_gradient"
    NORM_BACKWARD = "norm_backward"
    LAYER_NORM_BACKWARD = "layer_norm_backward"
    SOFTMAX_BACKWARD = "softmax_backward"
    MAX_POOL_BACKWARD = "max_pool_backward"
    PACK = "pack"
    UNPACK = "unpack"
    FEED = "feed"
    FETCH = "fetch"


class Spec(NamedTuple):
    """Roles and attributes are those of a stored op; fusion and differentiation add more. `?` marks an optional one."""

    buffers: tuple[str, ...] = ()  # roles that are read from buffers
    arrays: tuple[str, ...] = ()  # roles that are read from the bundle's arrays
    attrs: tuple[str, ...] = ()
    in_place: tuple[str, ...] = ()  # the inputs that its output may overwrite, best first
    float32: bool = False  # its buffers never rest in 16 bits
    stored: bool = True


_WINDOW = ("from", "to", "kernel", "stride", "dilation", "padding")
_AFFINE = ("scale", "shift")

SPECS = {
    Kind.PIXELS: Spec(("x",), ("factor", "term"), ("shape",)),
    Kind.CONV: Spec(
        ("x",),
        ("weights", "weight_scale?", "bias?", "parameter?"),
        (*_WINDOW, "groups", "transposed", "layer"),
        in_place=("residual",),
    ),
    Kind.NORM: Spec(("x",), _AFFINE, ("shape", "groups", "eps", "layer"), in_place=("x", "residual")),
    Kind.LAYER_NORM: Spec(("x",), _AFFINE, ("shape", "eps", "layer"), in_place=("x",)),
    Kind.SOFTMAX: Spec(("x",), (), ("shape",), in_place=("x",)),
    Kind.MAX_POOL: Spec(("x",), (), _WINDOW),
    Kind.ACTIVATE: Spec(("x", "residual?"), (), ("activation?",), in_place=("x", "residual")),
    Kind.MATH: Spec(("x",), (), ("function",), in_place=("x",), float32=True),
    Kind.SUM: Spec((), (), ("disjoint?",), in_place=("base",)),
    # It reads the buffers x0, x1, ..., and may write several.
    Kind.ONNX: Spec((), ("model", "slope?"), ("type", "node"), float32=True),
    Kind.ACTIVATE_BACKWARD: Spec(in_place=("gradient",), stored=False),
    Kind.CONV_BACKWARD: Spec(in_place=("residual",), stored=False),
    Kind.WEIGHT_GRADIENT: Spec(stored=False),
    Kind.NORM_BACKWARD: Spec(in_place=("gradient", "addend"), stored=False),
    Kind.LAYER_NORM_BACKWARD: Spec(in_place=("gradient", "addend"), stored=False),
    Kind.SOFTMAX_BACKWARD: Spec(in_place=("gradient",), stored=False),
    Kind.MAX_POOL_BACKWARD: Spec(stored=False),
    Kind.PACK: Spec(stored=False),
    Kind.UNPACK: Spec(stored=False),
    Kind.FEED: Spec(stored=False),
    Kind.FETCH: Spec(stored=False),
}
