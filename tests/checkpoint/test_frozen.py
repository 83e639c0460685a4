"""Parameters that never change are stored once, and those that do change after all are saved rightly."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from click.testing import CliRunner
from saving import crash, flip_a_bit, frozen, on_ranks, restore, save
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.checkpoint.frozen.checksum import sums_of
from slurmrecover.cli.checkpoint import checkpoint

BASE_SIZE = 2 * 4 * 512 * 512


def build(seed):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Linear(512, 512)).requires_grad_(False)
    model = nn.Sequential(base, nn.Linear(512, 1))
    return {"model": model, "optim": torch.optim.AdamW(model.parameters())}


def train(state):
    state["model"](torch.randn(4, 512)).sum().backward()
    state["optim"].step()
    state["optim"].zero_grad()


def command(*arguments):
    return CliRunner().invoke(checkpoint, [*map(str, arguments)], catch_exceptions=False).output


def size_of(folder, pattern):
    return sum(each.stat().st_size for each in folder.glob(f"{pattern}/*.safetensors"))


def files_of(folder):
    return {each: each.stat().st_mtime_ns for each in folder.glob("frozen/*/*.safetensors")}


def test_the_base_is_written_once_and_comes_back_whatever_the_script_builds(tmp_path):
    with Checkpointer(tmp_path, calm := build(0), snapshot_every=1, keep_every=1) as ckpt:
        for _ in ckpt.steps(2):
            train(calm)
    written, expected = files_of(tmp_path), frozen(calm)
    (draft := next(iter(written)).with_name(".rank-00000.safetensors.partial-1-3")).touch()

    for seed in (0, 1):
        save(tmp_path, state := build(seed), 2 + seed)
        assert frozen(state) == expected

    assert files_of(tmp_path) == written and BASE_SIZE < size_of(tmp_path, "frozen/*") < 1.1 * BASE_SIZE
    assert size_of(tmp_path, "attempt-*/step-*") < 0.2 * BASE_SIZE and not draft.exists()
    command("export", tmp_path, tmp_path / "out")
    assert frozen(safetensors.torch.load_file(tmp_path / "out")) == expected["model"]


def swap_two_values(layer):
    values = layer.weight.data.numpy()
    values[0, [0, 2]] = values[0, [2, 0]]


CHANGES = {
    "through data": lambda layer: layer.weight.data[511, 511].add_(1e-6),
    "through numpy": swap_two_values,
    "unfrozen": lambda layer: layer.requires_grad_(True),
    "replaced": lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
    "transposed": lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_parameter_that_changes_is_in_the_very_next_snapshot(tmp_path, change):
    ckpt, expected = Checkpointer(tmp_path, state := build(0)), []
    ckpt.restore()
    for step in range(2):
        train(state)
        ckpt.snapshot(step)
        expected.append(frozen(state))
        CHANGES[change](state["model"][0][2])
    crash(ckpt)

    for step in range(2):
        assert restore(tmp_path, again := build(0), step) == step and frozen(again) == expected[step]
    assert 0.5 * BASE_SIZE < size_of(tmp_path, "attempt-*/step-*1") < 1.6 * BASE_SIZE


def test_a_restart_knows_what_changes_and_files_that_no_step_needs_go(tmp_path):
    written = []
    for last in (2, 5, 8):
        with Checkpointer(tmp_path, state := build(0), persist_every=1) as ckpt:
            for _ in ckpt.steps(last):
                state["model"][0][2].weight.data.mul_(0.99)
        written.append(files_of(tmp_path))

    assert written[0] != written[1] == written[2] and size_of(tmp_path, "frozen/*") < 0.6 * BASE_SIZE
    assert restore(tmp_path, again := build(1)) == 7 and frozen(again) == frozen(state)


def test_a_pinned_step_keeps_its_base_when_another_run_takes_the_folder(tmp_path):
    save(tmp_path, first := build(0), 0, keep_every=1)
    with Checkpointer(tmp_path, build(1), overwrite=True) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step)

    command("rollback", tmp_path, 0)

    assert restore(tmp_path, again := build(2)) == 0 and frozen(again) == frozen(first)


def test_an_upload_is_whole_and_a_bare_copy_says_what_it_needs(tmp_path, capsys):
    def upload(step, path):
        shutil.copytree(path, tmp_path / "uploaded/attempt-0001" / path.name)

    save(tmp_path / "ckpt", state := build(0), 0, on_durable=upload)
    shutil.copytree(tmp_path / "uploaded", bare := tmp_path / "bare", ignore=shutil.ignore_patterns("frozen"))
    shutil.rmtree(tmp_path / "ckpt")

    assert restore(tmp_path / "uploaded", again := build(1)) == 0 and frozen(again) == frozen(state)
    with pytest.raises(CheckpointError, match="none can be used"):
        restore(bare, build(1))
    assert f"its frozen parameters are stored in {bare}/frozen/" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match="copy `frozen` along"):
        command("export", bare, tmp_path / "out")
    with pytest.raises(CheckpointError, match="no usable checkpoint"):
        command("verify", bare)
    save(bare, build(0), 1)  # with the same base, which it writes again
    assert command("verify", bare).count("verified") == 2


def test_a_flipped_bit_in_the_base_is_found(tmp_path):
    save(tmp_path, build(0), 0)
    flip_a_bit(*files_of(tmp_path), BASE_SIZE // 2)

    with pytest.raises(CheckpointError, match="no usable checkpoint"):
        command("verify", tmp_path)
    with pytest.raises(CheckpointError, match="none can be used"):
        restore(tmp_path, build(1))


def test_a_base_that_cannot_be_written_stays_in_the_snapshots(tmp_path, capsys):
    (tmp_path / "frozen").touch()

    save(tmp_path, state := build(0), 0)

    assert "each snapshot holds the frozen parameters too" in capsys.readouterr().err
    assert restore(tmp_path, again := build(1)) == 0 and frozen(again) == frozen(state)


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("places", [(0, 8), (0, 8192), (5, 20_000), (19_999, 20_000)])
def test_the_sums_that_a_gpu_makes_show_changes_that_cancel(start, places):
    flat = torch.full((20_001 + start,), 7, dtype=torch.uint8)[start:]
    before = sums_of(flat), sums_of(flat[-100:])

    flat[places[0]] += 1
    flat[places[1]] -= 1

    assert not np.array_equal(sums_of(flat), before[0])
    assert np.array_equal(sums_of(flat[-100:]), before[1]) == (places[1] < 19_000)


def on_a_layout(folder, layout, seed, step):
    model = build(seed)["model"]
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    save(folder, {"model": nn.parallel.DistributedDataParallel(model) if layout == "ddp" else model}, step)
    return frozen(model)


def through_all_layouts(folder):
    layouts = ("ddp", "ddp", "fsdp", "fsdp", "plain", "plain")
    return [on_a_layout(folder, layout, step, step) for step, layout in enumerate(layouts)]


def test_ranks_share_the_base_on_any_layout(tmp_path):
    expected = frozen(build(0)["model"])

    assert on_ranks(2, through_all_layouts, tmp_path) == [[expected] * 6] * 2

    save(tmp_path, state := {"model": build(9)["model"]}, 6, 7)
    assert frozen(state["model"]) == expected and size_of(tmp_path, "frozen/*") < 1.1 * BASE_SIZE
