"""Walks a state without calling its `state_dict()`s, and takes its fingerprint before the first step.

If a later run starts alike, whatever else differs in the checkpoint is the job's own doing, and no mistake.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from slurmrecover.checkpoint.state import arrays, deepspeed, limits, plain_data
from slurmrecover.checkpoint.state.stateful import as_stateful, is_module, is_optimizer, own_tensors, parameters_of
from slurmrecover.checkpoint.state.values import PLAIN, children
from slurmrecover.errors import CheckpointError

Hyperparameters = dict[str, str]  # each value's repr, by a path such as "optim.param_groups[0].lr"
_MAX_NAMED = 3
_Keys = tuple[Any, ...]


class Fingerprint:
    """The keys, shapes, shared memory and optimizer settings that a state has before the first step."""

    @limits.walking_state()
    def __init__(self, state: dict[Any, Any]) -> None:
        found = list(walk(state, with_rows=True))
        objects = [each for each in found if type(each[1]) not in plain_data.CONTAINERS]
        deepspeed.check_state([value for _, value in objects])
        lines, places = [], [_memory_of(value) for _, value in found]
        memories = Counter(places)
        for keys, value in found:
            if isinstance(value, Mapping) and len(value) == 2 and set(value) == {"state", "param_groups"}:
                raise CheckpointError(
                    f"{_path_of(keys)} is an optimizer's state_dict(), which a restore would not load into the "
                    "optimizer; "
                    "put the optimizer itself into the state."
                )
            lines.append(f"{_path_of(keys)} {_describe(value)}")
        for keys, value in objects:
            inner = own_tensors(value) if is_module(value) else parameters_of(value) if is_optimizer(value) else {}
            for name, tensor in inner.items():
                lines.append(f"{_path_of(keys)}.{name} {_describe(tensor)}")
                memories[_memory_of(tensor)] += is_module(value)
        self.digest = xxhash.xxh3_64_hexdigest("\n".join(sorted(lines)).encode(errors="replace"))
        self._shared = dict(each for each, place in zip(found, places, strict=True) if memories[place] > 1)
        self.containers = {_path_of(keys): id(value) for keys, value in found if type(value) in (dict, list)}
        self._counts = _parameter_counts(state)
        self.hyperparameters = read_hyperparameters(state)  # after a restore, those that its run began with

    def parted(self, state: dict[Any, Any]) -> list[str]:
        """What shared memory with another entry, and has been replaced. Restored in place, it would overwrite that."""
        now = dict(walk(state, with_rows=True)) if self._shared else {}
        return [_path_of(keys) for keys, value in self._shared.items() if now.get(keys, value) is not value]

    def first_addition(self, state: dict[Any, Any]) -> str | None:
        """An object or parameter that only the job's code can make, and that a run which starts alike will lack."""
        return next((path for path, count in _parameter_counts(state).items() if self._counts.get(path) != count), None)


def walk(value: Any, with_rows: bool = False) -> Iterator[tuple[_Keys, Any]]:
    """All but plain values, down through the job's own containers. A save refuses what lies deeper than this goes.

    The rows of a table hold no array or object, so they are left out unless they are asked for.
    """
    is_plain = plain_data.is_flat if with_rows else plain_data.is_table
    stack: list[tuple[_Keys, Any, tuple[int, ...]]] = [((), value, ())]
    count = 1
    while stack:
        keys, value, above = stack.pop()
        yield keys, value
        is_leaf = type(value) not in plain_data.CONTAINERS and (arrays.is_array(value) or as_stateful(value))
        if is_leaf or id(value) in above or len(keys) > limits.MAX_DEPTH:
            continue
        if not is_plain(value):
            above = (*above, id(value))
            inner = [((*keys, key), item, above) for key, item in children(value) if type(item) not in PLAIN]
            if (count := count + len(inner)) > limits.MAX_OBJECTS:
                raise CheckpointError(limits.TOO_MANY_OBJECTS)
            stack += reversed(inner)


def named_arrays(state: dict[Any, Any]) -> dict[str, Any]:
    """Those that can be reached without calling a `state_dict()`, which may start workers or wait for other ranks."""
    found: dict[str, Any] = {}
    for keys, value in walk(state):
        if is_module(value):
            found |= {_path_of((*keys, name)): tensor for name, tensor in own_tensors(value).items()}
        elif arrays.is_array(value):
            found[_path_of(keys)] = value
    return {path: array for path, array in found.items() if arrays.is_array(array)}


def _path_of(keys: _Keys) -> str:
    return ".".join(map(str, keys))


def _describe(value: Any) -> object:
    if type(value) in (list, tuple):
        return ""
    if arrays.is_array(value):
        sharding = [str(value.sharding)] if hasattr(value, "sharding") else []  # JAX's
        return value.dtype, tuple(value.shape), *sharding
    if stateful := as_stateful(value):
        return stateful.kind
    return sorted(str(key) for key in value if type(key) in PLAIN) if isinstance(value, Mapping) else ""


def _memory_of(value: Any) -> object:
    return arrays.backend_of(value).storage_of(value) if arrays.is_array(value) else id(value)


def _statefuls(state: dict[Any, Any]) -> dict[str, Any]:
    return {_path_of(keys): value for keys, value in walk(state) if not arrays.is_array(value) and as_stateful(value)}


def _parameter_counts(state: dict[Any, Any]) -> dict[str, int]:
    return {
        path: len(list(value.parameters() if is_module(value) else parameters_of(value) if is_optimizer(value) else ()))
        for path, value in _statefuls(state).items()
    }


def read_hyperparameters(state: dict[Any, Any]) -> Hyperparameters:
    return {
        f"{path}.{name}": text
        for path, value in _statefuls(state).items()
        for name, setting in _settings_of(value)
        if not name.startswith("_") and (text := _describe_setting(setting))
    }


def _settings_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(groups := getattr(value, "param_groups", None), list):
        for index, group in enumerate(groups):
            yield from ((f"param_groups[{index}].{key}", item) for key, item in group.items() if key != "params")
    elif hasattr(getattr(value, "optimizer", None), "param_groups"):
        yield from getattr(value, "__dict__", {}).items()
        for index, inner in enumerate(getattr(value, "_schedulers", ())):
            yield from ((f"schedulers[{index}].{name}", item) for name, item in _settings_of(inner))


def _describe_setting(setting: Any) -> str:
    if arrays.is_array(setting):
        return "" if setting.shape else f"{setting.item():.7g}"
    if isinstance(setting, list | tuple):
        items = [*map(_describe_setting, setting)]
        return f"[{', '.join(items)}]" if all(items) else ""
    if isinstance(setting, dict):  # MultiStepLR's milestones
        return _describe_setting(list(setting.items()))
    return str(setting) if type(setting) in PLAIN or isinstance(setting, float) else ""


def describe_overridden(script: Hyperparameters, first: Hyperparameters | None, restored: Hyperparameters) -> str:
    """Names what the `script` sets anew in vain. `first` is how the run began, if its checkpoint tells.

    Schedulers change these all the time. So a setting counts as changed only if the script now starts it otherwise
    than it did when the run began.
    """
    if first is None:
        is_scheduled = any(path.endswith(".initial_lr") for path in restored)
        first = {path: text for path, text in restored.items() if path.endswith(".initial_lr") or not is_scheduled}
    changed = [path for path, text in script.items() if text not in (first.get(path, text), restored.get(path, text))]
    if not changed:
        return ""
    changed.sort(key=lambda path: not path.endswith(".lr"))
    named = "; ".join(f"{path} is {restored[path]}, not {script[path]}" for path in changed[:_MAX_NAMED])
    more = f"; and {len(changed) - _MAX_NAMED} more" if changed[_MAX_NAMED:] else ""
    return (
        f"this script has changed its optimizer's settings, but the checkpoint's values override them: {named}{more}. "
        "To change a setting such as the learning rate, set it after the restore"
    )
