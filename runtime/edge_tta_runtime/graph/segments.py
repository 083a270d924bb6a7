"""Runs the operators that have no kernel of their own on ONNX Runtime, which is imported only if there are any."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..info import Array

INSTALL = 'pip install "edge-tta[onnxruntime]"'
LIBRARY_BYTES = 36 << 20
SESSION_BYTES = 1 << 18


def open_session(model: bytes) -> Any:
    """A session with no threads and no arena of its own, so it shares nothing with a host program's sessions."""
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise InputError(
            f"this model has an operator that runs on ONNX Runtime, which is not installed. Run {INSTALL}"
        ) from error

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise ValueError(f"ONNX Runtime {onnxruntime.__version__} cannot load it: {error}") from error


def bind_segment(session: Any, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[], None]:
    """Arrays are (frames, size), or (1, size) for an input that all frames share. Results land in `outputs`."""
    import onnxruntime

    def value(flat: Array, frame: int, shape: list[int]) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_numpy(np.reshape(flat[frame % len(flat)], shape))

    bindings = []
    for frame in range(len(outputs[0])):
        binding = session.io_binding()
        for spec, flat in zip(session.get_inputs(), inputs, strict=True):
            binding.bind_ortvalue_input(spec.name, value(flat, frame, spec.shape))
        for spec, flat in zip(session.get_outputs(), outputs, strict=True):
            binding.bind_ortvalue_output(spec.name, value(flat, frame, spec.shape))
        bindings.append((binding, inputs, outputs))  # a binding does not keep its arrays alive

    def run() -> None:
        for binding, *_ in bindings:
            session.run_with_iobinding(binding)

    return run
