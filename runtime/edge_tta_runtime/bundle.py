"""The bundle file: a model's description, its graph and its weights, in one container."""

import contextlib
import math
import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from . import container
from .engine import Plan
from .errors import EdgeTTAError, InputError
from .graph.binding import Program
from .graph.engine import GraphEngine, GraphModel
from .graph.ir import Graph
from .graph.verifier import verify
from .info import MAX_SIDE, Array, Input, Layer, ModelInfo, Parameter

FORMAT = container.Format(b"EDGETTA\0", 2, "bundle", "Make one with `edge-tta export`, or copy it again")
_PREPARED = "prepared/"
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, IndexError, ArithmeticError, StopIteration)


def write(path: str | os.PathLike[str], model: GraphModel) -> None:
    info = asdict(replace(model.info, prepared={}))
    del info["prepared"]
    prepared = {_PREPARED + key: array for key, array in model.info.prepared.items()}
    container.write(path, FORMAT, {"info": info, "graph": model.graph.to_json()}, {**model.arrays, **prepared})


def _info(data: Mapping[str, Any], graph: Graph, arrays: Mapping[str, Array]) -> ModelInfo:
    def each(kind: Any, key: str) -> tuple[Any, ...]:
        return tuple(
            kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in entry.items()})
            for entry in data[key]
        )

    # Version 1 has them in the graph alone.
    epsilons = {op.attrs["layer"]: float(op.attrs["eps"]) for op in graph.ops if "eps" in op.attrs}
    info = ModelInfo(
        name=str(data["name"]),
        fingerprint=str(data["fingerprint"]),
        inputs=each(Input, "inputs"),
        outputs={name: tuple(shape) for name, shape in data["outputs"].items()},
        parameters=each(Parameter, "parameters"),
        layers=tuple(replace(one, epsilon=epsilons.get(one.name, one.epsilon)) for one in each(Layer, "layers")),
        labels=tuple(map(str, data["labels"])),
        precision=data["precision"],
        prepared={name.removeprefix(_PREPARED): array for name, array in arrays.items() if name.startswith(_PREPARED)},
        # Version 1 knew two tasks, and told them apart by the shape of the output.
        task=str(data.get("task") or ("segment" if len(data["outputs"]["logits"]) == 3 else "classify")),
        task_options=dict(data.get("task_options", {})),
    )
    texts = [text for each in info.parameters for text in (each.name, each.kind, each.layer)]
    texts += [text for each in info.layers for text in (each.name, each.kind)]
    counts = [count for each in info.layers for count in (each.channels, each.input_size)]
    if not all(type(text) is str for text in texts) or not all(type(count) is int and count > 0 for count in counts):
        raise ValueError("a layer's description is impossible")
    channels = (sum(layer.channels for layer in info.batch_norms),)
    shapes = {"mean": channels, "var": channels, **{parameter.name: parameter.shape for parameter in info.parameters}}
    if any(arrays[name].shape != shape for name, shape in shapes.items()):
        raise ValueError("its description does not match its arrays")
    return info


def _check_input(spec: Input, graph: Graph) -> None:
    sound = all(type(extent) is int and extent > 0 for extent in spec.shape)
    sound &= graph.buffers[graph.inputs[spec.name]].size == math.prod(spec.shape)
    if spec.kind != "tensor":
        sound &= spec.kind == "image" and spec.resize in ("crop", "stretch", "letterbox")
        sound &= 0.1 < spec.crop_fraction <= 2 and spec.fill in range(256) and spec.region is spec.value_range is None
        sound &= spec.interpolation in ("bilinear", "bicubic") and max(spec.shape) <= MAX_SIDE
        sound &= spec.shape[2:] == (len(np.asarray(spec.mean, float)),) == (len(np.asarray(spec.std, float)),)
    if not sound:
        raise ValueError(f"its input {spec.name!r} is impossible")


class _Engine(GraphEngine):
    """No result leaves it unless the file is still the one that was opened.

    Learning passes are bound on first use, which is when a fault in their part of the graph shows.
    """

    _model: Bundle

    def _bind(self, *arguments: Any) -> Program:
        with self._model.reading():
            return super()._bind(*arguments)

    def _checked(self, outcome: Any) -> Any:
        self._model.check()
        return outcome

    def predict(self, *arguments: Any, **settings: Any) -> Any:
        return self._checked(super().predict(*arguments, **settings))

    def predict_aside(self, *arguments: Any) -> Any:
        return self._checked(super().predict_aside(*arguments))

    def serve(self, *arguments: Any, **settings: Any) -> Any:
        return self._checked(super().serve(*arguments, **settings))

    def forward(self, *arguments: Any, **settings: Any) -> Any:
        return self._checked(super().forward(*arguments, **settings))

    def backward(self, *arguments: Any, **settings: Any) -> Any:
        return self._checked(super().backward(*arguments, **settings))


class Bundle(GraphModel):
    """An open bundle. Its weights stay in the file's mapping, which every pass shares."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        file = container.Container(path, FORMAT)
        self.check = file.check
        self.path, self.version = os.fspath(path), file.version
        with self.reading():
            graph = Graph.from_json(file.meta["graph"])
            verify(graph, file.arrays)
            info = _info(file.meta["info"], graph, file.arrays)
            for spec in info.inputs:
                _check_input(spec, graph)
            sizes = {name: graph.buffers[buffer].size for name, buffer in graph.outputs.items()}
            if sizes != {name: math.prod(shape) for name, shape in info.outputs.items()}:
                raise ValueError("its outputs do not match its graph")
            if list(graph.inputs) != [spec.name for spec in info.inputs]:
                raise ValueError("its inputs do not match its graph")
        super().__init__(info, graph, file.arrays, file.release)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """The checksums rule out accidents; this reports a graph that was written wrongly."""
        try:
            yield
        except EdgeTTAError:
            raise
        except _MALFORMED as error:
            raise InputError(f"the bundle {self.path} is damaged ({error!r:.200}). {FORMAT.mend}") from error

    def cost(self, plan: Plan, threads: int) -> dict[str, int]:
        with self.reading():
            return {part: operator.index(size) for part, size in super().cost(plan, threads).items()}

    def open(self, plan: Plan, threads: int) -> GraphEngine:
        with self.reading():
            engine = _Engine(self, plan, threads)
        return engine._checked(engine)
