"""Takes a job's state apart into JSON and named arrays, and puts it back. Nothing is pickled.

In the JSON, anything but a plain value is an object with one key, which names its kind.
"""

import base64
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from slurmrecover.checkpoint import arrays
from slurmrecover.checkpoint.image import ImageReader
from slurmrecover.checkpoint.stateful import as_stateful
from slurmrecover.errors import CheckpointError

_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_FIX = "restore into the state that was saved, or use a new folder"


def take_apart(value: Any, path: str, named: dict[str, Any]) -> object:
    """Returns the JSON, and adds the arrays to `named` without copying them."""
    if type(value) in _PLAIN:
        return value
    if arrays.is_array(value) or isinstance(value, np.number | np.bool_):
        while path in named or path == "__metadata__":
            path += "'"
        named[path] = value
        return {"tensor" if arrays.is_tensor(value) else "array" if arrays.is_array(value) else "scalar": path}
    if stateful := as_stateful(value):
        return {"object": take_apart(stateful.state_dict(), path, named)}
    if isinstance(value, Mapping):
        pairs = [[take_apart(part, _join(path, key), named) for part in (key, item)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: [take_apart(item, _join(path, index), named) for index, item in enumerate(value)]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    raise CheckpointError(
        f"{path} is a {type(value).__name__}, which cannot be saved; "
        "give it state_dict() and load_state_dict(), or leave it out of the state."
    )


def put_back(live: Any, saved: Any, path: str, image: ImageReader) -> Any:
    """Restores into `live` where it can be changed, and returns the value that belongs in its place."""
    kind, content = next(iter(saved.items())) if isinstance(saved, dict) else ("plain", saved)
    stateful = as_stateful(live)
    if (kind == "object") != (stateful is not None):
        raise CheckpointError(f"{path} has a state_dict() in only one of the job and the checkpoint; {_FIX}.")
    if stateful:
        try:
            stateful.load_state_dict(put_back(None, content, path, image))
        except (RuntimeError, ValueError, KeyError) as error:
            raise CheckpointError(f"{path} does not match the checkpoint; {_FIX}. {error}") from error
        return live
    match kind:
        case "tensor" | "array" | "scalar":
            return _put_back_array(live, image.view(content, kind == "tensor"), kind, path)
        case "dict" | "counter":
            target = live if isinstance(live, dict) else Counter() if kind == "counter" else {}
            pairs = [(put_back(None, key, path, image), item) for key, item in content]
            restored = {key: put_back(target.get(key), item, _join(path, key), image) for key, item in pairs}
            target.clear()
            target.update(restored)
            return target
        case "list" | "tuple" | "set":
            before = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
            items = [put_back(before.get(at), item, _join(path, at), image) for at, item in enumerate(content)]
            if kind == "list" and isinstance(live, list):
                live[:] = items
                return live
            if kind == "set" and isinstance(live, set):
                live.clear()
                live.update(items)
                return live
            return live._make(items) if hasattr(live, "_make") else _SEQUENCES[kind](items)
        case "bytes":
            return base64.b64decode(content)
    return content


def check_same_keys(live: Mapping[Any, Any], saved: Any, image: ImageReader) -> None:
    keys = {put_back(None, key, "", image) for key, _ in saved["dict"]}
    if keys != set(live):
        raise CheckpointError(
            f"The checkpoint holds {sorted(map(str, keys))}, but the job's state has {sorted(map(str, live))}; {_FIX}."
        )


def _put_back_array(live: Any, saved: Any, kind: str, path: str) -> Any:
    if kind == "scalar":
        return saved[()]
    if not arrays.is_array(live):
        return saved.clone() if kind == "tensor" else saved.copy()
    wanted, found = arrays.form_of(live, path), arrays.form_of(saved, path)
    if wanted != found or arrays.is_tensor(live) != arrays.is_tensor(saved):
        raise CheckpointError(f"{path} is {wanted} in the job, but the {kind} {found} in the checkpoint; {_FIX}.")
    arrays.copy(live, saved)
    return live


def _join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)
