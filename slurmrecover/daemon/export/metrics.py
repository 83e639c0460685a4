"""The node's figures, in Prometheus's format."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from slurmrecover.config.schema import Mode
from slurmrecover.core.model.actions import Action, Note, RecordFirstStep, RecoveryAction, RepairAction
from slurmrecover.core.model.events import Event, FaultSeen, Finished
from slurmrecover.core.model.state import NodeState, RecoveryPhase, RepairPhase
from slurmrecover.core.model.table import Transition
from slurmrecover.core.repair import escalation
from slurmrecover.core.repair import machine as repair
from slurmrecover.core.repair.table import Trigger
from slurmrecover.daemon.sources.health import Health
from slurmrecover.protocol import daemon as wire

_MAX_RULES = 100  # a sick driver can print any number of unknown Xids
_BUCKETS = (0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self, state: Callable[[], NodeState], status: Callable[[], wire.Status], health: Health) -> None:
        self._state, self._status, self._health = state, status, health
        self._faults: Counter[tuple[str, ...]] = Counter()
        self._actions: Counter[tuple[str, ...]] = Counter()
        self._alerts = 0
        self._started = time.time()
        self._stages = Histogram(
            "slurmrecover_recovery_phase_seconds",
            "How long each phase of a job's recovery took.",
            ["phase"],
            buckets=_BUCKETS,
            registry=None,
        )
        self._to_first_step = Histogram(
            "slurmrecover_first_step_seconds",
            "From a job's interruption to the end of its first step, on the node with its rank 0.",
            buckets=_BUCKETS,
            registry=None,
        )
        self._steps_redone = 0
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)

    def observe(self, event: Event, actions: Sequence[Action]) -> None:
        is_retried = any(isinstance(each, Transition) and each.trigger is Trigger.UNSETTLED for each in actions)
        match event:
            case FaultSeen(fault):
                labels = (fault.kind, fault.name, fault.diagnosis.severity.value)
                is_new = labels not in self._faults and not fault.diagnosis.is_urgent
                self._faults[
                    (labels[0], "other", labels[2]) if is_new and len(self._faults) >= _MAX_RULES else labels
                ] += 1
            case Finished(RepairAction(incident), result) if not (incident.cause.is_drill or is_retried):
                self._actions["repair", incident.phase.value, result.outcome.value] += 1
            case Finished(RecoveryAction(run, story), result) if not run.cause.is_drill:
                self._actions["recovery", run.phase.value, result.outcome.value] += 1
                if (
                    run.phase is RecoveryPhase.FINISHING and "requeue" in story.phases
                ) or run.phase is RecoveryPhase.RECORDING:
                    for stage, seconds in story.phases.items():
                        self._stages.labels(stage).observe(seconds)
            case Finished(RecordFirstStep(resumption=resumption), result) if result.stories:
                if not (story := max(result.stories, key=lambda each: each.fullness)).drill:
                    for stage, seconds in resumption.phases.items():
                        if stage not in story.phases:  # which the leader has counted
                            self._stages.labels(stage).observe(seconds)
                    self._to_first_step.observe(story.seconds)
                    self._steps_redone += story.steps_redone or 0
        self._alerts += sum(isinstance(action, Note) and action.kind == "alert" for action in actions)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        state, status = self._state(), self._status()
        yield from self._daemon(status)
        yield from _node(state, status)
        yield from _budgets(state)
        yield from _scores(self._health)
        yield _counter("faults", "Faults seen. Rapid repeats are not all counted.", "kind rule severity", self._faults)
        yield _counter("actions", "Phases carried out, by their outcome.", "side phase outcome", self._actions)
        yield _counter("alerts", "Events that needed a person.", "", {(): self._alerts})
        yield _counter("steps_redone", "Steps that jobs are known to have lost.", "", {(): self._steps_redone})
        for family in (*self._stages.collect(), *self._to_first_step.collect()):
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family

    def _daemon(self, status: wire.Status) -> Iterator[Metric]:
        yield _gauge("info", "The daemon's version and node.", "version node", {(status.version, status.node): 1})
        yield _gauge("start_timestamp_seconds", "When the daemon started.", "", {(): self._started})
        yield _gauge("heartbeat_timestamp_seconds", "When these metrics were last updated.", "", {(): time.time()})
        yield _gauge(
            "mode", "1 for the current mode.", "mode", {(each.value,): each.value == status.mode for each in Mode}
        )
        watching = {(source.name,): source.watching for source in status.sources}
        yield _gauge("source_up", "Whether a source of faults is being read.", "source", watching)
        yield _gauge(
            "problems",
            "Problems of the daemon itself, which slurmrecover status lists.",
            "",
            {(): len(status.problems)},
        )


def _node(state: NodeState, status: wire.Status) -> Iterator[Metric]:
    conditions = {
        ("held",): bool(repair.holding(state)),
        ("needs-person",): any(each.phase is RepairPhase.KEPT_OUT for each in state.open_repairs()),
        ("quarantined",): any(each.quarantined for each in state.open_repairs()),
        ("over-budget",): repair.is_unguarded(state),
        ("wary",): state.is_degraded,
    }
    yield _gauge("node_state", "Whether slurmrecover has put the node in this state.", "state", conditions)
    yield _gauge("incidents", "Open incidents.", "phase", _by_phase(RepairPhase, status.incidents))
    yield _gauge("recoveries", "Jobs being recovered.", "phase", _by_phase(RecoveryPhase, status.recoveries))
    gpus = {(each.gpu.pci, each.gpu.uuid, each.gpu.model, each.condition): 1 for each in status.gpus}
    yield _gauge("gpu_condition", "1 for each GPU's condition.", "pci uuid model condition", gpus)
    probation = {(each.gpu.pci,): each.probation_ends is not None for each in status.gpus}
    yield _gauge("gpu_on_probation", "Whether a GPU is on probation after a repair.", "pci", probation)
    named = {(each.gpu.pci,): each.slowdown.wall for each in status.gpus if each.slowdown}
    yield _gauge("gpu_straggler_timestamp_seconds", "When a job last reported a GPU as its straggler.", "pci", named)


def _scores(health: Health) -> Iterator[Metric]:
    if health.score:
        whole, by_gpu = health.score
        points = {(term.name,): term.points for term in whole.terms if term.points is not None}
        yield _gauge("health_points", "What each term adds to the node's health score.", "term", points)
        scores = {(gpu.pci,): by_gpu[gpu.uuid].score for gpu in health.sample.gpus}
        yield _gauge("gpu_health_score", "A GPU's health score. 0 is best.", "pci", scores)


def _by_phase(
    phases: Iterable[RepairPhase | RecoveryPhase], present: Sequence[wire.IncidentStatus | wire.RecoveryStatus]
) -> dict[tuple[str], int]:
    return {
        (phase.value,): sum(each.phase == phase.value for each in present) for phase in phases if phase.name != "CLOSED"
    }


def _budgets(state: NodeState) -> Iterator[Metric]:
    budgets = list(escalation.budgets(state, time.time()))
    used = {(name, gpu.pci if gpu else ""): count for name, gpu, count, _ in budgets}
    limits = {(name,): limit for name, _, _, limit in budgets}
    yield _gauge("budget_used", "What this node, or one of its GPUs, has used of a budget.", "budget pci", used)
    yield _gauge("budget_limit", "What a budget allows.", "budget", limits)


def _gauge(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"slurmrecover_{name}", meaning, labels=labels.split()), values)


def _counter(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    return _filled(CounterMetricFamily(f"slurmrecover_{name}", meaning, labels=labels.split()), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[Any, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, float(value))
    return family
