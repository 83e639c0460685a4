"""The class that a Lightning script uses."""

import os
from typing import Any

from lightning.pytorch import Callback

from slurmrecover.frameworks.lightning.fit import Fit
from slurmrecover.frameworks.runs import Runs


class LightningCallback(Callback):  # type: ignore[misc]
    """Snapshots a `fit`, and resumes it: `Trainer(callbacks=[LightningCallback("ckpt")])`.

    `run` is the number of the folder's run to continue. By default, it is the first that this process has not finished.
    `options` are those of `Checkpointer`.
    """

    def __init__(self, directory: str | os.PathLike[str], *, run: int | None = None, **options: Any) -> None:
        self._runs = Runs(directory, run, options)
        self._fit: Fit | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # A Tuner must see the initial weights at a restart too, or it would find other settings.
        is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if stage == "fit" and not (trainer.fast_dev_run or is_tuning):
            self._fit = Fit(trainer, self._runs)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if self._fit and isinstance(outputs, dict) and outputs.get("loss") is not None:
            self._fit.driver.checkpointer.report_loss(outputs["loss"])

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self._fit:
            self._fit.driver.begin_slow()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self._fit:
            self._fit.driver.end_slow()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._close(exception)

    def _close(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close(error)
