"""What a request's path and body mean, and how its answer is written: in edge-tta's own form, or in DeepStack's."""

import math
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import unquote

from tornado import httputil

from ..names import UNNAMED, checked_name
from .backlog import Refusal

FRIGATE_BOXES = 20  # it copies predictions into a table of this length, and fails on one more
_OWN = re.compile(r"/v1/cameras/([^/]+)/?")
_DEEPSTACK = re.compile(r"(?:/([^/]+))?/v1/vision/detection/?|/v1/vision/(?:custom|detection)/([^/]+)/?")


class Route(NamedTuple):
    camera: str
    is_deepstack: bool


def route(path: str) -> Route:
    if not (found := _OWN.fullmatch(path) or _DEEPSTACK.fullmatch(path)):
        raise Refusal(HTTPStatus.NOT_FOUND, "post a picture to /v1/cameras/NAME, or to /v1/vision/detection/NAME")
    try:  # the path's bytes were read as Latin-1
        name = unquote(next(filter(None, found.groups()), UNNAMED), "latin-1").encode("latin-1").decode()
        return Route(checked_name(name), found.re is _DEEPSTACK)
    except UnicodeError:
        raise Refusal(HTTPStatus.BAD_REQUEST, "a camera's name must be UTF-8") from None
    except ValueError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, str(error)) from None


def is_form(content_type: str) -> bool:
    return content_type.startswith("multipart/form-data")


def fields(content_type: str, body: bytes) -> dict[str, bytes]:
    """The parts of a form, by name. Any other body is the picture itself."""
    if not is_form(content_type):
        return {"image": body}
    texts: dict[str, list[bytes]] = {}
    files: dict[str, list[httputil.HTTPFile]] = {}
    try:
        httputil.parse_body_arguments(content_type, body, texts, files)
    except httputil.HTTPInputError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"cannot read the form: {error!s:.200}") from None
    if len(texts.get("image", ())) + len(files.get("image", ())) > 1:
        raise Refusal(HTTPStatus.BAD_REQUEST, "the form has several pictures. Post one at a time")
    return {name: own[0] for name, own in texts.items()} | {name: own[0].body for name, own in files.items()}


def least_confidence(form: Mapping[str, bytes]) -> float | None:
    """DeepStack's `min_confidence`, if it is given."""
    if not (text := form.get("min_confidence")):
        return None
    try:
        if 0 <= (value := float(text[:64])) <= 1:
            return value
    except ValueError:
        pass
    raise Refusal(HTTPStatus.BAD_REQUEST, "min_confidence must be a number from 0 to 1")


def as_deepstack(record: Mapping[str, Any], least: float | None) -> dict[str, Any]:
    """Frigate is the client that gives no `min_confidence`. It also needs the best first, as they are."""
    predictions = []
    for found in record["detections"][: FRIGATE_BOXES if least is None else None]:
        if found["confidence"] >= (least or 0):
            left, top, right, bottom = found["box"]
            # Outwards, so that no box is left without an area.
            box = {"x_min": int(left), "y_min": int(top), "x_max": math.ceil(right), "y_max": math.ceil(bottom)}
            predictions.append({"label": found["label"], "confidence": found["confidence"], **box})
    return {"success": True, "predictions": predictions, "adapted": record["adapted"]}
