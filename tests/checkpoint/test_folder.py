"""Damage, ancestry, retention, and two jobs on one folder."""

import json
import os
import shutil
import stat
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saving import flip_a_bit, restore, save, steps_on_disk

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.storage import layout as files

SHARD, RECEIPT = "rank-00000.safetensors", "rank-00000.receipt.json"


def big_state():
    return {"step": 0, "array": np.arange(1_500_000.0)}


@pytest.mark.parametrize(
    "damage",
    [
        lambda step: flip_a_bit(step / SHARD, 3),
        lambda step: flip_a_bit(step / SHARD, 6_000_000),
        lambda step: flip_a_bit(step / SHARD, -1),
        lambda step: os.truncate(step / SHARD, 100),
        lambda step: (step / SHARD).write_bytes((step / SHARD).read_bytes() + b" "),
        lambda step: (step / SHARD).unlink(),
        lambda step: (step / RECEIPT).unlink(),
        lambda step: [(step / name).unlink() for name in (SHARD, RECEIPT)],
        lambda step: (step / RECEIPT).write_text("{"),
        lambda step: (step / RECEIPT).write_text((step / RECEIPT).read_text().replace('"ranks":1', '"ranks":3')),
    ],
)
def test_damage_falls_back_loudly_and_never_to_nothing(tmp_path, capfd, damage):
    save(tmp_path, big_state(), 1, 2)
    older, newer = sorted(tmp_path.glob("*/step-*"))
    state = big_state()

    damage(newer)
    assert (restore(tmp_path, state), state["step"]) == (1, 1)
    assert "WARNING: step 2 is damaged" in capfd.readouterr().err

    damage(older)
    with pytest.raises(CheckpointError, match="none can be used"):
        restore(tmp_path, state)


def test_damage_to_a_compressed_shard_is_caught(tmp_path):
    save(tmp_path, big_state(), 1, 2, compression="lz4")
    shard = max(tmp_path.rglob("*.planes"))
    flip_a_bit(shard, shard.stat().st_size // 2)

    assert restore(tmp_path, big_state()) == 1


@given(st.data())
def test_no_flipped_bit_changes_what_a_receipt_says(data):
    receipt = files.Receipt(1, 2, 3, 4096, 4096, None, [files.Chunk(0, 4096, "ab")])
    text = bytearray(files.encode_record(receipt))
    text[data.draw(st.integers(0, len(text) - 2))] ^= 1 << data.draw(st.integers(0, 7))

    with pytest.raises(files.DamagedError):
        files.decode_record(bytes(text), files.Receipt, "it")


def test_a_first_checkpoint_that_was_never_finished_is_named(tmp_path, capfd):
    save(tmp_path, {}, 4)
    for path in (*tmp_path.rglob(RECEIPT), *tmp_path.rglob("complete")):
        path.unlink()

    assert restore(tmp_path, {}) is None
    assert "WARNING: step 4 is skipped: rank 0 did not finish" in capfd.readouterr().err


def test_a_run_whose_steps_were_purged_does_not_start_from_nothing(tmp_path):
    save(tmp_path, {}, 4)
    shutil.rmtree(next(tmp_path.glob("*/step-*")))

    with pytest.raises(CheckpointError, match="none can be used"):
        restore(tmp_path, {})


def test_a_receipt_that_arrives_after_the_seal_is_ignored(tmp_path):
    save(tmp_path, {"step": 0}, 1, 9)
    [late] = tmp_path.glob(f"*/step-*9/{RECEIPT}")
    aside = late.rename(tmp_path / "aside")
    with Checkpointer(tmp_path, {"step": 0}, keep=3) as ckpt:
        assert ckpt.restore() == 1
        ckpt.snapshot(2)
    aside.rename(late)

    assert restore(tmp_path, {"step": 0}) == 2
    shutil.rmtree(next(tmp_path.glob("attempt-0002/step-*")))
    assert restore(tmp_path, {"step": 0}) == 1
    shutil.rmtree(tmp_path / "attempt-0001")
    with pytest.raises(CheckpointError, match="none can be used"):
        restore(tmp_path, {"step": 0})


@pytest.mark.parametrize("damage", [lambda seal: flip_a_bit(seal, 20), os.unlink])
def test_a_damaged_seal_hides_no_checkpoint(tmp_path, capfd, damage):
    save(tmp_path, {}, 1)
    save(tmp_path, {}, 2)
    shutil.rmtree(next(tmp_path.glob("attempt-0002/step-*")))
    damage(tmp_path / "attempt-0002/resumed-from.json")

    assert restore(tmp_path, {}) == 1 and "WARNING" in capfd.readouterr().err


def test_a_newer_format_is_refused(tmp_path):
    save(tmp_path, {}, 0)
    [receipt] = tmp_path.rglob(RECEIPT)

    for text in (json.dumps({"format": 99}).encode(), files.encode_record(files.Record(format=99))):
        receipt.write_bytes(text)
        with pytest.raises(CheckpointError, match="newer slurmrecover"):
            restore(tmp_path, {})


def test_a_folder_within_the_checkpoint_is_not_taken_for_an_empty_one(tmp_path):
    save(tmp_path, {}, 0)

    for inner in (tmp_path / "attempt-0001", next(tmp_path.glob("*/step-*"))):
        with pytest.raises(CheckpointError, match="inside a checkpoint folder"):
            restore(inner, {})


def test_snapshots_write_no_file_until_the_end(tmp_path):
    with Checkpointer(tmp_path, {"x": 1}) as ckpt:
        for step in range(5):
            ckpt.snapshot(step)
        assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {".lock", "resumed-from.json"}

    assert steps_on_disk(tmp_path) == [3, 4]


def test_old_checkpoints_are_pruned_while_the_job_runs_and_other_files_are_left(tmp_path):
    (tmp_path / "notes.txt").touch()
    with Checkpointer(tmp_path, {"x": 1}, persist_every="10ms", keep=3) as ckpt:
        for _ in ckpt.steps(2000):
            time.sleep(0.01)
            if (found := steps_on_disk(tmp_path)) and found[0] > 10:
                break
        else:
            pytest.fail("nothing was pruned")
    save(tmp_path, {"x": 1}, 10**6, 10**6 + 1, 10**6 + 2, 10**6 + 3, keep=3)

    assert steps_on_disk(tmp_path) == [10**6 + 1, 10**6 + 2, 10**6 + 3]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "attempt-0002", "notes.txt"]


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    with Checkpointer(tmp_path, {}) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step)
            ckpt.wait()
            if step == 2:
                next(tmp_path.glob(f"*/step-*2/{SHARD}")).unlink()
    assert steps_on_disk(tmp_path) == [1, 3]

    flip_a_bit(next(tmp_path.glob(f"*/step-*3/{SHARD}")))
    save(tmp_path, {}, 4)
    assert steps_on_disk(tmp_path) == [1, 4]


def test_files_take_the_group_and_the_mode_of_a_shared_folder(tmp_path):
    group = 12345 if os.getuid() == 0 else os.getgroups()[-1]
    os.chown(tmp_path, -1, group)
    tmp_path.chmod(0o2770)
    before = os.umask(0o007)
    try:
        save(tmp_path, {}, 0)
    finally:
        os.umask(before)

    found = {(stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) for path in tmp_path.rglob("*")}
    assert found == {(0o2770, group), (0o660, group)}


WRITER = """
import sys
from slurmrecover import Checkpointer
with Checkpointer(sys.argv[1], state := {"step": 0}) as ckpt:
    ckpt.restore()
    for step, _ in enumerate(sys.stdin):
        state["step"] = step
        ckpt.save(step)
        ckpt.wait()
        print(step, flush=True)
"""


@pytest.fixture
def other_job(tmp_path):
    command, environment = [sys.executable, "-c", WRITER, tmp_path], os.environ | {"SLURM_JOB_ID": "7"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        job.save = lambda: print(file=job.stdin, flush=True) or job.stdout.readline().strip()
        assert job.save() == "0"
        yield job


def test_a_second_job_may_read_but_not_write(tmp_path, other_job):
    with pytest.raises(CheckpointError, match=rf"in use by another job, 7 \(process {other_job.pid} on "):
        next(Checkpointer(tmp_path, {"step": 0}).steps(9))

    with Checkpointer(tmp_path, {"step": 0}) as reader:
        assert reader.restore() == 0
        assert other_job.save() == "1"
        other_job.communicate()
        with pytest.raises(CheckpointError, match=r"Another job has written to .* since this one restored"):
            reader.save(1)
    assert (other_job.returncode, restore(tmp_path, {"step": 0})) == (0, 1)


def test_a_run_that_was_started_twice_waits_for_its_twins_end(tmp_path, other_job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(CheckpointError, match="in use by another job, 7"):
        next(Checkpointer(tmp_path, {"step": 0}).steps(3))

    monkeypatch.setenv("SLURM_JOB_NODELIST", "elsewhere")
    threading.Timer(4, other_job.kill).start()
    with Checkpointer(tmp_path, {"step": 0}) as ckpt:
        assert list(ckpt.steps(3)) == [1, 2]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_restart_takes_over_from_its_own_stuck_run_which_then_stops(tmp_path, other_job, monkeypatch, by_hand):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with Checkpointer(tmp_path, {"step": 0}) as ckpt:
        assert not by_hand or (ckpt.restore(), other_job.save()) == (0, "1")
        assert list(ckpt.steps(3)) == [1, 2]

    other_job.save()
    assert "give each job a folder of its own" in other_job.communicate()[1]
    assert restore(tmp_path, {"step": 0}) == 2


def test_a_launch_that_was_cut_off_does_not_take_the_folder_from_a_later_one(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURMRECOVER_LAUNCH", "2")
    save(tmp_path, {"step": 0}, 5)
    before = (tmp_path / ".lock").read_text()

    monkeypatch.setenv("SLURMRECOVER_LAUNCH", "1")
    with pytest.raises(CheckpointError, match="A later run of this job has taken"):
        save(tmp_path, {"step": 0}, 6)

    assert steps_on_disk(tmp_path) == [5] and (tmp_path / ".lock").read_text() == before
    (tmp_path / ".lock").write_text(json.dumps(json.loads(before) | {"since": 1}))  # an old job with the same number
    save(tmp_path, {"step": 0}, 6)
    assert steps_on_disk(tmp_path) == [5, 6]


def test_an_attempt_that_is_half_made_is_removed_by_the_next_and_not_by_a_stuck_run(tmp_path, other_job):
    (half_made := tmp_path / ".new-0123456789abcdef").mkdir()
    assert [other_job.save() for _ in range(4)] == ["1", "2", "3", "4"]
    other_job.communicate()
    assert half_made.exists() and 0 not in steps_on_disk(tmp_path)

    save(tmp_path, {"step": 0}, 5)
    assert not half_made.exists()
