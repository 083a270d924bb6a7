"""What SWR+NSP learns from labelled source data: layer penalties, a projector and prototypes. Needs PyTorch."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_tta_runtime.engine import Batch, Needs
from edge_tta_runtime.info import Array

from ..augment import augmented
from ..batches import count, take
from ..calibration import Calibration
from ..losses import TINY, Prediction
from .swr_nsp import GREY_CHANCE, TEMPERATURE

_PENALTY_FRAMES, _WIDTH, _EPOCHS, _BATCH, _VIEWS = 1024, 512, 20, 128, 2
_LEAST_STEPS = 150  # the paper's epochs are over a whole training set; a few images need more of them


def penalties(similarities: Array) -> Array:
    """Layers whose gradient an augmentation changes least are held hardest."""
    return np.square((similarities - similarities.min()) / max(np.ptp(similarities), TINY))


def _layer_penalties(calibration: Calibration, labels: Array, rng: np.random.Generator) -> dict[str, Array]:
    info = calibration.model.info
    layers = list(dict.fromkeys(parameter.layer for parameter in info.parameters))
    owners = [layers.index(parameter.layer) for parameter in info.parameters]
    starts = np.cumsum([0, *(parameter.size for parameter in info.parameters[:-1])])
    similarities = np.zeros(len(layers))

    def by_layer(products: Array) -> Array:
        return np.bincount(owners, np.add.reduceat(products, starts))

    with calibration.engine(Needs("gradients", trainable=info.parameters)) as engine:

        def gradient(frame: Batch, label: Array) -> Array:
            recording = engine.forward(frame, engine.source_values, engine.source_statistics, 0.0)
            slope = Prediction(recording.outputs["logits"].astype(np.float64)).label_gradient(label)
            # Only the direction matters, and a confident frame's gradient would underflow when squared.
            slope /= max(np.abs(slope).max(), 1e-300)
            return engine.backward(recording, {"logits": slope.astype(np.float32)})

        for index in rng.permutation(len(labels))[:_PENALTY_FRAMES, None]:
            frame = take(calibration.frames, index)
            plain = gradient(frame, labels[index])
            changed = gradient(augmented(frame, info, rng, GREY_CHANCE), labels[index])
            lengths = np.sqrt(by_layer(plain * plain) * by_layer(changed * changed))
            similarities += by_layer(plain * changed) / np.maximum(lengths, TINY)
    found = penalties(similarities).astype(np.float32)
    return {f"penalty/{each.name}": found[[owner]] for each, owner in zip(info.parameters, owners, strict=True)}


def _trained(plain: Tensor, views: Tensor, rows: Tensor) -> tuple[nn.Sequential, Tensor]:
    projector = nn.Sequential(
        nn.Linear(plain.shape[1], _WIDTH), nn.BatchNorm1d(_WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH)
    )
    optimiser = torch.optim.Adam(projector.parameters(), 1e-3)
    members = functional.one_hot(rows).float()
    with torch.no_grad():
        prototypes = members.T @ projector(plain) / members.sum(dim=0)[:, None]
    for epoch in range(max(_EPOCHS, _LEAST_STEPS // math.ceil(len(rows) / _BATCH))):
        for batch in torch.randperm(len(rows)).split(_BATCH):
            projected = projector(torch.cat([plain[batch], views[epoch % len(views), batch]]))
            seen = members[batch].sum(dim=0)[:, None]
            means = members[batch].T @ projected[: len(batch)].detach() / seen.clamp(min=1)
            prototypes = torch.lerp(means, prototypes, 0.99**seen)
            cosines = functional.normalize(projected) @ functional.normalize(prototypes).T
            optimiser.zero_grad()
            (2 * functional.cross_entropy(cosines / TEMPERATURE, rows[batch].repeat(2))).backward()
            optimiser.step()
    return projector, prototypes


def _projector(calibration: Calibration, labels: Array, rng: np.random.Generator) -> dict[str, Array]:
    def view() -> Array:
        frames = (take(calibration.frames, slice(index, index + 1)) for index in range(count(calibration.frames)))
        return calibration.features(augmented(frame, calibration.model.info, rng, GREY_CHANCE) for frame in frames)

    plain, views = calibration.features(calibration.chunks()), np.stack([view() for _ in range(_VIEWS)])
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        rows = np.unique(labels, return_inverse=True)[1]
        (first, norm, _, second), prototypes = _trained(*map(torch.from_numpy, (plain, views, rows)))
    gain = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    tensors = {
        "first": first.weight.T * gain,
        "first_bias": (first.bias - norm.running_mean) * gain + norm.bias,
        "second": second.weight.T,
        "second_bias": second.bias,
        "prototypes": functional.normalize(prototypes),
    }
    return {name: tensor.detach().contiguous().numpy() for name, tensor in tensors.items()}


def prepare(calibration: Calibration) -> dict[str, Array]:
    labels, rng = calibration.class_ids("swr-nsp"), np.random.default_rng(0)
    arrays = _layer_penalties(calibration, labels, rng) | _projector(calibration, labels, rng)
    return {f"swr-nsp/{name}": array for name, array in arrays.items()}
