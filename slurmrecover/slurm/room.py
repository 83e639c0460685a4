"""Asks Slurm's scheduler whether a job could start again, since only it knows of blocks, constraints and preemption."""

import re
import time
from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from slurmrecover.core.model.slurm import Allocation, Demands, Forecast, JobRecord, Reservation, is_fence, is_ours
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.hostlist import compress, expand
from slurmrecover.system.text import local_time

# The scheduler goes by the reservations at a job's begin time, so one that begins after the fence's lease ignores it.
FENCE_MINUTES = 2
_PAST_THE_FENCE = 60 * FENCE_MINUTES + 5
_YEAR = 365 * 86400.0  # what Slurm takes a job without a time limit to last
_MAX_LOOKS = 8


class Room:
    """For one run of one job. `reservations` are the cluster's, and `fence` is this run's own."""

    def __init__(
        self,
        slurm: SlurmCommands,
        job: JobRecord,
        allocation: Allocation,
        reservations: Mapping[str, Reservation],
        fence: str = "",
    ) -> None:
        self._slurm, self._job, self._allocation = slurm, job, allocation
        self._demands = allocation.demands
        self._fenced = [n for name, it in reservations.items() if is_fence(name) and name != fence for n in _nodes(it)]
        self._sites = {name: it for name, it in reservations.items() if not is_ours(name) and name != job.reservation}

    async def nodes_after_requeue(self, excluded: Collection[str]) -> tuple[str, ...]:
        """Where the job, which has left its nodes, would start if its fence were lifted now. Or nothing."""
        own, required = self._allocation.nodes, self._allocation.required
        if not set(excluded).isdisjoint(required):
            return ()
        others = [node for node in self._fenced if node not in own]
        excluded = [*excluded, *others, *own[self._demands.nodes :]]
        nodes = await self._free_nodes(self._demands, compress(required), excluded, _PAST_THE_FENCE)
        if nodes and "*" in self._demands.constraint:  # the scheduler's test ignores counts, as in [a*1&b*1]
            gone, new = set(own).difference(nodes), set(nodes).difference(own)
            if len(new) > _MAX_LOOKS or await self._named_features(gone) - await self._named_features(new):
                return ()
        return nodes

    async def spare_for(self, node: str, excluded: Collection[str]) -> tuple[str, ...]:
        """A node that could take this one's place in the job, which still runs. Or nothing."""
        if node in self._allocation.required or self.obstacle():
            return ()
        demands, taken = replace(self._demands, nodes=1, segment=0), {*excluded, *self._allocation.nodes, *self._fenced}
        if re.search(r"[\[*]", demands.constraint):  # it ties the nodes to each other, as [rack1|rack2] does
            demands = replace(demands, constraint="&".join(sorted(await self._named_features([node]))))
        block = expand(await self._slurm.block_of(node)) if len(self._allocation.nodes) > 1 else []
        if block and not (block := [each for each in block if each not in taken]):
            return ()
        return await self._free_nodes(demands, compress(block), sorted(taken), 0)

    def obstacle(self, nodes: Collection[str] = ()) -> str:
        """Why it could not start again on its own nodes, or on these. A requeued job needs its whole time limit."""
        now, limit = time.time(), self._demands.time_limit
        if too_late := deadline_obstacle(self._demands):
            return too_late
        wanted = set(nodes or self._allocation.nodes)
        for name, each in self._sites.items():
            meets = each.starts_wall < now + (limit or _YEAR) and each.ends_wall > now
            if meets and not wanted.isdisjoint(_nodes(each)):
                return f"a new run would have to wait for the reservation {name}, until {local_time(each.ends_wall)}"
        return ""

    async def _named_features(self, nodes: Collection[str]) -> Counter[str]:
        named = set(re.findall(r"[\w.-]+", self._demands.constraint))
        return Counter([each for node in nodes for each in (await self._slurm.node(node)).features & named])

    async def _free_nodes(self, demands: Demands, required: str, excluded: list[str], delay: int) -> tuple[str, ...]:
        """One partition at a time, since Slurm answers for the first in which the job could ever run."""
        job = self._job
        for partition in job.partition.split(","):
            question = (partition, job.reservation, demands, required, excluded, delay)
            forecast = await self._slurm.forecast(*question, None if job.gid is None else (job.uid, job.gid))
            if nodes := await self._if_free(forecast):
                return nodes
        return ()

    async def _if_free(self, forecast: Forecast | None) -> tuple[str, ...]:
        """Slurm adds the waiting jobs of no lower priority to the time, so a late start may still be on free nodes."""
        if forecast is None or forecast.is_on_time:
            return forecast.nodes if forecast else ()
        new = set(forecast.nodes).difference(self._allocation.nodes)
        if len(new) > _MAX_LOOKS or self.obstacle(forecast.nodes):
            return ()
        for node in sorted(new):
            if not (await self._slurm.node(node)).is_idle:
                return ()
        return forecast.nodes


def deadline_obstacle(demands: Demands) -> str:
    limit, deadline = demands.time_limit, demands.deadline_wall
    return "a new run would not end by its deadline" if limit and deadline and time.time() + limit > deadline else ""


def _nodes(reservation: Reservation) -> list[str]:
    return expand(reservation.node_list)
