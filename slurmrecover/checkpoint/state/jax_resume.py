"""Notices a JAX script that trains a variable of its own, and not the arrays in its state dict."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.fingerprint import walk
from slurmrecover.errors import CheckpointError


class IgnoredRestore:
    """Made before a restore. It needs two signs, since a script may keep its first weights, or reset an optimizer."""

    def __init__(self, state: dict[Any, Any]) -> None:
        self._state = state
        self._first = [weakref.ref(each) for each in self._arrays().values()]
        self._restored: dict[object, int] = {}

    def _arrays(self) -> dict[object, Any]:
        return {keys: value for keys, value in walk(self._state) if arrays.is_jax(value)}

    def _counters(self) -> dict[object, int]:
        scalars = {keys: each for keys, each in self._arrays().items() if not each.shape and each.is_fully_replicated}
        return {keys: int(each) for keys, each in scalars.items() if str(each.dtype).startswith(("int", "uint"))}

    def note_restore(self) -> None:
        self._first = [each for each in self._first if each() is not None]
        self._restored = self._counters() if self._first else {}

    def check(self) -> None:
        """Before the first snapshot: the script has used up its first arrays, and its counters have gone back."""
        if not self._restored or all(each() is not None for each in self._first):
            return
        changes = [now - self._restored[keys] for keys, now in self._counters().items() if keys in self._restored]
        if changes and min(changes) < 0 and max(changes) <= 0:
            raise CheckpointError(
                "The state's counters are lower than they were restored, so the script trains its first arrays and "
                'would overwrite the run; take each step\'s inputs from the dict, as in step(state["train"]).'
            )


class StaleCheck:
    """Notices a script that rebinds its own variables, and so leaves its first arrays in the state for good."""

    def __init__(self) -> None:
        self._last: list[weakref.ref[Any]] = []
        self._older: weakref.WeakValueDictionary[int, Any] | None = None  # all arrays, until the state first changes

    def is_unchanged(self, found: Sequence[Any]) -> bool:
        """Whether they are the very arrays of the last call. Raises if they have never changed, but have successors.

        Unchanged arrays alone prove nothing, since they may be constants.
        """
        last, self._last = self._last, [weakref.ref(each) for each in found]
        pairs = zip(last, found, strict=False)
        is_unchanged = len(last) == len(found) > 0 and all(before() is now for before, now in pairs)
        if found and not last:
            self._older = weakref.WeakValueDictionary({id(each): each for each in sys.modules["jax"].live_arrays()})
        elif not is_unchanged:
            self._older = None
        elif self._older is not None:
            weights = _floats_by_buffer(found)
            newer = _floats_by_buffer(each for each in sys.modules["jax"].live_arrays() if id(each) not in self._older)
            successors = Counter(kind for buffer, kind in newer.items() if buffer not in weights)
            if weights and Counter(weights.values()) <= successors:
                raise CheckpointError(
                    "The script updates its own copy of the JAX arrays and never those in the state, so a restart "
                    'would lose all training; assign each step\'s results, as in state["train"] = step(state["train"]).'
                )
        return is_unchanged


def _floats_by_buffer(found: Iterable[Any]) -> dict[int, object]:
    """Their shapes and dtypes. Reading an array can make another object for the same buffer."""
    floats = (each for each in found if each.shape and "float" in str(each.dtype) and each.addressable_shards)
    return {each.addressable_shards[0].data.unsafe_buffer_pointer(): (each.shape, each.dtype) for each in floats}
