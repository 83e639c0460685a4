"""A collector for a sandbox. Its network is its own, so a second one outside shows the same database."""

import contextlib
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.sandbox.cluster import Sandbox

_PORT = 9878
SETTINGS = {
    "fleet": {"url": f"http://127.0.0.1:{_PORT}", "interval": 2, "zone": "sandbox", "region": "sandbox"},
    "health": {"interval": 2},
}


def _command(database: Path, port: int, *options: str) -> list[str]:
    return [sys.executable, "-m", "slurmrecover", "fleet", "serve", f"--db={database}", f"--port={port}", *options]


def start_collector(sandbox: Sandbox, database: Path, *options: str) -> int:
    """Returns its process id in the sandbox, with which it ends."""
    serve = shlex.join(_command(database, _PORT, "--slurm-interval=2", *options))
    return int(sandbox.output("sh", "-c", f"setsid {serve} >>log/collector.out 2>&1 & echo $!"))


@contextlib.contextmanager
def shown(database: Path, port: int) -> Iterator[str]:
    """Yields the URL. It must not ask this machine's own Slurm."""
    with subprocess.Popen(_command(database, port, "--slurm-interval=0"), stderr=subprocess.PIPE, text=True) as server:
        try:
            said = server.stderr.readline().strip() if server.stderr else ""
            if not said.startswith("Serving "):
                raise SlurmRecoverError(said.removeprefix("Error: "))
            yield said.rpartition(" ")[2]
        finally:
            server.terminate()
