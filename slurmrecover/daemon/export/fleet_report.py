"""What a report to a fleet's collector holds: the journal's rows that it lacks, and how the node stands."""

import contextlib
import time
from collections import Counter, defaultdict
from typing import Any

import msgspec
from msgspec.structs import replace

from slurmrecover.config import schema
from slurmrecover.core import facts
from slurmrecover.core.facts import Board, FaultFacts, RunFacts
from slurmrecover.core.health import golden
from slurmrecover.core.health.report import Report
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.samples import Sample
from slurmrecover.core.model.state import NodeState, RepairPhase
from slurmrecover.core.repair import escalation
from slurmrecover.core.repair import machine as repair
from slurmrecover.daemon.journal import Journal, unpack_sample
from slurmrecover.protocol import daemon as wire
from slurmrecover.protocol import fleet as fleet_wire
from slurmrecover.protocol.fleet import (
    MAX_GPUS,
    Budget,
    Card,
    Event,
    Inventory,
    Place,
    Point,
    Repair,
    Restart,
    Run,
    Status,
)
from slurmrecover.system.text import printable

_BYTES_OF_EVENTS = fleet_wire.MAX_BYTES // 4  # the rest is for the samples and the status
_EVENT = "kind, text, job, uid, incident, story, facts"


class Outbox:
    """Reads the journal from the place that the collector has confirmed."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._started = journal, time.time()

    def events(self, place: Place) -> tuple[list[Event], bool]:
        """With whether more follow."""
        rows = self._after(place, "events", _EVENT, fleet_wire.MAX_EVENTS + 1)
        events, size = list[Event](), 0
        for event in map(_event, rows[: fleet_wire.MAX_EVENTS]):
            if (size := size + len(msgspec.json.encode(event))) > _BYTES_OF_EVENTS and events:
                break
            events.append(event)
        return events, len(events) < len(rows)

    def since(self, number: int, limit: int) -> list[Event]:
        query = f"SELECT id, at, {_EVENT} FROM events WHERE id > :id ORDER BY id LIMIT :limit"
        return [_event(row) for row in self._journal.read(query, {"id": number, "limit": limit})]

    def run_of(self, job: int) -> RunFacts | None:
        """As its last recovery here had it."""
        query = f"SELECT id, at, {_EVENT} FROM events WHERE job = :job ORDER BY id DESC LIMIT 100"
        return next(filter(None, (_event(row).facts.run for row in self._journal.read(query, {"job": job}))), None)

    def points(self, place: Place) -> list[Point]:
        return [_point(*row) for row in self._after(place, "samples", "seconds, score, json", fleet_wire.MAX_POINTS)]

    def has_events(self, place: Place) -> bool:
        return bool(self._after(place, "events", "NULL", 1))

    def _after(self, place: Place, table: str, columns: str, limit: int) -> list[Any]:
        values = {"id": place.id, "at": place.at, "limit": limit}
        if not place.id or self._journal.read(f"SELECT 1 FROM {table} WHERE id = :id AND at = :at", values):
            first = ":id + 1"
        elif self._journal.problem:  # it may be on the disk that cannot be read
            return []
        else:
            # The row was dropped, or lost to a power cut or with the whole journal. Then the time must tell.
            first = f"(SELECT MIN(id) FROM {table} WHERE at > :at)"
            values["at"] = place.at if place.at <= time.time() else self._started
        return self._journal.read(
            f"SELECT id, at, {columns} FROM {table} WHERE id >= {first} ORDER BY id LIMIT :limit", values
        )


def _event(row: Any) -> Event:
    """One that the collector would refuse goes without its details, so that it cannot hold up the rest."""
    number, at, kind, text, job, uid, incident, story, facts = row
    plain = Event(number, at, str(kind), printable(str(text)))
    with contextlib.suppress(ValueError, TypeError):
        details = {"sighting" if kind == "sighting" else "interruption": story or "null", "facts": facts or "{}"}
        whole = msgspec.to_builtins(plain) | {"job": job, "uid": uid, "incident": incident}
        encoded = msgspec.json.encode(whole | {name: msgspec.Raw(each) for name, each in details.items()})
        if len(encoded) <= _BYTES_OF_EVENTS:
            return msgspec.json.decode(encoded, type=Event)
    return plain


def _point(number: int, at: float, seconds: float, score: float, packed: bytes) -> Point:
    gpus = sample.gpus[: fleet_wire.MAX_GPUS] if (sample := unpack_sample(packed)) else ()
    gauges = [
        tuple(getattr(gpu.reading, name, None) for gpu in gpus) for name in ("temperature", "utilisation", "power")
    ]
    cells = (number, at, round(seconds, 2), round(score, 1), *gauges, tuple(bool(gpu.is_allocated) for gpu in gpus))
    try:
        return msgspec.convert(dict(zip(Point.__struct_fields__, cells, strict=True)), Point)
    except msgspec.ValidationError:
        return Point(number, at, 0.0, 0.0, (), (), (), ())


_MAX_LISTED = 64


def inventory(sample: Sample, settings: schema.Fleet) -> Inventory:
    by_part = defaultdict[str, set[str]](set)
    for each in golden.versions(sample):
        by_part[each.key].add(each.version)
    versions = {part: ", ".join(sorted(found)) for part, found in by_part.items()}
    model = next((name for name, _ in Counter(gpu.model for gpu in sample.gpus).most_common(1)), "")
    return Inventory(model, len(sample.gpus), settings.zone, settings.region, sample.host.product or "", versions)


def status(state: NodeState, shown: wire.Status, health: Report, budgets: schema.Budgets) -> Status:
    conditions = {each.gpu.pci: each.condition for each in shown.gpus}
    scores = {each.uuid: each.score for each in health.gpus}
    slots = {gpu.pci: gpu.slot for gpu in state.gpus}
    cards = [
        Card(
            *names,
            reading.serial,
            conditions.get(gpu.pci, ""),
            scores[gpu.uuid],
            slots.get(gpu.pci),
            reading.part_number,
        )
        for gpu in health.sample.gpus[:MAX_GPUS]
        for names, reading in [((gpu.name, gpu.pci, gpu.uuid), gpu.reading or Reading())]
    ]
    restarts = [
        Restart(job.id, job.attempt, state.epoch + job.prolog_at)
        for job in state.jobs.values()
        if job.attempt and job.is_first_node and job.prolog_at
    ]
    runs = [
        Run(each.record.id, each.record.name, each.phase.value, each.cause.wall) for each in state.recoveries.values()
    ]
    used = [
        Budget(name, gpu.pci if gpu else "", *counts) for name, gpu, *counts in escalation.budgets(state, time.time())
    ]
    return Status(
        mode=shown.mode,
        is_out=bool(repair.holding(state)),
        is_degraded=state.is_degraded,
        is_over_budget=repair.is_unguarded(state),
        score=health.score,
        drains=budgets.drains,
        drain_percent=budgets.drain_percent,
        repairs=tuple(_repairs(state)[:_MAX_LISTED]),
        runs=tuple(runs[:_MAX_LISTED]),
        budgets=tuple(each for each in used if each.used),
        terms=tuple(each for each in health.terms if each.points),
        findings=tuple(each for each in health.findings if each.level in ("failure", "advice"))[:_MAX_LISTED],
        cards=tuple(cards),
        problems=(*shown.problems, *(f"{each.name}: {each.detail}" for each in shown.sources if not each.watching)),
        restarts=tuple(restarts[:_MAX_LISTED]),
    )


def _repairs(state: NodeState) -> list[Repair]:
    """Without the kernel's lines, which went with the events."""
    incidents = state.open_repairs()
    found = [
        Repair(replace(facts.of_incident(each), lines=()), each.phase is RepairPhase.KEPT_OUT) for each in incidents
    ]
    for pci, fault in state.put_off.items():
        if all(each.pci != pci for each in incidents):
            words = (fault.kind, fault.label, fault.diagnosis.explanation, fault.place(state.gpus))
            board = Board(pci, next((gpu.uuid for gpu in state.gpus if gpu.pci == pci), ""))
            found.append(Repair(FaultFacts(0, fault.wall, *words, "reset-when-idle", board=board)))
    return found
