"""The class that a job with a long kernel uses."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from slurmrecover.checkpoint.checkpointer import Checkpointer
from slurmrecover.errors import KernelError
from slurmrecover.job.notice import stop_notice
from slurmrecover.kernels.arguments import describe, first_not_among
from slurmrecover.kernels.mask import MASK_START, count_done, empty_mask, extent, guard_for
from slurmrecover.kernels.runtimes import Launch, LaunchConfig, runtime_for

_FORMAT = 1
_SECONDS_BETWEEN_LOOKS = 0.0005


class InterruptibleKernel:
    """A guarded kernel with its grid, and the record of which blocks are done. Put it into the job's state.

    Args:
        kernel: A `cupy.RawKernel`, or a function under Numba's `cuda.jit` or under `triton.jit`.
        grid, block: One to three sizes. Triton has no `block`.
        shared_memory: Bytes of dynamic shared memory.
        options: For Triton, constexpr arguments and the likes of `num_warps`.
        allow_locks: Whether it may wait in a loop for blocks that have begun.
    """

    def __init__(
        self,
        kernel: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int] | None = None,
        *,
        shared_memory: int = 0,
        options: Mapping[str, Any] | None = None,
        allow_locks: bool = False,
    ) -> None:
        threads = None if block is None else extent(block, "block")
        config = LaunchConfig(extent(grid, "grid"), threads, shared_memory, dict(options or {}))
        self.runs = 0  # how often all blocks have been done
        self.blocks = math.prod(config.grid)
        self._runtime = runtime_for(kernel, config, allow_locks)
        self._layout = {
            "kernel": self._runtime.name,
            "grid": list(config.grid),
            "block": threads and list(threads),
            "options": {key: describe(value) for key, value in config.options.items()},
        }
        self._code = xxhash.xxh3_64_hexdigest(self._runtime.code.encode())
        self._mask = empty_mask(config.grid)
        self._arguments: list[str] | None = None  # of the run under way
        self._is_mask_true = True  # not during a launch, nor after one that failed
        self._is_asked_to_stop = False
        self._least_seconds = 0.0  # before a timer may stop a launch

    @property
    def blocks_done(self) -> int:
        """In the run under way, up to its last stop."""
        return count_done(self._mask)

    def run(self, checkpointer: Checkpointer, *arguments: Any, unsaved: Collection[Any] = ()) -> None:
        """Runs the blocks still to do, and stops for the checkpointer's snapshots and for a move. All ranks call it.

        Every array among the arguments is in the checkpointer's state, or else in `unsaved`.
        """
        if not isinstance(checkpointer, Checkpointer):
            raise KernelError("run() takes a Checkpointer before the kernel's arguments; without one, call launch().")
        loop = checkpointer._kernel_loop()
        self._check_state(loop.contents(), arguments, [*unsaved] if isinstance(unsaved, list | tuple) else [unsaved])
        self._begin(arguments)

        def is_time_to_stop(has_ended: bool, heeds_timer: bool) -> bool:
            return loop.is_time_to_stop(has_ended, heeds_timer, self._take_request())

        while True:
            self._launch(arguments, is_time_to_stop)
            if not loop.take():
                break
        self._finish()

    def launch(self, *arguments: Any, seconds: float | None = None) -> bool:
        """Runs blocks until all are done, `seconds` have passed, `stop()` is called or the daemon gives notice.

        Returns whether all are done. If not, save `state_dict()` with the data, and call it again.
        """
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise KernelError(f"seconds={seconds!r} is not a non-negative number; leave it out to run without a timer.")
        self._begin(arguments)
        due = time.monotonic() + (math.inf if seconds is None else seconds)

        def is_time_to_stop(has_ended: bool, heeds_timer: bool) -> bool:
            return has_ended or self._take_request() or (heeds_timer and time.monotonic() >= due) or bool(stop_notice())

        self._launch(arguments, is_time_to_stop)
        if is_done := self.blocks_done == self.blocks:
            self._finish()
        return is_done

    def stop(self) -> None:
        """From any thread or signal handler. `launch()` then returns, and `run()` saves and goes on."""
        self._is_asked_to_stop = True

    def state_dict(self) -> dict[str, Any]:
        self._require_true_mask()
        progress = {"runs": self.runs, "arguments": self._arguments, "done": self._mask}
        return {"format": _FORMAT, **self._layout, "code": self._code, **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT or not {"runs", "done"} <= set(state):
            raise KernelError(
                f"This is not an InterruptibleKernel's state of format {_FORMAT}; is it from a later release?"
            )
        mask, arguments = np.zeros_like(self._mask), state.get("arguments")
        if arguments is not None:  # between runs there is no mask to misread
            for key, ours in self._layout.items():
                if state.get(key) != ours:
                    raise KernelError(
                        f"The done mask is for the {key} {state.get(key)}, not {ours}; "
                        "finish that run with its original settings."
                    )
            if state.get("code", self._code) != self._code:  # the first release did not store it
                raise KernelError(
                    f"The source of {self._runtime.name} has changed since this half-finished run was saved, so its "
                    "blocks would mix two versions; finish the run with the old source, or use a new folder."
                )
            mask = np.array(state["done"], np.int32)
            if mask.shape != self._mask.shape or int.from_bytes(mask.tobytes(), "little") >> self.blocks:
                raise KernelError(f"The done mask does not fit {self.blocks} blocks; load an undamaged state.")
        self.runs, self._mask, self._is_mask_true = int(state["runs"]), mask, True
        self._arguments = None if arguments is None else list(arguments)

    def _check_state(self, contents: list[Any], arguments: Sequence[Any], unsaved: list[Any]) -> None:
        name = self._runtime.name
        if not any(each is self for each in contents):
            raise KernelError(f'{name} is not in the Checkpointer\'s state; add it, as in {{"kernel": kernel}}.')
        for other in (each for each in contents if isinstance(each, InterruptibleKernel) and each is not self):
            if other._arguments is not None:
                raise KernelError(f"{other._runtime.name} is half done, so {name} cannot run; finish that one first.")
        if (place := first_not_among(arguments, [*contents, *unsaved])) is not None:
            raise KernelError(
                f"Argument {place + 1} of {name}, {describe(arguments[place])}, is not in the Checkpointer's state, so "
                "a restart would lose what is written to it; add it, or name it in unsaved=[...] if it is only read."
            )

    def _begin(self, arguments: Sequence[Any]) -> None:
        self._require_true_mask()
        self._runtime.check(arguments)
        described = [describe(each) for each in arguments]
        if self._arguments not in (None, described):
            raise KernelError(
                f"{self._runtime.name} is half done with the arguments ({', '.join(self._arguments or ())}), not "
                f"({', '.join(described)}); pass the original arguments, and keep your loop's position in the state."
            )
        self._arguments = described

    def _finish(self) -> None:
        self.runs, self._arguments, self._mask = self.runs + 1, None, np.zeros_like(self._mask)

    def _take_request(self) -> bool:
        if was_asked := self._is_asked_to_stop:
            self._is_asked_to_stop = False
        return was_asked

    def _require_true_mask(self) -> None:
        if not self._is_mask_true:
            raise KernelError(
                f"{self._runtime.name} is running or has failed, so some blocks may be half done; "
                "wait for its launch to return, or restore the state."
            )

    def _launch(self, arguments: Sequence[Any], is_time_to_stop: Callable[[bool, bool], bool]) -> None:
        done_before, self._is_mask_true = self.blocks_done, False
        launch = self._runtime.start(guard_for(self._mask), arguments)
        began = time.monotonic()
        try:
            while not launch.has_ended():
                if is_time_to_stop(False, time.monotonic() - began >= self._least_seconds):
                    return
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            self._collect(launch)
            # Passing over the done blocks takes time too, and a short timer must not leave none for the rest.
            self._least_seconds = 2 * (time.monotonic() - began) if self.blocks_done == done_before else 0.0
        if self.blocks_done < self.blocks:
            self._is_mask_true = False
            raise KernelError(
                f"Not all blocks of {self._runtime.name} have passed its guard; leave the guard unchanged."
            )
        while not is_time_to_stop(True, True):  # other ranks may still be at work
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _collect(self, launch: Launch) -> None:
        """Stops the kernel and reads its mask. So Ctrl-C too ends it within a block's time."""
        while not launch.has_ended():
            launch.raise_flag()  # again and again, since an atomic of Numba's simulator can overwrite it
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        self._mask, self._is_mask_true = launch.read_guard()[MASK_START:].copy(), True
