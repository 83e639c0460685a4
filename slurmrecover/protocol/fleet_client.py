"""Calls a fleet's collector."""

import contextlib
from typing import TypeVar
from urllib.parse import urlencode

import msgspec

from slurmrecover.config import schema
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.protocol import fleet as fleet_wire
from slurmrecover.system import http as web
from slurmrecover.system import json_codec
from slurmrecover.system.text import printable

_STRANGER = "but it is not a slurmrecover collector; check the URL."
_Reply = TypeVar("_Reply")


def post(settings: schema.Fleet, report: fleet_wire.Report) -> fleet_wire.Receipt:
    return _call(settings, fleet_wire.REPORTS, json_codec.encode_readable(report), fleet_wire.Receipt)


def history(settings: schema.Fleet, job: str, owner: int | None) -> wire.History:
    """Empty if there is no collector."""
    if not settings.url:
        return wire.History([])
    return _call(settings, f"{fleet_wire.STORIES}/{job}" + f"?uid={owner}" * (owner is not None), None, wire.History)


def page(settings: schema.Fleet, name: str, query: dict[str, str]) -> str:
    """As JSON, or with `text` in the query, for the terminal."""
    return _fetch(settings, f"/api/v1/{name}" + f"?{urlencode(query)}" * bool(query), None).decode(errors="replace")


def _call(settings: schema.Fleet, path: str, body: bytes | None, reply: type[_Reply]) -> _Reply:
    try:
        return msgspec.json.decode(_fetch(settings, path, body), type=reply)
    except (ValueError, RecursionError):
        raise SlurmRecoverError(f"it answered, {_STRANGER}") from None


def _authorization(settings: schema.Fleet, path: str, body: bytes) -> str | None:
    if not settings.munge:
        return web.bearer(settings.token_file)
    from slurmrecover.system import munge  # only a daemon that uses it loads ctypes

    return f"{fleet_wire.MUNGE} {munge.encode(fleet_wire.munge_payload(path, body), settings.munge_socket)}"


def refuse_clear_text(settings: schema.Fleet) -> None:
    is_exposed = settings.url and (settings.munge or settings.token_file) and web.is_in_the_clear(settings.url)
    if is_exposed and not settings.allow_http:
        raise SlurmRecoverError(
            "its URL is http://, so the token would cross the network in the clear; "
            "use https://, or on a network that you trust, set fleet.allow_http (for a command, --allow-http)."
        )


def _fetch(settings: schema.Fleet, path: str, body: bytes | None) -> bytes:
    refuse_clear_text(settings)
    url = (settings.url or "").rstrip("/") + path
    status, text = web.request(url, body, _authorization(settings, path, body or b""), settings.ca_file)
    if status == 200:
        return text
    with contextlib.suppress(ValueError, RecursionError):
        if reason := printable(msgspec.json.decode(text, type=wire.Refusal).error, 300):
            raise SlurmRecoverError(f"it answered {status}. {reason}")
    raise SlurmRecoverError(f"it answered {status}, {_STRANGER}")
