"""The network side of the server: Tornado in a thread of its own, which turns requests into pictures or refusals."""

import asyncio
import contextlib
import hmac
import io
import ipaddress
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from typing import Any

from edge_tta_runtime.errors import InputError
from edge_tta_runtime.sizes import MIB

try:
    from tornado import httpserver, httputil, iostream, netutil
except ModuleNotFoundError as error:
    raise InputError('serve needs tornado, which the base install leaves out. Install "edge-tta[serve]"') from error

from . import forms
from .backlog import Backlog, Refusal, Request

CONNECTIONS = 128
UPLOAD_SECONDS, IDLE_SECONDS = 10, 75
HELD_BODIES = 3  # all bodies together may take as much as this many of the largest
_PARSING_COPIES = 2  # that Tornado makes of the one form that it is reading
_HEAD_BYTES, _CHUNK_BYTES, _CONNECTION_BYTES = 8 << 10, 16 << 10, 48 << 10
_DISCARDED_BYTES = 64 * MIB
_LAST_WAIT_SECONDS = 1.0
_BUSY = HTTPStatus.SERVICE_UNAVAILABLE
_HEADERS = {
    _BUSY: {"Retry-After": "1"},
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.METHOD_NOT_ALLOWED: {"Allow": "POST"},
}


def _bind(host: str, port: int, has_token: bool) -> list[socket.socket]:
    try:
        addresses = [entry[4][0] for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if not has_token and not all(ipaddress.ip_address(address).is_loopback for address in addresses):
            raise InputError(f"other machines could reach {host}, so it needs a token. Set EDGE_TTA_TOKEN, or --token")
        return netutil.bind_sockets(port, host, backlog=4 * CONNECTIONS)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is no host's name")
        raise InputError(f"cannot listen on {host}, port {port}: {cause}. Choose another --host or --port") from error


class Listener:
    """Holds its port from the moment that it is made. A `host` beyond loopback needs a `token`."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 8080,
        *,
        token: str | None = None,
        max_body_bytes: int = 4 * MIB,
        max_waiting: int = 64,
    ) -> None:
        self.token, self.max_body_bytes = os.fsencode(token or ""), max_body_bytes
        self.backlog = Backlog(max_waiting, HELD_BODIES * max_body_bytes)
        self.most_connections = max(CONNECTIONS, 2 * max_waiting)
        self.planned_bytes = (HELD_BODIES + _PARSING_COPIES) * max_body_bytes
        self.planned_bytes += self.most_connections * _CONNECTION_BYTES
        self._sockets = _bind(host, port, bool(token))
        self.port: int = self._sockets[0].getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._thread: threading.Thread | None = None

    def start(self, check: Callable[[forms.Route], None], dropped: Callable[[str], None]) -> None:
        """`check` raises a `Refusal` for what cannot be served. `dropped` hears of a camera's unanswered picture."""
        self.check, self.dropped = check, dropped
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=(self._listen(),), name="edge-tta-http", daemon=True
        )
        self._thread.start()

    async def _listen(self) -> None:
        server = _Connections(self)
        server.add_sockets(self._sockets)
        await self._closing.wait()
        server.stop()
        for exchange in list(server.exchanges.values()):
            if exchange is not None and exchange.request is not None:
                exchange.respond(Refusal(_BUSY, "the server is stopping"))
        await server.close_all_connections()

    def reply(self, request: Request, outcome: dict[str, Any] | Refusal) -> None:
        """For the thread that serves."""
        self._loop.call_soon_threadsafe(request.respond, outcome)

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._loop.call_soon_threadsafe(self._closing.set)
            thread.join(_LAST_WAIT_SECONDS)
            if thread.is_alive():
                return
            self._loop.close()
        for each in self._sockets:
            each.close()


class _Connections(httpserver.HTTPServer):
    """When there are too many, the one that has been silent for longest is closed, unless it waits for its answer."""

    def initialize(self, listener: Listener) -> None:  # type: ignore[override]
        self.listener = listener
        self.exchanges: dict[iostream.IOStream, _Exchange | None] = {}  # the one that was heard from last is last
        super().initialize(
            self,
            chunk_size=_CHUNK_BYTES,
            max_header_size=_HEAD_BYTES,
            max_buffer_size=2 * _CHUNK_BYTES + _HEAD_BYTES,
            max_body_size=1 << 62,  # Tornado's own refusal would not name the limit
            idle_connection_timeout=IDLE_SECONDS,
            body_timeout=UPLOAD_SECONDS,
        )

    def handle_stream(self, stream: iostream.IOStream, address: Any) -> None:
        self.exchanges[stream] = None
        if len(self.exchanges) > self.listener.most_connections:
            oldest = next(each for each, own in self.exchanges.items() if own is None or not own.is_waiting)
            exchange = self.exchanges.pop(oldest)
            if exchange is not None and exchange.request is not None:
                exchange.respond(Refusal(_BUSY, f"the server has {len(self.exchanges)} connections. Try again"))
            oldest.close()
        super().handle_stream(stream, address)

    def start_request(self, server_conn: Any, request_conn: Any) -> httputil.HTTPMessageDelegate:
        exchange = _Exchange(self.listener, request_conn, partial(self._heard, server_conn.stream))
        if server_conn.stream in self.exchanges:
            self.exchanges[server_conn.stream] = exchange
        return exchange

    def _heard(self, stream: iostream.IOStream) -> None:
        if stream in self.exchanges:
            self.exchanges[stream] = self.exchanges.pop(stream)

    def on_close(self, server_conn: Any) -> None:
        self.exchanges.pop(server_conn.stream, None)
        super().on_close(server_conn)


class _Exchange(httputil.HTTPMessageDelegate):
    """One request and its response. `request` is set while the backlog may hold it."""

    def __init__(self, listener: Listener, connection: Any, heard: Callable[[], None]) -> None:
        self._listener, self._connection, self._heard = listener, connection, heard
        self.request: Request | None = None
        self._body = io.BytesIO()
        self._received = 0
        self._is_read = self._is_answered = self._is_deepstack = False
        self._least: float | None = None
        self._method = ""

    @property
    def is_waiting(self) -> bool:
        return self._is_read and self.request is not None

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.respond(refusal)

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        self._heard()
        self._method, self._content_type = start_line.method, headers.get("Content-Type", "")
        with self._refusing():
            self._begin(start_line.path.partition("?")[0], headers)
        if self._is_answered and headers.get("Expect") == "100-continue":  # so the body is never sent
            self._connection.finish()

    def _begin(self, path: str, headers: httputil.HTTPHeaders) -> None:
        if path == "/health" and self._method in ("GET", "HEAD"):
            return self.respond({"status": "ok"})
        self._route = forms.route(path)
        self._is_deepstack = self._route.is_deepstack
        if self._method != "POST":
            raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "send the picture with POST")
        if "Origin" in headers and not self._listener.token:  # or any page that the user opens could post to loopback
            raise Refusal(HTTPStatus.FORBIDDEN, "a web page may post only to a server that has a --token")
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        self._token = token.strip().encode("latin-1") if scheme.lower() == "bearer" else None
        if self._token is not None or not self._listener.token or not forms.is_form(self._content_type):
            self._admit(self._token)
        with contextlib.suppress(ValueError):  # which Tornado refuses next
            self._check_size(int(headers.get("Content-Length", "0")))
        self.request = Request(self._route.camera, self.respond)

    def _admit(self, token: bytes | None) -> None:
        """The token comes first, so that nobody without it learns the cameras' names."""
        if self._listener.token and not hmac.compare_digest(token or b"", self._listener.token):
            mend = "Send it as 'Authorization: Bearer TOKEN', or as the form's api_key"
            raise Refusal(HTTPStatus.UNAUTHORIZED, f"the token is missing or wrong. {mend}")
        self._listener.check(self._route)

    def _check_size(self, size: int) -> None:
        if size > self._listener.max_body_bytes:
            limit = f"{self._listener.max_body_bytes / MIB:.4g}MiB"
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"the body is over the limit of {limit}. Send a smaller picture, or raise --max-body",
            )

    def _turn_away(self, requests: list[Request], cause: str) -> None:
        for request in requests:
            self._listener.dropped(request.camera)
            request.respond(Refusal(_BUSY, f"the server is full: {cause}. Try again"))

    def data_received(self, chunk: bytes) -> None:
        self._heard()
        self._received += len(chunk)
        if self.request is not None:
            with self._refusing():
                self._check_size(self._received)
                self._body.write(chunk)
                backlog = self._listener.backlog
                cause = f"its pictures take {backlog.most_bytes / MIB:.4g}MiB"
                self._turn_away(backlog.grow(self.request, len(chunk)), cause)
        elif self._received > self._listener.max_body_bytes + _DISCARDED_BYTES:
            self._connection.close()

    def finish(self) -> None:
        self._is_read = True
        if self.request is None:
            return self._connection.finish()
        self._connection.set_close_callback(self.on_connection_close)
        with self._refusing():
            form = forms.fields(self._content_type, self._body.getvalue())
            self._body.close()
            self._admit(form.get("api_key") if self._token is None else self._token)
            self._least = forms.least_confidence(form) if self._is_deepstack else None
            if not form.get("image"):
                raise Refusal(HTTPStatus.BAD_REQUEST, "there is no picture. Send it as the body, or as a form's image")
            backlog = self._listener.backlog
            self._turn_away(backlog.put(self.request, form["image"]), f"{backlog.most_requests} pictures are waiting")

    def _release(self) -> None:
        request, self.request = self.request, None
        self._body.close()
        if request is not None:
            self._listener.backlog.drop(request)

    def on_connection_close(self) -> None:
        """A client that has given up costs no pass of the model."""
        if self.request is not None and self._is_read:
            self._listener.dropped(self.request.camera)
        self._is_answered = True
        self._release()

    def respond(self, outcome: dict[str, Any] | Refusal) -> None:
        """An early refusal goes out at once. The rest of the body is then read and discarded, since a client that is
        still sending would otherwise see a reset connection and not the reason.
        """
        if self._is_answered:
            return
        self._is_answered = True
        self._release()
        status, content = HTTPStatus.OK, outcome
        if isinstance(outcome, Refusal):
            status, content = outcome.status, {"success": False, "error": str(outcome)}
        elif self._is_deepstack:
            content = forms.as_deepstack(outcome, self._least)
        body = (json.dumps(content) + "\n").encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body)), **_HEADERS.get(status, {})}
        start_line = httputil.ResponseStartLine("HTTP/1.1", status.value, status.phrase)
        self._connection.write_headers(start_line, httputil.HTTPHeaders(headers), body * (self._method != "HEAD"))
        if self._is_read:
            self._connection.finish()
