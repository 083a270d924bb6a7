"""MQTT: results when they change, events, availability, and Home Assistant's discovery messages."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from edge_tta_runtime.sizes import MIB

from ... import __version__
from ..names import UNNAMED, escaped
from .base import Answer, Sink
from .broker import Broker

if TYPE_CHECKING:
    from ..stream import Stream

COUNTED_CLASSES = 20  # a model with more gets a sensor for each class only when `classes` picks some
_LONGEST_STATE = 255  # Home Assistant's limit
_OUTAGES = ("disconnected", "silent", "failed")


def _identifier(text: str) -> str:
    """Home Assistant allows only letters, digits, `_` and `-` in a discovery topic. Different names stay different."""
    return re.sub(r"[^a-zA-Z0-9-]", lambda found: f"_{ord(found[0]):x}_", text)


def _name(stream: Stream) -> str:
    return stream.camera.name or UNNAMED


def _entities(stream: Stream) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Each one's kind, key and settings."""
    task = stream.camera.task
    yield "sensor", "result", {"name": "Result", "value_template": "{{ value_json.summary }}"}
    template = "{{ 'ON' if value_json.adapted else 'OFF' }}"
    yield "binary_sensor", "adapted", {"name": "Adapted", "value_template": template, "entity_category": "diagnostic"}
    labels = task.info.labels if task.wanted is None else [task.info.labels[index] for index in task.wanted]
    for label in dict.fromkeys(labels) if task.wanted is not None or len(labels) <= COUNTED_CLASSES else ():
        # A JSON string is a Jinja string too, so a label cannot break out of it.
        template = "{{ value_json.counts.get(" + json.dumps(label, ensure_ascii=False) + ", 0) }}"
        settings = {"name": label, "value_template": template, "state_class": "measurement"}
        yield "sensor", f"count-{_identifier(label)}", settings


class Mqtt(Sink):
    """Publishes under `PREFIX/CAMERA/`. The connection is made, and made again, in the background."""

    planned_bytes = 3 * MIB

    def __init__(self, url: str) -> None:
        self._broker = Broker(url)
        self._last: dict[Stream, Any] = {}

    def _topic(self, stream: Stream, leaf: str) -> str:
        return f"{self._broker.prefix}/{escaped(_name(stream))}/{leaf}"

    def _set_status(self, stream: Stream, status: str) -> None:
        self._broker.publish(self._topic(stream, "status"), status, True)

    def _announce(self, stream: Stream) -> None:
        device, results = _identifier(f"{self._broker.prefix}/{escaped(_name(stream))}"), self._topic(stream, "result")
        shared = {
            "state_topic": results,
            "availability": [{"topic": self._broker.status_topic}, {"topic": self._topic(stream, "status")}],
            "availability_mode": "all",
            "device": {"identifiers": [device], "name": _name(stream), "model": stream.camera.info.name},
            "origin": {"name": "edge-tta", "sw_version": __version__},
        }
        for kind, key, settings in _entities(stream):
            config = {**settings, "unique_id": f"{device}-{key}", **shared}
            self._broker.publish(f"homeassistant/{kind}/{device}/{key}/config", json.dumps(config), True)

    def open(self, stream: Stream) -> None:
        self._announce(stream)
        self._set_status(stream, "offline")
        self._last[stream] = None
        stream.camera.history.listeners.append(partial(self._on_event, stream))

    def start(self) -> None:
        self._broker.start()

    def _on_event(self, stream: Stream, event: dict[str, Any]) -> None:
        self._broker.publish(self._topic(stream, "event"), json.dumps({"camera": _name(stream), **event}), False)
        if event["kind"] in _OUTAGES:
            self._set_status(stream, "offline")

    def write(self, answer: Answer) -> None:
        stream, result, task = answer.stream, answer.result, answer.stream.camera.task
        counts = dict(sorted(Counter(task.found(result)).items()))
        summary = ", ".join(label if count == 1 else f"{count} {label}" for label, count in counts.items())
        if not counts and result.output is not None:
            summary = task.overlay(result).caption
        if self._last[stream] != (counts, summary, result.adapted):
            self._last[stream] = counts, summary, result.adapted
            message = {**answer.record, "counts": counts, "summary": summary[:_LONGEST_STATE] or "nothing"}
            self._broker.publish(self._topic(stream, "result"), json.dumps(message), True)
        self._set_status(stream, "online")

    def close(self) -> None:
        for stream in self._last:
            self._set_status(stream, "offline")
        self._broker.close()
