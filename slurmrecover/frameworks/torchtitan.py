"""Takes the place of torchtitan's checkpoint manager, and snapshots that manager's `states`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from slurmrecover.checkpoint.load.resume import is_restart
from slurmrecover.checkpoint.state.arrays import local_part
from slurmrecover.errors import CheckpointError
from slurmrecover.frameworks.driver import Driver

_LATEST = -1  # as checkpoint.load_step


def recoverable(trainer_class: type, directory: str | os.PathLike[str] | None = None, **options: Any) -> type:
    """A subclass for torchtitan's `main()`: `main(recoverable(Trainer))`. The arguments are those of `attach`."""

    def initialize(self: Any, *arguments: Any, **more: Any) -> None:
        trainer_class.__init__(self, *arguments, **more)  # type: ignore[misc]
        attach(self, directory, **options)

    return type(trainer_class.__name__, (trainer_class,), {"__init__": initialize})


def attach(trainer: Any, directory: str | os.PathLike[str] | None = None, **options: Any) -> None:
    """Has a Trainer snapshot and resume its run. Call it before `train()`. `options` are those of `Checkpointer`."""
    owner = getattr(trainer, "engine", trainer)  # which 0.4 has split off
    if not (hasattr(trainer, "should_continue_training") and hasattr(getattr(owner, "checkpointer", None), "folder")):
        raise CheckpointError("This needs a torchtitan Trainer whose checkpoints are on; set checkpoint.enable = true.")
    if getattr(owner.checkpointer, "ft_manager", None):
        raise CheckpointError("torchft keeps its replicas' state itself; turn off fault_tolerance, or use only that.")
    config = trainer.job_config.checkpoint if owner is trainer else trainer.config.checkpointer
    owner.checkpointer = manager = _Manager(trainer, owner.checkpointer, config, directory, options)
    # Only there is a step over with its validation, which may draw random numbers.
    trainer.should_continue_training = partial(manager.between_steps, trainer.should_continue_training)
    if owner is trainer:
        trainer.forward_backward_step = partial(manager.report_loss, trainer.forward_backward_step)


class _Manager:
    """torchtitan's own manager still loads what a run starts from, and saves the final model as it is configured."""

    def __init__(
        self, trainer: Any, theirs: Any, config: Any, directory: str | os.PathLike[str] | None, options: dict[str, Any]
    ) -> None:
        self.states = theirs.states
        self._trainer, self._theirs, self._config = trainer, theirs, config
        self._directory = directory or f"{os.path.normpath(theirs.folder)}-slurmrecover"
        self._options = {
            "persist_every": config.interval,
            **({"keep": config.keep_latest_k} if config.keep_latest_k else {"keep_every": config.interval}),
            # torchtitan leaves these out of every load. After a fault, that would repeat the data.
            "reset_on_resize": config.exclude_from_loading,
            **options,
        }
        self._driver: Driver | None = None
        self._is_in_step = False

    @property
    def _steps_done(self) -> int:
        return int(self.states["train_state"].state_dict()["step"])

    def load(self, step: int = _LATEST) -> bool:
        self._close_run(None)
        entries = {key: _entry_for(each) for key, each in self.states.items() if each is not None}
        self._driver = driver = Driver(self._directory, entries, self._options)
        if hasattr(self._trainer, "engine"):
            driver.warn(
                "slurmrecover is tested with torchtitan 0.2; "
                "check that a killed and resumed run matches an uninterrupted one"
            )
        if self._restore(driver, step):
            if loader := entries.get("dataloader"):
                loader.state_dict()  # makes its iterator now, which draws a random number that the last run has drawn
            return True
        if self._options.get("init_from") or not self._theirs.load(step):
            return False
        if self._steps_done:
            session = driver.checkpointer._session
            assert session.job.owner.origin
            session.begin_at(self._steps_done, session.job.owner.origin)
        return True

    def _restore(self, driver: Driver, step: int) -> bool:
        theirs = os.path.join(self._theirs.folder, f"step-{step}")
        if step != _LATEST and not os.path.isdir(theirs):
            return driver.checkpointer.restore(step=step - 1) is not None
        if not driver.restore():
            return False
        if step != _LATEST and not is_restart():
            raise CheckpointError(
                f"load_step names {theirs}, but {self._directory} holds a run; remove load_step to resume that run, "
                "or choose another folder."
            )
        if (latest := self._theirs._find_load_step()) > self._steps_done:
            driver.warn(
                f"{self._theirs.folder} holds the later step {latest}; "
                "to resume from that, move slurmrecover's folder away"
            )
        return True

    def between_steps(self, should_continue: Callable[[], bool]) -> bool:
        goes_on, driver = should_continue(), self._driver
        if driver is None:
            raise CheckpointError("This Trainer has not loaded its checkpoint; call checkpointer.load() in train().")
        if not self._config.load_only:
            if goes_on and self._config.enable_first_step_checkpoint and self._steps_done == 1:
                driver.save()
            driver.go_on() if goes_on else driver.finish()
        self._is_in_step = goes_on
        return goes_on

    def report_loss(self, forward_and_backward: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        loss = forward_and_backward(*arguments, **more)
        if self._driver:
            self._driver.checkpointer.report_loss(local_part(loss.detach()))
        return loss

    def maybe_wait_for_staging(self) -> None:
        """A copy from the GPU makes the optimizer's step wait by itself."""

    def save(self, curr_step: int, last_step: bool = False) -> None:
        if curr_step:  # step 0 is a seed checkpoint
            if not (self._driver and self._is_in_step):
                raise CheckpointError("This Trainer's loop takes no snapshots; call should_continue_training() in it.")
            self._driver.has_step_ended, self._is_in_step = True, False
            validator = getattr(self._trainer, "validator", None)
            if last_step or (validator and validator.should_validate(curr_step)):
                self._driver.begin_slow()
        if last_step:  # before ours, since a run that has finished saves nothing more
            self._theirs.save(curr_step, last_step=True)

    def close(self) -> None:
        """torchtitan calls it while it handles the job's error, too."""
        try:
            self._close_run(sys.exc_info()[1])
        finally:
            self._theirs.close()

    def _close_run(self, error: BaseException | None) -> None:
        driver, self._driver = self._driver, None
        if driver:
            driver.close(error)


def _entry_for(state: Any) -> Any:
    """What lies inside torchtitan's wrappers for DCP. One whose state_dict() is a subclass's own is taken as it is."""
    kind = type(state).state_dict.__qualname__.partition(".")[0]
    if kind == "ModelWrapper":
        return state.model[0] if len(state.model) == 1 else _Stages(state.model)
    if kind == "OptimizersContainer" and type(state).state_dict.__module__ == "torchtitan.components.optimizer":
        return state.optimizers[0] if len(state.optimizers) == 1 else list(state.optimizers)
    return _Position(state) if kind == "ParallelAwareDataloader" else state


class _Stages(torch.nn.ModuleList):
    """A rank's stages of a pipeline, under the names that their layers have in the whole model."""

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: value for stage in self for name, value in stage.state_dict().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        for stage in self:
            stage.load_state_dict({name: state[name] for name in stage.state_dict()})


class _Position:
    """A loader's state without the pickle that torchtitan wraps it in."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._plain = loader, sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader
        self._share = f"part {loader.dp_rank} of {loader.dp_world_size}"

    def state_dict(self) -> dict[str, Any]:
        return {"share": self._share, "loader": self._plain.state_dict(self._loader)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["share"] != self._share:
            raise ValueError(f"This rank reads {self._share} of the data, but read {state['share']}.")
        self._plain.load_state_dict(self._loader, state["loader"])
