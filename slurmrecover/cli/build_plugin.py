import asyncio
import contextlib
import os
from pathlib import Path

import click

from slurmrecover.admin import plugin
from slurmrecover.config.loader import slurm_settings
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError


@click.command()
@click.option(
    "--output",
    default=plugin.DEFAULT_PATH,
    show_default=True,
    type=click.Path(path_type=Path),
    help="Where to write the plugin.",
)
@click.option(
    "--include", type=click.Path(exists=True, path_type=Path), help="The include folder that contains slurm/spank.h."
)
def build_plugin(output: Path, include: Path | None) -> None:
    """Build the SPANK plugin that adds --recover to sbatch."""
    scontrol, installed = None, None
    with contextlib.suppress(SlurmError):
        slurm = SlurmCommands(slurm_settings())
        scontrol = slurm.programs.folder / "scontrol"
        installed = asyncio.run(slurm.release())[:2]
    if not (headers := include or plugin.find_headers(scontrol)):
        raise SlurmRecoverError("There is no slurm/spank.h; install libslurm-dev or slurm-devel, or use --include.")
    release = plugin.release_of(headers)
    if installed and installed != release and not include:
        raise SlurmRecoverError(
            f"The headers in {headers} are for Slurm {_name(release)}, but this is Slurm {_name(installed)}, "
            "which would not load the plugin; name the right ones with --include."
        )
    os.umask(0o022)
    library = (output / plugin.DEFAULT_PATH.name if output.is_dir() else output).absolute()
    plugin.build(headers, library)
    click.echo(f"Built {library} for Slurm {_name(release)}. Build it again after each Slurm upgrade.")
    click.echo(f"Copy it to the login nodes, and add this line to plugstack.conf:\n\n  optional {library}")


def _name(release: tuple[int, ...]) -> str:
    return f"{release[0]}.{release[1]:02}"
