"""What stays on disk: planned steps, pins, the best; going back; and the hook for uploads."""

import json
import shutil
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from cluster import wait_for
from saving import crash, flip_a_bit, in_a_mount_namespace, on_ranks, restore, save, steps_on_disk

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.checkpoint.folder import Folder, Mark
from slurmrecover.checkpoint.retention.hook import DurableHook
from slurmrecover.checkpoint.retention.policy import Progress
from slurmrecover.checkpoint.retention.pruner import Pruner
from slurmrecover.checkpoint.settings import Settings


def run(folder, total, back_to=None, **options):
    with Checkpointer(folder, state := {"w": np.zeros(1)}, **{"persist_every": 1} | options) as ckpt:
        ckpt.restore(step=back_to)
        done = [step for step in ckpt.steps(total) if state["w"].__iadd__(1)]
    assert state["w"] == total
    return done


def test_flushes_push_out_nothing_that_was_planned_and_do_not_pile_up(tmp_path):
    save(tmp_path, {}, 10, 20, 30, keep=3)
    for step in range(31, 41, 2):
        (ckpt := Checkpointer(tmp_path, {}, keep=3)).restore()
        ckpt.snapshot(step)
        ckpt.snapshot(step + 1)
        wait_for(lambda step=step: step - 2 not in steps_on_disk(tmp_path))
        crash(ckpt)

    assert steps_on_disk(tmp_path) == [10, 20, 30, 38, 39, 40]
    save(tmp_path, {}, 50, keep=3)
    assert steps_on_disk(tmp_path) == [20, 30, 50]
    assert len(list(tmp_path.glob("attempt-*"))) == 2 and restore(tmp_path, {}, step=20) == 20


def test_a_step_that_is_saved_twice_takes_one_place(tmp_path):
    save(tmp_path, {}, 1, 2, 2, 2)

    assert steps_on_disk(tmp_path) == [1, 2]


def test_a_save_without_a_restore_replaces_a_run_only_when_told_to(tmp_path):
    with Checkpointer(tmp_path, {}, best="min") as ckpt:
        for step in (97, 98, 99):
            ckpt.save(step, keep=step == 97, metric=0)

    for call in (Checkpointer.save, Checkpointer.snapshot):
        with (
            pytest.raises(CheckpointError, match=r"holds step 99 .* overwrite=True"),
            Checkpointer(tmp_path, {}) as ckpt,
        ):
            call(ckpt, 0)
    with Checkpointer(tmp_path, {}, overwrite=True, best="min") as ckpt:
        ckpt.save(0, metric=5)
        ckpt.wait()
        assert 99 in steps_on_disk(tmp_path)
        ckpt.save(1)

    assert (steps_on_disk(tmp_path), restore(tmp_path, {}), restore(tmp_path, {}, "best")) == ([0, 1, 97], 1, 0)


UNFINISHED = """
import contextlib, pathlib, subprocess, sys, numpy as np
from slurmrecover import Checkpointer
folder = pathlib.Path(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4500k", "none", folder], check=True)
for run in range(4):
    with Checkpointer(folder, {"w": np.zeros(1 << 17)}) as ckpt:
        ckpt.restore()
        ckpt.save(10 * run)
        ckpt.wait()
    (unfinished := max(folder.glob("attempt-*")) / f"step-{10 * run + 1:09}").mkdir()
    with contextlib.suppress(OSError):  # as the other ranks leave it when one's host dies
        (unfinished / "rank-00001.safetensors").write_bytes(bytes(int(sys.argv[2])))
print(*sorted(int(path.name[5:]) for path in folder.glob("*/step-*")))
"""


@pytest.mark.parametrize("size", [2 << 20, 9 << 20], ids=["nearly full", "to the last block"])
def test_a_dead_runs_unfinished_steps_make_room(tmp_path, size):
    assert in_a_mount_namespace(UNFINISHED, tmp_path, str(size)).stdout == "20 30 31\n"


def test_keep_every_in_steps_and_over_restarts(tmp_path):
    run(tmp_path, 25, keep_every=10, persist_every="1h")
    run(tmp_path, 47, persist_every=2)

    assert steps_on_disk(tmp_path) == [9, 19, 45, 46]


@pytest.mark.parametrize(("steps", "kept"), [(range(1, 27), [10, 20]), (range(0, 45, 4), [0, 12, 20, 32])])
def test_keep_every_in_a_loop_of_the_jobs_own(tmp_path, steps, kept):
    with Checkpointer(tmp_path, {}, keep_every=10) as ckpt:
        for step in steps:
            ckpt.snapshot(step)
            if step % 2 == 0:
                ckpt.save(step)
        ckpt.wait()

    assert steps_on_disk(tmp_path)[:-2] == kept


def test_a_pin_holds_for_a_job_that_dies_at_once_and_can_be_lifted_while_one_runs(tmp_path, run_cli):
    (ckpt := Checkpointer(tmp_path, {})).save(1, keep=True)
    assert next(tmp_path.glob("*/step-*1/pinned"))
    crash(ckpt)

    with Checkpointer(tmp_path, {}) as ckpt:
        for step in ckpt.steps(14):
            ckpt.save(keep=step == 4)
            ckpt.wait()
            if step == 6:
                assert run_cli("checkpoint", "pin", tmp_path, 6).stdout == "Step 6 is pinned.\n"
            if step == 11:
                assert run_cli("checkpoint", "unpin", tmp_path, 4).returncode == 0

    assert steps_on_disk(tmp_path) == [1, 6, 12, 13]
    assert "complete, pinned" in run_cli("checkpoint", "list", tmp_path).stdout.splitlines()[-1]


@pytest.mark.parametrize(("best", "kept"), [("min", [3, 1]), ("max", [4, 0])])
def test_the_best_by_a_metric_stay_over_restarts(tmp_path, run_cli, best, kept):
    for step, metric in enumerate([7, np.float32(2), float("nan"), torch.tensor(1.0), 9, 2, 7, None, None]):
        with Checkpointer(tmp_path, {}, best=best, keep_best=2) as ckpt:
            ckpt.restore()
            ckpt.save(step, metric=metric)

    assert steps_on_disk(tmp_path) == [*sorted(kept), 7, 8] and restore(tmp_path, {}, "best") == kept[0]
    listed = json.loads(run_cli("checkpoint", "list", "--json", tmp_path).stdout)["checkpoints"]
    assert [(each["step"], each["metric"]) for each in listed if each["best"]] == [(kept[0], 1 if best == "min" else 9)]


def with_a_metric_on_the_last_rank(folder):
    calls = []
    with Checkpointer(folder, {}, best="max", on_durable=lambda step, path: calls.append(step)) as ckpt:
        for step in range(5):
            ckpt.save(step, metric=-abs(step - 1) if dist.get_rank() else None)
    return calls, restore(folder, {}, "best")


def test_any_rank_may_have_the_metric_and_rank_0_calls_the_hook(tmp_path):
    assert on_ranks(2, with_a_metric_on_the_last_rank, tmp_path) == [([0, 1, 2, 3, 4], 1), ([], 1)]


@pytest.mark.parametrize("by_command", [False, True])
def test_going_back_deletes_nothing_and_can_be_undone(tmp_path, run_cli, by_command):
    run(tmp_path, 10, keep=4)
    if by_command:
        assert "later steps 8, 9 are pinned" in run_cli("checkpoint", "rollback", tmp_path, 7).stdout

    assert run(tmp_path, 20, None if by_command else 7)[0] == 8
    assert steps_on_disk(tmp_path) == [8, 9, 18, 19]
    assert run_cli("checkpoint", "rollback", tmp_path, 9).returncode == 0
    assert run(tmp_path, 13) == [10, 11, 12] and steps_on_disk(tmp_path) == [8, 9, 11, 12, 18, 19]


def test_looking_at_an_earlier_step_changes_nothing(tmp_path):
    run(tmp_path, 10)
    before = sorted(tmp_path.rglob("*"))

    assert (restore(tmp_path, state := {"w": np.zeros(1)}, step=8), state["w"]) == (8, 9)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_script_that_goes_back_does_so_once_and_not_at_each_restart(tmp_path, monkeypatch):
    run(tmp_path, 10, keep_every=5)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert run(tmp_path, 7, back_to=4) == [5, 6]

    for restart in (1, 2):
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restart))
        assert run(tmp_path, 7 + restart, back_to=4) == [6 + restart]
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert run(tmp_path, 7, back_to=4) == [5, 6]


def test_a_step_that_two_runs_have_left_is_chosen_by_its_attempt(tmp_path, run_cli):
    save(tmp_path, {"run": 1}, 1, 2)
    with Checkpointer(tmp_path, state := {"run": 0}) as ckpt:
        ckpt.restore(step=1)
        state["run"] = 2
        ckpt.save(2, keep=True)

    assert "choose one with --attempt" in run_cli("checkpoint", "unpin", tmp_path, 2).stderr
    assert (restore(tmp_path, state, step=2), state) == (2, {"run": 2})
    assert run_cli("checkpoint", "rollback", tmp_path, 2, "--attempt=1").returncode == 0
    assert (restore(tmp_path, state), state) == (2, {"run": 1})


def test_a_script_that_counts_from_0_after_its_restore_pushes_nothing_out(tmp_path, capfd):
    save(tmp_path, {}, 900, 1000)
    save(tmp_path, {}, 0, 1, 2)

    assert steps_on_disk(tmp_path) == [1, 2, 900, 1000] and restore(tmp_path, {}) == 2
    assert "step 0 comes before step 1000, which was restored" in capfd.readouterr().err


def test_the_last_checkpoints_hook_is_called_again_by_a_run_that_has_nothing_to_do(tmp_path):
    calls = []
    run(tmp_path, 2, on_durable=lambda step, _: sys.exit(1))
    for _ in range(2):
        run(tmp_path, 2, on_durable=lambda step, _: calls.append(step))

    assert calls == [0, 1]


def with_a_slow_last_upload(folder):
    with Checkpointer(folder, {}, on_durable=lambda *_: (time.sleep(0.5), (folder / "uploaded").touch())) as ckpt:
        for _ in ckpt.steps(2):
            ckpt.save(keep=dist.get_rank() == 1)
        return (folder / "uploaded").exists(), len(list(folder.glob("*/step-*0/pinned")))


def test_all_ranks_wait_for_the_last_upload_and_any_may_pin(tmp_path):
    assert on_ranks(2, with_a_slow_last_upload, tmp_path) == [(True, 1)] * 2


def test_a_step_that_cannot_be_had_is_an_error_and_never_another_step(tmp_path, run_cli):
    run(tmp_path, 10)
    flip_a_bit(next(tmp_path.glob("*/step-*9/*.safetensors")))

    for step, words in [
        (3, "holds no step 3; choose one of 8, 9"),
        (9, "is damaged"),
        ("best", "no step with a metric"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            restore(tmp_path, {"w": np.zeros(1)}, step)
    with pytest.raises(CheckpointError, match="holds no step 0, nor any other"):
        restore(tmp_path / "new", {}, 0)
    for command, words in [("pin", "holds no step 3"), ("unpin", "no pinned step 3"), ("rollback", "holds no step 3")]:
        assert words in run_cli("checkpoint", command, tmp_path, 3).stderr


def test_a_running_job_is_not_rolled_back(tmp_path, run_cli):
    with Checkpointer(tmp_path, {}) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        assert "A job is writing" in run_cli("checkpoint", "rollback", tmp_path, 1).stderr


def test_a_slow_upload_holds_up_no_step_and_finds_each_checkpoint_whole(tmp_path):
    may_go_on = threading.Event()

    def upload(step, path):
        may_go_on.wait()
        shutil.copytree(path, tmp_path / f"uploaded-{step}/attempt-0001" / path.name)

    with Checkpointer(tmp_path / "ckpt", state := {"step": 0}, on_durable=upload) as ckpt:
        for state["step"] in range(6):
            ckpt.save(state["step"])
            ckpt.wait()
        may_go_on.set()

    for step in range(6):
        assert (restore(tmp_path / f"uploaded-{step}", state), state["step"]) == (step, step)


def test_saves_wait_for_uploads_that_fall_behind_and_none_is_left_out(tmp_path):
    uploaded, may_go_on, behind = [], threading.Event(), []

    def upload(step, path):
        may_go_on.wait(5)
        uploaded.append(step)

    with Checkpointer(tmp_path, {}, on_durable=upload) as ckpt:
        for step in range(13):
            if step == 10:
                threading.Timer(0.7, may_go_on.set).start()
            ckpt.save(step)
            ckpt.wait()
            behind.append(step + 1 - len(uploaded))

    assert max(behind) == 10 and uploaded == list(range(13))


def test_the_hook_needs_no_later_call_and_passes_over_a_diverged_step(tmp_path):
    calls = []
    with Checkpointer(tmp_path, state := {"w": np.zeros(4)}, on_durable=lambda step, _: calls.append(step)) as ckpt:
        ckpt.save(0)
        wait_for(lambda: calls)
        state["w"] += np.nan
        ckpt.save(1)

    assert calls == [0]


def test_a_hook_that_fails_stops_nothing_and_the_next_run_calls_it_again(tmp_path, capfd):
    save(tmp_path, {}, 1, 2, on_durable=lambda step, _: 1 / (step - 2), keep=3)
    assert "on_durable failed for step 2 with ZeroDivisionError" in capfd.readouterr().err

    calls = []
    save(tmp_path, {}, 3, on_durable=lambda step, _: calls.append(step), keep=3)
    assert sorted(calls) == [2, 3]


class SlowFolder(Folder):
    """Its file system holds up every sync until `goes_on` is set."""

    def __init__(self, path):
        super().__init__(path, 30)
        self.is_waiting, self.goes_on = threading.Event(), threading.Event()

    def sync(self, snapshot):
        self.is_waiting.set()
        self.goes_on.wait(30)
        super().sync(snapshot)


def test_a_step_that_is_pruned_between_its_mark_and_its_sync_is_no_outage(tmp_path):
    save(tmp_path, {}, 1, 2)
    latest = (folder := SlowFolder(tmp_path)).snapshots()[0]
    pruner = Pruner(folder, latest.attempt, Settings(keep=1), None)
    pruner.label(1, {Mark.FINITE})
    assert folder.is_waiting.wait(30)
    pruner.prune(Progress(latest, frozenset(), latest))
    wait_for(lambda: steps_on_disk(tmp_path) == [2])

    folder.goes_on.set()

    for _ in range(20):
        time.sleep(0.01)
        pruner.look()
        assert pruner.outage.error is None
    pruner.close()


def test_a_step_is_not_pruned_before_its_mark_for_on_durable_is_written(tmp_path):
    save(tmp_path, {}, 1, 2, 3)
    latest, called = (folder := SlowFolder(tmp_path)).snapshots()[0], []
    hook = DurableHook(folder, lambda step, _: called.append(step))
    pruner = Pruner(folder, latest.attempt, Settings(keep=1), hook)
    pruner.label(3, {Mark.FINITE})
    assert folder.is_waiting.wait(30)
    pruner.label(2, {Mark.PLANNED})
    pruner.prune(Progress(latest, frozenset(), latest))
    wait_for(lambda: 1 not in steps_on_disk(tmp_path))

    folder.goes_on.set()
    pruner.finish()
    hook.finish()
    pruner.close()

    assert called == [2]
