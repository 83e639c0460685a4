"""Tells a job's owner what happened to it."""

import contextlib
import re

from msgspec import Struct, field
from msgspec.structs import replace

from slurmrecover.config import schema
from slurmrecover.core.model.anomalies import Anomaly, read_anomalies
from slurmrecover.core.model.job_history import Interruption, read_history
from slurmrecover.core.model.options import parse_options
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import client, fleet_client
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError
from slurmrecover.system import event_loop
from slurmrecover.system.text import counted, local_time, printable

_NO_FAULT = "No hardware fault is recorded for it. For preemptions and other requeues, see sacct --duplicates"
PHASES = {
    "drain": "detecting the fault and draining the node",
    "attribute": "finding the affected job",
    "probe": "noticing that the node was dead",
    "relaunch": "stopping its job step, and waiting for healthy nodes",
    "fence": "reserving its nodes",
    "grace": "waiting for its own save",
    "requeue": "stopping and requeueing it",
    "down": "waiting for Slurm to confirm the dead node",
    "flush": "ending it and writing its snapshots",
    "repair": "waiting for the repair",
    "release": "making it eligible to start again",
    "schedule": "waiting for Slurm's scheduler",
    "start-up": "starting its tasks, up to the Checkpointer",
    "restore": "restoring its state",
    "first-step": "its first step",
}


class Explanation(Struct):
    """All that is known of a job's interruptions, from Slurm, the journal and the collector."""

    job: str
    state: str | None  # None once Slurm's controller has forgotten it
    interruptions: list[Interruption]
    problems: list[str]
    anomalies: list[Anomaly] = field(name="sightings")


def require_job_id(job: str) -> None:
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", job):
        raise SlurmRecoverError(f"{job!r} is not a job id; give one like 1234, or 1234_7 for a task of an array.")


def explain(job: str, settings: schema.Config) -> Explanation:
    require_job_id(job)
    try:
        collected, problems = _from_collector(job, settings.fleet), []
    except SlurmRecoverError as error:
        collected, problems = None, [f"Could not reach the fleet collector, so older runs may be missing: {error}"]
    found = event_loop.run(gather(job, SlurmCommands(settings.slurm), collected))
    found.problems += problems
    return found


async def gather(job: str, slurm: SlurmCommands, collected: wire.History | None = None) -> Explanation:
    try:
        record, failure = await slurm.job(job), None
    except SlurmError as error:
        record, failure = None, error
    comment = record.admin_comment if record else None if failure else await slurm.archived_admin_comment(job)
    # This node's journal knows of runs that left no entry in the job's history, as in observe mode, and of older ones.
    known = _from_journal(record.id if record else int(job)) if record or job.isdigit() else wire.History([])
    collected = collected or wire.History([])
    known.anomalies += collected.anomalies
    # Each node that was hit has a story, and the one that led the recovery has the fullest.
    stories = sorted([*collected.interruptions, *known.interruptions], key=lambda each: each.fullness)
    by_key = {each.key: each for each in stories}
    for entry in read_history(comment or ""):
        # The record of a job that was not restarted closes before its snapshots are flushed.
        # So does that of a job that ends during its recovery, or right after its first step.
        local = by_key.get(entry.key, entry)
        is_whole = entry.outcome and (entry.launch or "requeue" in entry.phases)
        by_key[entry.key] = (
            local if local.outcome and not is_whole else replace(entry, resumption=entry.resumption or local.resumption)
        )
    if record is None and comment is None and not (by_key or known.anomalies):
        raise failure or SlurmRecoverError(
            f"Slurm has no record of job {job}; if it ended a while ago, run this on a node where it ran."
        )
    problems = [*parse_options(record.comment).problems] if record else []
    if record and record.state == "FAILED" and all(each.attempt != record.restarts for each in by_key.values()):
        problems.append(
            "A fault cannot be recorded on a job that has already ended, nor by a daemon that only observes. "
            f"To rule one out, run this on the job's nodes: {record.node_list}. "
            "There, slurmrecover events also shows the Xids that a program's own bugs cause."
        )
    anomalies = sorted({*known.anomalies, *read_anomalies(comment or "")}, key=lambda each: each.at)
    interruptions = [by_key[key] for key in sorted(by_key)]
    return Explanation(job, record.state if record else None, interruptions, problems, anomalies)


def _from_journal(job: int) -> wire.History:
    with contextlib.suppress(client.NoDaemonError):
        return client.ask(wire.AskHistory(job), wire.History, timeout=2)
    return wire.History([])


def _from_collector(job: str, settings: schema.Fleet) -> wire.History:
    """A node's daemon has a token for it. Elsewhere, the config must name one that this user can read."""
    try:
        return client.ask(wire.AskFleetHistory(job), wire.History, timeout=15)
    except client.NoDaemonError:
        return fleet_client.history(settings, job, None)


def in_words(explanation: Explanation) -> str:
    count = len(explanation.interruptions)
    state = f"is {explanation.state}" if explanation.state else "has ended"
    hits = {0: _NO_FAULT, 1: "A fault hit it once"}.get(count, f"Faults hit it {count} times")
    if any(
        each.hang or each.by_launcher or each.is_rerun or each.early or each.turned_away or each.evacuated or each.drill
        for each in explanation.interruptions
    ):
        hits = f"It was interrupted {'once' if count == 1 else f'{count} times'}"
    lines = [f"Job {explanation.job} {state}. {hits}.", *explanation.problems]
    for interruption in explanation.interruptions:
        lines += ["", *paragraph(interruption, explanation.problems, explanation.state)]
    if explanation.anomalies:
        lines += ["", "Anomalies that the job reported, with the events on its nodes:", *_timeline(explanation)]
    return "\n".join(" " * (len(line) - len(line.lstrip(" "))) + printable(line) for line in lines)


def _timeline(explanation: Explanation) -> list[str]:
    rows = [
        (each.at, each.node, "hang: " * (each.kind == "hang") + each.text.rstrip(".") + _readings(each))
        for each in explanation.anomalies
    ]
    rows += [(each.at, each.node, f"restart: {each.headline}") for each in explanation.interruptions]
    return [f"  {_clock(at)}  {node}  {text[:1].upper()}{text[1:]}." for at, node, text in sorted(rows)]


def _readings(anomaly: Anomaly) -> str:
    clock = f", at {anomaly.clock} of {anomaly.top_clock or '?'} MHz" if anomaly.clock is not None else ""
    return clock + (f", {anomaly.temperature} °C" if anomaly.temperature is not None else "")


def paragraph(hit: Interruption, said: list[str], state: str | None = "RUNNING") -> list[str]:
    culprit = "the hardware, or your code" if hit.doubtful else "the hardware or its driver, not your code"
    culprit = "unknown, since no hardware fault was seen" if hit.hang or hit.by_launcher or hit.failure else culprit
    culprit = "the node, its power or its network" if hit.dead_nodes else culprit
    culprit = "its time limit, and it asked to continue" if hit.continuation else culprit
    culprit = "an admin needed the node, and nothing has failed" if hit.evacuated else culprit
    launch = f", launch {hit.launch}" if hit.launch else ""
    lines = [
        f"Run {hit.attempt + 1}{launch}, {_clock(hit.at)}: {hit.headline}.",
        f"  What:    {hit.cause} ({', '.join(hit.codes)}).",
        f"  Cause:   {'someone ran slurmrecover drill' if hit.drill else culprit}.",
        f"  Saved:   {_saved(hit)}",
    ]
    if hit.failure and "requeue" in hit.phases:
        lines.append(f"  Retry:   it {hit.failure.decision}.")
    if hit.moved:
        lines.append("  Moved:   the fault did not hit this job, but the repair needed its GPUs.")
    if hit.early:
        lines.append("  Moved:   the GPU still worked, but showed signs of failing.")
    if hit.turned_away:
        lines.append("  Moved:   the job was allocated faulty hardware, and was requeued before it started.")
    if hit.suspect_since is not None:
        lines.append(f"  Suspect: what it computed from {_clock(hit.suspect_since)} on. Checkpointer discards that.")
    lines += [f"  Note:    {remark}" for remark in hit.remarks if remark not in said]
    pending = "The job was cancelled before one was recorded." if state == "CANCELLED" else "None is recorded yet."
    lines.append(f"  Result:  {hit.outcome or pending}")
    if hit.resumption:
        lines.append(f"  Redone:  {_redone(hit, hit.resumption.step)}.")
    if hit.resumption or "requeue" in hit.phases or "relaunch" in hit.phases or (hit.is_restart and hit.phases):
        why = "" if hit.resumption else "; no later step is recorded here"
        lines.append(f"  Time:    {hit.seconds:.2f} s, {timed_until(hit)}{why}")
        lines += [f"    {seconds:8.2f} s  {PHASES.get(phase, phase)}" for phase, seconds in hit.spent.items()]
    return lines


def timed_until(hit: Interruption) -> str:
    if hit.resumption:
        return "until its first step"
    if hit.launch and hit.is_restart:
        return "until its tasks were started"
    return "until it was back in the queue" if hit.is_restart and hit.outcome else "up to the recovery's last phase"


def _redone(hit: Interruption, first: int) -> str:
    if (count := hit.steps_redone) is None:
        return "unknown, since the step that it had reached was not recorded"
    return f"{counted(count, 'step')}, from step {first} on" if count else "no steps"


def _saved(hit: Interruption) -> str:
    if hit.resumed_step is not None:
        return f"step {hit.resumed_step}, and the next run resumed from it."
    if hit.resumption and hit.resumption.step == 0:
        return "nothing that the next run could restore, so it began again from step 0."
    if hit.saved_step is not None:
        # Only one node's flush is known, and a dead node's shards may have had no copy.
        return f"step {hit.saved_step}, from its snapshot in memory{' on a surviving node' * bool(hit.dead_nodes)}."
    if hit.acknowledged:
        return "by the job's own code, which confirmed it."
    return "no step is recorded. A Checkpointer's last snapshot, or the job's own checkpoints, may still be there."


def _clock(moment: float) -> str:
    return local_time(moment) + f"{moment % 1:.3f}"[1:]
