import asyncio

import click

from slurmrecover.admin.nodes import in_words, list_out
from slurmrecover.cli import targets
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.config.loader import slurm_settings
from slurmrecover.slurm.commands import SlurmCommands


@click.command()
@targets.nodes_argument
@json_option
def nodes(nodes: list[str], as_json: bool) -> None:
    """List drained and down nodes, with the reason and the next action."""
    wanted = set(nodes)
    found = [
        each for each in asyncio.run(list_out(SlurmCommands(slurm_settings()))) if not nodes or each.node in wanted
    ]
    print_json(found) if as_json else click.echo("\n".join(in_words(found)))
