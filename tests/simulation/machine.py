"""One node: its GPUs, the hooks of its jobs, and the daemon that runs on it."""

import asyncio
import contextlib
import functools
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace
from tables import breaches

from slurmrecover.config.loader import Settings
from slurmrecover.config.schema import Rules
from slurmrecover.core.incidents import site_faults
from slurmrecover.core.model.actions import Outcome, Result
from slurmrecover.core.model.events import FaultSeen, JobPolled, JobReported, Started, Suspected
from slurmrecover.core.model.faults import Gpu
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.state import NodeState, Poller, RestartReason
from slurmrecover.core.model.suspicion import Sign, Suspicion
from slurmrecover.core.queries import asked_to_stand_still
from slurmrecover.daemon.api import drills, maintenance
from slurmrecover.daemon.api.anomaly_reports import AnomalyReports
from slurmrecover.daemon.api.jobs import JobService
from slurmrecover.daemon.api.launchers import Launchers
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.journal import Cursor
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.launcher.state import Phase as LauncherPhase
from slurmrecover.node.gpu.nvml import GpuError, GpuHeldError
from slurmrecover.protocol import daemon as wire
from slurmrecover.protocol.keeper import Reply
from slurmrecover.rules.book import Rulebook

from .client import Client, DeadError
from .controller import EPOCH, GPUS

RULES = Rulebook(Rules())
WELL, RESET, RELOAD, REBOOT, REPLACE = range(5)
# Each fault's Xids, what it needs at least, and whether the GPU's processes die of it.
FAULTS = {
    "contained": ((48, 63, 94), RESET, True),
    "uncontained": ((48, 63, 95), RESET, True),
    "unmappable": ((48, 64, 94), REPLACE, True),
    "hang": ((119,), RESET, False),
    "lost": ((79,), REBOOT, True),
    "remap": ((63,), WELL, False),
    "process": ((94,), WELL, True),
    "bug": ((13, 43), WELL, False),
}
PRECURSORS = ("ecc-storm", "spare-rows-out", "lasting-slowdown")


@dataclass
class Card:
    gpu: Gpu
    needs: int = WELL
    told_at: float | None = None  # when the daemon heard of that
    faulted_at: float = 0.0
    overruled: bool = False
    remap_pending: bool = False
    resets: int = 0
    is_lost: bool = False

    def undergo(self, remedy):
        self.remap_pending = False
        self.is_lost &= remedy < REBOOT
        if remedy >= self.needs:
            self.needs, self.told_at, self.overruled = WELL, None, False


class Machine:
    def __init__(self, world, name):
        self.world, self.loop, self.name = world, world.loop, name
        self.cards = [Card(Gpu(f"0000:0{n}:00", f"GPU-{name}-{n}", n, "", n)) for n in range(GPUS)]
        self.saved, self.boots, self.reboots = NodeState(), 0, 0
        self.powered, self.daemon, self.port_is_up = True, None, True
        self.backlog, self.receipts, self.in_reset = [], set(), set()
        self.processes = {}  # by job and run, their GPUs
        self.exposed = set()  # the runs that were here during a fault or its repair
        self.is_registered, self.registered_at, self.cut_off_until = True, -100.0, 0.0
        self.has_faulted, self.port_lost_at, self.released_reasons = False, 0.0, set()
        self.start_daemon()

    @property
    def answers_peers(self):
        return self.powered and self.loop.time() >= self.cut_off_until

    def cut_off(self, seconds):
        """From the other nodes, but not from the controller."""
        self.world.log(f"{self.name} is cut off from its peers")
        self.cut_off_until = self.loop.time() + seconds
        self._alarm_peers()

    def _alarm_peers(self):
        for job in self.world.controller.jobs_on(self.name):
            is_batch_host = job.launcher and self.name == job.nodes[0]
            suspicion = Suspicion(Sign.LAUNCHER_SILENT, (self.name,)) if is_batch_host else Suspicion(Sign.RANK_DIED)
            for other in (self.world.machines[name] for name in job.nodes):
                other.exposed.add((job.id, job.run))
                if other is not self and (is_batch_host or (job.checkpoints and not job.launcher)):
                    self.loop.call_later(3, other.suspect, job, suspicion)

    def suspect(self, job, suspicion):
        if self.daemon:
            self.daemon.executor.dispatch(Suspected(job.id, suspicion))

    def start_daemon(self):
        if self.powered and self.daemon is None:
            self.daemon = Daemon(self)
            self.daemon.start()
            self._read_log()

    def kill_daemon(self, seconds):
        if daemon := self.daemon:
            self.world.log(f"{self.name}: the daemon is killed")
            self.world.counts["daemons killed"] += 1
            self.daemon = None
            daemon.die()
            self.loop.call_later(seconds, self.start_daemon)

    def reboot(self, asked_for, seconds=60):
        if not self.powered:
            return
        self.world.log(f"{self.name} goes down")
        self.reboots += asked_for
        self.world.counts["reboots"] += asked_for
        self.world.require(self.reboots <= self.world.config.budgets.reboots, "budget", f"{self.name} rebooted again")
        self.powered, self.processes, self.backlog, self.receipts = False, {}, [], set()
        self.is_registered = False
        self.kill_daemon(0)
        self._alarm_peers()
        for job in self.world.controller.jobs_on(self.name):
            if job.launcher:
                job.launcher.lose_node(self.name)
        self.loop.call_later(seconds, self._boot)

    def _boot(self):
        self.powered, self.port_is_up, self.boots = True, True, self.boots + 1
        for card in self.cards:
            card.undergo(REBOOT)
        if self.world.is_stateless:
            self.world.counts["journals lost"] += 1
            self.saved = NodeState()
        self.start_daemon()
        self._register()

    def _register(self):
        controller, node = self.world.controller, self.world.controller.nodes[self.name]
        if not controller.up:
            self.loop.call_later(5, self._register)
            return
        self.is_registered, self.registered_at, node.responding = self.powered, self.loop.time(), True
        if node.reboot_issued:
            node.rebooting = node.reboot_issued = node.down = False
            controller.changed()
        else:
            node.changed_by_admin_at = self.loop.time()
            controller.set_down(node, node.reason or "Node unexpectedly rebooted")

    def suffer(self, name, index, needs):
        if not self.powered or index in self.in_reset:
            return
        card, (codes, least, kills) = self.cards[index], FAULTS[name]
        self.world.log(f"{self.name}: {name} on GPU {index}, which needs {least and max(least, needs)}")
        self.world.counts["faults"] += 1
        card.needs = max(card.needs, least and max(least, needs))
        card.faulted_at = self.loop.time() if least or kills else card.faulted_at
        card.remap_pending |= 63 in codes
        card.is_lost |= name == "lost"
        for job in self.world.controller.jobs_on(self.name):
            if index in job.holding[self.name] and job.state == "RUNNING":
                if least or kills:
                    self._expose(job)
                if kills and job.launcher:
                    if launch := self.launch_of(job):
                        death = launch.lose_a_task if job.id % 2 else functools.partial(launch.end, 1)
                        self.loop.call_later(self.world.chance.choice([0, 0.1, 8]), death)
                elif kills:
                    self.loop.call_later(
                        self.world.chance.choice([0, 0.1, 8]), self.world.controller.step_dies, job, job.run
                    )
        for code in codes:
            self._log(RULES.xid(code, card.gpu.pci), card if least else None)

    def ail(self, rule, index):
        if self.powered and index not in self.in_reset:
            self.world.log(f"{self.name}: {rule} on GPU {index}")
            self.world.counts["early faults"] += 1
            self._log(RULES.named(rule, self.cards[index].gpu.pci), None)

    def lose_port(self, seconds):
        if self.powered and self.port_is_up:
            self.world.log(f"{self.name}: its port is lost")
            self.port_is_up, self.port_lost_at = False, self.loop.time()
            for job in self.world.controller.jobs_on(self.name):
                self._expose(job)
            self.loop.call_later(seconds, setattr, self, "port_is_up", True)
            self._log(RULES.named("port-lost", part="mlx5_0/1"), None)

    def drill(self, job, drains):
        async def ask(daemon):
            with contextlib.suppress(SlurmRecoverError):
                await drills.start(
                    wire.Drill(job.id, drains),
                    None,
                    daemon.executor,
                    lambda: EPOCH + self.loop.time(),
                )
                self._expose(job)
                self.world.counts["drills"] += 1

        if self.daemon:
            self.daemon.spawn(ask(self.daemon))

    def ask(self, request):
        """As an admin's command does."""

        async def answer(daemon):
            with contextlib.suppress(SlurmRecoverError):
                if isinstance(request, wire.Evacuate):
                    await maintenance.evacuate(request, daemon.executor, daemon.jobs)
                else:
                    await maintenance.release(request, daemon.executor)

        if self.daemon:
            self.daemon.spawn(answer(self.daemon))

    def fail_a_check(self, part, remedy, still_works):
        if self.powered and part not in self.in_reset:
            self.world.log(f"{self.name}: a check of {part} fails")
            self.world.counts["site faults"] += 1
            is_gpu = isinstance(part, int)
            for job in () if still_works else self.world.controller.jobs_on(self.name):
                self._expose(job) if not is_gpu or part in job.holding[self.name] else None
            for card in () if still_works else [self.cards[part]] if is_gpu else self.cards:
                card.faulted_at = self.loop.time()
            part = self.cards[part].gpu if is_gpu else part
            self._log(site_faults.fault("nhc", part, remedy, "it fails", still_works, 0.0, 0.0), None)

    def launch_of(self, job):
        """Its launcher's step, if that has tasks here."""
        launch = job.launcher and job.launcher.launch
        return launch if launch and self.name in launch.alive else None

    def _expose(self, job):
        self.exposed.add((job.id, job.run))
        if launch := self.launch_of(job):
            launch.is_due = True

    def _log(self, fault, card):
        self.has_faulted = True
        self.backlog.append((replace(fault, at=self.loop.time(), wall=EPOCH + self.loop.time()), card))
        self._read_log()

    def _read_log(self):
        while self.daemon and self.backlog:
            fault, card = self.backlog.pop(0)
            if card and card.needs and card.told_at is None:
                card.told_at = self.loop.time()
            self.daemon.executor.dispatch(FaultSeen(fault))

    def overrule(self):
        """An admin has put the node back, and answers for what is wrong with it."""
        for card in self.cards:
            card.overruled = card.needs != WELL

    def judge_return(self, looked_at):
        known = (card for card in self.cards if card.told_at is not None and card.told_at < looked_at)
        bad = [card.gpu.index for card in known if not card.overruled]
        self.world.require(not bad, "bad return", f"{self.name} was resumed with GPU {bad} still at fault")

    def judge_stop(self, job):
        # A job that can save may be moved for a repair. One that fails soon after a fault is taken to have died of it.
        may_go = self.name in job.nodes and (job.checkpoints or job.step_failed) and self.has_faulted
        recoveries = self.saved.recoveries_of(job.id)  # a call can arrive after its daemon has died
        current = [each for each in recoveries if each.record.restarts == job.run]
        if any(each.save.is_optional for each in current) and not job.step_failed:
            self.world.require((job.id, job.run) in self.world.stood_still, "early", f"job {job.id} had not saved")
        if reruns := [each for each in current if each.failure or each.continuation]:
            self.world.judge_rerun(job, reruns[-1])
            return
        is_new = any(each.restarts.turned_away for each in recoveries)
        if any(each.reason is not RestartReason.HIT for each in recoveries):
            self.world.counts["turned away"] += is_new and (job.id, job.run) not in self.world.moved
            self.world.moved.add((job.id, job.run))
        is_due = (job.id, job.run) in self.exposed or may_go or (is_new and (self.has_faulted or self.boots > 0))
        is_due |= "signal" in job.comment and any(each.reason is RestartReason.EARLY for each in recoveries)
        if any(each.reason is RestartReason.EVACUATED for each in recoveries):
            self.world.counts["jobs evacuated"] += 1
            is_due |= (job.checkpoints or "signal" in job.comment) and not self.world.evacuated.isdisjoint(job.nodes)
        is_due |= bool(job.launcher and job.launcher.state.phase is LauncherPhase.REQUEUEING)
        self.world.require(
            is_due, "once a run", f"{self.name} stopped run {job.run} of job {job.id}, which no fault hit"
        )

    def launch(self, job):
        gpus = job.holding[self.name]
        self.processes[job.id, job.run] = gpus if job.spares is None else frozenset()
        if self.loop.time() - max(self.port_lost_at, *(self.cards[index].faulted_at for index in gpus)) < 1:
            self.exposed.add((job.id, job.run))  # Slurm gives start times in whole seconds
        self.world.require(not gpus & self.in_reset, "reset", f"job {job.id} started on a GPU in mid-reset")
        if self.daemon:
            request = wire.Prolog(
                job.id, 1000, gpus, job.run, self.name == job.nodes[0], ",".join(job.nodes), job.comment
            )
            self.daemon.spawn(self.daemon.jobs.prolog(request, lambda hold: None))
        if job.checkpoints:
            self.loop.call_later(2, self._snapshot, job, job.run)

    def start_tasks(self, launch, proposed_at):
        job = launch.job
        gpus = self.processes[job.id, launch.launcher.run_number] = job.holding.get(self.name, frozenset())
        cards = [self.cards[index] for index in gpus]
        launch.is_due |= max([self.port_lost_at, *(card.faulted_at for card in cards)]) >= proposed_at
        if self.name in launch.agreed:
            known = [card for card in cards if card.told_at is not None and card.told_at < proposed_at]
            self.world.require(all(card.overruled for card in known), "bad launch", f"on a bad GPU of {self.name}")
            self.world.require(not gpus & self.in_reset, "reset", f"job {job.id} was launched on a GPU in mid-reset")
        else:  # its daemon learns of the launch later, and may then take an older fault for its own
            launch.is_due |= self.has_faulted

    def end_tasks(self, launch):
        if (run := (launch.job.id, launch.launcher.run_number)) in self.processes:
            self.processes[run] = frozenset()

    def _snapshot(self, job, run):
        if self.daemon and job.run == run and job.step_alive and (self.launch_of(job) or not job.launcher):
            executor = self.daemon.executor
            if job.launcher:
                executor.dispatch(JobPolled(job.id, None))
            if job.id in executor.state.jobs and Poller.CHECKPOINTER not in executor.state.jobs[job.id].pollers:
                executor.dispatch(JobPolled(job.id, Poller.CHECKPOINTER))
            if asked_to_stand_still(executor.state, job.id) and job.id % 3:  # every third never answers
                self.world.counts["stood still"] += (job.id, run) not in self.world.stood_still
                self.world.stood_still.add((job.id, run))
                executor.dispatch(JobReported(job.id, stands_still=True))
        if job.run == run and job.step_alive and self.powered:
            self.loop.call_later(10, self._snapshot, job, run)

    def terminate(self, job):
        self.world.spawn(self._end(job, job.run, job.holding[self.name], job.step_failed, self.boots))

    async def _end(self, job, run, gpus, failed, boots):
        is_stuck = any(self.cards[index].needs for index in gpus) and self.world.chance.random() < self.world.stuck
        await asyncio.sleep(400 if is_stuck else self.world.chance.choice([0.01, 0.3]))
        self.processes.pop((job.id, run), None)
        for card in () if failed else (self.cards[index] for index in gpus):
            card.overruled |= card.needs != WELL and card.faulted_at < job.started_at  # a later job has done well on it
        place = self.name == job.nodes[0], ",".join(job.nodes), job.comment
        for _ in range(20):  # as the hook waits for a daemon that has crashed
            if not self.powered or boots != self.boots:
                return
            if daemon := self.daemon:
                waiting = daemon.spawn(daemon.jobs.epilog(wire.Epilog(job.id, 1000, gpus, job.width, failed, *place)))
                await asyncio.wait([waiting])
                if not waiting.cancelled():
                    break
            elif not failed:
                break
            await asyncio.sleep(0.5)
        self.world.controller.leave(job, run, self.name)


class Daemon:
    """The real executor and job service. This is also their host, journal and keepers."""

    def __init__(self, machine):
        self.machine, self.world, self.found_dead_at = machine, machine.world, -100.0
        self.saved_state = msgspec.json.decode(msgspec.json.encode(machine.saved), type=NodeState)
        self.saved_cursor, self._tasks, self._turn = Cursor(), set(), asyncio.Lock()
        settings, slurm = Settings(self.world.config), Client(self)
        self.executor = Executor(settings, machine.name, self, slurm, self)
        sources = SimpleNamespace(catch_up=self.must_live, gpus=SimpleNamespace(still_bad=lambda gpu: None))
        self.jobs = JobService(self.executor, sources, self)
        self.launchers = Launchers(self.executor, sources, self)
        self.anomalies = AnomalyReports(self.executor, sources)
        self._judged = self.saved_state
        self.executor.observers.append(self._judge_step)

    def _judge_step(self, event, actions):
        before, self._judged = self._judged, self.executor.state
        for breach in breaches(before, self._judged, actions):
            self.world.require(False, "table", breach)
        self.world.note_transitions(actions)

    def start(self):
        machine, executor = self.machine, self.executor
        gpus, wall = tuple(card.gpu for card in machine.cards), EPOCH + machine.loop.time()
        executor.dispatch(Started(machine.name, str(machine.boots), self.world.config.policy, gpus, wall))
        self.spawn(executor.comment.run())
        self.spawn(executor.gate.watch_pause(executor.changed))
        self.spawn(self.jobs.catch_up_with_jobs(bool(machine.processes)))

    def spawn(self, work):
        self._tasks.add(task := self.world.spawn(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def die(self):
        for task in self._tasks:
            task.cancel()
        self.machine.in_reset = set()
        self.world.spawn(self.executor.stop())

    def must_live(self):
        if self.machine.daemon is not self:
            raise DeadError

    def record(self, state, cursor, notes, before=None):
        if self.machine.daemon is self:
            self.machine.saved = state
            for note in notes:
                self.world.log(f'{self.machine.name}: {note.code} "{note.text}"')

    def record_intent(self, subject, phase):
        pass

    def record_result(self, intent, outcome, detail):
        self.world.require("internal error" not in detail, "crash", detail)

    def sync(self):
        return True

    async def _take(self, seconds):
        self.must_live()
        await asyncio.sleep(seconds)
        self.must_live()

    async def finish(self, job, since):
        await self._take(self.world.chance.choice([0.01, 0.01, 20]))
        return Reply()

    flush = evacuate = finish

    async def poison(self, job, since):
        return Result(Outcome.DONE)

    async def read(self, gpu):
        await self._take(0.01)
        card = self.machine.cards[gpu.index]
        failed, advice = card.needs == REPLACE, int(card.needs != WELL)
        return Reading(0, card.remap_pending, failed, uncorrected_errors=0, recovery_action=advice)

    async def is_dead(self, gpu, is_uncontained):
        await self._take(0.01)
        if is_lost := self.machine.cards[gpu.index].is_lost:
            self.found_dead_at = self.world.loop.time()
        return is_lost

    def jobs_with_steps(self):
        return {job for job, _ in self.machine.processes}

    def childless_step_daemons(self, job):
        return {}

    def last_reading(self, gpu):
        return None

    def reset_peers(self, gpu):
        return tuple(card.gpu.pci for card in self.machine.cards if card.gpu != gpu) if self.world.paired else ()

    @contextlib.asynccontextmanager
    async def undisturbed(self):
        async with self._turn:
            yield

    async def reset(self, gpus, receipt):
        return await self._repair(gpus, receipt, RESET)

    async def reload_driver(self, gpus, receipt):
        return await self._repair(gpus, receipt, RELOAD)

    async def _repair(self, gpus, receipt, remedy):
        machine, world, indexes = self.machine, self.world, {gpu.index for gpu in gpus}
        self.must_live()
        if receipt in machine.receipts:
            return False
        world.log(f"{machine.name}: remedy {remedy} on {indexes}")
        world.require(world.mode == "act", "observe", "a reset in observe mode")
        self._require_unallocated(indexes)
        if any(indexes & held for held in machine.processes.values()):  # of a job that Slurm has given up on
            raise GpuHeldError("it is held by a process")
        machine.in_reset = indexes
        await self._take(world.chance.choice([2, 90]))
        machine.in_reset = set()
        if world.chance.random() < 0.05:
            raise GpuError("the reset failed")
        machine.receipts.add(receipt)
        world.counts["resets" if remedy == RESET else "reloads"] += 1
        for index in indexes:
            card = machine.cards[index]
            card.resets += remedy == RESET and not world.paired
            world.require(card.resets <= world.config.budgets.resets, "budget", f"{card.gpu.uuid} was reset again")
            card.undergo(remedy)
        world.maybe_crash_after(self)
        await self._take(0.01)
        return True

    def _require_unallocated(self, indexes):
        name = self.machine.name
        jobs = [job for job in self.world.controller.jobs_on(name) if indexes & job.holding[name]]
        # A launcher's job counts only where the daemon has agreed to a launch, which still runs.
        launches = {job.id: self.machine.launch_of(job) for job in jobs if job.launcher}
        holders = [job.id for job in jobs if not job.launcher or name in getattr(launches[job.id], "agreed", ())]
        self.world.require(not holders, "reset", f"{name} worked on GPUs {indexes} under {holders}")

    async def run_check(self, gpus):
        self._require_unallocated({gpu.index for gpu in gpus})
        await self._take(30)

    async def failed_check(self, gpus, of_node):
        return ""

    async def diagnose(self, gpus):
        return ""

    async def obstacles(self, rung, gpus):
        await self._take(0.01)
        indexes = {gpu.index for gpu in gpus}
        return frozenset(job for (job, _), held in self.machine.processes.items() if indexes & held)

    async def bad_exits(self, files, node):
        return []  # a plain step's tasks die together here

    async def last_output(self, files):
        step = self.world.controller.jobs[files.gid].bad_step
        return b"" if step is None else b"slurmrecover: rank 0 on n1 ended in step %d: Error\n" % step

    async def peek(self, gpu):
        return None

    async def restore_holders(self):
        pass

    async def await_links(self, ports):
        while not self.machine.port_is_up:
            await self._take(10)

    async def handle_output(self, deed, files, run, notice):
        await self._take(0.03)
