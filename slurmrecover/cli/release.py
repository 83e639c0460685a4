import click

from slurmrecover.admin.cluster import release as releasing
from slurmrecover.cli import targets
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.config.loader import slurm_settings
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.system import event_loop


@click.command()
@targets.nodes_argument
@json_option
def release(nodes: list[str], as_json: bool) -> None:
    """Test and resume nodes after a repair or maintenance.

    NODELIST defaults to this node. Exits with 1 if any node stays out of service.
    """
    daemons, say = targets.daemons(), targets.say_for(nodes, to_errors=as_json)
    work = releasing.release(SlurmCommands(slurm_settings()), daemons, nodes or [daemons.here], bool(nodes), say)
    statuses, problems = event_loop.run(work)
    for status in statuses.values() if as_json else ():
        print_json(status)
    targets.fail_for(nodes, problems)
