from pathlib import Path

import click

from slurmrecover.admin.install import Installer
from slurmrecover.cli.completion import SHELLS, script_for

_root_option = click.option(
    "--root",
    default="/",
    type=click.Path(file_okay=False, path_type=Path),
    help="Work on the node image in this folder.",
)
_dry_run_option = click.option("--dry-run", is_flag=True, help="Only show what would be done.")


@click.command()
@_root_option
@_dry_run_option
@click.option(
    "--python",
    type=click.Path(path_type=Path),
    help="The path of Python on the nodes.  [default: this one, or the image's own]",
)
def install(root: Path, dry_run: bool, python: Path | None) -> None:
    """Install the systemd unit, the prolog and epilog, and a config.

    It prints the lines to add to slurm.conf. Run it again after an upgrade.
    """
    Installer(root, dry_run, click.echo).install(python, {shell: script_for(shell) for shell in SHELLS})


@click.command()
@_root_option
@_dry_run_option
@click.option("--purge", is_flag=True, help="Also remove the journal, and files that you have edited.")
@click.option("--force", is_flag=True, help="Uninstall even during a recovery or repair.")
def uninstall(root: Path, dry_run: bool, purge: bool, force: bool) -> None:
    """Stop the daemon, and remove the files that `install` wrote."""
    Installer(root, dry_run, click.echo).uninstall(purge, force)
