"""The simulated job, and where its time goes."""

import math
from collections.abc import Generator
from enum import Enum
from typing import Any, NamedTuple

import simpy

from slurmrecover.checkpoint.save.schedule import Costs, Timers, best_interval
from slurmrecover.checkpoint.settings import Every, Settings
from slurmrecover.simulator.assumptions import Assumptions

Process = Generator[simpy.Event, Any, Any]


class Way(Enum):
    """How the job is restarted."""

    STOCK = "stock"
    REQUEUE = "requeue"
    IN_PLACE = "in-place"


class Loss(Enum):
    """What time that is not training is spent on."""

    CHECKPOINTS = "checkpoints"
    REDONE = "redone"
    NOTICE = "notice"
    FLUSH = "flush"
    RESTART = "restart"
    NO_SPARE = "no_spare"
    IMPORTS = "imports"
    START_UP = "start_up"  # the rest of it, which no standby hides
    LOAD = "load"


class Intervals(NamedTuple):
    """In seconds of work."""

    stall: float
    snapshot: float
    file: float
    writing: float  # from a stall's end until its file is whole


def intervals(given: Assumptions, way: Way) -> Intervals:
    if way is Way.STOCK:
        stall = given.stock_stall or given.write
        writing = max(0.0, given.write - stall)
        best = max(best_interval(stall, given.mtbf), writing)
        return Intervals(stall, best, best, writing)
    settings = Settings(Every(seconds=given.snapshot_every), Every(seconds=given.persist_every), mtbf=given.mtbf)
    timers = Timers(settings, given.gpus, flushed_at_the_end=True)
    costs = Costs(given.stall, given.write, direct=False, transfer=given.transfer * bool(given.copies))
    return Intervals(given.stall, timers.interval(costs), max(timers.persist_seconds(costs), given.write), given.write)


class Job:
    def __init__(self, clock: simpy.Environment, given: Assumptions, way: Way) -> None:
        self.lost = dict.fromkeys(Loss, 0.0)
        self.progress = 0.0  # in its newest snapshot
        self.runs = 0
        self.is_running = False
        self._clock, self._given, self._every = clock, given, intervals(given, way)
        self._has_standby, self._warm_at = way is Way.IN_PLACE, math.inf
        self._on_disk = 0.0
        self._lost_places: set[int] = set()  # whose snapshots, and the copies that they held, are not yet renewed
        self._doing: Loss | None = Loss.START_UP  # None while it trains
        self._since = 0.0
        self._start: simpy.Process | None = None

    def start(self, flush: float = 0.0) -> None:
        """A flush runs beside the start-up, and the restore waits for it."""
        self.runs, self.is_running = self.runs + 1, True
        given, is_warm = self._given, self._clock.now >= self._warm_at
        imports, rest = given.start_up * given.imports * (not is_warm), given.start_up * (1 - given.imports)
        load = max(given.load, given.transfer) if self._lost_places else given.load
        stages = {Loss.IMPORTS: imports, Loss.START_UP: rest, Loss.FLUSH: max(0.0, flush - imports - rest)}
        if not is_warm:
            self.drop_standby()
        self._start = self._clock.process(self._start_up(stages | {Loss.LOAD: load} if self.runs > 1 else {}))
        self.begin(Loss.START_UP)

    def drop_standby(self) -> None:
        self._warm_at = math.inf

    def _start_up(self, stages: dict[Loss, float]) -> Process:
        """Once it trains, a standby is readied if it has none, and the copies that were lost are sent anew."""
        given = self._given
        try:
            for loss, seconds in stages.items():
                self.begin(loss)
                yield self._clock.timeout(seconds)
            self.begin(None)
            if self._has_standby:
                warming = given.start_up * given.imports if given.warming is None else given.warming
                self._warm_at = min(self._warm_at, self._clock.now + warming)
            yield self._clock.timeout(given.transfer)
            self._lost_places.clear()
        except simpy.Interrupt:
            pass

    def stop(self, poison_margin: float) -> None:
        """The snapshots of the last `poison_margin` seconds do not count."""
        if self._start and self._start.is_alive:
            self._start.interrupt()
        self.begin(Loss.NOTICE, poison_margin)
        self.is_running = False

    def finish(self) -> None:
        """No fault comes to undo the work since the last snapshot."""
        redone = self.lost[Loss.REDONE]
        self.begin(Loss.NOTICE)
        self.progress += self.lost[Loss.REDONE] - redone
        self.lost[Loss.REDONE] = redone

    def note_flush(self) -> None:
        self._on_disk = self.progress
        self._lost_places.clear()

    def lose_node(self, place: int) -> None:
        """The nodes form a ring, and each has its copies on the next ones."""
        nodes, copies = self._given.nodes, self._given.copies
        self._lost_places.add(place)
        holders = (
            {(first + ahead) % nodes for ahead in range(copies + 1)} for first in range(place - copies, place + 1)
        )
        if any(each <= self._lost_places for each in holders):
            self.lose_snapshots()

    def lose_snapshots(self) -> None:
        self._lost_places.clear()
        self.lost[Loss.REDONE] += self.progress - self._on_disk
        self.progress = self._on_disk

    def begin(self, doing: Loss | None, poison_margin: float = 0.0) -> None:
        seconds, self._since = self._clock.now - self._since, self._clock.now
        if self._doing:
            self.lost[self._doing] += seconds
        else:
            self._train(seconds, poison_margin)
        self._doing = doing

    def _train(self, seconds: float, poison_margin: float) -> None:
        stall, snapshot, file, writing = self._every
        cycle = snapshot + stall
        taken, trusted = seconds // cycle, max(0.0, seconds - poison_margin) // cycle
        stalled = taken * stall + max(0.0, seconds % cycle - snapshot)
        each_file = -(-file // snapshot)  # a file is one of the snapshots
        if written := max(0.0, seconds - writing) // cycle // each_file * each_file:
            self._on_disk = self.progress + min(written, trusted) * snapshot
        self.progress += trusted * snapshot
        self.lost[Loss.CHECKPOINTS] += stalled
        self.lost[Loss.REDONE] += seconds - stalled - trusted * snapshot
