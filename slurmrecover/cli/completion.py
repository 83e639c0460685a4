import click
from click.shell_completion import get_completion_class

SHELLS = ("bash", "zsh", "fish")


@click.command()
@click.argument("shell", type=click.Choice(SHELLS))
def completion(shell: str) -> None:
    """Print the completion script for a shell. `install` already installs these scripts."""
    click.echo(script_for(shell))


def script_for(shell: str) -> str:
    kind = get_completion_class(shell)
    assert kind
    completer = kind(click.get_current_context().find_root().command, {}, "slurmrecover", "_SLURMRECOVER_COMPLETE")
    return completer.source_template % completer.source_vars()  # source() would ask this machine's bash
