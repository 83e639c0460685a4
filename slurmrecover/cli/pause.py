import click

from slurmrecover.admin.cluster import pause as cluster_pause
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire

_cluster_option = click.option(
    "--cluster", is_flag=True, help="Apply to all nodes. This works from any node of the cluster."
)


@click.command()
@_cluster_option
@json_option
def pause(cluster: bool, as_json: bool) -> None:
    """Stop this node's daemon from starting drains, requeues and repairs."""
    (_set_cluster if cluster else _set_node)(True, as_json)


@click.command()
@_cluster_option
@json_option
def resume(cluster: bool, as_json: bool) -> None:
    """End a pause, and handle the faults that occurred during it."""
    (_set_cluster if cluster else _set_node)(False, as_json)


def _set_cluster(paused: bool, as_json: bool) -> None:
    cluster_pause.switch(paused)
    if as_json:
        print_json({"cluster_paused": paused})
    else:
        click.echo(
            "The cluster is paused."
            if paused
            else "The cluster is no longer paused. Nodes that were paused individually stay paused."
        )


def _set_node(paused: bool, as_json: bool) -> None:
    status = client.ask(wire.SetPause(paused), wire.Status)
    why = ", as set in its config" if status.mode == "paused" and not paused else ""
    if not paused and status.mode != "observe" and cluster_pause.is_on():
        status.mode, why = "paused", ", because the whole cluster is paused; end that with --cluster"
    if as_json:
        print_json(status)
    else:
        click.echo(f"The mode of {status.node} is {status.mode}{why}.")
