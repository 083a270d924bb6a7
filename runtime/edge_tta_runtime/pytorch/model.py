"""A PyTorch module as something that can be planned for and run."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from ..engine import Capabilities, Plan, Storage
from ..errors import InputError
from ..info import Input, Parameter
from ..sizes import MIB
from . import heap
from .engine import TorchEngine, serving_frames, settings
from .footprint import Footprint, measure
from .network import Network
from .survey import describe

_CUDA_LIBRARY_BYTES = 128 * MIB  # backward kernels, and the matrix library's workspace for a second thread


def _device(name: str) -> torch.device:
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise InputError(f"there is no device {name!r}. Choose cpu, cuda, or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"the device {name} was asked for, but PyTorch {torch.__version__} finds {torch.cuda.device_count()} CUDA "
            "device(s). Check the driver and that this build of PyTorch has CUDA, or use the device cpu"
        )
    return torch.device(name)


class TorchModel:
    """The module is never changed. On the CPU its weights are shared, so do not train it while this is in use."""

    capabilities = Capabilities()

    def __init__(
        self,
        module: nn.Module,
        inputs: tuple[Input, ...],
        labels: Sequence[str] | None = None,
        name: str | None = None,
        device: str = "cpu",
    ) -> None:
        if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise InputError(
                f"{name or 'this model'} is a {type(module).__name__}, and only a torch.nn.Module that is not scripted "
                "runs without export. Make a bundle of an .onnx or .pt2 file with `edge-tta export`, and run that"
            )
        self.device = _device(device)
        with settings(torch.get_num_threads(), gradients=False):
            self._network = Network(getattr(module, "_orig_mod", module), tuple(inputs), self.device)  # not compiled
            self.info, self._statistics = describe(self._network, labels, name or type(module).__name__)
        # `softmax` or `sigmoid`, if the module ends in one. The engine gives the logits before it.
        self.final_activation = self._network.undone and self._network.undone.removeprefix("log_")
        heap.trim()
        self._footprints: dict[tuple[tuple[Parameter, ...], Storage], Footprint] = {}

    def keep_final_activation(self) -> None:
        """Have engines give the module's own output, for a task whose output is no logit."""
        self._network.undone = None

    def _footprint(self, plan: Plan, threads: int) -> Footprint:
        plan = plan if plan.level == "gradients" else replace(plan, trainable=())
        key = plan.trainable, plan.storage
        if key not in self._footprints:
            with settings(threads, gradients=True):
                self._footprints[key] = measure(self._network, plan, self._statistics)
        return self._footprints[key]

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._network.tensors.values())

    def cost(self, plan: Plan, threads: int) -> dict[str, int]:
        """What the process will grow by, and on CUDA the device as well."""
        footprint, frames = self._footprint(plan, threads), plan.recompute or plan.batch
        working = max(2, serving_frames(plan)) * (footprint.live + 3 * footprint.largest)  # measuring runs two frames
        if plan.level != "frozen":
            working += frames * (footprint.live + (4 if plan.level == "gradients" else 3) * footprint.largest)
        weights = [tensor.nbytes for tensor in self._network.tensors.values()]
        parts = {
            "libraries": (32 + 2 * threads) * MIB,  # code that is yet to run, and compiled kernels
            # Convolutions lay their weights out afresh; trained values have a source copy and their gradient's parts.
            "weights": 3 * max(weights, default=0) + 16 * sum(parameter.size for parameter in plan.trainable),
            "working": int(1.1 * working),
            "saved": int(1.1 * (1 if plan.recompute else plan.recordings) * footprint.saved_bytes(frames)),
        }
        if self.device.type == "cuda":
            parts["libraries"] += _CUDA_LIBRARY_BYTES
            parts["working"] += (working + parts["saved"]) // 2  # cuDNN's workspaces, and gaps in the allocator's cache
        return parts

    def open(self, plan: Plan, threads: int) -> TorchEngine:
        with settings(threads, gradients=False):
            return TorchEngine(
                self._network, self.info, self._statistics, self._footprint(plan, threads), plan, threads
            )
