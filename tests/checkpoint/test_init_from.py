"""The way in, by init_from, and the way out, by export --format dcp."""

import json
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from saving import flip_a_bit, frozen, on_ranks, restore, save
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.checkpoint.state.sharded import Sharded
from slurmrecover.cli.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")


def build(seed, width=5, is_tied=True, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(7, width), nn.LayerNorm(width), nn.Linear(width, 7))
    model[2].weight = model[0].weight if is_tied else model[2].weight
    model.register_buffer("count", torch.tensor(seed))
    model = wrap(model)
    parameters = list(model.parameters())
    groups = [{"params": parameters[2:]}, {"params": parameters[:2], "weight_decay": 0}]
    return {"model": model, "optim": torch.optim.AdamW(groups, lr=0.1 * seed)}


def trained(state):
    state["model"](torch.arange(7)).square().sum().backward()
    state["optim"].step()
    state["optim"].zero_grad()
    return state


def by_name(state):
    return dict(zip(("model", "optim"), get_state_dict(state["model"], state["optim"]), strict=True))


def export(*arguments):
    return CliRunner().invoke(checkpoint, ["export", *map(str, arguments), "--format=dcp"], catch_exceptions=False)


def as_hugging_face(state, path):
    weights = {name: each for name, each in state["model"].state_dict().items() if name != "2.weight"}
    files = {name: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(weights)}
    path.mkdir()
    for file in set(files.values()):
        safetensors.torch.save_file({name: weights[name] for name in weights if files[name] == file}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def as_torchtitan(state, path):
    beside = {"optimizer": by_name(state)["optim"], "train_state": {"step": 20}}
    dcp.save(build(9)["model"].state_dict(), checkpoint_id=path / "step-3")
    dcp.save({**state["model"].state_dict(), **beside}, checkpoint_id=path / "step-20")


def as_copied_step(state, path):
    save(path.with_name("run"), state, 5, compression="lz4")
    shutil.copytree(path.with_name("run") / "attempt-0001/step-000000005", path)


WRITERS = {
    "bare dcp": lambda state, path: dcp.save(state["model"].state_dict(), checkpoint_id=path),
    "nested dcp": lambda state, path: dcp.save({"app": by_name(state)}, checkpoint_id=path),
    "torchtitan": as_torchtitan,
    "safetensors": lambda state, path: safetensors.torch.save_model(state["model"], path),
    "hugging face": as_hugging_face,
    "run": lambda state, path: save(path, {"net": state["model"], "optim": state["optim"]}, 4, 5),
    "step": as_copied_step,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_new_run_takes_the_weights_once_and_nothing_else(tmp_path, capsys, kind):
    WRITERS[kind](old := trained(build(1)), source := tmp_path / "source")
    capsys.readouterr()

    with Checkpointer(tmp_path / "ckpt", new := build(2), init_from=source) as ckpt:
        for step in ckpt.steps(1):
            assert (step, frozen(new["model"]), new["optim"].state) == (0, frozen(old["model"]), {})
            trained(new)

    said = capsys.readouterr().err.splitlines()[0]
    assert f"starting from 'model' in {source}" in said and "'optim' as the script has built it" in said
    shutil.rmtree(source) if source.is_dir() else source.unlink()
    assert restore(tmp_path / "ckpt", again := build(3), init_from=source) == 0
    assert frozen(again) == frozen(new)


@pytest.mark.parametrize("kind", ["nested dcp", "torchtitan", "run"])
def test_an_optimizer_that_is_named_gets_its_moments_by_name_and_keeps_its_settings(tmp_path, kind):
    WRITERS[kind](old := trained(build(1)), source := tmp_path / "source")
    new = build(2)
    new["optim"] = torch.optim.AdamW(new["model"].parameters(), lr=0.5)

    assert restore(tmp_path / "ckpt", new, init_from=source, init_keys=["model", "optim"]) is None

    assert frozen(by_name(new)["optim"]["state"]) == frozen(by_name(old)["optim"]["state"])
    assert new["optim"].param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("kind", ["bare dcp", "hugging face", "run"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.append(nn.Linear(1, 1)), "the job has model.3.weight, model.3.bias, which .* lacks"),
        (lambda model: model.pop(2), r"has .*2.bias.*, which the job lacks"),
        (lambda model: setattr(model[2], "bias", nn.Parameter(torch.ones(8))), r"float32\[8\] in the job, but .*\[7\]"),
        (lambda model: setattr(model, "count", torch.tensor(0.5)), r"float32\[\] in the job, but the tensor int64"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_and_left_as_it_was(tmp_path, kind, change, words):
    WRITERS[kind](build(1), tmp_path / "source")
    change(model := build(2)["model"])
    before = frozen(model)

    with pytest.raises(CheckpointError, match=words):
        restore(tmp_path / "ckpt", {"model": model}, init_from=tmp_path / "source")
    assert frozen(model) == before


def test_types_are_converted_and_a_model_is_found_inside_another(tmp_path):
    WRITERS["safetensors"](old := build(1, wrap=lambda model: model.bfloat16()), source := tmp_path / "weights")
    inner, arrays = build(2)["model"], {"2.bias": np.zeros(7), "log": np.ones(2)}

    restore(tmp_path / "a", {"model": nn.ModuleDict({"net": checkpoint_wrapper(inner)})}, init_from=source)
    restore(tmp_path / "b", arrays, init_from=source)

    assert frozen(inner) == frozen(old["model"].float())
    assert (arrays["2.bias"].tolist(), arrays["log"].tolist()) == (old["model"][2].bias.tolist(), [1, 1])


def test_a_transposed_tensor_is_read_as_it_was_meant(tmp_path):
    dcp.save({"w": (saved := torch.arange(12.0).view(3, 4).t())}, checkpoint_id=tmp_path / "source")

    restore(tmp_path / "ckpt", state := {"w": torch.zeros(4, 3)}, init_from=tmp_path / "source")

    assert torch.equal(state["w"], saved)


@pytest.mark.slow
def test_a_large_array_needs_little_memory_on_its_way_in_and_out(tmp_path):
    safetensors.numpy.save_file({"w": (saved := np.arange(75e6).reshape(-1, 1000))}, tmp_path / "source")
    save(tmp_path / "run", {"w": saved}, 0)
    states = {name: {"w": np.zeros_like(saved)} for name in ("source", "run", "out")}
    tracemalloc.start()
    export(tmp_path / "run", tmp_path / "out")
    for name, state in states.items():
        restore(tmp_path / "ckpt", state, init_from=tmp_path / name)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 0.6 * saved.nbytes and all(np.array_equal(each["w"], saved) for each in states.values())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_what_cannot_be_used_is_named(tmp_path):
    def refusal(name, state=None, **options):
        with pytest.raises(CheckpointError) as error:
            restore(tmp_path / "ckpt", state or build(2), init_from=tmp_path / name, **options)
        return str(error.value)

    for kind, write in WRITERS.items():
        (tmp_path / kind).mkdir()
        write(build(1), tmp_path / kind / "it")
    dcp.save(build(1, is_tied=False)["model"].state_dict(), checkpoint_id=tmp_path / "untied")
    dcp.save({name: build(1)["model"].state_dict() for name in ("actor", "critic")}, checkpoint_id=tmp_path / "two")
    torch.save({}, tmp_path / "last.pt")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1")

    assert "does not exist" in refusal("nowhere") and "holds no DCP checkpoint" in refusal("step")
    assert "is not a safetensors file" in refusal("last.pt") and "git lfs pull" in refusal("pointer")
    assert "the job has tied them" in refusal("untied") and "both 'actor.' and 'critic.'" in refusal("two")
    assert "has no optimizer" in refusal("safetensors/it", init_keys=["model", "optim"])
    assert "takes only modules" in refusal("run/it", build(2) | {"epoch": 0}, init_keys=["epoch"])
    assert "to_empty()" in refusal("run/it", {"model": build(2)["model"].to("meta")})
    os.truncate(tmp_path / "safetensors/it", (tmp_path / "safetensors/it").stat().st_size - 1)
    assert "bytes of" in refusal("safetensors/it")
    (shard := min((tmp_path / "hugging face/it").glob("*.safetensors"))).unlink()
    assert f"cannot read {shard}" in refusal("hugging face/it")
    (tmp_path / "bare dcp/it/.metadata").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    assert "cannot read" in refusal("bare dcp/it") and not (tmp_path / "sprung").exists()
    (tmp_path / "step/it/rank-00000.revoked").touch()
    assert "may have corrupted it" in refusal("step/it")
    with pytest.raises(CheckpointError, match=r"call restore\(\) before"):
        Checkpointer(tmp_path / "ckpt", build(2), init_from=tmp_path / "run/it").save(0)


def test_a_folder_that_holds_dcp_is_refused_with_the_argument_that_starts_from_it(tmp_path):
    WRITERS["bare dcp"](old := build(1), tmp_path)

    with pytest.raises(CheckpointError, match=f"init_from='{tmp_path}'"), Checkpointer(tmp_path, build(2)) as ckpt:
        next(ckpt.steps(1))
    with Checkpointer(tmp_path, new := build(2), init_from=tmp_path) as ckpt:
        assert list(ckpt.steps(1)) == [0] and frozen(new["model"]) == frozen(old["model"])


def test_an_export_holds_what_dcp_would_have_saved_and_replaces_only_another(tmp_path):
    state = trained(build(1))
    beside = {"epoch": 3, "empty": torch.ones(0, 2), "scheduler": torch.optim.lr_scheduler.StepLR(state["optim"], 5)}
    save(tmp_path / "ckpt", state | beside, 0)
    dcp.save(by_name(state) | beside, checkpoint_id=tmp_path / "theirs")

    assert export(tmp_path / "ckpt", tmp_path / "ours").exit_code == 0

    for name in ("ours", "theirs"):
        dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
    assert frozen(torch.load(tmp_path / "ours.pt")) == frozen(torch.load(tmp_path / "theirs.pt"))
    with pytest.raises(CheckpointError, match="add --force"):
        export(tmp_path / "ckpt", tmp_path / "ours")
    with pytest.raises(CheckpointError, match=r"choose another name\.$"):
        export(tmp_path / "ckpt", tmp_path / "ckpt", "--force")
    export(tmp_path / "ckpt", tmp_path / "ours", "--force", "--key=model")
    dcp.load((model := build(2)["model"]).state_dict(), checkpoint_id=tmp_path / "ours")
    assert frozen(model) == frozen(state["model"])


def test_an_export_that_fails_leaves_nothing(tmp_path):
    save(tmp_path / "ckpt", {"a": torch.ones(2), "b": torch.ones(3_000_000)}, 0)
    flip_a_bit(next(tmp_path.rglob("*.safetensors")), 6_000_000)

    with pytest.raises(CheckpointError, match="does not match its checksum"):
        export(tmp_path / "ckpt", tmp_path / "out")
    assert os.listdir(tmp_path) == ["ckpt"]


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def train_and_save(folder):
    state = trained(build(1, wrap=sharded))
    columns = distribute_tensor(torch.arange(35.0).view(5, 7), state["model"][1].weight.device_mesh, [Shard(1)])
    save(folder / "run", state | {"columns": columns, "position": dist.get_rank()}, 0)
    dcp.save(by_name(state) | {"columns": columns}, checkpoint_id=folder / "dcp")
    return frozen(by_name(state))


def load_each_way(folder):
    found, mesh = [], init_device_mesh("cpu", (dist.get_world_size(),))
    for name, wrap in (
        ("run", sharded),
        ("dcp", sharded),
        ("out", sharded),
        ("run", nn.parallel.DistributedDataParallel),
    ):
        state = build(2, wrap=wrap) | {"columns": distribute_tensor(torch.zeros(5, 7), mesh, [Shard(1)])}
        restore(folder / "new", state, init_from=folder / name, init_keys=list(state))
        assert torch.equal(state["columns"].full_tensor(), torch.arange(35.0).view(5, 7))
        found.append(frozen(by_name(state)))
        trained(state)
    dcp.load(loaded := by_name(state := build(2, wrap=sharded)), checkpoint_id=folder / "out")
    set_state_dict(state["model"], state["optim"], model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    return found, frozen(by_name(state))


def test_fsdp2_goes_out_and_comes_in_on_another_number_of_ranks(tmp_path):
    expected, _ = on_ranks(2, train_and_save, tmp_path)

    assert (
        "'position' is left out, as it differs between the ranks" in export(tmp_path / "run", tmp_path / "out").stderr
    )

    for initialized, loaded in on_ranks(3, load_each_way, tmp_path):
        assert loaded == expected
        for each in initialized:
            assert (each["model"], each["optim"]["state"]) == (expected["model"], expected["optim"]["state"])


def test_declared_parts_go_out_and_come_in(tmp_path):
    whole = np.arange(24.0).reshape(4, 6)
    save(tmp_path / "run", {"w": Sharded(whole[:, :2].copy(), (4, 6)).add(whole[:, 2:].copy(), (0, 2))}, 0)
    export(tmp_path / "run", tmp_path / "out")

    for name in ("run", "out"):
        restore(tmp_path / "new", {"w": Sharded(flat := np.zeros(15), (4, 6), start=4)}, init_from=tmp_path / name)
        assert flat.tolist() == list(range(4, 19))


def load_a_stage(folder, has_gap):
    model = build(2, is_tied=False)["model"]
    names = [["0"], ["2"] if has_gap else ["1", "2"]][dist.get_rank()]
    stage = nn.ModuleDict({name: model[int(name)] for name in names})
    stage.register_buffer("count", model.count)
    restore(folder / "ckpt", {"model": stage}, init_from=folder / "source")
    return frozen(stage)


@pytest.mark.extended
def test_the_stages_of_a_pipeline_must_take_all_between_them(tmp_path):
    WRITERS["safetensors"](old := build(1, is_tied=False), tmp_path / "source")

    first, second = on_ranks(2, load_a_stage, tmp_path, False)

    assert first | second == frozen(old["model"])
    assert all("1.weight, which the job lacks" in str(each) for each in on_ranks(2, load_a_stage, tmp_path, True))
