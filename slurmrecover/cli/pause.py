import click

from slurmrecover import client, wire
from slurmrecover.cli.output import json_option, print_json


@click.command()
@json_option
def pause(as_json: bool) -> None:
    """Have this node's daemon start no drain, requeue or reset."""
    _set(True, as_json)


@click.command()
@json_option
def resume(as_json: bool) -> None:
    """End a pause, and take up the faults that came during it."""
    _set(False, as_json)


def _set(paused: bool, as_json: bool) -> None:
    status = client.ask(wire.SetPause(paused), wire.Status)
    if as_json:
        print_json(status)
    else:
        by_config = ", as its config says" if status.mode == "paused" and not paused else ""
        click.echo(f"The mode of {status.node} is {status.mode}{by_config}.")
