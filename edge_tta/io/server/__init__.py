"""Answers pictures that are posted over HTTP, in edge-tta's own form or in DeepStack's."""

from .listener import Listener
from .loop import Server

__all__ = ["Listener", "Server"]
