"""The default method: adapt where there is evidence that it helps, and answer as the frozen model does elsewhere."""

from .config import Config
from .method import Auto

__all__ = ["Auto", "Config"]
