"""Builds the .deb and the .rpm from one tree of files. `make packages` runs it with the tools that it needs.

`runtime` makes the Python with our code in it, `system_files` adds what lies outside its folder, and `formats` packs.
"""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import formats
import runtime
import system_files
from common import SOURCE, BuildError, run


def build(output: Path, release: str) -> None:
    if not re.fullmatch(r"[0-9][A-Za-z0-9.+]*", release):
        raise BuildError(f"{release!r} is no release; begin with a digit, and go on with letters, digits, . or +.")
    version = runpy.run_path(str(SOURCE / "slurmrecover/version.py"))["VERSION"]
    os.umask(0o022)  # keepers run these files as each job's user
    with tempfile.TemporaryDirectory() as scratch:
        work, root = Path(scratch), Path(scratch, "root")
        components = runtime.lay_out(root, work)
        system_files.lay_out(root, components)
        runtime.require_portable(root, (work, SOURCE))
        output.mkdir(parents=True, exist_ok=True)
        for pack in (formats.deb, formats.rpm):
            package = pack(formats.Contents(root, version, release, components), work, output)
            print(f"Built {package}, {package.stat().st_size / 1e6:.0f} MB")


def last_commit() -> str:
    """Its time comes first, so that a later commit's package is an upgrade."""
    if not (SOURCE / ".git").exists():
        return "1"
    form = ("--format=%cd.g%h", "--date=format-local:%Y%m%d%H%M%S")
    return run("env", "TZ=UTC", "git", "-C", SOURCE, "log", "-1", *form).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--release", help="What follows the version. By default, the last commit's time and hash.")
    arguments = parser.parse_args()
    try:
        build(arguments.output.absolute(), arguments.release or last_commit())
    except subprocess.CalledProcessError as error:
        sys.exit(f"This failed, for the reason above: {shlex.join(map(str, error.cmd))}")
    except (BuildError, OSError) as error:
        sys.exit(f"Cannot build the packages: {error}")


if __name__ == "__main__":
    main()
