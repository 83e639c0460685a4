"""Runs a Checkpointer's `StepLoop` from a framework's hooks."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from slurmrecover.checkpoint.checkpointer import Checkpointer
from slurmrecover.checkpoint.load.initialize import initialize
from slurmrecover.checkpoint.load.resume import check_hyperparameters, is_restart, peek
from slurmrecover.checkpoint.loops import StepLoop
from slurmrecover.checkpoint.runtime.lock import Origin
from slurmrecover.checkpoint.state.fingerprint import Fingerprint
from slurmrecover.checkpoint.state.stateful import GlobalGenerators
from slurmrecover.errors import CheckpointError
from slurmrecover.protocol import client

PROGRESS = "trainer"  # the key of a framework's own bookkeeping


class GivenCheckpoint(NamedTuple):
    """A framework's own checkpoint, which the script asks it to resume from."""

    path: str
    is_latest: bool  # the script has asked for whichever is the last, not for this one

    def identify(self) -> str:
        with contextlib.suppress(OSError):  # it can be a URL
            return f"{os.path.realpath(self.path)} {os.stat(self.path).st_mtime_ns}"
        return self.path


class Driver:
    """What a framework's hooks call: it restores, begins and ends steps, and closes."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: dict[str, Any],
        options: dict[str, Any],
        on_finish: Callable[[], None] = lambda: None,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_finish, self._on_failure = on_finish, on_failure
        self.checkpointer, self.state = Checkpointer(directory, state, **options), state
        self.has_step_ended = False  # and the Checkpointer has not been told, since more belongs to it
        self.is_resized = self._is_detached = False
        self.directory = os.fspath(directory)
        self._session, self._job = self.checkpointer._session, self.checkpointer._job
        self._job.leave_to_framework(PROGRESS)
        self.warn, self.say = self._job.announcer.warn_once, self._job.announcer.say
        self._loop: StepLoop | None = None
        self._restored: int | None = None
        self._replaced: Origin | None = None  # by the framework's own checkpoint
        self._began_from = ""
        self._slow = contextlib.ExitStack()

    def restore(self, given: GivenCheckpoint | None = None, regrow: Callable[[Any], bool] | None = None) -> bool:
        """False if the framework is to start as it would without us.

        If the state does not fit, `regrow` gets the saved `PROGRESS`, and returns whether it has added what lacks.
        """
        self._is_detached = self._job.has_detached_weights
        if given and self._goes_back_to(given):
            return False
        try:
            self._restored = self.checkpointer.restore()
        except CheckpointError:
            if not (regrow and regrow(self._peek()[1])):
                raise
            self._restored = self.checkpointer.restore()
        if self._restored is None:
            return False
        lineage, ranks = self.state.get(PROGRESS, {}).get("lineage", {}), self._job.ranks.size
        self._began_from, self.is_resized = lineage.get("began_from", ""), lineage.get("ranks", ranks) != ranks
        if self.is_resized:
            self.warn("the number of ranks has changed, so the rest of this epoch may repeat or omit samples")
        return True

    def _peek(self) -> tuple[Origin, dict[str, Any]]:
        entry = self.state[PROGRESS]
        origin = peek(self._job, PROGRESS)
        progress, self.state[PROGRESS] = self.state[PROGRESS], entry
        return origin, progress if origin.parent else {}

    def _goes_back_to(self, given: GivenCheckpoint) -> bool:
        """It does so once. After that the script still names it, at each fault and in each later job."""
        identity, (origin, progress) = self._job.ranks.from_rank_0(given.identify), self._peek()
        lineage = progress.get("lineage", {})
        has_job_gone_on = is_restart() and lineage.get("job", client.current_job()) == client.current_job()
        if origin.parent and (given.is_latest or has_job_gone_on):
            return False
        if lineage.get("began_from") == identity:
            self.say(
                f"this run began from {given.path} and has trained further since; to roll back again, touch that path."
            )
            return False
        if origin.parent:
            self.say(
                f"rolling back to {given.path}, as the script asks; remove that path to resume the latest snapshot."
            )
        self._replaced, self._began_from = origin, identity
        return True

    @contextlib.contextmanager
    def attaching(
        self, entries: dict[str, Any], progress: Callable[[], dict[str, Any]], is_tuned: bool = False
    ) -> Iterator[None]:
        """Puts the live objects in the place of `Detached` entries. The block loads what was restored for them.

        With `is_tuned`, the framework has chosen the learning rate, so another one is no edit of the script.
        """
        job, first = self._job, self._job.fingerprint.hyperparameters
        lineage = {"began_from": self._began_from, "job": client.current_job(), "ranks": job.ranks.size}
        self.state.update(entries, **{PROGRESS: _Progress(lambda: progress() | {"lineage": lineage})})
        job.fingerprint = Fingerprint(self.state) if self._is_detached else job.fingerprint
        yield
        if self._is_detached and self._restored is not None:
            for text in check_hyperparameters(job, first or None):
                if not is_tuned:
                    self.warn(text)

    def begin(self, steps_done: int) -> None:
        """Once the framework has loaded whatever it starts from."""
        if self._replaced:
            self._session.begin_at(steps_done, self._replaced)
        elif self._is_detached and self._restored is None and (text := initialize(self._job)):
            self.say(f"{text}.")

    def on_any_rank(self, is_true: bool) -> bool:
        return not self._job.ranks.all(not is_true)

    def restore_generators(self) -> None:
        if self._session.generators:
            GlobalGenerators().load_state_dict(self._session.generators)

    def go_on(self) -> None:
        """Between two steps. The first call also puts the random generators back as they were restored."""
        self.end_slow()
        if self._loop is None:
            self._loop = StepLoop(self._session)
            self._loop.begin_step(self._loop.first)
        elif self.has_step_ended:
            self._loop.end_step(step := self._session.default_step())
            self._loop.begin_step(step + 1)
        self.has_step_ended = False

    def begin_slow(self) -> None:
        self._slow.enter_context(self._session.slow())

    def end_slow(self) -> None:
        self._slow.close()

    def save(self) -> None:
        if self.has_step_ended:
            self.checkpointer.save()
            self._session.wait(is_last=True)

    def finish(self) -> None:
        """After the last step, and before the framework changes the weights for the end."""
        if self._loop is None and self._restored is not None:
            self._session.warn_of_finished_run("the trainer", self._restored)
        self.save()
        self._on_finish()
        self.begin_slow()

    def close(self, error: BaseException | None = None) -> None:
        if type(error).__name__ == "TrialPruned":  # Optuna ends a trial so, and goes on to the next
            self._on_finish()
        elif isinstance(error, Exception) and self._session.latest_step is not None:
            self._on_failure()
        self.end_slow()
        self._session.in_step = None  # the script could not have saved it
        self.checkpointer.__exit__(error and type(error), error, None)


class _Progress:
    """The entry `PROGRESS` once training runs."""

    def __init__(self, state_dict: Callable[[], dict[str, Any]]) -> None:
        self.state_dict = state_dict

    def load_state_dict(self, state: object) -> None:
        raise CheckpointError("A trainer cannot be restored while it runs.")


def check_release(package: str, oldest: tuple[int, int], newest: tuple[int, int]) -> str:
    """An adapter depends on the inside of its framework's loop. Returns a warning, or nothing."""
    version = sys.modules[package].__version__
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    tested = f"slurmrecover is tested with {package} {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}"
    if release < oldest:
        raise CheckpointError(f"{tested}, and cannot resume {version}; upgrade {package}.")
    return f"{tested}, and this is {version}; check that a killed and resumed run matches an uninterrupted one" * (
        release > newest
    )
