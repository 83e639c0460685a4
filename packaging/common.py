"""What the parts of the build share."""

import subprocess
from pathlib import Path
from typing import Any, NamedTuple

SOURCE = Path(__file__).resolve().parents[1]
# Not /opt/slurmrecover, where running jobs may still use a pip install. `slurmrecover install` knows this path.
HOME = Path("usr/lib/slurmrecover")
DOCS = Path("usr/share/doc/slurmrecover")
GLIBC = (2, 28)  # RHEL 8's


class BuildError(Exception):
    """Names the cause and the fix."""


class Component(NamedTuple):
    """Someone else's software that the packages hold."""

    name: str
    version: str
    license: str


def run(*command: object, **how: Any) -> str:
    output: str = subprocess.check_output([str(word) for word in command], text=True, **how)
    return output


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
