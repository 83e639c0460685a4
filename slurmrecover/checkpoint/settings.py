"""A Checkpointer's arguments, checked."""

import dataclasses
import math
import operator
import os
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from slurmrecover.core.model.options import parse_duration
from slurmrecover.errors import CheckpointError
from slurmrecover.monitor.hang_timeout import LEAST_SECONDS
from slurmrecover.monitor.losses import one_number
from slurmrecover.storage.compression import find_codec

_LAST_STEP = 2**62


class Every(NamedTuple):
    """An interval, in steps or in seconds. It is automatic if it has neither."""

    steps: int | None = None
    seconds: float | None = None


def _every(value: int | str | None, name: str) -> Every:
    if value is None:
        return Every()
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    try:
        if isinstance(value, str):
            return Every(seconds=parse_duration(value))
        if not isinstance(value, bool) and operator.index(value) > 0:
            return Every(steps=int(value))
    except (ValueError, TypeError):
        pass
    raise CheckpointError(f'{name}={value!r} is neither a number of steps above 0 nor a duration like "10m".')


def seconds(value: float | str, name: str) -> float:
    try:
        if 0 < (number := parse_duration(value) if isinstance(value, str) else float(value)) < 1e9:
            return number
    except (ValueError, TypeError):
        pass
    raise CheckpointError(f'{name}={value!r} is neither a number of seconds above 0 nor a duration like "10m".')


def _share(value: float, name: str) -> float:
    if isinstance(value, int | float) and 0 < value < 1:
        return value
    raise CheckpointError(f"{name}={value!r} is not a fraction between 0 and 1; for 1%, pass 0.01.")


def _count_to_keep(value: int, name: str) -> int:
    if hasattr(value, "__index__") and value >= 2:
        return int(value)
    raise CheckpointError(
        f"{name}={value!r} must be a whole number of at least 2, since a GPU fault can corrupt the newest checkpoint."
    )


def _count(value: int, name: str) -> int:
    if hasattr(value, "__index__") and not isinstance(value, bool) and operator.index(value) > 0:
        return operator.index(value)
    raise CheckpointError(f"{name}={value!r} is not a positive integer.")


def _peer_count(value: int, name: str) -> int:
    if hasattr(value, "__index__") and operator.index(value) >= 0:
        return operator.index(value)
    raise CheckpointError(
        f"{name}={value!r} is not a number of nodes; pass 1 for a copy on one other node, or 0 for none."
    )


def step_number(step: int) -> int:
    if hasattr(step, "__index__") and 0 <= operator.index(step) < _LAST_STEP:
        return operator.index(step)
    raise CheckpointError(f"A step must be a non-negative integer, not {step!r}.")


def metric(value: Any, best: str | None) -> float | None:
    """One that is NaN can never be the best."""
    if value is None:
        return None
    if best is None:
        raise CheckpointError('save(metric=) needs to know which is better; pass best="min" or "max" to Checkpointer.')
    number = one_number(value, "save(metric=)")
    return None if math.isnan(number) else min(max(number, -sys.float_info.max), sys.float_info.max)


def flag(value: bool, name: str) -> bool:
    if value not in (True, False):
        raise CheckpointError(f"{name}={value!r} is neither True nor False.")
    return bool(value)


def _choice(choices: tuple[str, ...], value: str, name: str) -> str:
    if value not in choices:
        raise CheckpointError(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}.")
    return value


def folder_path(directory: str | os.PathLike[str], name: str = "The directory") -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory) or "://" in os.fspath(directory):
        raise CheckpointError(f'{name} is {directory!r}; pass a path on a mounted file system, like "ckpt".')
    return Path(os.path.expanduser(directory)).absolute()


def keys(value: Collection[str], name: str, state: dict[Any, Any]) -> tuple[object, ...]:
    chosen = tuple(value) if isinstance(value, Collection) and not isinstance(value, str) else (value,)
    for key in chosen:
        if key not in list(state):
            raise CheckpointError(f"{name} names {key!r}, but the state's keys are {list(state)}.")
    return chosen


def _codec(value: str, name: str) -> str:
    find_codec(value)
    return value


def _option(default: Any, check: Callable[..., object]) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of a `Checkpointer`, which says what they mean, each with its default and its check."""

    snapshot_every: Every = dataclasses.field(default=Every(), metadata={"check": _every})
    persist_every: Every = dataclasses.field(default=Every(), metadata={"check": _every})
    peers: int = _option(1, _peer_count)
    keep: int = _option(2, _count_to_keep)
    keep_every: int | None = _option(None, _count)
    best: Literal["min", "max"] | None = _option(None, partial(_choice, ("min", "max")))
    keep_best: int = _option(1, _count)
    init_from: Path | None = dataclasses.field(default=None, metadata={"check": folder_path})
    init_keys: Collection[Any] | None = _option(None, keys)
    overwrite: bool = _option(False, flag)
    allow_nan: Collection[Any] = _option((), keys)
    overhead: float = _option(0.01, _share)
    mtbf: float | None = _option(None, seconds)
    compression: str | None = _option(None, _codec)
    timeout: float = _option(300.0, seconds)
    replicated: Collection[Any] = _option((), keys)
    reset_on_resize: Collection[Any] = _option((), keys)
    allow_pickle: bool = _option(False, flag)
    overlap: bool = _option(True, flag)
    independent: bool = _option(False, flag)
    on_hang: Literal["report", "restart", "ignore"] = _option(
        "report", partial(_choice, ("report", "restart", "ignore"))
    )
    hang_after: float = _option(LEAST_SECONDS, seconds)
    stragglers: bool = _option(True, flag)

    @classmethod
    def checked(cls, arguments: Mapping[str, Any], state: dict[Any, Any]) -> "Settings":
        """None passes where it is the default."""
        given = {}
        for each in dataclasses.fields(cls):
            check = partial(keys, state=state) if each.metadata["check"] is keys else each.metadata["check"]
            if (value := arguments[each.name]) is not None or each.default is not None:
                given[each.name] = check(value, each.name)
        if "init_keys" in given and not (given["init_keys"] and "init_from" in given):
            raise CheckpointError("init_keys says what to take from init_from; pass that too, and at least one key.")
        return cls(**given)
