import sys

import click

from slurmrecover.cli.output import json_option, print_json
from slurmrecover.job.notice import acknowledge, last_interruption, stop_notice


@click.command()
@click.option("--ack", is_flag=True, help="Report that the job has saved, and can be requeued now.")
@click.option("--last", is_flag=True, help="Print the job's latest interruption, as JSON.")
@json_option
def notice(ack: bool, last: bool, as_json: bool) -> None:
    """In a job: check whether it must save and stop. Exits with 0 if so, and with 1 if not."""
    if ack:
        acknowledge()
    elif last and (interruption := last_interruption()):
        print_json(interruption)
    elif last or not (found := stop_notice()):
        sys.exit(1)
    elif as_json:
        print_json(found)
    else:
        click.echo(found.reason)
