"""What is copied of the compilers' caches, and what is not. Each node is a process with a mount of its own."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from slurmrecover.launcher.caches import CacheCopier

OWN_DISK = Path(__file__).parents[1] / "slurm/jobs/own_disk.sh"
# As srun --input=all. The node "dead" never starts its task, and then no task gets any input.
SRUN = """
import os, subprocess, sys, threading
nodes, command = sys.argv[1].split(","), sys.argv[2:]
print("a container's banner", flush=True)
variables = [os.environ | {"SLURMD_NODENAME": node} for node in nodes if node != "dead"]
output = subprocess.PIPE if "dead" in nodes else None
tasks = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, env=each) for each in variables]
def relay():
    while data := os.read(0, 1 << 16):
        for task in tasks:
            task.stdin.write(data), task.stdin.flush()
    [task.stdin.close() for task in tasks]
if "dead" in nodes:
    for task in tasks:
        os.write(1, task.stdout.read1())
        task.kill()
else:
    threading.Thread(target=relay, daemon=True).start()
[task.wait() for task in tasks]
"""


@pytest.fixture
def tmp_path():
    """In memory, since a copy is refused where this machine's own disk is nearly full."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


class Nodes:
    def __init__(self, folder, *wrapper):
        self.folder, self.steps, self._wrapper = folder, [], wrapper

    def srun(self, nodes):
        self.steps.append(list(nodes))
        return [sys.executable, "-S", "-c", SRUN, ",".join(nodes), "sh", OWN_DISK, self.folder, *self._wrapper]

    def copy(self, *targets):
        self.steps.clear()
        local = self.folder / "local"
        environment = {"TMPDIR": str(local), "USER": "ada", "HOME": f"{local}/home"}
        return asyncio.run(CacheCopier(self.srun, sys.executable).copy("n1", targets, environment))

    def put(self, node, files):
        for name, content in files.items():
            (path := self.folder / "disks" / node / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return path

    def files(self, node):
        disk = self.folder / "disks" / node
        return {str(path.relative_to(disk)): path.read_bytes() for path in disk.rglob("*") if path.is_file()}


CACHES = {
    "torchinductor_ada/fxgraph/ab/key/graph": os.urandom(3 << 20),
    "torchinductor_ada/cd/kernel.cpp": b"source",
    "torchinductor_ada/cd/kernel.so": b"library",
    "home/.triton/cache/KEY/add.cubin": b"binary",
    "home/.triton/cache/KEY/__grp__add.json": b"group",
}


def test_each_target_gets_what_it_lacks_and_keeps_what_it_has(tmp_path):
    nodes, own = Nodes(tmp_path), {"torchinductor_ada/cd/kernel.so": b"its own"}
    others = ("home/notes", "torchinductor_ada/cd/.1.2.tmp", "home/.triton/cache/KEY/tmp.pid_1_a/add.ptx")
    secret = nodes.put("n1", CACHES | dict.fromkeys(others, b"other"))
    (tmp_path / "disks/n1/torchinductor_ada/cd/link").symlink_to(secret)
    nodes.put("n3", own)

    assert nodes.copy("n2", "dead", "n3") == "no answer came from dead"

    assert (nodes.files("n2"), nodes.files("n3")) == (CACHES, CACHES | own)
    assert nodes.steps[:2] == [["n1"], ["n2", "dead", "n3"]]
    assert [sorted(each) for each in nodes.steps[2:]] == [["n2", "n3"]] * 2
    assert (nodes.copy("n2", "n3"), len(nodes.steps)) == ("", 2)


def test_an_entry_that_is_being_written_waits_for_the_next_copy(tmp_path):
    nodes = Nodes(tmp_path)
    assert (nodes.copy("n2"), nodes.steps) == ("", [["n1"]])

    with nodes.put("n1", CACHES).open("ab"):
        assert nodes.copy("n2") == ""
    assert nodes.files("n2") == {name: each for name, each in CACHES.items() if "triton" not in name}

    assert (nodes.copy("n2"), nodes.files("n2")) == ("", CACHES)


def test_no_link_leads_a_copy_out_of_its_folder(tmp_path):
    nodes = Nodes(tmp_path)
    nodes.put("n1", CACHES)
    (outside := tmp_path / "outside").mkdir()
    nodes.put("n2", {"torchinductor_ada/file": b"1"}).with_name("fxgraph").symlink_to(outside)

    assert "on n2" in nodes.copy("n2")

    assert not list(outside.iterdir()) and "torchinductor_ada/cd/kernel.so" in nodes.files("n2")


@pytest.mark.needs_root
def test_a_folder_of_another_user_is_left_alone(tmp_path):
    nodes = Nodes(tmp_path)
    nodes.put("n1", CACHES)
    (theirs := tmp_path / "disks/n2/torchinductor_ada").mkdir(parents=True)
    theirs.chmod(0o777)
    os.chown(theirs, 12345, 12345)

    assert "belongs to another user" in nodes.copy("n2") and not list(theirs.iterdir())


def test_a_small_disk_keeps_room(tmp_path):
    small = f'[ $SLURMD_NODENAME = n1 ] || mount -t tmpfs -o size=3200k none {tmp_path}/local; exec "$@"'
    nodes = Nodes(tmp_path, "sh", "-c", small, "sh")
    nodes.put("n1", CACHES)
    assert "is nearly full" in nodes.copy("n2")


@pytest.mark.parametrize("python", ["/no/python", "false"])
def test_a_step_that_cannot_run_is_a_problem(python):
    assert "n1" in asyncio.run(CacheCopier(lambda _: [], python).copy("n1", ["n2"], {}))


@pytest.mark.slow
@pytest.mark.parametrize("given", [(), ("TRITON_HOME", "TMPDIR"), ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")])
def test_the_folders_are_those_of_the_installed_libraries(tmp_path, given):
    script = (
        "from slurmrecover.launcher.cache_task import cache_folders; ours = cache_folders(); import triton; "
        "from torch._inductor.runtime.cache_dir_utils import cache_dir; "
        "assert {cache_dir(), triton.knobs.cache.dir} <= set(ours), ours"
    )
    for name in given:
        (tmp_path / name).mkdir()
    subprocess.run([sys.executable, "-c", script], env={name: str(tmp_path / name) for name in given}, check=True)
