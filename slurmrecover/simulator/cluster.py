"""The job's nodes and their spares, and what Slurm does by itself."""

import math
from collections import Counter
from collections.abc import Iterable

import simpy

from slurmrecover.config.schema import Config
from slurmrecover.core.repair.budget import limit_for
from slurmrecover.rules.book import Rulebook
from slurmrecover.simulator.assumptions import Assumptions
from slurmrecover.simulator.job import Job, Loss, Process, Way
from slurmrecover.simulator.node import Node
from slurmrecover.simulator.schedule import HANG, LOST_NODE, PlannedFault


class Cluster:
    def __init__(self, given: Assumptions, way: Way, config: Config) -> None:
        self.clock = simpy.Environment()
        self.given, self.way, self.config, self.rules = given, way, config, Rulebook(config.rules)
        self.job = Job(self.clock, given, way)
        self.counts = Counter[str]()
        self.nodes_out: list[tuple[float, int]] = [(0.0, 0)]  # at each change
        self.drained: set[Node] = set()
        budgets = config.budgets
        self.drain_limit = limit_for(given.nodes + (given.spares or 0), budgets.drains, budgets.drain_percent)
        self._changed = self.clock.event()
        self._members: dict[int, Node] = {}  # those that have had a fault; the others need no object
        self._awaiting_room: dict[simpy.Event, None] = {}
        self._vacant: list[int] = []
        self._repaired: list[Node] = []
        self._unused = math.inf if given.spares is None else given.spares

    @property
    def is_whole(self) -> bool:
        return not self._vacant

    def run(self, planned_faults: Iterable[PlannedFault], seconds: float) -> None:
        self.job.start()
        self.clock.process(self._strike(planned_faults))
        self.clock.run(seconds)
        self.job.finish()

    def change(self) -> simpy.Event:
        return self._changed

    def room_to_drain(self) -> simpy.Event:
        self._awaiting_room[room := self.clock.event()] = None
        return room

    def stop_waiting(self, room: simpy.Event) -> None:
        self._awaiting_room.pop(room, None)

    def take_out(self, node: Node) -> None:
        if self._members.get(node.place) is node:
            del self._members[node.place]
            self._vacant.append(node.place)
            self._note_change(+1)

    def give_back(self, node: Node) -> None:
        self.drained.discard(node)
        if self._awaiting_room and len(self.drained) < self.drain_limit:
            self.stop_waiting(first := next(iter(self._awaiting_room)))
            first.succeed()
        self._repaired.append(node)
        self._note_change(-1)

    def relaunch(self, latency: float, flush: float = 0.0) -> Process:
        self.job.begin(Loss.NO_SPARE)
        while not self.is_whole:
            self.job.drop_standby()  # the node that it waits for has none
            yield self.change()
            self.job.begin(Loss.NO_SPARE)
        self.job.begin(Loss.RESTART)
        yield self.clock.timeout(latency)
        if self.is_whole:
            self.job.start(flush)
        else:
            yield from self.relaunch(0.0, flush)

    def _note_change(self, more_out: int) -> None:
        while self._vacant and (self._repaired or self._unused):
            place = self._vacant.pop()
            if self._repaired:
                (node := self._repaired.pop(0)).place = place
                self._members[place] = node
            else:
                self._unused -= 1
        self.nodes_out.append((self.clock.now, self.nodes_out[-1][1] + more_out))
        changed, self._changed = self._changed, self.clock.event()
        changed.succeed()

    def _strike(self, planned_faults: Iterable[PlannedFault]) -> Process:
        for due in planned_faults:
            yield self.clock.timeout(max(0.0, due.at - self.clock.now))
            was_running = self.job.is_running
            node = self._members.get(due.place) or Node(self, due.place)
            if due.place in self._vacant or node.is_busy or (due.kind == HANG and not was_running):
                continue
            self._members[due.place] = node
            self.counts["faults"] += 1
            if was_running:
                self.counts["interruptions"] += 1
                self.job.stop(self._seconds_until_a_snapshot_counts(due))
            if self.way is Way.STOCK or due.kind == LOST_NODE:
                self._do_without_a_daemon(node, due, was_running)
            else:
                self.clock.process(node.suffer(due, was_running))

    def _seconds_until_a_snapshot_counts(self, due: PlannedFault) -> float:
        if self.way is Way.STOCK:
            return 0.0
        needs_copy = due.kind == LOST_NODE and self.given.copies > 0
        return self.config.jobs.poison_margin + self.given.transfer * needs_copy

    def _do_without_a_daemon(self, node: Node, due: PlannedFault, was_running: bool) -> None:
        """Stock Slurm is granted a health check that takes a bad node out at once."""
        if self.way is Way.STOCK:
            self.job.lose_snapshots()
        else:
            self.job.lose_node(node.place)
        if due.kind != HANG:
            self.take_out(node)
            self.clock.process(node.await_a_person(due.repair))
        if was_running:
            self.clock.process(self._restart_unaided(due))

    def _restart_unaided(self, due: PlannedFault) -> Process:
        given = self.given
        stock_notice = {HANG: given.stock_hang_notice, LOST_NODE: given.slurmd_timeout}.get(due.kind, 0.0)
        notice, latency = {
            Way.STOCK: (stock_notice, given.stock_requeue),
            Way.REQUEUE: (given.hang_notice, given.dead_node_requeue),
            Way.IN_PLACE: (given.hang_notice, given.in_place),
        }[self.way]
        yield self.clock.timeout(notice)
        if self.way is Way.REQUEUE:  # the peer's keeper writes its copy while the job is requeued
            self.job.note_flush()
        yield from self.relaunch(latency)
