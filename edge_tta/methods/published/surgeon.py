"""SURGEON (Ma et al., CVPR 2025): each layer saves only as much of its input as its importance earns it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs, Storage
from edge_tta_runtime.info import Array, ModelInfo, Parameter, spans
from edge_tta_runtime.packing import fit_keep, saved_bits

from ...tasks import Task
from .. import augment
from ..base import Context
from ..batched import Descent, by_classes, unprepared
from ..batches import count, take
from ..losses import Prediction, mean_over, reliable
from ..options import option

_RATES = {"norm": {10: 1e-3, 100: 3e-4, 1000: 2e-4}, "all": {10: 2.2e-5, 100: 1e-5, 1000: 5e-6}}
_PROBE_SHARE = 10 / 64


def paper_ratios(gradient_rms: Array, sizes: Array, total_size: float) -> Array:
    """Keep ratios: the product of gradient importance and memory importance, over its largest value."""
    importance = gradient_rms * np.log(total_size / sizes)
    return importance / importance.max() if importance.max() > 0 else np.ones_like(importance)


def budgeted_ratios(ratios: dict[str, float], sizes: dict[str, int], storage: Storage) -> dict[str, float]:
    """Ratios in the same proportions, but none above 1, that together fill the bytes of `storage`."""
    if not storage.sparse:
        return dict.fromkeys(ratios, 1.0)
    budget = sum(sizes.values()) * storage.bits_per_element
    fitted = fit_keep(ratios, lambda keep: saved_bits(sizes, keep, storage.bits) <= budget, most=2**20, precision=1e-8)
    return {layer: ratio if Storage(storage.bits, ratio).sparse else 1.0 for layer, ratio in fitted.items()}


class Surgeon(Descent):
    name = "surgeon"
    paper_optimiser = "adam"

    @dataclass(frozen=True)
    class Options(Descent.Options):
        layers: Literal["norm", "all"] = "norm"
        bits: Literal[32, 8, 4, 2] = 4
        keep: float = option(0.25, above=0, at_most=1)  # of all saved values: the budget that importance shares out
        ratios: Literal["budget", "paper"] = "budget"  # "paper" keeps the paper's ratios, if the budget has room
        probe_every: int = option(1, at_least=1)  # steps
        selection: bool = False
        consistency: bool = False
        margin: float = option(0.4, at_least=0, at_most=1)

    @classmethod
    def suits(cls, task: Task, options: Any) -> bool:
        return task.has_entropy and (task.softmax or not options.consistency)

    @classmethod
    def trainable(cls, info: ModelInfo, options: Any) -> tuple[Parameter, ...]:
        if options.layers == "norm":
            return info.affine
        if not any(parameter.kind == "weight" for parameter in info.parameters):
            raise unprepared(info, "surgeon with layers=all", "trainable weights", "--trainable all")
        return tuple(parameter for parameter in info.parameters if parameter.kind != "token")

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        needs = replace(super().needs(info, options), storage=Storage(options.bits, options.keep))
        needs = replace(needs, held_batches=needs.held_batches + 1)
        if not options.consistency:
            return needs
        return replace(
            needs, recordings=2, bytes_per_frame=2 * needs.bytes_per_frame, job_bytes=augment.working_bytes(info)
        )

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        super().__init__(engine, options, context)
        where = spans(engine.plan.trainable)
        weights = {each.layer: where[each.name] for each in engine.plan.trainable if each.kind in ("scale", "weight")}
        self._layers = {layer: weights[layer.name] for layer in engine.info.layers if layer.name in weights}
        self._rows = [row for row, layer in enumerate(engine.info.layers) if layer in self._layers]

    def paper_rate(self) -> tuple[float, int]:
        if self.optimiser.kind != "adam":
            return super().paper_rate()
        return by_classes(self.engine.info.classes, _RATES[self.options.layers]), 64

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {**super().shapes(), "gradient_rms": (len(self.engine.info.layers),), "probe_age": ()}

    def _probe(self, inputs: Batch) -> Array | None:
        """The size of each layer's gradient on a few frames, which are few enough to be saved unpruned."""
        frames = count(inputs)
        chosen = self.context.rng.choice(frames, min(frames, 10, max(2, round(frames * _PROBE_SHARE))), replace=False)
        recording = self.forward(take(inputs, chosen), keep={layer.name: 1.0 for layer in self._layers})
        prediction = self.task.prediction(recording.outputs["logits"])
        gradient = self.gradient(recording, {"logits": prediction.entropy_gradient(mean_over(prediction.counted))})
        if gradient is None:
            return None
        sizes = np.zeros(len(self.engine.info.layers))  # laid out by all layers, so that it outlives a change of plan
        sizes[self._rows] = [np.sqrt(np.mean(np.square(gradient[span]))) for span in self._layers.values()]
        return sizes

    def _keep(self, gradient_rms: Array) -> dict[str, float]:
        if not self._layers:
            return {}
        sizes = {layer.name: layer.input_size for layer in self._layers}
        total_size = sum(layer.input_size for layer in self.engine.info.layers)
        ratios = paper_ratios(gradient_rms[self._rows], np.array(list(sizes.values()), np.float64), total_size)
        keep = dict(zip(sizes, ratios.tolist(), strict=True))
        return budgeted_ratios(keep, sizes, self.engine.plan.storage) if self.options.ratios == "budget" else keep

    def adapt(self, inputs: Batch) -> Array:
        gradient_rms, age = self.learnt.get("gradient_rms"), int(self.learnt.get("probe_age", 0))
        if gradient_rms is None or age >= self.options.probe_every:
            gradient_rms, age = self._probe(inputs), 0
        if gradient_rms is None:
            return self.forward(inputs, record=False).outputs["logits"]
        keep = self.context.keep = self._keep(gradient_rms)
        recording = self.forward(inputs, keep=keep)
        logits = recording.outputs["logits"]
        prediction, info, margin = self.task.prediction(logits), self.engine.info, self.options.margin
        weights = mean_over(prediction.counted)
        if self.options.selection:
            weights = prediction.certainty_weights(reliable(prediction, margin), margin * prediction.most_entropy)
        if not weights.any():
            return logits
        slope, passes = prediction.entropy_gradient(weights), []
        if self.options.consistency:
            second = self.forward(augment.augmented(inputs, info, self.context.rng), keep=keep, slot=1)
            other, weight = Prediction(second.outputs["logits"]), 0.01 * info.classes / prediction.entropy.size
            slope += prediction.through_softmax(-other.log_p, weight)
            passes.append((second, other.cross_entropy_gradient(prediction.p, weight)))
        gradient = self.summed_gradient([*passes, (recording, slope)])
        if gradient is not None:
            self.learnt.update(gradient_rms=gradient_rms, probe_age=np.array(age + 1))
            self.step(recording, gradient)
        return logits
