"""The class that a training script uses."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Literal

from slurmrecover.checkpoint import settings
from slurmrecover.checkpoint.context import JobContext
from slurmrecover.checkpoint.folder import Metric
from slurmrecover.checkpoint.loops import KernelLoop, run_steps
from slurmrecover.checkpoint.session import SLOW_SECONDS, Session
from slurmrecover.checkpoint.settings import Settings
from slurmrecover.errors import CheckpointError
from slurmrecover.system.text import warn


class Checkpointer:
    """Keeps `state` safe from the death of its process, of its GPU and of its node.

    `state` is a dict of modules, optimizers, anything else with `state_dict()`, tensors, arrays and plain
    values. A snapshot of step N is the state after step N. Every rank must make the same calls.

    Args:
        snapshot_every, persist_every: Steps, or a duration such as "10m". Automatic by default.
        peers: On how many other nodes each snapshot gets a copy, so that it outlives its own. 0 for none.
        keep: How many of the checkpoints that you or the schedule made are left on disk.
        keep_every: Steps between checkpoints that stay for good.
        best, keep_best: Whether the "min" or the "max" of `save(metric=)` is best, and how many such steps stay.
        on_durable: Called with each checkpoint's step and folder once it is durable, on a thread of rank 0.
        init_from: Weights to start from while the folder holds no checkpoint: a DCP folder, safetensors or another run.
        init_keys: Keys of the state to take from there, which may name optimizers. By default, modules and arrays.
        overwrite: Whether a save without a `restore()` may replace the run that the folder holds.
        allow_nan: Keys of the state whose inf and NaN are never taken for a divergence.
        overhead: The share of the job's time that automatic intervals may cost.
        mtbf: The mean time between this job's failures, if you know it.
        compression: None, "lz4" or "zstd".
        timeout: How long the folder may hang or fail before that is an error.
        replicated: Keys of the state that are alike on all ranks, where DDP or DTensor does not show it.
        reset_on_resize: Keys of the state that are not restored when the number of ranks has changed.
        allow_pickle: Whether objects that have no other way are pickled and unpickled.
        overlap: Whether the copy from a GPU may run beside the next forward and backward pass.
        independent: This process is no rank of a group, whatever its environment suggests.
        on_hang: What to do when `steps()` stalls on all ranks: "report", "restart" or "ignore".
        hang_after: The least time without a step that counts as a hang. The rest is learned.
        stragglers: Whether the ranks' times are compared.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: dict[str, Any],
        *,
        snapshot_every: int | str | None = None,
        persist_every: int | str | None = None,
        peers: int = Settings.peers,
        keep: int = Settings.keep,
        keep_every: int | None = Settings.keep_every,
        best: Literal["min", "max"] | None = Settings.best,
        keep_best: int = Settings.keep_best,
        on_durable: Callable[[int, Path], object] | None = None,
        init_from: str | os.PathLike[str] | None = None,
        init_keys: Collection[str] | None = None,
        overwrite: bool = Settings.overwrite,
        allow_nan: Collection[str] = Settings.allow_nan,
        overhead: float = Settings.overhead,
        mtbf: float | str | None = Settings.mtbf,
        compression: str | None = Settings.compression,
        timeout: float | str = Settings.timeout,
        replicated: Collection[str] = Settings.replicated,
        reset_on_resize: Collection[str] = Settings.reset_on_resize,
        allow_pickle: bool = Settings.allow_pickle,
        overlap: bool = Settings.overlap,
        independent: bool = Settings.independent,
        on_hang: Literal["report", "restart", "ignore"] = Settings.on_hang,
        hang_after: float | str = Settings.hang_after,
        stragglers: bool = Settings.stragglers,
    ) -> None:
        if not isinstance(state, dict):
            raise CheckpointError(f'The state is a {type(state).__name__}; pass a dict, like {{"model": model}}.')
        if not (on_durable is None or callable(on_durable)):
            raise CheckpointError(f"on_durable={on_durable!r} cannot be called; pass a function of a step and a path.")
        chosen = Settings.checked(locals(), state)
        self._job = JobContext(settings.folder_path(directory), state, chosen, on_durable)
        self._session = Session(self._job)
        self._last_kernel_loop: KernelLoop | None = None

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session, step = self._session, self._session.in_step
        if error is None and step is not None and not (session.snapshotter and session.snapshotter.last_step >= step):
            last = "nothing" if session.latest_step is None else f"step {session.latest_step}"
            self._job.announcer.say(
                f"the loop exited during step {step}, which is not saved; {last} is. "
                "To keep a complete step, call save() before you leave the loop."
            )
        if session.watch:
            session.watch.close()
        try:
            session.close(failed=error is not None)
        except CheckpointError as failure:
            if error is None:
                raise
            if str(failure) != str(error):
                warn(str(failure))  # the job's own error is the one to raise

    def steps(self, total: int) -> Iterator[int]:
        """Restores, then yields the steps below `total` that are still to do, and snapshots between them."""
        return run_steps(self._session, total)

    def restore(self, *, step: int | Literal["best"] | None = None, only: Collection[str] | None = None) -> int | None:
        """Loads the newest good checkpoint into the state, in place. Returns its step, or None if there is none.

        With `step`, it loads that one or raises. If the job then goes on from there, the later steps are pinned.
        With `only`, just those keys are loaded, whatever else the checkpoint holds.
        """
        chosen = step if step is None or step == "best" else settings.step_number(step)
        keys = None if only is None else settings.keys(only, "only", self._job.state)
        return self._session.restore(keys, chosen, to_write=False)

    def snapshot(self, step: int | None = None) -> None:
        """Copies the state to memory that outlives this process. By default it is the step after the latest."""
        step = self._session.default_step() if step is None else settings.step_number(step)
        self._session.snapshot(step)
        self._session.stop_if_asked(step)

    def save(self, step: int | None = None, *, keep: bool = False, metric: Any = None) -> None:
        """Snapshots the state, and starts writing it to disk.

        With `keep`, the step stays for good. With `metric`, a number, it stays while it is among the best.
        """
        session, ranks, best = self._session, self._job.ranks, self._job.settings.best
        step = session.default_step() if step is None else settings.step_number(step)
        number = settings.metric(metric, best)
        save = session.planned(step)._replace(is_pinned=ranks.total([settings.flag(keep, "keep")]) != [0])
        # That of the lowest rank that has one, which in a pipeline is of the last stage.
        if best and (found := ranks.first([] if number is None else [number])):
            save = save._replace(metric=Metric(found[1][0], best))
        session.save(step, save)
        session.stop_if_asked(step)

    def report_loss(self, loss: Any) -> None:
        """Notes a step's loss, to notice spikes and losses that stay inf or NaN. It does not wait for the GPU."""
        session = self._session
        saved = session.snapshotter.last_step + 1 if session.snapshotter else session.next_step or 0
        self._job.guard.losses.add(saved if session.in_step is None else session.in_step, loss)

    def slow(self, limit: float | str = SLOW_SECONDS) -> contextlib.AbstractContextManager[None]:
        """Marks a section of a step that may show no sign of life for up to `limit`, and is no hang."""
        return self._session.slow(settings.seconds(limit, "limit"))

    def collective(self) -> contextlib.AbstractContextManager[None]:
        """Marks a wait for other ranks that is neither DDP's nor FSDP2's, so that stragglers can be told."""
        return self._session.watch.stopwatch.waiting() if self._session.watch else contextlib.nullcontext()

    def wait(self) -> None:
        """Returns when every rank's saves are durable, and raises if the last is not one to resume from."""
        self._session.wait()

    def close(self) -> None:
        """Writes the last snapshots to disk, waits for `on_durable`, frees the memory and unlocks the folder."""
        self._session.close(failed=False)

    def _kernel_loop(self) -> KernelLoop:
        self._last_kernel_loop = KernelLoop.of(self._session, self._last_kernel_loop)
        return self._last_kernel_loop
