"""One `train()`: when its state is whole, and how a restored one gets back to that point."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from slurmrecover.checkpoint.state.stateful import Detached, GlobalGenerators
from slurmrecover.errors import CheckpointError
from slurmrecover.frameworks.data.loader import TrackedLoader, has_workers, set_epoch, start_workers
from slurmrecover.frameworks.driver import PROGRESS, Driver, GivenCheckpoint
from slurmrecover.frameworks.modules import ModuleExtras
from slurmrecover.frameworks.optimizers import ParameterGroups, keeping_optimizers
from slurmrecover.frameworks.runs import Runs
from slurmrecover.frameworks.transformers.progress import Progress
from slurmrecover.frameworks.transformers.stops import Stops
from slurmrecover.frameworks.wrappers import Wrappers


class _Loader(TrackedLoader):
    """The Trainer sets its epoch, and a subclass may look at its data set."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


class Training:
    """A step is whole only after its log, evaluation and save, for which there is no hook. So this wraps methods."""

    def __init__(self, trainer: Any, runs: Runs, given: GivenCheckpoint | None) -> None:
        self._trainer, self._given, self._wrappers = trainer, given, Wrappers()
        self._runs = runs
        self._progress = Progress(trainer)
        self._stops = Stops(trainer, self._progress)
        self._driver: Driver | None = None
        self._saved: dict[str, Any] | None = None  # until training is back there
        self._loader: TrackedLoader
        self._resumed_batches: Iterator[Any] | None = None
        self._epoch, self._batches_done, self._is_mid_epoch = 0, 0, False
        self._epoch_start: dict[str, Any] = {}
        self._generators_after_fetch: dict[str, Any] = {}
        self._counted = 0  # the epochs of the Trainer's loop, also those that are skipped
        self._began, self._seconds = time.time(), 0.0

    @property
    def driver(self) -> Driver:
        assert self._driver
        return self._driver

    def run(self, loop: Callable[[], Any]) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        with self._wrappers as wrappers:
            wrappers.wrap(trainer, "_init_training_state", self._note_start)
            wrappers.wrap(handler, "on_train_begin", self._begin)
            wrappers.replace(handler, "call_event", self._stops.call_event)
            wrappers.wrap(handler, "on_epoch_begin", self._begin_epoch)
            wrappers.wrap(trainer, "_run_epoch", self._run_epoch)
            wrappers.wrap(trainer, "get_batch_samples", self._fetch)
            wrappers.wrap(trainer, "training_step", self._train_step)
            wrappers.wrap(handler, "on_step_end", self._end_step)
            wrappers.wrap(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)
            wrappers.wrap(trainer, "_evaluate", self._evaluate)
            wrappers.wrap(trainer, "_finalize_training", self._finish)
            wrappers.push(self._close)
            return loop()

    def _close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._driver:
            self._driver.close(error)

    def _note_start(self, original: Callable[..., tuple[int, int]], *arguments: Any) -> tuple[int, int]:
        """The Trainer counts from epoch 0, since a snapshot may be earlier than the checkpoint that it was given."""
        self._epoch, self._batches_done = original(*arguments)
        self._steps_an_epoch = arguments[1]
        return 0, 0

    def _begin(self, original: Callable[..., Any], *arguments: Any) -> Any:
        trainer = self._trainer
        if type(trainer.model).__name__ == "FullyShardedDataParallel":
            raise CheckpointError("FSDP1 is not supported; use FSDP2, with fsdp_version 2.")
        state = {
            "model": trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model,
            "optim": None
            if trainer.is_deepspeed_enabled
            else getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "scheduler": getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler),
            "scaler": trainer.accelerator.scaler,
            PROGRESS: Detached(self._progress.example),
        }
        self._driver = driver = self._runs.next_driver(state, trainer.model)
        if trainer.args.ignore_data_skip:
            driver.warn(
                "with ignore_data_skip, each restart repeats the epoch's data from its start; "
                "unset it to resume exactly"
            )
        self._extras = ModuleExtras(trainer.model)
        self._loader = _Loader(trainer.callback_handler.train_dataloader, driver.warn)
        self._groups = ParameterGroups(trainer.model, state["optim"])
        is_restored = driver.restore(self._given, lambda saved: self._groups.regrow(saved.get("groups")))
        self._saved = saved = self._adapt(state[PROGRESS]) if is_restored else None
        with driver.attaching({}, self._read):
            if saved:
                self._progress.write(saved)
        driver.begin(trainer.state.global_step)
        if saved:
            self._epoch, self._batches_done = saved["epoch"] + (not saved["is_mid_epoch"]), 0
            self._given, self._began = None, self._began - saved["seconds"]
        control = original(*arguments)
        if saved:
            has_stopped = driver.on_any_rank(self._stops.still_holds(saved["stop"]))
            control.should_training_stop |= has_stopped or trainer.state.global_step >= trainer.state.max_steps
        return control

    def _adapt(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Where the saved place in the data is of no use, it follows from the step, as the Trainer has it."""
        if "epoch" not in saved:  # the first release, which took its snapshots after a step's batches were fetched
            self._generators_after_fetch = GlobalGenerators().state_dict()
            saved = saved | {"epoch start": {}, "extras": {}, "stop": None, "seconds": 0.0, "evaluation workers": []}
        elif saved["steps an epoch"] == self._steps_an_epoch or not has_length(self._loader):
            return saved
        elif not self.driver.is_resized:
            self.driver.warn("the batch size or the data has changed, so this epoch may repeat or omit samples")
        epoch, steps = divmod(saved["state"]["global_step"], self._steps_an_epoch)
        position = self._loader.position_after(steps * self._trainer.args.gradient_accumulation_steps)
        place = {"epoch": epoch - (not steps), "is_mid_epoch": bool(steps), "batches": position["fetched"]}
        return saved | place | {"position": position}

    def _is_skipped(self) -> bool:
        return self._counted < self._epoch or (self._saved is not None and self._trainer.control.should_training_stop)

    def _begin_epoch(self, original: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._is_skipped():
            return control
        if self._saved and self._saved["is_mid_epoch"]:
            return self._repeat_epoch_start(self._saved["epoch start"], lambda: original(args, state, control))
        self._catch_up()
        self._is_mid_epoch = False
        self._go_on()
        counters = {"epoch": state.epoch, "global_step": state.global_step}
        self._epoch_start = {"state": counters, "generators": GlobalGenerators().state_dict()}
        return original(args, state, control)

    def _repeat_epoch_start(self, start: dict[str, Any], hooks: Callable[[], Any]) -> Any:
        """They may set up what no checkpoint holds, such as a data set's epoch."""
        trainer, state = self._trainer, vars(self._trainer.state)
        now = {name: state[name] for name in start.get("state", ())}
        state.update(start.get("state", {}))
        if start:
            GlobalGenerators().load_state_dict(start["generators"])
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        with keeping_optimizers([optimizer], [self.driver.state["scheduler"]]):
            control = hooks()
        state.update(now)
        return control

    def _catch_up(self) -> None:
        saved, self._saved, trainer = self._saved, None, self._trainer
        if not saved:
            return
        self._progress.undo_repeated_hooks(saved)
        self._extras.load_state_dict(saved["extras"])
        for name in saved["evaluation workers"]:
            start_workers(trainer.get_eval_dataloader(None if name == "eval" else name), True)
        self._epoch_start, loader = saved["epoch start"], self._loader
        loader.load_state_dict(None if trainer.args.ignore_data_skip else saved["position"], not self.driver.is_resized)
        if not saved["is_mid_epoch"]:
            loader.end_pass()
        elif not trainer.args.ignore_data_skip:
            self._batches_done = saved["batches"]

    def _run_epoch(self, original: Callable[..., None], **place: Any) -> None:
        is_skipped, self._counted = self._is_skipped(), self._counted + 1
        if is_skipped:
            return
        self._catch_up()
        trainer, loader, self._epoch = self._trainer, self._loader, place["epoch"]
        given, self._given = self._given, None
        place |= {"train_dataloader": loader, "epochs_trained": self._epoch}
        place |= {"resume_from_checkpoint": given and given.path, "steps_trained_in_current_epoch": self._batches_done}
        if self._batches_done:
            set_epoch([loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)], self._epoch)
            if given:
                loader.load_state_dict(loader.position_after(self._batches_done))
            self._resumed_batches = iter(loader)
            # The Trainer skips in an empty loader. In our folder it finds no generators' states to load.
            place["train_dataloader"] = DataLoader(list[Any]())  # type: ignore[arg-type]
            place["resume_from_checkpoint"] = given.path if given else self.driver.directory
        original(**place)
        is_over = trainer.control.should_epoch_stop or (has_length(loader) and self._batches_done >= len(loader))
        self._is_mid_epoch, self._resumed_batches = trainer.control.should_training_stop and not is_over, None
        self._batches_done *= self._is_mid_epoch

    def _fetch(self, original: Callable[..., Any], iterator: Iterator[Any], *arguments: Any) -> Any:
        self._is_mid_epoch = True
        self._go_on()
        batches, items = original(self._resumed_batches or iterator, *arguments)
        self._batches_done += len(batches)
        if generators := self._generators_after_fetch:
            GlobalGenerators().load_state_dict(generators)
            generators.clear()
        return batches, items

    def _evaluate(self, original: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        """`eval_on_start` is not for a restart."""
        return None if self._saved else original(*arguments, **more)

    def _go_on(self) -> None:
        self._seconds = time.time() - self._began
        self.driver.go_on()

    def _train_step(self, original: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        loss = original(*arguments, **more)
        self.driver.checkpointer.report_loss(loss)
        return loss

    def _end_step(self, original: Callable[..., Any], *arguments: Any) -> Any:
        self.driver.has_step_ended = True
        return original(*arguments)

    def _log_save_evaluate(self, original: Callable[..., None], *arguments: Any, **more: Any) -> None:
        if self._trainer.control.should_evaluate or self._trainer.control.should_save:
            self.driver.begin_slow()
        original(*arguments, **more)

    def _finish(self, original: Callable[..., Any], trial: Any, samples: int, _: float) -> Any:
        """Before the best model is loaded."""
        if self._saved:
            self._progress.undo_repeated_hooks(self._saved)
            self._saved = None
            self.driver.restore_generators()
        self._seconds = time.time() - self._began
        self.driver.finish()
        return original(trial, samples, self._began)

    def _read(self) -> dict[str, Any]:
        evaluations = getattr(self._trainer, "_eval_dataloaders", {})
        return self._progress.read(self.driver.warn) | {
            "epoch": self._epoch,
            "steps an epoch": self._steps_an_epoch,
            "batches": self._batches_done,
            "is_mid_epoch": self._is_mid_epoch,
            "epoch start": self._epoch_start,
            "position": self._loader.state_dict(),
            "evaluation workers": [name for name, each in evaluations.items() if has_workers(each)],
            "extras": self._extras.state_dict(),
            "groups": self._groups.if_changed(),
            "stop": self._stops.cause,
            "seconds": self._seconds,
        }
