"""When `steps()` snapshots and persists. Clocks differ, so ranks agree on a step, and on a time for the timer."""

import math
import os
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from slurmrecover.checkpoint.save.vote import Vote
from slurmrecover.checkpoint.settings import Every, Settings

# Llama 3's training met 419 interruptions in 54 days on 16,384 GPUs.
_SECONDS_BETWEEN_FAULTS_OF_A_GPU = 50_000 * 3600.0
_SHORTEST_AUTOMATIC = 0.25
_MAX_PERSIST = 1800.0
_SHARE_SPENT_WRITING = 0.1
_SHARE_SPENT_SENDING = 0.2  # since the copy for a peer shares the network with the job
_SECONDS_BEFORE_THE_LIMIT = 30.0
_TRANSFER_ALLOWANCE = 1.5  # times its usual length, since it begins only once the snapshot is judged
_SLOWDOWNS_KEPT = 7
_LATE = 1.2  # times as long as planned
_NEVER = 1e9
_Values = TypeVar("_Values")


class Costs(NamedTuple):
    """What a snapshot and a file cost, in seconds, as last measured."""

    stall: float
    write: float
    direct: bool  # there are no snapshots, and the job stalls while it writes
    transfer: float = 0.0  # to a peer


def best_interval(cost: float, mtbf: float) -> float:
    """Young's: it balances what saving costs against what a failure loses."""
    return math.sqrt(2 * cost * mtbf)


def _within_budget(settings: Settings, stall: float) -> float:
    """Most runs end by a bug, a preemption or a time limit. So unless we know better, the budget is spent."""
    best = best_interval(stall, settings.mtbf) if settings.mtbf else 0.0
    return max(_SHORTEST_AUTOMATIC, stall / settings.overhead, best)


def snapshot_seconds(settings: Settings, costs: Costs) -> float:
    if (chosen := settings.snapshot_every.seconds) is not None:
        return chosen
    return max(_within_budget(settings, costs.stall), costs.transfer / _SHARE_SPENT_SENDING)


def persist_seconds(settings: Settings, costs: Costs, ranks: int) -> float:
    if settings.persist_every != Every():
        return math.inf if settings.persist_every.seconds is None else settings.persist_every.seconds
    if costs.direct:  # files stand in for snapshots
        return _within_budget(settings, costs.write)
    best = best_interval(costs.write, settings.mtbf or _SECONDS_BETWEEN_FAULTS_OF_A_GPU / ranks)
    return min(max(best, costs.write / _SHARE_SPENT_WRITING), _MAX_PERSIST)


class Timers:
    """When a snapshot or a file is due by this rank's clock. On a sick node, they come `caution` times as often."""

    def __init__(self, settings: Settings, ranks: int, flushed_at_the_end: bool) -> None:
        self.caution = 1
        self._settings, self._ranks, self._flushed_at_the_end = settings, ranks, flushed_at_the_end
        self._taken_at, self._persisted_at = -math.inf, time.monotonic()
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        self._job_ends_at = time.monotonic() + int(end) - time.time() if end.isdecimal() else math.inf

    def interval(self, costs: Costs) -> float:
        return min(snapshot_seconds(self._settings, costs) / self.caution, self.persist_seconds(costs))

    def seconds_left(self, costs: Costs) -> float:
        return self._taken_at + self.interval(costs) - time.monotonic()

    def seconds_to_persist(self, costs: Costs, seconds_between_looks: float) -> float:
        due = self._persisted_at + self.persist_seconds(costs)
        if costs.direct or not self._flushed_at_the_end:
            # Nobody will write for us after the time limit, so the last look before it does.
            last_chance = self._job_ends_at - _SECONDS_BEFORE_THE_LIMIT - 3 * costs.write - 2 * seconds_between_looks
            due = min(due, last_chance) if self._persisted_at < last_chance else due
        return due - time.monotonic()

    def persist_seconds(self, costs: Costs) -> float:
        """Which files there are is the job's own choice, if it has made one."""
        is_automatic = self._settings.persist_every == Every()
        return persist_seconds(self._settings, costs, self._ranks) / (self.caution if is_automatic else 1)

    def note_taken(self, persisted: bool) -> None:
        self._taken_at = time.monotonic()
        self._persisted_at = self._taken_at if persisted else self._persisted_at


class Schedule:
    """Turns those times into the step of the ranks' next vote."""

    def __init__(self, settings: Settings, ranks: int, last_step: int, flushed_at_the_end: bool) -> None:
        self.timers = Timers(settings, ranks, flushed_at_the_end)
        self.deadline = math.inf  # by which the ranks vote, however few steps they have done
        self.slowdown = Slowdown()
        self._settings = settings
        self._step, self._gap, self._at = last_step, 1, time.monotonic()
        self._steps_to_look, self._has_peer = 1, False
        self._snapshot_step = math.inf  # if snapshots go by steps
        self._plan_by_steps(last_step, was_taken=True)
        self.next_step: float = last_step + 1

    def advance(self, step: int, agreed: Vote, was_taken: bool, was_persisted: bool) -> None:
        if was_taken:
            self.timers.note_taken(was_persisted)
        self._step, self._at = step, time.monotonic()
        self._steps_to_look = agreed.steps_to_look if was_taken else 1
        if was_taken and self._has_peer:
            self.slowdown.begin(step, agreed.steps_to_look, self._at)
        self._gap = agreed.gap if was_taken else agreed.gap_if_skipped
        self._plan_by_steps(step, was_taken)
        if not self._settings.snapshot_every.steps:
            self.next_step = min(step + self._gap, self.persist_step)
            planned = agreed.milliseconds if was_taken else agreed.milliseconds_if_skipped
            self.deadline = late(self._at, planned / 1000)
            return
        # Snapshots go by steps, so only the timer can tell when a file is due. After one, the next vote says when.
        is_unknown = was_persisted or agreed.persist_overdue_by >= 0
        self.next_step = step + 1 if is_unknown else min(max(self._snapshot_step, step + 1), self.persist_step)
        self.deadline = self._at - agreed.persist_overdue_by / 1000

    def _plan_by_steps(self, step: int, was_taken: bool) -> None:
        """A snapshot that was skipped stays due."""
        settings = self._settings
        self.persist_step = min(_next_after(step, settings.persist_every.steps), _next_after(step, settings.keep_every))
        if (every := settings.snapshot_every.steps) and was_taken:
            self._snapshot_step = _next_after(step, max(1, every // self.timers.caution))

    def set_caution(self, step: int, caution: int) -> None:
        if caution != self.timers.caution:
            self.timers.caution = caution
            self._plan_by_steps(step, was_taken=True)
            self.next_step = step + 1

    def is_time_to_look(self, step: int) -> bool:
        """At 1, 2, 4 and so on steps after the last vote, or after the copies, behind which a vote would wait."""
        steps = step - self._step - self._steps_to_look + 1
        return steps > 0 and steps.bit_count() == 1

    def propose(self, step: int, costs: Costs) -> Vote:
        """A gap at most doubles, in case the last steps were unlike the next. Coming early costs only a vote."""
        timers, since = self.timers, (now := time.monotonic()) - self._at
        self.slowdown.end(step, now, costs.transfer)
        self._has_peer = costs.transfer > 0
        costs = costs._replace(stall=costs.stall + self.slowdown.usual)
        step_seconds = max(since / (step - self._step), 1e-9)
        seconds, left = timers.interval(costs), timers.seconds_left(costs)
        by_steps = self._settings.snapshot_every.steps
        plans = (min(seconds, _NEVER), min(max(left, seconds / 10), _NEVER))
        gap, gap_if_skipped = (max(1, min(math.ceil(each / step_seconds), 2 * self._gap, 2**40)) for each in plans)
        to_persist = min(timers.seconds_to_persist(costs, step_seconds if by_steps else since), _NEVER)
        too_early = step < self._snapshot_step if by_steps else left > seconds / 20
        planned, if_skipped, overdue_by = (math.floor(each * 1000) for each in (*plans, -to_persist))
        return Vote(
            too_early=too_early,
            gap=gap,
            gap_if_skipped=gap_if_skipped,
            milliseconds=planned,
            milliseconds_if_skipped=if_skipped,
            steps_to_look=1 + int(min(_TRANSFER_ALLOWANCE * costs.transfer / step_seconds, _NEVER)),
            persist_overdue_by=overdue_by,
        )


def late(planned_at: float, seconds: float) -> float:
    """When steps that were to take so long have clearly become slower."""
    return planned_at + _LATE * seconds


def _next_after(step: int, every: int | None) -> float:
    """Every 10 means after steps 9, 19 and so on."""
    return math.inf if every is None else (step + 1) // every * every + every - 1


class Stall:
    """Measures what a snapshot costs. Waiting for a slower rank is left out: the next step would wait as long."""

    def __init__(self) -> None:
        self.seconds = 0.0  # since the last snapshot, votes included
        self._latest = deque[float](maxlen=3)
        self._quickest = math.inf

    @property
    def usual(self) -> float:
        """The interval is a hundred times this, so one hiccup of a second must not set it."""
        return statistics.median_low(self._latest) if self._latest else 0.0

    def end_snapshot(self) -> None:
        self._latest.append(self.seconds)
        self.seconds = 0.0

    def collective(self, call: Callable[[_Values], _Values], values: _Values) -> _Values:
        began = time.monotonic()
        result = call(values)
        self._quickest = min(self._quickest, time.monotonic() - began)
        self.seconds += self._quickest
        return result


class Slowdown:
    """Measures how much longer the steps take while a snapshot goes to a peer, over the job's CPUs and network."""

    def __init__(self) -> None:
        self.last_step = math.inf  # of those beside the transfer, until it has ended
        self._steps, self._began = 0, 0.0
        self._after: tuple[int, float] | None = None  # that step, and when it ended
        self._latest = deque([0.0], maxlen=_SLOWDOWNS_KEPT)

    @property
    def usual(self) -> float:
        """The lower quartile, so that steps of uneven length are not taken for a slowdown."""
        return sorted(self._latest)[len(self._latest) // 4]

    def begin(self, step: int, steps: int, now: float) -> None:
        self.last_step, self._steps, self._began = step + steps, steps, now

    def end_last_step(self, step: int, now: float) -> None:
        self.last_step, self._after = math.inf, (step, now)

    def end(self, step: int, now: float, transfer: float) -> None:
        """Compares them with the steps since, if there were any. A transfer cannot cost more than it takes."""
        after, self._after, self.last_step = self._after, None, math.inf
        if after and step > after[0]:
            expected = self._steps * (now - after[1]) / (step - after[0])
            self._latest.append(min(max(0.0, after[1] - self._began - expected), transfer))
