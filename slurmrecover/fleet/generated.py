"""Makes a fleet's history up, for the demo and the benchmark. Its nodes are marked, and every page says so."""

import math
import random
from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.facts import Board, Facts, FaultFacts, RunFacts
from slurmrecover.core.health.checks import Finding
from slurmrecover.core.health.score import ADVICE, Term
from slurmrecover.core.model.job_history import Interruption
from slurmrecover.fleet.store import ingest, schema
from slurmrecover.fleet.store.database import Database, claim_nodes, put
from slurmrecover.fleet.store.rollups import sums_of
from slurmrecover.fleet.store.rows import as_json
from slurmrecover.fleet.store.schema import DAY, HOUR
from slurmrecover.protocol.fleet import NOTHING_YET, Budget, Card, Event, Inventory, Point, Repair, Report, Status

GPUS = 8
_FAULTS_A_NODE_DAY = 0.006
_MODELS = (("A100 80GB", 62, 0.6), ("H100 80GB", 68, 1.0), ("H100 80GB", 68, 1.0), ("H200", 71, 1.4))
_ZONES = (("east-a", "east"), ("east-b", "east"), ("west-a", "west"))
_FAULTS = (
    ("Xid 48", "an uncorrectable memory error", ""),
    ("Xid 119", "the GPU's firmware does not answer", ""),
    ("Xid 74", "an NVLink error", ""),
    ("Xid 79", "the GPU has fallen off the bus", "the node needs a reboot"),
    ("Xid 64", "a bad memory row could not be remapped", "it must be replaced"),
)
_PHASES = {
    "drain": 0.15,
    "attribute": 0.04,
    "fence": 0.02,
    "requeue": 0.2,
    "flush": 4.0,
    "release": 0.1,
    "schedule": 2.0,
}
_JOBS = ("pretrain", "finetune", "ablation", "evaluate")
_USERS = (("user1", "vision"), ("user2", "vision"), ("user3", "speech"))
_VERSIONS = {"driver": "570.124.06", "vbios": "96.00.89.00.01", "bios": "2.4.1"}


class Node:
    def __init__(self, number: int) -> None:
        self.name, self._number, self._chance = f"generated-{number + 1:05}", number, random.Random(number)
        model, heat, risk = _MODELS[number % len(_MODELS)]
        self._is_hot, self._is_underused, self._has_drifted = (number % each == each // 5 for each in (83, 101, 59))
        self._heat = heat + self._chance.gauss(0, 1.2) + 13 * self._is_hot + 2 * (number % len(_ZONES) == 2)
        self._risk = risk * _FAULTS_A_NODE_DAY * (14 if self._chance.random() < 0.04 else 1)
        versions = _VERSIONS | ({"driver": "565.57.01"} if self._has_drifted else {})
        self.inventory = Inventory(model, GPUS, *_ZONES[number % len(_ZONES)], "8-GPU server", versions)
        self.status = self._first_status()

    def _first_status(self) -> Status:
        cards = (
            Card(f"GPU {each}", pci, f"GPU-{self.name}-{each}", serial, "no open fault", 0, str(each + 1), "GEN-0000")
            for each in range(GPUS)
            for pci, serial in [(f"0000:{0x18 + 0x10 * each:02x}:00", f"GEN{self._number + 1:05}{each}")]
        )
        drift = Finding("advice", "the driver is 565.57.01, not 570.124.06", "update it", check="firmware")
        terms = [Term("drift", 10, 10, (drift.text,), ADVICE["drift"])] * self._has_drifted
        terms += [Term("thermal", 25, 22, ("recently throttled for 106 min",), ADVICE["thermal"])] * self._is_hot
        score = sum(each.points or 0 for each in terms)
        findings = (drift,) * self._has_drifted
        return Status(is_degraded=self._is_hot, score=score, terms=tuple(terms), findings=findings, cards=tuple(cards))

    def point(self, number: int, at: float, seconds: float) -> Point:
        use = 38 if self._is_underused else 88 + 5 * math.sin(at / DAY * math.tau + self._number % 3)
        use = round(min(100, max(0, use + self._chance.gauss(0, 4))))
        heat = self._heat + (use - 88) * 0.3 + 2 * math.sin(at / DAY * math.tau) + self._chance.gauss(0, 0.7)
        heats = tuple(round(heat - each * 0.9) for each in range(GPUS))
        return Point(number, at, seconds, self.status.score, heats, (use,) * GPUS, (7 * use,) * GPUS, (True,) * GPUS)

    def incident(self, number: int, at: float, now: float) -> list[Event]:
        """With the job that it hits. The events are numbered from `number`."""
        chance, job = self._chance, 1_000_000 + 1000 * self._number + number % 1000
        [(label, meaning, verdict)], card = chance.choices(_FAULTS, (5, 3, 2, 2, 1)), chance.choice(self.status.cards)
        line = f"(generated) NVRM: Xid (PCI:{card.pci}): {label[4:]}"
        fault = FaultFacts(number, at, "xid", label, meaning, f"{card.name} ({card.pci})", "kept-out", verdict, (line,))
        fault = replace(fault, board=Board(card.pci, card.uuid))
        phases = {phase: round(seconds * chance.lognormvariate(0, 0.5), 3) for phase, seconds in _PHASES.items()}
        outcome, nodes = f"Job {job} restarted.", chance.choice((1, 2, 8, 32))
        story = Interruption(0, self.name, fault.part, (label,), meaning, at, phases=phases, outcome=outcome)
        run = RunFacts(str(job), chance.choice(_JOBS), "gpu", nodes, nodes * GPUS, *_USERS[job % len(_USERS)])
        events = [
            Event(number, at, "fault", f"{label} on {fault.part}: {meaning}.", facts=Facts(True, fault)),
            Event(number + 1, at + sum(phases.values()), "job", outcome, job, 1000, Facts(True, fault, run), story),
        ]
        if (back := at + (chance.expovariate(1 / (3 * DAY)) if verdict else 40)) > now:
            self.status = replace(self.status, is_out=True, repairs=(Repair(fault, True),))
            return events
        if not verdict and now - at < 2 * DAY:
            self.status = replace(self.status, budgets=(Budget("resets", card.name, 1, 3),))
        returned = Facts(False, replace(fault, phase="closed"))
        return [*events, Event(number + 2, back, "node", "The node is back in service.", facts=returned)]

    def past(self, since: float, now: float) -> list[Event]:
        events: list[Event] = []
        while not self.status.is_out:
            since = (events[-1].at if events else since) + self._chance.expovariate(self._risk / DAY)
            if since > now - HOUR:
                break
            events += self.incident(len(events) + 1, since, now)
        return events


def fill(database: Database, nodes: int, days: int, now: float, hours: int = 24, samples: int = 0) -> None:
    """With the daily and hourly sums written straight away. The nodes do not fall silent for a week."""
    first_day, fleet = (int(now // DAY) - days + 1) * DAY, [Node(number) for number in range(nodes)]
    pasts = [node.past(first_day, now) for node in fleet]
    reports = [
        Report(node.name, now, 3 * DAY, node.inventory, node.status, NOTHING_YET, past, [node.point(0, now, 0)])
        for node, past in zip(fleet, pasts, strict=True)
    ]

    def sums(span: int, count: int) -> Iterator[list[dict[str, float]]]:
        for began in range((int(now // span) - count + 1) * span, int(now), span):
            seconds = min(span, now - began)
            yield [{"began": began, "node": ids[node.name], **sums_of(node.point(0, began, seconds))} for node in fleet]

    with database.writing() as connection:
        ingest.store(connection, reports, now, schema.GENERATED)
        ids = {name: row["id"] for name, row in claim_nodes(connection, [each.name for each in fleet], "").items()}
        for table, span, count in ((schema.days, DAY, days), (schema.hours, HOUR, hours)):
            for rows in sums(span, count):
                put(connection, table, rows)
        for node in fleet:
            times = (now - DAY * (each + 1) / (samples + 1) for each in range(samples))
            points = ({"node": ids[node.name], "at": at, "json": as_json(node.point(0, at, 60))} for at in times)
            put(connection, schema.points, points)
