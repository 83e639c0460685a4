"""A resume is whole, or says what differs."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from saving import on_ranks, restore, save, steps_on_disk
from torch import nn
from torch.optim import lr_scheduler
from torchdata.stateful_dataloader import StatefulDataLoader

from slurmrecover import Checkpointer, CheckpointError


def test_a_partial_restore_is_made_whole_by_steps_and_never_saved(tmp_path, capfd, monkeypatch):
    save(tmp_path, {"model": 1, "optim": 2}, 0)

    with Checkpointer(tmp_path, state := {"model": 0, "optim": 0}) as ckpt:
        ckpt.restore(only=["model"])
        with pytest.raises(CheckpointError, match="has not fully restored"):
            ckpt.save(1)
        assert [(step, state["optim"]) for step in ckpt.steps(2)] == [(1, 2)]
    assert "steps() now loads all of it" in capfd.readouterr().err

    with Checkpointer(tmp_path, state := {"model": 0, "optim": 0}, overwrite=True) as ckpt:
        ckpt.restore(only=["model"])
        assert [(step, dict(state)) for step in ckpt.steps(3)] == [(2, {"model": 1, "optim": 0})]
        state["optim"] = 5
        ckpt.save(3)
    assert "the other keys keep their initial values" in capfd.readouterr().err

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with Checkpointer(tmp_path, state := {"model": 0, "optim": 0}, overwrite=True) as ckpt:
        assert (ckpt.restore(only=["model"]), state["optim"]) == (3, 5)


def test_a_restore_that_fails_half_way_is_not_saved_over_the_run(tmp_path):
    class Picky:
        state_dict = dict

        def load_state_dict(self, state):
            raise ValueError

    with Checkpointer(tmp_path, {"w": np.zeros(1), "picky": Picky()}) as ckpt:
        ckpt.save(0)
        with pytest.raises(CheckpointError, match="does not match"):
            ckpt.restore()
        with pytest.raises(CheckpointError, match="has not fully restored"):
            ckpt.save(1)


def train(folder, total, then=None, period=None, **settings):
    model = nn.Linear(1, 1)
    state = {"model": model, "optim": (optim := torch.optim.AdamW(model.parameters(), **settings))}
    state |= {"scheduler": lr_scheduler.CosineAnnealingLR(optim, period)} if period else {}
    with Checkpointer(folder, state) as ckpt:
        ckpt.restore()
        optim.param_groups[0].update(then or {})
        for _ in ckpt.steps(total):
            optim.step(), period and state["scheduler"].step()
    return optim.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("first", "later", "words"),
    [
        ({"lr": 0.01}, {"lr": 0.5}, "optim.param_groups[0].lr is 0.01, not 0.5"),
        ({"lr": torch.tensor(0.5)}, {"lr": torch.tensor(0.25)}, "lr is 0.5, not 0.25"),
        ({}, {"betas": (0.9, 0.95)}, "betas is [0.9, 0.999], not [0.9, 0.95]"),
        ({"period": 50, "lr": 0.1}, {"period": 50, "lr": 0.2}, "initial_lr is 0.1, not 0.2"),
        ({"period": 50}, {"period": 99}, "scheduler.T_max is 50, not 99"),
    ],
)
def test_a_setting_that_the_script_has_changed_in_vain_is_named_at_every_start(tmp_path, capfd, first, later, words):
    train(tmp_path, 2, **first)
    train(tmp_path, 4, **first)
    assert "WARNING" not in capfd.readouterr().err

    for total in (6, 8):
        train(tmp_path, total, **later)
        assert words in capfd.readouterr().err


def test_a_rate_that_is_set_after_the_restore_counts(tmp_path, capfd):
    train(tmp_path, 2, lr=0.01)

    assert train(tmp_path, 4, lr=0.01, then={"lr": 0.5}) == train(tmp_path, 6, lr=0.5) == 0.5
    assert "WARNING" not in capfd.readouterr().err


@pytest.mark.parametrize("total", [2, 3])
def test_a_finished_run_says_so(tmp_path, capfd, total):
    train(tmp_path, 3)
    train(tmp_path, total)

    assert (
        f"WARNING: steps({total}) has nothing to do, since the run in {tmp_path} has finished" in capfd.readouterr().err
    )


@pytest.mark.parametrize(
    ("name", "tool"),
    [
        (".metadata", "torch.distributed.checkpoint"),
        ("step-500/__0_0.distcp", "torch.distributed.checkpoint"),
        ("checkpoint-500/trainer_state.json", "Transformers"),
        ("version_0/checkpoints/last.ckpt", "Lightning"),
        ("global_step5/mp_rank_00_model_states.pt", "DeepSpeed"),
        ("latest_checkpointed_iteration.txt", "Megatron"),
    ],
)
def test_no_run_begins_from_nothing_beside_another_tools_checkpoint(tmp_path, capfd, name, tool):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()

    with pytest.raises(CheckpointError, match=f"is a checkpoint of {tool}"), Checkpointer(tmp_path, {}) as ckpt:
        next(ckpt.steps(1))
    save(tmp_path, {}, 0)  # a script that calls restore() can load it
    assert f"WARNING: {tmp_path / name} is a checkpoint of {tool}" in capfd.readouterr().err
    assert restore(tmp_path, {}) == 0 and "WARNING" not in capfd.readouterr().err


@pytest.mark.parametrize(("name", "warnings"), [("last.pt", 1), ("config.json", 0)])
def test_a_file_that_may_be_a_checkpoint_is_named(tmp_path, capfd, name, warnings):
    (tmp_path / name).touch()
    with Checkpointer(tmp_path, {}) as ckpt:
        list(ckpt.steps(1))

    assert capfd.readouterr().err.count("WARNING") == warnings and steps_on_disk(tmp_path) == [0]


def with_a_loader(folder, saving):
    state = {"data": {"loader": StatefulDataLoader(range(9))}}
    batches = iter(state["data"]["loader"])
    for _ in range(1 + dist.get_rank()):
        next(batches)
    return save(folder, state, 0) if saving else restore(folder, state)


def test_no_message_advises_dropping_a_loader(tmp_path):
    on_ranks(2, with_a_loader, tmp_path, True)

    [error] = on_ranks(1, with_a_loader, tmp_path, False)
    assert str(error).endswith("so it cannot be loaded on 1; run with 2.")
