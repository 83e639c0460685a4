"""Whether the mode and the config allow an action right now."""

from collections.abc import Callable, Sequence
from typing import Literal

from slurmrecover.config import Config, Mode


class WithheldError(Exception):
    """Its message completes the sentence "Would have ..., but"."""


class Permission:
    def __init__(self, config: Config, paused: Callable[[], bool]) -> None:
        self._config = config
        self._paused = paused

    @property
    def mode(self) -> Mode:
        return Mode.PAUSED if self._paused() else self._config.mode

    def require(self, action: Literal["drain", "requeue", "reset"], partitions: Sequence[str] | None = None) -> None:
        allowed = self._config.actions
        if self.mode is not Mode.ACT:
            raise WithheldError(f"the mode is {self.mode.value}")
        if not getattr(allowed, action):
            raise WithheldError(f"actions.{action} is off")
        if allowed.partitions and partitions is not None and set(partitions).isdisjoint(allowed.partitions):
            raise WithheldError(f"actions.partitions does not list {' or '.join(partitions)}")
