import os
import signal
import sys
from pathlib import Path

import click

from slurmrecover.admin.health_text import table
from slurmrecover.cli.output import config_option, json_option, print_json
from slurmrecover.core.model.samples import Place
from slurmrecover.job import binding
from slurmrecover.node.sysfs import write_cores
from slurmrecover.system.text import say, warn

_NOT_FOUND, _NOT_RUNNABLE = 127, 126


@click.command()
@config_option
@json_option
def topology(config_file: Path | None, as_json: bool) -> None:
    """Show the CPU cores, memory and NIC that are nearest to each GPU."""
    places = binding.find_topology(config_file).places
    if as_json:
        print_json({"gpus": places})
    elif places:
        heads = ["GPU", "PCI", "NUMA", "MEMORY", "CORES", "INTERRUPTS ON", "NIC"]
        click.echo("\n".join(table([heads, *map(_row, places)], "<")))
    else:
        click.echo("This node has no GPU.")


def _row(place: Place) -> list[str]:
    is_near = place.socket is not None and place.socket == place.nic_socket
    is_far = None not in (place.socket, place.nic_socket) and not is_near
    path = " (same PCIe switch)" if place.nic_shares_switch else " (same socket)" * is_near + " (other socket)" * is_far
    return [
        "-" if place.index is None else str(place.index),
        place.pci,
        "?" if place.numa_node is None else str(place.numa_node),
        "?" if place.memory is None else f"{place.memory / 1024:.0f} GiB",
        write_cores(place.cores) or "?",
        "most" if place.has_interrupts_everywhere else write_cores(place.interrupt_cores) or "-",
        f"{place.nic}{path}" if place.nic else "-",
    ]


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-v", "--verbose", is_flag=True, help="Print each rank's binding.")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def bind(verbose: bool, command: tuple[str, ...]) -> None:
    """Start a rank on the CPU cores near its GPU, avoiding those that handle interrupts.

    For example: srun slurmrecover bind -- python train.py
    """
    chosen = binding.choose(binding.find_topology(), os.environ, os.sched_getaffinity(0))
    if chosen.cores:
        os.sched_setaffinity(0, chosen.cores)
    if chosen.problem:
        warn(f"this task is not bound, since {chosen.problem}")
    elif verbose:
        gpus = ", ".join(f"GPU {each.index} ({each.nic or 'no NIC'})" for each in chosen.places)
        say(f"bound to cores {write_cores(chosen.cores)}, next to {gpus}.")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | binding.variables(chosen, os.environ))
    except (OSError, ValueError) as error:
        say(f"{command[0]!r} cannot be run: {getattr(error, 'strerror', error)}.")
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE)
