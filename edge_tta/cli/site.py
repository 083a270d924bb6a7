"""`--site`: a site file's keys are the command's own options, and the command line overrides them."""

import contextlib
import difflib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from edge_tta_runtime.errors import InputError

from ..io.names import checked_name

if TYPE_CHECKING:
    from ..io.site import Keys, SiteFile

_PATHS = ("bundle", "source", "output", "report", "save_video", "masks", "state", "weights", "labels")
_FILES = ("output", "save_video", "masks", "state")
_READING = ("source", "stride", "live", "timeout", "reconnect_for", "source_option", "value_range")
_OF_A_CAMERA = (*_READING, "crop", *_FILES)
_NOT_AT_THE_TOP = ("source", "site", "cameras", "debug", "quiet")


class Given(dict[str, Any]):
    """The value of each option, for the whole run or for one camera. `own` names those set for that camera alone."""

    def __init__(self, values: Mapping[str, Any], places: Mapping[str, Keys], own: Collection[str] = ()) -> None:
        super().__init__(values)
        self.places, self.own = places, own

    def blame(self, *names: str) -> contextlib.AbstractContextManager[None]:
        """An `InputError` in this block names the line of the first of these that came from the site file."""
        keys = next((self.places[name] for name in names if name in self.places), None)
        return contextlib.nullcontext() if keys is None else self["site"].at(keys)


def _key(parameter: click.Parameter) -> str:
    return max(parameter.opts, key=len).lstrip("-").replace("-", "_")


def _read(context: click.Context, site: SiteFile, keys: Keys, value: Any) -> tuple[str, Any, Any]:
    """An option's name, its value as if typed, and that value converted."""
    from ..io.site import as_text

    known = {
        _key(parameter): parameter
        for parameter in context.command.params
        if (parameter.name in _OF_A_CAMERA if keys[1:] else parameter.name not in _NOT_AT_THE_TOP)
    }
    with site.at(keys):
        if (parameter := known.get(keys[-1].replace("-", "_"))) is None:
            close = difflib.get_close_matches(keys[-1], [*known, "cameras"], 1)
            mend = f"Did you mean {close[0]}?" if close else f"Its keys are {', '.join(known)}"
            if keys[1:] and keys[-1].replace("-", "_") in map(_key, context.command.params):
                mend = "It is set for all cameras together, above the first table"
            raise InputError(f"{'a camera' if keys[1:] else 'a site'} has no key {keys[-1]!r}. {mend}")
        typed: Any
        if parameter.multiple and isinstance(value, dict):
            typed = [f"{key}={as_text(item)}" for key, item in value.items()]
        elif parameter.multiple:
            typed = [as_text(item) for item in (value if isinstance(value, list) else [value])]
        else:
            typed = site.place(as_text(value)) if parameter.name in _PATHS else as_text(value)
        try:
            return str(parameter.name), typed, parameter.process_value(context, typed)
        except click.BadParameter as error:
            raise InputError(f"{keys[-1]}: {error.message}") from None


def _load(context: click.Context, option: click.Parameter, path: str | None) -> SiteFile | None:
    if path is None:
        return None
    from ..io.site import SiteFile

    site = SiteFile(path)
    read = {key: _read(context, site, (key,), value) for key, value in site.settings.items()}
    context.default_map = {name: typed for name, typed, _ in read.values()}
    context.meta["edge_tta.site_keys"] = {name: (key,) for key, (name, _, _) in read.items()}
    return site


option = click.option(
    "--site", metavar="FILE", is_eager=True, callback=_load, help="A TOML file of options and cameras."
)


def resolve(values: Mapping[str, Any]) -> tuple[Given, dict[str, Given]]:
    """The options of the whole run, and those of each named camera."""
    context, site = click.get_current_context(), values["site"]
    places = {
        name: keys
        for name, keys in context.meta.get("edge_tta.site_keys", {}).items()
        if context.get_parameter_source(name) == ParameterSource.DEFAULT_MAP
    }
    cameras = {}
    for camera, table in site.cameras.items() if site else ():
        own: dict[str, Any] = {}
        where: dict[str, Keys] = {"source": ("cameras", camera)}
        with site.at(("cameras", camera)):
            checked_name(camera)
        for key, value in table.items():
            name, _, own[name] = _read(context, site, ("cameras", camera, key), value)
            where[name] = ("cameras", camera, key)
        cameras[camera] = Given({**values, "source": None, **own}, places | where, own)
    for camera, source in values["cameras"].items():
        before = cameras.get(camera, Given(values, places))
        where = {name: keys for name, keys in before.places.items() if name != "source"}
        cameras[camera] = Given({**before, "source": source}, where, before.own)
    return Given(values, places), cameras
