"""Several ranks: DDP, FSDP2, DTensor, rank-local state and MPI, on the same number of ranks and on others."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from saving import flip_a_bit, frozen, on_ranks, restore, save
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.checkpoint.runtime.collectives import find_ranks
from slurmrecover.checkpoint.sharding.spec import Mesh, ShardingSpec


def build(kind, seed):
    """Sizes that the ranks do not divide, and a last layer with fewer rows than ranks."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 202), nn.Tanh(), nn.Linear(202, 201), nn.BatchNorm1d(201), nn.Linear(201, 1))
    runner, size = model, dist.get_world_size() if dist.is_initialized() else 1
    if kind.startswith("ddp"):
        runner = nn.parallel.DistributedDataParallel(model)
    elif kind != "plain":
        mesh = init_device_mesh(
            "cpu", (size,) if kind == "fsdp" else (size // 2, 2), mesh_dim_names=("a", "b")[: 1 + (kind != "fsdp")]
        )
        if kind == "fsdp+tp":
            parallelize_module(model, mesh["b"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            mesh = mesh["a"]
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    optim = torch.optim.AdamW(model.parameters(), foreach=False)
    return runner, {"model": runner if kind == "ddp" else model, "optim": optim, "tokens": 0}


def take_a_step(runner, state):
    state["optim"].zero_grad()
    runner(torch.randn(4, 7)).square().mean().backward()
    state["optim"].step()
    state["tokens"] += 1


def summary(state):
    model = getattr(state["model"], "module", state["model"])
    return frozen({"weights": dict(model.named_parameters()), "optim": state["optim"], "tokens": state["tokens"]})


def train_and_save(folder, kind):
    runner, state = build(kind, 0)
    torch.manual_seed(dist.get_rank() // (2 if kind == "fsdp+tp" else 1))
    with Checkpointer(folder, state, persist_every=2) as ckpt:
        for _ in ckpt.steps(3):
            take_a_step(runner, state)
    saved = summary(state), frozen(dict(runner.named_buffers()))
    take_a_step(runner, state)
    return *saved, summary(state)


def load_and_go_on(folder, kind):
    runner, state = build(kind, 1)
    step = restore(folder, state)
    loaded = summary(state), frozen(dict(runner.named_buffers()))
    take_a_step(runner, state)
    return step, *loaded, summary(state)


def shard_sizes(folder):
    return [path.stat().st_size for path in sorted(max(folder.glob("*/step-*")).glob("*.safetensors"))]


STATE_SIZE = 3 * 4 * sum(each.numel() for each in build("plain", 0)[1]["model"].parameters())


@pytest.mark.parametrize(
    ("kind", "ranks", "others"),
    [
        ("ddp", 2, [("ddp", 3), ("fsdp", 2)]),
        ("ddp, inner module", 2, [("ddp", 1)]),
        ("fsdp", 2, [("fsdp", 1), ("fsdp", 3), ("ddp", 2)]),
        ("hsdp", 4, [("fsdp", 3), ("fsdp+tp", 4)]),
        ("fsdp+tp", 4, [("hsdp", 4), ("fsdp+tp", 2)]),
    ],
)
def test_state_is_written_once_and_restores_exactly_on_any_layout(tmp_path, kind, ranks, others):
    saved = on_ranks(ranks, train_and_save, tmp_path, kind)
    assert "WARNING" not in saved.said

    sizes = shard_sizes(tmp_path)
    assert sum(sizes) < STATE_SIZE + ranks * 50_000 and max(sizes) < 0.7 * sum(sizes)
    assert on_ranks(ranks, load_and_go_on, tmp_path, kind) == [(2, *each) for each in saved]
    assert load_and_go_on(tmp_path, "plain")[:2] == (2, saved[0][0])
    for other_kind, count in others:
        loaded = on_ranks(count, load_and_go_on, tmp_path, other_kind)
        assert [each[:2] for each in loaded] == [(2, saved[0][0])] * count
        assert (f"world size of {ranks}" in loaded.said) == (count != ranks)


def with_factored_moments(folder, saving):
    _, state = build("fsdp", saving)
    weight = state["model"][2].weight
    if saving:
        rows, columns = (
            distribute_tensor(torch.rand(9), weight.device_mesh, [each]) for each in (Shard(0), Replicate())
        )
        state["optim"].state[weight] = {
            "step": torch.tensor(1.0),
            "rows": rows,
            "columns": columns,
            "own": torch.ones(2),
        }
    save(folder, state, 0) if saving else restore(folder, state)
    return summary(state), [str(getattr(each, "placements", "")) for each in state["optim"].state[weight].values()]


@pytest.mark.slow
def test_optimizer_state_of_another_shape_than_its_parameter_is_cut_anew(tmp_path):
    [saved, _] = on_ranks(2, with_factored_moments, tmp_path, True)

    assert on_ranks(3, with_factored_moments, tmp_path, False) == [saved] * 3


@pytest.mark.extended
@pytest.mark.parametrize(
    "damage",
    [
        lambda step: flip_a_bit(step / "rank-00001.safetensors", 100_000),
        lambda step: os.truncate(step / "rank-00001.safetensors", 8192),
        lambda step: (step / "rank-00001.safetensors").unlink(),
    ],
)
def test_one_ranks_damage_takes_all_ranks_back(tmp_path, damage):
    on_ranks(2, train_and_save, tmp_path, "fsdp")
    damage(max(tmp_path.glob("*/step-*")))

    for count in (2, 3):
        loaded = on_ranks(count, load_and_go_on, tmp_path, "fsdp")
        assert [(each[0], each[1]["tokens"]) for each in loaded] == [(1, 2)] * count
        assert loaded.said.count("WARNING: step 2 is damaged") == 1


def dtensors(folder, shape, placements, saving):
    mesh = init_device_mesh("cpu", shape)
    whole = torch.arange(5 * 7 * 3.0).reshape(5, 7, 3).bfloat16()
    state = {"x": distribute_tensor(whole if saving else torch.zeros_like(whole), mesh, placements)}
    save(folder, state, 0) if saving else restore(folder, state)
    return torch.equal(state["x"].full_tensor(), whole)


@pytest.mark.extended
def test_dtensors_cut_along_other_dimensions(tmp_path):
    on_ranks(4, dtensors, tmp_path, (2, 2), [Shard(1), Shard(1)], True)

    assert all(on_ranks(3, dtensors, tmp_path, (3,), [Shard(2)], False))
    assert all(on_ranks(4, dtensors, tmp_path, (2, 2), [Replicate(), Replicate()], False))
    on_ranks(4, dtensors, tmp_path / "replicas", (2, 2), [Replicate(), Replicate()], True)
    assert all(on_ranks(4, dtensors, tmp_path / "replicas", (2, 2), [Shard(0), Replicate()], False))


@given(st.data())
def test_the_parts_that_reach_into_a_box_cover_it_once(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)))
    grid = tuple(data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    ranks = np.array(data.draw(st.just(range(np.prod(grid))) | st.permutations(range(np.prod(grid))))).reshape(grid)
    axes = data.draw(st.lists(st.integers(0, len(grid) - 1), unique=True))
    sharding = ShardingSpec(Mesh.of(ranks), tuple((axis, data.draw(st.integers(0, len(shape) - 1))) for axis in axes))
    wanted = tuple(((start := data.draw(st.integers(0, n - 1))), data.draw(st.integers(start + 1, n))) for n in shape)
    replica, covered = data.draw(st.integers(0, sharding.replicas - 1)), np.zeros(shape, int)

    for rank, box in sharding.parts(shape, wanted, replica):
        [place] = map(tuple, np.argwhere(ranks == rank))
        assert (sharding.box_at(place, shape), sharding.replica_at(place)) == (box, replica)
        assert all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(box, wanted, strict=True))
        covered[tuple(itertools.starmap(slice, box))] += 1
    assert (covered[tuple(itertools.starmap(slice, wanted))] == 1).all()


def test_a_regular_mesh_is_not_listed():
    assert Mesh.of(np.arange(16_384).reshape(128, 16, 8)[:, 3]) == Mesh((128, 8), 24, (128, 1))


def own_state(folder, saving, options=None):
    """A stage of a pipeline, a slice of a layer, and a sum that is still partial."""
    rank, fill = dist.get_rank(), float(saving)
    torch.manual_seed(rank + 10 * saving)
    partial = DTensor.from_local(
        torch.full((2,), fill * rank), init_device_mesh("cpu", (dist.get_world_size(),)), [Partial()]
    )
    state = {
        "stage": nn.ModuleDict({f"layer{rank}": nn.Linear(2, rank + 1)}),
        "slice": nn.Linear(2, 2),
        "partial": partial,
        "position": 100 * rank * saving,
        "alike": torch.full((2,), fill),
        "rng": np.random.default_rng(rank + 10 * saving),
    }
    save(folder, state, 0) if saving else restore(folder, state, **options or {})
    return frozen(state | {"partial": partial.to_local(), "rng": (state["rng"].random(), torch.rand(1))})


@pytest.mark.extended
def test_rank_local_state_needs_its_layout_or_leave_to_start_afresh(tmp_path):
    saved = on_ranks(2, own_state, tmp_path, True)

    assert on_ranks(2, own_state, tmp_path, False) == saved
    for error in on_ranks(3, own_state, tmp_path, False):
        assert "'stage' differs between the 2 ranks" in str(error) and "reset_on_resize=['stage']" in str(error)
    for error in on_ranks(1, own_state, tmp_path, False, {"reset_on_resize": ["stage", "partial", "position"]}):
        assert "'slice' differs" in str(error)
    grown = on_ranks(3, own_state, tmp_path, False, {"reset_on_resize": ["stage", "slice", "partial", "position"]})
    assert [(each["alike"], each["position"]) for each in grown] == [(saved[0]["alike"], 0)] * 3
    assert [each["rng"] for each in grown[:2]] == [each["rng"] for each in saved]
    assert grown[2]["rng"] not in [each["rng"] for each in saved]


def replicas_that_part(folder, saving, parting_step):
    runner, state = build("ddp", 0)
    if not saving:
        return restore(folder, state), summary(state)
    with Checkpointer(folder, state, snapshot_every=1) as ckpt:
        for step in ckpt.steps(3):
            take_a_step(runner, state)
            if step == parting_step == 0:
                runner.module[2].weight.data[100, 100] += dist.get_rank()
            elif step == parting_step:  # as local SGD does
                for parameter in runner.parameters():
                    parameter.data += dist.get_rank()
    return 2, summary(state)


@pytest.mark.extended
@pytest.mark.parametrize("parting_step", [0, 2])
def test_replicas_that_differ_are_each_saved(tmp_path, parting_step):
    saved = on_ranks(2, replicas_that_part, tmp_path, True, parting_step)

    assert saved[0] != saved[1] and saved.said.count("each rank now saves its full state") == 1
    assert on_ranks(2, replicas_that_part, tmp_path, False, None) == saved


def with_zero(folder, saving):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    runner, state = build("ddp", saving)
    state["optim"] = optim = ZeroRedundancyOptimizer(runner.parameters(), torch.optim.Adam)
    if saving:
        take_a_step(runner, state)
        optim.param_groups[0]["lr"] = 0.5
    save(folder, state, 0) if saving else restore(folder, state)
    take_a_step(runner, state)
    return summary(state | {"optim": optim.optim})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_each_rank_saves_its_part_of_a_zero_optimizer(tmp_path):
    assert on_ranks(2, with_zero, tmp_path, True) == on_ranks(2, with_zero, tmp_path, False)


def in_two_groups(folder, saving):
    group, _ = dist.new_subgroups(2)
    torch.manual_seed(dist.get_rank() + 10 * saving)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*(nn.Linear(200, 200) for _ in "ab")), process_group=group
    )
    save(folder, {"model": model}, 0) if saving else restore(folder, {"model": model})
    return frozen(model)


@pytest.mark.slow
def test_ddp_in_subgroups_is_written_once_a_group(tmp_path):
    saved = on_ranks(4, in_two_groups, tmp_path, True)

    assert saved[0] == saved[1] != saved[2] == saved[3] and max(shard_sizes(tmp_path)) < 200_000
    assert on_ranks(4, in_two_groups, tmp_path, False) == saved
    assert "'model' differs" in str(on_ranks(2, in_two_groups, tmp_path, False)[0])


def with_a_bad_value_on_one_rank(folder):
    save(folder, {"x": object() if dist.get_rank() == 1 else 1}, 0)


def test_one_ranks_error_is_every_ranks(tmp_path):
    errors = on_ranks(3, with_a_bad_value_on_one_rank, tmp_path)

    assert all("x is of the type object" in str(error) for error in errors)
    assert str(errors[2]).startswith("On rank 1: ")


def with_a_step_of_its_own(folder):
    save(folder, {}, 100 + dist.get_rank())


def test_ranks_that_name_different_steps_are_refused(tmp_path):
    assert all("from 100 to 101" in str(error) for error in on_ranks(2, with_a_step_of_its_own, tmp_path))


class Gathering(nn.Linear):
    def state_dict(self):
        dist.barrier()
        return super().state_dict()


def with_a_collective_in_state_dict(folder, *steps):
    state = {"model": Gathering(1, 1)}
    return save(folder, state, *steps) if steps else restore(folder, state)


@pytest.mark.extended
def test_a_damaged_header_does_not_leave_other_ranks_waiting_in_state_dict(tmp_path):
    on_ranks(2, with_a_collective_in_state_dict, tmp_path, 1, 2)
    flip_a_bit(max(tmp_path.rglob("*.safetensors")), 20)

    assert on_ranks(2, with_a_collective_in_state_dict, tmp_path) == [1, 1]


def agree_on_a_tree():
    before, ranks = len(os.listdir("/proc/self/fd")), find_ranks()
    heard = []
    for root in range(ranks.size):
        ranks.broadcast(word := np.array([ranks.rank], np.uint8), root)
        heard.append(int(word[0]))
    results = ranks.minimum([ranks.rank, -ranks.rank]), ranks.total([ranks.rank]), heard
    return results, len(os.listdir("/proc/self/fd")) - before


def test_ranks_agree_without_a_connection_for_every_pair():
    results, descriptors = zip(*on_ranks(12, agree_on_a_tree), strict=True)

    assert list(results) == [([0, -11], [66], list(range(12)))] * 12
    assert max(descriptors) < 11


MPI_JOB = """
import json, sys, numpy as np
from mpi4py import MPI
from slurmrecover import Checkpointer
rank = MPI.COMM_WORLD.rank
state = {"weights": [np.zeros((300, 300)).T for _ in range(4)], "own": np.zeros(1)}
with Checkpointer(sys.argv[1], state, replicated=["weights"], reset_on_resize=["own"]) as ckpt:
    for step in ckpt.steps(int(sys.argv[2])):
        state["own"] += rank
        for factor, weight in enumerate(state["weights"]):
            weight += factor
results = MPI.COMM_WORLD.gather([sum(each.mean() for each in state["weights"]), state["own"][0]])
print(json.dumps(results) if rank == 0 else "", end="")
"""


@pytest.mark.extended
def test_mpi_ranks_divide_what_is_declared_replicated(tmp_path):
    def run(ranks, steps):
        command = [Path(sys.executable).with_name("mpiexec"), f"-n={ranks}", sys.executable, "-c", MPI_JOB, tmp_path]
        return json.loads(subprocess.run([*command, str(steps)], stdout=subprocess.PIPE, check=True).stdout)

    assert run(2, 3) == [[18, 0], [18, 3]]
    assert max(shard_sizes(tmp_path)) < 2.1 * 8 * 300 * 300
    assert run(2, 4) == [[24, 0], [24, 4]]
    assert run(3, 5) == [[30, 0], [30, 1], [30, 2]]


def test_several_ranks_that_cannot_agree_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")

    with pytest.raises(CheckpointError, match="init_process_group"):
        Checkpointer(tmp_path, {})
    save(tmp_path, {}, 1, independent=True)
    assert restore(tmp_path, {}, independent=True) == 1


@pytest.mark.parametrize(("kind", "ranks"), [("ddp", 2), ("fsdp+tp", 4)])
@pytest.mark.slow
def test_export_joins_the_shards(tmp_path, run_cli, kind, ranks):
    [(saved, _, _), *_] = on_ranks(ranks, train_and_save, tmp_path / "ckpt", kind)

    assert run_cli("checkpoint", "export", tmp_path / "ckpt", tmp_path).returncode == 0
    model = build("plain", 1)[1]["model"]
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert frozen(dict(model.named_parameters())) == saved["weights"]


def test_export_adds_up_stages_and_refuses_to_guess_at_slices(tmp_path, run_cli):
    saved = on_ranks(2, own_state, tmp_path, True)

    def export(*options):
        result = run_cli("checkpoint", "export", tmp_path, tmp_path / "out", "--force", *options)
        return result.stderr or frozen(safetensors.torch.load_file(tmp_path / "out"))

    assert export("--key=stage") == saved[0]["stage"] | saved[1]["stage"]
    assert "--rank" in export("--key=slice") and "--rank" in export("--key=partial")
    assert export("--key=slice", "--rank=1") == saved[1]["slice"]
