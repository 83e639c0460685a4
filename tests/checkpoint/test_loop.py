"""The calls of a training script, and when `steps()` snapshots and persists."""

import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from saving import on_ranks, restore, save, steps_on_disk

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.checkpoint.save.schedule import Costs, Schedule, Slowdown, Stall, persist_seconds, snapshot_seconds
from slurmrecover.checkpoint.settings import Settings

AUTOMATIC = Settings()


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
        "snapshots survive only a crash of this process, because this is not a Slurm job.\n"
    )


def test_a_second_loop_goes_back_only_when_told_to(tmp_path, capfd):
    with Checkpointer(tmp_path, {}, snapshot_every=4) as ckpt:
        next(step for step in ckpt.steps(9) if step == 5)
        with pytest.raises(CheckpointError, match=r"call restore\(\) first"):
            next(ckpt.steps(9))
        assert (ckpt.restore(), next(ckpt.steps(9))) == (3, 4)

    assert "the loop exited during step 4, which is not saved; step" in capfd.readouterr().err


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
        with pytest.raises(CheckpointError, match="as an integer"):
            list(ckpt.steps(1e3))
        with pytest.raises(CheckpointError, match="must increase"):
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
        ({"keep_every": "1h"}, "keep_every='1h' is not a positive integer"),
        ({"keep_best": 0}, "keep_best=0 is not a positive integer"),
        ({"best": "lowest"}, "must be one of 'min', 'max'"),
        ({"on_durable": "upload.sh"}, "cannot be called"),
        ({"allow_nan": ["modle"]}, "allow_nan names 'modle'"),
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


def test_a_metric_is_one_number_with_a_direction(tmp_path):
    with pytest.raises(CheckpointError, match='pass best="min" or "max"'):
        Checkpointer(tmp_path, {}).save(0, metric=1)
    with pytest.raises(CheckpointError, match="takes one number, but got dict"):
        Checkpointer(tmp_path, {}, best="min").save(0, metric={"loss": 1})


def test_snapshots_stay_within_the_budget_whatever_the_failure_rate():
    costs = Costs(stall=0.2, write=30, direct=False)

    assert snapshot_seconds(AUTOMATIC, costs) == 20
    assert snapshot_seconds(Settings(overhead=0.05), costs) == 4
    assert snapshot_seconds(Settings(mtbf=60), costs) == 20
    assert snapshot_seconds(Settings(mtbf=9000), costs) == 60


def test_a_job_that_fails_more_often_persists_more_often():
    costs = Costs(stall=0.2, write=30, direct=False)

    assert persist_seconds(AUTOMATIC, costs, 8) == 1800
    assert round(persist_seconds(AUTOMATIC, costs, 16_384)) == 812
    assert persist_seconds(Settings(mtbf=60), costs, 8) == 300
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


@pytest.mark.extended
def test_without_a_daemon_a_checkpoint_is_written_before_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 40))
    with Checkpointer(tmp_path, {}) as ckpt:
        assert any(time.sleep(0.01) or steps_on_disk(tmp_path) for _ in itertools.islice(ckpt.steps(10**6), 2000))


def test_a_flush_leaves_out_the_older_slot_once_the_newer_is_safe(tmp_path):
    for last_step, flushed in ((200, [99, 199]), (299, [199])):
        with Checkpointer(tmp_path / str(last_step), {"x": np.zeros(3_000_000)}, snapshot_every=100) as ckpt:
            next(step for step in ckpt.steps(999) if step == last_step or time.sleep(0.01 * (step > 199)))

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

    assert "| 64 | 131 |" in result.stdout


def test_one_slow_snapshot_does_not_lengthen_the_interval_but_two_do():
    stall, usual = Stall(), []
    for seconds in (0.01, 3, 0.01, 0.01, 2, 2, 0.01, 0.01):
        stall.seconds += seconds
        stall.end_snapshot()
        usual.append(stall.usual)

    assert usual == [0.01, 0.01, 0.01, 0.01, 0.01, 2, 2, 0.01]


def slowdowns(step_seconds, extra, transfer):
    """After each of 200 snapshots, whose copies last for two steps out of twelve."""
    slowdown, now = Slowdown(), 0.0
    for taken in range(0, 2400, 12):
        slowdown.begin(taken, 2, now)
        slowdown.end_last_step(taken + 2, now := now + step_seconds() + step_seconds() + extra)
        slowdown.end(taken + 12, now := now + sum(step_seconds() for _ in range(10)), transfer)
        yield slowdown.usual


@pytest.mark.parametrize(("extra", "transfer", "expected"), [(0.05, 0.08, 0.05), (9, 0.08, 0.08), (9, 0, 0), (0, 1, 0)])
def test_a_slowdown_counts_from_the_third_snapshot_and_never_exceeds_the_transfer(extra, transfer, expected):
    assert [*slowdowns(lambda: 0.1, extra, transfer)] == pytest.approx([0, 0, *[expected] * 198])


def test_uneven_steps_are_rarely_taken_for_a_slowdown():
    chance = random.Random(0)

    assert sum(each > 0 for each in slowdowns(lambda: chance.uniform(1, 5), 0, 5)) < 20


def test_a_copy_that_slows_the_next_steps_spaces_the_snapshots_out():
    schedule, costs, planned = Schedule(AUTOMATIC, 2, 0, True), Costs(0.004, 1, False, transfer=0.02), []
    for step in range(1000, 6000, 1000):
        planned.append((vote := schedule.propose(step, costs)).milliseconds)
        schedule.advance(step, vote._replace(steps_to_look=1), was_taken=True, was_persisted=False)
        time.sleep(0.03)
        schedule.slowdown.end_last_step(step + 1, time.monotonic())

    assert planned == pytest.approx([400, 400, 400, 2400, 2400], abs=1)


class Counted:
    def __init__(self):
        self.taken = 0

    def state_dict(self):
        self.taken += 1

    def load_state_dict(self, state):
        pass


def slow_down(folder, options, in_lockstep=True):
    """Returns how many slow steps it took to come to three snapshots, of 100."""
    with Checkpointer(folder, {"counted": (counted := Counted())}, stragglers=False, **options) as ckpt:
        for step in ckpt.steps(20_100):
            if step < 20_000:
                before = counted.taken
                continue
            time.sleep(0.05 if in_lockstep else 0.05 * (1 + dist.get_rank()))
            if in_lockstep and dist.is_initialized():
                dist.barrier()
            if counted.taken == before + 3:
                break
    if dist.is_initialized():
        dist.barrier()
    return step - 20_000


IN_SECONDS = [{"snapshot_every": "0.3s"}, {}, {"snapshot_every": 10**6, "persist_every": "0.3s"}]


@pytest.mark.parametrize("options", IN_SECONDS, ids=["snapshots", "automatic", "files"])
def test_intervals_in_seconds_hold_when_steps_slow_down(tmp_path, options):
    assert slow_down(tmp_path, options) < 60


@pytest.mark.parametrize("in_lockstep", [True, False])
def test_that_holds_for_several_ranks(tmp_path, in_lockstep):
    steps = on_ranks(3, slow_down, tmp_path, IN_SECONDS[0], in_lockstep)

    assert len(set(steps)) == 1 and steps[0] < 60


def change_pace_at_random(folder):
    chance, own = random.Random(0), random.Random(dist.get_rank())
    with Checkpointer(folder, state := {"step": 0}, snapshot_every="0.01s") as ckpt:
        for state["step"] in ckpt.steps(6000):
            if state["step"] % 300 > 290:
                time.sleep(own.uniform(0, 0.01))
                dist.barrier()
            if chance.random() < 0.003:
                ckpt.snapshot()
    return restore(folder, state), state["step"]


@pytest.mark.extended
def test_alarms_never_cross_the_ranks_other_calls(tmp_path):
    assert on_ranks(3, change_pace_at_random, tmp_path) == [(5999, 5999)] * 3


MPI_JOB = """
import sys, time, mpi4py
mpi4py.rc.thread_level = sys.argv[2]
from mpi4py import MPI
from slurmrecover import Checkpointer
with Checkpointer(sys.argv[1], {}, snapshot_every="0.2s") as ckpt:
    for step in ckpt.steps(10**6):
        if step >= 5000:
            time.sleep(0.03)
            MPI.COMM_WORLD.Barrier()
        if step == 5050:
            break
"""


@pytest.mark.parametrize("threads", ["multiple", "single"])
def test_and_for_mpi_with_or_without_threads(tmp_path, threads):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    subprocess.run([mpiexec, "-n=2", sys.executable, "-c", MPI_JOB, tmp_path, threads], check=True)

    assert steps_on_disk(tmp_path)[-1] > 5020
