"""Gets this node's health from its daemon, or looks for itself where there is none."""

import contextlib
from pathlib import Path

from slurmrecover.config import loader, schema
from slurmrecover.core.health import golden, report
from slurmrecover.core.health.monitor import Monitor
from slurmrecover.core.health.trends import Trends
from slurmrecover.core.model.faults import Gpu
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.state import NodeState
from slurmrecover.node.gpu.inventory import gpus_in_pci_order
from slurmrecover.node.gpu.nvml import GpuError, GpuLostError, Nvml
from slurmrecover.node.sampler import Sampler
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.system import event_loop

_DAEMON_SECONDS = 50.0  # Slurm ends a HealthCheckProgram after 60


def ask(config_file: Path | None, afresh: bool) -> report.Report:
    """With a config of its own, it never asks the daemon."""
    with contextlib.suppress(client.NoDaemonError):
        if config_file is None:
            return client.ask(wire.AskHealth(afresh), report.Report, _DAEMON_SECONDS)
    found = event_loop.run(_look(loader.load(config_file) if config_file else loader.load_if_readable()))
    if found.gpus:
        found.problems.append("Checked without the daemon, so this is a single sample, without the node's history.")
    return found


async def _look(settings: schema.Config) -> report.Report:
    gpus, node = gpus_in_pci_order(settings.paths), settings.slurm.node_name
    sampler, monitor = Sampler(loader.Settings(settings), gpus), Monitor(Trends(), "")
    sample = await sampler.take(*await _read(gpus, settings.gpus.read_timeout), allocated=None, afresh=True)
    monitor.tracker.see(sample, 0.0)
    kind = golden.kind_of(sampler.goldens.kinds, node, sample)
    situation = monitor.situation(sample, NodeState(), sampler.goldens.kinds.get(kind or ""), sampler.places)
    found = report.build(node, situation, settings.weights, settings.health.wary_at, settings.paths.golden, kind)
    found.problems += filter(None, [sampler.goldens.problem])
    return found


async def _read(gpus: tuple[Gpu, ...], timeout: float) -> tuple[dict[str, Reading], set[str]]:
    nvml, readings, lost = Nvml(lambda _: None, timeout), {}, set()
    try:
        for gpu in (gpu for gpu in gpus if not gpu.amd and not nvml.unanswered):
            try:
                readings[gpu.pci] = await nvml.read(gpu.uuid)
            except GpuError as error:
                lost |= {gpu.pci} if isinstance(error, GpuLostError) else set()
    finally:
        await nvml.stop()
    return readings, lost
