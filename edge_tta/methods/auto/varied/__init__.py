"""Where frames are many and varied, their statistics show the shift, and the surer answers teach the rest."""

from .evidence import prepare
from .stream import VariedStream

__all__ = ["VariedStream", "prepare"]
