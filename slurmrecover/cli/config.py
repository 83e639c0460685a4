from pathlib import Path

import click

from slurmrecover import client, wire
from slurmrecover.config import load
from slurmrecover.rules.book import Rulebook


@click.group()
def config() -> None:
    """Work with the daemon's config file."""


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Say what is wrong with FILE, if anything."""
    settings = load(file)
    Rulebook(settings.rules)
    click.echo(f"{file} is valid. The mode is {settings.mode.value}.")


@config.command()
def reload() -> None:
    """Have this node's daemon read its config again. If it is wrong, the old one stays in force."""
    left = client.ask(wire.Reload(), wire.Reloaded).needs_restart
    click.echo("Reloaded the config." + (f" Changes under {', '.join(left)} need a restart." if left else ""))
