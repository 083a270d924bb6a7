"""`edge-tta inspect`."""

import dataclasses
import itertools
import os
from collections import Counter
from typing import Any

import click

from edge_tta_runtime import planner
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Needs
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.graph import listing
from edge_tta_runtime.graph.ops import Kind
from edge_tta_runtime.graph.segments import INSTALL

from .. import methods, reports, tasks
from ..memory.ceiling import Ceiling
from ..memory.governor import default_threads
from ..memory.ledger import FFMPEG_BYTES, MARGIN_BYTES, Ledger
from ..reports.figures import LEVELS, MISSING, mib
from ..reports.terminal import aligned, printable
from . import options

_PHASES = {"serve": "Serving", "forward": "Learning: forward", "backward": "Learning: backward"}
_BYTES = ("weight_bytes", "output_bytes", "saved_bytes")


def _method_facts(bundle: Bundle, name: str, fixed: dict[str, int], threads: int) -> dict[str, Any]:
    method = methods.find(name)
    defaults = methods.parse_options(method, {})
    if not method.suits(tasks.of(bundle.info), defaults):
        return {"unavailable": f"no meaning for the task {bundle.info.task}"}
    try:
        needs = method.needs(bundle.info, defaults)
    except InputError as error:
        return {"unavailable": str(error)}
    return {"smallest_ceilings": planner.smallest_ceilings(bundle, needs, fixed, threads)}


def _graph_facts(bundle: Bundle) -> dict[str, Any]:
    """For one frame, with everything trainable being trained, under the plan that comes first when memory is plenty."""
    plan = next(planner.ladder(bundle, Needs(trainable=bundle.info.parameters)))
    peaks = {name: layout.peak_bytes for name, layout in bundle.layouts(plan).items()}
    arenas = {"serving": peaks["serve"], "learning": peaks.get("record", 0)}
    return {"ops": [row._asdict() for row in listing.rows(bundle, plan)], "arena_bytes": arenas}


def describe(path: str, threads: int, with_graph: bool = False) -> dict[str, Any]:
    bundle = Bundle(path)
    info = bundle.info
    ledger = Ledger(info, Ceiling(None, whole_process=True), tasks.of(info).lone_result_bytes)
    fixed = ledger.fixed({"libraries": FFMPEG_BYTES, "margin": MARGIN_BYTES})
    return {
        "model": info.name,
        "precision": info.precision,
        "file_bytes": os.path.getsize(path),
        "fingerprint": info.fingerprint,
        "task": info.task,
        "inputs": [dataclasses.asdict(spec) for spec in info.inputs],
        "outputs": dict(info.outputs),
        "labels": info.labels,
        "layers": [dataclasses.asdict(layer) for layer in info.layers],
        "trainable": [{**dataclasses.asdict(parameter), "size": parameter.size} for parameter in info.parameters],
        "prepared": sorted({key.partition("/")[0] for key in info.prepared}),
        "methods": {name: _method_facts(bundle, name, fixed, threads) for name in methods.NAMES},
        "needs_onnxruntime": sorted({op.attrs["type"] for op in bundle.graph.ops if op.kind == Kind.ONNX}),
        **({"graph": _graph_facts(bundle)} if with_graph else {}),
    }


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _input(spec: dict[str, Any]) -> str:
    text = f"{spec['name']}: {_shape(spec['shape'])} {spec['kind']}"
    if spec["kind"] == "image":
        mean, std = (" ".join(f"{value:.4g}" for value in spec[key]) for key in ("mean", "std"))
        fit = f"centre crop of {spec['crop_fraction']:.4g}" if spec["resize"] == "crop" else spec["resize"]
        text += f", {spec['interpolation']} {fit}, mean {mean}, std {std}"
    return text


def _graph_text(graph: dict[str, Any]) -> list[str]:
    blocks, texts = [], ("kind", "layer", "fused", "shape")
    for phase, ops in itertools.groupby(graph["ops"], lambda op: op["phase"]):
        rows = [[_PHASES[phase], "Layer or buffer", "With", "Shape", "Weights", "Output", "Saved"]]
        rows += [[*(op[key] for key in texts), *(f"{op[key]:,}" if op[key] else "" for key in _BYTES)] for op in ops]
        words, figures = aligned([row[:4] for row in rows], numeric=False), aligned([["", *row[4:]] for row in rows])
        width = max(map(len, words.split("\n")))
        lines = zip(words.split("\n"), figures.split("\n"), strict=True)
        blocks.append("\n".join((left.ljust(width) + right).rstrip() for left, right in lines))
    arenas = " and ".join(f"{mib(size)} for {use}" for use, size in graph["arena_bytes"].items())
    return [*blocks, f"Bytes are for one frame. The arena takes {arenas}."]


def _text(facts: dict[str, Any], with_tensors: bool) -> str:
    labels, trainable = facts["labels"], facts["trainable"]
    kinds = Counter(layer["kind"].replace("_", " ") for layer in facts["layers"])
    summary = [
        ["Model", f"{facts['model']}, {facts['task']}, {facts['precision']}"],
        ["File", f"{mib(facts['file_bytes'])}, checksums sound, fingerprint {facts['fingerprint']}"],
        *(["Input", _input(spec)] for spec in facts["inputs"]),
        ["Outputs", ", ".join(f"{name}: {_shape(shape)}" for name, shape in facts["outputs"].items())],
        ["Classes", f"{len(labels):,}: " + "; ".join(labels[:3]) + "; ..." * (len(labels) > 3)],
        ["Layers", ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none that can adapt"],
        ["Trainable", f"{sum(tensor['size'] for tensor in trainable):,} values in {len(trainable)} tensors"],
        ["Calibrated for", ", ".join(facts["prepared"]) or "nothing"],
    ]
    if facts["needs_onnxruntime"]:
        summary.append(["Needs", f"{INSTALL}, for {', '.join(facts['needs_onnxruntime'])}"])
    ceilings, lacking = [["Method", *LEVELS.values()]], []
    for name, found in facts["methods"].items():
        if smallest := found.get("smallest_ceilings"):
            ceilings.append([name, *(mib(smallest[level]) if level in smallest else MISSING for level in LEVELS)])
        else:
            lacking.append(printable(f"  {name}: {found['unavailable']}"))
    blocks = [
        aligned(summary, numeric=False),
        "Smallest ceilings for video, to which its decoder adds about 10 MiB at 480p and 30 MiB at 1080p:",
        aligned(ceilings),
    ]
    if lacking:
        blocks.append("\n".join(["Not available with this bundle:", *lacking]))
    if with_tensors:
        rows = [[tensor["name"], tensor["kind"], _shape(tensor["shape"])] for tensor in trainable]
        blocks.append(aligned([["Trainable tensor", "Kind", "Shape"], *rows]))
    if "graph" in facts:
        blocks += _graph_text(facts["graph"])
    return "\n\n".join(blocks)


@click.command("inspect")
@click.argument("bundle")
@options.threads
@click.option("--tensors", is_flag=True, help="List every trainable tensor.")
@click.option("--graph", is_flag=True, help="List the ops of each pass in running order, with their shapes and bytes.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON.")
def command(bundle: str, threads: int | None, tensors: bool, graph: bool, as_json: bool) -> None:
    """Check BUNDLE, and show what it takes, what can adapt, and the least memory that each method needs."""
    facts = describe(bundle, threads or default_threads(0), graph)
    click.echo(reports.to_json(facts).rstrip() if as_json else _text(facts, tensors))
