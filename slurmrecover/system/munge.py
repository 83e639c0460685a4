"""MUNGE's library, whose credentials prove a user's id to any host that has the cluster's key."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from functools import cache

from slurmrecover.errors import SlurmRecoverError

_SOCKET_OPTION, _SOCKET_ERROR = 8, 6  # as in munge.h


class MungeError(SlurmRecoverError):
    """Of the credential."""


class MungeUnavailableError(MungeError):
    pass


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libmunge.so.2")
    except OSError:
        raise MungeUnavailableError("MUNGE's library libmunge.so.2 is missing; install munge.") from None
    library.munge_ctx_create.restype = ctypes.c_void_p
    library.munge_ctx_strerror.restype = ctypes.c_char_p
    return library


@contextlib.contextmanager
def _call(socket: str | None) -> Iterator[tuple[ctypes.c_void_p, ctypes.c_void_p]]:
    """A context, and a pointer to what the library allocates for its answer, also where it then fails."""
    context, answer = ctypes.c_void_p(_library().munge_ctx_create()), ctypes.c_void_p()
    try:
        if socket:
            _check(_library().munge_ctx_set(context, _SOCKET_OPTION, os.fsencode(socket)), context)
        yield context, answer
    finally:
        _library().free(answer)
        _library().munge_ctx_destroy(context)


def _check(status: int, context: ctypes.c_void_p) -> None:
    if status:
        said = (_library().munge_ctx_strerror(context) or b"").decode(errors="replace")
        if status == _SOCKET_ERROR:
            raise MungeUnavailableError(f"munged does not answer ({said}); start it, or name its socket.")
        raise MungeError(f"MUNGE said: {said}.")


def encode(payload: bytes, socket: str | None = None) -> str:
    with _call(socket) as (context, credential):
        _check(_library().munge_encode(ctypes.byref(credential), context, payload, len(payload)), context)
        return ctypes.string_at(credential).decode()


def decode(credential: str, socket: str | None = None) -> tuple[int, bytes]:
    """Its maker's uid, and its payload. munged refuses one that it has seen before, or that is over 5 minutes old."""
    size, uid = ctypes.c_int(), ctypes.c_uint()
    with _call(socket) as (context, payload):
        answers = map(ctypes.byref, (payload, size, uid))
        _check(_library().munge_decode(credential.encode(errors="replace"), context, *answers, None), context)
        return uid.value, ctypes.string_at(payload, size.value) if payload else b""
