"""A disk, a keeper or a memory limit that lets the job down. The last good checkpoint stays whole."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from cluster import wait_for
from saving import in_a_mount_namespace, on_ranks, restore, save, steps_on_disk

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.system import memory


def counter(megabytes=1):
    return {"step": 0, "array": np.arange(megabytes * 2.0**17)}


def run_on(ckpt, seconds=60):
    for _ in ckpt.steps(seconds * 100):
        time.sleep(0.01)


@pytest.fixture(scope="session")
def bad_disk_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("library") / "bad_disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("bad_disk.c")], check=True)
    return library


@pytest.fixture
def disk(tmp_path, monkeypatch, bad_disk_library):
    monkeypatch.setenv("LD_PRELOAD", str(bad_disk_library))
    monkeypatch.setenv("BAD_DISK", str(control := tmp_path / "trouble"))
    yield control
    control.unlink(missing_ok=True)


ON_A_SMALL_DISK = """
import os, subprocess, sys, time, numpy as np
from slurmrecover import Checkpointer, CheckpointError
folder, trouble = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", folder], check=True)
state = {"array": np.ones(1_000_000)}
with Checkpointer(folder, state) as ckpt:
    list(ckpt.steps(1))
for _ in range(2):
    try:
        with Checkpointer(folder, state, persist_every=5, timeout=1) as ckpt:
            for step in ckpt.steps(3000):
                state["array"] += 1
                time.sleep(0.01)
                if step == 2:
                    subprocess.run(trouble, shell=True, cwd=folder)
    except CheckpointError as error:
        print(error)
    while open(f"/proc/self/task/{os.getpid()}/children").read():  # the keeper, with what it could not write
        time.sleep(0.01)
print(Checkpointer(folder, state).restore(), set(state["array"].tolist()))
"""


def on_a_small_disk(folder, trouble):
    return in_a_mount_namespace(ON_A_SMALL_DISK, folder, trouble).stdout.splitlines()


def test_a_disk_that_stays_full(tmp_path):
    first, second, restored = on_a_small_disk(tmp_path, "head -c 8M /dev/zero > other")

    assert first == second and "No space left on device; free some space" in first
    assert restored == "0 {1.0}"


def test_a_read_only_folder_is_refused_at_the_start_but_can_be_restored_from(tmp_path):
    # Mounted over, since a file system with an open lock file cannot be made read-only.
    *_, refusal, restored = on_a_small_disk(tmp_path, "mount --bind -o ro $PWD $PWD")

    assert "Read-only file system; choose a folder that every node can write" in refusal
    assert re.fullmatch(r"(\d+) \{(\d+)\.0\}", restored)


FULL_FOR_A_WHILE = """
import contextlib, os, subprocess, sys, threading, time, numpy as np
from slurmrecover import Checkpointer
folder, when = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m,nr_inodes=999", "none", folder], check=True)
def fill(inodes):
    with contextlib.suppress(OSError):
        for name in range(999 if inodes else 0):
            open(f"{folder}/other-{name}", "w").close()
        open(f"{folder}/other", "wb").write(bytes(33 << 20))
    threading.Timer(1, os.system, [f"rm {folder}/other*"]).start()
if when == "at the start":
    fill(False)
with Checkpointer(f"{folder}/ckpt", state := {"w": np.zeros(10**5)}, persist_every="0.2s", keep=99) as ckpt:
    for step in ckpt.steps(40):
        state["w"] += 1
        time.sleep(0.05)
        if (when, step) in (("without inodes", 5), ("in the middle", 5), ("at the end", 39)):
            fill(when == "without inodes")
        if step == 6:
            ckpt.save(keep=True)
print([Checkpointer(f"{folder}/ckpt", state).restore(step=step) + 1 == state["w"][0] for step in (6, None)])
"""


@pytest.mark.parametrize("when", ["at the start", "in the middle", "without inodes", "at the end"])
def test_a_disk_that_is_full_for_a_while_costs_nothing(tmp_path, when):
    result = in_a_mount_namespace(FULL_FOR_A_WHILE, tmp_path, when)

    assert result.stdout.count("True") == 2
    assert result.stderr.count("cannot be written (No space left on device); trying again for up to 300 s") == 1


def test_a_quota_is_raised_after_the_timeout_although_nobody_waits_for_the_write(tmp_path, disk):
    before = children()
    save(tmp_path / "ckpt", counter(), 0)
    disk.write_text("quota")

    with (
        pytest.raises(CheckpointError, match="Disk quota exceeded; free some space, or ask for a larger quota"),
        Checkpointer(tmp_path / "ckpt", counter(), timeout=1) as ckpt,
    ):
        for step in ckpt.steps(6000):
            time.sleep(0.01)
            if step == 3:
                ckpt.save(step)
                began = time.monotonic()
    assert time.monotonic() > began + 1
    wait_for(lambda: children() <= before)
    assert step < 5000 and restore(tmp_path / "ckpt", counter()) == 0
    assert not list(tmp_path.rglob("*.partial"))


def test_a_failed_write_is_raised_by_close_and_wait_unless_it_then_succeeds(tmp_path, disk):
    disk.write_text("quota")
    with pytest.raises(CheckpointError, match="quota"), Checkpointer(tmp_path / "ckpt", counter(), timeout=0.5) as ckpt:
        ckpt.save(1)

    with Checkpointer(tmp_path / "other", counter(), timeout=0.5) as ckpt:
        ckpt.save(1)
        with pytest.raises(CheckpointError, match="quota"):
            ckpt.wait()
        with pytest.raises(CheckpointError, match="quota"):
            ckpt.wait()
        disk.unlink()
        ckpt.wait()
        assert restore(tmp_path / "other", counter()) == 1


def test_snapshots_go_on_beside_a_save_that_waits_for_the_disk(tmp_path, disk, capfd):
    disk.write_text("quota")
    with Checkpointer(tmp_path / "ckpt", state := counter()) as ckpt:
        for state["step"] in range(1, 9):
            ckpt.save(1, keep=True) if state["step"] == 1 else ckpt.snapshot(state["step"])
        disk.unlink()
        ckpt.wait()
        assert steps_on_disk(tmp_path / "ckpt") == [1]

    assert (restore(tmp_path / "ckpt", state, step=1), state["step"]) == (1, 1)
    assert (restore(tmp_path / "ckpt", state), state["step"]) == (8, 8)
    assert "can be written again" in capfd.readouterr().err


def test_a_later_save_takes_the_place_of_one_that_failed_but_never_of_a_pin(tmp_path, disk, capfd):
    disk.write_text("quota")
    with Checkpointer(tmp_path / "ckpt", counter(), keep=9) as ckpt:
        for step in (1, 2, 3, 4):
            ckpt.save(step, keep=step == 1)
        disk.unlink()
        ckpt.wait()

    assert steps_on_disk(tmp_path / "ckpt") == [1, 4]
    assert "step 3 could not be written, and step 4 takes its place" in capfd.readouterr().err


def with_a_failed_write_on_one_rank(folder, memory):
    os.environ["SLURM_MEM_PER_NODE"] = memory
    blocker = folder / "attempt-0001/step-000000009/.rank-00001.safetensors.partial"
    with Checkpointer(folder, state := counter(), persist_every=10, snapshot_every=1, keep=9) as ckpt:
        for state["step"] in ckpt.steps(30):
            if (dist.get_rank(), state["step"]) == (1, 9):
                blocker.mkdir(parents=True)
            if (dist.get_rank(), state["step"]) == (1, 15):
                shutil.rmtree(blocker, ignore_errors=True)
            time.sleep(0.05)
    return restore(folder, state), state["step"]


@pytest.mark.extended
@pytest.mark.parametrize("memory", ["", "1"], ids=["slots", "directly"])
def test_one_ranks_failed_write_stops_no_rank(tmp_path, memory):
    outcome = on_ranks(2, with_a_failed_write_on_one_rank, tmp_path, memory)

    assert outcome == [(29, 29)] * 2 and outcome.said.count("cannot be written (Is a directory, on rank 1)") == 1
    assert steps_on_disk(tmp_path) == ([19, 29] if memory else [9, 19, 29])


@pytest.mark.parametrize("when", [0, 1, 2], ids=["in the first step", "later", "at the close"])
def test_a_folder_that_is_out_of_reach_for_a_while(tmp_path, when):
    with Checkpointer(tmp_path / "ckpt", {}) as ckpt:
        for step in ckpt.steps(9):
            if step == when:
                ckpt.wait()
                (tmp_path / "ckpt").rename(tmp_path / "away")
                threading.Timer(0.5, os.rename, [tmp_path / "away", tmp_path / "ckpt"]).start()
            ckpt.save(keep=True)
            if step == 2:
                break
            ckpt.wait()

    assert len(list(tmp_path.glob("ckpt/*/*/pinned"))) == 3 and restore(tmp_path / "ckpt", {}) == 2


@pytest.mark.extended
@pytest.mark.parametrize("trouble", ["no-direct", "short", "busy"])
def test_a_disk_that_is_only_awkward_works(tmp_path, disk, trouble):
    disk.write_text(trouble)
    megabytes, timeout = (200, 5) if trouble == "busy" else (9, 60)  # the busy disk takes 7 s, but keeps moving
    save(tmp_path / "ckpt", counter(megabytes), 1, timeout=timeout)

    assert restore(tmp_path / "ckpt", {"step": 0, "array": None}) == 1


@pytest.mark.parametrize("trouble", ["hung", "slow"])
@pytest.mark.parametrize("waiting", [True, False])
def test_a_folder_that_hangs_or_crawls_during_a_write(tmp_path, disk, trouble, waiting):
    save(tmp_path / "ckpt", counter(4), 0)
    disk.write_text(trouble)

    with pytest.raises(CheckpointError, match=r"has hung|is too slow"):
        if waiting:
            save(tmp_path / "ckpt", counter(4), 1, timeout="1s")
        with Checkpointer(tmp_path / "ckpt", counter(4), persist_every="0.1s", timeout="1s") as ckpt:
            run_on(ckpt)
    disk.unlink()
    assert restore(tmp_path / "ckpt", counter(4)) is not None


def test_a_folder_that_hangs_during_a_restore(tmp_path):
    save(tmp_path, counter(), 0)
    [receipt] = tmp_path.rglob("*.receipt.json")
    receipt.unlink()
    os.mkfifo(receipt)

    with pytest.raises(CheckpointError, match=r"has hung: no I/O has completed for 0\.3 s"):
        restore(tmp_path, counter(), timeout=0.3)
    receipt.write_text("")


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(CheckpointError, match=r"Cannot use the checkpoint folder .*: Not a directory"):
        save(tmp_path / "file/ckpt", {}, 0)


@pytest.mark.parametrize("persist_every", [3, "1h"])
def test_a_folder_that_vanishes_is_noticed_with_or_without_a_write(tmp_path, persist_every):
    with (
        pytest.raises(CheckpointError, match="No such file or directory; it was removed while in use"),
        Checkpointer(tmp_path / "ckpt", {}, persist_every=persist_every) as ckpt,
    ):
        for step in ckpt.steps(6000):
            time.sleep(0.01)
            if step == 1:
                shutil.rmtree(tmp_path / "ckpt")
    assert step < 5000


def children():
    found = set()
    for path in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # the thread has ended
            found.update(map(int, path.read_text().split()))
    return found


@pytest.mark.extended
@pytest.mark.parametrize(("number", "words"), [(signal.SIGKILL, "has exited"), (signal.SIGSTOP, "has not answered")])
def test_a_dead_or_frozen_keeper(tmp_path, number, words):
    before = children()
    try:
        with pytest.raises(CheckpointError, match=words), Checkpointer(tmp_path, {}, timeout=6) as ckpt:
            ckpt.save(0)
            ckpt.wait()
            [keeper] = children() - before
            os.kill(keeper, number)
            for step in range(1, 3000):
                ckpt.save(step) if number == signal.SIGSTOP else ckpt.snapshot(step)
                time.sleep(0.01)
    finally:
        if number == signal.SIGSTOP:
            os.kill(keeper, signal.SIGKILL)
    assert step < 2000 and restore(tmp_path, {}) == 0


def test_the_keeper_ends_and_frees_the_slots_with_the_last_rank(tmp_path):
    before = children()
    save(tmp_path, counter(), 0)

    wait_for(lambda: children() <= before)
    assert "slurmrecover-slot" not in Path("/proc/self/maps").read_text()


def test_slots_that_would_pass_the_memory_limit_are_not_made(tmp_path, monkeypatch, capfd):
    state = counter(100)
    used = int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    def run(folder, limit):
        monkeypatch.setenv("SLURM_MEM_PER_NODE", str(limit))
        with Checkpointer(folder, state, persist_every=2) as ckpt:
            list(ckpt.steps(5))
            slots = "slurmrecover-slot" in Path("/proc/self/maps").read_text()
        assert (steps_on_disk(folder), restore(folder, state)) == ([3, 4], 4)
        return slots, re.findall(r"WARNING: .* --mem=(\d+)M", capfd.readouterr().err)

    slots, [needed] = run(tmp_path / "tight", used + 150)
    assert not slots and 1.2 * (used + 200) < int(needed) < 1.2 * (1.1 * used + 300)
    assert run(tmp_path / "as advised", int(needed)) == (True, [])


def test_state_that_outgrows_its_memory_goes_on_being_saved(tmp_path, monkeypatch):
    state = counter()
    with Checkpointer(tmp_path, state) as ckpt:
        ckpt.snapshot(1)
        monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
        state["array"] = np.ones(10**6)
        ckpt.snapshot(2)
        ckpt.save(3)

    state = counter()
    assert restore(tmp_path, state) == 3 and state["array"].sum() == 10**6


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/slurm/job_1/step_0\n",
            "sys/fs/cgroup/slurm/job_1/step_0/memory.max": "max\n",
            "sys/fs/cgroup/slurm/job_1/memory.max": f"{1000 << 20}\n",
            "sys/fs/cgroup/slurm/job_1/memory.stat": f"anon {500 << 20}\nfile {400 << 20}\nshmem {100 << 20}\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/slurm/job_1/step_0\n0::/\n",
            "sys/fs/cgroup/memory/slurm/job_1/memory.limit_in_bytes": f"{1000 << 20}\n",
            "sys/fs/cgroup/memory/slurm/job_1/memory.stat": f"total_cache {400 << 20}\ntotal_rss {600 << 20}\n",
        },
    ],
)
def test_the_limit_is_found_in_either_kind_of_cgroup_and_page_cache_does_not_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = memory.find_limits(8, tmp_path, {})

    assert memory.why_no_room(300 << 20, limits) == ""
    assert memory.why_no_room(400 << 20, limits).endswith("limit of 1000 MiB; ask for --mem=1260M")


def test_a_gpus_memory_that_the_kernel_counts_as_a_numa_node_is_no_room_for_snapshots(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text(f"MemTotal: {664 << 20} kB\nMemAvailable: {224 << 20} kB\n")
    for index, (cpus, total, free, cached) in enumerate([("0-71", 480, 90, 10), ("", 184, 120, 4), ("", 0, 0, 0)]):
        (node := tmp_path / f"sys/devices/system/node/node{index}").mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpus}\n")
        sizes = {"MemTotal": total, "MemFree": free, "Inactive(file)": cached}
        (node / "meminfo").write_text("".join(f"Node {index} {key}: {size << 20} kB\n" for key, size in sizes.items()))
    limits = memory.find_limits(4, tmp_path, {})

    assert memory.why_no_room(70 << 30, limits) == ""
    assert memory.why_no_room(110 << 30, limits).endswith("which has 102400 MiB free")
