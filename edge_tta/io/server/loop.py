"""The serving loop for pictures that are posted."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Sequence
from http import HTTPStatus
from typing import Any

from edge_tta_runtime.errors import CeilingError, InputError
from edge_tta_runtime.info import Input, ModelInfo
from edge_tta_runtime.sizes import MIB, format_size

from ...preprocess.frames import viewed
from ...session.adapter import Adapter
from ...tasks.detection import Detection
from .. import pipeline
from ..feed import Place, memory_for
from ..pipeline import POLL_SECONDS, Pipeline, distinct
from ..sinks import Sink
from ..sources import Frame
from ..sources.images import decode_image, load_decoders
from ..stream import Stream
from .backlog import Refusal, Request
from .forms import Route
from .listener import Listener

log = logging.getLogger("edge_tta")

USUAL_DECODER_BYTES = 20 * MIB  # enough for 1080p
LARGEST_DECODER_BYTES = 160 * MIB  # whatever the ceiling: the other cameras wait while a picture is decoded


def picture_input(info: ModelInfo) -> Input:
    if [spec.kind for spec in info.inputs] != ["image"]:
        raise InputError(f"a request brings one picture, and {info.name} takes something else. Use `edge-tta run`")
    return info.inputs[0]


def reservations(listener: Listener, sinks: Iterable[Sequence[Sink]]) -> dict[str, int]:
    """What a server will take, for an adapter's `reserve`."""
    load_decoders()
    return {**pipeline.reservations((), sinks), "requests": listener.planned_bytes, "decoder": USUAL_DECODER_BYTES}


class Server(Pipeline):
    """Answers what `listener` receives, in the thread that calls `run`.

    If the adapter has named cameras, only those are served. Otherwise each new name makes one, up to `max_cameras`.
    `sinks` take every camera's answers. `outputs` gives a camera's own sinks, which come first, and its state file.
    `view` gives the model's input as a camera's pictures are to be read for it.
    """

    def __init__(
        self,
        adapter: Adapter,
        listener: Listener,
        sinks: Sequence[Sink] = (),
        *,
        outputs: Callable[[str], tuple[Sequence[Sink], Place | None]] = lambda name: ((), None),
        view: Callable[[str], Input] | None = None,
        max_cameras: int = 16,
        **options: Any,
    ) -> None:
        super().__init__(adapter, **options)
        self._listener, self._outputs, self._max_cameras = listener, outputs, max_cameras
        self._shared_sinks, spec = sinks, viewed(picture_input(adapter.info), adapter.crop, adapter.value_range)
        self._view = view or (lambda name: spec)
        self._is_open = not adapter.cameras
        self._cameras: dict[str, Stream] = {}
        self._decoder_bytes = USUAL_DECODER_BYTES
        listener.backlog.cameras = self._cameras
        for name in adapter.cameras:
            self._add_camera(name)

    def _add_camera(self, name: str) -> Stream:
        sinks, state = self._outputs(name)
        self.adapter.reserve("outputs", sum(sink.planned_bytes for sink in distinct([self._sinks, sinks])))
        self._cameras[name] = self.add(None, distinct([sinks, self._shared_sinks]), camera=name, state=state)
        return self._cameras[name]

    def _check(self, route: Route) -> None:
        """Called by the listener's thread, so that a refusal never waits for the model."""
        if route.is_deepstack and not isinstance(self.adapter.task, Detection):
            raise Refusal(HTTPStatus.NOT_FOUND, "this model is no detector. Post to /v1/cameras/NAME")
        if route.camera in self.adapter.cameras:
            return
        if not self._is_open:
            raise Refusal(HTTPStatus.NOT_FOUND, f"there is no camera {route.camera!r}. Add it with --camera")
        if len(self.adapter.cameras) >= self._max_cameras:
            mend = "Use a name that it has, or raise --max-cameras"
            raise Refusal(HTTPStatus.FORBIDDEN, f"the server has its limit of {self._max_cameras} cameras. {mend}")

    def _count(self, name: str, camera: str) -> None:
        if camera in self._cameras:
            self._cameras[camera].unanswered[name] += 1

    def _serve(self, max_frames: int | None) -> None:
        listener = self._listener
        with contextlib.closing(listener):
            self._prepare(reservations(listener, [self._sinks]))
            with self._guarded(1 + len(self._sinks)), self._progress(None) as progress:
                listener.start(self._check, lambda camera: self._count("dropped_frames", camera))
                log.info("listening on %s", listener.url)
                while not self.stopping.is_set() and progress.done != max_frames:
                    if (request := listener.backlog.take(POLL_SECONDS)) is not None:
                        progress.advance(self._respond(request))
                    self._save_one()

    def _respond(self, request: Request) -> bool:
        """Whether it was answered. A failure that is not the request's fault ends the run, as it would `run`."""
        outcome: dict[str, Any] | Refusal = Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed. See its log")
        try:
            self._check(Route(request.camera, False))  # others may have taken the last places meanwhile
            frame = self._decode(request)  # first, so that what is no picture makes no camera
            stream = self._cameras.get(request.camera) or self._admit(request.camera)
            outcome = self._answer(stream, frame._replace(number=stream.frames)).record
        except Refusal as refusal:
            outcome = Refusal(refusal.status, str(refusal))  # its traceback would keep the picture alive
        finally:
            self._listener.backlog.finish(request)
            self._listener.reply(request, outcome)
        return not isinstance(outcome, Refusal)

    def _make_room(self, size: int) -> None:
        """One client's picture must not stop every camera from learning, so it gets only what is to spare."""
        size, held = max(-(-size // MIB) * MIB, USUAL_DECODER_BYTES), self.adapter.plan.parts["decoder"]
        needs = f"decoding the picture takes {format_size(size)}"
        if size > LARGEST_DECODER_BYTES:
            raise CeilingError(f"{needs}, over the limit of {format_size(LARGEST_DECODER_BYTES)}")
        if size > held and size - held > self.adapter.spare_bytes:
            raise CeilingError(f"{needs}, which --memory has no room for")
        if size > USUAL_DECODER_BYTES or size != self._decoder_bytes:
            self.adapter.reserve("decoder", size)
            self._decoder_bytes = size

    def _decode(self, request: Request) -> Frame:
        try:
            with memory_for("the picture"):
                fitted = decode_image(request.picture or b"", self._view(request.camera), self._make_room)
        except (InputError, CeilingError) as error:
            self._count("skipped_frames", request.camera)
            if isinstance(error, InputError):
                raise Refusal(HTTPStatus.BAD_REQUEST, str(error)) from None
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"{error}. Send a smaller picture") from None
        return Frame(0, None, fitted.pixels, arrived=request.arrived, geometry=fitted.geometry)

    def _admit(self, name: str) -> Stream:
        is_new = name not in self.adapter.cameras
        try:
            stream = self._add_camera(name)
        except CeilingError as error:
            raise Refusal(HTTPStatus.INSUFFICIENT_STORAGE, f"there is no room for another camera: {error}") from None
        except InputError as error:
            if is_new:
                log.error("%s: %s", name, error)
            raise Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, str(error)) from None
        stream.open_sinks()
        log.info("a new camera, %s: %s", name, self.adapter.plan.summary)
        return stream
