"""State that turns inf or NaN, arrays that rightly hold them, and bad losses."""

import json
import math
import subprocess
import sys

import msgspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from saving import crash, on_ranks, restore, steps_on_disk
from torch import nn

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.checkpoint.save import non_finite
from slurmrecover.checkpoint.save.non_finite import Level
from slurmrecover.storage import layout as files

NAN, INF = math.nan, math.inf


def numpy_job():
    state = {
        "w": np.zeros(2000),
        "log": np.zeros(1000),
        "best": np.full(1, INF),
        "last": np.zeros(()),
        "mask": np.zeros(8),
    }
    state["mask"][::2] = -INF
    return state, lambda: state["w"].__iadd__(1)


def torch_job():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    model.unused = nn.Parameter(torch.full((2,), NAN))
    model.register_buffer("observed", torch.tensor([INF, -INF]))
    optim = torch.optim.Adam(model.parameters())
    state = {"model": model, "optim": optim, "last": torch.zeros(()), "per_class": torch.zeros(10)}

    def train():
        optim.zero_grad(), model(torch.randn(4, 8)).square().mean().backward(), optim.step()

    return state, train


def run(folder, job, event, at=5, until=12, loss=None, exactly=True, **options):
    """Crashes after step `until`."""
    state, train = job()
    ckpt = Checkpointer(folder, state, **{"snapshot_every": 1, "on_hang": "ignore"} | options)
    for step in ckpt.steps(10**6):
        if step > until:
            break
        train()
        if loss:
            ckpt.report_loss(loss(step))
        if step == at:
            event(state)
        if exactly:  # steps() skips a snapshot while its slot is being written
            ckpt.snapshot()
    crash(ckpt)


def set_in(key, index, value):
    return lambda state: state[key].__setitem__(index, value)


def moments(state):
    return state["optim"].state[state["model"][0].weight]


DIVERGENCES = {
    "all weights": (numpy_job, set_in("w", ..., NAN)),
    "one weight": (numpy_job, set_in("w", 37, NAN)),
    "to inf": (numpy_job, set_in("w", ..., INF)),
    "to -inf": (numpy_job, set_in("w", ..., -INF)),
    "one value of a parameter": (torch_job, lambda state: state["model"][2].bias.data.fill_(-INF)),
    "an optimizer's moment": (torch_job, lambda state: moments(state)["exp_avg"][0, :1].fill_(NAN)),
}


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize("options", [{}, {"persist_every": 1}], ids=["in memory", "written"])
def test_a_run_that_diverges_resumes_from_just_before_however_often_it_does(tmp_path, capfd, name, options):
    job, event = DIVERGENCES[name]
    for _ in range(3):
        run(tmp_path, job, event, **options)
        assert capfd.readouterr().err.count("WARNING: the run has diverged: after step 5, ") == 1

        assert restore(tmp_path, job()[0]) == 4
        assert "WARNING: step 12 is skipped: the run had diverged" in capfd.readouterr().err
    assert len(steps_on_disk(tmp_path)) <= 6


def test_a_loss_that_turns_bad_with_the_weights_costs_no_finite_step(tmp_path):
    run(tmp_path, *DIVERGENCES["all weights"], until=70, loss=lambda step: 1.0 if step < 5 else NAN)

    assert restore(tmp_path, numpy_job()[0]) == 4


def test_that_holds_without_memory_for_snapshots(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    run(tmp_path, *DIVERGENCES["one weight"], persist_every=1)

    assert restore(tmp_path, numpy_job()[0]) == 4


RIGHTLY = {
    "nothing new": (numpy_job, lambda state: None),
    "a log": (numpy_job, set_in("log", 5, NAN)),
    "a log that is reset": (numpy_job, set_in("last", ..., NAN)),
    "a mask that grows": (numpy_job, set_in("mask", 1, -INF)),
    "logarithms": (numpy_job, set_in("w", 3, -INF)),
    "a new array": (numpy_job, lambda state: state.update(best=None, later=np.full(999, NAN))),
    "a masked batch's loss": (torch_job, set_in("last", ..., NAN)),
    "absent classes": (torch_job, set_in("per_class", slice(2, None), NAN)),
    "an overflow of the second moment": (torch_job, lambda state: moments(state)["exp_avg_sq"][0, :1].fill_(INF)),
}


@pytest.mark.parametrize("name", RIGHTLY)
def test_arrays_that_rightly_hold_inf_or_nan_stop_nothing(tmp_path, capfd, name):
    job, event = RIGHTLY[name]
    run(tmp_path, job, event, persist_every=2)
    run(tmp_path, job, event, until=20, persist_every=2)

    assert restore(tmp_path, job()[0]) == 20 and "WARNING" not in capfd.readouterr().err
    assert (4 in steps_on_disk(tmp_path)) == (name not in ("nothing new", "a new array"))


def test_a_nan_that_spreads_takes_the_run_back_to_before_its_first_sign(tmp_path):
    def job():
        state = {"small": np.zeros(4), "large": np.zeros(400)}
        return state, lambda: (state["large"].__iadd__(1 + state["small"][0]), state["small"].__iadd__(1))

    run(tmp_path, job, set_in("small", ..., NAN))

    assert restore(tmp_path, job()[0]) == 4


def test_weights_beside_a_larger_array_that_changes_too(tmp_path):
    def job():
        state = {"w": np.zeros(50), "observations": np.zeros(5000)}
        return state, lambda: [each.__iadd__(1) for each in state.values()]

    run(tmp_path, job, set_in("w", ..., NAN))

    assert restore(tmp_path, job()[0]) == 4


def sparse_job():
    """A few rows change in a step, and a bad one spoils those that it meets."""
    state = {"rows": np.zeros(1000), "metrics": np.zeros(2)}

    def train():
        state["rows"][: 3 * np.isnan(state["rows"]).sum()] = NAN
        state["rows"][-1] += 1
        state["metrics"] += 1

    return state, train


def test_sparse_weights_are_told_from_their_metrics(tmp_path, capfd):
    run(tmp_path / "metrics", sparse_job, set_in("metrics", ..., NAN))
    run(tmp_path / "rows", sparse_job, set_in("rows", 0, NAN), until=14)
    capfd.readouterr()

    assert [restore(tmp_path / name, sparse_job()[0]) for name in ("metrics", "rows")] == [12, 4]
    assert "if that is wrong, `slurmrecover checkpoint rollback` to step 4" in capfd.readouterr().err


def test_weights_that_are_loaded_after_an_empty_restore_may_hold_inf(tmp_path):
    with Checkpointer(tmp_path, {"model": (model := nn.Linear(4, 4))}) as ckpt:
        ckpt.restore()
        model.weight.data[0, 0] = -INF
        ckpt.save(0)
        ckpt.wait()

    assert restore(tmp_path, {"model": model}) == 0


def with_inf_in_one_shard(folder, total):
    model = nn.Linear(1, 6, bias=False)
    model.weight.data[3] = -INF
    torch.distributed.fsdp.fully_shard(model)
    with Checkpointer(folder, {"model": model}) as ckpt:
        return list(ckpt.steps(total))


def test_inf_that_a_run_began_with_stays_right_on_other_ranks(tmp_path):
    on_ranks(2, with_inf_in_one_shard, tmp_path, 1)

    assert on_ranks(1, with_inf_in_one_shard, tmp_path, 2) == [[1]]


def test_a_diverged_run_pins_no_more_and_is_named_even_at_its_end(tmp_path, capfd):
    run(tmp_path / "a", *DIVERGENCES["all weights"], until=30, keep_every=4)
    assert [path.parent.name for path in tmp_path.glob("a/*/*/pinned")] == [files.step_folder(3)]

    with Checkpointer(tmp_path / "b", state := {"w": np.zeros(4)}) as ckpt:
        ckpt.save(0)
        state["w"] += NAN
        ckpt.save(1)
    assert "the run has diverged: after step 1" in capfd.readouterr().err


def as_the_first_release_wrote_it(folder):
    """Without marks, verdicts and baselines."""
    for path in folder.glob("*/*/*.receipt.json"):
        shard = path.with_name(files.shard_name(0, None))
        shard.write_bytes(data := shard.read_bytes().replace(b'"baseline"', b'"whatever"'))
        receipt = files.decode_record(path.read_bytes(), files.Receipt, path)
        chunks = [files.Chunk(0, len(data), xxhash.xxh3_128_hexdigest(data))]
        path.write_bytes(files.encode_record(msgspec.structs.replace(receipt, verdict=None, chunks=chunks)))
    for path in [*folder.glob("*/resumed-from.json"), *(each for each in folder.glob("*/*/*") if not each.suffix)]:
        path.unlink()


@pytest.mark.parametrize(("values", "resumed"), [([1, NAN], 0), ([NAN, NAN], 1), ([1, 2], 1)])
def test_a_checkpoint_of_the_first_release_is_passed_over_only_for_a_finite_one(tmp_path, capfd, values, resumed):
    with Checkpointer(tmp_path, state := {"w": np.zeros(4)}, allow_nan=["w"]) as ckpt:
        for step, value in enumerate(values):
            state["w"][:] = value
            ckpt.save(step)
    as_the_first_release_wrote_it(tmp_path)

    assert restore(tmp_path, {"w": np.zeros(4)}) == resumed
    assert ("WARNING" in capfd.readouterr().err) == (NAN in values)


def test_allow_nan_exempts_a_key(tmp_path, capfd):
    run(tmp_path, *DIVERGENCES["all weights"], allow_nan=["w"])

    assert restore(tmp_path, numpy_job()[0]) == 12 and "NaN" not in capfd.readouterr().err


def test_a_diverged_step_is_kept_and_can_be_asked_for(tmp_path, capfd, run_cli):
    run(tmp_path, *DIVERGENCES["all weights"])
    run(tmp_path, *RIGHTLY["nothing new"], until=8, persist_every=1)
    listed = json.loads(run_cli("checkpoint", "verify", "--json", tmp_path).stdout)["checkpoints"]

    assert [each["step"] for each in listed if each["condition"] == "diverged"] == [12]
    assert restore(tmp_path, state := numpy_job()[0], step=12) == 12 and np.isnan(state["w"]).all()
    assert "WARNING: in step 12 the run had diverged" in capfd.readouterr().err
    assert "cannot be resumed from" in run_cli("checkpoint", "rollback", tmp_path, 12).stderr


def test_a_run_that_diverges_at_once_starts_again_from_nothing(tmp_path):
    for _ in range(2):
        run(tmp_path, *DIVERGENCES["all weights"], at=0, persist_every=1)
        assert restore(tmp_path, state := numpy_job()[0]) is None and not state["w"].any()


def test_a_diverged_save_is_not_confirmed_and_a_script_can_go_back(tmp_path):
    state, _ = numpy_job()
    with Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(0)
        state["w"] += NAN
        ckpt.save(1)
        with pytest.raises(CheckpointError, match="diverged, so step 1 does not count"):
            ckpt.wait()
        with pytest.raises(CheckpointError, match="diverged, so step 2 does not count"):
            ckpt.save(2)

        assert ckpt.restore() == 0
        with pytest.raises(CheckpointError, match="diverged, so step 3 does not count"):
            for step in ckpt.steps(4):
                state["w"] += NAN if step == 3 else 1


def test_a_run_that_recovers_counts_again(tmp_path, capfd):
    def job():
        state, _ = numpy_job()
        return state, lambda: np.nan_to_num(state["w"].__iadd__(1), copy=False)

    run(tmp_path, job, set_in("w", ..., NAN))

    assert "has recovered" in capfd.readouterr().err and restore(tmp_path, job()[0]) == 12


def test_a_few_bad_weights_under_a_loss_that_stays_finite_do_not_cost_the_run(tmp_path):
    run(tmp_path, *DIVERGENCES["one weight"], until=120, loss=lambda step: 1.0)

    assert restore(tmp_path, numpy_job()[0]) == 120 and 4 in steps_on_disk(tmp_path)


KILLED = """
import os, sys, numpy as np
from slurmrecover import Checkpointer
with Checkpointer(sys.argv[1], state := {"w": np.zeros(8_000_000, "f4")}) as ckpt:
    ckpt.snapshot(0)
    state["w"] += 1
    state["w"][-1] = float(sys.argv[2])
    sys.setswitchinterval(9)
    ckpt.snapshot(1)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(("value", "resumed"), [("nan", 0), ("1", 1)])
def test_a_rank_that_is_killed_before_its_verdict_is_judged_by_the_restore(tmp_path, run_cli, value, resumed):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path / "ckpt", value])

    assert restore(tmp_path / "ckpt", {"w": np.zeros(8_000_000, "f4")}) == resumed
    for path in tmp_path.rglob("*.receipt.json"):  # as the first release's keeper writes them
        receipt = files.decode_record(path.read_bytes(), files.Receipt, path)
        path.write_bytes(files.encode_record(msgspec.structs.replace(receipt, verdict=None)))
    assert restore(tmp_path / "ckpt", {"w": np.zeros(8_000_000, "f4")}) == resumed
    assert f"of step {resumed} " in run_cli("checkpoint", "export", tmp_path / "ckpt", tmp_path / "out").stdout


def one_rank_diverges(folder):
    run(folder, numpy_job, set_in("w", ..., NAN if dist.get_rank() == 1 else 0), persist_every=3)
    return restore(folder, numpy_job()[0])


def test_one_ranks_divergence_counts_for_all(tmp_path):
    outcome = on_ranks(2, one_rank_diverges, tmp_path)

    assert outcome == [4, 4] and outcome.said.count("after step 5, w holds mostly NaN or inf on rank 1") == 1


def replicas_with_a_bad_metric(folder):
    def job():
        state = {"all": {"w": np.zeros(64), "metric": np.zeros(2)}}
        return state, lambda: state["all"]["w"].__iadd__(1)

    run(folder, job, lambda state: state["all"]["metric"].fill(NAN), replicated=["all"])
    return restore(folder, job()[0], replicated=["all"])


def test_a_replica_that_stores_only_a_metric_does_not_take_it_for_the_weights(tmp_path):
    assert on_ranks(2, replicas_with_a_bad_metric, tmp_path) == [12, 12]


@pytest.mark.parametrize("bad", [NAN, np.float32("inf"), torch.tensor([NAN], requires_grad=True)])
@pytest.mark.parametrize("every", [1, 3])
def test_masked_batches_with_finite_weights_stop_nothing(tmp_path, capfd, bad, every):
    run(
        tmp_path,
        *RIGHTLY["nothing new"],
        until=59,
        loss=lambda step: 1.0 if step % 3 else bad,
        exactly=False,
        snapshot_every=every,
    )

    assert restore(tmp_path, numpy_job()[0]) == 59
    assert capfd.readouterr().err.count("WARNING") == 1


def with_a_masked_batch_on_some_rank(folder):
    losses = [NAN, 1.0][:: 1 - 2 * dist.get_rank()]
    run(folder, *RIGHTLY["nothing new"], until=20, loss=lambda step: losses[step % 2], exactly=False)
    return restore(folder, numpy_job()[0])


def test_nor_do_they_when_some_rank_has_one_in_every_step(tmp_path):
    assert on_ranks(2, with_a_masked_batch_on_some_rank, tmp_path) == [20, 20]


@pytest.mark.parametrize(
    ("options", "resumed"),
    [
        ({}, 9),
        ({"persist_every": 1}, 9),
        ({"snapshot_every": 4}, 7),
        ({"exactly": True}, 9),
        ({"persist_every": 25}, 9),
    ],
)
def test_losses_that_stay_bad_are_a_divergence_although_the_weights_are_finite(tmp_path, capfd, options, resumed):
    run(
        tmp_path,
        *RIGHTLY["nothing new"],
        until=80,
        loss=lambda step: 1.0 if step < 10 else NAN,
        **{"exactly": False} | options,
    )

    assert "the last 50 losses were not finite" in capfd.readouterr().err
    assert restore(tmp_path, numpy_job()[0]) == resumed


def test_a_step_taken_after_the_losses_stayed_bad_is_diverged_although_it_was_written_before_its_verdict(tmp_path):
    run(tmp_path, *RIGHTLY["nothing new"], until=80, loss=lambda step: 1.0 if step < 10 else NAN)
    [path] = tmp_path.glob("*/step-*080/*.receipt.json")
    receipt = files.decode_record(path.read_bytes(), files.Receipt, path)
    path.write_bytes(files.encode_record(msgspec.structs.replace(receipt, verdict=None)))
    (path.parent / "diverged").unlink(missing_ok=True)

    assert restore(tmp_path, numpy_job()[0]) == 9


@pytest.mark.parametrize(("take", "resumed"), [("snapshot", 0), ("save", 1)])
def test_a_job_that_raises_at_a_bad_loss_loses_the_snapshot_that_it_came_from_but_no_save(tmp_path, take, resumed):
    with pytest.raises(KeyError), Checkpointer(tmp_path, {}) as ckpt:
        for step, loss in enumerate([1, 1, NAN]):
            ckpt.report_loss(loss)
            getattr(ckpt, take)(step) if loss == 1 else {}[step]

    assert restore(tmp_path, {}) == resumed


def test_a_step_that_is_saved_again_after_a_bad_loss_is_durable(tmp_path):
    with Checkpointer(tmp_path, state := {"w": np.zeros(1)}) as ckpt:
        for step in (4, 5, 5):
            state["w"] += 1
            ckpt.save(step)
            ckpt.wait()
            for loss in [NAN] * 60 + [1.0]:
                ckpt.report_loss(loss)

        assert (restore(tmp_path, other := {"w": np.zeros(1)}), other["w"]) == (5, 3)


TYPES = ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "complex64"]


@given(st.sampled_from(TYPES), st.lists(st.sampled_from([0.0, -0.0, 1.5, -448.0, INF, -INF, NAN, -NAN]), max_size=9))
def test_an_arrays_level_is_what_pytorch_finds_in_it(dtype, values):
    tensor = torch.tensor(values).to(getattr(torch, dtype))
    wide = torch.view_as_real(tensor) if tensor.is_complex() else tensor.double()
    signs = {Level.MINUS_INF: wide == -INF, Level.INF: wide == INF, Level.NAN: wide.isnan()}
    level = max((level for level, found in signs.items() if found.any()), default=None)
    level = Level.MOSTLY if 2 * (~wide.isfinite()).sum() > wide.numel() else level

    assert non_finite.levels_of({"x": tensor}).get("x") == level


def test_a_nan_is_laid_to_its_own_array_at_every_edge(tmp_path, capfd):
    sizes = {"a": 3, "b": (16 << 20) // 4, "c": 1, "d": 5}
    for name, place in [("a", 2), ("b", 0), ("b", -4), ("b", -3), ("b", -1), ("c", 0), ("d", 4)]:
        state = {key: nn.Parameter(torch.zeros(size)) for key, size in sizes.items()}
        with pytest.raises(CheckpointError, match="diverged"), Checkpointer(tmp_path / f"{name}{place}", state) as ckpt:
            for _ in ckpt.steps(1):
                state[name].data[place] = NAN
        assert f"after step 0, {name} holds " in (said := capfd.readouterr().err) and "more array" not in said
