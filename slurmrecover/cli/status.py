import click

from slurmrecover import client, wire
from slurmrecover.cli.output import json_option, print_json


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show this node's GPUs, and what is being done about them."""
    found = client.ask(wire.AskStatus(), wire.Status)
    if as_json:
        print_json(found)
        return
    click.echo(f"Node {found.node}, mode {found.mode}")
    for source in found.sources:
        click.echo(f"  {source.name:<11} {'watching' if source.watching else 'NOT WATCHING'}: {source.detail}")
    click.echo(f"\n{'GPU':<5} {'PCI':<11} {'MODEL':<26} {'CONDITION':<14} JOBS")
    for each in found.gpus:
        indexes, jobs = sorted(each.gpu.indexes()), " ".join(map(str, each.jobs)) or "-"
        index = f"{indexes[0]}-{indexes[-1]}" if len(indexes) > 1 else indexes[0] if indexes else "-"
        click.echo(f"{index:<5} {each.gpu.pci:<11} {each.gpu.model:<26} {each.condition:<14} {jobs}")
    for incident in found.incidents:
        verdict = f"; {incident.verdict}" if incident.verdict else ""
        click.echo(f"\nIncident {incident.id} ({incident.phase}): {incident.summary}{verdict}.")
    for recovery in found.recoveries:
        click.echo(f"Recovering job {recovery.job}: {recovery.phase}")
