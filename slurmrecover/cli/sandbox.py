import math
import shlex
import sys
from pathlib import Path
from typing import Any, get_args

import click

from slurmrecover.config import loader
from slurmrecover.sandbox.cluster import Sandbox
from slurmrecover.sandbox.layout import machine_settings
from slurmrecover.sandbox.plan import HOLDERS, Plan
from slurmrecover.sandbox.programs import RELEASES, find_programs
from slurmrecover.sandbox.simulated.faults import AILMENTS, FAULTS, messages_in
from slurmrecover.sandbox.simulated.gpu import Cure, Generation
from slurmrecover.sandbox.simulated.servers import SERVERS

_NAMES = [*FAULTS, *AILMENTS]
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_folder = click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
_release = click.option(
    "--slurm", "slurm_release", type=click.Choice(list(RELEASES)), help="Download and run this Slurm release."
)


@click.group()
def sandbox() -> None:
    """Run a private, real Slurm cluster with simulated GPUs."""


@sandbox.command()
@_release
def prepare(slurm_release: str | None) -> None:
    """Find or download Slurm and munge now, rather than at the first `up`."""
    click.echo(f"The sandbox will run {find_programs(slurm_release or '').paths['slurmctld']}")


@sandbox.command()
@_folder
@click.option("--nodes", default=4, show_default=True, type=click.IntRange(1, 64), help="The number of nodes.")
@click.option(
    "--server",
    type=click.Choice(list(SERVERS)),
    help="Simulate this server model, with its services and NVLink fabric.",
)
@click.option("--gpus", type=click.IntRange(1, 16), help="GPUs per node. By default 4, or as many as --server has.")
@click.option("--mig", default=0, type=click.IntRange(0, 7), help="Split each GPU into this many MIG instances.")
@click.option("--shards", default=0, type=click.IntRange(0, 16), help="Split each GPU into this many GRES shards.")
@click.option("--amd", is_flag=True, help="Give the nodes AMD GPUs.")
@click.option(
    "--generation",
    default="hopper",
    show_default=True,
    type=click.Choice(get_args(Generation)),
    help="The GPUs' architecture.",
)
@click.option(
    "--holder",
    "holders",
    multiple=True,
    type=click.Choice(HOLDERS),
    help="Add a service or module that keeps the GPUs open.",
)
@click.option("--config", "config_file", type=_FILE, help="The config file for every node's daemon.")
@click.option("--slurm-conf", multiple=True, metavar="LINE", help="A line to add to slurm.conf.")
@click.option(
    "--reset-seconds", default=2.0, show_default=True, type=click.FloatRange(0), help="How long a GPU reset takes."
)
@_release
@click.option(
    "--listed-nodes",
    default=0,
    type=click.IntRange(0, 65000),
    help="Define this many extra, powered-down nodes in Slurm.",
)
@click.option(
    "--partitions",
    default=1,
    type=click.IntRange(1, 64),
    help="How many partitions to create, each with all nodes: gpu, p2, p3 and so on.",
)
@click.option("--accounting", is_flag=True, help="Run slurmdbd on MariaDB, and enforce its limits.")
@click.option(
    "--block-size", default=0, type=click.IntRange(0), help="Use topology/block, with this many nodes per block."
)
@click.option("--preemption", is_flag=True, help="Add the partition low, whose jobs can be preempted.")
@click.option("--stateless", is_flag=True, help="Make each node lose its journal when it goes down.")
@click.option("--stepmgr", is_flag=True, help="Let each job's first node manage its steps.")
@click.option(
    "--maintenance-in",
    default=0,
    type=click.IntRange(0),
    metavar="MINUTES",
    help="Reserve all nodes, starting this many minutes from now.",
)
@click.option(
    "--controller-stall",
    default=0.0,
    type=click.FloatRange(0, 9),
    metavar="SECONDS",
    help="Make the controller stall for this long between responses.",
)
def up(
    folder: Path,
    nodes: int,
    server: str | None,
    gpus: int | None,
    mig: int,
    shards: int,
    amd: bool,
    generation: Generation,
    holders: tuple[str, ...],
    config_file: Path | None,
    slurm_conf: tuple[str, ...],
    reset_seconds: float,
    slurm_release: str | None,
    **site: Any,
) -> None:
    """Start a sandbox in DIR, and wait until it is ready."""
    if amd and mig:
        raise click.UsageError("Only NVIDIA GPUs have MIG; leave out --amd or --mig.")
    if amd and (holders or generation != "hopper"):
        raise click.UsageError("--generation and --holder are for NVIDIA GPUs; leave them out, or --amd.")
    if server and (amd or generation != "hopper"):
        raise click.UsageError("--server chooses its own GPUs; leave out --amd and --generation, or --server.")
    if "fabric" in holders and not server:
        raise click.UsageError("--holder fabric needs --server; add that, or leave out --holder fabric.")
    if math.isnan(reset_seconds + site["controller_stall"]):
        raise click.UsageError("nan is not a number of seconds; give one like 2 or 0.5.")
    if mig and generation == "volta":
        raise click.UsageError("Volta has no MIG; leave out --generation or --mig.")
    settings = loader.read_settings(config_file) if config_file else {}
    hardware: dict[str, Any] = {"mig": mig, "shards": shards, "amd": amd, "generation": generation, "holders": holders}
    gpus, hardware["server"] = gpus or (SERVERS[server].gpus if server else 4), server or ""
    Sandbox(folder).up(
        Plan(nodes, gpus, reset_seconds, slurm_conf, settings, slurm_release=slurm_release or "", **hardware, **site)
    )
    for section, key in machine_settings(settings, folder.resolve()):
        click.echo(f"{section}.{key} is left out, because it names a path outside {folder} and /run.", err=True)
    click.echo(f"The sandbox is up. Try: slurmrecover sandbox exec {shlex.quote(str(folder))} -- sinfo")


@sandbox.command("exec")
@_folder
@click.option("--node", default="n1", show_default=True, help="The node to run on.")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def exec_(folder: Path, node: str, command: tuple[str, ...]) -> None:
    """Run COMMAND on a node, with your working folder and environment, and return its exit status."""
    sys.exit(Sandbox(folder).enter(node, list(command)))


@sandbox.command(epilog=f"NAME is one of: {', '.join(_NAMES)}.")
@_folder
@click.option("--node", required=True, help="The node to break.")
@click.option("--gpu", default=0, show_default=True, help="The GPU's GRES index.")
@click.argument("name", required=False, metavar="[NAME]", type=click.Choice(_NAMES))
@click.option("--log", type=_FILE, help="Replay the faults in this kernel log on that GPU.")
@click.option(
    "--linger", default=0.0, type=click.FloatRange(0), help="Keep the GPU's processes alive for this many seconds."
)
@click.option("--hang", is_flag=True, help="Make the affected rank hang instead of die.")
@click.option("--nvml-only", is_flag=True, help="Write nothing to the kernel log.")
@click.option("--silent", is_flag=True, help="Also raise no NVML events, so that only polling finds the fault.")
@click.option(
    "--cure", default="reset", type=click.Choice(get_args(Cure)), help="The weakest repair that fixes the fault."
)
def fault(
    folder: Path,
    node: str,
    gpu: int,
    name: str | None,
    log: Path | None,
    linger: float,
    hang: bool,
    nvml_only: bool,
    silent: bool,
    cure: Cure,
) -> None:
    """Inject a fault into a GPU or another component of a node."""
    if name in AILMENTS and not log:
        Sandbox(folder).afflict(node, gpu, name)
        return
    if name and not log:
        messages = FAULTS[name]
    elif log and not name:
        messages = messages_in(str(log))
    else:
        raise click.UsageError(f"Give either --log FILE or one of: {', '.join(_NAMES)}.")
    Sandbox(folder).fault(
        node, gpu, messages, linger, logged=not (nvml_only or silent), announced=not silent, cure=cure, hangs=hang
    )


@sandbox.command()
@_folder
@click.option("--node", required=True, help="The node to reboot.")
@click.option("--swap-gpu", type=int, metavar="I", help="First replace the GPU of this GRES index with a new one.")
def reboot(folder: Path, node: str, swap_gpu: int | None) -> None:
    """Power-cycle a node without telling Slurm."""
    cluster = Sandbox(folder)
    if swap_gpu is not None:
        cluster.swap_gpu(node, swap_gpu)
    cluster.reboot(node)


@sandbox.command()
@_folder
@click.option("--node", required=True, help="The node to freeze.")
def freeze(folder: Path, node: str) -> None:
    """Stop all of a node's processes, like a dead node, until `thaw` or `reboot`."""
    Sandbox(folder).freeze(node)


@sandbox.command()
@_folder
@click.option("--node", required=True, help="The node to continue.")
def thaw(folder: Path, node: str) -> None:
    """Continue a frozen node, like one that was only disconnected."""
    Sandbox(folder).thaw(node)


@sandbox.command()
@_folder
def down(folder: Path) -> None:
    """Stop the sandbox and all its processes. Its logs stay in DIR."""
    Sandbox(folder).down()
