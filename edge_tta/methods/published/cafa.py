"""CAFA (Jung et al., ICCV 2023): draw features towards their own class's source Gaussian, and away from the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from edge_tta_runtime.engine import Batch, Engine, Needs
from edge_tta_runtime.errors import InputError
from edge_tta_runtime.info import Array, ModelInfo
from edge_tta_runtime.sizes import MIB

from ..base import Context
from ..batched import Descent, unprepared
from ..losses import TINY

if TYPE_CHECKING:
    from ..calibration import Calibration

# Each form of the Gaussians gives the squared distances, and a way to carry their gradient back to the features.
Distances = tuple[Array, Callable[[Array], Array]]
_SHRINKAGE = 0.1
_CLASS_COVARIANCE_BYTES = 16 * MIB


def _class_distances(features: Array, held: Mapping[str, Array]) -> Distances:
    white = (features - held["means"][:, None]) @ held["whitening"]
    back = held["whitening"].transpose(0, 2, 1)
    return np.square(white).sum(axis=2).T, lambda slope: 2 * ((slope.T[..., None] * white) @ back).sum(axis=0)


def _pooled_distances(features: Array, held: Mapping[str, Array]) -> Distances:
    white, means = features @ held["whitening"], held["means"]
    distances = np.square(white).sum(axis=1, keepdims=True) - 2 * white @ means.T + held["offsets"]
    return distances, lambda slope: 2 * (slope.sum(axis=1, keepdims=True) * white - slope @ means) @ held["whitening"].T


def _diagonal_distances(features: Array, held: Mapping[str, Array]) -> Distances:
    precisions, means = held["precisions"], held["means"]
    distances = np.square(features) @ precisions.T - 2 * features @ means.T + held["offsets"]
    return distances, lambda slope: 2 * (slope @ precisions * features - slope @ means)


_FORMS = {"class": _class_distances, "pooled": _pooled_distances, "diagonal": _diagonal_distances}


def alignment(features: Array, rows: Array, form: str, held: Mapping[str, Array]) -> tuple[float, Array]:
    """The loss and its gradient. `rows` picks each frame's Gaussian, and is -1 where its class has none."""
    distances, back = _FORMS[form](features, held)
    distances, known = np.maximum(distances, TINY), rows >= 0
    own, total = distances[np.arange(len(rows)), rows], distances.sum(axis=1)
    slope = (rows[:, None] == np.arange(distances.shape[1])) / own[:, None] - 1 / total[:, None]
    slope *= known[:, None] / known.sum()
    return float(np.log(own / total)[known].mean()), back(slope)


def _form(info: ModelInfo, options: Any) -> str:
    if "cafa/rows" not in info.prepared:
        raise unprepared(info, "cafa", "the source classes' Gaussians", "--prepare cafa --calibrate LABELLED_IMAGES")
    has_class = "cafa/class/means" in info.prepared
    if options.covariance == "class" and not has_class:
        raise InputError(f"a covariance for each class of {info.name} is too large to keep. Use pooled or diagonal")
    return str(options.covariance or ("class" if has_class else "pooled"))


class Cafa(Descent):
    name = "cafa"
    needs_calibration = True
    paper_optimiser = "adam"

    @dataclass(frozen=True)
    class Options(Descent.Options):
        covariance: Literal["class", "pooled", "diagonal"] | None = None  # by class if the model has that, else pooled

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        form, needs = _form(info, options), super().needs(info, options)
        copies = 4 * info.classes if form == "class" else 8
        return replace(
            needs,
            outputs=("logits", "features"),
            prepared=f"cafa/{form}/",
            bytes_per_frame=needs.bytes_per_frame + 4 * copies * info.outputs["features"][0],
            job_bytes=4 * MIB,  # the matrix library's buffers
        )

    @classmethod
    def prepare(cls, calibration: Calibration) -> dict[str, Array]:
        labels = calibration.class_ids(cls.name)
        return gaussians(calibration.features(calibration.chunks()), labels, calibration.model.info.classes)

    def __init__(self, engine: Engine, options: Any, context: Context) -> None:
        super().__init__(engine, options, context)
        self._form, prepared = _form(engine.info, options), engine.info.prepared
        self._held = {key.split("/")[2]: prepared[key] for key in prepared if key.startswith(f"cafa/{self._form}/")}

    def adapt(self, inputs: Batch) -> Array:
        recording = self.forward(inputs)
        logits = recording.outputs["logits"]
        rows = self.engine.info.prepared["cafa/rows"][logits.argmax(axis=1)]
        if (rows >= 0).any():
            self.descend(recording, features=alignment(recording.outputs["features"], rows, self._form, self._held)[1])
        return logits


def _whitening(centred: Array, usual_variance: float) -> Array:
    """W such that |x W|^2 is the squared distance under the shrunk covariance, which is singular as it stands."""
    covariance, identity = centred.T @ centred / len(centred), np.eye(centred.shape[1])
    variance = np.trace(covariance) / len(identity) or usual_variance
    return np.linalg.solve(
        np.linalg.cholesky((1 - _SHRINKAGE) * covariance + _SHRINKAGE * variance * identity), identity
    ).T


def gaussians(features: Array, labels: Array, classes: int) -> dict[str, Array]:
    """Every form that is small enough, for the classes that have frames."""
    features, present = features.astype(np.float64), np.unique(labels)
    rows = np.full(classes, -1, np.int32)
    rows[present] = np.arange(len(present))
    means = np.stack([features[labels == label].mean(axis=0) for label in present])
    centred = features - means[rows[labels]]
    groups = [centred[labels == label] for label in present]
    usual = float(np.square(centred).mean() or features.var(axis=0).mean() or 1.0)  # for classes of one frame
    whitening = _whitening(centred, usual)
    variances = np.stack([np.square(group).mean(axis=0) for group in groups])
    typical = variances.mean(axis=1, keepdims=True)
    precisions = 1 / ((1 - _SHRINKAGE) * variances + _SHRINKAGE * np.where(typical > 0, typical, usual))
    arrays = {
        "pooled/whitening": whitening,
        "pooled/means": means @ whitening,
        "pooled/offsets": np.square(means @ whitening).sum(axis=1),
        "diagonal/precisions": precisions,
        "diagonal/means": precisions * means,
        "diagonal/offsets": (precisions * means * means).sum(axis=1),
    }
    if 4 * len(present) * whitening.size <= _CLASS_COVARIANCE_BYTES:
        arrays |= {"class/means": means, "class/whitening": np.stack([_whitening(group, usual) for group in groups])}
    return {"cafa/rows": rows, **{f"cafa/{key}": np.ascontiguousarray(arrays[key], np.float32) for key in arrays}}
