"""No adaptation: the baseline that every method is set beside."""

from typing import Any

from edge_tta_runtime.engine import Batch, Needs
from edge_tta_runtime.info import ModelInfo
from edge_tta_runtime.screened import Logits

from .base import Method


class Frozen(Method):
    name = "frozen"
    screens = True

    @classmethod
    def needs(cls, info: ModelInfo, options: Any) -> Needs:
        return Needs("frozen")

    def __call__(self, inputs: Batch) -> Logits:
        return self.engine.serve(inputs, self.values, self.statistics)
