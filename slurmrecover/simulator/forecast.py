"""Runs the same faults against each way of restarting, and sums them up."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from slurmrecover.config.schema import Config
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.rules.fault_trace import Trace
from slurmrecover.simulator import schedule
from slurmrecover.simulator.assumptions import DAY, HOUR, Assumptions
from slurmrecover.simulator.cluster import Cluster
from slurmrecover.simulator.job import Way, intervals

MONTH = 30 * DAY
_ENOUGH_FAULTS, _MAX_FAULTS, _SETTLED_REPAIRS = 1000, 200_000, 10
_MAX_BY_DEFAULT = 5000
_FEW_FAULTS, _UNSETTLED_REPAIRS = 100, 5
_SHARE_OF_WORK = {Way.STOCK: 0.04, Way.REQUEUE: 0.48, Way.IN_PLACE: 0.48}  # stock Slurm has no daemon to run
_COVERED = 0.999  # of the time, by the spares that are said to be needed


class Figures(Struct, frozen=True):
    effective_time: float
    lost: dict[str, float]  # shares of the time, by cause
    gpu_hours_lost: float  # in 30 days
    spares_needed: int
    snapshot_every: float
    persist_every: float
    counts: dict[str, int]


class Forecast(Struct, frozen=True):
    assumptions: Assumptions
    seconds: float
    ways: dict[Way, Figures]
    nodes_out: dict[Way, list[tuple[float, int]]]

    @property
    def is_short(self) -> bool:
        """Few faults are mostly chance, and the nodes under repair take a while to pile up."""
        faults = max(each.counts["faults"] for each in self.ways.values())
        return faults < _FEW_FAULTS or self.seconds < _UNSETTLED_REPAIRS * self.assumptions.repair


def forecast(
    given: Assumptions,
    config: Config,
    seconds: float | None = None,
    seed: int = 0,
    is_even: bool = False,
    trace: tuple[Trace, int] | None = None,
    advance: Callable[[float], object] = lambda share: None,
) -> Forecast:
    """`trace` comes with the size of its fleet. `advance` hears of each share of the work that is done."""
    if trace:  # each of its faults took a node out, which a hang does not
        given = replace(given, hangs=0.0)
    if given.hangs + given.lost_nodes > 1:
        raise SlurmRecoverError(
            f"--hangs ({given.hangs:g}) and --lost-nodes ({given.lost_nodes:g}) are shares of all faults; "
            "keep their sum at 1 or below."
        )
    for action in ("drain", "requeue"):
        if not getattr(config.actions, action):
            raise SlurmRecoverError(f"With this config no job is recovered; leave out actions.{action}.")
    chance = random.Random(seed)
    if trace:
        (outages, days), fleet = trace
        if not (outages and days):
            raise SlurmRecoverError("The trace has no fault after day 0; give a longer one.")
        given = replace(given, gpu_mtbf=days * DAY * fleet * given.gpus_per_node / len(outages))
        seconds = min(seconds or _default_seconds(given), days * DAY)
    seconds = seconds or _default_seconds(given)
    if seconds / given.mtbf > _MAX_FAULTS:
        raise SlurmRecoverError(f"That is over {_MAX_FAULTS:,} faults; give fewer --days.")
    found = (
        schedule.traced(given, seconds, *trace, chance) if trace else schedule.drawn(given, seconds, is_even, chance)
    )
    planned_faults, clusters = sorted(found), {way: Cluster(given, way, config) for way in Way}

    def counted(share: float) -> Iterator[schedule.PlannedFault]:
        for fault in planned_faults:
            yield fault
            advance(share / len(planned_faults))

    for way, cluster in clusters.items():
        cluster.run(counted(_SHARE_OF_WORK[way]), seconds)
    figures = {way: _figures(cluster, seconds) for way, cluster in clusters.items()}
    return Forecast(given, seconds, figures, {way: cluster.nodes_out for way, cluster in clusters.items()})


def _default_seconds(given: Assumptions) -> float:
    return min(max(_ENOUGH_FAULTS * given.mtbf, _SETTLED_REPAIRS * given.repair), _MAX_BY_DEFAULT * given.mtbf)


def _figures(cluster: Cluster, seconds: float) -> Figures:
    effective, every = cluster.job.progress / seconds, intervals(cluster.given, cluster.way)
    counts = ("faults", "interruptions", "resets", "reboots", "for_a_person", "over_budget")
    return Figures(
        effective_time=effective,
        lost={loss.value: spent / seconds for loss, spent in cluster.job.lost.items()},
        gpu_hours_lost=(1 - effective) * cluster.given.gpus * MONTH / HOUR,
        spares_needed=_spares_needed(cluster.nodes_out, seconds),
        snapshot_every=every.snapshot,
        persist_every=every.file,
        counts={name: cluster.counts[name] for name in counts},
    )


def _spares_needed(nodes_out: list[tuple[float, int]], seconds: float) -> int:
    spent = defaultdict[int, float](float)
    for (began, count), (ended, _) in pairwise([*nodes_out, (seconds, 0)]):
        spent[count] += ended - began
    uncovered = 0.0
    for count in sorted(spent, reverse=True):
        if (uncovered := uncovered + spent[count]) > (1 - _COVERED) * seconds:
            return count
    return 0
