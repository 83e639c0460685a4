"""A Trainer that crashes and resumes ends as one that had no callback at all."""

import json
import random

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from restarts import EVERY_STEP, Noisy, Run, Stream, assert_resumes_exactly, crash, finish, rows, values
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from slurmrecover import CheckpointError, TransformersCallback
from slurmrecover.frameworks.transformers import log_history

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.extended]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.weight = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Linear(4, 1)), 1.0

    def forward(self, input_ids, labels):
        return {"loss": self.weight * (self.layers(input_ids) - labels.sin()).square().mean()}


def sample(row):
    return {"input_ids": row, "labels": row[:1]}


class NoisySamples(Noisy):
    def __getitem__(self, index):
        return sample(super().__getitem__(index))


class Collator:
    """Makes its generator at its first batch, as DataCollatorForLanguageModeling does."""

    def __init__(self):
        self.generator, self.is_seeded = None, False

    def __call__(self, samples):
        if self.generator is None or not self.is_seeded:
            self.generator, self.is_seeded = torch.Generator().manual_seed(5), True
        batch = transformers.default_data_collator(samples)
        return batch | {"labels": batch["labels"] + torch.rand((), generator=self.generator) + random.random()}


class WithStatefulLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return StatefulDataLoader(self.train_dataset, 4, shuffle=True)


class Tick(TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_step_begin(self, args, state, control, **_):
        self.run.tick(state.global_step)


class Schedule(TrainerCallback, ExportableState):
    """Counts epochs, weighs the loss by the epoch, and freezes a layer once."""

    epochs = 0

    def on_epoch_begin(self, args, state, control, model, **_):
        self.epochs += 1
        model.weight = 1 + state.epoch + torch.rand(()).item()
        if state.epoch == 1:
            model.layers[0].requires_grad_(False)

    def on_train_end(self, args, state, control, model, **_):
        model.layers[2].bias.data += self.epochs

    def state(self):
        return {"args": {}, "attributes": {"epochs": self.epochs}}


class Average(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.sums = getattr(self, "sums", None) or [each.detach().clone() for each in model.parameters()]

    def on_step_end(self, args, state, control, model, **_):
        for total, each in zip(self.sums, model.parameters(), strict=True):
            total.lerp_(each.detach(), 0.2)

    def on_train_end(self, args, state, control, model, **_):
        for total, each in zip(self.sums, model.parameters(), strict=True):
            each.data.copy_(total)

    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = state["sums"]


class Thaw(TrainerCallback):
    def on_init_end(self, args, state, control, model, **_):
        model.layers[0].requires_grad_(False)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == 4:
            optimizer.param_groups[0]["params"] += model.layers[0].requires_grad_().parameters()


class StopWhen(TrainerCallback):
    def __init__(self, condition):
        self.condition = condition

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= self.condition(state.global_step)


SAMPLES = [sample(row) for row in rows(12)]
WORKERS = {"dataloader_num_workers": 1}
DATA = {
    "shuffled": dict,
    "long": lambda: {"train_dataset": [sample(row) for row in rows(28)], "num_train_epochs": 2},
    "by length": lambda: {"train_sampling_strategy": "group_by_length"},
    "random collator": lambda: {"data_collator": Collator()},
    "augmented": lambda: {"train_dataset": NoisySamples(28), "num_train_epochs": 2},
    "augmented in workers": lambda: {"train_dataset": NoisySamples(28), "num_train_epochs": 2, **WORKERS},
    "persistent workers": lambda: {"dataloader_persistent_workers": True, **WORKERS},
    "stream": lambda: {"train_dataset": Stream(12, sample), "max_steps": 8},
    "stateful": lambda: {"kind": WithStatefulLoader},
}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
SETUPS = {
    "plain": dict,
    "accumulating": lambda: {"gradient_accumulation_steps": 2},
    "evaluating": lambda: {"eval_strategy": "epoch", "eval_on_start": True},
    "plateau": lambda: (
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}} | EVALUATING
    ),
    "early stop": lambda: {"callbacks": [EarlyStoppingCallback(2, 10.0)]} | EVALUATING,
    "own stop": lambda: {"callbacks": [StopWhen(lambda step: step == 5)]},
    "best model": lambda: (
        {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
        | EVALUATING
    ),
    "schedule": lambda: {"callbacks": [Schedule()]},
    "thaw": lambda: {"callbacks": [Thaw()]},
    "average": lambda: {"callbacks": [Average()]},
}


def train(run, data="shuffled", setup="plain", resume=None, **more):
    options = {"train_dataset": SAMPLES, "data_collator": None, "callbacks": [], "kind": transformers.Trainer}
    options |= {"num_train_epochs": 3, "per_device_train_batch_size": 4, "learning_rate": 0.05, "logging_steps": 2}
    options |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True} | DATA[data]() | SETUPS[setup]() | more
    kind, parts = (
        options.pop("kind"),
        {key: options.pop(key) for key in ("train_dataset", "data_collator", "callbacks")},
    )
    trainer = kind(Model(), transformers.TrainingArguments(run.scratch, **options), eval_dataset=SAMPLES[:4], **parts)
    trainer.add_callback(Tick(run))
    if run.folder:
        trainer.add_callback(TransformersCallback(trainer, run.folder, **EVERY_STEP))
    loss = trainer.train(resume).training_loss
    log = [
        {key: each[key] for key in each if "runtime" not in key and "second" not in key}
        for each in trainer.state.log_history
    ]
    return values(trainer.model), loss, log, trainer.state.best_global_step, torch.rand(()).item()


OLDEST = {("by length", "schedule"), ("stream", "accumulating")}
IN_CI = {
    *OLDEST,
    ("random collator", "best model"),
    ("stateful", "early stop"),
    ("shuffled", "thaw"),
    ("augmented", "average"),
}


def case(data, setup):
    marks = [pytest.mark.oldest] * ((data, setup) in OLDEST) + [pytest.mark.slow] * ((data, setup) not in IN_CI)
    return pytest.param(data, setup, marks=marks)


@pytest.mark.parametrize(("data", "setup"), [case(data, setup) for data in DATA for setup in SETUPS])
def test_a_crash_at_any_step_changes_nothing(tmp_path, capfd, data, setup):
    assert_resumes_exactly(lambda run: train(run, data, setup), tmp_path, f"{data} {setup}")

    said = capfd.readouterr().err
    assert "differs from an uninterrupted" not in said and said.count("has nothing to do") == 1


@pytest.mark.parametrize("data", ["shuffled", "stream"])
@pytest.mark.parametrize("first", [{"max_steps": 4}, {"max_steps": 8, "callbacks": "time limit"}])
def test_a_run_goes_on_when_its_reason_to_stop_has_passed(tmp_path, data, first):
    def job(folder, is_first):
        options = {"max_steps": 8, "lr_scheduler_type": "constant"} | (first if is_first else {})
        options["callbacks"] = [StopWhen(lambda step: is_first and "callbacks" in first and step == 4)]
        return finish(lambda run: train(run, data, **options)[0], folder, tmp_path).result

    assert job(tmp_path / "ckpt", True) != job(None, False) == job(tmp_path / "ckpt", False)


@pytest.mark.parametrize("named", [3, 4])
def test_a_checkpoint_that_is_named_wins_once(tmp_path, monkeypatch, named):
    def job(resume):
        return lambda run: train(run, resume=resume, save_strategy="steps", save_steps=1, max_steps=12)

    def first_step(resume, crash_at):
        return crash(job(resume), tmp_path / "ckpt", tmp_path, crash_at).steps[0]

    expected = job(None)(Run(None, tmp_path / "calm"))[0]
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    assert first_step(None, 8) == 0
    monkeypatch.setenv("SLURMRECOVER_RESTART_COUNT", "1")
    assert first_step(tmp_path / "checkpoint-2", 9) == 8  # as a script that looks for the last one would
    monkeypatch.setenv("SLURM_JOB_ID", "6")
    assert first_step(tmp_path / f"checkpoint-{named}", 5) == named
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert first_step(tmp_path / f"checkpoint-{named}", 7) == 5
    assert job(True)(last := Run(tmp_path / "ckpt", tmp_path))[0] == expected and last.steps[0] == 7


def test_a_script_that_looks_for_the_last_checkpoint_gets_the_last_snapshot(tmp_path):
    script = "resume = get_last_checkpoint(run.scratch)\ntrain(run, resume=resume, save_strategy='steps', save_steps=4)"
    names = {"train": train, "get_last_checkpoint": transformers.trainer_utils.get_last_checkpoint}

    runs = [crash(lambda run: exec(script, names | {"run": run}), tmp_path / "ckpt", tmp_path, step) for step in (6, 8)]

    assert runs[1].steps == [6, 7]


def test_another_batch_size_runs_all_its_steps_and_says_what_differs(tmp_path, capfd):
    crash(
        lambda run: train(run, resume=True, max_steps=9, per_device_train_batch_size=6), tmp_path / "ckpt", tmp_path, 5
    )

    train(run := Run(tmp_path / "ckpt", tmp_path), resume=True, max_steps=9, per_device_train_batch_size=3)

    assert run.steps == [5, 6, 7, 8] and "the batch size or the data has changed" in capfd.readouterr().err


def test_each_fold_has_a_run_of_its_own(tmp_path):
    def job(run):
        return [train(run, max_steps=steps, train_dataset=SAMPLES[steps:])[0] for steps in (1, 2)]

    assert job(Run(tmp_path / "ckpt", tmp_path)) == job(Run(None, tmp_path))


def test_a_search_is_refused(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    trainer = transformers.Trainer(Model(), arguments, train_dataset=SAMPLES)
    trainer.add_callback(TransformersCallback(trainer, tmp_path / "ckpt"))

    with pytest.raises(CheckpointError, match="Each trial"):
        trainer.train(trial={})


@given(st.lists(st.tuples(st.sampled_from(["add", "amend", "cut"]), st.text(), st.integers(0, 40_000)), max_size=8))
def test_the_log_is_encoded_rightly_whatever_happens_to_it(changes):
    entries, encoded = [], log_history.EncodedLog()
    for change, text, size in changes:
        if change == "add":
            entries += [{"step": len(entries), "note": text + "\n" * size}, {"loss": float("inf")}]
        elif entries and change == "amend":
            entries[-1]["note"] = text
        else:
            del entries[size % 3 :]
        assert json.dumps(log_history.decode(encoded.encode(entries))) == json.dumps(entries)
