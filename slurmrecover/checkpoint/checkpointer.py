"""The class that a training script uses."""

import operator
import os
import time
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

from slurmrecover.checkpoint import tree
from slurmrecover.checkpoint.attempt import Attempt, suspect_state_error
from slurmrecover.checkpoint.folder import Folder, Snapshot
from slurmrecover.checkpoint.image import ImageReader, ImageWriter
from slurmrecover.checkpoint.link import KeeperLink
from slurmrecover.checkpoint.ranks import SingleRank, find_ranks
from slurmrecover.checkpoint.restore import choose, from_first_rank, say
from slurmrecover.checkpoint.schedule import Every, Schedule
from slurmrecover.checkpoint.stateful import GlobalGenerators
from slurmrecover.errors import CheckpointError


class Checkpointer:
    """Keeps `state` safe from the death of its process and of its GPU.

    `state` is a dict of modules, optimizers, anything else with `state_dict()`, tensors, arrays and plain
    values. A snapshot of step N is the state after step N. Every rank must make the same calls.

    `snapshot_every` and `persist_every` take a number of steps or a duration such as "10m". `keep` is
    the number of checkpoints left on disk. `independent` says that this process is no rank of a group,
    whatever its environment suggests.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: dict[str, Any],
        *,
        snapshot_every: int | str | None = None,
        persist_every: int | str | None = None,
        keep: int = 2,
        independent: bool = False,
    ) -> None:
        if not isinstance(state, dict):
            raise CheckpointError(f'The state is a {type(state).__name__}; pass a dict, like {{"model": model}}.')
        if keep < 2:
            raise CheckpointError("keep must be at least 2, since a GPU fault can make the newest checkpoint suspect.")
        self._folder = Folder(Path(directory).absolute())
        self._state = state
        self._snapshot_every = Every.parse(snapshot_every, "snapshot_every")
        self._persist_every = Every.parse(persist_every, "persist_every")
        self._keep = keep
        self._steps_run = -1
        self._ranks = SingleRank() if independent else find_ranks()
        self._link: KeeperLink | None = None
        self._attempt: Attempt | None = None
        self._parent: Snapshot | None = None

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.close()
        except CheckpointError as failure:
            if error is None:
                raise
            say(f"WARNING: {failure}")  # the job's own error is the one to raise

    def steps(self, total: int) -> Iterator[int]:
        """Restores, then yields the steps below `total` that are still to do, and snapshots between them."""
        if not hasattr(total, "__index__"):
            raise CheckpointError(f"steps() takes the whole number of steps in the run, not {total!r}.")
        if total <= self._steps_run:
            raise CheckpointError(
                f"steps({total}) has nothing to do after steps({self._steps_run}), since it counts the whole run; "
                "call it once with all epochs' steps, and take the epoch from the step."
            )
        restored = self.restore()
        first = 0 if restored is None else restored + 1
        schedule = Schedule(self._snapshot_every, self._persist_every, first - 1)
        for step in range(first, total):
            yield step
            if step == total - 1:
                self.save(step)
                self.wait()
            elif step >= schedule.next_step:
                self._snapshot_on_schedule(step, schedule)
        self._steps_run = total

    def restore(self) -> int | None:
        """Loads the newest checkpoint into the state, in place. Returns its step, or None if there is none."""
        self.close()
        self._link = KeeperLink(self._folder.path)
        self._parent = None
        if chosen := choose(self._ranks, self._folder):
            self._parent, image = chosen[0], ImageReader(chosen[1])
            state, generators = image.tree
            tree.check_same_keys(self._state, state, image)
            tree.put_back(self._state, state, "", image)
            tree.put_back(GlobalGenerators(), generators, "random", image)
        if self._ranks.rank == 0:
            self._announce(self._link)
        return self._parent.step if self._parent else None

    def snapshot(self, step: int) -> None:
        """Copies the state to memory that outlives this process."""
        self._snapshot_now(step)

    def save(self, step: int) -> None:
        """Snapshots the state, unless this step's snapshot has been taken, and starts writing it to disk."""
        if (attempt := self._snapshot_now(step)).poisoned:
            raise suspect_state_error()
        attempt.persist()

    def wait(self) -> None:
        """Returns when every rank's saves are durable."""
        if self._attempt:
            self._attempt.wait()

    def close(self) -> None:
        """Writes the last snapshots to disk and frees their memory."""
        attempt, link, self._attempt, self._link = self._attempt, self._link, None, None
        try:
            if attempt:
                attempt.close()
        finally:
            if link:
                link.close()

    def _announce(self, link: KeeperLink) -> None:
        start = f"resumed after step {self._parent.step}" if self._parent else "no checkpoint yet"
        protection = "snapshots outlive a crash, a GPU fault and the end of the job"
        if link.why_alone:
            protection = f"snapshots outlive only a crash of this process, because {link.why_alone}"
        say(f"{start} in {self._folder.path}; {protection}.")
        if self._parent:
            link.report_resumed(self._parent.step)

    def _current_attempt(self) -> Attempt:
        if self._link is None:
            # Nothing was restored, but what the folder holds stays as a fallback until it is pruned.
            self._link = KeeperLink(self._folder.path)
            newest = from_first_rank(self._ranks, self._folder, lambda: next(self._folder.checkpoints(), (0, 0)))
            self._parent = Snapshot(*newest) if newest[0] else None
            if self._parent and self._ranks.rank == 0:
                say(
                    f"WARNING: {self._folder.path} holds step {newest[1]}, which was not restored and will be replaced."
                )
        if self._attempt is None:
            self._attempt = Attempt(self._folder, self._parent, self._ranks, self._link, self._keep)
        return self._attempt

    def _snapshot_now(self, step: int) -> Attempt:
        step, attempt = operator.index(step), self._current_attempt()
        if step < (attempt.last_step or 0):
            raise CheckpointError(f"Step {step} comes before step {attempt.last_step or 0}; steps must count upwards.")
        if step != attempt.last_step and attempt.agree(wait=True)[0]:
            attempt.copy(step, self._image)
        return attempt

    def _snapshot_on_schedule(self, step: int, schedule: Schedule) -> None:
        """Skips a snapshot rather than stall the job, unless it is one to persist."""
        attempt, must_persist = self._current_attempt(), step >= schedule.persist_step
        proposals = (schedule.wanted_gap(step), schedule.persist_is_overdue())
        ready, (gap, overdue) = attempt.agree(must_persist, proposals)
        if ready and step > (-1 if attempt.last_step is None else attempt.last_step):
            began = time.monotonic()
            attempt.copy(step, self._image)
            schedule.stall = time.monotonic() - began
        if ready and (must_persist or overdue):
            attempt.persist()
            schedule.persisted()
        schedule.advance(step, gap)

    def _image(self) -> ImageWriter:
        named: dict[str, Any] = {}
        parts = [
            tree.take_apart(self._state, "", named),
            tree.take_apart(GlobalGenerators(), "random", named),
        ]
        return ImageWriter(parts, named)
