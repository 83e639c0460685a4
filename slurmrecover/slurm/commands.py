"""Reaches Slurm through its commands, which every site has.

Most calls ask about one job or one node. Those that have the controller list all nodes or all jobs say so: at 16,000
nodes that holds its locks for 50 to 250 ms.
"""

import contextlib
import math
import os
import re
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from slurmrecover.config import schema
from slurmrecover.core.model.slurm import (
    PUT_OFF_MARK,
    TOP_PRIORITY,
    Allocation,
    Demands,
    Dependent,
    Forecast,
    JobRecord,
    NodeGroup,
    NodeRecord,
    OutputFiles,
    Reservation,
    RunLimits,
    Slurmd,
)
from slurmrecover.slurm import parsing, probe
from slurmrecover.slurm.errors import PAUSE, SlurmError, SlurmUnavailableError
from slurmrecover.slurm.hostlist import compress, expand
from slurmrecover.slurm.programs import SlurmPrograms
from slurmrecover.system.subprocesses import Completed

_NO_SUCH_NODES = "node configuration is not available|node count|nodes are busy|node not available|topology"
_MAX_STEPS = 8  # a job with more is no one program that waits for a rank
_HAS_STARTED = "no longer pending|already finished|Invalid job id"
_FORECAST_SLACK = 5.0
_MAX_NAME = 600


def unknown_node(name: str) -> SlurmError:
    return SlurmError(f"Slurm knows no node {name}; set slurm.node in the config to this node's NodeName.")


class SlurmCommands:
    """All that we need from Slurm, through scontrol, squeue, sinfo and scancel. A refusal raises SlurmError."""

    def __init__(self, settings: schema.Slurm) -> None:
        self.programs = SlurmPrograms(settings)
        self._run = self.programs.run

    async def _update(self, *settings: str, tolerate: str | None = None) -> None:
        await self._run("scontrol", "update", *settings, tolerate=tolerate)

    async def _jobs(self, *selection: str) -> list[JobRecord]:
        table = parsing.Table(parsing.JOB_FIELDS)
        options = ("--noheader", "--all", "--local", table.option, *selection)
        done = await self._run("squeue", *options, tolerate="Invalid job id")
        return [parsing.job_record(row) for row in table.rows(done.output)]

    async def release(self) -> tuple[int, ...]:
        """Such as (24, 11, 5). The controller is not asked."""
        done = await self._run("scontrol", "--version")
        return tuple(map(int, re.findall(r"[0-9]+", done.output)[:3]))

    async def _node_rows(self, fields: tuple[str, ...], nodes: str) -> list[dict[str, str]]:
        table = parsing.Table(fields)
        options = ("--noheader", "--all", "--local", "--Node", f"--nodes={nodes}", table.option)
        rows = table.rows((await self._run("sinfo", *options, tolerate="Invalid node name")).output)
        return list(map(parsing.with_true_state, rows))

    async def node(self, name: str) -> NodeRecord:
        if not (rows := await self._node_rows(parsing.NODE_FIELDS, name)):
            raise unknown_node(name)
        return parsing.node_record(rows)

    async def slurmds(self, names: Iterable[str]) -> list[Slurmd]:
        """For more than one, it lists all nodes."""
        rows = await self._node_rows(parsing.SLURMD_FIELDS, compress(names))
        return list({row["NodeList"]: parsing.slurmd(row) for row in rows}.values())

    async def unanswering(self, names: Iterable[str]) -> list[str]:
        return await probe.unanswering(await self.slurmds(names))

    async def answering(self, slurmds: Sequence[Slurmd]) -> list[str]:
        return await probe.answering(slurmds)

    async def request_registration(self, name: str) -> None:
        """Of a node that is not drained, this changes nothing else: ReturnToService decides whether it returns."""
        await self._update(f"NodeName={name}", "State=UNDRAIN")

    async def has_registered(self, name: str) -> bool:
        """Its slurmd runs, and the controller hears it."""
        return any([each.is_responding and await probe.answers(each) for each in await self.slurmds([name])])

    async def mark_not_responding(self, names: Iterable[str]) -> None:
        """The controller takes that back as soon as a node answers it."""
        await self._update(f"NodeName={compress(names)}", "State=NoResp")

    async def slurmd_start(self, name: str) -> float | None:
        """As the controller has heard of it. Lists all nodes."""
        return parsing.node_time((await self._run("scontrol", "show", "node", name)).output, "SlurmdStartTime")

    async def boot_time(self, name: str) -> float | None:
        """By the controller's clock, as a job's start is. Lists all nodes."""
        return parsing.node_time((await self._run("scontrol", "show", "node", name)).output, "BootTime")

    async def controller_start(self) -> float | None:
        [started] = (await self.programs.site_config()).get("BOOT_TIME", [""])
        return float(started) if started.isdigit() else None

    async def drain(self, name: str, reason: str) -> None:
        await self._update(f"NodeName={name}", "State=DRAIN", f"Reason={reason}")

    async def resume(self, name: str) -> None:
        await self._update(f"NodeName={name}", "State=RESUME")

    async def set_down(self, name: str, reason: str) -> None:
        await self._update(f"NodeName={name}", "State=DOWN", f"Reason={reason}")

    async def set_weight(self, name: str, weight: int) -> None:
        await self._update(f"NodeName={name}", f"Weight={weight}")

    async def set_node_comment(self, name: str, text: str) -> None:
        await self._update(f"NodeName={name}", f"Comment={text}")

    async def reboot(self, name: str) -> None:
        """Once it is idle. It comes back as drained as it was."""
        # ASAP or nextstate would have Slurm undo the drain, an admin's too, before the node is verified.
        await self._run("scontrol", "reboot", name)

    async def cancel_reboot(self, name: str) -> None:
        await self._run("scontrol", "cancel_reboot", name, tolerate="in progress")

    async def nodes(self, only_out: bool = False) -> list[NodeGroup]:
        """Lists all nodes. With --Node, sinfo itself would take the square of their number."""
        table = parsing.Table((*parsing.GROUP_FIELDS, *["Comment"] * only_out))
        states = ["--states=down,drain,fail,reboot,reboot^"] * only_out
        done = await self._run("sinfo", "--noheader", "--all", "--local", "--exact", *states, table.option)
        return [parsing.node_group(row) for row in table.rows(done.output)]

    async def block_of(self, node: str) -> str:
        return parsing.block_of(node, (await self._run("scontrol", "show", "topology", tolerate="opology")).output)

    async def forecast(
        self,
        partition: str,
        reservation: str,
        demands: Demands,
        required: str,
        excluded: Iterable[str],
        delay: int,
        owner: tuple[int, int] | None = None,
    ) -> Forecast | None:
        """For a job of these demands that begins `delay` seconds from now. None if it never could start.

        Nothing is submitted. Without the top priority, which only root gets, the queue is added to the time.
        """
        values = {
            "partition": partition,
            "reservation": reservation,
            "nodes": demands.nodes,
            "segment": demands.segment,
            "constraint": demands.constraint,
            "time": math.ceil(demands.time_limit / 60) if demands.time_limit else "UNLIMITED",
            "nodelist": required,
            "exclude": compress(excluded),
            "begin": f"now+{delay}",
        }
        options = ("--test-only", "--job-name=slurmrecover-question")
        done = await self._submit(demands, values, options, owner, "--priority=TOP", tolerate=_NO_SUCH_NODES)
        found = re.search(r"to start at ([0-9]+) .* on nodes (\S+)", done.errors)
        return found and Forecast(tuple(expand(found[2])), int(found[1]) <= time.time() + delay + _FORECAST_SLACK)

    async def mail(self, job: JobRecord, allocation: Allocation, text: str) -> None:
        """Only the controller is sure to have a mailer, and it mails only of jobs. So one of this name is cancelled.

        It is held, and so never runs. If we die before the cancel, its deadline ends it.
        """
        values = {"partition": job.partition, "time": 1, "deadline": "now+5minutes", "mail-user": allocation.mail_user}
        options = (
            "--parsable",
            "--hold",
            "--mail-type=END",
            f"--job-name={text[:_MAX_NAME]} (This is a notice, not a real job.)",
        )
        done = await self._submit(allocation.demands, values, options, None if job.gid is None else (job.uid, job.gid))
        await self._run("scancel", done.output.partition(";")[0].strip())

    async def _submit(
        self,
        demands: Demands,
        values: Mapping[str, object],
        options: Sequence[str],
        owner: tuple[int, int] | None,
        *for_root: str,
        tolerate: str | None = None,
    ) -> Completed:
        """Root submits as the `owner`, a uid and a gid, only where it may not use that QOS or partition itself."""
        options = [*demands.options, *(f"--{name}={value}" for name, value in values.items() if value), *options]
        options += ["--ntasks-per-node=1", "--chdir=/", "--output=/dev/null", "--wrap=true"]
        submit = partial(self._run, "sbatch", *options, tolerate=tolerate)
        as_user = [f"--account={demands.account}"] if demands.account else []
        try:
            return await submit(*(as_user if os.getuid() else for_root))
        except SlurmError as refusal:
            if isinstance(refusal, SlurmUnavailableError) or owner is None or os.getuid():
                raise
            setpriv = ("setpriv", f"--reuid={owner[0]}", f"--regid={owner[1]}", "--clear-groups")
            return await submit(*as_user, through=setpriv)

    async def job(self, name: int | str) -> JobRecord | None:
        """By id, or as ARRAY_TASK. None if the controller has forgotten it."""
        jobs = await self._jobs("--states=all", f"--jobs={name}")
        return next((job for job in jobs if str(name) in (str(job.id), job.target)), None)

    async def jobs(self, ids: Iterable[int]) -> list[JobRecord]:
        """Those that the controller still knows. For more than one, it lists all jobs."""
        return await self._jobs("--states=all", f"--jobs={','.join(map(str, ids))}")

    async def state_of(self, job: JobRecord) -> JobRecord | None:
        """One call for a wait, where `job` makes two. Only state, restarts, priority and place are sure to be fresh."""
        shown = await self._run("scontrol", "--local", "show", "job", job.whole, tolerate="Invalid job id")
        fresh = parsing.with_state(job, shown.output)
        return fresh if fresh and (fresh.holds_nodes or fresh.queued) else await self.job(job.whole)

    async def limits_of(self, job: JobRecord) -> tuple[JobRecord, RunLimits]:
        """One call, which also refreshes the record as `state_of` does."""
        shown = await self._run("scontrol", "--local", "show", "job", job.target, tolerate="Invalid job id")
        return parsing.with_state(job, shown.output) or job, parsing.run_limits(shown.output, job, time.time())

    async def archived_admin_comment(self, name: str) -> str | None:
        """From accounting, where the site has it."""
        with contextlib.suppress(SlurmError):
            options = ("--allocations", "--noheader", "--parsable2", "--format=AdminComment")
            return (await self._run("sacct", f"--jobs={name}", *options)).output or None
        return None

    async def jobs_on(self, node: str) -> list[JobRecord]:
        """Those that hold resources there, COMPLETING ones too. Lists all nodes and all jobs."""
        return [job for job in await self._jobs(f"--nodelist={node}") if job.holds_nodes]

    async def ends_of_jobs_on(self, nodes: Iterable[str]) -> list[tuple[JobRecord, float | None]]:
        """As `jobs_on`, each with the end of its time limit."""
        table = parsing.Table((*parsing.JOB_FIELDS, "EndTime"))
        done = await self._run(
            "squeue", "--noheader", "--all", "--local", table.option, f"--nodelist={compress(nodes)}"
        )
        found = ((parsing.job_record(row), row["EndTime"]) for row in table.rows(done.output))
        return [(job, float(end) if end.isdigit() else None) for job, end in found if job.holds_nodes]

    async def placement(self, job: JobRecord, node: str) -> tuple[tuple[str, ...], frozenset[int]] | None:
        """All of the job's nodes, and its GPUs on this one. Lists all nodes."""
        shown = await self._run("scontrol", "--details", "show", "job", job.target, tolerate="Invalid job id")
        return parsing.placement(shown.output, job, node)

    async def allocation(self, job: JobRecord, nodes: tuple[str, ...], gpus: frozenset[int] | None) -> Allocation:
        """Adds its demands to what is known of its place."""
        shown = await self._run("scontrol", "--local", "show", "job", job.target, tolerate="Invalid job id")
        allocation = parsing.allocation(shown.output, job, nodes, gpus)
        if job.whole == job.target:
            return allocation
        components = await self._jobs(f"--jobs={job.whole}")
        others = (name for each in components for name in expand(each.node_list))
        return replace(allocation, nodes=tuple(dict.fromkeys([*nodes, *others])))

    async def steps(self, job: JobRecord) -> tuple[str, ...]:
        """The running steps from srun. Under stepmgr, squeue lists none."""
        names = [job.target]
        if job.whole != job.target:
            names = [str(each.id) for each in await self._jobs(f"--jobs={job.whole}")]
        steps = []
        for name in names:
            options = ("--local", "--oneliner", "show", "step", name)
            shown = await self._run("scontrol", *options, tolerate="Invalid job id|not found")
            # A step's name can imitate a line, so only its number is taken.
            steps += [f"{name}.{each}" for each in re.findall(r"(?m)^StepId=[0-9_+]+\.([0-9+]+) ", shown.output)]
        return tuple(dict.fromkeys(steps))

    async def output_files(self, job: JobRecord) -> OutputFiles:
        if job.whole != job.target or not job.output_paths:
            script = job.whole if job.whole.isdigit() else str(job.id)
            rows = await self._jobs("--states=all", f"--jobs={job.whole}")
            job = next((each for each in rows if str(each.id) == script), replace(job, output_paths=()))
        return OutputFiles(job.uid, job.output_paths, job.gid)

    async def dependents(self, job: JobRecord) -> list[Dependent]:
        """Lists all jobs."""
        table = parsing.Table(parsing.DEPENDENT_FIELDS)
        done = await self._run("squeue", "--noheader", "--all", "--local", "--states=pending", table.option)
        return [each for row in table.rows(done.output) if (each := parsing.dependent(row, job))]

    async def put_off(self, dependent: Dependent, seconds: float) -> None:
        until = math.ceil((time.time() + seconds) / PUT_OFF_MARK) * PUT_OFF_MARK
        if (dependent.begins_wall or 0) < until and not dependent.is_put_off:
            await self._update(f"JobId={dependent.target}", f"StartTime=uts{until}", tolerate=_HAS_STARTED)

    async def reinstate(self, dependent: Dependent) -> None:
        """Slurm forgets a dependency once it has been met. That comes first, since the other lets the job start."""
        wait = max(0.0, (dependent.begins_wall or 0) - time.time())
        start = [] if dependent.is_put_off else [f"StartTime=now+{wait:.0f}"]
        for setting in (f"Dependency={dependent.dependency}", *start):
            await self._update(f"JobId={dependent.target}", setting, tolerate=_HAS_STARTED)

    async def local_pids(self, job: JobRecord, node: str, step: str = r"\S+") -> list[int]:
        listed = await self._list_pids(job, node)
        return [int(pid) for pid in re.findall(rf"^([0-9]+) +[0-9]+ +{step} ", listed, re.MULTILINE)]

    async def local_tasks(self, job: JobRecord, node: str) -> set[tuple[str, int]]:
        """The step's number and the rank of each that is alive. It asks only this node's step daemons."""
        rows = re.findall(r"(?m)^[0-9]+ +[0-9]+ +([0-9]+) +[0-9]+ +([0-9]+)", await self._list_pids(job, node))
        return {(step, int(rank)) for step, rank in rows}

    async def _list_pids(self, job: JobRecord, node: str) -> str:
        gone = "does not exist|[Nn]o (job )?steps|connect to slurmstepd"  # one that was killed leaves its socket
        done = await self._run("scontrol", "listpids", str(job.id), node, tolerate=gone)
        return done.output

    async def tasks_laid_out(self, job: JobRecord, node: str) -> set[tuple[str, int]]:
        """The same of each that a running step has started on this node."""
        tasks = set()
        for step in [each.rpartition(".")[2] for each in await self.steps(job)][:_MAX_STEPS]:
            shown = await self._run("sattach", "--layout", f"{job.id}.{step}", tolerate="step info")
            if found := re.search(rf"Node [0-9]+ \({re.escape(node)}\), [0-9]+ task\(s\):([0-9 ]+)", shown.output):
                tasks |= {(step, int(rank)) for rank in found[1].split()}
        return tasks

    async def signal(self, job: JobRecord, name: str, batch_shell: bool, receipt: Path) -> None:
        """Once for each receipt."""
        await self._run(
            "scancel", f"--signal={name}", *(["--batch"] if batch_shell else []), job.whole, receipt=receipt
        )

    async def tell(self, job: JobRecord, text: str) -> None:
        """On the terminal of salloc or srun, or in a running batch script's output."""
        await self._run("scontrol", "notify", job.whole if job.whole.isdigit() else str(job.id), text)

    async def cancel(self, job: JobRecord) -> None:
        await self._run("scancel", job.whole)

    async def hold(self, job: JobRecord) -> None:
        """So that its owner can release it."""
        await self._run("scontrol", "uhold", job.whole)

    async def kill_steps(self, steps: tuple[str, ...]) -> None:
        """Lists all jobs."""
        if steps:
            await self._run("scancel", "--signal=KILL", *steps, tolerate="Invalid job id|already")

    async def requeue(self, job: JobRecord, only_if_running: bool) -> None:
        """With `only_if_running`, a job that has just been cancelled stays cancelled, without an error."""
        condition = ["Incomplete"] if only_if_running else []
        await self._run("scontrol", "requeue", *condition, job.whole, tolerate="pending execution")

    async def set_admin_comment(self, job: JobRecord, text: str) -> None:
        """Has no effect on a job that has ended: Slurm closes its record."""
        await self._update(f"JobId={job.whole}", f"AdminComment={text}", tolerate="already finished")

    async def set_comment(self, job: JobRecord, text: str) -> None:
        await self._update(f"JobId={job.whole}", f"Comment={text}")

    async def defer(self, job: JobRecord) -> None:
        """Gives a requeued job the usual two minutes' hold."""
        await self._update(f"JobId={job.whole}", "StartTime=now+120", tolerate=_HAS_STARTED)

    async def make_eligible(self, job: JobRecord, excluded: list[str] | None, boost: bool, admin_comment: str) -> None:
        """Lifts the two minutes' hold that Slurm puts on a requeued job."""
        settings = ["StartTime=now", f"AdminComment={admin_comment}"]
        if excluded is not None and job.whole != job.target:  # each component has a list of its own
            await self.set_excluded(job, excluded)
        elif excluded is not None:
            settings.append(f"ExcNodeList={compress(excluded)}")
        settings += [f"Priority={TOP_PRIORITY}"] if boost else []
        await self._update(f"JobId={job.whole}", *settings)

    async def excluded(self, job: JobRecord) -> list[str]:
        options = ("--noheader", "--all", "--local", "--states=all", f"--jobs={job.whole}", "--format=%A %x")
        rows = (line.split() for line in (await self._run("squeue", *options)).output.splitlines())
        return next((expand(row[1]) for row in rows if len(row) == 2 and row[0] == str(job.id)), [])

    async def set_excluded(self, job: JobRecord, excluded: list[str]) -> None:
        await self._update(f"JobId={job.target}", f"ExcNodeList={compress(excluded)}", tolerate="no longer pending")

    async def restore_priority(self, job: JobRecord, nice: int) -> None:
        if job.priority == TOP_PRIORITY:  # on a job that is not held, this just has the priority computed afresh
            await self._run("scontrol", "release", job.whole, tolerate="already finished")
        if nice > 0:  # the boost erased it; a negative one wraps around on 22.05
            await self._update(f"JobId={job.whole}", f"Nice={nice}", tolerate="already finished")

    async def reservations(self) -> dict[str, Reservation]:
        return parsing.reservations((await self._run("scontrol", "--oneliner", "show", "reservations")).output)

    async def reserve(self, name: str, nodes: tuple[str, ...], minutes: int, as_maintenance: bool = False) -> bool:
        """Keeps new jobs off these nodes. False if a reservation of that name exists.

        The jobs of an OVERLAP reservation heed it only `as_maintenance`.
        """
        when = ("StartTime=now", f"Duration={minutes}")
        return await self._reserve(name, f"Nodes={compress(nodes)}", *when, flags=",MAINT" * as_maintenance)

    async def pause_cluster(self) -> None:
        # Slurm takes a job without a time limit to last a year, so this is in no job's way.
        await self._reserve(PAUSE, "Nodes=ALL", "StartTime=now+1825days", "Duration=1")

    async def _reserve(self, name: str, *settings: str, flags: str = "") -> bool:
        settings = (f"Reservation={name}", *settings, "Users=root", f"Flags=IGNORE_JOBS,OVERLAP{flags}")
        return (await self._run("scontrol", "create", *settings, tolerate="Duplicate")).status == 0

    async def extend_reservation(self, name: str, minutes: int) -> None:
        await self._update(f"Reservation={name}", f"EndTime=now+{minutes}minutes", tolerate="invalid")

    async def delete_reservation(self, name: str) -> None:
        await self._run("scontrol", "delete", f"Reservation={name}", tolerate="reservation is invalid")

    @contextlib.asynccontextmanager
    async def nudge(self, partition: str) -> AsyncIterator[None]:
        """The end of a job's epilog is the only event at which Slurm schedules without batch_sched_delay."""
        granted = None
        with contextlib.suppress(SlurmError):
            options = ("--no-shell", "--immediate", "--priority=TOP", "--time=1", "--mem=1M", "--chdir=/")
            done = await self._run("salloc", "--job-name=slurmrecover-nudge", f"--partition={partition}", *options)
            granted = re.search(r"Granted job allocation ([0-9]+)", done.errors)
        try:
            yield
        finally:
            if granted:
                with contextlib.suppress(SlurmError):
                    await self._run("scancel", granted[1])
