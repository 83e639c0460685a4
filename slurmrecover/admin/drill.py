"""Rehearses a recovery: of a small job of our own on this node, or of a job that its owner names."""

import asyncio
import contextlib
import os
import pwd
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from slurmrecover.admin import drill_job, explain
from slurmrecover.config import schema
from slurmrecover.core.model.job_history import Interruption, read_history
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.processes import as_user
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError
from slurmrecover.slurm.programs import SHARES_MEMORY
from slurmrecover.system.text import printable

_LOOK_SECONDS = 0.3
_AFTERMATH_SECONDS = 15.0
_SCRATCH = "/var/tmp"  # local, since root often cannot write to shared folders


class Check(Struct):
    """One step of the rehearsal, and how it went."""

    name: str
    passed: bool | None  # None: it was not rehearsed
    detail: str


class Result(Struct):
    job: str
    passed: bool
    checks: list[Check]
    interruption: Interruption | None


class Drill:
    """Raises the drill's fault, and follows the job until it runs again."""

    def __init__(self, settings: schema.Slurm, patience: float, say: Callable[[str], None]) -> None:
        self._slurm = SlurmCommands(settings)
        self._patience = patience
        self._say = say

    async def of_node(self, user: str | None, sbatch_options: Sequence[str]) -> Result:
        status = client.ask(wire.AskStatus(), wire.Status)
        if not os.access(wire.socket_path().with_name(wire.ADMIN_SOCKET), os.W_OK):
            raise SlurmRecoverError("Only root may drill the node. To drill a job of yours: slurmrecover drill JOB")
        if status.mode == "paused":
            raise SlurmRecoverError("No job can be restarted here: the mode is paused.")
        if status.incidents:
            raise SlurmRecoverError(
                f"This node has an open fault ({status.incidents[0].summary}); drill another node, or if the "
                "fault is fixed, run: slurmrecover release"
            )
        node = await self._slurm.node(status.node)
        if node.out_of_service:
            raise SlurmRecoverError(f"{status.node} is out of service ({printable(node.reason)}); drill another node.")
        owner = _account(user)
        folder = Path(tempfile.mkdtemp(prefix="slurmrecover-drill-", dir=_SCRATCH))
        os.chown(folder, owner.pw_uid, -1)
        name = None
        try:
            name = await self._submit(status.node, node.partitions, owner.pw_uid, folder, sbatch_options)
            result = await self._rehearse(name, status.node, folder)
        except SlurmRecoverError as error:
            kept = f" The job's output is in {folder}." if any(folder.iterdir()) else ""
            raise SlurmRecoverError(f"{error}{kept}") from None
        finally:
            if name:
                await self._cancel(name)
            with contextlib.suppress(OSError):
                folder.rmdir()
        if result.passed:
            shutil.rmtree(folder, ignore_errors=True)
        else:
            self._say(f"The job's output is in {folder}.")
        return result

    async def of_job(self, name: str) -> Result:
        explain.require_job_id(name)
        job = await self._slurm.job(name)
        if job is None or not job.running:
            state = f"is {job.state}" if job else "is not known to Slurm"
            raise SlurmRecoverError(f"Job {name} {state}; a drill needs a running job of yours.")
        if os.getuid() not in (0, job.uid):
            raise SlurmRecoverError(f"Job {name} is not yours.")
        mode = await self._reach_daemon_of(job)
        self._say(f"Job {name} will be stopped and restarted, as after a fault. It may have to wait in the queue.")
        entry = await self._await_outcome(job)
        if entry and entry.watched and entry.saved_step is not None and entry.is_restart and await self._runs(name):
            await self._until(name, lambda later: _has_resumed(later, job), self._patience)
            entry = await self._entry(job)
        later = await self._slurm.job(name)
        is_back = bool(entry and entry.launch) or (later is not None and later.restarts > job.restarts)
        checks = [_requeued(entry, is_back), _saved(entry), *_observes(mode)]
        return _result(name, checks, entry)

    async def _runs(self, name: str) -> bool:
        return (job := await self._slurm.job(name)) is not None and not job.queued

    async def _submit(
        self, node: str, partitions: Sequence[str], uid: int, folder: Path, options: Sequence[str]
    ) -> str:
        script = shlex.join(["exec", sys.executable, "-I", "-m", drill_job.__name__])
        defaults = ("--job-name=slurmrecover-drill", "--time=10", "--mem=500M", f"--partition={partitions[0]}")
        fixed = ("--parsable", "--requeue", "--comment=recover", f"--nodelist={node}", "--nodes=1", f"--chdir={folder}")
        command = ("sbatch", *defaults, *options, *fixed, "--output=output", f"--wrap={script}")
        try:
            done = await self._slurm.programs.run(*command, through=["env", "-C", "/", *as_user(uid, [])])
        except SlurmError as error:
            advice = "Choose the job's user with --user, or give sbatch more options, as in: drill -- --account=ops"
            raise SlurmRecoverError(f"{error} {advice}") from None
        return done.output.strip().partition(";")[0]

    async def _rehearse(self, name: str, node: str, folder: Path) -> Result:
        self._say(f"Submitted job {name}; waiting for it to run on {node}.")
        job = await self._until(name, lambda each: (folder / drill_job.READY).exists() or _is_over(each))
        if job is None or not job.running or not (folder / drill_job.READY).exists():
            state = f"{job.state}, reason {printable(job.reason)}" if job else "gone"
            raise SlurmRecoverError(f"Job {name} did not start ({state}); choose an idle node, or raise --wait.")
        before = client.ask(wire.AskEvents(limit=1), wire.Events).events
        client.ask(wire.Drill(job.id, drains=True), wire.Done)
        self._say("Injected the fake fault.")
        entry = await self._await_outcome(job)
        await self._until(name, lambda each: (folder / drill_job.RESUMED).exists() or _is_over(each))
        later = await self._until(name, lambda each: _has_resumed(each, job), _AFTERMATH_SECONDS)
        entry = await self._entry(job) or entry
        events = client.ask(wire.AskEvents(before[0].id if before else 0), wire.Events).events
        said = [event for event in events if event.kind in ("node", "alert")]
        is_back = not (await self._slurm.node(node)).ours
        has_resumed = (folder / drill_job.RESUMED).exists()
        checks = [
            _drained(said),
            _requeued(entry, later is not None and later.restarts > job.restarts),
            _flushed(entry),
            Check("resume", has_resumed, "The new run restored its state." if has_resumed else "It has not resumed."),
            Check("node", is_back, "The node is in service." if is_back else f"It is still drained. {said[-1].text}"),
        ]
        return _result(name, checks, entry)

    async def _reach_daemon_of(self, job: JobRecord) -> str:
        """Returns its mode, if that was heard."""
        with contextlib.suppress(client.NoDaemonError):
            status = client.ask(wire.AskStatus(), wire.Status)
            if job.id in [each.id for each in await self._slurm.jobs_on(status.node)]:
                client.ask(wire.Drill(job.id), wire.Done)
                return status.mode
        step = (
            "--overlap",
            SHARES_MEMORY,
            f"--jobid={job.id}",
            "--nodes=1",
            "--ntasks=1",
            "--chdir=/",
            "--mpi=none",
            "--quiet",
        )
        trigger = (sys.executable, "-I", "-m", "slurmrecover", "drill", "--trigger", str(job.id))
        # The drill kills this step with the others, so its status says nothing.
        done = await self._slurm.programs.run("srun", *step, *trigger, tolerate=".|^$", through=as_user(job.uid, []))
        refusal = next((line for line in done.errors.splitlines() if line.startswith("Error: ")), None)
        if refusal:
            raise SlurmRecoverError(printable(refusal.removeprefix("Error: ")))
        if "triggered" not in done.output:
            later = await self._until(job.whole, lambda each: not each.running or each.restarts > job.restarts, 3)
            if later and later.running and later.restarts == job.restarts:
                raise SlurmRecoverError(
                    f"The job's daemon could not be reached ({printable(done.errors, 300)}); run this on one of "
                    "its nodes."
                )
        return done.output.partition("\n")[0]

    async def _await_outcome(self, job: JobRecord) -> Interruption | None:
        def is_told(later: JobRecord) -> bool:
            entry = _new_entry(read_history(later.admin_comment), job)
            return bool(entry and entry.outcome) or _is_over(later)

        await self._until(job.whole, is_told)
        return await self._entry(job)

    async def _entry(self, job: JobRecord) -> Interruption | None:
        told = await explain.gather(job.whole, self._slurm)
        return _new_entry(told.interruptions, job)

    async def _until(
        self, name: str, is_done: Callable[[JobRecord], bool], seconds: float | None = None
    ) -> JobRecord | None:
        began = time.monotonic()
        while (job := await self._slurm.job(name)) and not is_done(job):
            if (waited := time.monotonic() - began) > (seconds or self._patience):
                break
            await asyncio.sleep(max(_LOOK_SECONDS, waited / 20))
        return job

    async def _cancel(self, name: str) -> None:
        await self._slurm.programs.run("scancel", name, tolerate="already|Invalid job id")
        await self._until(name, _is_over, _AFTERMATH_SECONDS)  # its keeper writes until the epilog ends


def _account(user: str | None) -> pwd.struct_passwd:
    """Not root if it can be helped, since some sites refuse root's jobs, and some epilogs kill a user's processes."""
    name = user or (os.environ.get("SUDO_USER") if os.getuid() == 0 else None)
    try:
        account = pwd.getpwnam(name) if name else pwd.getpwuid(os.getuid())
    except KeyError:
        raise SlurmRecoverError(f"There is no user {name!r}; name another with --user.") from None
    if os.getuid() not in (0, account.pw_uid):
        raise SlurmRecoverError("Only root can run the job as another user; leave out --user.")
    return account


def _is_over(job: JobRecord) -> bool:
    return not (job.running or job.queued or job.completing)


def _new_entry(entries: list[Interruption], before: JobRecord) -> Interruption | None:
    last = max(
        (each.launch for each in read_history(before.admin_comment) if each.attempt == before.restarts), default=0
    )
    return next((each for each in entries if each.attempt == before.restarts and not 0 < each.launch <= last), None)


def _has_resumed(job: JobRecord, before: JobRecord) -> bool:
    entry = _new_entry(read_history(job.admin_comment), before)
    return _is_over(job) or (entry is not None and entry.resumed_step is not None)


def _drained(said: list[wire.JournalEvent]) -> Check:
    event = next((each for each in said if each.code.startswith("node.drain")), None)
    is_withheld = event and event.code in ("node.drain-withheld", "node.drained-by-others")
    passed = None if is_withheld else event is not None and event.code == "node.drained"
    return Check("drain", passed, event.text if event else "It was not tried.")


def _requeued(entry: Interruption | None, is_requeued: bool) -> Check:
    waiting = "It was requeued, and is waiting in the queue." if is_requeued else "It was not requeued in time."
    return Check("requeue", is_requeued, entry.outcome if entry and entry.outcome else waiting)


def _observes(mode: str) -> list[Check]:
    detail = "The daemon's mode is observe, so a real fault would not restart the job. Ask your admin for mode: act."
    return [Check("mode", None, detail)] * (mode == "observe")


def _flushed(entry: Interruption | None) -> Check:
    if entry and entry.saved_step is not None:
        return Check("flush", True, f"The snapshot of step {entry.saved_step} was flushed to disk.")
    problem = " ".join(entry.remarks) if entry else ""
    return Check("flush", False, problem or "The epilog did not reach the daemon; run: slurmrecover doctor")


def _saved(entry: Interruption | None) -> Check:
    if entry and entry.resumed_step is not None:
        return Check("save", True, f"The new run resumed from step {entry.resumed_step}.")
    if entry and entry.acknowledged:
        return Check("save", True, "The job confirmed its own save.")
    if entry and (entry.saved_step is not None or entry.remarks):
        flushed = _flushed(entry)
        return Check("save", flushed.passed, flushed.detail)
    return Check("save", None, "No save was seen; check the job's output for the step that it resumed from.")


def _result(name: str, checks: list[Check], entry: Interruption | None) -> Result:
    return Result(name, all(check.passed is not False for check in checks), checks, entry)
