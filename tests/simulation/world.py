"""One random schedule of faults, crashes, delays and admin actions, and what must hold through it."""

import asyncio
import contextlib
import random
from collections import Counter
from types import SimpleNamespace

import msgspec

from slurmrecover.config.schema import Config
from slurmrecover.core.model.actions import RecoveryAction
from slurmrecover.core.model.events import PauseSet, Released
from slurmrecover.core.model.faults import Remedy
from slurmrecover.core.model.slurm import EVACUATED_PREFIX, TOP_PRIORITY
from slurmrecover.core.model.state import RepairPhase
from slurmrecover.core.model.suspicion import Sign, Suspicion
from slurmrecover.core.model.table import Transition
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.errors import PAUSE

from .clock import VirtualLoop
from .controller import CONTINUATIONS, GPUS, PRIORITY, RETRIES, Controller, Job
from .launcher import Launcher
from .machine import FAULTS, PRECURSORS, REBOOT, RELOAD, RESET, WELL, Machine

_PATIENCE = 4 * 3600


class World:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        random.seed(seed)  # for the daemons' jitter
        self.loop = VirtualLoop()
        self.story, self.broken, self.counts, self.phases = [], [], Counter(), set()
        self.excused_drains, self._restarts, self._tasks = set(), Counter(), set()
        # In a calm schedule there are only faults, so no job may be lost either.
        self.calm = chance.random() < 0.2
        self.longest_latency = chance.choice([0.01, 0.01, 0.1] + [2] * (not self.calm))
        self.lost_replies = 0 if self.calm else chance.choice([0, 0, 0.02])
        self.crashes = 0 if self.calm else chance.choice([0, 0, 0.03, 0.15])
        self.stuck = 0 if self.calm else chance.choice([0, 0, 0.3])
        self.paired = chance.random() < 0.2
        self.release = (22, 5) if seed % 4 == 0 else (24, 11)
        self.drills = random.Random(-seed) if seed % 5 == 1 and not self.calm else None
        self.precursors, self.stood_still = random.Random(seed + 0.5) if seed % 3 == 2 else None, set()
        self.launchers = random.Random(seed + 0.25) if seed % 7 in (0, 3) else None
        self.reruns = random.Random(seed + 0.75) if seed % 11 in (1, 2, 6) else None
        self._rerun = {"retries": set(), "continuations": set()}  # the jobs' runs that ended so
        self.hosts = random.Random(seed + 0.125) if seed % 2 else None
        self.admin, self.evacuated = random.Random(seed + 0.375) if seed % 13 < 5 and not self.calm else None, set()
        self.is_stateless = seed % 17 < 5
        self.marked_too_late = set()
        self._erred, self.requeued_for_faults = set(), set()
        self.moved = set()  # the runs that no fault hit
        self.mode = "observe" if chance.random() < 0.03 else "act"
        self.config = msgspec.convert(self._settings(), Config)

    def _settings(self):
        coin, choice = (lambda: self.chance.random() < 0.5), self.chance.choice
        return {
            "mode": self.mode,
            "actions": {
                "reload": coin(),
                "reboot": coin(),
                "return_rebooted": bool(self.hosts and self.hosts.random() < 0.5),
            },
            "budgets": {
                "drains": choice([1, 2, 9]),
                "resets": choice([1, 3]),
                "reboots": choice([1, 2]),
                "kills": choice([1, 10]),
            },
            "repair": {"probation": choice([0, 86400]), "check": choice([None, None, "/check"])},
            "jobs": {"boost": choice([True, True, False]), "hold_limit": 100, "start_timeout": 100},
        }

    def run(self):
        self.loop.set_exception_handler(lambda _, error: self.require(False, "crash", repr(error)))
        try:
            with contextlib.redirect_stderr(SimpleNamespace(write=self.log, flush=lambda: None)):  # the launchers'
                self.loop.run_until_complete(self._live())
        finally:
            self.loop.close()
        return self

    def log(self, text):
        self.story.append((self.loop.time(), text))

    def require(self, holds, rule, text):
        if not holds:
            self.log(f"BROKEN, {rule}: {text}")
            self.broken.append(f"{rule}: {text}")

    def note_transitions(self, actions):
        runs = (each.recovery for each in actions if isinstance(each, RecoveryAction) and not each.story.is_rerun)
        self.requeued_for_faults |= {(each.record.id, each.record.restarts) for each in runs if not each.in_place}
        self.phases |= {each.target for each in actions if isinstance(each, Transition)}

    def start_launcher(self, job):
        return Launcher(self, job)

    def spawn(self, work):
        self._tasks.add(task := self.loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def latency(self):
        return self.longest_latency * self.chance.random() ** 2

    def maybe_crash_after(self, daemon):
        if daemon.machine.daemon is daemon and self.chance.random() < self.crashes:
            daemon.machine.kill_daemon(self.chance.choice([1, 1, 30]))

    def judge_restart(self, job):
        self.counts["requeues"] += 1
        self._restarts[job.id] += not job.checkpoints and not self.moved & {(job.id, job.run), (job.id, job.run - 1)}
        # One more than its limit, since it is requeued to be held.
        limit = 1 + (self.config.jobs.restarts if "signal" in job.comment else self.config.jobs.blind_restarts)
        self.require(not self.calm or self._restarts[job.id] <= limit, "budget", f"job {job.id} was restarted again")

    def judge_rerun(self, job, recovery):
        kind, limit = ("retries", RETRIES) if recovery.failure else ("continuations", CONTINUATIONS)
        is_late = job.limit and self.loop.time() - job.started_at >= job.limit / 2
        is_due = job.state != "TIMEOUT" and job.step_failed if recovery.failure else is_late
        self.require(is_due, "rerun", f"run {job.run} of job {job.id} was no case for its {kind}")
        self.counts[kind] += (job.id, job.run) not in self._rerun[kind]
        self._rerun[kind].add((job.id, job.run))
        self.moved.add((job.id, job.run))
        # A run that a fault has also hit is on record as that, and a daemon that dies can lose a rerun's entry.
        count = sum(each == job.id for each, _ in self._rerun[kind] - self.requeued_for_faults)
        self.require(count <= limit or not self.calm, "rerun", f"job {job.id} has had {count} {kind}")

    async def _live(self):
        names = [f"n{number}" for number in range(1, self.chance.randint(2, 4) + 1)]
        self.controller = Controller(self, names)
        self.machines = {}
        self.machines.update((name, Machine(self, name)) for name in names)
        for _ in range(self.chance.randint(1, 4)):
            self._submit()
        await asyncio.sleep(6)
        await self._make_trouble()
        await self._settle()
        for machine in self.machines.values():
            machine.powered = False
            machine.kill_daemon(0)
        self.counts["daemons killed"] -= len(self.machines)
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=1)

    async def _make_trouble(self):
        moves = [self._fault] * 6 + [self._fault_everywhere, self._lose_port, self._submit]
        if not self.calm:
            moves += [self._cancel, self._kill, self._kill, self._power_cut, self._outage, self._pause, self._hold]
            moves += [self._drain, self._resume, self._release, self._owner_requeues]
        self._fault()
        for _ in range(self.chance.randint(2, 14)):
            await asyncio.sleep(self.chance.choice([0.003, 0.03, 0.3, 3, 30, 100]) * self.chance.random())
            if self.drills and self.mode == "act" and self.drills.random() < 0.4:
                self._drill(self._machine(), self._job())
            if self.precursors and self.precursors.random() < 0.3:
                self.precursors.choice(list(self.machines.values())).ail(
                    self.precursors.choice(PRECURSORS), self.precursors.randrange(GPUS)
                )
            if self.reruns and self.reruns.random() < 0.6:
                self._error(self.reruns.choice(list(self.controller.jobs.values())))
            if self.hosts and self.hosts.random() < 0.25:
                self._trouble_a_host(self.hosts.choice(list(self.machines.values())))
            if self.admin and self.mode == "act" and self.admin.random() < 0.4:
                self._maintain(self.admin.choice(list(self.machines.values())))
            self.chance.choice(moves)()

    def _maintain(self, machine):
        node, admin = self.controller.nodes[machine.name], self.admin
        if admin.random() < 0.4:
            part = admin.choice([0, 1, "/scratch"])
            remedy = admin.choice([Remedy.DRAIN, Remedy.REBOOT, Remedy.RESTART_APP, *[Remedy.RESET_GPU] * (part == 0)])
            machine.fail_a_check(part, remedy, still_works=admin.random() < 0.5)
        elif node.reason.startswith(EVACUATED_PREFIX) and node.out:
            self._end_maintenance(machine)
        elif self.controller.up and not node.out:
            self.log(f"an admin evacuates {node.name}")
            node.drained, node.changed_by_admin_at = True, self.loop.time()
            node.reason = f"{EVACUATED_PREFIX} new fans at {self.loop.time()}."
            self.evacuated.add(node.name)
            for job in self.controller.jobs_on(node.name):
                self.machines[admin.choice(job.nodes)].ask(wire.Evacuate(job.id, node.name, "new fans"))

    def _end_maintenance(self, machine):
        self.log(f"an admin ends the maintenance of {machine.name}")
        self.counts["maintenances ended"] += 1
        machine.released_reasons.add(self.controller.nodes[machine.name].reason)
        machine.ask(wire.Release())

    def _trouble_a_host(self, machine):
        """It dies and comes back, or only seems dead, or a job says that it is."""
        kind, seconds = (
            self.hosts.choice(["word", *["dies", "cut off"] * (not self.calm)]),
            self.hosts.choice([8, 60, 500]),
        )
        if kind == "dies":
            machine.reboot(asked_for=False, seconds=seconds)
        elif kind == "cut off":
            machine.cut_off(seconds)
        for job in self.controller.jobs_on(machine.name) if kind == "word" else ():
            self.counts["false words"] += 1
            machine.suspect(job, Suspicion(self.hosts.choice([Sign.HANG, Sign.RANK_DIED, Sign.LAUNCHER_SILENT])))

    def _machine(self):
        return self.chance.choice(list(self.machines.values()))

    def _job(self):
        return self.chance.choice(list(self.controller.jobs.values()))

    def _submit(self):
        chance, number = self.chance, len(self.controller.jobs) + 1
        shape = chance.choice([1, 1, 2]), chance.randint(1, GPUS), chance.choice([40, 250])
        comment = chance.choice(["", "", "recover=signal=USR1"])
        habits = chance.random() < 0.9, comment, chance.random() < 0.4, chance.random() < 0.2
        job = self.controller.jobs[number] = Job(number, *shape, *habits)
        if self.launchers and self.launchers.random() < 0.7:
            job.spares = min(self.launchers.choice([0, 1, 1]), len(self.machines) - job.width)
            job.width += job.spares
        job.expedited = bool(self.launchers and self.launchers.random() < 0.3)
        if self.reruns:
            job.comment = f"{job.comment}," if job.comment else "recover="
            job.comment += f"retry={RETRIES},continue={CONTINUATIONS}"
            job.limit = self.reruns.choice([None, 60, 200])
        self.controller.changed()

    def _error(self, job):
        """Of its own code, or a passing one."""
        launch = job.launcher and job.launcher.launch
        if job.state == "RUNNING" and job.step_alive and not job.exits_with_zero:
            self.log(f"job {job.id} has an error")
            job.bad_step = self.reruns.choice([None, 7, self.reruns.randrange(1000)])
            self._erred.add(job.id)
            if launch:
                launch.is_due = True
                launch.end(1)
            elif not job.launcher:
                self.controller.step_dies(job, job.run)

    def _fault(self, machine=None, name=None):
        name, needs = (
            name or self.chance.choice(list(FAULTS)),
            self.chance.choice([RESET, RESET, RESET, RELOAD, REBOOT]),
        )
        (machine or self._machine()).suffer(name, self.chance.randrange(GPUS), needs)

    def _fault_everywhere(self):
        name = self.chance.choice(list(FAULTS))
        for machine in self.machines.values():
            self._fault(machine, name)

    def _drill(self, machine, job):
        running = self.controller.jobs_on(machine.name)
        machine.drill(running[0] if running else job, drains=self.drills.random() < 0.5)

    def _lose_port(self):
        self._machine().lose_port(self.chance.choice([20, 200]))

    def _kill(self):
        self._machine().kill_daemon(self.chance.choice([1, 1, 30, 200]))

    def _power_cut(self):
        self._machine().reboot(asked_for=False, seconds=self.chance.choice([60, 500]))

    def _outage(self):
        if self.controller.up:
            self.log("the controller goes down")
            self.controller.up = False
            self.loop.call_later(self.chance.choice([1, 20, 700]), self._controller_returns)

    def _controller_returns(self):
        self.controller.up = True
        self.controller.changed()

    def _pause(self):
        machine, seconds = self._machine(), self.chance.choice([5, 100])
        self.log("a pause begins")
        if self.chance.random() < 0.5:
            self.controller.reserve(PAUSE, (), seconds)
        elif machine.daemon:
            machine.daemon.executor.dispatch(PauseSet(True))
            self.loop.call_later(seconds, lambda: machine.daemon and machine.daemon.executor.dispatch(PauseSet(False)))

    def _cancel(self):
        if self.controller.up:
            self.log(f"job {(job := self._job()).id} is cancelled by its owner")
            self.counts["cancels"] += 1
            self.controller.cancel(job)

    def _owner_requeues(self):
        if self.controller.up and (job := self._job()).state == "RUNNING" and job.requeueable:
            self.log(f"job {job.id} requeues itself")
            self.controller.requeue(job)

    def _hold(self):
        if self.controller.up:
            self._job().priority = 0

    def _drain(self):
        if self.controller.up:
            node = self.controller.nodes[self._machine().name]
            self.log(f"an admin drains {node.name}")
            node.drained, node.reason, node.changed_by_admin_at = True, "new fans", self.loop.time()

    def _resume(self, machine=None):
        machine = machine or self._machine()
        if self.controller.up and machine.powered:
            self.log(f"an admin resumes {machine.name}")
            self.controller.resume(node := self.controller.nodes[machine.name])
            node.changed_by_admin_at = self.loop.time()
            machine.overrule()

    def _release(self, machine=None):
        machine = machine or self._machine()
        if machine.daemon and self.controller.up:
            if not self.controller.nodes[machine.name].ours:  # the admin's word stands in for a check
                machine.overrule()
            machine.daemon.executor.dispatch(Released(self.controller.nodes[machine.name].ours))
            for card in machine.cards:
                card.resets = 0
            machine.reboots = 0

    async def _settle(self):
        """The trouble stops, and people do only what is theirs to do. Then all must come to rest."""
        self.crashes = self.lost_replies = 0
        deadline = self.loop.time() + _PATIENCE
        while (unfinished := self._unfinished()) and self.loop.time() < deadline and not self.broken:
            await asyncio.sleep(60)
            self._do_peoples_work()
        self.require(self.broken or not unfinished, "ends", str(unfinished))
        for job in self.controller.jobs.values() if self.calm and self.mode == "act" else ():
            is_lost = job.requeueable and job.step_failed and not job.cancelled
            is_lost &= job.id not in self._erred and job.state != "TIMEOUT"
            is_short = job.state == "TIMEOUT" and job.requeueable and job.restarts < CONTINUATIONS
            self.require(not is_short, "lost", f"job {job.id} was not continued")
            self.require(not is_lost, "lost", f"job {job.id} was not restarted")

    def _do_peoples_work(self):
        for job in self.controller.jobs.values():
            if job.priority == 0:
                job.priority, self._restarts[job.id] = PRIORITY, 0
        self.controller.changed()
        for machine in (each for each in self.machines.values() if each.daemon):
            node, state = self.controller.nodes[machine.name], machine.daemon.executor.state
            if state.paused:
                machine.daemon.executor.dispatch(PauseSet(False))
            elif node.out and node.reason.startswith(EVACUATED_PREFIX) and self.mode == "act":
                self._end_maintenance(machine)
            elif node.out and not node.ours:
                self._resume(machine)
            elif any(self._needs_a_person(each) for each in state.incidents.values()) and not state.cluster_paused:
                for card in machine.cards:
                    card.needs, card.told_at, card.remap_pending = WELL, None, False
                self._release(machine)

    def _needs_a_person(self, incident):
        return incident.phase is RepairPhase.KEPT_OUT or (incident.phase is RepairPhase.WITHHELD and self.mode != "act")

    def _unfinished(self):
        controller = self.controller
        states = [machine.daemon.executor.state for machine in self.machines.values() if machine.daemon]
        found = {
            "the controller is down": not controller.up,
            "daemons are down": len(states) < len(self.machines),
            "incidents": [
                (state.node, each.phase)
                for state in states
                for each in state.incidents.values()
                if each.phase is not RepairPhase.CLOSED
            ],
            "recoveries": [(state.node, each.phase) for state in states for each in state.recoveries.values()],
            "nodes out": [(node.name, node.reason) for node in controller.nodes.values() if node.out],
            "reservations": list(controller.reservations()),
            "jobs": [job.id for job in controller.jobs.values() if job.holding or job.state == "PENDING"],
            "boosts": [
                job.id for job in controller.jobs.values() if job.priority == TOP_PRIORITY and job.state == "RUNNING"
            ],
        }
        return {what: which for what, which in found.items() if which}
