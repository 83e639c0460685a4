"""Launches a guarded kernel through CuPy, Numba or Triton, and raises its flag on a stream of its own.

The flag is copied from pinned memory. A fill would be a kernel, which waits for room on a busy GPU.
"""

import inspect
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from types import FrameType
from typing import Any, NamedTuple, Protocol

import numpy as np

from slurmrecover.errors import KernelError
from slurmrecover.kernels import refusals
from slurmrecover.kernels.mask import Extent, Words
from slurmrecover.kernels.python_source import code_of, function_of, guard_parameter
from slurmrecover.kernels.rewriter import check_guarded, tokens_of

_NOT_READY = 600  # cudaErrorNotReady


class LaunchConfig(NamedTuple):
    """What every launch of a kernel is given beside its arguments."""

    grid: Extent
    block: Extent | None
    shared_memory: int
    options: Mapping[str, Any]


class Launch(NamedTuple):
    """A kernel that is running."""

    has_ended: Callable[[], bool]
    raise_flag: Callable[[], None]
    read_guard: Callable[[], Words]  # after the end. It raises if the kernel has failed.


class Runtime(Protocol):
    """One library's way to check a kernel's arguments, and to launch it with a guard."""

    name: str
    code: str  # changes when the kernel is edited

    def check(self, arguments: Sequence[Any]) -> None: ...

    def start(self, guard: Words, arguments: Sequence[Any]) -> Launch: ...


def runtime_for(kernel: Any, config: LaunchConfig, allow_locks: bool) -> Runtime:
    package = type(kernel).__module__.partition(".")[0]
    if package == "triton":
        return _Triton(kernel, config, allow_locks)
    is_raw = package == "cupy" and hasattr(kernel, "code") and hasattr(kernel, "name")
    if not is_raw and not function_of(kernel):
        raise KernelError(
            f"The kernel is a plain {type(kernel).__name__}; pass a cupy.RawKernel, or what cuda.jit or triton.jit "
            "returns, without [grid]."
        )
    if config.block is None or config.options:
        raise KernelError("A CuPy or Numba kernel needs its block's size, such as block=256, and takes no options.")
    return _Cupy(kernel, config, allow_locks) if is_raw else _Numba(kernel, config, allow_locks)


def _check_count(kernel: str, count: int, arguments: Sequence[Any]) -> None:
    """CUDA would take some other argument for the guard."""
    if len(arguments) != count:
        raise KernelError(f"{kernel} takes {count} arguments beside the guard, not {len(arguments)}.")


def _yield_at_each_block(frame: FrameType, event: str, _: object) -> None:
    """Triton's interpreter drops the GIL so often and so briefly that a thread on another core never gets it."""
    if event == "call" and frame.f_code.co_name == "skip_block":
        time.sleep(0.0002)


def _simulated(run: Callable[[], object], guard: Any) -> Launch:
    """A simulator returns only at the kernel's end, so it gets a thread."""
    worker = ThreadPoolExecutor(1, "slurmrecover-kernel", partial(sys.setprofile, _yield_at_each_block))
    ending = worker.submit(run)
    worker.shutdown(wait=False)

    def read_guard() -> Words:
        ending.result()
        return np.array(guard, np.int32)

    return Launch(ending.done, partial(guard.__setitem__, 0, 1), read_guard)


class _Cupy:
    """Launches a `cupy.RawKernel`."""

    def __init__(self, kernel: Any, config: LaunchConfig, allow_locks: bool) -> None:
        self.name: str = kernel.name
        self._kernel, self._config = kernel, config
        if not kernel.code:
            raise KernelError(
                f"{self.name} was loaded from a binary, so it cannot be checked; pass its source as code."
            )
        if kernel.enable_cooperative_groups:
            raise refusals.grid_wide(self.name, "a cooperative launch")
        self._parameters = check_guarded(kernel.code, self.name, allow_locks)
        self.code = tokens_of(kernel.code)

    def check(self, arguments: Sequence[Any]) -> None:
        if self._parameters is not None:
            _check_count(self.name, self._parameters - 1, arguments)

    @cached_property
    def _one(self) -> Any:
        import cupyx

        (one := cupyx.empty_pinned(1, np.int32))[0] = 1
        return one

    def start(self, guard: Words, arguments: Sequence[Any]) -> Launch:
        import cupy

        on_gpu, one, config = cupy.asarray(guard), self._one, self._config
        stream, side = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
        stream.synchronize()
        self._kernel(config.grid, config.block, (*arguments, on_gpu), shared_mem=config.shared_memory)
        end = stream.record()

        def raise_flag() -> None:
            on_gpu[:1].set(one, stream=side)
            side.synchronize()

        def read_guard() -> Any:
            end.synchronize()
            return on_gpu.get()

        # Event.done would stay False for ever after an error.
        return Launch(lambda: cupy.cuda.runtime.eventQuery(end.ptr) != _NOT_READY, raise_flag, read_guard)


class _Numba:
    """Launches a function under `cuda.jit`, also in Numba's simulator."""

    def __init__(self, kernel: Any, config: LaunchConfig, allow_locks: bool) -> None:
        function = function_of(kernel)
        assert function
        self.name, self._kernel, self._config = function.__name__, kernel, config
        guard = guard_parameter(function, f"{__package__}.numba", allow_locks)
        self.code = code_of(function)
        *self._parameters, last = inspect.signature(function).parameters
        if last != guard:
            raise KernelError(f"{guard} is not the last parameter of {self.name}; move it there.")

    def check(self, arguments: Sequence[Any]) -> None:
        _check_count(self.name, len(self._parameters), arguments)
        for name, argument in zip(self._parameters, arguments, strict=True):
            if isinstance(argument, np.ndarray) and argument.ndim:
                raise KernelError(
                    f"{name} is a NumPy array, with which Numba cannot stop a launch; pass cuda.to_device({name})."
                )

    @cached_property
    def _tools(self) -> tuple[Any, Any, Any]:
        """The kernel has a stream too, since the default one would make the flag wait for it."""
        from numba import cuda

        (one := cuda.pinned_array(1, np.int32))[0] = 1
        return cuda.stream(), cuda.stream(), one

    def start(self, guard: Words, arguments: Sequence[Any]) -> Launch:
        from numba import cuda

        config = self._config
        on_gpu = cuda.to_device(guard)
        if "simulator" in type(self._kernel).__module__:
            launch = self._kernel[config.grid, config.block, 0, config.shared_memory]
            return _simulated(partial(launch, *arguments, on_gpu), on_gpu)
        (stream, side, one), end = self._tools, cuda.event(timing=False)
        cuda.synchronize()
        self._kernel[config.grid, config.block, stream, config.shared_memory](*arguments, on_gpu)
        end.record(stream)

        def raise_flag() -> None:
            on_gpu[:1].copy_to_device(one, stream=side)
            side.synchronize()

        return Launch(end.query, raise_flag, on_gpu.copy_to_host)


class _Triton:
    """Launches a function under `triton.jit`, also in Triton's interpreter."""

    def __init__(self, kernel: Any, config: LaunchConfig, allow_locks: bool) -> None:
        if not (function := function_of(kernel)):
            raise KernelError(
                f"The kernel is wrapped in {type(kernel).__name__}, which may run it many times or change its blocks; "
                "pass the function under triton.jit, with the chosen values as options."
            )
        self.name, self._kernel, self._config = function.__name__, kernel, config
        if config.block or config.shared_memory:
            raise KernelError('A Triton kernel takes no block or shared_memory; pass options such as {"num_warps": 8}.')
        if config.options.get("launch_cooperative_grid") or config.options.get("num_ctas", 1) != 1:
            raise refusals.grid_wide(self.name, "a cooperative launch or a cluster")
        self._guard = guard_parameter(function, f"{__package__}.triton", allow_locks)
        self.code = code_of(function)
        self._signature = inspect.signature(function)

    def check(self, arguments: Sequence[Any]) -> None:
        named = {key: value for key, value in self._config.options.items() if key in self._signature.parameters}
        try:
            self._signature.bind(*arguments, **named, **{self._guard: None})
        except TypeError as error:
            raise KernelError(
                f"The arguments do not fit {self.name}: {error}. Those after {self._guard} are options."
            ) from None

    def start(self, guard: Words, arguments: Sequence[Any]) -> Launch:
        import torch

        run = partial(self._kernel[self._config.grid], *arguments, **self._config.options)
        if "interpreter" in type(self._kernel).__module__:
            return _simulated(partial(run, **{self._guard: torch.from_numpy(guard)}), guard)
        cuda: Any = torch.cuda
        on_gpu, one = torch.from_numpy(guard).cuda(), torch.ones(1, dtype=torch.int32, pin_memory=True)
        side, end = cuda.Stream(), cuda.Event()
        cuda.current_stream().synchronize()
        run(**{self._guard: on_gpu})
        end.record()

        def raise_flag() -> None:
            with cuda.stream(side):
                on_gpu[:1].copy_(one, non_blocking=True)
            side.synchronize()

        return Launch(end.query, raise_flag, lambda: on_gpu.cpu().numpy())
