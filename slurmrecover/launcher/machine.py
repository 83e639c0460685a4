"""The restart in place, as `step(state, event, now) -> (state, actions)`.

The launcher chooses nodes, has their daemons agree, and starts the step. When a daemon offers a restart or a node dies,
it lets the step save, stops it, and chooses again. Without nodes it waits for a repair, or leaves for a requeue.

After each event, rows are taken until none fits. Entering a phase gives its command, or asks its question.
"""

import signal
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.job_history import last_failure, some
from slurmrecover.core.model.launch import OTHER_LAUNCHER, LauncherState, NodeStatus, is_progress
from slurmrecover.core.model.retry import Failure, Verdict, judge
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.core.model.table import Row, Table, Transition
from slurmrecover.launcher.agent import UNCOUNTED_SECONDS
from slurmrecover.launcher.state import AgentStatus, Command, Phase, State
from slurmrecover.slurm.task_exits import is_lost_step

FINAL_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
SILENT_SECONDS = 5.0
_PATIENCE_SECONDS = 60.0  # for daemons to decide, and for killed processes to end
_COUNT_SECONDS = 1.0
_PROBE_SECONDS = 10.0
_WAIT = "job.awaits-repair"
_LAST_OUTPUT_SECONDS = 2.0
_FOLLOWING_SECONDS = 3.0  # in which tasks that fail together end by themselves, with their tracebacks
_ENDED_BY_SLURM = (128 + signal.SIGTERM, 128 + signal.SIGKILL)  # srun's status under KillOnBadExit


class Trigger(Enum):
    LOOK = auto()  # follows every event


class Answer(Enum):
    """To the question of a CHECKING phase."""

    YES = True
    NO = False
    UNKNOWN = None


class Reported(Struct, frozen=True):
    """The agents' latest reports. It also comes as time passes."""

    agents: dict[str, AgentStatus]
    lost: str | None = None


class StepEnded(Struct, frozen=True):
    launch: int
    status: int


class TaskFailed(Struct, frozen=True):
    launch: int
    status: int


class StepLost(Struct, frozen=True):
    """Slurm has failed the launch's job step, or the standbys', in which its warm tasks run."""

    launch: int


class JobChecked(Struct, frozen=True):
    """What the step's output says of its failure, and the job's record if Slurm has answered."""

    failure: Failure
    record: JobRecord | None


class SignalStep(Struct, frozen=True):
    """To srun itself."""

    number: int
    after: float = 0.0


class Replaced(Struct, frozen=True):
    """Tell the daemon, for the job's record."""

    nodes: tuple[str, ...]
    launch: int
    seconds_ago: float


class Work(Struct, frozen=True):
    """Start the step, ask Slurm, requeue or exit, as the phase of this state says."""

    state: State


Event = Reported | StepEnded | TaskFailed | StepLost | JobChecked | signal.Signals | Answer
Action = Command | SignalStep | Replaced | Work | Note | Transition


def _look(to: Phase, when: Callable[[State], object] = lambda _: True, code: str = "", text: str = "") -> Row[Phase]:
    return Row(Trigger.LOOK, to, code, text, when)


def _is_refused(s: State) -> bool:
    agents = [s.agents[node] for node in s.command.nodes]
    return s.lost is not None or any(each.is_silent or (each.has_daemon and each.node.is_idle) for each in agents)


def _is_clear(s: State) -> bool:
    """A node that is not used again is not waited for, since its processes may never end."""
    kept = [node for node in s.layout if s.agents[node].node.is_usable]
    return s.has_obeyed(kept) and not any(agent.dying for agent in s.heard(kept))


def _is_decided(s: State) -> bool:
    """After a final signal nothing is left to decide, and the job's epilog waits for the launcher's end."""
    is_open = not s.has_obeyed(s.layout) or any(each.is_deciding for each in s.statuses)
    return not is_open or bool(s.final_signal) or _is_late(s)


def _is_late(s: State) -> bool:
    return s.waited >= _PATIENCE_SECONDS


def _may_save(s: State) -> bool:
    return bool((offer := s.offer) and (offer.grace or offer.signal) and s.status is None)


def _is_stranded(s: State) -> bool:
    """Its other tasks would wait for the one that has failed. srun -K would end them before they could save."""
    return s.status is None and _is_decided(s) and s.waited >= _FOLLOWING_SECONDS


def _is_retried(s: State) -> bool:
    return s.failure is not None and s.failure.verdict is Verdict.RETRY and s.may_retry


def _waits_for_the_silent(s: State) -> bool:
    return s.has_obeyed(s.layout) and bool(s.silent) and s.is_stalled


def _has_long_waited(s: State) -> bool:
    """Its tasks count no steps, or none yet, so only time tells that they wait."""
    is_unknown = all(agent.is_stalled is None for agent in s.heard(s.layout))
    is_late = s.has_obeyed(s.layout) and s.now - (s.silent_since or s.now) >= UNCOUNTED_SECONDS
    return is_late and is_unknown and bool(s.silent and s.heard(s.agents))


def _has_failed_at_once(s: State) -> bool:
    return s.launches > 1 and s.status == 1 and s.restarts_without_progress > 0 and not (s.hit or s.dead_nodes)


_LOST_NODE = "job.node-lost", "the job lost a node before its job step started."
_NO_AGENTS = (
    "slurmrecover does not start on the job's nodes ({s.lost}); install it on a file system that they all mount."
)
_NO_REPAIR = "job.no-repair", "no spare node is left, and {unfit} will not be repaired inside this job{verdict}."
_LATE_REPAIR = "job.repair-too-late", "no spare node is left, and {unfit} was not repaired in time{verdict}."
_ROOM = "job.requeue-sooner", "no spare node is left, and a requeue is faster than waiting for the repair."
_NO_PROGRESS = "job.no-progress", "{s.restarts_without_progress} launches in a row have shown no progress."
_UNSAVED = "job.save-unconfirmed", "the job step did not confirm a save in {s.accepted.grace:g} s."
_ASKING = [phase for phase in Phase if phase.name.startswith("CHECKING")]
_RESTARTING = (Phase.STOPPING, Phase.PROPOSING)
_BETWEEN_LAUNCHES = (Phase.GATHERING, Phase.CHOOSING, Phase.PROPOSING, Phase.IDLING, Phase.AWAITING_REPAIR)

# fmt: off
TABLE: Table[Phase] = Table(
    (_BETWEEN_LAUNCHES, [_look(Phase.EXITING, lambda s: s.final_signal)]),
    (Phase.GATHERING, [
        _look(Phase.CHECKING_ALLOCATION, lambda s: s.lost is not None),
        _look(Phase.EXITING, lambda s: any(each.code == OTHER_LAUNCHER for each in s.agents.values()),
              "error.other-launcher", "Another slurmrecover run is active in this job; run them one after the other."),
        _look(Phase.CHOOSING, lambda s: s.has_obeyed(s.agents)),
    ]),
    (Phase.CHECKING_ALLOCATION, [
        Row(Answer.NO, Phase.REQUEUEING, *_LOST_NODE),
        Row(Answer, Phase.REQUEUEING, *_LOST_NODE, lambda s: is_lost_step((s.lost or "").encode())),
        Row(Answer, Phase.EXITING, "error.no-agents", _NO_AGENTS),
    ]),
    ((Phase.CHOOSING, Phase.AWAITING_REPAIR), [_look(Phase.REQUEUEING, lambda s: s.lost is not None)]),
    (Phase.CHOOSING, [_look(Phase.PROPOSING, lambda s: s.next_layout), _look(Phase.IDLING)]),
    (Phase.PROPOSING, [
        _look(Phase.CHOOSING, lambda s: s.has_obeyed(s.command.nodes) and _is_refused(s)),
        _look(Phase.STARTING, lambda s: s.has_obeyed(s.command.nodes)),
    ]),
    (Phase.IDLING, [_look(Phase.AWAITING_REPAIR, lambda s: s.has_obeyed(s.agents))]),
    (Phase.AWAITING_REPAIR, [
        _look(Phase.CHOOSING, lambda s: s.next_layout),
        _look(Phase.REQUEUEING, lambda s: s.seconds_to_repair is None, *_NO_REPAIR),
        _look(Phase.REQUEUEING, lambda s: s.now - s.began >= s.limits.wait, *_LATE_REPAIR),
        _look(Phase.CHECKING_ROOM, lambda s: s.is_repair_slow and s.now >= s.asks_at),
    ]),
    (Phase.CHECKING_ROOM, [
        Row(Answer.YES, Phase.REQUEUEING, *_ROOM, lambda s: not s.final_signal),
        Row(Answer, Phase.AWAITING_REPAIR),
    ]),

    (Phase.STARTING, [_look(Phase.RUNNING)]),
    (Phase.RUNNING, [
        _look(Phase.CALLED_OFF, lambda s: s.final_signal),
        _look(Phase.NOTIFYING, _may_save),
        _look(Phase.STOPPING, lambda s: s.offer),
        _look(Phase.DECIDING, lambda s: s.status is not None or (s.bad_exit and not s.limits.outlasts_bad_exits)),
        _look(Phase.COUNTING, lambda s: s.silent and s.waited >= _COUNT_SECONDS),
    ]),
    (Phase.COUNTING, [
        _look(Phase.STOPPING, lambda s: s.has_obeyed(s.layout) and not all(s.task_counts)),  # srun would wait for ever
        _look(Phase.STOPPING, lambda s: _waits_for_the_silent(s) and s.next_layout),
        _look(Phase.CHECKING_HOSTS, lambda s: (_waits_for_the_silent(s) or _has_long_waited(s)) and s.now >= s.asks_at),
        _look(Phase.RUNNING, lambda s: s.has_obeyed(s.layout)),
    ]),
    (Phase.CHECKING_HOSTS, [Row(Answer.YES, Phase.STOPPING), Row(Answer, Phase.RUNNING)]),
    (Phase.CALLED_OFF, [
        _look(Phase.ENDED, lambda s: s.status is not None),
        _look(Phase.CALLED_OFF, lambda s: s.has_obeyed(s.layout) and s.waited >= _COUNT_SECONDS),
    ]),
    (Phase.NOTIFYING, [_look(Phase.SAVING, lambda s: s.has_obeyed(s.layout))]),  # so that a handler finds the notice up
    (Phase.SAVING, [
        _look(Phase.STOPPING, lambda s: s.status is not None or any(each.has_saved for each in s.statuses)),
        _look(Phase.STOPPING, lambda s: s.waited >= s.accepted.grace, *_UNSAVED),
    ]),
    (Phase.DECIDING, [
        _look(Phase.NOTIFYING, _may_save),
        _look(Phase.STOPPING, lambda s: s.offer or (_is_decided(s) and s.status and s.silent)),
        _look(Phase.STOPPING, _is_stranded, "job.task-failed", "a task has failed, so the others are being stopped."),
        # srun exits with 0 if its only unfinished tasks were on a node that Slurm has taken from the job.
        _look(Phase.CHECKING_NODES, lambda s: _is_decided(s) and s.status == 0 and (s.silent or s.lost is not None)),
        _look(Phase.ENDED, lambda s: _is_decided(s) and s.status is not None),
    ]),
    (Phase.CHECKING_NODES, [Row(Answer.YES, Phase.ENDED), Row(Answer, Phase.STOPPING)]),
    (Phase.STOPPING, [_look(Phase.STOPPED, lambda s: _is_clear(s) or _is_late(s))]),
    (Phase.STOPPED, [_look(Phase.ENDED)]),

    (Phase.ENDED, [
        _look(Phase.EXITING, lambda s: s.final_signal),
        _look(Phase.CHECKING_STEPS, _has_failed_at_once),
        _look(Phase.RESTARTING, lambda s: s.hit, "job.hit", "{s.hit.headline}: {s.hit.cause}."),
        _look(Phase.CHECKING_RUN, lambda s: s.dead_nodes, "job.nodes-dead", "the job step has lost {dead}."),
        _look(Phase.CHECKING_RUN, lambda s: s.is_step_lost and s.status != 0,
              "job.step-lost", "Slurm has aborted the job step, through no fault of the program."),
        _look(Phase.CHECKING_JOB, lambda s: s.may_retry),
        _look(Phase.EXITING),
    ]),
    (Phase.CHECKING_RUN, [
        Row(Answer.NO, Phase.EXITING, "job.run-over", "Slurm has ended this run of the job meanwhile."),
        Row(Answer, Phase.RESTARTING),
    ]),
    (Phase.CHECKING_STEPS, [
        Row(Answer.NO, Phase.REQUEUEING, "job.steps-refused", "Slurm refuses to start a new job step in this job.",
            lambda s: not s.final_signal),
        Row(Answer, Phase.CHECKING_JOB, when=lambda s: s.may_retry),
        Row(Answer, Phase.EXITING),
    ]),
    (Phase.CHECKING_JOB, [
        Row(Answer.YES, Phase.REPORTING, "job.step-failed",
            "{s.failure.headline}: {s.failure.cause}. The step {s.failure.decision}.", lambda s: s.may_retry),
        Row(Answer, Phase.EXITING),
    ]),
    (Phase.REPORTING, [
        _look(Phase.CHOOSING, lambda s: _is_decided(s) and _is_retried(s)),
        _look(Phase.EXITING, _is_decided),
    ]),
    (Phase.RESTARTING, [
        _look(Phase.REQUEUEING, lambda s: s.restarts_without_progress > s.limits.restarts, *_NO_PROGRESS),
        _look(Phase.CHOOSING),
    ]),
)
# fmt: on


def step(state: State, event: Event, now: float) -> tuple[State, list[Action]]:
    s, actions = replace(state, now=now), list[Action]()
    match event:
        case Reported(agents, lost):
            s.agents, s.lost = _without_the_late(s, agents), lost
        case StepEnded(launch, status) if s.is_running and launch == s.command.launch:
            s.status = s.bad_exit if s.bad_exit and status in _ENDED_BY_SLURM else status
        case TaskFailed(launch, status) if s.phase is Phase.RUNNING and launch == s.command.launch:
            s.bad_exit = status
        case StepLost(launch) if launch == s.running_launch:
            s.is_step_lost = True
        case JobChecked(failure, record):
            previous = s.failure or (last_failure(record.admin_comment) if record else None)
            s.failure = judge(failure, previous, s.retries, record)
            actions += _fire(s, Answer(record is None or record.running))
        case signal.Signals():
            actions += _on_signal(s, event)
        case Answer():
            actions += _fire(s, event)
    if s.phase in (Phase.RUNNING, Phase.CALLED_OFF, Phase.DECIDING):
        actions += _tell_news(s)
    while taken := list(_fire(s, Trigger.LOOK)):
        actions += taken
    return s, [*actions, *_keep_up(s)]


def _without_the_late(s: State, agents: dict[str, AgentStatus]) -> dict[str, AgentStatus]:
    """A restart does not wait until a late node counts as silent, if a spare can take its place."""
    if s.phase not in _RESTARTING or not (late := [node for node, each in agents.items() if each.is_late]):
        return agents
    fewer = agents | {node: replace(agents[node], is_silent=True) for node in late}
    return fewer if s.launches and replace(s, agents=fewer).next_layout else agents


def _fire(s: State, trigger: Enum) -> Iterator[Action]:
    """The only place where the phase changes."""
    if (row := TABLE.choose(s.phase, trigger, s)) is None:
        return
    if row.code:
        verdict = "".join(f": {s.agents[node].node.verdict}" for node in s.unfit[:1] if s.agents[node].node.verdict)
        s.last_words = row.text.format(s=s, unfit=some(s.unfit), dead=some(s.dead_nodes), verdict=verdict)
        yield Note(row.code, s.last_words)
    yield Transition("launcher", s.phase, trigger, row.to)
    left, s.phase, s.since = s.phase, row.to, s.now
    yield from _enter(s, left)


def _enter(s: State, left: Phase) -> Iterator[Action]:
    if s.phase in (Phase.NOTIFYING, Phase.STOPPING, Phase.STOPPED):
        s.accepted = s.offer or s.accepted
    match s.phase:
        case Phase.CHOOSING if left is Phase.GATHERING:
            s.command = replace(s.command, launch=max(each.node.launch for each in s.agents.values()))
            if blind := [node for node, agent in s.agents.items() if not agent.has_daemon]:
                cause = next((each.error for each in s.agents.values() if each.error), "no daemon answers")
                yield Note("warning.no-daemon", f"faults on {some(blind)} will not be detected: {cause}")
        case Phase.PROPOSING:
            how = {"nodes": s.next_layout, "awaits_flush": s.launches > 0, "has_spare": False, "failure": None}
            preload = () if s.launches else s.limits.preload
            yield _command(s, state=LauncherState.WORKING, launch=s.command.launch + 1, preload=preload, **how)
        case Phase.IDLING:
            s.began, s.asks_at, s.said = s.now, s.now, s.said - {_WAIT}
            yield _command(s, state=LauncherState.IDLE, nodes=(), awaits_flush=False, has_spare=False)
        case Phase.AWAITING_REPAIR if left is Phase.CHECKING_ROOM:
            s.asks_at = s.now + max(1.0, (s.now - s.began) / 10)
        case Phase.RUNNING if left is Phase.CHECKING_HOSTS:
            s.asks_at = s.now + _PROBE_SECONDS
        case Phase.STARTING:
            yield from _start(s)
        case Phase.COUNTING | Phase.CALLED_OFF:
            if left is Phase.CALLED_OFF and not any(s.task_counts):  # the signal came before the tasks had started
                yield SignalStep(signal.SIGTERM)
            yield _command(s, signal=0)
        case Phase.NOTIFYING:
            yield _command(s, state=LauncherState.SAVING)
        case Phase.SAVING if s.accepted.signal:
            yield _command(s, signal=signal.Signals[f"SIG{s.accepted.signal}"].value)
        case Phase.DECIDING:
            yield _command(s, state=LauncherState.FAILED if s.status or s.bad_exit else LauncherState.ENDED)
        case Phase.REPORTING:
            yield _command(s, state=LauncherState.FAILED, failure=s.failure)
        case Phase.STOPPING:
            yield _command(s, state=LauncherState.STOPPING, signal=signal.SIGKILL.value)
            yield SignalStep(signal.SIGTERM)
        case Phase.STOPPED:
            s.status, s.dead_nodes = s.bad_exit or s.status or 1, s.silent
            yield SignalStep(signal.SIGKILL, _LAST_OUTPUT_SECONDS)
        case Phase.ENDED:
            has_progressed = is_progress(any(each.has_progressed for each in s.statuses), s.now - s.began)
            s.is_running, s.restarts_without_progress = False, 0 if has_progressed else s.restarts_without_progress + 1
        case Phase.EXITING:
            s.status = 128 + s.final_signal if left in _BETWEEN_LAUNCHES else s.status
            yield Work(replace(s))
        case phase if phase in _ASKING or phase is Phase.REQUEUEING:
            yield Work(replace(s))


def _start(s: State) -> Iterator[Action]:
    if s.launches:
        swaps = [f"{new} in place of {old}" for old, new in zip(s.layout, s.command.nodes, strict=True) if old != new]
        where = f"with {some(swaps)}" if swaps else "on the same nodes"
        yield Note("job.restarting", f"restarting the job step {where}.")
    if lost := tuple(node for node in s.dead_nodes if node not in s.command.nodes):
        yield Replaced(lost, s.running_launch, s.now - (s.silent_since or s.now))
    s.layout, s.launches, s.said = s.command.nodes, s.launches + 1, _silent_nodes(s)
    yield Work(replace(s))  # with the last launch's hit, for the new tasks
    s.began, s.is_running, s.status, s.accepted, s.dead_nodes = s.now, True, None, NodeStatus(), ()
    s.bad_exit, s.silent_since, s.running_launch, s.is_step_lost = None, 0.0, s.command.launch, False


def _command(s: State, **changes: Any) -> Command:
    """A signal and a preload are for once."""
    command = replace(s.command, serial=s.command.serial + 1, **changes)
    s.command = replace(command, signal=None, preload=())
    return command


def _on_signal(s: State, number: signal.Signals) -> Iterator[Action]:
    """Through the agents, since srun would answer SIGTERM with SIGKILL. A second final signal is left to it."""
    is_final = number in FINAL_SIGNALS
    if s.is_running and (s.lost is not None or (is_final and s.final_signal)):
        yield SignalStep(signal.SIGTERM if is_final else number)
    elif s.is_running:
        yield _command(s, signal=number.value)
    s.final_signal = number.value if is_final else s.final_signal


def _silent_nodes(s: State) -> frozenset[str]:
    return frozenset(node for node, agent in s.agents.items() if agent.is_silent)


def _tell_news(s: State) -> Iterator[Action]:
    is_suspended = len(silent := _silent_nodes(s)) == len(s.agents)  # the job, and we are not
    s.silent_since = (s.silent_since or s.now - SILENT_SECONDS) if s.silent and not is_suspended else 0.0
    if is_suspended:
        return
    declined = {each.declined for each in s.statuses if each.declined}
    yield from (
        Note("job.node-silent", f"node {n}, {s.tasks_on(n)}, does not answer.") for n in sorted(silent - s.said)
    )
    yield from (Note("job.restart-declined", each) for each in sorted(declined - s.said))
    s.said = s.said.difference(s.agents) | silent | declined


def _keep_up(s: State) -> Iterator[Action]:
    """What changes within a phase."""
    if s.phase is Phase.AWAITING_REPAIR and _WAIT not in s.said:
        s.said |= {_WAIT}
        yield Note(_WAIT, f"no spare node is left, so the job step waits for the repair of {some(s.unfit)}.")
    if s.phase in (Phase.RUNNING, Phase.CALLED_OFF):
        is_flushing = not s.has_obeyed(s.spares) or any(e.has_daemon and e.node.is_flushing for e in s.heard(s.spares))
        awaits_flush, has_spare = s.command.awaits_flush and is_flushing, any(map(s.is_fit, s.useful_spares))
        if (awaits_flush, has_spare) != (s.command.awaits_flush, s.command.has_spare):
            yield _command(s, awaits_flush=awaits_flush, has_spare=has_spare)
