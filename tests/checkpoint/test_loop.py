"""The calls of a training script, and when `steps()` snapshots and persists."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from saving import restore, save, steps_on_disk

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.checkpoint.schedule import Costs, persist_seconds, snapshot_seconds
from slurmrecover.checkpoint.settings import Every, Settings
from slurmrecover.checkpoint.stall import Stall

AUTOMATIC = Settings(Every(), Every(), 2, 0.01, None, None, (), (), False, True, "report", 5.0, True)


def test_saving_and_restoring_with_one_object(tmp_path):
    state = {"x": np.zeros(2)}
    with Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(3)
        state["x"] += 1
        assert ckpt.restore() == 3
        assert state["x"].tolist() == [0, 0]
        ckpt.save(4)
    assert restore(tmp_path, state) == 4


def test_what_is_changed_between_restore_and_steps_stays(tmp_path, capfd):
    save(tmp_path, {"rate": 1}, 2)
    capfd.readouterr()
    with Checkpointer(tmp_path, state := {"rate": 0}) as ckpt:
        ckpt.restore()
        state["rate"] += 10
        assert [(step, state["rate"]) for step in ckpt.steps(4)] == [(3, 11)]

    assert capfd.readouterr().err == (
        f"slurmrecover: resumed after step 2 in {tmp_path}; "
        "snapshots outlive only a crash of this process, because this is not a Slurm job.\n"
    )


def test_a_second_loop_goes_back_only_when_told_to(tmp_path, capfd):
    with Checkpointer(tmp_path, {}, snapshot_every=4) as ckpt:
        next(step for step in ckpt.steps(9) if step == 5)
        with pytest.raises(CheckpointError, match=r"call restore\(\) first"):
            next(ckpt.steps(9))
        assert (ckpt.restore(), next(ckpt.steps(9))) == (3, 4)

    assert "the loop was left in step 4, which is not saved" in capfd.readouterr().err


def test_a_step_that_is_saved_again_has_its_later_state(tmp_path, capfd):
    with Checkpointer(tmp_path, state := {"x": np.zeros(1), "best": 0}) as ckpt:
        for step in ckpt.steps(3):
            ckpt.save(step)
            state["best"] += 1
        other = {"x": None, "best": 0}
        assert restore(tmp_path, other) == 2 and other["best"] == 3
        state["x"] += 9
        ckpt.save(2)

    assert restore(tmp_path, other) == 2 and other["x"] == 9
    assert capfd.readouterr().err.count("make that the step's last call") == 1


def test_an_evaluation_restores_only_what_it_names(tmp_path):
    save(tmp_path, {"model": 1, "optim": 2}, 0)

    with Checkpointer(tmp_path, state := {"model": 0}) as ckpt:
        with pytest.raises(CheckpointError, match=r"call restore\(only=\['model'\]\)"):
            ckpt.restore()
        assert (ckpt.restore(only=["model"]), state) == (0, {"model": 1})


def test_steps_count_the_whole_run(tmp_path):
    with Checkpointer(tmp_path, {}) as ckpt:
        assert (list(ckpt.steps(2)), list(ckpt.steps(4))) == ([0, 1], [2, 3])
        with pytest.raises(CheckpointError, match="all epochs' steps"):
            list(ckpt.steps(4))
        with pytest.raises(CheckpointError, match="whole number"):
            list(ckpt.steps(1e3))
        with pytest.raises(CheckpointError, match="must count upwards"):
            ckpt.save(2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state": []}, "pass a dict"),
        ({"directory": None}, "pass a path"),
        ({"directory": "s3://bucket/run"}, "on a mounted file system"),
        ({"allow_pickle": "no"}, "neither True nor False"),
        ({"state": {"optim": {"state": {}, "param_groups": []}}}, "put the optimizer itself"),
        ({"snapshot_every": "often"}, "snapshot_every='often' is neither"),
        ({"persist_every": 0}, "persist_every=0 is neither"),
        ({"persist_every": 1.5}, "persist_every=1.5 is neither"),
        ({"keep": 1}, "at least 2"),
        ({"keep": "3"}, "at least 2"),
        ({"overhead": 1}, "for 1%, pass 0.01"),
        ({"mtbf": "soon"}, "mtbf='soon' is neither"),
        ({"timeout": 0}, "timeout=0 is neither"),
        ({"compression": "gzip"}, "choose None, 'lz4' or 'zstd'"),
        ({"replicated": "modle"}, r"replicated names 'modle', but the state's keys are \['model'\]"),
    ],
)
def test_bad_arguments(tmp_path, options, words):
    with pytest.raises(CheckpointError, match=words):
        Checkpointer(**{"directory": tmp_path, "state": {"model": 1}} | options)


def test_snapshots_stay_within_the_budget_whatever_the_failure_rate():
    costs = Costs(stall=0.2, write=30, direct=False)

    assert snapshot_seconds(AUTOMATIC, costs) == 20
    assert snapshot_seconds(AUTOMATIC._replace(overhead=0.05), costs) == 4
    assert snapshot_seconds(AUTOMATIC._replace(mtbf=60), costs) == 20
    assert snapshot_seconds(AUTOMATIC._replace(mtbf=9000), costs) == 60


def test_a_job_that_fails_more_often_persists_more_often():
    costs = Costs(stall=0.2, write=30, direct=False)

    assert persist_seconds(AUTOMATIC, costs, 8) == 1800
    assert round(persist_seconds(AUTOMATIC, costs, 16_384)) == 812
    assert persist_seconds(AUTOMATIC._replace(mtbf=60), costs, 8) == 300
    assert persist_seconds(AUTOMATIC, costs._replace(direct=True), 16_384) == 3000


class Costly:
    def __init__(self):
        self.taken_at = []

    def state_dict(self):
        self.taken_at.append(time.monotonic())
        time.sleep(0.1)

    def load_state_dict(self, state):
        pass


def test_by_default_a_young_job_writes_nothing(tmp_path):
    with Checkpointer(tmp_path, {}) as ckpt:
        assert not any(time.sleep(0.01) or steps_on_disk(tmp_path) for _ in itertools.islice(ckpt.steps(999), 60))


def test_the_measured_stall_spaces_the_snapshots_out(tmp_path):
    with Checkpointer(tmp_path, {"costly": (costly := Costly())}, overhead=0.1) as ckpt:
        for _ in ckpt.steps(10**6):
            time.sleep(0.05)
            if len(costly.taken_at) == 6:
                break

    # The first snapshot's capture is not counted, and it takes two slow ones to set the interval.
    assert min(np.diff(costly.taken_at)[2:]) > 0.5  # 1 s is asked for, and the floor is 0.25


def test_without_a_daemon_a_checkpoint_is_written_before_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 40))
    with Checkpointer(tmp_path, {}) as ckpt:
        assert any(time.sleep(0.01) or steps_on_disk(tmp_path) for _ in itertools.islice(ckpt.steps(10**6), 2000))


def test_a_flush_leaves_out_the_older_slot_once_the_newer_is_safe(tmp_path):
    for last_step, flushed in ((10, [4, 9]), (11, [9])):
        with Checkpointer(tmp_path / str(last_step), {"x": np.zeros(3_000_000)}, snapshot_every=5) as ckpt:
            next(step for step in ckpt.steps(99) if step == last_step)

        assert steps_on_disk(tmp_path / str(last_step)) == flushed


CRASHING = """
import os, sys, numpy as np
from slurmrecover import Checkpointer
state = {"array": np.zeros(4_000_000, np.int64)}
with Checkpointer(sys.argv[1], state, snapshot_every=1) as ckpt:
    for step in ckpt.steps(10**9):
        state["array"] += 1
        if os.fork() == 0:  # a loader's worker, which outlives us
            os.read(0, 1)
            os._exit(0)
        if step == 5:
            os.kill(os.getpid(), 9)
"""


def test_a_rerun_right_after_a_crash_finds_the_last_snapshot(tmp_path):
    with subprocess.Popen([sys.executable, "-c", CRASHING, tmp_path], stdin=subprocess.PIPE) as crashed:
        crashed.wait()
        with Checkpointer(tmp_path, state := {"array": np.zeros(4_000_000, np.int64)}) as ckpt:
            assert next(ckpt.steps(9)) == 5

    assert (state["array"] == 5).all()


@pytest.mark.slow
def test_kills_at_random_moments(tmp_path):
    proof = [sys.executable, Path(__file__).parents[2] / "benchmarks/checkpoint", f"--folder={tmp_path}"]
    result = subprocess.run([*proof, "kills", "--kills=24"], stdout=subprocess.PIPE, text=True, env=os.environ)

    assert result.returncode == 0 and "24 kills, 0 wrong" in result.stdout


def test_a_synthetic_commit_of_many_ranks(tmp_path):
    proof = [sys.executable, Path(__file__).parents[2] / "benchmarks/checkpoint", f"--folder={tmp_path}"]
    result = subprocess.run([*proof, "commit", "--ranks=64"], stdout=subprocess.PIPE, text=True, check=True)

    assert "| 64 | 129 |" in result.stdout


def test_one_slow_snapshot_does_not_lengthen_the_interval_but_two_do():
    stall, usual = Stall(), []
    for seconds in (0.01, 3, 0.01, 0.01, 2, 2, 0.01, 0.01):
        stall.seconds += seconds
        stall.end_snapshot()
        usual.append(stall.usual)

    assert usual == [0.01, 0.01, 0.01, 0.01, 0.01, 2, 2, 0.01]
