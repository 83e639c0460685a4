from pathlib import Path

import click

from slurmrecover.config import load


@click.group()
def config() -> None:
    """Work with the daemon's config file."""


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Say what is wrong with FILE, if anything."""
    click.echo(f"{file} is valid. The mode is {load(file).mode.value}.")
