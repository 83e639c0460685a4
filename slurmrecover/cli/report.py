from typing import TextIO

import click
import msgspec

from slurmrecover.admin.report import in_words
from slurmrecover.cli import targets
from slurmrecover.cli.output import json_option
from slurmrecover.protocol import daemon as wire


@click.command()
@targets.nodes_argument
@click.option(
    "-o",
    "--output",
    type=click.File("w", encoding="utf-8", lazy=True),
    default="-",
    help="Write the report to this file.",
)
@json_option
def report(nodes: list[str], output: TextIO, as_json: bool) -> None:
    """Write a fault report for a technician or an RMA.

    NODELIST defaults to this node.
    """
    found, errors = targets.on_each(nodes, lambda daemon: daemon.ask(wire.AskEvidence(), wire.Evidence, timeout=300))
    for place, evidence in enumerate(found.values()):
        output.write(
            msgspec.json.encode(evidence).decode() + "\n" if as_json else "\n" * bool(place) + in_words(evidence)
        )
    targets.fail_for(nodes, errors)
