import sys
from pathlib import Path

import click

from slurmrecover.config import loader


@click.command()
@click.option(
    "--config", "path", type=click.Path(path_type=Path), help=f"The config file.  [default: {loader.DEFAULT_PATH}]"
)
def daemon(path: Path | None) -> None:
    """Run the daemon, which monitors this node's GPUs and recovers from faults."""
    # structlog loads rich if it can, for colours that we do not use. That is a sixth of the start, and 3 MB.
    sys.modules["rich"] = None  # type: ignore[assignment]
    from slurmrecover.daemon.main import run

    run(path)
