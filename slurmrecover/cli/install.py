from pathlib import Path

import click

from slurmrecover.admin.install import Installer
from slurmrecover.cli.completion import SHELLS, script_for

_root_option = click.option(
    "--root", default="/", type=click.Path(file_okay=False, path_type=Path), help="Work on the image in this folder."
)
_dry_run_option = click.option("--dry-run", is_flag=True, help="Only say what would be done.")


@click.command()
@_root_option
@_dry_run_option
@click.option(
    "--python", type=click.Path(path_type=Path), help="The nodes' Python. [default: this one, or the image's own]"
)
def install(root: Path, dry_run: bool, python: Path | None) -> None:
    """Lay out the unit, the hook and a config, and say what to add to slurm.conf. Run it after an upgrade too."""
    Installer(root, dry_run, click.echo).install(python, {shell: script_for(shell) for shell in SHELLS})


@click.command()
@_root_option
@_dry_run_option
@click.option("--purge", is_flag=True, help="Also remove the journal, and files that were edited.")
@click.option("--force", is_flag=True, help="Even in the middle of a recovery or a repair.")
def uninstall(root: Path, dry_run: bool, purge: bool, force: bool) -> None:
    """Stop the daemon, and remove what `install` has laid out."""
    Installer(root, dry_run, click.echo).uninstall(purge, force)
