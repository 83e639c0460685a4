"""What the commands share that take a list of nodes."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

import click

from slurmrecover.admin.cluster.daemons import Daemon, Daemons
from slurmrecover.config import loader
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm import hostlist
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.system import event_loop
from slurmrecover.system.text import printable, readable

MAX_NODES = 65_536  # as in Slurm
_RANGES = r"\[[0-9]{1,10}(?:-[0-9]{1,10})?(?:,[0-9]{1,10}(?:-[0-9]{1,10})?)*\]"
_ENTRY = rf"\w(?:[\w.-]|{_RANGES})*"  # no dash comes first, which ssh would take for an option
_Result = TypeVar("_Result")


def parse(_context: click.Context, _parameter: click.Parameter, words: Sequence[str]) -> list[str]:
    text = ",".join(" ".join(words).replace(",", " ").split())
    if text == "ALL":
        groups = event_loop.run(SlurmCommands(loader.slurm_settings()).nodes())
        return sorted({name for group in groups for name in group.names})
    if words and not re.fullmatch(rf"{_ENTRY}(?:,{_ENTRY})*", text, re.ASCII):
        raise click.BadParameter(f"{text[:100]!r} is not a list of nodes; write one as Slurm does: gpu[01-04,07],gpu12")
    if backwards := next(
        (it for it in re.finditer(r"([0-9]+)-([0-9]+)(?=[0-9,-]*\])", text) if int(it[1]) > int(it[2])), None
    ):
        raise click.BadParameter(f"the range {backwards[0]} runs backwards; put the lower number first.")
    if hostlist.count(text) > MAX_NODES:
        raise click.BadParameter(f"that is more than {MAX_NODES:,} nodes; check its ranges.")
    return list(dict.fromkeys(hostlist.expand(text)))


def parse_reason(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str:
    """One line. Slurm drops a quote at a reason's end."""
    reason = " ".join(printable(readable(text or ""), wire.MAX_REASON + 1).replace('"', "'").split())
    if text is not None and not 0 < len(reason) <= wire.MAX_REASON:
        raise click.BadParameter(f"it must have 1 to {wire.MAX_REASON} characters.")
    return reason


nodes_argument = click.argument("nodes", metavar="[NODELIST]", nargs=-1, callback=parse)


def daemons() -> Daemons:
    return Daemons(loader.load_leniently())


def on_each(
    nodes: Sequence[str], work: Callable[[Daemon], Awaitable[_Result]]
) -> tuple[dict[str, _Result], dict[str, str]]:
    """Or on this node."""
    reach = daemons()
    return event_loop.run(reach.on_each(nodes or [reach.here], work))


def say_for(nodes: Sequence[str], to_errors: bool) -> Callable[[str, str], None]:
    """A node is named wherever the command has named it."""
    return lambda node, text: click.echo(f"{node}: " * bool(nodes) + printable(text), err=to_errors)


def fail_for(nodes: Sequence[str], problems: Mapping[str, str]) -> None:
    """Nodes with the same problem share a line."""
    alike: dict[str, list[str]] = {}
    for node, problem in problems.items():
        alike.setdefault(printable(problem), []).append(node)
    if alike:
        raise SlurmRecoverError(
            "\n".join(f"{hostlist.compress(it)}: " * bool(nodes) + text for text, it in alike.items())
        )
