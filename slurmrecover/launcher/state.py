"""What the launcher knows of its nodes and its step, and what follows from that."""

import math
from collections.abc import Iterable
from enum import Enum, auto

from msgspec import Struct, field

from slurmrecover.core.model.job_history import Interruption
from slurmrecover.core.model.launch import LauncherState, NodeStatus
from slurmrecover.core.model.retry import Failure

_REQUEUE_SECONDS = 10.0  # about what one costs on a free node, with the restore from files


class Limits(Struct, frozen=True):
    """The options of `slurmrecover run`."""

    spares: int
    restarts: int
    wait: float
    preload: tuple[str, ...] = ()
    keeps_blocks: bool = False  # the job has segments, so a spare of another block is none
    outlasts_bad_exits: bool = False  # srun -K0
    has_standby: bool = True
    retries: int | None = None  # None leaves it to the job's recover=retry=N


class Command(Struct, frozen=True):
    """To all agents. It replaces the last."""

    state: LauncherState = field(default=LauncherState.IDLE, name="stance")  # on `nodes`. The others are idle.
    launch: int = 0
    nodes: tuple[str, ...] = ()
    awaits_flush: bool = False
    has_spare: bool = False
    signal: int | None = None  # for the launch's processes. 0 only counts them.
    preload: tuple[str, ...] = ()
    serial: int = 0
    failure: Failure | None = None  # of the launch, for the job's record


class AgentStatus(Struct, frozen=True):
    """One agent's last report."""

    host: str = ""
    serial: int = -1  # of the last command that it has carried out
    node: NodeStatus = field(default_factory=NodeStatus)  # the last that its daemon gave
    has_daemon: bool = False  # which has answered that command
    error: str = ""  # its daemon's refusal
    code: str = ""
    tasks: int | None = None
    is_stalled: bool | None = None  # those tasks have stopped making steps. None if they count none.
    dying: bool = False
    is_silent: bool = False
    is_late: bool = False  # all others have long confirmed the last command
    block: str = ""


class Phase(Enum):
    """See the table in `machine.py`. In a CHECKING phase, it waits for an answer from Slurm."""

    GATHERING = auto()  # the agents start, which also has Slurm run the spares' prologs
    CHECKING_ALLOCATION = auto()
    CHOOSING = auto()
    PROPOSING = auto()  # each node's daemon has the last word, so that no launch begins on a GPU that has just failed
    IDLING = auto()
    AWAITING_REPAIR = auto()
    CHECKING_ROOM = auto()  # for a requeue
    STARTING = auto()
    RUNNING = auto()
    COUNTING = auto()  # the tasks, while a node is silent
    CHECKING_HOSTS = auto()  # whether silent nodes are dead, where a restart costs more or the steps are unknown
    CALLED_OFF = auto()  # by a final signal
    NOTIFYING = auto()
    SAVING = auto()
    DECIDING = auto()  # whether a fault has ended the step
    CHECKING_NODES = auto()  # whether Slurm has taken one with unfinished tasks
    STOPPING = auto()
    STOPPED = auto()
    ENDED = auto()
    CHECKING_STEPS = auto()  # whether Slurm still makes any
    CHECKING_JOB = auto()  # whether it still runs, and so may be retried
    REPORTING = auto()  # a failure, to the daemon that records it
    CHECKING_RUN = auto()  # whether it is this host that was cut off, and the job has gone on without it
    RESTARTING = auto()
    REQUEUEING = auto()
    EXITING = auto()


class State(Struct):
    """The machine's whole memory. Its properties are the table's conditions."""

    limits: Limits
    agents: dict[str, AgentStatus]  # by node, for all of the job's
    layout: tuple[str, ...]  # the nodes that have the ranks, in their order
    tasks: tuple[int, ...]  # on each of those
    phase: Phase = Phase.GATHERING
    now: float = 0.0
    since: float = 0.0  # when it entered the phase
    command: Command = Command()
    lost: str | None = None  # once the agents' step has ended for good, its last words
    final_signal: int = 0
    launches: int = 0
    restarts_without_progress: int = 0
    said: frozenset[str] = frozenset()  # the silent nodes, declined restarts and waits that have been told of
    failure: Failure | None = None  # the last one without a fault
    # Of the current launch, or of the wait for a repair:
    running_launch: int = 0
    began: float = 0.0
    asks_at: float = 0.0
    is_running: bool = False
    status: int | None = None
    is_step_lost: bool = False  # by Slurm, which is not the program's failure
    bad_exit: int | None = None  # the status of the first task to fail
    accepted: NodeStatus = field(default_factory=NodeStatus)  # the offer that it acts on, even if that daemon dies
    dead_nodes: tuple[str, ...] = ()
    silent_since: float = 0.0  # when a node of the launch was first found so
    last_words: str = ""  # of its last decision

    @property
    def hit(self) -> Interruption | None:
        return self.accepted.hit

    @property
    def retries(self) -> int:
        asked = max(each.node.retries for each in self.agents.values())
        return asked if self.limits.retries is None else self.limits.retries

    @property
    def may_retry(self) -> bool:
        """A daemon that requeues the job, as at its time limit, may have ended the step itself."""
        is_ending = self.final_signal or any(each.node.is_requeueing for each in self.heard(self.agents))
        return bool(self.status and self.retries and not is_ending)

    @property
    def waited(self) -> float:
        return self.now - self.since

    def heard(self, nodes: Iterable[str]) -> list[AgentStatus]:
        return [agent for node in nodes if not (agent := self.agents[node]).is_silent]

    def has_obeyed(self, nodes: Iterable[str]) -> bool:
        """Or cannot."""
        return self.lost is not None or all(agent.serial == self.command.serial for agent in self.heard(nodes))

    def is_fit(self, node: str) -> bool:
        agent = self.agents[node]
        return agent.node.is_usable and not (agent.dying or agent.is_silent)

    @property
    def spares(self) -> list[str]:
        taken = set(self.layout)
        return [node for node in self.agents if node not in taken]

    @property
    def useful_spares(self) -> list[str]:
        """For the nodes that are unfit, or else for any."""
        if not self.limits.keeps_blocks:
            return self.spares
        blocks = set(map(self._block, self.unfit or self.layout))
        return [node for node in self.spares if self._block(node) in blocks]

    @property
    def next_layout(self) -> tuple[str, ...] | None:
        """Every node that is still fit keeps its place, and so its ranks. None if the spares do not suffice."""
        spares, chosen = list(filter(self.is_fit, self.spares)), dict[str, str]()
        if len(unfit := self.unfit) > len(spares):
            return None
        for must_match in (True, self.limits.keeps_blocks):
            for node in (node for node in unfit if node not in chosen):
                fitting = (each for each in spares if not must_match or self._block(each) == self._block(node))
                if spare := next(fitting, None):
                    chosen[node] = spares.pop(spares.index(spare))
        return tuple(chosen.get(node, node) for node in self.layout) if len(chosen) == len(unfit) else None

    def _block(self, node: str) -> str:
        return self.agents[node].block

    @property
    def unfit(self) -> list[str]:
        return [node for node in self.layout if not self.is_fit(node)]

    @property
    def silent(self) -> tuple[str, ...]:
        return tuple(node for node in self.layout if self.agents[node].is_silent)

    @property
    def statuses(self) -> list[NodeStatus]:
        """What the daemons say of the current launch."""
        answered = (agent.node for agent in self.heard(self.layout) if agent.has_daemon)
        return [each for each in answered if each.launch == self.command.launch]

    @property
    def offer(self) -> NodeStatus | None:
        """A daemon's request for a restart. Of several, the one that distrusts most of the job's work."""
        offers = [each for each in self.statuses if each.hit]
        return min(offers, key=lambda each: (each.hit and each.hit.suspect_since) or math.inf, default=None)

    @property
    def is_restart_offered(self) -> bool:
        """Then that daemon requeues the job. A later launch ends its offer, also before its answer has come."""
        return any(each.node.hit and each.node.launch == self.command.launch for each in self.heard(self.agents))

    @property
    def task_counts(self) -> list[int]:
        """One that is unknown counts as 1."""
        return [1 if agent.tasks is None or self.lost is not None else agent.tasks for agent in self.heard(self.layout)]

    @property
    def is_stalled(self) -> bool:
        """All tasks that count their steps, and can be heard, have stopped making any."""
        return {agent.is_stalled for agent in self.heard(self.layout)} - {None} == {True}

    @property
    def seconds_to_repair(self) -> float | None:
        """Until enough nodes are back, or None."""
        agents = self.heard([*self.layout, *self.useful_spares])
        times = (0.0 if each.node.is_usable else each.node.seconds_to_repair for each in agents)
        return next(iter(sorted(each for each in times if each is not None)[len(self.layout) - 1 :]), None)

    @property
    def is_repair_slow(self) -> bool:
        """Longer to go than a requeue would take, or as long overdue."""
        return abs((self.seconds_to_repair or 0.0) - (self.now - self.began)) > _REQUEUE_SECONDS

    def tasks_on(self, node: str) -> str:
        if node not in self.layout:
            return "a spare"
        first, count = sum(self.tasks[: (place := self.layout.index(node))]), self.tasks[place]
        return f"with task {first}" if count == 1 else f"with tasks {first} to {first + count - 1}"
