"""Follows a loader through its passes, and takes a new one to the same batch.

A loader with a `state_dict()` goes on from that. Any other begins the pass again, with the generators as they were, and
its first batches are dropped. The last few are fetched with the generators as they were for each, and compared with
the old ones. That shows whether it was enough to drop indices, or the data must be loaded.
"""

import contextlib
import copy
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypedDict

from slurmrecover.checkpoint.state.arrays import loaded_torch
from slurmrecover.frameworks.data.digest import BatchDigest
from slurmrecover.frameworks.data.randomness import Draws, Randomness, keeping_global_generators

_COMPARED = 2
_NOTED = _COMPARED + 1  # Accelerate's loaders make each batch one fetch early
_OTHER_BATCHES = (
    "the loader does not give the batches that it gave before the restart, so this run differs from an "
    "uninterrupted one; seed the data from the epoch's number, or use torchdata's StatefulDataLoader"
)
_PERSISTENT = (
    "if the data set draws random numbers in its persistent workers, a restart after the first epoch draws "
    "different ones; "
    "turn persistent workers off to resume that exactly"
)


class Position(TypedDict):
    """Where a loader is in its pass."""

    fetched: int
    is_first_pass: bool
    is_exhausted: bool
    begun: Draws  # before iter()
    first: Draws  # before the first fetch, where most samplers draw their order
    recent: list[Draws]  # before each of the last fetches
    digests: list[str | None]  # of the last batches
    own: dict[str, Any]  # the loader's generators now
    state: Any  # of a loader that has one


class TrackedLoader:
    """Iterates as its loader does. `ahead` is 1 if whoever iterates holds a batch that no step has had yet."""

    def __init__(self, loader: Any, warn: Callable[[str], None]) -> None:
        self.loader, self.ahead = loader, 0
        self.is_muted = False  # it has no batches, and its loader is left alone
        self._base = getattr(loader, "base_dataloader", loader)  # Accelerate's own state omits the order
        self.is_stateful = self._base is loader and hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._warn, self._randomness = warn, Randomness(loader)
        self._position: Position | None = None
        self._is_pending = False  # the next iter() goes to `_position`
        self._digests: deque[BatchDigest] = deque(maxlen=_COMPARED)
        if self._has_persistent_workers():
            warn(_PERSISTENT)

    def __len__(self) -> int:
        return len(self.loader)

    def position_after(self, count: int) -> Position:
        """For a pass of which only the number of its batches is known."""
        position = new_position(self._randomness.read() | {"own": {}}, is_first_pass=True)
        position["fetched"] = count
        return position

    def __iter__(self) -> Iterator[Any]:
        if self.is_muted:
            return iter(())
        if self._is_pending and self._position:
            self._is_pending = False
            with keeping_global_generators():
                held, rest = self._resume(self._position)
            return itertools.chain(held, self._follow(rest, self._position))
        begun = self._randomness.read()
        self._position = position = new_position(begun, is_first_pass=self._position is None)
        self._digests.clear()
        return self._follow(iter(self.loader), position)

    def _follow(self, batches: Iterator[Any], position: Position) -> Iterator[Any]:
        while not position["is_exhausted"]:
            draws = self._randomness.read()
            state = copy.deepcopy(self.loader.state_dict()) if self.is_stateful and self.ahead else None
            try:
                batch = next(batches)
            except StopIteration:
                position["is_exhausted"] = True
                return
            position["first"] = position["first"] if position["fetched"] else draws
            position["recent"] = [*position["recent"][1 - _NOTED :], draws]
            position["fetched"], position["state"] = position["fetched"] + 1, state
            if not self.is_stateful:
                self._digests.append(BatchDigest(batch))
            yield batch

    def state_dict(self) -> Position | None:
        if self._is_pending or not self._position:
            return self._position
        position = self._position.copy()
        position["digests"], position["own"] = [each.text() for each in self._digests], self._randomness.read_own()
        if self.is_stateful and (position["is_exhausted"] or not self.ahead):
            position["state"] = self.loader.state_dict()
        return position

    def load_state_dict(self, position: Position | None, expects_same_batches: bool = True) -> None:
        self._position, self._is_pending, self.is_muted = position and position.copy(), bool(position), False
        if self._position and not expects_same_batches:
            self._position["digests"] = []

    def end_pass(self) -> None:
        """After `load_state_dict`, if no batch of that pass is wanted."""
        if self._position:
            self._position["is_exhausted"] |= not self.is_stateful
            iter(self)

    def _resume(self, position: Position) -> tuple[list[Any], Iterator[Any]]:
        held: list[Any] = []
        rest: Iterator[Any] = iter(())
        if self._randomness.lacks_generators(position["own"]):
            next(iter(self._base), None)
        if self.is_stateful and position["state"] is not None:
            self._randomness.write(position["begun"])
            self.loader.load_state_dict(position["state"])
            rest = iter(self.loader)
            for draws in position["recent"][-1:] if self.ahead and not position["is_exhausted"] else ():
                self._randomness.write(draws)
                held += itertools.islice(rest, 1)
        elif position["is_exhausted"]:
            start_workers(self.loader, self._has_persistent_workers())
        else:
            held, rest = self._replay(position)
        self._randomness.write_own(position["own"])
        return held, rest

    def _replay(self, position: Position) -> tuple[list[Any], Iterator[Any]]:
        expected = position["digests"]
        if self._can_skip_indices() and (skipped := position["fetched"] - _NOTED - 1) > 0:
            held, rest = self._fetch_again(position, skipped)
            if self._on_all_ranks(not expected or expected == self._last_digests(len(expected))):
                return held, rest
        held, rest = self._fetch_again(position, 0)
        if any(old not in (None, new) for old, new in zip(expected, self._last_digests(len(expected)), strict=True)):
            self._warn(_OTHER_BATCHES)
        return held, rest

    def _last_digests(self, count: int) -> list[str | None]:
        found: list[str | None] = [*[""] * count, *(each.text() for each in self._digests)]
        return found[len(found) - count :]

    def _fetch_again(self, position: Position, skipped: int) -> tuple[list[Any], Iterator[Any]]:
        count, recent, last = position["fetched"], position["recent"], []
        if self._has_persistent_workers():
            self._base._iterator = None
            start_workers(self.loader, not position["is_first_pass"])
        self._digests.clear()
        moments = dict(enumerate(recent, count - len(recent))) | {skipped: position["first"]}
        with _skipping_indices(self._base, skipped):
            self._randomness.write(position["begun"])
            batches = iter(self.loader)
            for index in range(skipped, count):
                if draws := moments.get(index):
                    self._randomness.write(draws)
                if not (last := list(itertools.islice(batches, 1))):
                    break
                self._digests.append(BatchDigest(last[0]))
        return last[: self.ahead], batches

    def _has_persistent_workers(self) -> bool:
        return bool(getattr(self._base, "persistent_workers", False))

    def _can_skip_indices(self) -> bool:
        data = getattr(getattr(loaded_torch(), "utils", None), "data", None)
        is_indexed = data and type(self._base).__iter__ is data.DataLoader.__iter__
        is_dispatched = "Dispatcher" in type(self.loader).__name__  # rank 0 fetches for all
        return bool(
            data and is_indexed and not is_dispatched and not isinstance(self._base.dataset, data.IterableDataset)
        )

    def _on_all_ranks(self, is_true: bool) -> bool:
        """Accelerate's ranks begin each pass together."""
        return is_true if self._base is self.loader else all(sys.modules["accelerate.utils"].gather_object([is_true]))


def new_position(begun: Draws, is_first_pass: bool) -> Position:
    return Position(
        fetched=0,
        is_first_pass=is_first_pass,
        is_exhausted=False,
        begun=begun,
        first={},
        recent=[],
        digests=[],
        own={},
        state=None,
    )


def set_epoch(parts: Iterable[Any], epoch: int) -> None:
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def has_workers(loader: Any) -> bool:
    """Whether persistent workers of its run."""
    return getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None


def start_workers(loader: Any, is_wanted: bool) -> None:
    """Starting persistent workers draws their seed, which their later passes do not."""
    if is_wanted:
        iter(getattr(loader, "base_dataloader", loader))


class _SkippingSampler:
    """Leaves out the start of the first pass that is read."""

    def __init__(self, sampler: Iterable[Any], count: int) -> None:
        self._sampler, self._count = sampler, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        count, self._count = self._count, 0
        yield from itertools.islice(self._sampler, count, None)


@contextlib.contextmanager
def _skipping_indices(loader: Any, count: int) -> Iterator[None]:
    if not count:
        yield
        return
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(loader)[name] = _SkippingSampler(sampler := getattr(loader, name), count)
    try:
        yield
    finally:
        vars(loader)[name] = sampler
