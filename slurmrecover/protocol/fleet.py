"""What a daemon posts to a fleet's collector. Either may be the older one, so fields are only ever added."""

import hashlib
from typing import Annotated

from msgspec import Meta, Struct, field

from slurmrecover.core.facts import Amount, Facts, FaultFacts, Moment
from slurmrecover.core.health.checks import Finding
from slurmrecover.core.health.score import Term
from slurmrecover.core.model.anomalies import Anomaly
from slurmrecover.core.model.job_history import Interruption

VERSION = 1
REPORTS, STORIES = "/api/v1/reports", "/api/v1/stories"
MUNGE = "Munge"  # the scheme of its Authorization header
MAX_BYTES = 1 << 20
MAX_EVENTS, MAX_POINTS, MAX_GPUS = 500, 120, 64
SECONDS_BETWEEN_REPORTS = 1.0  # in the long run
Number = Annotated[int, Meta(ge=0, lt=2**62)]
Seconds = Annotated[float, Meta(ge=0, le=1e7)]
Points = Annotated[float, Meta(ge=0, le=1e6)]
_Gauges = Annotated[tuple[Annotated[int, Meta(ge=-(2**32), le=2**32)] | None, ...], Meta(max_length=MAX_GPUS)]


def munge_payload(target: str, body: bytes) -> bytes:
    """Binds a credential to one request's path, query and body. Slurm refuses a payload that is not its own hash."""
    return b"slurmrecover-fleet " + hashlib.sha256(f"{target}\n".encode(errors="replace") + body).hexdigest().encode()


class Place(Struct, frozen=True):
    """A row of a journal. Its time tells it from one that has got the same number after a power cut."""

    id: Number = 0
    at: Moment = 0.0


class Event(Struct, frozen=True, omit_defaults=True):
    id: Number
    at: Moment
    kind: str
    text: str
    job: Number | None = None
    uid: Number | None = None
    facts: Facts = Facts()
    interruption: Interruption | None = None
    anomaly: Anomaly | None = field(default=None, name="sighting")
    incident: Number | None = None


class Point(Struct, frozen=True):
    """A sample in brief, with a value for each GPU."""

    id: Number
    at: Moment
    seconds: Seconds  # that it stands for
    score: Points
    temperature: _Gauges
    utilisation: _Gauges
    power: _Gauges
    allocated: Annotated[tuple[bool, ...], Meta(max_length=MAX_GPUS)]


class Card(Struct, frozen=True):
    name: str
    pci: str
    uuid: str
    serial: str | None
    condition: str
    score: Points
    slot: str | None = None
    part_number: str | None = None


class Repair(Struct, frozen=True):
    fault: FaultFacts
    needs_person: bool = False


class Run(Struct, frozen=True):
    """One that is being recovered."""

    job: Number
    name: str
    phase: str
    at: Moment


class Restart(Struct, frozen=True):
    """A requeued job that has started on the node."""

    job: Number
    attempt: Number
    at: Moment


class Budget(Struct, frozen=True):
    name: str
    part: str
    used: Amount
    limit: Number


class Inventory(Struct, frozen=True):
    model: str = ""
    gpus: Amount = 0
    zone: str = ""
    region: str = ""
    product: str = ""
    versions: Annotated[dict[str, str], Meta(max_length=32)] = {}  # several of one part are joined by commas


class Status(Struct, frozen=True, omit_defaults=True):
    mode: str = "act"
    is_out: bool = False
    is_degraded: bool = field(default=False, name="is_wary")
    is_over_budget: bool = False
    score: Points = 0.0
    drains: Number = 2
    drain_percent: Annotated[float, Meta(ge=0, le=100)] = 5.0
    repairs: tuple[Repair, ...] = ()
    runs: tuple[Run, ...] = ()
    budgets: tuple[Budget, ...] = ()  # of which some is used
    terms: tuple[Term, ...] = ()  # that add to the score
    findings: tuple[Finding, ...] = ()  # failures and advice
    cards: Annotated[tuple[Card, ...], Meta(max_length=MAX_GPUS)] = ()
    problems: tuple[str, ...] = ()
    restarts: tuple[Restart, ...] = ()


class Posted(Struct, frozen=True):
    """How far the node's own webhook has had its events."""

    webhook: str = ""  # its fingerprint
    event: Number = 0


class Receipt(Struct, frozen=True):
    """How far the collector has a node's journal."""

    event: Place
    point: Place
    webhook: str = ""  # the fingerprint of the one to which the collector posts the events that it takes


NOTHING_YET = Receipt(Place(), Place())


class Report(Struct, frozen=True):
    """Its events and points are taken only if they go on from just where the collector is, and so only once."""

    node: Annotated[str, Meta(min_length=1, max_length=255)]
    at: Moment
    interval: Seconds
    inventory: Inventory
    status: Status
    after: Receipt | None = None  # None until the collector has said
    events: Annotated[list[Event], Meta(max_length=MAX_EVENTS)] = []
    points: Annotated[list[Point], Meta(max_length=MAX_POINTS)] = []
    has_more_events: bool = False
    version: Annotated[int, Meta(ge=1, le=VERSION)] = VERSION
    posted: Posted = Posted()
