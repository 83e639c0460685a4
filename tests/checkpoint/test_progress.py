"""Hangs, stragglers and losses, on real ranks without Slurm."""

import ctypes
import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from saving import on_ranks
from torch import nn

from slurmrecover import Checkpointer, CheckpointError


def with_its_watcher(pid):
    children = [int(each) for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()]
    return [pid, *(each for each in children if b"watcher" in Path(f"/proc/{each}/cmdline").read_bytes())]


def release_after_the_report(folder, pid):
    while not list(folder.glob("ckpt/hangs/*.txt")):
        time.sleep(0.1)
    for each in with_its_watcher(pid):
        os.kill(each, signal.SIGCONT)
    os.write(os.open(folder / "gate", os.O_RDWR), b".")


def get_stuck(how, gate):
    if how == "deadlocked":
        os.read(gate, 1)
    elif how == "with the GIL":
        ctypes.PyDLL(None).read(gate, ctypes.create_string_buffer(1), 1)
    else:
        for pid in reversed(with_its_watcher(os.getpid()) if how == "dead" else [os.getpid()]):
            os.kill(pid, signal.SIGSTOP)


def hang(folder, how, culprit):
    parallel = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    pids, gate = [None] * dist.get_world_size(), os.open(folder / "gate", os.O_RDWR)
    dist.all_gather_object(pids, os.getpid())
    if dist.get_rank() == (culprit + 1) % len(pids):
        threading.Thread(target=release_after_the_report, args=(folder, pids[culprit])).start()
    with Checkpointer(folder / "ckpt", {"model": parallel}, hang_after=2, snapshot_every=1000) as ckpt:
        for step in ckpt.steps(45):
            time.sleep(0.05)
            if step == 40 and dist.get_rank() == culprit:
                get_stuck(how, gate)
            parallel(torch.ones(2)).sum().backward()


@pytest.mark.parametrize(
    ("how", "culprit", "words"),
    [
        ("stopped", 0, r"rank 0 on \S+ is stopped by a signal in step 40"),
        ("deadlocked", 2, r"rank 2 on \S+ is missing from the collective .* in get_stuck"),
        ("with the GIL", 1, r"rank 1 on \S+ is .* in get_stuck"),
        ("dead", 1, r"rank 1 did not respond in step 40"),
    ],
)
def test_the_rank_that_stopped_first_is_named_once_and_the_job_is_left_alone(tmp_path, how, culprit, words):
    os.mkfifo(tmp_path / "gate")

    said = on_ranks(3, hang, tmp_path, how, culprit).said

    assert said.count("HANG") == 1 and re.search(f"HANG: no step for .*: {words}", said)
    [report] = (path.read_text() for path in tmp_path.glob("ckpt/hangs/*.txt"))
    assert "in backward" in report and ("in get_stuck" in report) == ("get_stuck" in words)


def pause(folder):
    """Rank 0 also loses its first watcher."""

    def evaluate(seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            exec(compile("time.sleep(0.02)", f"batch-{time.monotonic()}", "exec"))

    with Checkpointer(folder, {}, hang_after=2, on_hang="restart") as ckpt:
        for step in ckpt.steps(42):
            if step == 35 and dist.get_rank() == 0:
                while len(pids := with_its_watcher(os.getpid())) < 2:
                    time.sleep(0.1)
                os.kill(pids[1], signal.SIGKILL)
                while with_its_watcher(os.getpid())[1:] in ([], pids[1:]):
                    evaluate(0.1)
            if step == 40 and dist.get_rank() == 0:
                with ckpt.slow():
                    time.sleep(5)
                for _ in range(60):  # the other's deadline is longer if step 35 took long
                    if not (folder / "hangs").exists():
                        evaluate(1)
                evaluate(6)
            time.sleep(0.04)
            dist.barrier()
            was_called = (folder / "hangs").exists()
    return was_called


@pytest.mark.extended
def test_one_ranks_marked_pause_and_its_unmarked_work_keep_the_others_from_an_alarm(tmp_path):
    outcome = on_ranks(2, pause, tmp_path)
    assert "HANG" not in outcome.said and any(outcome), "the waiting rank must have made a call"


def straggle(folder, kind):
    class Unit(nn.Linear):
        def forward(self, inputs):
            time.sleep(seconds if kind == "FSDP2" else 0)
            return super().forward(inputs)

    model = parallel = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), Unit(2, 2))
    if kind == "DDP":
        parallel = nn.parallel.DistributedDataParallel(model)
    elif kind == "FSDP2":
        for each in (model[2], model):
            torch.distributed.fsdp.fully_shard(each)
    with Checkpointer(folder, {"model": model}, on_hang="ignore") as ckpt:
        for step in ckpt.steps(90):
            seconds = 0.05 if dist.get_rank() == 1 and step >= 36 else 0.025
            parallel(torch.randn(4, 2)).sum().backward()
            time.sleep(0 if kind == "FSDP2" else seconds)
            if kind == "by hand":
                with ckpt.collective():
                    dist.barrier()


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["DDP", "FSDP2", "by hand"])
def test_a_slow_rank_is_told_from_those_that_wait_for_it(tmp_path, kind):
    named = re.findall(r"rank (\d) is a straggler at step (\d+)", on_ranks(2, straggle, tmp_path, kind).said)
    assert [(rank, int(step) > 36) for rank, step in named] == [("1", True)]


@pytest.mark.parametrize("options", [{"on_hang": "kill"}, {"hang_after": "soon"}, {"stragglers": "yes"}])
def test_a_wrong_argument_is_named(tmp_path, options):
    with pytest.raises(CheckpointError, match=next(iter(options))):
        Checkpointer(tmp_path, {}, **options)


@pytest.mark.parametrize("loss", ["0.5", None, [1.0], torch.ones(2)])
def test_a_loss_is_one_number(tmp_path, loss):
    with pytest.raises(CheckpointError, match="takes one number"):
        Checkpointer(tmp_path, {}).report_loss(loss)


class OnFailedGpu(torch.Tensor):
    is_cuda = True

    @classmethod
    def __torch_function__(cls, function, kinds, arguments=(), options=None):
        if function in (torch.Tensor.clone, torch.Tensor.item):
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return super().__torch_function__(function, kinds, arguments, options)


def test_a_gpus_error_is_not_taken_for_a_wrong_argument(tmp_path):
    ckpt, number = Checkpointer(tmp_path, {}, best="min"), torch.ones(1).as_subclass(OnFailedGpu)
    with pytest.raises(RuntimeError, match="uncorrectable ECC"):
        ckpt.report_loss(number)
    with pytest.raises(RuntimeError, match="uncorrectable ECC"):
        ckpt.save(0, metric=number)
