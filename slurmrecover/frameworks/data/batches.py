"""A loader for a script's own loop."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from slurmrecover.checkpoint.state.arrays import loaded_torch
from slurmrecover.checkpoint.state.stateful import never_saved
from slurmrecover.errors import CheckpointError
from slurmrecover.frameworks.data.loader import TrackedLoader, set_epoch
from slurmrecover.system.text import warn


class ResumableLoader:
    """Gives a loader's batches without end, and keeps its position: put it into the state, and call `next()` on it.

    Before each pass it calls `set_epoch` on the loader, its sampler and its data set, where they have one.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        if not isinstance(loader, Iterable) or (isinstance(loader, Iterator) and not isinstance(loader, Sized)):
            raise CheckpointError(
                "ResumableLoader needs an iterable that can be iterated more than once, like a DataLoader, not a "
                f"{type(loader).__name__}."
            )
        self.epoch = 0
        self._tracked = TrackedLoader(loader, _warn_on_rank_0)
        self._batches: Iterator[Any] | None = None
        self._was_saved = False

    def __iter__(self) -> "ResumableLoader":
        return self

    def __next__(self) -> Any:
        if not self._was_saved:
            never_saved.add(self)
        for batch in self._batches or self._begin_pass():
            return batch
        self.epoch += 1
        for batch in self._begin_pass():
            return batch
        raise CheckpointError("The loader has no batches; check its data set, and drop_last.")

    def _begin_pass(self) -> Iterator[Any]:
        loader = self._tracked.loader
        sampler = getattr(loader, "batch_sampler", None)
        parts = (getattr(loader, "sampler", None), sampler, getattr(sampler, "sampler", None))
        set_epoch((loader, *parts, getattr(loader, "dataset", None)), self.epoch)
        self._batches = iter(self._tracked)
        return self._batches

    def state_dict(self) -> dict[str, Any]:
        self._was_saved = True
        never_saved.discard(self)
        return {"epoch": self.epoch, "position": self._tracked.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._batches = state["epoch"], None
        self._tracked.load_state_dict(state["position"])


def _warn_on_rank_0(text: str) -> None:
    distributed = getattr(loaded_torch(), "distributed", None)
    if not (distributed and distributed.is_initialized() and distributed.get_rank()):
        warn(text)
