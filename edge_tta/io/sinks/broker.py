"""A connection to an MQTT broker that never keeps its caller waiting, and holds little while the broker is away."""

import collections
import logging
import re
import sys
import threading
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from edge_tta_runtime.errors import InputError

try:
    from paho.mqtt import client as paho
except ModuleNotFoundError as error:
    raise InputError('--mqtt needs paho-mqtt, which the base install leaves out. Install "edge-tta[mqtt]"') from error

log = logging.getLogger("edge_tta")

BACKLOG = 64  # messages that may wait, besides the latest of each retained topic
_IN_FLIGHT = 8
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS, _LONGEST_PAUSE_SECONDS, _LAST_WAIT_SECONDS = 15, 8, 1.0


class Message(NamedTuple):
    topic: str
    payload: str
    retain: bool


class Broker:
    """`url` is `mqtt://USER:PASSWORD@HOST:PORT/PREFIX`, or `mqtts://`. Only the host is needed."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        login, _, address = rest.rpartition("@")  # the last "@": people paste passwords unescaped
        try:
            parts = urlsplit(f"//{address}")
            self._address = parts.hostname or "", parts.port or _PORTS[scheme.lower()]
            self.prefix = unquote(parts.path).strip("/") or "edge-tta"
            if not self._address[0].encode("idna") or parts.query or "#" in address:
                raise ValueError
        except KeyError, ValueError:
            raise InputError("cannot read --mqtt. Write it like mqtt://user:password@broker.local:1883") from None
        if re.search(r"[+#]|^\$", self.prefix) or not self.prefix.isprintable() or len(self.prefix) > 128:
            raise InputError("the prefix of --mqtt must be up to 128 printable characters, without +, # or a first $")
        self.name = "the MQTT broker at {}:{}".format(*self._address)
        self.status_topic = f"{self.prefix}/status"
        self._retained = {self.status_topic: "online"}
        self._queue: collections.deque[Message] = collections.deque()
        self._changed = threading.Condition()
        self._in_flight, self._trouble = 0, ""
        self._connected = self._closed = self._started = False
        client = self._client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        if login:
            user, colon, password = login.partition(":")
            client.username_pw_set(unquote(user), unquote(password) if colon else None)
        if scheme.lower() == "mqtts":
            client.tls_set()
        client.will_set(self.status_topic, "offline", 1, True)
        client.reconnect_delay_set(1, _LONGEST_PAUSE_SECONDS)
        client.on_connect, client.on_publish = self._on_connect, self._on_publish
        client.on_connect_fail = lambda *_: self._lost(f"cannot reach it ({sys.exc_info()[1]})")
        client.on_disconnect = lambda *_: self._lost(self._trouble or "the connection was lost")

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._client.connect_async(*self._address, _KEEPALIVE_SECONDS)
            self._client.loop_start()
            threading.Thread(target=self._send, name="edge-tta-mqtt", daemon=True).start()

    def _lost(self, trouble: str) -> None:
        with self._changed:
            self._connected = False
            self._changed.notify_all()
        if trouble != self._trouble and not self._closed:
            self._trouble = trouble
            log.warning("%s: %s; trying again", self.name, trouble)

    def _on_connect(self, client: Any, userdata: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            self._lost(f"it refused the connection ({reason}). Check the login")
            return
        log.info("connected to %s", self.name)
        with self._changed:
            self._connected, self._trouble = True, ""
            self._catch_up()
            self._changed.notify_all()

    def _on_publish(self, *ignored: Any) -> None:
        with self._changed:
            self._in_flight -= 1
            self._changed.notify_all()

    def _catch_up(self) -> None:
        """Skip to the present: the latest events, then what each retained topic holds now."""
        events = [message for message in self._queue if not message.retain][-BACKLOG // 2 :]
        self._queue = collections.deque([*events, *(Message(*pair, True) for pair in self._retained.items())])

    def publish(self, topic: str, payload: str, retain: bool) -> None:
        """A retained payload is sent only if it is new."""
        with self._changed:
            if retain:
                if self._retained.get(topic) == payload:
                    return
                self._retained[topic] = payload
            self._queue.append(Message(topic, payload, retain))
            if len(self._queue) > len(self._retained) + BACKLOG:
                self._catch_up()
            self._changed.notify_all()

    def _send(self) -> None:
        """paho would queue without limit, so it is given only what the broker keeps up with."""
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed or (self._connected and self._queue and self._in_flight < _IN_FLIGHT)
                )
                if self._closed:
                    return
                message = self._queue.popleft()
                self._in_flight += 1
            self._client.publish(message.topic, message.payload, 1, message.retain)

    def close(self) -> None:
        self.publish(self.status_topic, "offline", True)
        with self._changed:
            self._changed.wait_for(
                lambda: self._started and (self._trouble or (self._connected and not (self._queue or self._in_flight))),
                _LAST_WAIT_SECONDS * self._started,
            )
            self._closed = True
            self._changed.notify_all()
        if self._queue:  # a clean goodbye cancels the will
            self._client.publish(self.status_topic, "offline", 0, True)
        self._client.disconnect()
