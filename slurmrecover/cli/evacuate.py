import click

from slurmrecover.admin.cluster.evacuate import Evacuation
from slurmrecover.cli import targets
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.config.loader import slurm_settings
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.hostlist import compress
from slurmrecover.system import event_loop
from slurmrecover.system.text import counted


@click.command()
@click.argument("nodes", metavar="NODELIST", nargs=-1, required=True, callback=targets.parse)
@click.option("--reason", required=True, callback=targets.parse_reason, help="For sinfo, and for the jobs' owners.")
@click.option("--wait", is_flag=True, help="Return only once no job is left on them.")
@click.option("--dry-run", is_flag=True, help="Change nothing, and say which jobs would move.")
@json_option
def evacuate(nodes: list[str], reason: str, wait: bool, dry_run: bool, as_json: bool) -> None:
    """Drain nodes for maintenance, and move their jobs without losing a step.

    A job that can save is requeued at the step that it has saved, also if it must then wait for nodes. Any other job
    is left running. `slurmrecover release NODELIST` gives the nodes back.
    """

    def say(text: str) -> None:
        click.echo(text, err=as_json)

    evacuation = Evacuation(SlurmCommands(slurm_settings()), targets.daemons(), nodes, reason, dry_run, say)
    result = event_loop.run(evacuation.run(wait))
    if as_json:
        print_json(result)
    elif not dry_run:
        if empty := compress(sorted(set(nodes).difference(result.busy))):
            say(f"No job is left on {empty}. When the work is done: slurmrecover release '{empty}'")
        if result.busy:
            say(f"Jobs are still on {compress(result.busy)}. To wait for them, run this again with --wait.")
    if result.busy and (unreached := sum(each.outcome == "unreached" for each in result.jobs)):
        raise SlurmRecoverError(
            f"{counted(unreached, 'job')} could not be asked to move; see above, and run this again."
        )
