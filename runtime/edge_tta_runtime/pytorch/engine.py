"""The engine interface on top of autograd."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engine import Batch, Plan, Recording, Statistics
from ..info import Array, ModelInfo
from ..packing import fit_keep, saved_bits
from . import heap
from .footprint import Footprint
from .network import Network
from .tape import TorchTape

_SERVING_FRAMES = 4  # predicted at once: more is no faster on a CPU, and needs more memory


def serving_frames(plan: Plan) -> int:
    return min(plan.recompute or plan.batch, _SERVING_FRAMES)


@contextlib.contextmanager
def settings(threads: int, gradients: bool) -> Iterator[None]:
    """Our own threads, gradient mode and precision, whatever the host program has set, which is put back after."""
    before = torch.get_num_threads()
    try:
        if before != threads:
            torch.set_num_threads(threads)
        with torch.inference_mode(False), torch.set_grad_enabled(gradients), torch._C._DisableAutocast():
            yield
    finally:
        if before != threads:
            torch.set_num_threads(before)


def _parts(inputs: Batch, size: int) -> Iterator[Batch]:
    for start in range(0, len(next(iter(inputs.values()))), size):
        yield {name: frames[start : start + size] for name, frames in inputs.items()}


def _flat(tensors: list[Tensor]) -> Array:
    return torch.cat([tensor.flatten() for tensor in tensors]).cpu().numpy() if tensors else np.zeros(0, np.float32)


def _joined(pairs: list[tuple[Tensor, Tensor]]) -> Statistics:
    return Statistics(_flat([mean for mean, _ in pairs]), _flat([var for _, var in pairs]))


class _Graph(NamedTuple):
    values: Tensor
    outputs: dict[str, Tensor]


class _Recompute(NamedTuple):
    inputs: Batch
    values: Array
    keep: Mapping[str, float]


class TorchEngine:
    """Serves from one copy of the module and learns on another, so that the two can run at the same time."""

    def __init__(
        self,
        network: Network,
        info: ModelInfo,
        statistics: Mapping[str, tuple[str, str]],
        footprint: Footprint,
        plan: Plan,
        threads: int,
    ) -> None:
        self.info, self.plan = info, plan
        self._statistic_names, self._footprint, self._threads = statistics, footprint, threads
        self._prunable, self._allowance = footprint.prunable, heap.Allowance()
        self._device, tensors = network.device, network.tensors
        self._networks = {"serving": network.twin(), "learning": network.twin()}
        self.source_values = _flat([tensors[parameter.name] for parameter in plan.trainable])
        self.source_statistics = _joined([(tensors[mean], tensors[var]) for mean, var in statistics.values()])
        self._served: tuple[Array | None, Statistics | None] = None, None
        self._serving = threading.Lock()  # a learning job may predict too, with other values
        self._slots: dict[int, Recording] = {}

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.require(array, np.float32, ("C", "W"))).to(self._device)

    def _named_values(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([parameter.size for parameter in self.plan.trainable]) if len(flat) else ()
        return {each.name: part.view(each.shape) for each, part in zip(self.plan.trainable, parts, strict=True)}

    def _by_layer(self, statistics: Statistics) -> list[tuple[Tensor, Tensor]]:
        channels = [layer.channels for layer in self.info.batch_norms]
        return list(zip(*(self._tensor(part).split(channels) for part in statistics), strict=True)) if channels else []

    def _arrays(self, parts: list[dict[str, Tensor]]) -> dict[str, Array]:
        return {
            name: torch.cat([part[name].detach() for part in parts]).contiguous().cpu().numpy()
            for name in self.plan.outputs
        }

    def _infer(self, network: Network, inputs: Batch, frames: int) -> dict[str, Array]:
        features, parts = "features" in self.plan.outputs, []
        for part in _parts(inputs, frames):
            outputs = network(network.arguments(part), features)
            parts.append({name: outputs[name].contiguous() for name in self.plan.outputs})
        return self._arrays(parts)

    def predict(self, inputs: Batch, values: Array, statistics: Statistics) -> dict[str, Array]:
        network = self._networks["serving"]
        with self._serving, settings(self._threads, gradients=False):
            if values is not self._served[0]:
                network.bind(self._named_values(self._tensor(values)))
            if statistics is not self._served[1]:
                for names, pair in zip(self._statistic_names.values(), self._by_layer(statistics), strict=True):
                    network.bind(dict(zip(names, pair, strict=True)))
            self._served = values, statistics
            return self._infer(network, inputs, serving_frames(self.plan))

    def predict_aside(self, inputs: Batch, values: Array, statistics: Statistics) -> dict[str, Array]:
        return self.forward(inputs, values, statistics, 0.0, record=False).outputs

    def serve(self, inputs: Batch, values: Array, statistics: Statistics) -> Array:
        return self.predict(inputs, values, statistics)["logits"]

    def _fitted(self, keep: Mapping[str, float], frames: int, planned_frames: int) -> dict[str, float]:
        """`keep`, scaled down if it would save more than the plan has room for."""
        bits, planned = self.plan.storage
        sizes = {layer: size for layer, size in self._prunable.items() if layer in keep}
        room = saved_bits(sizes, dict.fromkeys(sizes, planned), bits) * planned_frames / frames * (1 + 1e-6)
        return fit_keep({layer: keep[layer] for layer in sizes}, lambda ratios: saved_bits(sizes, ratios, bits) <= room)

    def _allow(self, saving: bool) -> None:
        if self._device.type == "cpu":
            frames = self.plan.recompute or self.plan.batch
            self._allowance.grant(frames * self._footprint.live + saving * self._footprint.saved_bytes(frames))

    def _between_operators(self) -> None:
        if not self._networks:
            raise RuntimeError("the engine was closed during a pass")
        self._allowance.check()

    def _run(self, inputs: Batch, values: Array, prior: Mapping, keep: Mapping[str, float]) -> tuple[_Graph, TorchTape]:
        network, flat = self._networks["learning"], self._tensor(values).requires_grad_(torch.is_grad_enabled())
        network.bind(self._named_values(flat))
        tape = TorchTape(network, prior, self.plan.storage, keep, self._between_operators)
        outputs = tape.run(network.arguments(inputs), "features" in self.plan.outputs)
        return _Graph(flat, {name: outputs[name] for name in self.plan.outputs}), tape

    def forward(
        self,
        inputs: Batch,
        values: Array,
        statistics: Statistics,
        share: float | Array = 1.0,
        *,
        record: bool = True,
        slot: int = 0,
        keep: Mapping[str, float] | None = None,
    ) -> Recording:
        plan, frames = self.plan, len(next(iter(inputs.values())))
        if frames > plan.batch or slot >= plan.recordings:
            raise ValueError(f"the plan allows {plan.recordings} recording(s) of {plan.batch} frames")
        if slot in self._slots:
            self._slots.pop(slot).handle = None
        record = record and plan.level == "gradients" and bool(plan.trainable)
        self._allow(saving=record)
        recomputes = plan.recompute > 0 and (frames > plan.recompute or plan.recordings > 1)
        with settings(self._threads, gradients=record and not recomputes):
            if recomputes:
                network = self._networks["learning"]
                network.bind(self._named_values(self._tensor(values)))
                recording = Recording(self._infer(network, inputs, plan.recompute), statistics, statistics)
                handle: _Recompute | _Graph = _Recompute(inputs, values, self._fitted(keep or {}, 1, 1))
            else:
                shares = np.broadcast_to(share, len(self._statistic_names)).tolist()
                layers = zip(self._statistic_names, self._by_layer(statistics), shares, strict=True)
                prior = {layer: (*pair, layer_share) for layer, pair, layer_share in layers}
                handle, tape = self._run(
                    inputs, values, prior, self._fitted(keep or {}, frames, plan.recompute or plan.batch)
                )
                measured, used = (_joined([found[layer] for layer in prior]) for found in (tape.measured, tape.used))
                recording = Recording(self._arrays([handle.outputs]), measured, used, dict(tape.saved_bytes))
        if record:
            recording.handle, self._slots[slot] = handle, recording
        self._allowance.settle()
        return recording

    def _gradient(self, graph: _Graph, gradients: Batch) -> Tensor:
        # As one scalar: handing autograd the outputs' gradients makes it import a symbolic algebra package.
        terms = [(graph.outputs[name] * self._tensor(given)).sum() for name, given in gradients.items()]
        if not any(term.requires_grad for term in terms):
            return torch.zeros_like(graph.values)
        return torch.autograd.grad(sum(terms), graph.values)[0]

    def backward(self, recording: Recording, gradients: Batch) -> Array:
        handle, recording.handle = recording.handle, None
        if handle is None:
            raise ValueError("this pass was not recorded, or its recording has been used or replaced")
        self._allow(saving=isinstance(handle, _Recompute))
        with settings(self._threads, gradients=True):
            if isinstance(handle, _Graph):
                total = self._gradient(handle, gradients)
            else:
                total = torch.zeros(len(handle.values), dtype=torch.float32, device=self._device)
                parts = zip(*(_parts(whole, self.plan.recompute) for whole in (handle.inputs, gradients)), strict=True)
                for inputs, given in parts:
                    total += self._gradient(self._run(inputs, handle.values, {}, handle.keep)[0], given)
        del handle
        self._allowance.settle()
        return total.cpu().numpy()

    def commit(self) -> None:
        """PyTorch takes memory as it goes, so there is nothing to claim in advance."""

    def close(self) -> None:
        self._networks.clear()
        while self._slots:
            self._slots.popitem()[1].handle = None
        self._served = None, None
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        heap.trim()
