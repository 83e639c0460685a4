"""Chooses the cores and the NIC for one rank, from the place of its GPU."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from slurmrecover.config import loader, schema
from slurmrecover.core.model.samples import Place
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.gpu import topology
from slurmrecover.node.gpu.inventory import gpus_in_pci_order
from slurmrecover.node.sysfs import read_cores
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire

_DAEMON_SECONDS = 2.0
_LOCAL_RANKS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


class Binding(NamedTuple):
    """Where one rank is to run."""

    places: tuple[Place, ...]  # of the GPUs that are this rank's
    cores: frozenset[int]  # none if it is left where it is
    problem: str = ""


def find_topology(config_file: Path | None = None) -> wire.Topology:
    """The daemon knows Slurm's numbers for the GPUs. Without it they are taken to be in PCI order."""
    with contextlib.suppress(SlurmRecoverError):
        if config_file is None:
            return client.ask(wire.AskTopology(), wire.Topology, _DAEMON_SECONDS)
    try:
        paths = (loader.load(config_file) if config_file else loader.load_if_readable()).paths
    except SlurmRecoverError:
        if config_file:
            raise
        paths = schema.Paths()
    gpus = gpus_in_pci_order(paths)
    return wire.Topology(topology.read(gpus, paths), gpus, paths.sysfs)


def choose(found: wire.Topology, environment: Mapping[str, str], allowed: Collection[int]) -> Binding:
    """Rank N of a node has the Nth visible GPU, or all if it is alone. Ranks share no core, if there are enough."""
    if not (visible := _visible(found, environment)):
        return Binding((), frozenset(), "it has no GPU with a known NUMA node")
    rank, ranks = _local_rank(environment)
    own = _share(visible, rank, ranks)
    if not (near := _usable(own, allowed)):
        is_known = any(place.cores for place in own)
        fix = "ask Slurm for them with --gres-flags=enforce-binding, and give srun --cpu-bind=none"
        return Binding(
            own,
            frozenset(),
            f"it is not allowed to use any core near its GPU; {fix}"
            if is_known
            else "sysfs lists no cores for its GPU",
        )
    sharers = [each for each in range(ranks) if _usable(_share(visible, each, ranks), allowed) == near]
    whole_cores = _with_siblings(near, Path(found.sysfs))
    if len(whole_cores) < len(sharers) or len(visible) == 1:  # the other tasks' GPUs are then hidden from this one
        return Binding(own, near)
    turn, count = sharers.index(rank), len(whole_cores)
    return Binding(
        own, frozenset().union(*whole_cores[turn * count // len(sharers) : (turn + 1) * count // len(sharers)])
    )


def variables(binding: Binding, environment: Mapping[str, str]) -> dict[str, str]:
    """NCCL finds the nearest NIC by itself, and needs the others for its rings."""
    nics = ",".join(dict.fromkeys(place.nic.replace("/", ":") for place in binding.places if place.nic))
    found = {"SLURMRECOVER_GPU": ",".join(place.uuid for place in binding.places), "SLURMRECOVER_NIC": nics}
    return {
        name: value
        for name, value in (found | {"UCX_NET_DEVICES": environment.get("UCX_NET_DEVICES", nics)}).items()
        if value
    }


def _visible(found: wire.Topology, environment: Mapping[str, str]) -> list[Place]:
    """Under cgroups, CUDA_VISIBLE_DEVICES counts from 0 among the job's own GPUs."""
    by_uuid = {place.uuid: place for place in found.places}
    by_index = {str(index): by_uuid[gpu.uuid] for gpu in found.gpus for index in gpu.indexes() if gpu.uuid in by_uuid}
    cuda = environment.get("CUDA_VISIBLE_DEVICES", environment.get("ROCR_VISIBLE_DEVICES"))
    words = [] if cuda is None else cuda.split(",")
    if words and all(word in by_uuid for word in words):
        return [by_uuid[word] for word in words]
    given = (environment.get("SLURM_STEP_GPUS") or environment.get("SLURM_JOB_GPUS") or "").split(",")
    if given == [""]:
        given = [] if "SLURM_JOB_ID" in environment and cuda is None else list(by_index)
    if cuda is not None and not set(words) <= set(given):
        by_place = {str(place): index for place, index in enumerate(given)}
        words = (
            [by_place[word] for word in words if word in by_place]
            if all(map(str.isdecimal, words)) or not cuda
            else given
        )
    return [by_index[index] for index in (given if cuda is None else words) if index in by_index]


def _local_rank(environment: Mapping[str, str]) -> tuple[int, int]:
    """This rank's number on its node, and how many are there."""

    def number(name: str) -> int:
        return int(text) if (text := environment.get(name, "")).isdecimal() and len(text) < 6 else 0

    for rank, ranks in _LOCAL_RANKS:
        if rank in environment:
            return number(rank), max(number(ranks), number(rank) + 1)
    spans = re.findall(r"([0-9]{1,5})(?:\(x([0-9]{1,6})\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in spans for _ in range(int(nodes or 1))]
    here = tasks[number("SLURM_NODEID")] if number("SLURM_NODEID") < len(tasks) else 1
    return number("SLURM_LOCALID"), max(here, number("SLURM_LOCALID") + 1)


def _share(visible: Sequence[Place], rank: int, ranks: int) -> tuple[Place, ...]:
    """A single task, such as torchrun, has them all."""
    return tuple(visible) if ranks == 1 else (visible[rank % len(visible)],)


def _usable(places: Sequence[Place], allowed: Collection[int]) -> frozenset[int]:
    near = {core for place in places for core in place.cores}.intersection(allowed)
    busy = {core for place in places if not place.has_interrupts_everywhere for core in place.interrupt_cores}
    return frozenset(near - busy or near)


def _with_siblings(threads: frozenset[int], sysfs: Path) -> list[frozenset[int]]:
    pages = {each: sysfs / f"devices/system/cpu/cpu{each}/topology/thread_siblings_list" for each in threads}
    return sorted({read_cores(page) & threads | {each} for each, page in pages.items()}, key=min)
