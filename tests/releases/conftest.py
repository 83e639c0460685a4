"""The last release, from the project's own history, in a virtual environment that borrows this one's libraries."""

import fcntl
import json
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from fleet.conftest import location, new_postgres_database  # noqa: F401
from slurm.conftest import make_cluster  # noqa: F401

LAST_RELEASE = "cb2bb02"
_WANTED = ("slurmrecover", "plugins", "systemd", "examples", "monitoring", "tests/node.py")
_HERE = Path(__file__).parent


class Release:
    def __init__(self, folder):
        self.source, self.python = folder / "source", folder / "venv/bin/python"

    def unpack(self):
        archive = subprocess.run(["git", "archive", LAST_RELEASE, *_WANTED], cwd=_HERE.parents[1], capture_output=True)
        if archive.returncode:
            pytest.fail(
                f"These tests take the last release from commit {LAST_RELEASE}, which this clone lacks "
                f"({archive.stderr.decode().strip()}); fetch the whole history, as with git fetch --unshallow."
            )
        self.source.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], cwd=self.source, input=archive.stdout, check=True)
        venv.create(home := self.python.parents[1], symlinks=True)
        [packages] = home.glob("lib/python*/site-packages")
        (packages / "release.pth").write_text(f"{self.source}\n{self.source}/tests\n{sysconfig.get_path('purelib')}\n")
        assert self.run("-c", "import slurmrecover; print(slurmrecover.__file__)").startswith(str(self.source))

    def run(self, *arguments):
        done = subprocess.run([self.python, "-I", *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def write(self, what, folder):
        """Has it store something, by a script in writers/. Returns what it says that it has stored."""
        return json.loads(self.run(_HERE / f"writers/{what}.py", folder))


@pytest.fixture(scope="session")
def release(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "release"
    folder.mkdir(exist_ok=True)
    found = Release(folder)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            found.unpack()
            (folder / "ready").touch()
    return found
