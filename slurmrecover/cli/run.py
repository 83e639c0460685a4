import sys

import click

from slurmrecover.core.model.options import parse_duration
from slurmrecover.launcher import runner
from slurmrecover.launcher.state import Limits


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--spares", default=0, type=click.IntRange(0), metavar="N", help="How many of the job's nodes to keep as spares."
)
@click.option(
    "--restarts",
    default=5,
    show_default=True,
    type=click.IntRange(0),
    metavar="N",
    help="How many restarts in a row without progress to allow before requeueing.",
)
@click.option(
    "--retry",
    type=click.IntRange(0, 999_999),
    metavar="N",
    help="How often to restart a step that fails without a hardware fault. By default, the job's retry=N, or 0.",
)
@click.option(
    "--wait",
    default="5m",
    show_default=True,
    type=parse_duration,
    metavar="TIME",
    help="How long to wait for a repair when no spare is left.",
)
@click.option(
    "--preload", multiple=True, metavar="MODULE", help="Import this module once on each spare, to cache its files."
)
@click.option("--no-standby", is_flag=True, help="Do not keep a warm Python process with the job's imports done.")
@click.argument("command", metavar="-- srun ...", nargs=-1, required=True)
def run(
    spares: int,
    restarts: int,
    retry: int | None,
    wait: float,
    preload: tuple[str, ...],
    no_standby: bool,
    command: tuple[str, ...],
) -> None:
    """In a job: run a job step, and restart it without a requeue after a fault."""
    sys.exit(runner.run(command, Limits(spares, restarts, wait, preload, has_standby=not no_standby, retries=retry)))
