"""Moved to `models.calibration`, which `wrap` may import."""

from ..models.calibration import read

__all__ = ["read"]
