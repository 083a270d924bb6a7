"""Conditions as the arrays of a state file, and the migration of the files that edge-tta 0.1 wrote."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edge_tta_runtime.engine import Statistics
from edge_tta_runtime.info import Array, ModelInfo

from ...batches import count, take
from ..statistics import Weights
from .condition import VariedCondition
from .learning import Contrast
from .reservoir import Waiting

OUT_OF_RANGE = "it holds numbers that are out of range"


def arrays_of(condition: VariedCondition, name: str, frozen: Weights) -> dict[str, Array]:
    learnt, profile = condition.learnt, condition.profile
    counts = [learnt.frames, condition.scenes, condition.cuts, condition.answers, condition.frames]
    return {
        f"values.{name}": learnt.weights.values - frozen.values,
        f"{name}.statistics": np.array(learnt.weights.statistics),
        f"{name}.figures": np.array([*counts, learnt.divergence, condition.uncertainty, condition.is_open], float),
        f"{name}.profile": np.array([profile.mean, profile.var, np.full_like(profile.mean, profile.scenes)]),
        f"{name}.comparisons": condition.comparisons.as_array(),
        f"{name}.contrast": np.append(learnt.contrast.mean, np.float32(learnt.contrast.log_gain)),
    }


def resume(condition: VariedCondition, name: str, state: Mapping[str, Array]) -> None:
    """On a condition that has learnt nothing yet."""
    learnt, profile, figures = condition.learnt, condition.profile, state[f"{name}.figures"]
    frames, condition.scenes, condition.cuts, answers, age, divergence, condition.uncertainty, is_open = (
        figures.tolist()
    )
    condition.answers, condition.frames, condition.is_open = int(answers), int(age), bool(is_open)
    profile.mean, profile.var, scenes = state[f"{name}.profile"].reshape(3, len(profile.mean))
    profile.scenes = float(scenes[0])
    condition.comparisons.resume(state[f"{name}.comparisons"])
    statistics = Statistics(*state[f"{name}.statistics"].reshape(2, len(learnt.settled.mean)))
    contrast = state[f"{name}.contrast"].reshape(len(learnt.contrast.mean) + 1)
    if min(figures.min(), profile.scenes, statistics.var.min(initial=0), -contrast[-1]) < 0 or profile.var.min() <= 0:
        raise ValueError(OUT_OF_RANGE)
    condition.learnt = replace(
        learnt,
        weights=Weights(learnt.weights.values + state[f"values.{name}"], statistics),
        frames=frames,
        divergence=divergence,
        contrast=Contrast(float(contrast[-1]), contrast[:-1]),
    ).settle()


def waiting_frames(state: Mapping[str, Array], info: ModelInfo, room: int) -> list[Waiting]:
    saved = {spec.name: state[key] for spec in info.inputs if (key := f"frames/{spec.name}") in state}
    if not saved:
        return []
    if {name: array.shape[1:] for name, array in saved.items()} != {spec.name: spec.shape for spec in info.inputs}:
        raise ValueError("its frames have the wrong shape")
    # Their answers are not kept. Taking them for one class errs towards taking no step.
    return [Waiting(take(saved, slice(index, index + 1)), None, 1.0) for index in range(min(count(saved), room))]


def migrated(state: Mapping[str, Array]) -> dict[str, Array]:
    """A state of edge-tta 0.1, which held one condition, over a fresh one of today's. Weights mean what they did."""
    frames, divergence, admitted, _, doubt, doubts, age = state["figures"].tolist()
    scenes = admitted - float(np.clip(state.get("sameness", np.zeros(1)).item(), 0, max(admitted - 1, 0)))
    comparisons, margin, _, square = state["trials"].tolist()
    uncertainty, is_open = -math.log1p(-min(doubt, 0.999)), state["verdicts"][0]
    return {
        **state,
        "varied": np.array([*state["varied"][:-1], scenes]),
        "values.varied0": state["values.offset"],
        "varied0.statistics": state["adapted"],
        "varied0.figures": np.array([frames, scenes, scenes, doubts, age, divergence, uncertainty, is_open], float),
        "varied0.profile": state["profile"],
        "varied0.comparisons": np.array([comparisons, margin, square, is_open, 0]),
        "varied0.contrast": state.get("contrast", state["varied0.contrast"]),
    }
