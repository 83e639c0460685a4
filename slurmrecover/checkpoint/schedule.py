"""When `steps()` snapshots and persists. Clocks differ, so ranks agree on a step and only compare steps."""

import math
import time
from typing import NamedTuple

from slurmrecover.core.options import parse_duration
from slurmrecover.errors import CheckpointError

_OVERHEAD = 0.01
_SHORTEST_AUTOMATIC = 0.25
_AUTOMATIC_PERSIST = 1800.0


class Every(NamedTuple):
    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, value: int | str | None, name: str) -> "Every":
        if value is None:
            return cls()
        if isinstance(value, str) and value.strip().isdecimal():
            value = int(value)
        try:
            if isinstance(value, str):
                return cls(seconds=parse_duration(value))
            if not isinstance(value, bool) and value.__index__() > 0:
                return cls(steps=int(value))
        except (ValueError, AttributeError):
            pass
        raise CheckpointError(f'{name}={value!r} is neither a number of steps above 0 nor a duration like "10m".')

    def next_after(self, step: int) -> float:
        """Every 10 means after steps 9, 19 and so on."""
        return math.inf if self.steps is None else (step + 1) // self.steps * self.steps + self.steps - 1


class Schedule:
    def __init__(self, snapshot: Every, persist: Every, last_step: int) -> None:
        self.stall = 0.0
        self._snapshot, self._persist = snapshot, persist
        self._persisted_at = time.monotonic()
        self.advance(last_step, gap=1)

    def advance(self, step: int, gap: int) -> None:
        self._step, self._gap, self._at = step, gap, time.monotonic()
        snapshot_step = self._snapshot.next_after(step) if self._snapshot.steps else step + gap
        self.persist_step = self._persist.next_after(step)
        self.next_step = min(snapshot_step, self.persist_step)

    def wanted_gap(self, step: int) -> int:
        """Steps until the next snapshot. It at most doubles, in case the first steps were unlike the rest."""
        seconds = self._snapshot.seconds
        if seconds is None:
            seconds = max(_SHORTEST_AUTOMATIC, self.stall / _OVERHEAD)
        step_seconds = max((time.monotonic() - self._at) / (step - self._step), 1e-9)
        return max(1, min(round(min(seconds, self._persist_seconds) / step_seconds), 2 * self._gap))

    @property
    def _persist_seconds(self) -> float:
        if self._persist.steps:
            return math.inf
        return _AUTOMATIC_PERSIST if self._persist.seconds is None else self._persist.seconds

    def persist_is_overdue(self) -> bool:
        return time.monotonic() - self._persisted_at >= self._persist_seconds

    def persisted(self) -> None:
        self._persisted_at = time.monotonic()
