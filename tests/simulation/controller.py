"""Slurm's controller, with the behaviour that matters to a recovery: requeues, COMPLETING, drains, reservations."""

from dataclasses import dataclass, field

from slurmrecover.core.model.slurm import REASON_PREFIX, Allocation, Demands, JobRecord, Resources

EPOCH = 1.7e9
GPUS = 2
REQUEUE_DELAY = 121
PRIORITY = 1000
RETRIES, CONTINUATIONS = 4, 2


@dataclass
class Job:
    id: int
    width: int
    gpus: int
    seconds: float
    requeueable: bool
    comment: str
    checkpoints: bool
    exits_with_zero: bool  # when its step dies
    spares: int | None = None  # None without a launcher
    expedited: bool = False
    launcher: object = None
    state: str = "PENDING"
    reason: str = "None"
    restarts: int = 0
    priority: int = PRIORITY
    eligible_at: float = 0.0
    started_at: float = 0.0
    admin_comment: str = ""
    excluded: tuple = ()
    step_alive: bool = False
    step_failed: bool = False
    run: int = -1  # the restart count of the run that has, or last had, nodes
    nodes: tuple = ()
    holding: dict = field(default_factory=dict)  # the GPUs of each node that it has not left
    cancelled: bool = False
    held_by_admin: bool = False
    limit: float | None = None  # of each run, in seconds
    bad_step: int | None = None  # at which its last error came

    @property
    def completing(self):
        return self.state != "RUNNING" and bool(self.holding)

    def record(self):
        state = "COMPLETING" if self.completing else self.state
        nodes = ",".join(self.holding or (() if self.state == "PENDING" else self.nodes))
        facts = (self.requeueable, True, self.step_failed, self.priority, 0, float(int(EPOCH + self.started_at)))
        names, comments = (self.id, str(self.id), ""), (self.comment, self.admin_comment)
        where = (state, self.reason, self.restarts, 1000, "gpu", nodes)
        return JobRecord(*names, *where, *facts, *comments, batch_host=next(iter(self.holding), ""))

    def allocation(self, nodes, gpus):
        demands = Demands((str(self.gpus),), nodes=self.width)
        return Allocation(nodes, gpus, Resources({"": self.gpus}), (), self.excluded, self.expedited, demands)


@dataclass
class Node:
    name: str
    drained: bool = False
    down: bool = False
    rebooting: bool = False
    reboot_issued: bool = False
    reason: str = ""
    comment: str = ""
    responding: bool = True
    changed_by_admin_at: float = -1.0

    @property
    def out(self):
        return self.drained or self.down or self.rebooting

    @property
    def ours(self):
        return self.out and self.reason.startswith(REASON_PREFIX)


class Controller:
    def __init__(self, world, names):
        self.world, self.loop = world, world.loop
        self.nodes = {name: Node(name) for name in names}
        self.jobs = {}
        self.up = True
        self._reservations = {}
        self._pass_is_due = False

    def reservations(self):
        now = self.loop.time()
        self._reservations = {name: each for name, each in self._reservations.items() if each[1] > now}
        return {name: nodes for name, (nodes, _) in self._reservations.items()}

    def reserve(self, name, nodes, seconds):
        self._reservations[name] = nodes, self.loop.time() + seconds
        if nodes:
            self.loop.call_later(seconds + 1, self.changed)

    def unreserve(self, name):
        self._reservations.pop(name, None)

    def jobs_on(self, node):
        return [job for job in self.jobs.values() if node in job.holding]

    def free_gpus(self, node):
        return sorted(set(range(GPUS)).difference(*(job.holding[node] for job in self.jobs_on(node))))

    def changed(self):
        if not self._pass_is_due:
            self._pass_is_due = True
            self.loop.call_later(self.world.chance.choice([0.001, 0.05, 3]), self._schedule)

    def _schedule(self):
        self._pass_is_due = False
        if not self.up:
            return
        reserved = {node for nodes in self.reservations().values() for node in nodes}
        for node in self.nodes.values():
            if node.rebooting and not node.reboot_issued and not self.jobs_on(node.name):
                node.down = node.reboot_issued = True
                self.world.machines[node.name].reboot(asked_for=True)
        for job in sorted(self.jobs.values(), key=lambda job: -job.priority):
            if job.state == "PENDING" and not job.holding and job.priority and job.eligible_at <= self.loop.time():
                usable = (node.name for node in self.nodes.values() if not node.out)
                fitting = [name for name in usable if name not in (*reserved, *job.excluded) and self._fits(job, name)]
                if len(fitting) >= job.width:
                    self._start(job, fitting[: job.width])

    def _fits(self, job, node):
        return self.world.machines[node].powered and len(self.free_gpus(node)) >= job.gpus

    def _start(self, job, nodes):
        job.holding = {node: frozenset(self.free_gpus(node)[: job.gpus]) for node in nodes}
        job.state, job.reason, job.nodes, job.run = "RUNNING", "None", tuple(nodes), job.restarts
        job.started_at, job.step_alive, job.step_failed = self.loop.time(), True, False
        self.world.log(f"job {job.id} starts run {job.run} on {job.holding}")
        if job.spares is None:
            self.loop.call_later(job.seconds, self.script_exits, job, job.run, "COMPLETED")
        if job.limit:
            self.loop.call_later(job.limit + 15, self.time_out, job, job.run)
        for node in nodes:
            self.world.machines[node].launch(job)
        job.launcher = None if job.spares is None else self.world.start_launcher(job)

    def step_dies(self, job, run):
        if job.run == run and job.state == "RUNNING" and job.step_alive:
            job.step_alive, job.step_failed = False, True
            if job.launcher:
                job.launcher.kill_steps()
                return
            ending = "COMPLETED" if job.exits_with_zero else "FAILED"
            self.loop.call_later(self.world.chance.choice([0.005, 0.05, 1]), self.script_exits, job, run, ending)

    def script_exits(self, job, run, state):
        if not self.up:
            self.loop.call_later(5, self.script_exits, job, run, state)
        elif job.run == run and job.state == "RUNNING":
            job.reason = "NonZeroExitCode" if state == "FAILED" else "None"
            self._end(job, state)

    def time_out(self, job, run):
        if not self.up:
            self.loop.call_later(5, self.time_out, job, run)
        elif job.run == run and job.state == "RUNNING":
            job.reason = "TimeLimit"
            self._end(job, "TIMEOUT")

    def _end(self, job, state):
        self.world.log(f"job {job.id} ends run {job.run}: {state}")
        job.state, job.step_alive = state, False
        if job.launcher:
            job.launcher.slurm_ends_the_job()
        for node in list(job.holding):
            self.world.machines[node].terminate(job)
            self.loop.call_later(0.1 if self.world.machines[node].powered else 20, self._note_answer, node)

    def _note_answer(self, node):
        self.nodes[node].responding = self.world.machines[node].powered

    def leave(self, job, run, node):
        if not self.up:
            self.loop.call_later(5, self.leave, job, run, node)
        elif job.run == run and job.holding.pop(node, None) is not None:
            self.changed()

    def cancel(self, job):
        """One of a job that has ended leaves no trace."""
        if job.state in ("PENDING", "RUNNING"):
            job.cancelled, job.reason = True, "None"
            self._end(job, "CANCELLED") if job.state == "RUNNING" else setattr(job, "state", "CANCELLED")

    def requeue(self, job):
        was_running, job.state = job.state == "RUNNING", "PENDING"
        job.restarts += 1
        job.eligible_at = self.loop.time() + REQUEUE_DELAY
        self.loop.call_later(REQUEUE_DELAY, self.changed)
        if was_running:
            self._end(job, "PENDING")

    def set_down(self, node, reason):
        node.down, node.reason = True, reason
        for job in self.jobs_on(node.name):
            if job.state == "RUNNING":
                self.requeue(job) if job.requeueable else self._end(job, "NODE_FAIL")
            job.holding.pop(node.name, None)
        self.changed()

    def resume(self, node):
        node.drained = node.down = node.rebooting = node.reboot_issued = False
        node.reason = ""
        self.changed()
