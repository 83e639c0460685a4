"""One daemon's way to the controller. Calls take time, can be lost, and are judged as they take effect."""

import asyncio
import functools

from slurmrecover.core.model.job_history import read_history
from slurmrecover.core.model.slurm import (
    TOP_PRIORITY,
    Forecast,
    NodeGroup,
    NodeRecord,
    OutputFiles,
    Reservation,
    RunLimits,
    Slurmd,
)
from slurmrecover.slurm.errors import SlurmError, SlurmUnavailableError
from slurmrecover.slurm.hostlist import compress, expand

from .controller import GPUS, PRIORITY


def call(effect):
    """The request can arrive after its sender has died, and the reply can be lost."""

    @functools.wraps(effect)
    async def send(self, *arguments, **more):
        world, reply, caller = self.world, self.world.loop.create_future(), asyncio.current_task()

        def answer(settle, value):
            if not reply.done():
                settle(value)

        def arrive():
            self.caller = caller
            try:
                if not self.controller.up:
                    raise SlurmUnavailableError("the controller is down.")
                outcome = reply.set_result, effect(self, *arguments, **more)
                if world.chance.random() < world.lost_replies:
                    raise SlurmUnavailableError("the reply was lost.")
            except SlurmError as error:
                outcome = reply.set_exception, error
            world.loop.call_later(world.latency(), answer, *outcome)

        self.daemon.must_live()
        world.loop.call_later(world.latency(), arrive)
        result = await reply
        self.daemon.must_live()
        return result

    return send


def change(effect):
    @call
    @functools.wraps(effect)
    def logged(self, *arguments, **more):
        shown = [getattr(each, "id", each) for each in arguments]
        self.world.log(f"{self.name}: {effect.__name__} {str(shown)[:110]}")
        self.world.require(self.world.mode == "act", "observe", f"{effect.__name__} in observe mode")
        result = effect(self, *arguments, **more)
        self.controller.changed()
        self.world.maybe_crash_after(self.daemon)
        return result

    return logged


class Client:
    def __init__(self, daemon):
        self.daemon, self.world, self.name = daemon, daemon.world, daemon.machine.name
        self.controller = self.world.controller
        self.caller, self._looks = None, {}

    @property
    def _saw_node_at(self):
        """A change is judged by the last look of its own task."""
        return self._looks.get(self.caller, -1.0)

    def _touch_node(self):
        """Slurm cannot compare and set. So an admin who acts between our look and our very next call is overruled."""
        node, world = self.controller.nodes[self.name], self.world
        is_next_call = world.loop.time() - self._saw_node_at <= 4 * world.longest_latency
        is_race = is_next_call and node.changed_by_admin_at > self._saw_node_at
        is_slurms = node.reason in ("Not responding", "Node unexpectedly rebooted")
        if node.out and not node.ours and is_slurms and world.config.actions.return_rebooted:
            world.counts["rebooted nodes taken over"] += 1
            return node, True
        if node.reason in self.daemon.machine.released_reasons:
            return node, True
        if node.out and not node.ours:
            world.counts["admin's drains that came between a look and its call"] += is_race
            world.require(is_race, "foreign drain", f"{self.name} changed the drain {node.reason!r}")
        return node, is_race

    async def release(self):
        return self.world.release

    @call
    def node(self, name):
        node, jobs = self.controller.nodes[name], self.controller.jobs_on(name)
        self._looks[self.caller] = self.world.loop.time() if name == self.name else self._saw_node_at
        in_use = sum(len(job.holding[name]) for job in jobs if not job.completing)
        use = (not jobs, any(job.completing for job in jobs), GPUS, in_use)
        return NodeRecord(node.out, node.reason, ("gpu",), node.rebooting, 1, *use, comment=node.comment)

    async def controller_start(self):
        return None

    async def slurmd_start(self, name):
        return None

    boot_time = slurmd_start

    @call
    def nodes(self):
        self.world.counts["lists of all nodes"] += 1
        return [NodeGroup((node.name,), True, node.out, node.reason) for node in self.controller.nodes.values()]

    @change
    def drain(self, name, reason):
        node, is_race = self._touch_node()
        was_ours, node.drained, node.reason = node.ours, True, reason
        self.world.counts["drains"] += not was_ours
        is_dead = self.daemon.found_dead_at > self.world.loop.time() - 4 * self.world.longest_latency
        self.world.excused_drains |= {name} if (is_race or is_dead) and not was_ours else set()
        ours = {each.name for each in self.controller.nodes.values() if each.ours}
        is_within = len(ours - self.world.excused_drains) <= self.world.config.budgets.drains
        self.world.require(is_within, "budget", f"{sorted(ours)} are drained")

    @change
    def set_node_comment(self, name, text):
        self.controller.nodes[name].comment = text

    @change
    def resume(self, name):
        node, _ = self._touch_node()
        self.daemon.machine.judge_return(self._saw_node_at)
        self.controller.resume(node)

    @call
    def slurmds(self, names):
        nodes = (self.controller.nodes[name] for name in names)
        ending = {name for job in self.controller.jobs.values() if job.completing for name in job.holding}
        return [
            Slurmd(each.name, "", 0, each.responding, each.name in ending, each.down, each.reason) for each in nodes
        ]

    async def unanswering(self, names):
        def silent():
            return {name for name in names if not self.world.machines[name].answers_peers and name != self.name}

        await self.slurmds(names)
        if at_first := silent():
            await asyncio.sleep(3)
        return sorted(at_first & silent())

    async def answering(self, slurmds):
        return [each.node for each in slurmds if self.world.machines[each.node].answers_peers]

    @change
    def request_registration(self, name):
        self.world.counts["registrations requested"] += 1

    async def has_registered(self, name):
        return (await self.slurmds([name]))[0].is_responding and self.world.machines[name].is_registered

    @change
    def mark_not_responding(self, names):
        for name in names:
            self.controller.nodes[name].responding = False
            # Slurm cannot compare and set, so a job can end between our look and this call.
            if not any(job.state == "RUNNING" for job in self.controller.jobs_on(name)):
                self.world.marked_too_late.add(name)

    def _set_dead_node_down(self, node, reason):
        world, machine = self.world, self.world.machines[node.name]
        is_race = world.loop.time() - machine.registered_at <= 4 * world.longest_latency
        is_race |= node.name in world.marked_too_late and world.longest_latency > 1
        world.require(not machine.is_registered or is_race, "healthy node", f"{self.name} set {node.name} down")
        world.counts["dead nodes set down"] += 1
        for job in self.controller.jobs_on(node.name):
            world.require(job.state != "RUNNING", "harm", f"setting {node.name} down killed job {job.id}")
            is_lost = world.release < (24, 11) and job.state == "PENDING" and list(job.holding) == [node.name]
            world.require(not (is_lost and world.calm), "harm", f"setting {node.name} down lost job {job.id}")
        self.controller.set_down(node, reason)

    @change
    def set_down(self, name, reason):
        if name != self.name:
            self._set_dead_node_down(self.controller.nodes[name], reason)
            return
        node, is_race = self._touch_node()
        running = [job.id for job in self.controller.jobs_on(name) if job.state == "RUNNING"]
        self.world.require(is_race or not running, "harm", f"setting {name} down killed {running}")
        self.world.require(self.world.release >= (24, 11), "harm", f"setting {name} down lost a job")
        self.world.counts["nodes set down"] += 1
        self.controller.set_down(node, reason)

    @change
    def reboot(self, name):
        node, _ = self._touch_node()
        node.rebooting, node.reason = True, node.reason or "reboot requested"

    @change
    def cancel_reboot(self, name):
        node = self.controller.nodes[name]
        node.rebooting &= node.reboot_issued

    @call
    def forecast(self, partition, reservation, demands, required, excluded, delay, owner):
        controller, gpus = self.controller, int(demands.options[0])
        usable = (name for name, node in controller.nodes.items() if not node.out and name not in excluded)
        fitting = tuple(name for name in usable if len(controller.free_gpus(name)) >= gpus)
        return Forecast(fitting[: demands.nodes], True) if len(fitting) >= demands.nodes else None

    async def block_of(self, node):
        return ""

    @call
    def state_of(self, record):
        return self.controller.jobs[record.id].record()

    @call
    def limits_of(self, record):
        job = self.controller.jobs[record.id]
        left = job.limit and job.started_at + job.limit - self.world.loop.time()
        return job.record(), RunLimits(job.limit, left, status=int(job.step_failed))

    @call
    def dependents(self, record):
        return []

    @call
    def job(self, name):
        return self.controller.jobs[int(name)].record()

    @call
    def jobs_on(self, node):
        return [job.record() for name in expand(node) for job in self.controller.jobs_on(name)]

    @call
    def placement(self, record, node):
        job = self.controller.jobs[record.id]
        return (job.nodes, job.holding[node]) if node in job.holding else None

    @call
    def allocation(self, record, nodes, gpus):
        return self.controller.jobs[record.id].allocation(nodes, gpus if record.running else None)

    @call
    def steps(self, record):
        job = self.controller.jobs[record.id]
        return (f"{job.id}.0",) if job.step_alive else ()

    @call
    def output_files(self, record):
        return OutputFiles(record.uid, (), gid=record.id)  # so that the host knows whose they are

    async def local_pids(self, record, node, step=""):
        return [1] if step else []

    @change
    def signal(self, record, name, batch_shell, receipt):
        if receipt not in self.daemon.machine.receipts:
            self.daemon.machine.receipts.add(receipt)
            job = self.controller.jobs[record.id]
            self.world.loop.call_later(self.world.chance.uniform(0, 40), self.controller.step_dies, job, job.run)

    @change
    def tell(self, record, text):
        pass

    @change
    def kill_steps(self, steps):
        for job in (self.controller.jobs[int(step.partition(".")[0])] for step in steps):
            if job.step_alive:
                self.daemon.machine.judge_stop(job)
                self.controller.step_dies(job, job.run)

    @change
    def requeue(self, record, only_if_running):
        job = self.controller.jobs[record.id]
        if job.state == "PENDING" or (only_if_running and job.state != "RUNNING"):
            return
        self.world.require(job.requeueable, "consent", f"asked to requeue job {job.id}, which forbids it")
        self.world.require(not job.cancelled, "cancel", f"{self.name} revived job {job.id}")
        self.daemon.machine.judge_stop(job)
        self.world.judge_restart(job)
        self.controller.requeue(job)

    @change
    def hold(self, record):
        self.world.counts["jobs held"] += 1
        self.controller.jobs[record.id].priority = 0

    @change
    def set_admin_comment(self, record, text):
        if (job := self.controller.jobs[record.id]).state in ("PENDING", "RUNNING"):
            job.admin_comment = text

    @change
    def make_eligible(self, record, excluded, boost, admin_comment):
        job = self.controller.jobs[record.id]
        if job.state != "PENDING":
            raise SlurmError("the job is no longer pending.")
        is_rerun = any(each.is_rerun for each in read_history(admin_comment) if each.key == (job.run, True, 0, ""))
        is_new_boost = boost and job.priority != TOP_PRIORITY
        self.world.require(not (is_rerun and is_new_boost and self.world.calm), "queue", f"job {job.id} was boosted")
        job.eligible_at, job.admin_comment = 0.0, admin_comment
        job.excluded = job.excluded if excluded is None else tuple(excluded)
        job.priority = TOP_PRIORITY if boost else job.priority

    @call
    def excluded(self, record):
        return list(self.controller.jobs[record.id].excluded)

    @change
    def set_excluded(self, record, excluded):
        if (job := self.controller.jobs[record.id]).state == "PENDING":
            job.excluded = tuple(excluded)

    @change
    def restore_priority(self, record, nice):
        self.controller.jobs[record.id].priority = PRIORITY

    @call
    def reservations(self):
        return {name: Reservation(compress(nodes)) for name, nodes in self.controller.reservations().items()}

    @change
    def reserve(self, name, nodes, minutes, as_maintenance=False):
        if is_new := name not in self.controller.reservations():
            self.controller.reserve(name, nodes, 60 * minutes)
        return is_new

    @change
    def extend_reservation(self, name, minutes):
        if (nodes := self.controller.reservations().get(name)) is not None:
            self.controller.reserve(name, nodes, 60 * minutes)

    @change
    def delete_reservation(self, name):
        self.controller.unreserve(name)


class DeadError(asyncio.CancelledError):
    """A killed daemon's tasks get no further, not even through their clean-up."""
