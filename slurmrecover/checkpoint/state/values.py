"""Values that JSON has no word for. Reading them imports nothing of the job's, and calls none of its code."""

import argparse
import binascii
import collections
import dataclasses
import decimal
import enum
import fractions
import gc
import json
import math
import pathlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, timedelta
from typing import Any

import msgspec
import numpy as np

from slurmrecover.checkpoint.state import pytrees
from slurmrecover.checkpoint.state.arrays import import_torch, loaded_torch
from slurmrecover.errors import CheckpointError

PLAIN = frozenset((type(None), bool, int, float, str))
FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, collections.Counter)}  # of a defaultdict


def write_float(value: float) -> object:
    """msgspec would write inf and NaN as null, so they are spelled as Python's json reads them."""
    return value if math.isfinite(value) else msgspec.Raw(json.dumps(value))


# By type: the kind's name in the JSON, how it is written, and how it is read back. Bytes are stored as base64.
_SIMPLE: dict[type, tuple[str, Callable[[Any], object], Callable[[Any], object]]] = {
    bytes: ("bytes", bytes, binascii.a2b_base64),
    bytearray: ("bytearray", bytes, lambda text: bytearray(binascii.a2b_base64(text))),
    complex: ("complex", lambda value: [*map(write_float, (value.real, value.imag))], lambda parts: complex(*parts)),
    range: ("range", lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    pathlib.PosixPath: ("path", str, pathlib.Path),
    decimal.Decimal: ("decimal", str, decimal.Decimal),
    fractions.Fraction: ("fraction", str, fractions.Fraction),
    date: ("date", date.isoformat, date.fromisoformat),
    datetime: ("datetime", lambda at: [at.isoformat(), at.fold], lambda parts: _read_datetime(*parts)),
    timedelta: ("timedelta", lambda span: [span.days, span.seconds, span.microseconds], lambda each: timedelta(*each)),
}
READERS: dict[str, Callable[[Any], object]] = {
    **{name: read for name, _, read in _SIMPLE.values()},
    "scalar": lambda parts: np.ndarray((), parts[0], binascii.a2b_base64(parts[1]))[()],
    "numpy.dtype": np.dtype,
    "torch.dtype": lambda name: vars(import_torch())[name],
    "torch.device": lambda name: import_torch().device(name),
    "torch.Size": lambda sizes: import_torch().Size(sizes),
    "enum": lambda parts: find_class(parts[0], lambda found: issubclass(found, enum.Enum))[parts[1]],
}


def _read_datetime(text: str, fold: int) -> datetime:
    return datetime.fromisoformat(text).replace(fold=fold)


def write_value(value: Any) -> dict[str, object] | None:
    if writer := _SIMPLE.get(type(value)):
        return {writer[0]: writer[1](value)}
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        return {"scalar": [np.asarray(value).dtype.str, np.asarray(value).tobytes()]}
    if isinstance(value, np.dtype) and not value.names:
        return {"numpy.dtype": value.str}
    if isinstance(value, enum.Enum) and value.name in type(value).__members__ and _has_name(type(value)):
        return {"enum": [class_name(type(value)), value.name]}
    if torch := loaded_torch():
        if isinstance(value, torch.dtype | torch.device):
            return {f"torch.{type(value).__name__}": str(value).removeprefix("torch.")}
        if isinstance(value, torch.Size):
            return {"torch.Size": list(value)}
    return None


def has_fields(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or kind in (argparse.Namespace, types.SimpleNamespace)


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def fields_of(value: Any) -> dict[str, Any]:
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    if pytrees.is_node(value):
        return iter(pytrees.split(value).children.items())
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return enumerate(value)
    return iter(fields_of(value).items() if has_fields(type(value)) else ())


def class_name(kind: type) -> str:
    return f"{getattr(kind, '__module__', '')}:{kind.__qualname__}"


def _has_name(kind: type) -> bool:
    return _look_up(class_name(kind)) is kind


def find_class(name: str, is_fit: Callable[[type], bool]) -> Any:
    """One that was defined in a function has no path that leads to it."""
    classes = (each for each in _all_objects() if issubclass(type(each), type) and class_name(each) == name)
    found = _look_up(name) or next(classes, None)
    if not (isinstance(found, type) and is_fit(found)):
        raise CheckpointError(f"The checkpoint holds a {name}; import that class before the restore.")
    return found


def _all_objects() -> Iterator[Any]:
    yield from reversed(gc.get_objects())


def _look_up(name: str) -> object:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found
