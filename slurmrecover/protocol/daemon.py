"""The messages on the daemon's socket: one JSON line each way.

Hooks and job libraries may be older than the daemon, so fields are only ever added, with defaults.
"""

import os
import struct
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from slurmrecover.core.model.anomalies import Anomaly, Slowdown
from slurmrecover.core.model.faults import Gpu, Remedy
from slurmrecover.core.model.job_history import Interruption, Start
from slurmrecover.core.model.launch import LauncherState
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.retry import Failure
from slurmrecover.core.model.samples import Place, Sample
from slurmrecover.core.model.state import Attempt, Poller
from slurmrecover.core.model.suspicion import Suspicion

VERSION = 1
DEFAULT_SOCKET = Path("/run/slurmrecover/control.sock")
ADMIN_SOCKET = "admin.sock"  # beside it, and closed to users, so that no crowd of theirs delays a hook
KEEPERS = "keepers"
RELAY_GREETING = b"slurmrecover relay 1\n"  # over ssh, a login script may print anything before it
CHECK_NAME = r"^\w[\w .-]{0,39}\Z"
MAX_EVENTS = 10_000
MAX_SAMPLES = 100
MAX_REASON = 200
COUNTER = struct.Struct("q")  # the step that a rank has begun last, or -1 after its loop
Number = Annotated[int, Meta(ge=0, lt=2**62)]


def socket_path() -> Path:
    return Path(os.environ.get("SLURMRECOVER_SOCKET") or DEFAULT_SOCKET)


def keeper_name(job: int) -> str:
    """Of a job's keeper's socket, relative to the folder of the daemon's."""
    return f"{KEEPERS}/{job}.sock"


class Message(Struct, tag_field="op", kw_only=True):
    """A request. Its tag is the `op` on the socket."""

    version: int = VERSION


class Prolog(Message, tag="prolog"):
    """Answered at once, or twice like an epilog if the job may have to be turned away."""

    job: int
    uid: int
    gpus: frozenset[int]
    attempt: int
    first: bool = False  # of the job's nodes, where its batch script runs
    node_list: str = ""
    options: str = ""  # as in recover=retry=2


class Epilog(Message, tag="epilog"):
    """Answered twice: at once with a Hold, and again when the node may be released."""

    job: int
    uid: int
    gpus: frozenset[int]
    nodes: int
    failed: bool
    first: bool = False  # as at a prolog, which Slurm may have skipped
    node_list: str = ""
    options: str = ""


class AskKeeper(Message, tag="keeper"):
    job: int


class Poll(Message, tag="poll"):
    """From a job: whether it must stop, and whether its state is poisoned."""

    job: int
    poller: Poller | None = Poller.STEP  # None for a question that says nothing about the job


class Report(Message, tag="report"):
    """From a job: it has saved, or resumed."""

    job: int
    acknowledged: bool = False
    resumed_step: Number | None = None
    in_place: bool = False
    stands_still: bool = False  # all ranks have saved the step at which they wait


class FirstStep(Message, tag="first-step"):
    """From each node's first rank, once it has made a step."""

    job: int
    counter: Number | None = None  # its descriptor of a memory file that holds a COUNTER
    start: Start | None = None


class Attend(Message, tag="attend"):
    """From a launcher's agent. It is answered once the node's status is not the one that is `known`."""

    job: int
    launcher: str
    launch: Number
    launcher_state: LauncherState = field(name="stance")
    awaits_flush: bool = False
    known: int | None = None
    has_spare: bool = False
    has_rank_0: bool = False
    failure: Failure | None = None  # of this launch


class ReportAnomaly(Message, tag="sight"):
    job: int
    kind: Literal["hang", "straggler", "loss-spike", "loss-not-finite"]
    text: str
    step: Number | None = None
    rank: Number | None = None
    seconds_ago: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    leads: bool = True  # otherwise it asks only for this node's faults to be put beside another rank's word
    restart: bool = False
    slowdown: Annotated[float, Meta(ge=1, le=1e6)] | None = None
    gpu_uuid: str | None = None
    gpu_index: int | None = None
    was_faster: bool = False  # earlier in this run


class Suspect(Message, tag="suspect"):
    """From a job: one of its nodes may have died. It is answered as a hang is, once they have been probed."""

    job: int
    suspicion: Suspicion


class Drill(Message, tag="drill"):
    job: Number
    drains: bool = False


class AskHistory(Message, tag="history"):
    job: Number


class AskFleetHistory(Message, tag="fleet-history"):
    """Passed on to the collector, if there is one."""

    job: Annotated[str, Meta(pattern=r"^[0-9_+]{1,21}\Z")]


class AskStatus(Message, tag="status"):
    pass


class AskEvents(Message, tag="events"):
    after: Number = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_EVENTS)] = 100
    since: float = 0.0
    job: Number | None = None


class SetPause(Message, tag="pause"):
    paused: bool


class Release(Message, tag="release"):
    was_held: bool = False  # by an evacuation's reservation, and only that is released
    is_one_of_many: bool = False


class Evacuate(Message, tag="evacuate"):
    """Move this job, as `node` is drained for maintenance. Any of the job's nodes can be asked."""

    job: Number
    node: str
    reason: str
    is_dry: bool = False


class SiteFinding(Message, tag="site-finding"):
    """From a check of the site's."""

    name: Annotated[str, Meta(pattern=CHECK_NAME)]
    part: str
    action: Remedy
    reason: str
    still_works: bool = False
    has_passed: bool = False
    is_rechecked: bool = False  # it will say so when it passes


class Verify(Message, tag="verify"):
    pass


class Reload(Message, tag="reload"):
    pass


class AskEvidence(Message, tag="evidence"):
    pass


class AskHealth(Message, tag="health"):
    afresh: bool = False  # which only an admin gets


class DrainIfFailing(Message, tag="drain-if-failing"):
    pass


class AskSamples(Message, tag="samples"):
    after: Number | None = None  # None for the newest
    limit: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1


class AskTopology(Message, tag="topology"):
    pass


ForAdmins = (
    Prolog | Epilog | SetPause | Release | Reload | AskEvidence | DrainIfFailing | Evacuate | SiteFinding | Verify
)
Questions = AskHistory | AskFleetHistory | AskStatus | AskEvents | AskHealth | AskSamples | AskTopology
Request = ForAdmins | AskKeeper | Poll | Report | FirstStep | Attend | ReportAnomaly | Suspect | Drill | Questions


class Done(Struct):
    pass


class Hold(Struct):
    """Tells a hook how long its second answer may take."""

    seconds: float


class KeeperAddress(Struct):
    name: str  # relative to the folder of the daemon's socket, which a container may mount anywhere
    poison_margin: float
    no_restart: str = ""  # why this daemon would restart no job after a fault


class Notice(Struct, frozen=True):
    """A request to save and stop. Times are seconds since the epoch."""

    reason: str
    deadline: float
    suspect_since: float | None  # if set, what was computed from then on may be wrong: do not save it


class PollReply(Struct):
    notice: Notice | None = None
    poisoned: bool = False
    awaits_flush: bool = False  # a node that the launcher has replaced is still writing its ranks' snapshots
    caution: int = 1  # how many times as often to take snapshots
    stand_still: bool = False  # save, and wait at that step to be moved
    is_retried: bool = False  # if it fails


class AnomalyReply(Struct):
    no_restart: str = ""  # why
    is_requeued: bool = False  # for a dead node, or as its launcher has asked


class EvacuateReply(Struct):
    outlook: Literal["moving", "ending", "cannot-save", "stays"]  # the third may be another on another of its nodes
    why: str = ""
    required: tuple[str, ...] = ()  # the nodes that the job has asked for by name


class SiteFindingReply(Struct):
    incident: int | None
    is_new: bool
    text: str = ""


class History(Struct):
    interruptions: list[Interruption]
    anomalies: list[Anomaly] = field(default_factory=list, name="sightings")


class Source(Struct):
    """Whether one source of faults is being read."""

    name: str
    watching: bool
    detail: str
    code: str = ""  # starting, paused or forgeable


class GpuStatus(Struct):
    gpu: Gpu
    condition: str
    jobs: list[int]
    probation_ends: float | None = None
    slowdown: Slowdown | None = None


class IncidentStatus(Struct):
    id: int
    summary: str
    codes: tuple[str, ...]
    phase: str
    at: float
    verdict: str
    quarantined: bool = False


class RecoveryStatus(Struct):
    job: int
    incident: int
    phase: str


class Status(Struct):
    """What `status` shows."""

    node: str
    mode: str
    sources: list[Source]
    gpus: list[GpuStatus]
    incidents: list[IncidentStatus]
    recoveries: list[RecoveryStatus]
    problems: list[str] = []
    version: str = ""
    config: str = ""
    own_pids: list[int] = []
    is_testing: bool = False


class JournalEvent(Struct):
    """A fault or a decision, as `events` and the webhook show it."""

    id: int
    at: float
    kind: str
    text: str
    incident: int | None
    job: int | None
    code: str = ""


class Events(Struct):
    events: list[JournalEvent]


class Reloaded(Struct):
    needs_restart: list[str]  # the sections that changed, but count only from the next start
    taken_up: list[str] = []  # faults that were only observed so far, and are now acted on


class Finding(Struct):
    """One part at fault."""

    incident: int
    part: str
    cause: str
    phase: str
    verdict: str
    at: float
    faults: int
    lines: list[str]
    gpu: Gpu | None
    uuid: str | None
    slot: str | None
    before_repair: Reading | None
    now: Reading | None
    unreadable: str
    attempts: list[Attempt]
    events: list[JournalEvent]


class Evidence(Struct):
    """What `report` shows."""

    node: str
    at: float
    machine: dict[str, str | None]
    findings: list[Finding]
    offline_pages: list[int]


class Samples(Struct):
    samples: list[Sample]
    last: int  # the number of the last one in the journal's count


class Topology(Struct):
    places: tuple[Place, ...]
    gpus: tuple[Gpu, ...]
    sysfs: str


class Refusal(Struct):
    """Any request can get this in place of its reply."""

    error: str = ""
    code: str = ""
