"""Judges a soak by Slurm's log of job runs and by what the jobs wrote. It asks slurmrecover nothing."""

import re
from collections import defaultdict
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from jobs import KINDS, SNAPSHOT_EVERY, expected

SLACK = 2.0  # Slurm's times are whole seconds
AFTERMATH = 120.0  # for which a fault can still move a job that came later, or turn it away
UNSAVED_SECONDS = 6.0  # which a controller that is killed can forget
OWN_FAULT = "app-error"  # for which no job is restarted
AMNESIA = "controller-killed"  # after which Slurm itself requeues a job whose end it had not saved
KEEPER_KILLED, MAINTENANCE = "keeper-killed", "evacuation"
ASIDES = (AMNESIA, KEEPER_KILLED, "technician")  # which are not counted as faults
HOST_FAULTS, OF_A_JOB = ("power-cut", "host-freeze", "network-loss"), ("crash", "hang")
HARMLESS = ("log-flood", "host-memory-corrected", "nvlink-nonfatal", "firmware-drift", OWN_FAULT)
STRANDED_SECONDS = 120.0
MAX_REDONE = 3 * SNAPSHOT_EVERY + 12  # the steps of a poisoned GPU, which goes on for 3 s, are among them
SIGNS = {  # in the jobs' output, of what a run has exercised
    "restarts in place": "restarting the job step",
    "standbys ready": "standby is ready",
    "restores from a peer": "a peer's",
    "retries": r"retry \d+ of",
    "hangs": "HANG",
}


class Submission(NamedTuple):
    name: str
    kind: str
    steps: int


class Blow(NamedTuple):
    at: float
    on: str  # a node or a job
    name: str


class Run(NamedTuple):
    began: float
    ended: float
    nodes: tuple[str, ...]
    state: str


def read_runs(text):
    """By the job's name and its place in an array. A run that fails and is then requeued is logged twice."""
    runs, shrunk = defaultdict(list), {}
    for line in text.splitlines():
        fields = dict(re.findall(r"(\w+)=(\S*)", line))
        began, ended = (datetime.fromisoformat(fields[key]).timestamp() for key in ("StartTime", "EndTime"))
        nodes = tuple(_expand(fields["NodeList"]))
        key = fields["Name"], int(fields.get("ArrayTaskId", 0))
        if resized := shrunk.pop(key, None):
            began, nodes = resized
        if fields["JobState"] == "RESIZING":  # it has lost a node, and runs on
            shrunk[key] = began, nodes
        elif not any(last.began == began and last.state in ("FAILED", "COMPLETED") for last in runs[key][-1:]):
            runs[key].append(Run(began, ended, nodes, fields["JobState"]))
    return dict(runs)


def _expand(nodes):
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", nodes):
        yield from (f"n{number}" for number in range(int(first), int(last or first) + 1))


def findings(submissions, cancels, blows, runs, results_text):
    results = defaultdict(set)
    for name, *values in map(str.split, results_text.splitlines()):
        results[name].update(map(int, values))
    for name, kind, steps in submissions:
        for member in range(KINDS[kind].members):
            own = runs.get((name, member), [])
            tasks = {f"{name}.{member}.{rank}": value for rank, value in enumerate(expected(steps, KINDS[kind].ranks))}
            if any(results[task] - {value} for task, value in tasks.items()):
                yield f"{name} has a wrong result"
            has_ended_well = own and (own[-1].state == "COMPLETED" or was_forgotten(own, blows))
            is_done = has_ended_well and all(results[task] for task in tasks)
            if name in cancels:
                if any(run.began > cancels[name] for run in own):
                    yield f"{name} was revived after its cancel"
            elif not (is_done or (own and _may_fail(kind, own[-1], blows))):
                yield f"{name} was lost: {own[-1].state if own else 'it never ran'}"
            if kind == "no-requeue" and len(own) > 1:
                yield f"{name} was restarted without its consent"
            if not _each_has_its_own_fault(name, own[:-1], blows):
                yield f"{name} was requeued without a fault, or twice for one"


def was_forgotten(runs, blows):
    """Whether it completed, and then came back because the controller was killed before it had saved that."""
    kills = [each.at for each in blows if each.name == AMNESIA]
    ends = [run.ended for run in runs[:-1] if run.state == "COMPLETED"]
    return any(0 <= kill - end < UNSAVED_SECONDS for kill in kills for end in ends)


def _on(run, blows, before, name=""):
    return [
        each for each in blows if each.on in (*run.nodes, name) and run.began - before <= each.at <= run.ended + SLACK
    ]


def _may_fail(kind, run, blows):
    if kind == "no-requeue":
        return bool(_on(run, blows, SLACK))
    return any(each.name == OWN_FAULT for each in _on(run, blows, SLACK))


def _each_has_its_own_fault(name, runs, blows):
    """Each takes the earliest that is left, which leaves the most to later runs."""
    taken = set()
    for run in runs:
        if not (
            left := [
                each for each in _on(run, blows, AFTERMATH, name) if each not in taken and each.name not in HARMLESS
            ]
        ):
            return False
        taken.add(min(left))
    return True


def read_steps(folder):
    """When each job made each step, by its name and its place in an array."""
    steps = {}
    for path in folder.iterdir():
        name, _, member = path.name.rpartition(".")
        steps[name, int(member)] = [
            (float(at), int(step)) for at, step in map(str.split, path.read_text().splitlines())
        ]
    return steps


def lost_work(submissions, blows, runs, steps):
    """Of the jobs that take snapshots: steps that were done again, and time on their nodes without a step."""
    kinds = {each.name: KINDS[each.kind] for each in submissions}
    for (name, member), made in steps.items():
        own = runs.get((name, member), [])
        for (before, last), (after, first) in pairwise(made) if kinds[name].takes_snapshots else ():
            run = next((run for run in reversed(own) if run.began <= before), None)
            if not run or (first > last and after - before < STRANDED_SECONDS):
                continue
            hits = {each.name for each in _on(run, blows, AFTERMATH, name) if before - AFTERMATH < each.at < after}
            if last + 1 - first > MAX_REDONE and not _may_lose_snapshots(kinds[name], hits):
                yield f"{name} went back from step {last} to {first}"
            if min(after, run.ended) - before > STRANDED_SECONDS:
                yield f"{name} was stranded on its nodes after step {last}"


def _may_lose_snapshots(kind, hits):
    """With the memory that held them, if no peer has a copy."""
    return len(hits & {*HOST_FAULTS, KEEPER_KILLED}) >= kind.ranks
