"""Unpacks Debian's packages into a folder, with what they need and this machine lacks. Nothing is installed."""

import fcntl
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from slurmrecover.errors import SlurmRecoverError


def unpack(packages: Sequence[str], root: Path, what: str) -> None:
    """Unless `root` exists."""
    if root.is_dir():
        return
    root.parent.mkdir(parents=True, exist_ok=True)
    with root.with_name(f"{root.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if root.is_dir():
            return
        print(f"Unpacking Debian's {what} into {root}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            work = Path(scratch)
            try:
                for package in _download(packages, work):
                    _run("dpkg-deb", "--extract", str(package), str(work / "root"))
            except subprocess.CalledProcessError as error:
                said = "".join(error.stderr.strip().splitlines()[-1:])
                raise SlurmRecoverError(
                    f"Could not fetch {what}, because {error.cmd[0]} failed ({said}); check that apt reaches "
                    f"its mirror, or install these packages: {' '.join(packages)}."
                ) from None
            (work / "root").rename(root)


def _download(packages: Sequence[str], work: Path) -> list[Path]:
    """With package lists of our own, apt needs no root and leaves the system's state alone."""
    for folder in ("lists/partial", "archives/partial"):
        (work / folder).mkdir(parents=True)
    options = (f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}", "Debug::NoLocking=1")
    # apt runs the system's hooks, such as cache cleaners, unless they are cleared after its own files.
    (work / "apt.conf").write_text("#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n")
    apt = ("apt-get", "-qq", "-c", str(work / "apt.conf"), *(f"-o{option}" for option in options))
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
    return sorted((work / "archives").glob("*.deb"))


def _run(*command: str) -> None:
    subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True)
