"""Whether the mode and the config allow an action."""

from collections.abc import Sequence
from typing import Literal

from slurmrecover.config.schema import Config, Mode

Deed = Literal[
    "drain", "requeue", "end_step_daemons", "reset", "reload", "reboot", "return_rebooted", "offline_pages", "steer"
]


class WithheldError(Exception):
    """Its message completes the sentence "Would have ..., but"."""


def require(config: Config, deed: Deed | None, partitions: Sequence[str] | None = None, is_asked: bool = False) -> None:
    """What a person has asked for by a command, as a drill or an evacuation, is done in the mode observe too."""
    allowed = config.actions
    if config.mode is not Mode.ACT and not (is_asked and config.mode is Mode.OBSERVE):
        raise WithheldError(f"the mode is {config.mode.value}")
    if deed and not getattr(allowed, deed):
        raise WithheldError(f"actions.{deed} is off")
    if allowed.partitions and partitions is not None and set(partitions).isdisjoint(allowed.partitions):
        raise WithheldError(f"actions.partitions does not list {' or '.join(partitions)}")
