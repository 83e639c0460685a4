"""Every kind of state comes back as it was."""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import itertools
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from saving import frozen, restore, save
from torch import nn
from torch.optim import lr_scheduler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from slurmrecover import Checkpointer, CheckpointError

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Progress:
    seen: int
    weights: object = None


class Box:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return self.content

    def load_state_dict(self, state):
        self.content = state


def test_arrays_and_plain_values_come_back_in_place(tmp_path):
    def arrays(fill):
        return [np.full((2, 3), fill, "f4").T, np.full(3, fill, "i1"), np.full((), fill, "f8"), np.zeros((0, 2))]

    plain = {1: None, (2, "a"): [True, 2**80, -0.1, float("inf"), "ü"], "b": b"\0\xff", "set": {3}, "pair": Pair(1, 2)}
    save(tmp_path, {"arrays": arrays(7), "plain": plain, "a.b": np.ones(1), "a": {"b": np.arange(2)}}, 5)
    state = {"arrays": arrays(0), "plain": {"pair": Pair(0, 0), "new": 1}, "a.b": None, "a": {}}
    held = list(state["arrays"])

    assert restore(tmp_path, state) == 5
    assert frozen(held) == frozen(arrays(7))
    assert state["plain"] == plain | {"new": 1} and state["plain"]["pair"].right == 2
    assert (state["a.b"].tolist(), state["a"]["b"].tolist()) == ([1.0], [0, 1])


leaves = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(st.characters()), st.binary()),
    *(st.complex_numbers(), st.datetimes(), st.timedeltas(), st.decimals(allow_nan=False), st.fractions()),
    st.sampled_from(
        [np.float32(0.1), np.int64(-3), np.str_(""), np.dtype("f2"), torch.bfloat16, torch.Size([2]), range(1, 9, 2)]
    ),
    st.sampled_from([Path("a/b"), torch.device("cpu"), enum.FlagBoundary.KEEP, frozenset([1]), datetime.date.min]),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: collections.deque(items, 9)),
        st.dictionaries(st.integers() | st.text() | st.tuples(st.integers()), inner),
        st.dictionaries(st.sampled_from(["array", "dict", "pickle"]), inner).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


@settings(max_examples=15)
@given(st.lists(trees, min_size=5, max_size=8))
def test_any_tree_of_plain_values(tmp_path_factory, tree):
    folder, state = tmp_path_factory.mktemp("tree"), {"tree": None}
    save(folder, {"tree": tree}, 0)

    restore(folder, state)
    assert repr(state["tree"]) == repr(tree)


def odd_arrays():
    dtypes = ["bfloat16", "float16", "int8", "bool"]
    dtypes += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "complex128", "uint16"]
    return {
        **{name: (torch.rand(3, 5) * 9).to(getattr(torch, name)) for name in dtypes},
        "transposed": torch.randn(3, 5).bfloat16().T,
        "strided": torch.randn(9, 4)[1::2, ::3],
        "channels last": torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
        "expanded": torch.randn(1).expand(4),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "scalar": torch.rand(()),
        "empty": torch.zeros(0, 3),
        "several chunks": torch.randn(1500, 1501).T,
        "__metadata__": torch.rand(1),
        "slurmrecover.state": torch.rand(1),
        "text": np.array([str(random.random())[:5], "ü"]),
        "big-endian": np.random.rand(3).astype(">f4"),
        "dates": np.random.randint(9, size=3).astype("M8[s]"),
        "read-only": np.frombuffer(random.randbytes(4), np.uint8),
    }


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("memory", ["", "1"], ids=["slots", "directly"])
def test_arrays_of_every_type_and_layout(tmp_path, monkeypatch, compression, memory):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", memory)
    saved = odd_arrays() | {"sparse": torch.eye(3).to_sparse()}
    save(tmp_path, dict(saved), 0, compression=compression)

    for state in (odd_arrays() | {"sparse": None}, dict.fromkeys(saved)):
        assert restore(tmp_path, state) == 0
        assert frozen(state) == frozen(saved)


def test_a_shard_opens_with_safetensors_alone(tmp_path):
    saved = odd_arrays()
    save(tmp_path, dict(saved), 0)

    [shard] = tmp_path.rglob("*.safetensors")
    loaded = safetensors.torch.load_file(shard)
    for name in ("bfloat16", "float8_e5m2", "bool", "strided", "scalar", "empty", "several chunks"):
        assert frozen(loaded[name]) == frozen(saved[name])


@pytest.mark.parametrize(("compression", "share"), [("lz4", 0.95), ("zstd", 0.72)])
def test_compression_shrinks_weights(tmp_path, compression, share):
    weights = (torch.randn(5_000_000) / 50).bfloat16()
    save(tmp_path, {"weights": weights}, 0, compression=compression)

    [shard] = tmp_path.rglob("*.planes")
    assert shard.stat().st_size < share * weights.nbytes


def test_tied_tensors_are_stored_once_and_stay_tied(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(1000, 256), nn.Linear(256, 1000, bias=False))
        model[1].weight = model[0].weight
        return model

    saved, twice = tied(), torch.rand(3)
    save(tmp_path, {"model": saved, "one": twice, "other": twice, "part": twice[:2]}, 0)
    state = {"model": tied(), "one": None, "other": None, "part": None}

    restore(tmp_path, state)
    assert frozen(state["model"]) == frozen(saved) and state["model"][1].weight is state["model"][0].weight
    assert state["one"] is state["other"] and torch.equal(state["part"], twice[:2])
    assert next(tmp_path.rglob("*.safetensors")).stat().st_size < 1.1 * saved[0].weight.nbytes


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", ["array", "view", "list", "module", "parameter"])
def test_an_entry_that_began_as_another_does_not_overwrite_it(tmp_path, kind, order):
    def run():
        torch.manual_seed(0)
        now = {"array": np.zeros(2), "view": np.zeros(2), "list": [0]}.get(kind, nn.Linear(1, 1))
        best = now[:1] if kind == "view" else now.bias if kind == "parameter" else now
        state = dict([("now", now), ("best", best)][::order])
        with Checkpointer(tmp_path, state) as ckpt:
            for step in ckpt.steps(3):
                (now.bias.data if isinstance(now, nn.Module) else now)[0] += 1
                if step == 0:
                    state["best"] = copy.deepcopy(state["best"])
        assert state["now"] is now
        return frozen(state)

    assert run() == run()


def test_what_a_restart_could_not_build_is_named_when_it_is_saved(tmp_path, capfd):
    model = layers(1, 1)
    with Checkpointer(tmp_path, {"optim": (optim := torch.optim.SGD(model[0].parameters()))}) as ckpt:
        ckpt.snapshot(0)
        optim.add_param_group({"params": model[1].parameters()})
        optim.state[model[1].bias]["momentum_buffer"] = torch.ones(1)
        ckpt.snapshot(1)

    assert "WARNING: optim is new or has grown" in capfd.readouterr().err


def test_state_that_changes_shape(tmp_path):
    def run(last_step):
        model = nn.Linear(2, 2)
        model.register_buffer("queue", torch.zeros(1))
        model.register_buffer("late", None)
        state = {"buffer": np.zeros(1), "model": model, "losses": [], "dropped": torch.ones(1)}
        with Checkpointer(tmp_path, state, snapshot_every=1) as ckpt:
            for step in ckpt.steps(last_step + 1):
                state["buffer"] = np.arange(step % 3 * 300_000 + 2.0)
                state["losses"].append(torch.tensor(step))
                state["best"], _ = step, state.pop("dropped", None)
                model.queue, model.late = torch.arange(step + 2.0), torch.ones(step)
                model.weight.data = torch.full((2, step + 3), float(step))
                model.bias.data.fill_(step)
        return frozen(state), model

    (finished, _), (restored, model) = run(4), run(4)
    assert restored == finished and isinstance(model.weight, nn.Parameter)
    assert len(run(7)[0]["losses"]) == 8


OPTIMIZERS = {
    "AdamW": {},
    "Adam": {"amsgrad": True, "fused": True},
    "SGD": {"momentum": 0.9, "lr": 0.01},
    "Adafactor": {},
    "Adagrad": {},
    "NAdam": {},
}
SCHEDULERS = [
    lambda optim: lr_scheduler.MultiStepLR(optim, [3, 15]),
    lambda optim: lr_scheduler.OneCycleLR(optim, 0.01, total_steps=30),
    lambda optim: lr_scheduler.CyclicLR(optim, 0.001, 0.01, 4),
    lambda optim: lr_scheduler.LambdaLR(optim, lambda step: 0.9**step),
    lambda optim: lr_scheduler.CosineAnnealingWarmRestarts(optim, 4),
    lambda optim: lr_scheduler.SequentialLR(optim, [lr_scheduler.LinearLR(optim), lr_scheduler.StepLR(optim, 3)], [7]),
]


def train(folder, choice, stop_after=None, workers=0):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Dropout(), nn.BatchNorm1d(4))
    name = list(OPTIMIZERS)[choice]
    optim = getattr(torch.optim, name)(model.parameters(), **OPTIMIZERS[name])
    scheduler, scaler = SCHEDULERS[choice](optim), torch.amp.GradScaler("cpu", growth_interval=3)
    data = torch.randn(56, 4)
    sampler = StatefulDistributedSampler(data, num_replicas=1, rank=0)
    loader = StatefulDataLoader(data, 8, sampler=sampler, num_workers=workers)
    trained = {"model": model, "optim": optim, "scheduler": scheduler, "scaler": scaler}
    state = trained | {"loader": loader, "rng": np.random.default_rng(1), "own": random.Random(2)}
    done = []
    with Checkpointer(folder, state, snapshot_every=1 if stop_after else None) as ckpt:
        sampler.set_epoch((ckpt.restore() or 0) // len(loader))
        batches = iter(loader)
        for step in ckpt.steps(20):
            if (batch := next(batches, None)) is None:
                sampler.set_epoch(step // len(loader))
                batch = next(batches := iter(loader))
            noise = random.random() + np.random.rand() + state["rng"].random() + state["own"].random()
            optim.zero_grad()
            scaler.scale((model(batch) - noise).square().mean()).backward()
            scaler.step(optim)
            scaler.update()
            scheduler.step()
            done.append(step)
            if step == stop_after:
                break
    return done, frozen(trained)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("choice", range(len(OPTIMIZERS)))
def test_an_interrupted_run_resumes_exactly_and_a_finished_one_has_nothing_to_do(tmp_path, choice):
    workers = 2 if choice == 0 else 0
    _, undisturbed = train(tmp_path / "whole", choice, workers=workers)
    train(tmp_path / "cut", choice, stop_after=10 + choice, workers=workers)

    assert train(tmp_path / "cut", choice, workers=workers) == (list(range(10 + choice, 20)), undisturbed)
    assert train(tmp_path / "cut", choice, workers=workers) == ([], undisturbed)


def test_an_optimizer_saved_before_its_first_step_forgets_later_ones(tmp_path):
    model = nn.Linear(2, 2)
    state = {"model": model, "optim": torch.optim.Adam(model.parameters())}
    before = frozen(state)
    save(tmp_path, state, 0)
    model(torch.ones(2)).sum().backward()
    state["optim"].step()

    restore(tmp_path, state)
    assert frozen(state) == before and not state["optim"].state


def test_moments_keep_more_precision_than_their_weights(tmp_path):
    def make():
        weight = nn.Parameter(torch.zeros(9, dtype=torch.bfloat16))
        return weight, torch.optim.SGD([weight])

    weight, saved = make()
    saved.state[weight]["master"] = torch.rand(9)
    save(tmp_path, {"optim": saved}, 0)

    restore(tmp_path, {"optim": (fresh := make()[1])})
    assert frozen(fresh) == frozen(saved)


def test_a_lazy_or_compiled_module_takes_a_plain_ones_state(tmp_path):
    save(tmp_path, {"model": (saved := nn.Linear(3, 2))}, 0)

    for model in (nn.LazyLinear(2), torch.compile(nn.Linear(3, 2))):
        restore(tmp_path, {"model": model})
        assert torch.equal(model.weight, saved.weight)


def test_objects_with_fields_and_state_within_state(tmp_path):
    def make(seed):
        counts = collections.defaultdict(int, {"a": seed})
        inner = Box({"rng": torch.Generator().manual_seed(seed), "counts": counts, "at": Progress(seed)})
        return {"box": inner, "args": argparse.Namespace(lr=seed), "progress": Progress(seed, torch.full((2,), seed))}

    save(tmp_path, make(7), 0)
    state = make(0)
    progress, weights = state["progress"], state["progress"].weights

    restore(tmp_path, state)
    content = state["box"].content
    assert (content["rng"].initial_seed(), content["counts"]["a"], content["counts"]["new"]) == (7, 7, 0)
    assert (content["at"], state["args"].lr, progress.seen, weights.tolist()) == (Progress(7), 7, 7, [7, 7])


class Payload:
    def __init__(self, anomalies):
        self.anomalies = anomalies

    def __reduce__(self):
        return Path.touch, (self.anomalies,)


def test_nothing_is_pickled_or_unpickled_unasked(tmp_path):
    anomalies = tmp_path / "ran"
    with pytest.raises(CheckpointError, match=r"x.0 is of the type Payload.*allow_pickle=True"):
        save(tmp_path / "ckpt", {"x": [Payload(anomalies)]}, 0)
    save(tmp_path / "ckpt", {"x": [Payload(anomalies)]}, 0, allow_pickle=True)

    with pytest.raises(CheckpointError, match="unpickling can run any code"):
        restore(tmp_path / "ckpt", {"x": None})
    assert not anomalies.exists()
    restore(tmp_path / "ckpt", {"x": None}, allow_pickle=True)
    assert anomalies.exists()


def layers(*sizes):
    return nn.Sequential(*(nn.Linear(size, size) for size in sizes))


def stepped(model):
    optim = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optim.step()
    return optim


@pytest.mark.parametrize(
    ("saved", "live", "words"),
    [
        (np.zeros(2), np.zeros(3), r"x is the array float64\[3\] in the job, but the array float64\[2\] in the checkp"),
        (torch.zeros(2), torch.zeros(2).half(), r"x is the tensor float16\[2\] in the job"),
        (1, np.zeros(3), "but no array in the checkpoint"),
        (np.zeros(2), layers(1), "x has a state_dict"),
        (layers(1), None, "of a module in the checkpoint, but is a NoneType now"),
        (layers(2), layers(3), r"x.0.weight is the tensor float32\[3, 3\] in the job"),
        (layers(2), layers(2, 2), "x.1.bias and 1 more are only in the job"),
        (layers(2, 2), layers(2), "x.1.bias and 1 more are only in the checkpoint"),
        ({"a": np.ones(1)}, {"a": np.ones(1), "b": np.ones(1)}, "x.b is only in the job"),
        ([np.ones(1), np.ones(1)], [np.ones(1)], "x.1 is only in the checkpoint"),
        (lr_scheduler.StepLR(stepped(layers(1)), 1), lr_scheduler.LinearLR(stepped(layers(1))), "class LinearLR"),
        ({"net": layers(1)}, {"net": layers(1), "ema": layers(1)}, "x.ema is only in the job"),
        ([layers(1), layers(1)], [layers(1)] * 2, "x.0 and x.1 are one object in the job"),
        (layers(1, 1), nn.Sequential(*[nn.Linear(1, 1)] * 2), "x.1.weight is tied to x.0.weight in the job"),
        (stepped(layers(2)), stepped(layers(2, 2)), r"x has \[4\] parameters in the job, but \[2\]"),
        (stepped(layers(2)), stepped(layers(3)), r"x.state.0.exp_avg is .*\[2, 2\].* its parameter \[3, 3\]"),
        (
            stepped(layers(2)),
            torch.optim.SGD(layers(2).parameters()),
            "class SGD in the job, but Adam was",
        ),
    ],
)
def test_state_that_does_not_match_is_left_as_it_was(tmp_path, saved, live, words):
    save(tmp_path, {"first": torch.ones(2), "x": saved}, 0)
    state = {"first": torch.zeros(2), "x": live}
    before = frozen(state)

    with pytest.raises(CheckpointError, match=words):
        restore(tmp_path, state)
    assert frozen(state) == before


def test_a_model_on_the_meta_device_is_not_said_to_be_restored(tmp_path):
    save(tmp_path, {"model": layers(1)}, 0)

    with pytest.raises(CheckpointError, match=r"call to_empty\(\)"):
        restore(tmp_path, {"model": layers(1).to("meta")})


def test_keys_that_do_not_match(tmp_path):
    save(tmp_path, {"x": 1}, 0)

    with pytest.raises(CheckpointError, match=r"holds \['x'\], but the job's state has \['x', 'y'\]"):
        restore(tmp_path, {"x": 1, "y": 1})


def nested(depth, wrap=lambda inner: {"a": inner}):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


def a_loop():
    (loop := []).append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.array([None]), r"x is of the type ndarray \(object, not plain numbers\), which"),
        (torch.utils.data.DataLoader([1]), "wrap it in slurmrecover.ResumableLoader"),
        (a_loop(), "contains itself"),
        (nested(201), "x is nested more than 200 levels deep"),
        (nested(3000), "x is nested more than 200 levels deep"),
        (nested(40, lambda inner: (inner,) * 4), "more than 2,000,000 containers and arrays"),
        ([10**5000], "more digits than Python can parse"),
        (Box(threading.Lock()), "give it state_dict"),
        (torch.empty(1, device="meta"), "x has no values yet"),
        ({torch.ones(1): 1}, "x has a Tensor as a key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_state_that_cannot_be_saved(tmp_path, value, words):
    with pytest.raises(CheckpointError, match=words) as refusal:
        save(tmp_path, {"x": value}, 0)
    assert "leave it out" not in str(refusal.value)


def test_plain_values_past_their_limit_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="more than 256 MiB"):
        save(tmp_path, {"x": ["a" * 2**20] * 257}, 0)


@pytest.mark.parametrize("wrap", [lambda inner: {"a": inner}, lambda inner: [inner], lambda inner: Pair(inner, 1)])
def test_the_deepest_state_that_saves_is_restored(tmp_path, wrap):
    save(tmp_path, {"x": nested(200, wrap)}, 0)

    restore(tmp_path, state := {"x": None})
    assert state["x"] == nested(200, wrap)


def test_classes_of_a_function_come_back_where_the_run_began_with_none(tmp_path):
    @dataclasses.dataclass
    class Best:
        loss: float

    step = collections.namedtuple("Transition", "action reward")
    save(tmp_path, {"best": Best(0.5), "replay": Box([step(1, np.ones(1))])}, 0)

    restore(tmp_path, state := {"best": None, "replay": Box([])})
    assert state["best"] == Best(0.5) and state["replay"].content[0].reward == 1


def test_a_defaultdict_within_another_keeps_its_factory(tmp_path):
    def fresh():
        return {"by_task": collections.defaultdict(lambda: collections.defaultdict(lambda: 7)), "later": {}}

    (saved := fresh())["by_task"]["a"]["seen"] += 1
    saved["later"]["losses"] = collections.defaultdict(list)
    save(tmp_path, saved, 0)

    restore(tmp_path, state := fresh())
    assert (state["by_task"]["a"]["seen"], state["by_task"]["a"]["new"], state["later"]["losses"]["new"]) == (8, 7, [])


def test_keys_and_folders_that_are_not_utf_8(tmp_path, run_cli):
    name = os.fsdecode(b"caf\xe9")
    save(tmp_path / name, {name: {name: np.ones(2), r"caf\udce9": np.ones(3)}}, 0)

    restore(tmp_path / name, state := {name: {}})
    assert {key: len(array) for key, array in state[name].items()} == {name: 2, r"caf\udce9": 3}


@pytest.mark.parametrize("order", [1, -1])
def test_lazy_modules_resume_exactly_also_those_that_have_not_run_yet(tmp_path, order):
    def run(folder, stop_after=None):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), nn.LazyLinear(3)])
        state = dict([("model", model), ("optim", optim := torch.optim.Adam(model.parameters()))][::order])
        with Checkpointer(folder, state, snapshot_every=1) as ckpt:
            for step in itertools.takewhile(lambda step: step != stop_after, ckpt.steps(6)):
                optim.zero_grad(), model[step // 4](torch.randn(5, 2)).square().sum().backward(), optim.step()
        return stop_after or frozen(state)

    run(tmp_path / "cut", 2), run(tmp_path / "cut", 5)
    assert run(tmp_path / "cut") == run(tmp_path / "whole")
