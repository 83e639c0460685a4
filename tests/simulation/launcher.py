"""A job under `slurmrecover run`: the real runner and machine, over stand-ins for the agents and for srun."""

import asyncio
import signal
from types import SimpleNamespace

from msgspec.structs import replace
from tables import breaches

from slurmrecover.core.model.launch import LauncherState
from slurmrecover.core.model.retry import Failure
from slurmrecover.core.model.state import RestartReason
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.launcher.fallback import Fallback
from slurmrecover.launcher.machine import Reported
from slurmrecover.launcher.runner import Runner
from slurmrecover.launcher.state import AgentStatus, Command, Limits, State
from slurmrecover.protocol import daemon as wire

from .client import Client, call
from .controller import RETRIES

_SILENT_SECONDS, _DAEMON_SECONDS, _HANG_SECONDS = 5, 3, 55


class Launcher(Runner):
    """One run's batch script. It also starts the steps."""

    def __init__(self, world, job):
        self.world, self.job, self.run_number, self.launch = world, job, job.run, None
        self.machines = {node: world.machines[node] for node in job.nodes}
        self.agents = Agents(self)
        layout = job.nodes[: job.width - job.spares]
        limits = Limits(job.spares, world.chance.choice([1, 5]), world.chance.choice([20, 300]))
        state = State(limits, dict(self.agents.statuses), layout, (1,) * len(layout))
        host = SimpleNamespace(world=world, machine=self.machines[job.nodes[0]], must_live=lambda: None)
        super().__init__(state, self.agents, self, LocalFallback(host.machine, job, OwnersClient(host)))
        self.task = world.spawn(self._script())

    async def _script(self):
        try:
            status = await self.run()
        except SlurmRecoverError:
            status = 1
        if self.job.run == self.run_number and self.job.state == "RUNNING":
            self.job.step_failed = status != 0
            self.world.controller.script_exits(self.job, self.run_number, "FAILED" if status else "COMPLETED")

    def decide(self, event):
        before, actions = self.state, super().decide(event)
        for breach in breaches(before, self.state, actions):
            self.world.require(False, "table", breach)
        self.world.note_transitions(actions)
        return actions

    async def can_start(self):
        return self.world.controller.up

    async def start(self, state):
        self.world.require(not (self.launch and self.launch.alive), "one launch", f"job {self.job.id} runs twice")
        self.launch = Launch(self, state)
        return self.launch

    def slurm_ends_the_job(self):
        self.kill_steps()
        self.post(signal.SIGTERM)
        self.world.loop.call_later(30, self.task.cancel)  # KillWait

    def kill_steps(self):
        self.agents.lose()
        if self.launch:
            self.launch.end(137)

    def lose_node(self, node):
        self.world.loop.call_later(_SILENT_SECONDS, self.agents.update, node, {"is_silent": True})
        self.agents.dead.add(node)
        if node == self.job.nodes[0]:
            self.task.cancel()
            self.kill_steps()
        elif self.launch and node in self.launch.alive:
            self.launch.is_due = self.launch.hangs = True
            self.launch.alive.remove(node)
            self.world.loop.call_later(10, self.launch.end, 1)
            if self.launch.alive:
                self.world.loop.call_later(_HANG_SECONDS, self._require_stopped, self.launch)

    def _require_stopped(self, launch):
        is_blind = not self.world.controller.up  # without a spare, only Slurm can say where to probe
        self.world.require(
            self.task.done() or not launch.hangs or is_blind, "lost time", f"job {self.job.id} waits for a dead node"
        )


class Launch:
    """A step, as srun's process and as its tasks."""

    def __init__(self, launcher, state):
        self.launcher, self.world, self.job = launcher, launcher.world, launcher.job
        self.number, self.nodes = state.command.launch, state.layout
        self.alive = set(self.nodes) - launcher.agents.dead
        self.is_due = self.hangs = len(self.alive) < len(self.nodes)  # a fault has hit it; srun waits for a dead node
        self.agreed = {node for node in self.nodes if state.agents[node].has_daemon}
        self._status, self.bad_exit, self.lost = (self.world.loop.create_future() for _ in range(3))
        self.world.log(f"job {self.job.id} starts launch {self.number} on {self.nodes}")
        self.world.counts["restarts in place"] += state.launches > 1
        for node in sorted(self.alive):
            launcher.machines[node].start_tasks(self, launcher.agents.sent_at)
        self.world.loop.call_later(self.job.seconds, self.end, 0)
        if state.failure and not (state.hit or state.dead_nodes):
            self.world.counts["retries in place"] += 1
            self.world.require(state.failure.retries <= RETRIES, "rerun", f"job {self.job.id} was retried again")

    async def wait(self):
        return await asyncio.shield(self._status)

    def send_signal(self, number):
        self.hangs = False
        self.end(128 + number)

    def end(self, status):
        for node in sorted(self.alive):
            self.launcher.machines[node].end_tasks(self)
        self.alive = set()
        if not (self._status.done() or self.hangs):
            self._status.set_result(status)

    def failure(self, status):
        return Failure(status, 0, self.nodes[0], self.job.bad_step)

    def lose_a_task(self):
        """The others wait for it."""
        if not self.bad_exit.done():
            self.bad_exit.set_result(1)

    def judge_stop(self):
        runs = [each for node in self.nodes for each in self.launcher.machines[node].saved.recoveries_of(self.job.id)]
        self.is_due |= any(each.reason is not RestartReason.HIT for each in runs)
        self.world.require(self.is_due or not self.alive, "once a run", f"job {self.job.id} stopped a sound launch")


class Agents:
    def __init__(self, launcher):
        self.launcher, self.world, self.job = launcher, launcher.world, launcher.job
        self.changed, self.dead, self.lost, self.sent_at = asyncio.Event(), set(), None, 0.0
        self.statuses = dict.fromkeys(self.job.nodes, AgentStatus())
        self._command, self._asking = Command(), {}
        self._clock = self.world.spawn(self._keep_time())
        self.send(self._command)

    async def _keep_time(self):
        while True:
            await asyncio.sleep(1)
            self.changed.set()

    def reports(self):
        return Reported(self.statuses, self.lost)

    def update(self, node, changes):
        self.statuses = self.statuses | {node: replace(self.statuses[node], **changes)}
        self.changed.set()

    def send(self, command):
        self._command, self.sent_at, launch = command, self.world.loop.time(), self.launcher.launch
        if self.lost is not None:
            return
        tasks = {node: command.signal is not None and launch and int(node in launch.alive) for node in self.statuses}
        if command.state in (LauncherState.SAVING, LauncherState.STOPPING):
            launch.judge_stop()
        if command.signal:
            seconds = 0 if command.signal == signal.SIGKILL else self.world.chance.uniform(0, 40)
            self.world.loop.call_later(seconds, launch.end, 128 + command.signal)
        for node in (node for node in self.statuses if node not in self.dead):
            state = command.state if node in command.nodes else LauncherState.IDLE
            self._restart(node, self._attend(node, command, state, tasks[node] if command.signal is not None else None))

    def _restart(self, node, work):
        if node in self._asking:
            self._asking[node].cancel()
        self._asking[node] = self.world.spawn(work)

    async def _attend(self, node, command, state, tasks):
        await asyncio.sleep(self.world.chance.choice([0.001, 0.02]))
        obeyed, known, began = {"serial": command.serial, "tasks": tasks}, None, self.world.loop.time()
        obeyed["is_stalled"] = self.launcher.launch.hangs if tasks and self.job.checkpoints else None
        while node not in self.dead:
            if status := await self._ask(node, command, state, known):
                known = status.digest
                self.update(node, obeyed | {"node": status, "has_daemon": True})
            else:
                await asyncio.sleep(1)
                if known is None and self.world.loop.time() - began >= _DAEMON_SECONDS:
                    self.update(node, obeyed | {"has_daemon": False})

    async def _ask(self, node, command, state, known):
        async def answer():
            how = (command.launch, state, command.awaits_flush, known, command.has_spare)
            how += (True, command.failure) if command.nodes[:1] == (node,) else ()
            request = wire.Attend(self.job.id, str(self.launcher.run_number), *how)
            daemon.jobs.hear_of_step(await daemon.jobs.job(self.job.id, None), request)
            return await daemon.launchers.attend(await daemon.jobs.job(self.job.id, None), request)

        if (daemon := self.launcher.machines[node].daemon) is None or node in self.dead:
            return None
        return await _reply_of(daemon, answer())

    def lose(self):
        self.lost = "killed"
        self.changed.set()
        for task in self._asking.values():
            task.cancel()

    async def dismiss(self):
        self._clock.cancel()
        if self.lost is None:
            self.lose()
            await asyncio.gather(*(self._ask(node, self._command, LauncherState.GONE, None) for node in self.statuses))


class LocalFallback(Fallback):
    def __init__(self, machine, job, slurm):
        super().__init__(job.id, job.run, slurm)
        self._machine = machine

    async def tell_daemon(self, suspicion):
        async def answer():
            return await daemon.anomalies.suspect(await daemon.jobs.job(self._job, None), suspicion)

        reply = (daemon := self._machine.daemon) and await _reply_of(daemon, answer())
        return bool(reply and reply.is_requeued)


async def _reply_of(daemon, answer):
    asking = daemon.spawn(answer)
    try:
        await asyncio.wait([asking])
    finally:
        asking.cancel()
    is_refused = asking.cancelled() or isinstance(asking.exception(), SlurmRecoverError)
    return None if is_refused else asking.result()


class OwnersClient(Client):
    @call
    def requeue(self, record, only_if_running):
        if (job := self.controller.jobs[record.id]).state == "RUNNING":
            self.world.counts["requeues by a launcher"] += 1
            self.controller.requeue(job)
            self.controller.changed()
