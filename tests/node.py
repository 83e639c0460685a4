"""A node's core, with a hand that plays the daemon."""

import msgspec
from codes import known
from msgspec.structs import replace
from tables import breaches

from slurmrecover.config.schema import Rules
from slurmrecover.core.model.actions import (
    FindLostRuns,
    LocalJob,
    Note,
    Outcome,
    Recheck,
    RecoveryAction,
    RepairAction,
    Result,
    Survey,
)
from slurmrecover.core.model.events import FaultSeen, Finished, JobSeen, Started
from slurmrecover.core.model.faults import Gpu
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.slurm import Allocation, JobRecord
from slurmrecover.core.model.state import NodeState, Policy, RecoveryPhase, RepairPhase
from slurmrecover.core.step import step
from slurmrecover.rules.book import Rulebook

RULES = Rulebook(Rules())
GPUS = tuple(Gpu(f"0000:0{index}:00", f"GPU-{index}", index, "model", index) for index in range(2))
HEALTHY = Reading(remapped_rows=1, remap_pending=False, remap_failed=False, uncorrected_errors=0)
RECORD = JobRecord(7, "7", "", "RUNNING", "None", 0, 1000, "gpu", "n1", True, True, False, 100, 0, 0.0, "", "")


class Node:
    def __init__(self, policy=None, gpus=GPUS, **record):
        self.state, self.now, self.boot = NodeState(), 100.0, "boot"
        self.policy, self.gpus, self.others = policy or Policy(), gpus, []
        self.under_way, self.history = {}, []
        self.local_job = LocalJob(replace(RECORD, **record), Allocation(("n1",), frozenset({0})))
        self.restart()
        self.history.remove(FindLostRuns())  # as at any first start
        self.feed(JobSeen(7, 1000, frozenset({0}), self.local_job.record.restarts, starting=True))

    def feed(self, event):
        self.now += 0.01
        before = msgspec.json.encode(self.state)
        old, (self.state, actions) = self.state, step(self.state, event, self.now)
        assert msgspec.json.encode(old) == before, "the core changed its input"
        assert not list(breaches(old, self.state, actions))
        self.history += actions
        for action in actions:
            if isinstance(action, RepairAction):
                self.under_way[action.incident.id] = action
            elif isinstance(action, RecoveryAction):
                self.under_way[action.recovery.key] = action
            elif isinstance(action, Survey):
                self.under_way[f"survey {action.incident}"] = action
            elif isinstance(action, Recheck):
                self.under_way["recheck"] = action
        return actions

    def restart(self):
        self.state = msgspec.json.decode(msgspec.json.encode(self.state), type=NodeState)
        self.under_way.clear()
        self.feed(Started("n1", self.boot, self.policy, self.gpus, 1e9 + self.now))

    def fault(self, *codes, gpu=0):
        for code in codes:
            self.see(RULES.xid(code, f"0000:0{gpu}:00"))

    def see(self, fault, **more):
        """A fault, or a kernel message."""
        fault = RULES.read(fault) if isinstance(fault, str) else fault
        self.feed(FaultSeen(replace(fault, at=self.now + 0.005, wall=1e9 + self.now, **more)))

    def add_job(self, number, gpus, uid=1000, nodes=("n1",)):
        self.others.append(
            LocalJob(replace(RECORD, id=number, target=str(number), uid=uid), Allocation(nodes, frozenset(gpus)))
        )
        self.feed(JobSeen(number, uid, frozenset(gpus), 0, starting=True))

    def fail(self, number):
        self.feed(JobSeen(number, 1000, frozenset(), failed=True))

    def requeued(self):
        self.run(until=RepairPhase.AWAITING_LINK)
        asked = (action.recovery for action in self.history if isinstance(action, RecoveryAction))
        return {each.record.id for each in asked if each.phase is RecoveryPhase.REQUEUEING}

    def finish(self, subject, outcome=Outcome.DONE, reading=HEALTHY):
        action = self.under_way.pop(subject)
        if phase_of(action) is RepairPhase.VERIFYING and action.incident.settles_at:
            self.now += 2
        has_passed = phase_of(action) is RepairPhase.VERIFYING and outcome is Outcome.DONE  # a detail is a failed check
        self.feed(
            Finished(
                action,
                Result(outcome, "" if has_passed else "detail", reading, local_jobs=(self.local_job, *self.others)),
            )
        )

    def run(self, until=None, outcomes=None):
        for _ in range(200):
            waiting = [subject for subject, action in self.under_way.items() if phase_of(action) is not until]
            if not waiting:
                return
            usual = {RecoveryPhase.PLACING: Outcome.SPARE} | (outcomes or {})
            self.finish(waiting[0], usual.get(phase_of(self.under_way[waiting[0]]), Outcome.DONE))
        raise AssertionError("it never ends")

    def phases(self):
        return [phase_of(action) for action in self.history if isinstance(action, RepairAction | RecoveryAction)]

    def said(self, code, words=""):
        notes = (action for action in self.history if isinstance(action, Note))
        return any(note.code == known(code) and words in note.text for note in notes)


def phase_of(action):
    if isinstance(action, Survey | Recheck):
        return "survey"
    return action.incident.phase if isinstance(action, RepairAction) else action.recovery.phase
