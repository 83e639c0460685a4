"""Samples the node, keeps its score, and tells the core of what the readings foretell."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

import msgspec

from slurmrecover.config.loader import Settings
from slurmrecover.core.health import checks, golden, report, score
from slurmrecover.core.health.checks import Situation
from slurmrecover.core.health.monitor import Monitor
from slurmrecover.core.health.precursors import CHECK_FAILED, SECONDS_BETWEEN_LOOKS_IN_DOUBT
from slurmrecover.core.model.events import Event, FaultSeen, Scored, Subsided
from slurmrecover.core.model.faults import Gpu
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.samples import Sample
from slurmrecover.core.model.state import NodeState
from slurmrecover.core.recovery import migration
from slurmrecover.core.repair import machine as repair
from slurmrecover.daemon.journal import Journal
from slurmrecover.daemon.sources.combined import Sources
from slurmrecover.node.gpu.inventory import boot_id
from slurmrecover.node.sampler import Sampler
from slurmrecover.protocol import daemon as wire


class Health:
    def __init__(self, settings: Settings, journal: Journal, sources: Sources, gpus: tuple[Gpu, ...]) -> None:
        self.score: tuple[score.Score, dict[str, score.Score]] | None = None
        self.sample = Sample(time.time())
        self._settings, self._journal, self._sources = settings, journal, sources
        self._addresses = {gpu.uuid: gpu.pci for gpu in gpus}
        self._sampler = Sampler(settings, gpus)
        trends, saved_at = journal.trends()
        self.monitor = Monitor(trends, boot_id())
        # A wrong wall clock can then only make us forget.
        self._sampled_at = time.monotonic() - max(0.0, time.time() - (saved_at or math.inf))
        self._has_sampled = asyncio.Event()
        self._turn = asyncio.Lock()
        self._round: asyncio.Task[None] | None = None
        self._next_look: asyncio.TimerHandle | None = None
        self._state: Callable[[], NodeState]
        self._dispatch: Callable[[Event], None]

    def connect(self, state: Callable[[], NodeState], dispatch: Callable[[Event], None]) -> None:
        self._state, self._dispatch = state, dispatch
        self._sources.gpus.on_reading = self._see_reading

    @property
    def problem(self) -> str:
        return self._sampler.goldens.problem

    async def run(self) -> None:
        recorded_at = time.monotonic()
        while True:
            await self.refresh(afresh=False)
            settings, points = self._settings.now.health, self.score[0].score if self.score else 0.0
            seconds, recorded_at = min(time.monotonic() - recorded_at, 2 * settings.interval), time.monotonic()
            self._journal.record_sample(self.sample, self.monitor.tracker.trends, settings.samples, points, seconds)
            await asyncio.sleep(settings.interval)

    async def topology(self) -> wire.Topology:
        await self._has_sampled.wait()
        return wire.Topology(self._sampler.places, self._state().gpus, self._settings.now.paths.sysfs)

    async def refresh(self, afresh: bool) -> None:
        async with self._turn:
            allocated = self._allocated()
            if self._round is None or self._round.done():  # a reset keeps NVML for minutes
                self._round = asyncio.create_task(self._sources.gpus.read_all(quick=False))
            await asyncio.wait([self._round], timeout=self._settings.now.gpus.read_timeout)
            gpus = self._sources.gpus
            readings = gpus.readings if self._round.done() else {}
            sample = await self._sampler.take(readings, set(gpus.lost), allocated | self._allocated(), afresh)
            self.sample = msgspec.structs.replace(sample, counts=self._state().counts)
            elapsed, self._sampled_at = time.monotonic() - self._sampled_at, time.monotonic()
            self.monitor.tracker.see(self.sample, elapsed)
            self._keep_score()
            self._has_sampled.set()

    def _allocated(self) -> set[int]:
        return {index for job in self._state().jobs.values() for index in job.gpus}

    def _see_reading(self, uuid: str, reading: Reading, is_for_repair: bool) -> None:
        if is_for_repair:
            if any(
                each.reset_at is not None and each.phase in repair.CHECKING for each in self._state().open_repairs()
            ):
                self.monitor.start_afresh(uuid)
            return
        news = self.monitor.see_reading(uuid, reading, time.monotonic(), self._settings.now.health.thresholds)
        for name in sorted(news.arisen) if news else ():
            if fault := self._sources.named(name, self._addresses[uuid]):
                self._dispatch(FaultSeen(fault))
        for name in sorted(news.subsided) if news else ():
            self._dispatch(Subsided(name, self._addresses[uuid]))
        if self.monitor.is_in_doubt and self._next_look is None:
            self._next_look = asyncio.get_running_loop().call_later(SECONDS_BETWEEN_LOOKS_IN_DOUBT, self._look_again)

    def _look_again(self) -> None:
        self._next_look = None
        self._sources.gpus.check_now()

    def _kind(self) -> str | None:
        return golden.kind_of(self._sampler.goldens.kinds, self._state().node, self.sample)

    def _situation(self) -> Situation:
        kind, kinds = self._kind(), self._sampler.goldens.kinds
        return self.monitor.situation(self.sample, self._state(), kinds.get(kind or ""), self._sampler.places)

    def _keep_score(self) -> None:
        config, was_degraded = self._settings.now, self._state().is_degraded
        whole, _ = self.score = score.assess(self._situation(), msgspec.structs.asdict(config.weights))
        if (is_degraded := score.is_degraded(whole.score, config.health.wary_at, was_degraded)) != was_degraded:
            worst = max(whole.terms, key=lambda term: term.points or 0.0)
            news = f"has risen to {whole.score:.0f}, mostly because of {worst.name}: {''.join(worst.reasons[:1])}"
            self._dispatch(
                Scored(is_degraded, f"The health score {news if is_degraded else f'is down to {whole.score:.0f}'}.")
            )

    async def report(self, afresh: bool, acts: bool) -> report.Report:
        await (self.refresh(afresh=True) if afresh else self._has_sampled.wait())
        state, config, golden_file = self._state(), self._settings.now, str(self._sampler.goldens.path)
        found = report.build(
            state.node, self._situation(), config.weights, config.health.wary_at, golden_file, self._kind()
        )
        found.is_degraded, found.measures = state.is_degraded, list(migration.measures(state, acts))
        found.problems = [self.problem] if self.problem else []
        return found

    async def drain_if_failing(self) -> None:
        """A repair has its own drain, and stops services that the check would miss."""
        await self.refresh(afresh=True)
        failures = [each.text for each in checks.run(self._situation()) if each.level == "failure"]
        open_repairs = self._state().open_repairs()
        if not failures:
            self._dispatch(Subsided(CHECK_FAILED, None))
        elif not any(
            repair.is_active(each) or each.drained_at is not None or each.pci is None for each in open_repairs
        ):
            more = f", and {len(failures) - 1} more" if failures[1:] else ""
            if fault := self._sources.named(CHECK_FAILED, None, failures[0] + more):
                self._dispatch(FaultSeen(fault))

    async def failure_after_repair(self, gpus: Sequence[Gpu], of_node: bool) -> str:
        await self.refresh(afresh=of_node)
        parts = {gpu.uuid for gpu in gpus} | ({""} if of_node else set())
        failures = (each for each in checks.run(self._situation()) if each.level == "failure" and each.gpu in parts)
        # The repair has judged the memory itself, against its counts from before.
        return next((each.text for each in failures if each.check != "memory"), "")
