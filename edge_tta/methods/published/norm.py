"""Batch-norm layers use the statistics of the test batch (Nado et al. 2020; Schneider et al. 2020). No gradients."""

from ..batched import Batched


class Norm(Batched):
    name = "norm"
