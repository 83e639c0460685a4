"""The class that a Transformers script uses."""

import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import TrainerCallback, trainer_utils

from slurmrecover.errors import CheckpointError
from slurmrecover.frameworks.driver import GivenCheckpoint, check_release
from slurmrecover.frameworks.runs import Runs
from slurmrecover.frameworks.transformers.training import Training
from slurmrecover.frameworks.wrappers import Wrappers
from slurmrecover.system.text import warn

_OLDEST, _NEWEST = (5, 3), (5, 27)


class TransformersCallback(TrainerCallback):  # type: ignore[misc]
    """Snapshots a Trainer, and resumes it: `trainer.add_callback(TransformersCallback(trainer, "ckpt"))`.

    `run` is the number of the folder's run to continue. By default, it is the first that this process has not finished.
    `options` are those of `Checkpointer`.
    """

    def __init__(
        self, trainer: Any, directory: str | os.PathLike[str] = "", *, run: int | None = None, **options: Any
    ) -> None:
        if not (hasattr(trainer, "callback_handler") and directory):
            raise CheckpointError(
                'TransformersCallback takes the Trainer first: TransformersCallback(trainer, "ckpt").'
            )
        if (caution := check_release("transformers", _OLDEST, _NEWEST)) and trainer.is_world_process_zero():
            warn(caution)
        self._trainer, self._runs = trainer, Runs(directory, run, options)
        self._is_latest_wanted = False
        Wrappers().wrap(trainer, "train", self._train)
        Wrappers().wrap(trainer, "_inner_training_loop", self._run)

    def _train(self, original: Callable[..., Any], resume_from_checkpoint: Any = None, *more: Any, **named: Any) -> Any:
        """Later, `True` has become the path of the latest checkpoint."""
        given, folder = resume_from_checkpoint, self._trainer.args.output_dir
        last = trainer_utils.get_last_checkpoint(folder) if given and os.path.isdir(folder) else None
        self._is_latest_wanted = given is True or bool(last and os.fspath(given) == last and self._has_searched())
        if given is True and not last and self in self._trainer.callback_handler.callbacks:
            given = None  # there may be a snapshot
        named |= {"resume_from_checkpoint": given} if given and not more else {}
        return original(*([given, *more] if more else ()), **named)

    def _has_searched(self) -> bool:
        """As Transformers' own examples do. The path alone cannot tell that from a wish to go back to it."""
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is not globals())
        names = (name for frame in frames for name in (*frame.f_globals, *frame.f_code.co_names))
        return not self._trainer.args.resume_from_checkpoint and "get_last_checkpoint" in names

    def _run(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        run = partial(original, *arguments, **named)
        if self not in self._trainer.callback_handler.callbacks:
            return run()
        if named.get("trial") is not None:
            raise CheckpointError("Each trial of a search would resume the one before; remove TransformersCallback.")
        path = named.get("resume_from_checkpoint")
        given = GivenCheckpoint(os.fspath(path), self._is_latest_wanted) if path else None
        return Training(self._trainer, self._runs, given).run(run)
