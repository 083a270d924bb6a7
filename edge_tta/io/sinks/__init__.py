"""Where answers go: JSON lines, masks, an annotated video, Prometheus metrics and MQTT."""

from .base import Answer, Sink

__all__ = ["Answer", "Sink"]
