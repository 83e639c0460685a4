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
@click.option(
    "--reason",
    required=True,
    callback=targets.parse_reason,
    help="The drain reason, shown in sinfo and to the jobs' owners.",
)
@click.option("--wait", is_flag=True, help="Wait until no job is left on the nodes.")
@click.option("--dry-run", is_flag=True, help="Change nothing, and show which jobs would be moved.")
@json_option
def evacuate(nodes: list[str], reason: str, wait: bool, dry_run: bool, as_json: bool) -> None:
    """Drain nodes for maintenance, and move their jobs without losing a step.

    A job that can checkpoint saves and is requeued, even if it must then wait for free nodes. Other jobs keep running.
    Afterwards, `slurmrecover release NODELIST` resumes the nodes.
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
