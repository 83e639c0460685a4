import sys

import click

from slurmrecover.admin import explain
from slurmrecover.admin.drill import Drill
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.config.loader import slurm_settings
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.system import event_loop
from slurmrecover.system.text import printable

_MARKS = {True: "ok", False: "FAILED", None: "-"}


@click.command()
@click.argument("words", metavar="[JOB | -- SBATCH_OPTION...]", nargs=-1)
@click.option("--user", help="Run the test job as this user.  [default: the user who called sudo, or root]")
@click.option(
    "--wait", default=300.0, show_default=True, type=click.FloatRange(1), help="The timeout for each stage, in seconds."
)
@click.option("--trigger", type=click.IntRange(0, 2**32), hidden=True)
@json_option
def drill(words: tuple[str, ...], user: str | None, wait: float, trigger: int | None, as_json: bool) -> None:
    """Test a recovery with a fake fault. No GPU is touched.

    Without JOB, root tests this node with a small test job. With JOB, that running job of yours is really stopped and
    requeued, but its nodes are not drained.
    """
    if trigger is not None:
        click.echo(client.ask(wire.AskStatus(), wire.Status).mode)
        client.ask(wire.Drill(trigger), wire.Done)
        click.echo("triggered")
        return
    names_job = bool(words) and not words[0].startswith("-")
    if names_job and (len(words) > 1 or user):
        raise click.UsageError("Give one JOB, or options for the drill's own job, but not both.")
    rehearsal = Drill(slurm_settings(), wait, lambda text: click.echo(text, err=as_json))
    result = event_loop.run(rehearsal.of_job(words[0]) if names_job else rehearsal.of_node(user, words))
    if as_json:
        print_json(result)
    else:
        story = explain.paragraph(result.interruption, []) if result.interruption else []
        checks = [f"{_MARKS[each.passed]:<7} {each.name:<8} {printable(each.detail)}" for each in result.checks]
        click.echo("\n".join(["", *story, "", *checks, f"The drill has {'passed' if result.passed else 'failed'}."]))
    sys.exit(not result.passed)
