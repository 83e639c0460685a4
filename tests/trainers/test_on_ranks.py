"""Both trainers on two ranks, with DDP and with FSDP2."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from restarts import EVERY_STEP, Run, Stream, rows
from saving import on_ranks

pytestmark = pytest.mark.slow


class Crash(BaseException):
    """Stands for the end of the process, after which a new model is no next trial."""


class CrashingRun(Run):
    def tick(self, step):
        if step == self._crash_at:
            raise Crash
        self.steps.append(step)


def join_job():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, TORCHELASTIC_RUN_ID="a")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GROUP_RANK="0")


def whole(module):
    return {k: (v.full_tensor() if hasattr(v, "full_tensor") else v).tolist() for k, v in module.state_dict().items()}


def fit(run, kind):
    import lightning
    from torch.distributed.fsdp import fully_shard
    from trainers.test_lightning import QUIET, Module, ema

    from slurmrecover import LightningCallback

    class Sharded(Module):
        def configure_model(self):
            for part in (self.backbone, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    module = (Sharded if kind == "fsdp2" else Module)(run)
    strategy = (
        lightning.pytorch.strategies.ModelParallelStrategy(dist.get_world_size(), 1) if kind == "fsdp2" else "ddp"
    )
    callbacks = [
        *([ema()] if kind == "ddp" else []),
        *([LightningCallback(run.folder, **EVERY_STEP)] if run.folder else []),
    ]
    options = {"devices": dist.get_world_size(), "strategy": strategy, "callbacks": callbacks, "max_epochs": 3}
    trainer = lightning.Trainer(accelerator="cpu", **options, **QUIET)
    trainer.fit(module, torch.utils.data.DataLoader(rows(24), 4, shuffle=True))
    return {name: value for name, value in whole(module).items() if "running" not in name}, module.history


def train(run, kind):
    from trainers import test_transformers as plain

    data = {"train_dataset": Stream(22, plain.sample), "max_steps": 8} if kind == "stream" else {}
    data = data or {"train_dataset": plain.NoisySamples(56), "max_steps": 10, "train_sampling_strategy": kind}
    return plain.train(run, setup="evaluating", **data)


def with_crashes(name, folder, kind, crashes):
    join_job()
    job, firsts = globals()[name], []
    expected = job(CrashingRun(None, folder), kind)
    for step in (*crashes, None):
        with contextlib.suppress(Crash):
            found = job(run := CrashingRun(folder / "ckpt", folder, step), kind)
        firsts.append(run.steps[0])
    return found == expected, firsts


@pytest.mark.parametrize(
    ("name", "kind"),
    [("fit", "ddp"), ("fit", "fsdp2"), ("train", "stream"), ("train", "random"), ("train", "group_by_length")],
)
def test_a_crash_changes_nothing(tmp_path, name, kind):
    outcome = on_ranks(2, with_crashes, name, tmp_path, kind, (2, 3, 6, 7))

    assert outcome == [(True, [0, 2, 3, 6, 7])] * 2 and "differs" not in outcome.said


def go_on(name, folder, crash_at):
    join_job()
    with contextlib.suppress(Crash):
        globals()[name](run := CrashingRun(folder / "ckpt", folder, crash_at), "ddp" if name == "fit" else "random")
    return run.steps[0]


@pytest.mark.parametrize("name", ["fit", "train"])
def test_another_number_of_ranks_goes_on_and_says_what_differs(tmp_path, name):
    on_ranks(2, go_on, name, tmp_path, 4)

    outcome = on_ranks(3, go_on, name, tmp_path, None)

    assert outcome == [4] * 3 and "the number of ranks has changed" in outcome.said
