"""From a model, a method's needs and a ceiling to a plan. Everything here is a pure function."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from .engine import Level, Model, Needs, Plan, Storage
from .errors import CeilingError
from .info import ModelInfo
from .sizes import MIB, format_size

# Lossy storage, with or without 16-bit working buffers, in the order in which it is accepted.
_THRIFT = [(Storage(8), False), (Storage(8), True), (Storage(4), True), (Storage(2), True)]
_PIECES = (4, 1)
_DEPTHS = (0.75, 0.5, 0.25)


def _leaner(first: Storage, second: Storage) -> Storage:
    return min(first, second, key=lambda storage: storage.bits_per_element)


def _batches(needs: Needs) -> Iterator[int]:
    batch = needs.batch
    while batch > needs.min_batch:
        yield batch
        batch = batch * 3 // 4 if batch & (batch - 1) == 0 else 1 << (batch.bit_length() - 1)  # 64, 48, 32, 24, ...
    yield min(needs.batch, needs.min_batch)


def _learning_plans(info: ModelInfo, needs: Needs, wanted: Plan, droppings: tuple[bool, ...]) -> Iterator[Plan]:
    def thrifty(plan: Plan) -> Iterator[Plan]:
        if info.batch_norms or not needs.piecewise or plan.batch <= _PIECES[0]:
            yield plan
        if not info.batch_norms:  # frames are independent, so recomputing them a few at a time loses nothing
            yield from (replace(plan, recompute=frames) for frames in _PIECES if frames < plan.batch)
            plan = replace(plan, recompute=int(plan.batch > 1))
        for storage, bf16 in _THRIFT:
            yield replace(plan, storage=_leaner(needs.storage, storage), bf16=bf16)

    last = wanted
    for drop_weights in droppings:
        for batch in _batches(needs):
            for last in thrifty(replace(wanted, batch=batch, drop_weights=drop_weights)):
                yield last
    if 0 < needs.last_batch < last.batch:
        yield (last := replace(last, batch=needs.last_batch))
    layers = list(dict.fromkeys(parameter.layer for parameter in needs.trainable))
    if needs.prefers == "early":
        layers.reverse()
    for depth in _DEPTHS:
        kept = set(layers[int(len(layers) * (1 - depth)) :])
        yield replace(last, trainable=tuple(parameter for parameter in needs.trainable if parameter.layer in kept))


def _granted(model: Model, needs: Needs) -> Needs:
    """Beside 8-bit products, 16-bit buffers and 8-bit saved activations lose nothing more, and they are faster."""
    if model.info.precision == "int8":
        needs = replace(needs, bf16=True, storage=_leaner(needs.storage, Storage(8)))
    return replace(needs, bf16=needs.bf16 and model.capabilities.bf16)


def ladder(model: Model, needs: Needs) -> Iterator[Plan]:
    """Every plan worth trying that the model's engine can carry out, best first."""
    able, last = model.capabilities, None
    for plan in _plans(model.info, _granted(model, needs), (False, True) if able.drop_weights else (False,)):
        plan = plan if able.bf16 else replace(plan, bf16=False)
        if plan != last:
            yield plan
        last = plan


def _plans(info: ModelInfo, needs: Needs, droppings: tuple[bool, ...]) -> Iterator[Plan]:
    wanted = Plan(needs.level, needs.batch, needs.trainable, needs.outputs, needs.recordings, needs.storage, needs.bf16)
    wanted = replace(wanted, background=needs.background, screen=needs.screen)
    if needs.level == "gradients" and needs.trainable:
        yield from _learning_plans(info, needs, wanted, droppings)
    plain = replace(wanted, level="statistics", recordings=1, storage=Storage())
    plain = plain if needs.keeps_values else replace(plain, trainable=())
    if needs.level != "frozen" and info.batch_norms:
        for drop_weights in droppings:
            for batch in _batches(needs):
                for bf16 in (needs.bf16, True):
                    yield replace(plain, batch=batch, bf16=bf16, drop_weights=drop_weights)
    for drop_weights in droppings:
        yield replace(plain, level="frozen", trainable=(), batch=1, bf16=False, drop_weights=drop_weights)


def _priced(model: Model, needs: Needs, plan: Plan, fixed: Mapping[str, int], threads: int) -> Plan:
    info = model.info
    parts = {**model.cost(plan, threads), "frames": info.frame_bytes}
    if plan.level != "frozen":
        statistics = 2 * sum(layer.channels for layer in info.batch_norms)
        values = sum(parameter.size for parameter in plan.trainable)
        prepared = [array for key, array in info.prepared.items() if needs.prepared and key.startswith(needs.prepared)]
        parts["frames"] *= needs.cameras * needs.held_batches * plan.batch
        parts["method"] = needs.cameras * (4 * needs.value_copies * (values + statistics) + needs.extra_bytes)
        parts["method"] += needs.job_bytes
        parts["method"] += needs.bytes_per_frame * plan.batch + sum(array.nbytes for array in prepared)
    for name, size in fixed.items():
        parts[name] = parts.get(name, 0) + size
    return replace(plan, parts=parts)


def _summary(needs: Needs, plan: Plan) -> str:
    chosen = {
        "gradients": f"gradient steps at batch {plan.batch}",
        "statistics": f"statistics only at batch {plan.batch}",
        "frozen": "frozen inference",
    }[plan.level]
    learns = plan.level == "gradients"
    losses = {
        "adaptation": plan.level == "frozen" and needs.level != "frozen",
        "gradient steps": plan.level == "statistics" and needs.level == "gradients",
        f"batch {needs.batch}": plan.level != "frozen" and plan.batch < needs.batch,
        f"exact activations (saved in {plan.storage.bits} bits)": learns and plan.storage != needs.storage,
        "32-bit working buffers": plan.bf16 and not needs.bf16,
        "speed (activations are recomputed)": plan.recompute > 0 and not needs.piecewise,
        "speed (weights are dropped after use)": plan.drop_weights,
        f"training the {'first' if needs.prefers == 'deep' else 'last'} {len(needs.trainable) - len(plan.trainable)} "
        f"of {len(needs.trainable)} tensors": learns and plan.trainable != needs.trainable,
    }
    given_up = ", ".join(loss for loss, lost in losses.items() if lost) or "nothing"
    return f"{chosen} in {format_size(plan.planned_bytes)}; gave up {given_up}"


def smallest_ceilings(model: Model, needs: Needs, fixed: Mapping[str, int], threads: int) -> dict[Level, int]:
    """The least that each level of adaptation can run in, in whole mebibytes."""
    leanest = {plan.level: plan for plan in ladder(model, needs)}
    return {
        level: -(-_priced(model, needs, plan, fixed, threads).planned_bytes // MIB) * MIB
        for level, plan in leanest.items()
    }


def choose(model: Model, needs: Needs, ceiling_bytes: int, fixed: Mapping[str, int], threads: int) -> Plan:
    """The best plan under the ceiling. `fixed` holds the bytes that no plan changes, such as the decoder's."""
    for plan in ladder(model, needs):
        plan = _priced(model, needs, plan, fixed, threads)
        if plan.planned_bytes <= ceiling_bytes:
            return replace(plan, summary=_summary(_granted(model, needs), plan))
    smallest = smallest_ceilings(model, needs, fixed, threads)
    learning = f", and gradient steps need {format_size(smallest['gradients'])}" if "gradients" in smallest else ""
    raise CeilingError(
        f"{model.info.name} does not fit in {ceiling_bytes / MIB:.4g}MiB. "
        f"The smallest ceiling that works is {format_size(smallest['frozen'])}{learning}",
        smallest["frozen"],
    )
