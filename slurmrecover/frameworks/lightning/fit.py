"""One `fit`: when its state is whole, and how a restored one gets back to that point."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import LearningRateFinder

from slurmrecover.checkpoint.state import deepspeed
from slurmrecover.checkpoint.state.stateful import Detached
from slurmrecover.errors import CheckpointError
from slurmrecover.frameworks.driver import PROGRESS, GivenCheckpoint, check_release
from slurmrecover.frameworks.lightning import checkpoint, first_release, moments
from slurmrecover.frameworks.lightning.attributes import ChangedAttributes
from slurmrecover.frameworks.lightning.gradients import read_gradients, write_gradients
from slurmrecover.frameworks.lightning.loaders import Loaders
from slurmrecover.frameworks.lightning.metrics import RunningMetrics
from slurmrecover.frameworks.lightning.requeue import Requeue
from slurmrecover.frameworks.modules import ModuleExtras
from slurmrecover.frameworks.optimizers import keeping_optimizers
from slurmrecover.frameworks.runs import Runs
from slurmrecover.frameworks.trees import copy_small_parts
from slurmrecover.frameworks.wrappers import Wrappers

_OLDEST, _NEWEST = (2, 4), (2, 6)


class Fit:
    """A step is whole only after the last of Lightning's hooks, so this wraps methods of its loops."""

    def __init__(self, trainer: Any, runs: Runs) -> None:
        if any(kind.__name__.endswith("FSDPStrategy") for kind in type(trainer.strategy).__mro__):
            raise CheckpointError("FSDP1 is not supported; use ModelParallelStrategy (FSDP2).")
        caution = check_release("lightning", _OLDEST, _NEWEST)
        self._trainer, self._epochs, self._batches = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        state = {key: Detached() for key in ("model", "optimizers", "schedulers")}
        state[PROGRESS] = Detached(lambda: {"checkpoint": checkpoint.dump(trainer)})
        self.driver = runs.next_driver(state, trainer.lightning_module)
        if caution:
            self.driver.warn(caution)
        self._wrappers, self._requeue = Wrappers(), Requeue(trainer)
        self._loaders = Loaders(trainer, self._wrappers, self.driver.warn)
        self._metrics = RunningMetrics(trainer, self._wrappers)
        self._attributes = ChangedAttributes(trainer.lightning_module, self.driver.warn)
        self._in_logger_folder = [each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", "") is None]
        self._saved: tuple[dict[str, Any], checkpoint.SavedCheckpoint] | None = None  # until training is back there
        self._epoch_start: moments.Moment | None = None
        self._before_last_epoch_end: dict[str, Any] | None = None
        self._is_mid_epoch, self._global_step = False, 0
        self._wrappers.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore)
        self._wrappers.wrap(trainer, "_run_stage", self._run)

    def close(self, error: BaseException | None) -> None:
        self._wrappers.close()
        self._loaders.close()
        self.driver.close(error)

    def _entries(self) -> dict[str, Any]:
        trainer = self._trainer
        engine = trainer.strategy.model if deepspeed.is_engine(trainer.strategy.model) else None
        return {
            "model": engine or trainer.lightning_module,
            "optimizers": [] if engine else list(trainer.optimizers),
            "schedulers": [each.scheduler for each in trainer.lr_scheduler_configs],
        }

    def _restore(self, original: Callable[..., None], path: Any = None, *more: Any) -> None:
        """A sharded strategy gets here once its shards exist, and any other before it makes the optimizers."""
        trainer, driver = self._trainer, self.driver
        if trainer.strategy.restore_checkpoint_after_setup:
            driver.state.update(self._entries())
        if not driver.restore(path and GivenCheckpoint(os.fspath(path), self._is_latest(Path(path)))):
            original(path, *more)
            return
        progress = driver.state[PROGRESS]
        progress = progress if "checkpoint" in progress else first_release.migrate(progress, trainer)
        for callback in self._in_logger_folder:  # a new logger version would make it forget its best models
            saved = progress["checkpoint"].get("callbacks", {}).get(callback.state_key, {})
            callback.dirpath = saved.get("dirpath", callback.dirpath)
        self._saved = progress, checkpoint.SavedCheckpoint(trainer, driver.state, progress["checkpoint"])
        self._saved[1].load_module_and_callbacks()

    def _is_latest(self, path: Path) -> bool:
        """Whether it is what "last" or a requeue of Lightning's own would find."""
        finders = [each for each in self._trainer.checkpoint_callbacks if hasattr(each, "_find_last_checkpoints")]
        found = {Path(each).resolve() for finder in finders for each in finder._find_last_checkpoints(self._trainer)}
        return path.resolve() in found or path.name.startswith(("hpc_ckpt_", "on_exception"))

    def _run(self, original: Callable[[], None]) -> None:
        """The loops are wrapped only now, since a learning-rate finder runs them before."""
        trainer, wrappers = self._trainer, self._wrappers
        self._extras = ModuleExtras(trainer.lightning_module)
        is_tuned = any(isinstance(each, LearningRateFinder) for each in trainer.callbacks)
        with self.driver.attaching(self._entries(), self._progress, is_tuned):
            if self._saved:
                self._saved[1].load_training_state()
        self.driver.begin(trainer.global_step)
        self._global_step = trainer.global_step
        wrappers.wrap(self._epochs, "on_advance_start", self._begin_epoch)
        wrappers.wrap(self._batches, "on_advance_end", self._end_batch)
        wrappers.wrap(self._epochs, "on_advance_end", self._metrics.end_epoch)
        wrappers.wrap(self._epochs, "on_run_end", self._end_training)
        if self._saved:
            wrappers.replace(trainer, "_run_sanity_check", lambda: None)
            wrappers.wrap(self._epochs, "run", partial(self._resume, self._saved[0]))
            wrappers.wrap(self._batches, "on_run_start", self._begin_batches)
        original()

    def _resume(self, progress: dict[str, Any], original: Callable[[], None]) -> None:
        trainer, epochs = self._trainer, self._epochs
        trainer.should_stop |= progress["should_stop"]
        if (earlier := progress["before last epoch end"]) and not 0 <= trainer.max_steps <= trainer.global_step:
            progress["checkpoint"]["loops"]["fit_loop"], progress["metrics"] = earlier["loops"], earlier["metrics"]
            progress["attributes"] = earlier.get("attributes", {})
            progress["is_mid_epoch"] = True
        moments.write_loops(trainer, progress["checkpoint"]["loops"]["fit_loop"])
        self._loaders.make_again(progress["loaders"])
        if not epochs.done:
            original()
            return
        # Lightning would call no hook, and those of the end make the final weights, as an average does.
        progress["is_mid_epoch"] = False
        epochs.on_run_start()
        self._repeat_epoch_start(progress, partial(type(epochs).on_advance_start, epochs))
        self._catch_up()
        self.driver.restore_generators()
        epochs.on_run_end()

    def _begin_epoch(self, original: Callable[[], None]) -> None:
        self._attributes.begin_epoch()
        if self._saved and self._saved[0]["is_mid_epoch"]:
            self._repeat_epoch_start(self._saved[0], original)
            return
        self._catch_up()
        self._is_mid_epoch = False
        self._go_on()
        self._epochs.setup_data()
        self._epoch_start = moments.read_moment(self._trainer)
        original()

    def _repeat_epoch_start(self, progress: dict[str, Any], hooks: Callable[[], None]) -> None:
        """They set up what no checkpoint holds, such as a sampler's epoch or SWA's scheduler."""
        moments.go_to(self._trainer, progress["epoch start"])
        with keeping_optimizers(self._trainer.optimizers, self._entries()["schedulers"]):
            hooks()

    def _begin_batches(self, original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        if self._saved:
            self._catch_up()
            self._go_on()

    def _catch_up(self) -> None:
        if not self._saved:
            return
        (progress, saved), self._saved, trainer = self._saved, None, self._trainer
        self._epoch_start, dumped = progress["epoch start"], progress["checkpoint"]
        moments.write_loops(trainer, dumped["loops"]["fit_loop"])
        saved.undo_repeated_hooks()
        self._extras.load_state_dict(progress["extras"])
        self._attributes.load_state_dict(progress.get("attributes", {}))
        write_gradients(trainer.lightning_module, progress.get("gradients", {}), self.driver.is_resized)
        self._metrics.load_state_dict(progress["metrics"])
        load_datamodule = partial(moments.write_datamodule, trainer, dumped.get(type(trainer.datamodule).__qualname__))
        resume = partial(
            self._loaders.resume, progress["loaders"], progress["is_mid_epoch"], not self.driver.is_resized
        )
        # A data module may hold its loader's state. One that is replayed needs it as it was when the epoch began.
        for each in (load_datamodule, resume) if self._loaders.are_stateful else (resume, load_datamodule):
            each()

    def _end_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        trainer, batches = self._trainer, self._batches
        self.driver.has_step_ended |= trainer.global_step != self._global_step
        self._global_step, self._is_mid_epoch = trainer.global_step, True
        if not (batches._is_training_done or batches.done):
            self._go_on()
            return
        self._is_mid_epoch = False  # the epoch's end belongs to this step
        self.driver.begin_slow()
        if not (batches._num_ready_batches_reached() or trainer.should_stop):  # in case max_steps is raised
            sums = copy_small_parts(
                {"metrics": self._metrics.state_dict(), "attributes": self._attributes.state_dict()}
            )
            self._before_last_epoch_end = {"loops": moments.read_loops(trainer), **sums}

    def _end_training(self, original: Callable[[], None]) -> None:
        self._is_mid_epoch = False
        self.driver.has_step_ended &= self._is_whole()
        self.driver.finish()
        original()

    def _is_whole(self) -> bool:
        """DeepSpeed accumulates across the end of an epoch. Callbacks can exchange schedulers."""
        self.driver.state.update(self._entries())
        return not deepspeed.is_engine(model := self.driver.state["model"]) or deepspeed.is_between_steps(model)

    def _go_on(self) -> None:
        if not self._is_whole():
            self.driver.end_slow()
            return
        if self.driver.has_step_ended and self._requeue.is_asked_for():
            self.driver.save()
            self._requeue.carry_out()
        self.driver.go_on()

    def _progress(self) -> dict[str, Any]:
        timers = (each.time_remaining() for each in self._trainer.callbacks if hasattr(each, "time_remaining"))
        is_out_of_time = any(left is not None and left <= 0 for left in timers)  # which the timer tells again
        return {
            "checkpoint": checkpoint.dump(self._trainer),
            "epoch start": self._epoch_start,
            "loaders": self._loaders.state_dict(),
            "metrics": self._metrics.state_dict(),
            "extras": self._extras.state_dict(),
            "attributes": self._attributes.state_dict(),
            "gradients": read_gradients(self._trainer.lightning_module),
            "is_mid_epoch": self._is_mid_epoch,
            "should_stop": self._trainer.should_stop and not is_out_of_time,
            "before last epoch end": self._before_last_epoch_end,
        }
