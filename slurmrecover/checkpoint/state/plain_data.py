"""Plain values and the built-in containers of them. A state may hold millions, so they are handled in bulk."""

import base64
import json
import math
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any

import msgspec

from slurmrecover.checkpoint.sharding.metadata import kind_of
from slurmrecover.checkpoint.state.values import PLAIN, READERS
from slurmrecover.errors import CheckpointError

SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
CONTAINERS = frozenset((dict, list, tuple))


class NotPlainError(CheckpointError):
    """A saved node holds an array, or a value that only the job's own objects can take."""


def is_flat(value: Any) -> bool:
    """Whether it is a built-in container of plain values."""
    return type(value) in CONTAINERS and PLAIN.issuperset(map(type, _items(value)))


def is_table(value: Any) -> bool:
    """The same, but its items may be flat containers too, as in a log with a row for each step."""
    if type(value) not in CONTAINERS or not (kinds := set(map(type, _items(value))) - PLAIN) <= CONTAINERS:
        return False
    rows = (_items(each) for each in _items(value) if type(each) in kinds) if kinds else ()
    return PLAIN.issuperset(map(type, chain.from_iterable(rows)))


def _items(container: Any) -> Any:
    return container.values() if type(container) is dict else container


def are_nodes(items: Collection[Any]) -> bool:
    """Whether they can all go into a tree as they are."""
    return PLAIN.issuperset(map(type, items)) and all(map(math.isfinite, filter(float.__instancecheck__, items)))


def encode(tree: object) -> bytes:
    """Bytes become base64. msgspec is ten times as fast as json, but refuses text that is not UTF-8."""
    try:
        return msgspec.json.encode(tree)
    except (UnicodeEncodeError, TypeError):
        return json.dumps(tree, check_circular=False, default=_for_json).encode()


def _for_json(node: Any) -> object:
    return float(bytes(node)) if type(node) is msgspec.Raw else base64.b64encode(node).decode()


def value_of(saved: Any, mappings: Mapping[str, Callable[[dict[Any, Any]], Any]]) -> Any:
    """Builds a saved node anew. `mappings` has a type for each kind of mapping that it may hold."""
    if type(saved) is not dict:
        return saved
    kind, content = kind_of(saved)
    if kind in SEQUENCES:
        return SEQUENCES[kind]([value_of(item, mappings) for item in content])
    if kind in mappings:
        return mappings[kind]({value_of(key, mappings): value_of(item, mappings) for key, item in content})
    if kind in READERS:
        return READERS[kind](content)
    raise NotPlainError(f"it holds a value of the kind {kind!r}")
