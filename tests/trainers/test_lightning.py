"""A fit that crashes and resumes ends as one that had no callback at all."""

import collections

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import lr_finder
from restarts import EVERY_STEP, Noisy, Run, Stream, assert_resumes_exactly, crash, finish, rows, values
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from slurmrecover import CheckpointError, LightningCallback

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.head, self.mean = nn.Linear(4, 1), torchmetrics.MeanMetric()
        self.run, self.history, self.epochs_begun = run, [], 0
        self.losses, self.outputs, self.total = [], collections.defaultdict(list), 0.0
        self.noise = torch.Generator().manual_seed(3)

    def loss(self, batch):
        batch = sum(batch) if isinstance(batch, list) else batch
        return (self.head(self.backbone(batch)) - batch[:, :1].sin()).square().mean()

    def on_train_epoch_start(self):
        self.epochs_begun += 1
        self.weight = 1 + self.current_epoch + torch.rand(()).item()

    def training_step(self, batch, index):
        self.run.tick(self.global_step)
        self.log(
            "loss", loss := self.weight * self.loss(batch) * (1 + torch.rand((), generator=self.noise)), on_epoch=True
        )
        self.mean.update(loss.detach())
        self.losses.append(loss)
        self.outputs[index % 2].append({"loss": loss.detach(), "index": index})
        self.total += loss.item()
        return loss

    def on_train_epoch_end(self):
        self.history.append([self.trainer.callback_metrics["loss_epoch"].item(), self.mean.compute().item()])
        self.history.append([sum(self.losses).item(), sum(each["loss"] for each in self.outputs[0]).item(), self.total])
        self.mean.reset(), self.losses.clear(), self.outputs.clear()

    def validation_step(self, batch, index):
        self.log("held out", self.loss(batch))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = (self.history, self.epochs_begun)

    def on_load_checkpoint(self, checkpoint):
        self.history, self.epochs_begun = checkpoint["mine"]

    def configure_optimizers(self):
        optim = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.05)
        return [optim], [torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)]


class OnPlateau(Module):
    def configure_optimizers(self):
        optim = torch.optim.AdamW(self.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optim, "max", 0.5, patience=0)
        return {"optimizer": optim, "lr_scheduler": {"scheduler": plateau, "monitor": "loss_epoch"}}


class Unscheduled(Module):
    def configure_optimizers(self):
        return super().configure_optimizers()[0]


class Manual(Module):
    def __init__(self, run):
        super().__init__(run)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optim in self.optimizers()[: 1 + index % 2]:  # the second accumulates
            optim.step(), optim.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.05) for part in (self.backbone, self.head)]


class Curriculum(lightning.LightningDataModule):
    made = 0

    def train_dataloader(self):
        self.made += 1
        return DataLoader(rows(12, self.made + 10 * self.trainer.current_epoch), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(4, self.trainer.current_epoch), 4)

    def state_dict(self):
        return {"made": self.made}

    def load_state_dict(self, state):
        self.made = state["made"]


LOADERS = {
    "shuffled": lambda: DataLoader(rows(12), 4, shuffle=True),
    "long": lambda: DataLoader(rows(16), 2, shuffle=True),
    "own generator": lambda: DataLoader(rows(12), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "augmented": lambda: DataLoader(Noisy(16), 2, shuffle=True),
    "augmented in workers": lambda: DataLoader(Noisy(16), 2, shuffle=True, num_workers=1),
    "persistent workers": lambda: DataLoader(rows(12), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(12), 4),
    "stateful": lambda: StatefulDataLoader(rows(12), 4, shuffle=True),
    "stateful stream": lambda: StatefulDataLoader(CountingStream(), 4),
    "two, one cycling": lambda: [DataLoader(rows(count), 2, shuffle=True) for count in (10, 4)],
    "no DataLoader": lambda: collections.UserList(torch.stack(rows(12)).split(4)),
    "reloaded": Curriculum,
}


class CountingStream(torch.utils.data.IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < 12:
            self.done += 1
            yield rows(12)[self.done - 1] + torch.rand(())
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def ema():
    return callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.8))


# Each makes the options of a Trainer, and may name the module's class.
SETUPS = {
    "plain": dict,
    "plateau": lambda: {"module": OnPlateau, "val_check_interval": 2},
    "manual": lambda: {"module": Manual},
    "accumulating": lambda: {"accumulate_grad_batches": 2},
    "max_steps": lambda: {"max_steps": 7, "max_epochs": -1},
    "limited": lambda: {"limit_train_batches": 2},
    "ema": lambda: {"callbacks": [ema()]},
    "swa": lambda: {"callbacks": [callbacks.StochasticWeightAveraging(0.01, 2, 2)]},
    "finetuning": lambda: {"callbacks": [callbacks.BackboneFinetuning(1)], "module": Unscheduled},
    "accumulation schedule": lambda: {"callbacks": [callbacks.GradientAccumulationScheduler({1: 2})]},
    "pruning": lambda: {
        "callbacks": [callbacks.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)]
    },
    "early stop": lambda: {"callbacks": [callbacks.EarlyStopping("held out", 10, patience=2)], "max_epochs": 9},
    "early stop in an epoch": lambda: {"callbacks": [callbacks.EarlyStopping("held out", 10)], "val_check_interval": 2},
    "best model": lambda: {
        "callbacks": [callbacks.ModelCheckpoint(monitor="held out", mode="max")],
        "enable_checkpointing": True,
        "logger": True,
    },
}


def fit(run, loader="shuffled", setup="plain", ckpt_path=None, ours=EVERY_STEP, **more):
    options = (
        QUIET
        | {"max_epochs": 3, "limit_val_batches": 1, "callbacks": [], "default_root_dir": run.scratch}
        | SETUPS[setup]()
        | more
    )
    module, data = options.pop("module", Module)(run), LOADERS[loader]()
    options["callbacks"] += [LightningCallback(run.folder, **ours)] if run.folder else []
    reload = {"reload_dataloaders_every_n_epochs": 2 * (loader == "reloaded")}
    trainer = lightning.Trainer(accelerator="cpu", **options, **reload)
    workers = {"num_workers": 1, "persistent_workers": True} if loader == "persistent workers" else {}
    workers |= {"generator": torch.Generator().manual_seed(2), "shuffle": True} if loader == "own generator" else {}
    trainer.fit(
        module, data, None if loader == "reloaded" else DataLoader(rows(8, 2), 4, **workers), ckpt_path=ckpt_path
    )
    best = getattr(trainer.checkpoint_callback, "best_model_path", "").rpartition("/")[2]
    best = best, float(trainer.callback_metrics.get("held out", 0))
    return values(module), module.history, module.epochs_begun, trainer.global_step, best, torch.rand(()).item()


QUICK = {("shuffled", "swa"), ("stream", "plain"), ("reloaded", "finetuning")}
EXTENDED = {
    *(("shuffled", each) for each in ("ema", "manual", "pruning", "early stop in an epoch", "best model")),
    *(
        ("augmented", "accumulating"),
        ("stateful stream", "limited"),
        ("two, one cycling", "max_steps"),
        ("own generator", "limited"),
    ),
}


def case(loader, setup):
    mark = "oldest" if (loader, setup) in QUICK else "extended" if (loader, setup) in EXTENDED else "slow"
    return pytest.param(loader, setup, marks=getattr(pytest.mark, mark))


MATRIX = [
    case(loader, setup)
    for loader in LOADERS
    for setup in SETUPS
    if not (setup == "swa" and "stream" in loader)  # Lightning refuses that
    and (setup != "ema" or hasattr(callbacks, "WeightAveraging"))
]


@pytest.mark.parametrize(("loader", "setup"), MATRIX)
def test_a_crash_at_any_step_changes_nothing(tmp_path, capfd, loader, setup):
    assert_resumes_exactly(lambda run: fit(run, loader, setup), tmp_path, f"{loader} {setup}")

    said = capfd.readouterr().err
    assert "differs from an uninterrupted" not in said and said.count("has nothing to do") == 1


@pytest.mark.parametrize(("short", "long"), [({"max_epochs": 2}, {}), ({"max_steps": 4}, {"max_steps": 8})])
def test_a_run_that_is_extended_has_the_weights_of_a_longer_one(tmp_path, short, long):
    finish(lambda run: fit(run, **short), tmp_path / "ckpt", tmp_path)

    assert fit(Run(tmp_path / "ckpt", tmp_path), **long)[0] == fit(Run(None, tmp_path), **long)[0]


def test_a_checkpoint_that_is_named_wins_once(tmp_path, capfd):
    def job(run, path=None):
        saver = callbacks.ModelCheckpoint(tmp_path / "own", "{step}", save_top_k=-1, save_last=True)
        return fit(run, ckpt_path=path, callbacks=[saver], enable_checkpointing=True, max_epochs=4)

    crash(job, tmp_path / "ckpt", tmp_path, 11)

    assert crash(lambda run: job(run, "last"), tmp_path / "ckpt", tmp_path, 11).steps == []
    assert crash(lambda run: job(run, tmp_path / "own/step=3.ckpt"), tmp_path / "ckpt", tmp_path, 5).steps == [3, 4]
    assert "pinned" in capfd.readouterr().err
    job(again := Run(tmp_path / "ckpt", tmp_path), tmp_path / "own/step=3.ckpt")
    assert again.steps[0] == 5


def test_data_that_cannot_be_drawn_again_is_named_before_the_first_step(tmp_path, capfd):
    def job(run):
        unseeded = torch.Generator()
        unseeded.seed()
        data = DataLoader(list(torch.randn(12, 3, generator=unseeded)), 4)
        ours = [LightningCallback(run.folder, **EVERY_STEP)]
        lightning.Trainer(accelerator="cpu", callbacks=ours, max_epochs=1, **QUIET).fit(Module(run), data)

    crash(job, tmp_path, tmp_path, 2)
    assert "differs" not in capfd.readouterr().err

    crash(job, tmp_path, tmp_path, 2)
    assert "does not give the batches that it gave before" in capfd.readouterr().err


def test_a_learning_rate_is_changed_in_on_train_start_and_not_in_the_optimizer(tmp_path, capfd):
    class Changed(Module):
        def configure_optimizers(self):
            [optim], _ = super().configure_optimizers()
            optim.param_groups[0]["lr"] = optim.param_groups[0]["initial_lr"] = 0.5
            return [optim], [torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)]

        def on_train_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.0

    before = finish(lambda run: fit(run, max_steps=4), tmp_path / "ckpt", tmp_path).result[0]

    after = fit(Run(tmp_path / "ckpt", tmp_path), max_steps=6, module=Changed)[0]

    assert after["head.weight"] == before["head.weight"] and after != before
    assert "this script has changed its optimizer's settings" in capfd.readouterr().err


def test_a_learning_rate_finder_leaves_no_snapshot(tmp_path):
    ours = [LightningCallback(tmp_path / "ckpt", **EVERY_STEP)]
    trainer = lightning.Trainer(accelerator="cpu", callbacks=ours, max_epochs=1, default_root_dir=tmp_path, **QUIET)
    module = Unscheduled(run := Run(None, tmp_path))
    module.lr = 0.1

    lightning.pytorch.tuner.Tuner(trainer).lr_find(module, LOADERS["shuffled"](), num_training=3)
    assert not list(tmp_path.glob("ckpt/attempt-*"))

    run.steps.clear()
    trainer.fit(module, LOADERS["shuffled"]())
    assert run.steps == [0, 1, 2] and list(tmp_path.glob("ckpt/attempt-*"))


def test_init_from_gives_the_first_weights_only(tmp_path):
    first = fit(Run(tmp_path / "first", tmp_path), max_steps=2)[0]
    ours = EVERY_STEP | {"init_from": tmp_path / "first"}

    assert fit(Run(tmp_path / "second", tmp_path), max_steps=0, ours=ours)[0] == first
    assert fit(Run(tmp_path / "second", tmp_path), max_steps=0, ours=ours)[0] == first  # as for a second fold
    ours["run"] = 1
    later = fit(Run(tmp_path / "second", tmp_path), max_steps=2, ours=ours)[0]
    assert fit(Run(tmp_path / "second", tmp_path), max_steps=2, ours=ours)[0] == later != first
    assert not (tmp_path / "second/run-3").exists()


def test_a_second_fit_is_a_run_of_its_own(tmp_path):
    def job(run):
        ours = [LightningCallback(run.folder, **EVERY_STEP)] if run.folder else []
        trainer, module = lightning.Trainer(accelerator="cpu", callbacks=ours, max_epochs=1, **QUIET), Module(run)
        trainer.fit(module, LOADERS["shuffled"]())
        module.head.bias.data += 1
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, LOADERS["shuffled"]())
        return values(module)

    assert crash(job, tmp_path / "ckpt", tmp_path, 5).steps == [0, 1, 2, 3, 4]

    assert job(last := Run(tmp_path / "ckpt", tmp_path)) == job(Run(None, tmp_path)) and last.steps == [5]


def test_each_fold_has_a_run_of_its_own_also_after_a_crash_in_the_third(tmp_path):
    def job(run):
        return [fit(run, max_steps=steps)[0] for steps in (1, 2, 4)]

    assert crash(job, tmp_path / "ckpt", tmp_path, 3).steps == [0, 0, 1, 0, 1, 2]

    assert job(last := Run(tmp_path / "ckpt", tmp_path)) == job(Run(None, tmp_path)) and last.steps == [3]


def test_a_pruned_trial_is_not_resumed_by_the_next(tmp_path):
    class TrialPruned(Exception):
        pass

    class Hopeless(Module):
        def on_train_epoch_end(self):
            raise TrialPruned

    with pytest.raises(TrialPruned):
        fit(Run(tmp_path / "ckpt", tmp_path), module=Hopeless)

    fit(run := Run(tmp_path / "ckpt", tmp_path), max_steps=1)
    assert run.steps == [0]


def test_a_trial_that_has_failed_is_resumed_by_a_new_model_only_on_request(tmp_path):
    class Fragile(Module):
        def on_train_batch_start(self, *_):
            if self.global_step == 2:
                raise MemoryError

    with pytest.raises(MemoryError):
        fit(Run(tmp_path / "ckpt", tmp_path), module=Fragile)

    with pytest.raises(CheckpointError, match="pass run=1"):
        fit(Run(tmp_path / "ckpt", tmp_path))
    fit(run := Run(tmp_path / "ckpt", tmp_path), ours=EVERY_STEP | {"run": 1}, max_steps=4)
    assert run.steps == [2, 3]


@pytest.mark.slow
def test_folds_are_told_apart_when_lightning_starts_the_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for _ in range(2):
        fit(Run(tmp_path / "ckpt", tmp_path), max_steps=1, strategy="ddp_fork", devices=2)

    assert list(tmp_path.glob("ckpt/run-2/attempt-*"))


@pytest.mark.parametrize("by_tuner", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_learning_rate_that_was_found_is_kept_at_a_restart_without_a_warning(tmp_path, capfd, monkeypatch, by_tuner):
    class Tuned(Unscheduled):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), self.lr)

    def job(run):
        module, data = Tuned(run), LOADERS["shuffled"]()
        # Lightning suggests nothing from so few steps. As its own does, this depends on the weights.
        monkeypatch.setattr(lr_finder._LRFinder, "suggestion", lambda _: module.head.bias.abs().item() / 10)
        added = [LightningCallback(run.folder, **EVERY_STEP)] if run.folder else []
        added += [] if by_tuner else [callbacks.LearningRateFinder(num_training_steps=1)]
        options = {"callbacks": added, "max_epochs": 1, "default_root_dir": run.scratch}
        trainer = lightning.Trainer(accelerator="cpu", **options, **QUIET)
        if by_tuner:
            lightning.pytorch.tuner.Tuner(trainer).lr_find(module, data, num_training=1)
        trainer.fit(module, data)
        return values(module)

    crash(job, tmp_path / "ckpt", tmp_path, 2)

    assert job(Run(tmp_path / "ckpt", tmp_path)) == job(Run(None, tmp_path))
    assert "changed its optimizer's settings" not in capfd.readouterr().err


def test_a_smoke_run_leaves_the_folder_alone(tmp_path):
    fit(run := Run(tmp_path / "ckpt", tmp_path), fast_dev_run=True)

    assert run.steps == [0] and not (tmp_path / "ckpt").exists()
