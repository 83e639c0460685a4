from pathlib import Path

import click

from slurmrecover.config.loader import DEFAULT_PATH, load
from slurmrecover.config.secrets import leaks
from slurmrecover.config.yaml_file import ConfigError
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import client, fleet_client
from slurmrecover.protocol import daemon as wire
from slurmrecover.rules.book import Rulebook


@click.group()
def config() -> None:
    """Validate or reload the daemon's config file."""


@config.command()
@click.argument("file", default=DEFAULT_PATH, type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Validate FILE, or the installed config, and report each error."""
    settings = load(file)
    Rulebook(settings.rules)
    try:
        fleet_client.refuse_clear_text(settings.fleet)
    except SlurmRecoverError as error:
        raise ConfigError(f"{file}: no report would reach the collector, because {error}") from None
    if found := list(leaks(settings, file)):
        raise ConfigError("\n".join(found))
    click.echo(f"{file} is valid. The mode is {settings.mode.value}.")


@config.command()
def reload() -> None:
    """Make this node's daemon reload its config. If the new config is invalid, the daemon keeps the old one."""
    reloaded = client.ask(wire.Reload(), wire.Reloaded)
    left = reloaded.needs_restart
    click.echo("Reloaded the config." + (f" Changes under {', '.join(left)} need a restart." if left else ""))
    for fault in reloaded.taken_up:
        click.echo(f"An earlier fault is still open, and is handled now: {fault}.")
