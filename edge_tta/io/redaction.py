"""Keeps the secrets in camera addresses out of everything that is shown or saved.

Cameras take passwords and keys in the login, the path and the query, under any name. So only what is known to be safe
is shown: the scheme, the host, the port, and the path for as long as it is made of the usual words.
"""

import os
import re

_HIDDEN = "***"
_SCHEME = re.compile(r"(?:[a-z][a-z0-9+.-]*:/|/)/|(?:rtsps?|rtmps?|https?|mqtts?):/", re.IGNORECASE)
_HOST = re.compile(r"(?:[\w.%-]+|\[[\w:.%]+\])(?::\d{1,5})?(?=[/?#]|\Z)")
_WORDS = (
    "api|axis|av|bin|cam|camera|cgi|ch|channels?|h26[45]|high|hls|index|live|low|main|media|metrics|mjpe?g|playlist|"
    "predict|preview|profile|realmonitor|stream|streaming|sub|v|video"
)
_USUAL_NAME = rf"(?:(?:(?:{_WORDS})\d{{0,2}}[_-]?){{1,3}}|\d{{1,3}})(?:\.(?:amp|cgi|m3u8|mjpe?g|mp4|mpd|sdp|ts))?"
_USUAL_PATH = re.compile(rf"(?:/{_USUAL_NAME}(?=[/?#]|\Z))*/?", re.IGNORECASE)
_IN_TEXT = re.compile(
    r"""(?:
        (?<![\w+.-]) [a-z][a-z0-9+.-]*:/                 # a scheme,
        (?: /?[^\s/:@\[]*: (?!\d{1,5}\b (?![^\s/]*\ ?[^\s/]*@))
            (?:(?!://)[^\n@])*@ )?                       # perhaps with a login that holds spaces;
      | (?<![^\s'"(\[=])                                 # or with none,
        (?: [^\s'"(\[=:]*:\S*@                           # a login,
          | [\w.:-]+(?:/[^\s?=]*)?\?[^\s=]*(?==)         # a query,
          | [\w-]+[.:][\w.:-]+/[^\s=]*(?==) )            # or a host and a field;
    ) (?:="[^"\n]*"|='[^'\n]*'|\S)*                      # then the rest, in which a quoted value may hold spaces
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PUNCTUATION = ".,:;)]'\""


def _shown(address: str) -> str:
    scheme = found[0] if (found := _SCHEME.match(address)) else ""
    # Up to the last "@": people paste passwords with "@", "/" and "#" in them, unescaped.
    login, at, rest = address[len(scheme) :].rpartition("@")
    if re.search(r"[/?].*=", login, re.DOTALL):  # the "@" may as well be in a field's value, so no host is certain
        host = _HOST.match(login)
        return scheme + (f"{host[0]}/" if host and ":" not in host[0] else "") + _HIDDEN
    shown = scheme + (_HIDDEN + at) * bool(at)
    if not (host := _HOST.match(rest)):
        return shown + _HIDDEN * bool(rest)
    path = _USUAL_PATH.match(rest, host.end())
    assert path is not None
    unknown = rest[path.end() :]
    return shown + rest[: path.end()] + (unknown and unknown[0] * (unknown[0] in "?#") + _HIDDEN)


def redact_address(address: str) -> str:
    """What is safe to show of a string that is one whole address. A file's path is shown as it is."""
    is_path = address.startswith("file:") or (
        not _SCHEME.match(address) and not re.match(r"(?![/~]|\.\.?/).*[@=]", address, re.DOTALL)
    )
    return address if is_path or os.path.lexists(address) else _shown(address)


def redact(text: str) -> str:
    """The same for each address in `text`."""

    def replaced(found: re.Match[str]) -> str:
        address = found[0].rstrip(_PUNCTUATION)
        return redact_address(address) + found[0][len(address) :]

    return _IN_TEXT.sub(replaced, text)
