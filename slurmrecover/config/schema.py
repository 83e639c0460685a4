"""The daemon's settings."""

import os
from enum import Enum
from typing import Annotated, Literal

from msgspec import Meta

from slurmrecover.config.yaml_file import AbsolutePath, Deadline, Duration, Section
from slurmrecover.core.model.faults import Culprit, Remedy, Restart, Rung, Scope, Severity
from slurmrecover.core.model.state import Policy, Thresholds

_POLICY, _THRESHOLDS = Policy(), Thresholds()  # the core's defaults
Count = Annotated[int, Meta(ge=0)]
Points = Annotated[float, Meta(ge=0, le=1000, description="a number of points from 0 to 1000")]
Holder = Annotated[
    str,
    Meta(pattern=r"^(module:\w+|\w[\w@.-]*)$", description="a systemd unit, module:NAME or persistence-mode"),
]
CommandLine = Annotated[
    str,
    Meta(
        pattern=r"""^\s*/(?:[^"'\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*$""",
        description="a command that begins with an absolute path, and whose quotes are closed",
    ),
]
Textfile = Annotated[str, Meta(pattern=r"^/.*\.prom$", description="an absolute path that ends in .prom")]
Url = Annotated[str, Meta(pattern=r"^https?://[^\s/@]+(/\S*)?$", description="an http or https URL without a password")]


class Mode(Enum):
    OBSERVE = "observe"
    ACT = "act"
    PAUSED = "paused"


class Actions(Section, frozen=True):
    drain: bool = True
    requeue: bool = True
    end_step_daemons: bool = True
    reset: bool = True
    reload: bool = False
    reboot: bool = False
    return_rebooted: bool = False
    offline_pages: bool = False
    steer: bool = False
    partitions: tuple[str, ...] = ()


class Budgets(Section, frozen=True):
    drains: Count = 2
    drain_percent: Annotated[float, Meta(ge=0, le=100)] = 5.0
    drain_window: Deadline = 86400.0
    kills: Count = 10
    tests: Count = 8
    resets: Count = _POLICY.resets
    reboots: Count = _POLICY.reboots
    window: Deadline = _POLICY.budget_window
    pages: Annotated[int, Meta(ge=0, le=65536)] = _POLICY.pages


class Repair(Section, frozen=True):
    holders: tuple[Holder, ...] = ()
    never_stop: tuple[Holder, ...] = ()
    move_jobs: bool = _POLICY.moves_jobs
    settle: Duration = _POLICY.settle
    check: CommandLine | None = None
    check_timeout: Deadline = 900.0
    check_interval: Duration = 0.0
    reboot_timeout: Deadline = 900.0
    probation: Duration = _POLICY.probation
    page_errors: Annotated[int, Meta(ge=1)] = _POLICY.page_errors
    page_window: Deadline = _POLICY.page_window


class Jobs(Section, frozen=True):
    consent: Literal["requeue", "recover"] = "requeue"
    restarts: Count = _POLICY.restarts
    blind_restarts: Count = _POLICY.blind_restarts
    most_restarts: Count = _POLICY.most_restarts
    default_grace: Duration = _POLICY.default_grace
    max_grace: Duration = _POLICY.max_grace
    flush_slack: Deadline = 30.0
    flush_timeout: Deadline = 1200.0
    epilog_grace: Duration = 1.0
    takeover: Deadline = _POLICY.takeover
    stuck_timeout: Deadline = _POLICY.stuck_timeout
    hold_limit: Duration = 300.0
    boost: bool = _POLICY.boost
    mail: bool = True
    start_timeout: Duration = 600.0
    poison_margin: Duration = _POLICY.poison_margin


class Keeper(Section, frozen=True):
    threads: Annotated[int, Meta(ge=1, le=1024)] = 32
    connections: Annotated[int, Meta(ge=1, le=4096)] = 256
    memory_percent: Annotated[float, Meta(ge=0, le=100)] = 80.0


class Faults(Section, frozen=True):
    burst_window: Duration = _POLICY.burst_window
    blame_window: Duration = _POLICY.blame_window
    suspect_users: Annotated[int, Meta(ge=2)] = _POLICY.suspect_users
    suspect_window: Duration = _POLICY.suspect_window


class Gpus(Section, frozen=True):
    gres_order: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    poll_interval: Deadline = 30.0
    read_timeout: Deadline = 10.0
    hang_timeout: Deadline = 60.0
    reset_timeout: Deadline = 180.0


class Network(Section, frozen=True):
    ports: tuple[str, ...] = ()
    flap: Duration = 5.0
    settle: Duration = 60.0


class Health(Section, frozen=True):
    interval: Deadline = 60.0
    samples: Annotated[int, Meta(ge=1, le=1_000_000)] = 10_080
    wary_at: Annotated[float, Meta(gt=0, le=10_000)] = 20.0
    storm_errors: Annotated[int, Meta(ge=1)] = _THRESHOLDS.storm_errors
    storm_window: Deadline = _THRESHOLDS.storm_window
    slowdown_for: Deadline = _THRESHOLDS.slowdown_for
    ipmitool: CommandLine | None = None
    ipmi_timeout: Deadline = 60.0

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.storm_errors, self.storm_window, self.slowdown_for)


class Weights(Section, frozen=True):
    ecc: Points = 30.0
    thermal: Points = 25.0
    drift: Points = 10.0
    retries: Points = 15.0
    slowdown: Points = 20.0
    history: Points = 30.0
    links: Points = 20.0
    host: Points = 20.0


class Slurm(Section, frozen=True):
    node: str | None = None
    bin: AbsolutePath | None = None
    conf: AbsolutePath | None = None
    timeout: Deadline = 20.0
    patience: Deadline = 600.0
    nudge: bool = False
    backend: Literal["commands", "pyslurm"] = "commands"

    @property
    def node_name(self) -> str:
        return self.node or os.uname().nodename.partition(".")[0]


class Ssh(Section, frozen=True):
    command: CommandLine | None = None
    program: str | None = None
    fanout: Annotated[int, Meta(ge=1, le=256)] = 64


class Metrics(Section, frozen=True):
    textfile: Textfile | None = None
    port: Annotated[int, Meta(ge=1, le=65535, description="a port from 1 to 65535")] | None = None
    address: str = "127.0.0.1"
    interval: Deadline = 30.0


class Webhook(Section, frozen=True):
    url: Url | None = None
    url_file: AbsolutePath | None = None
    token_file: AbsolutePath | None = None
    send: Literal["incidents", "alerts"] = "incidents"
    format: Literal["auto", "json", "slack"] = "auto"
    delay: Deadline = 5.0

    @property
    def is_on(self) -> bool:
        return bool(self.url or self.url_file)


class Fleet(Section, frozen=True):
    url: Url | None = None
    token_file: AbsolutePath | None = None
    munge: bool = False
    munge_socket: AbsolutePath | None = None
    ca_file: AbsolutePath | None = None
    allow_http: bool = False
    interval: Deadline = 60.0
    zone: str = ""
    region: str = ""


class Paths(Section, frozen=True):
    state: AbsolutePath = "/var/lib/slurmrecover"
    run: AbsolutePath = "/run/slurmrecover"
    kernel_log: AbsolutePath = "/dev/kmsg"
    syslog: AbsolutePath | None = None
    driver_proc: AbsolutePath = "/proc/driver/nvidia"
    sysfs: AbsolutePath = "/sys"
    devices: AbsolutePath = "/dev"
    page_flags: AbsolutePath = "/proc/kpageflags"
    proc: AbsolutePath = "/proc"
    golden: AbsolutePath = "/etc/slurmrecover/golden.yaml"


class Rule(Section, frozen=True, omit_defaults=True):
    """What a site leaves out stays as the built-in rule has it."""

    explanation: str | None = None
    severity: Severity | None = None
    scope: Scope | None = None
    culprit: Culprit | None = None
    action: Remedy | None = None
    restart: Restart | None = None
    taints: bool | None = None
    memory: bool | None = None
    symptom: bool | None = None
    collateral: bool | None = None
    early: bool | None = None
    escalates: Literal["never", "if-fatal", "across-users"] | None = None
    ignore: bool | None = None
    kind: str | None = None
    match: str | tuple[str, ...] | None = None
    not_at_boot: bool | None = None


class Rules(Section, frozen=True):
    xids: dict[Annotated[int, Meta(ge=0)], Rule] = {}  # noqa: RUF012
    sxids: dict[Annotated[int, Meta(ge=0)], Rule] = {}  # noqa: RUF012
    named: dict[str, Rule] = {}  # noqa: RUF012


class Config(Section, frozen=True):
    """The whole file. Each section is a class above, and docs/config.md explains each key."""

    mode: Mode = Mode.OBSERVE
    actions: Actions = Actions()
    budgets: Budgets = Budgets()
    repair: Repair = Repair()
    jobs: Jobs = Jobs()
    keeper: Keeper = Keeper()
    faults: Faults = Faults()
    gpus: Gpus = Gpus()
    network: Network = Network()
    health: Health = Health()
    weights: Weights = Weights()
    slurm: Slurm = Slurm()
    ssh: Ssh = Ssh()
    metrics: Metrics = Metrics()
    webhook: Webhook = Webhook()
    fleet: Fleet = Fleet()
    paths: Paths = Paths()
    rules: Rules = Rules()

    @property
    def policy(self) -> Policy:
        return Policy(
            needs_opt_in=self.jobs.consent == "recover",
            restarts=self.jobs.restarts,
            blind_restarts=self.jobs.blind_restarts,
            most_restarts=self.jobs.most_restarts,
            boost=self.jobs.boost,
            default_grace=self.jobs.default_grace,
            max_grace=self.jobs.max_grace,
            poison_margin=self.jobs.poison_margin,
            burst_window=self.faults.burst_window,
            blame_window=self.faults.blame_window,
            suspect_users=self.faults.suspect_users,
            suspect_window=self.faults.suspect_window,
            rungs=tuple(rung for rung in Rung if getattr(self.actions, rung.value)),
            resets=self.budgets.resets,
            reboots=self.budgets.reboots,
            budget_window=self.budgets.window,
            probation=self.repair.probation,
            moves_jobs=self.repair.move_jobs,
            has_check=self.repair.check is not None,
            settle=self.repair.settle,
            takeover=self.jobs.takeover,
            stuck_timeout=self.jobs.stuck_timeout,
            page_errors=self.repair.page_errors,
            page_window=self.repair.page_window,
            pages=self.budgets.pages,
        )
