"""Checkpointer outside Slurm, with a keeper process of its own."""

import collections
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from cluster import wait_for

from slurmrecover import Checkpointer, CheckpointError

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def save(folder, state, *steps, **options):
    with Checkpointer(folder, state, **options) as ckpt:
        ckpt.restore()
        for step in steps:
            state.update({"step": step} if "step" in state else {})
            ckpt.save(step)
            ckpt.wait()


def restore(folder, state):
    with Checkpointer(folder, state) as ckpt:
        return ckpt.restore()


def steps_on_disk(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("attempt-*/step-*"))


def test_arrays_and_plain_values_come_back_in_place(tmp_path):
    def arrays(fill):
        return [np.full((2, 3), fill, "f4").T, np.full(3, fill, "i1"), np.full((), fill, "f8"), np.zeros((0, 2))]

    plain = {1: None, (2, "a"): [True, 2**80, -0.1, float("inf"), "ü"], "b": b"\0\xff", "set": {3}, "pair": Pair(1, 2)}
    save(tmp_path, {"arrays": arrays(7), "plain": plain, "a.b": np.ones(1), "a": {"b": np.float32(2)}}, 5)
    state = {"arrays": arrays(0), "plain": {"pair": Pair(0, 0), "gone": 1}, "a.b": None, "a": {}}
    held = list(state["arrays"])

    assert restore(tmp_path, state) == 5
    assert all(np.array_equal(mine, saved) for mine, saved in zip(held, arrays(7), strict=True))
    assert state["plain"] == plain and state["plain"]["pair"].right == 2
    assert (state["a.b"].tolist(), repr(state["a"]["b"])) == ([1.0], repr(np.float32(2)))


def test_tensors_come_back_and_the_shard_is_plain_safetensors(tmp_path):
    saved = {
        "bf": torch.randn(3, 5).bfloat16().T,
        "flag": torch.tensor(True),
        "none": torch.zeros(0),
        "i": torch.arange(3),
    }
    save(tmp_path, dict(saved), 0)
    state = {"bf": torch.nn.Parameter(torch.zeros(5, 3, dtype=torch.bfloat16)), "flag": None, "none": None, "i": None}

    assert restore(tmp_path, state) == 0
    [shard] = tmp_path.rglob("*.safetensors")
    for loaded in (state, safetensors.torch.load_file(shard)):
        assert all(torch.equal(loaded[name], tensor) for name, tensor in saved.items())


def train(folder, stop_after=None):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.BatchNorm1d(4))
    optim = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optim, [3, 15])
    state = {"model": model, "optim": optim, "scheduler": scheduler, "rng": np.random.default_rng(1)}
    done = []
    with Checkpointer(folder, state, snapshot_every=5) as ckpt:
        for step in ckpt.steps(20):
            noise = random.random() + np.random.rand() + state["rng"].random()
            optim.zero_grad()
            (model(torch.randn(8, 4)) - noise).square().mean().backward()
            optim.step()
            scheduler.step()
            done.append(step)
            if step == stop_after:
                break
    return done, [value.tolist() for value in model.state_dict().values()]


def test_an_interrupted_run_resumes_exactly_and_a_finished_one_has_nothing_to_do(tmp_path):
    _, undisturbed = train(tmp_path / "whole")
    train(tmp_path / "cut", stop_after=12)

    assert train(tmp_path / "cut") == (list(range(10, 20)), undisturbed)
    assert train(tmp_path / "cut") == ([], undisturbed)


COUNTER = """
import sys, numpy as np
from slurmrecover import Checkpointer
state = {"array": np.zeros(2_000_000, np.int64), "plain": 0}
with Checkpointer(sys.argv[1], state, snapshot_every=1, persist_every=7) as ckpt:
    for step in ckpt.steps(10**9):
        print(step, flush=True)
        state["array"] += 1
        state["plain"] += 1
"""


def test_a_kill_at_any_moment_leaves_one_whole_step(tmp_path):
    moments, resumed = random.Random(0), -1
    for _ in range(6):
        command = [sys.executable, "-c", COUNTER, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as trainer:
            assert [int(trainer.stdout.readline()) - resumed for _ in range(3)] == [1, 2, 3]
            time.sleep(moments.uniform(0, 0.2))
            trainer.kill()
            trainer.stderr.read()  # the keeper shares it, so this waits for its flush
        state, before = {"array": np.zeros(2_000_000, np.int64), "plain": 0}, resumed
        resumed = restore(tmp_path, state)

        assert resumed > before
        assert state["plain"] == resumed + 1 and (state["array"] == resumed + 1).all()


def test_snapshots_write_no_file_until_the_end(tmp_path):
    with Checkpointer(tmp_path, {"x": 1}) as ckpt:
        for step in range(5):
            ckpt.snapshot(step)
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]

    assert steps_on_disk(tmp_path) == [3, 4]


def test_durations_persist_and_old_checkpoints_are_pruned(tmp_path):
    with Checkpointer(tmp_path, {"x": 1}, persist_every="10ms", keep=3) as ckpt:
        for step in ckpt.steps(10**6):
            time.sleep(0.01)
            if step > 10 and len(steps_on_disk(tmp_path)) > 1:
                break
    save(tmp_path, {"x": 1}, 10**6, 10**6 + 1, 10**6 + 2, 10**6 + 3, keep=3)

    assert steps_on_disk(tmp_path) == [10**6 + 1, 10**6 + 2, 10**6 + 3]


def flip_a_bit(step):
    data = bytearray((step / "rank-00000.safetensors").read_bytes())
    data[-1] ^= 1
    (step / "rank-00000.safetensors").write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda step: os.truncate(step / "rank-00000.safetensors", 100),
        lambda step: (step / "rank-00000.safetensors").unlink(),
        lambda step: (step / "rank-00000.receipt.json").write_text("{"),
    ],
)
def test_damage_falls_back_loudly_and_never_to_nothing(tmp_path, capfd, damage):
    save(tmp_path, {"step": 0}, 1, 2)
    older, newer = sorted(tmp_path.glob("*/step-*"))
    state = {"step": 0}

    damage(newer)
    assert (restore(tmp_path, state), state["step"]) == (1, 1)
    assert "WARNING" in capfd.readouterr().err

    damage(older)
    with pytest.raises(CheckpointError, match="none can be used"):
        restore(tmp_path, state)


def test_a_receipt_that_arrives_after_the_seal_is_ignored(tmp_path):
    save(tmp_path, {"step": 0}, 1, 9)
    [late] = tmp_path.glob("*/step-*9/*.receipt.json")
    aside = late.rename(tmp_path / "aside")
    with Checkpointer(tmp_path, {"step": 0}) as ckpt:
        assert ckpt.restore() == 1
        ckpt.snapshot(2)
    aside.rename(late)

    assert restore(tmp_path, {"step": 0}) == 2
    shutil.rmtree(next(tmp_path.glob("attempt-0002/step-*")))
    assert restore(tmp_path, {"step": 0}) == 1
    shutil.rmtree(tmp_path / "attempt-0001")
    with pytest.raises(CheckpointError, match="none can be used"):
        restore(tmp_path, {"step": 0})


def test_saving_and_restoring_with_one_object(tmp_path):
    state = {"x": np.zeros(2)}
    with Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(3)
        state["x"] += 1
        assert ckpt.restore() == 3
        assert state["x"].tolist() == [0, 0]
        ckpt.save(4)
    assert restore(tmp_path, state) == 4


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"x": np.zeros(3)}, r"x is float64\[3\] in the job, but the array float64\[2\]"),
        ({"x": np.zeros(2), "y": 1}, r"holds \['x'\], but the job's state has \['x', 'y'\]"),
        ({"x": torch.nn.Linear(1, 1)}, "x has a state_dict"),
    ],
)
def test_state_that_does_not_match(tmp_path, state, words):
    save(tmp_path, {"x": np.zeros(2)}, 0)

    with pytest.raises(CheckpointError, match=words):
        restore(tmp_path, state)


@pytest.mark.parametrize(
    ("state", "options", "words"),
    [
        ({"a": [object()]}, {}, "a.0 is a object, which cannot be saved"),
        ({"a": np.array(["text"])}, {}, "a has the type <U4"),
        ([], {}, "pass a dict"),
        ({}, {"snapshot_every": "often"}, "snapshot_every='often' is neither"),
        ({}, {"persist_every": 0}, "persist_every=0 is neither"),
        ({}, {"persist_every": 1.5}, "persist_every=1.5 is neither"),
        ({}, {"keep": 1}, "at least 2"),
    ],
)
def test_bad_arguments(tmp_path, state, options, words):
    with pytest.raises(CheckpointError, match=words), Checkpointer(tmp_path, state, **options) as ckpt:
        ckpt.save(0)


def test_steps_count_the_whole_run(tmp_path):
    with Checkpointer(tmp_path, {}) as ckpt:
        assert (list(ckpt.steps(2)), list(ckpt.steps(4))) == ([0, 1], [2, 3])
        with pytest.raises(CheckpointError, match="all epochs' steps"):
            list(ckpt.steps(4))
        with pytest.raises(CheckpointError, match="whole number"):
            list(ckpt.steps(1e3))


def test_several_ranks_that_cannot_agree_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")

    with pytest.raises(CheckpointError, match="init_process_group"):
        Checkpointer(tmp_path, {})
    save(tmp_path, {}, 1, independent=True)
    assert steps_on_disk(tmp_path) == [1]


def test_a_folder_that_cannot_be_used_or_vanishes(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Cannot use the checkpoint folder"):
        save(tmp_path / "file/ckpt", {}, 0)

    with pytest.raises(CheckpointError, match="No such file"), Checkpointer(tmp_path / "ckpt", {}) as ckpt:
        ckpt.snapshot(0)
        shutil.rmtree(tmp_path / "ckpt")
        ckpt.save(1)
        ckpt.wait()


def test_a_dead_keeper_is_an_error(tmp_path):
    def keepers():
        with open(f"/proc/self/task/{os.getpid()}/children") as children:
            return {int(pid) for pid in children.read().split()}

    before = keepers()
    with pytest.raises(CheckpointError, match="keeper process has ended"), Checkpointer(tmp_path, {}) as ckpt:
        ckpt.snapshot(0)
        [keeper] = wait_for(lambda: keepers() - before)
        os.kill(keeper, signal.SIGKILL)
        ckpt.save(1)
        ckpt.wait()


def test_a_newer_format_is_refused(tmp_path):
    save(tmp_path, {}, 0)
    [receipt] = tmp_path.rglob("*.receipt.json")
    receipt.write_text(json.dumps({"format": 99}))

    with pytest.raises(CheckpointError, match="newer slurmrecover"):
        restore(tmp_path, {})
