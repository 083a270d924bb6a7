"""A camera's run as a dictionary of figures."""

import dataclasses
from typing import TYPE_CHECKING, Any

from edge_tta_runtime.engine import Plan

from .. import __version__
from .runtime import Runtime

if TYPE_CHECKING:
    from .camera import Camera


def _plan(plan: Plan) -> dict[str, Any]:
    return {
        "summary": plan.summary,
        "level": plan.level,
        "batch": plan.batch,
        "trainable_values": sum(parameter.size for parameter in plan.trainable),
        "saved_bits": plan.storage.bits,
        "half": plan.bf16,
        "drop_weights": plan.drop_weights,
        "replay": plan.recompute,
        "parts": dict(plan.parts),
    }


def _layers(camera: Camera) -> list[dict[str, Any]]:
    """What the latest recorded pass really held, beside what a whole batch would take in 32 bits."""
    sizes, plan = {layer.name: layer.input_size for layer in camera.info.layers}, camera.plan
    return [
        {
            "name": name,
            "saved_bytes": int(saved_bytes),
            "dense_bytes": 4 * sizes[name] * plan.batch if name in sizes else None,
            "pruning_ratio": 1 - float(camera.context.keep.get(name, plan.storage.keep)) if name in sizes else 0.0,
        }
        for name, saved_bytes in camera.context.saved_bytes.items()
    ]


def describe(camera: Camera, runtime: Runtime) -> dict[str, Any]:
    context, ceiling = camera.context, runtime.ceiling
    return {
        "kind": "run",
        "version": __version__,
        "model": camera.info.name,
        "task": camera.info.task,
        "precision": camera.info.precision,
        "method": runtime.method.name,
        "camera": camera.name,
        "options": dataclasses.asdict(camera.options),
        "threads": camera.threads,
        "seed": camera.seed,
        "scope": "process" if ceiling.whole_process else "growth",
        "ceiling_bytes": camera.ceiling_bytes,
        "ceiling_is_explicit": ceiling.explicit_bytes is not None,
        "kernel_limit_bytes": ceiling.kernel_limit_bytes(),
        "backstop": runtime.backstop is not None,
        "planned_bytes": runtime.planned_bytes,
        "smallest_ceilings": {
            level: size + runtime.ledger.doubt_bytes for level, size in runtime.governor.smallest_ceilings().items()
        },
        "updates": context.updates,
        "backward_frames": context.backward_frames,
        "learning_seconds": runtime.scheduler.seconds,
        "gauges": {name: float(value) for name, value in list(context.gauges.items())},
        "plan": _plan(camera.plan),
        "layers": _layers(camera),
        **camera.history.report(),
    }
