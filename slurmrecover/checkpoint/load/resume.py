"""All that surrounds a restore: where the run goes on from, and how the checkpoint differs from the script."""

from collections.abc import Collection
from typing import Any

from slurmrecover.checkpoint.context import JobContext
from slurmrecover.checkpoint.folder import Folder, Mark, Rollback
from slurmrecover.checkpoint.load import foreign
from slurmrecover.checkpoint.load.initialize import initialize
from slurmrecover.checkpoint.load.restore import Restore, Restored
from slurmrecover.checkpoint.peers.forecast import why_no_copies
from slurmrecover.checkpoint.runtime.lock import Origin
from slurmrecover.checkpoint.save.nan_guard import NanGuard
from slurmrecover.checkpoint.state.fingerprint import describe_overridden, read_hyperparameters
from slurmrecover.errors import CheckpointError
from slurmrecover.protocol import client

_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "SLURMRECOVER_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


def resume(
    job: JobContext, only: Collection[object] | None, step: int | str | None, is_first: bool, goes_on: bool
) -> tuple[int | None, dict[str, Any] | None]:
    """Returns the step and its generators. Leaves the owner no origin if the state is not that step's whole."""
    overwrite, guard, others_newest = (
        job.settings.overwrite,
        NanGuard(job.settings.allow_nan),
        job.owner.other_jobs_newest(),
    )
    goes_back = step is not None if only is None else overwrite
    rollback = Rollback(client.current_job(), ascii((step, only))) if goes_back else None
    if is_repeat := is_first and rollback and job.ranks.from_rank_0(_has_gone_back_before, job.folder, rollback):
        only = step = rollback = None
    restored = (restore := Restore(job, guard, only)).run(step)
    warnings = restore.warnings if restore.latest_attempt else job.ranks.on_rank_0(_find_foreign, job, goes_on) or []
    notes = ["this job rolled back with restore() before its restart, and does not do so again"] if is_repeat else []
    initialized = "" if restored or job.has_detached_weights else initialize(job)
    if restored and only is None:
        is_tolerated = (restored.snapshot, Mark.TOLERATED) in restore.verdicts
        guard.resume(job.state, restored.contents, restored.is_resharded, not is_tolerated)
        notes += [job.ranks.on_rank_0(job.folder.run_io, _name_last_finite, job.folder) or ""] if is_tolerated else []
        warnings += check_hyperparameters(job, restored.contents.hyperparameters) if is_first else []
    elif not restored or overwrite:
        guard.begin(job.state, may_be_replaced=not goes_on)
        if restored and only:
            warnings.append(f"only {list(only)} are restored, and the other keys keep their initial values")
    if not restored or only is None or overwrite:
        parent = restored.snapshot if restored else None
        job.owner.origin = Origin(parent, restore.latest_attempt, others_newest, rollback, tuple(restore.verdicts))
    job.guard = guard
    start = _describe(job, restored) if restored else f"no checkpoint yet in {job.folder.path}"
    start += f", so {initialized}" if initialized else ""
    job.announcer.start(job.keeper, start, why_no_copies(job) if only is None or overwrite else None)
    if step is None and is_first and job.network.makes_copies:
        notes += job.ranks.on_rank_0(job.folder.run_io, _tell_of_fallback, job.folder, restore, restored) or []
    for text in notes:
        job.announcer.say(f"{text}.")
    for text in warnings:
        job.announcer.warn_once(text)
    if restored and job.ranks.rank == 0:
        job.daemon.report_resumed(restored.snapshot.step)
    if restored:
        restore.renew_copies(restored)  # last, so that no collective waits behind it
    return restored.snapshot.step if restored else None, restore.generators


def peek(job: JobContext, key: object) -> Origin:
    """Loads one entry of the newest step, and says nothing. Returns the origin of a run that replaces it."""
    restored = (restore := Restore(job, NanGuard(job.settings.allow_nan), [key])).run(None)
    return Origin(restored.snapshot if restored else None, restore.latest_attempt, verdicts=tuple(restore.verdicts))


def _describe(job: JobContext, restored: Restored) -> str:
    text = f"resumed after step {restored.snapshot.step} in {job.folder.path}" + ", from memory" * bool(
        restored.from_memory
    )
    if 0 < restored.from_memory < restored.saved_by:
        text += f" on {restored.from_memory} of {restored.saved_by} ranks"
    if restored.from_peers:
        text += f" (a peer's, for {restored.from_peers} of {restored.saved_by} ranks)"
    return text + (f", saved with a world size of {restored.saved_by}" if restored.saved_by != job.ranks.size else "")


def is_restart() -> bool:
    return any(map(client.launch_count, _RESTART_COUNTS))


def _tell_of_fallback(folder: Folder, restore: Restore, restored: Restored | None) -> list[str]:
    """Snapshots that outlive a run are in memory, or flushed. Where all their nodes died, they leave no trace."""
    if not (restore.latest_attempt and (is_restart() or restore.has_passed_over_unfinished)):
        return []
    if restored and (restored.from_memory or not folder.has_mark(restored.snapshot, Mark.PLANNED)):
        return []
    fallback = (
        "falls back to its last checkpoint on disk" if restored else "starts from scratch, with no checkpoint on disk"
    )
    return [f"no later snapshot is left on the last run's nodes or their peers, so the job {fallback}"]


def _has_gone_back_before(folder: Folder, rollback: Rollback) -> bool:
    """A script that starts with `restore(step=N)` would otherwise lose all its progress at each fault."""
    return is_restart() and folder.run_io(folder.last_rollback) == rollback


def _name_last_finite(folder: Folder) -> str:
    """In case the array that was tolerated holds weights after all."""
    step = next((each.snapshot.step for each in folder.checkpoints() if Mark.FINITE in each.marks), None)
    fix = "" if step is None else f"; if that is wrong, `slurmrecover checkpoint rollback` to step {step}"
    return f"this step holds inf or NaN that its run did not begin with, which looks intended{fix}"


def _find_foreign(job: JobContext, goes_on: bool) -> list[str]:
    """After a `restore()`, the script can load another tool's checkpoint itself. `steps()` alone would just begin."""
    found = None if job.settings.init_from else job.folder.run_io(foreign.find, job.folder.path)
    if found and found.tool and goes_on and not job.settings.overwrite:
        raise CheckpointError(f"{found}; to start from it, {found.fix}. To start from scratch, choose another folder.")
    return [f"{found}, so this run starts from the state that the script has built; see init_from"] if found else []


def check_hyperparameters(job: JobContext, first: dict[str, str] | None) -> list[str]:
    warning = describe_overridden(job.fingerprint.hyperparameters, first, read_hyperparameters(job.state))
    job.fingerprint.hyperparameters |= first or {}
    return [warning] if warning else []
