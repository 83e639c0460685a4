"""The arrays of any library, seen alike as typed bytes. Each library has a `Backend`.

PyTorch and JAX are used only if the job has loaded them.
"""

import functools
import importlib
import os
import sys
import types
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from slurmrecover.storage.parallel import in_parallel
from slurmrecover.storage.shard_format import TensorMeta

Bytes = NDArray[np.uint8]
_COPYING_THREADS, _WORTH_THREADS = 4, 16 << 20


class Backend(Protocol):
    """All that saving and loading need to know of one array library."""

    def owns(self, kind: type) -> bool:
        """Whether that is one of the library's array types."""

    def is_dense(self, array: Any) -> bool:
        """Whether it is nothing but a block of numbers, or is sharded into such blocks."""

    def identity(self, array: Any) -> object:
        """Equal for tied arrays, and on every rank alike, also where a rank's part is empty."""

    def storage_of(self, array: Any) -> object:
        """Equal for arrays that are views of one allocation."""

    def is_writable(self, array: Any) -> bool:
        """Whether each of its values can be overwritten in place."""

    def allocate(self, meta: TensorMeta, device: Any) -> Any:
        """A new array, with whatever values."""

    def view(self, memory: Bytes, meta: TensorMeta) -> Any:
        """An array over that memory."""

    def flat_bytes(self, array: Any) -> Any:
        """The array's own memory as bytes, in NumPy if it is the host's. None if it does not lie in order."""

    def in_memory_order(self, array: Any) -> Any:
        """A view with its axes as they lie in memory, which is faster to read if the values' order does not matter."""

    def to_numpy(self, array: Any) -> Any:
        """Its values on the host, which need not be a copy."""

    def copy(self, target: Any, source: Any) -> None:
        """Copies one array's values into another, on any two devices."""

    def copy_all(self, targets: list[Any], sources: list[Any]) -> None:
        """Copies many arrays on the host, as fast as the library can."""


class _Numpy:
    """The backend for `numpy.ndarray`."""

    def owns(self, kind: type) -> bool:
        return issubclass(kind, np.ndarray)

    def is_dense(self, array: Any) -> bool:
        return not (array.dtype.hasobject or array.dtype.names or hasattr(array, "mask")) and array.itemsize > 0

    def identity(self, array: Any) -> object:
        return id(array)

    def storage_of(self, array: Any) -> object:
        return self.storage_of(array.base) if isinstance(array.base, np.ndarray) else id(array)

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def allocate(self, meta: TensorMeta, device: Any) -> Any:
        return np.empty(meta.shape, meta.dtype)

    def view(self, memory: Bytes, meta: TensorMeta) -> Any:
        return memory.view(meta.dtype).reshape(meta.shape)

    def flat_bytes(self, array: Any) -> Any:
        return np.asarray(array).reshape(-1).view(np.uint8) if array.flags.c_contiguous else None

    def in_memory_order(self, array: Any) -> Any:
        return array if array.flags.c_contiguous else array.transpose(_by_stride(array.strides))

    def to_numpy(self, array: Any) -> Any:
        return array

    def copy(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def copy_all(self, targets: list[Any], sources: list[Any]) -> None:
        for target, source in zip(targets, sources, strict=True):
            np.copyto(target, source)


class _Torch:
    """The backend for `torch.Tensor`, and so for parameters and DTensors."""

    def owns(self, kind: type) -> bool:
        return (torch := loaded_torch()) is not None and issubclass(kind, torch.Tensor)

    def is_dense(self, array: Any) -> bool:
        torch = loaded_torch()
        if type(array) not in (torch.Tensor, torch.nn.Parameter):
            if is_sharded(array):
                return self.is_dense(local_part(array))
            if is_lazy(array) or type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return False
        return array.layout is torch.strided and not (array.is_quantized or array.is_meta or array.is_nested)

    def identity(self, array: Any) -> object:
        local = local_part(array)
        return local.untyped_storage()._cdata, local.storage_offset(), array.shape, local.stride(), local.dtype

    def storage_of(self, array: Any) -> object:
        return "tensor", local_part(array).untyped_storage()._cdata

    def is_writable(self, array: Any) -> bool:
        strides = (local := local_part(array)).stride()
        return 0 not in strides or all(stride or size < 2 for stride, size in zip(strides, local.shape, strict=True))

    def allocate(self, meta: TensorMeta, device: Any) -> Any:
        return import_torch().empty(meta.shape, dtype=getattr(loaded_torch(), meta.dtype), device=device)

    def view(self, memory: Bytes, meta: TensorMeta) -> Any:
        with (torch := loaded_torch()).inference_mode(False):
            return torch.from_numpy(memory).view(getattr(torch, meta.dtype)).view(meta.shape)

    def flat_bytes(self, array: Any) -> Any:
        if not array.is_contiguous() or array.is_conj() or array.is_neg():
            return None
        if array.is_cpu and array.nbytes:
            # In a third of the time that PyTorch's views take. The result keeps `owner`, and so the memory, alive.
            interface = {"version": 3, "data": (array.data_ptr(), False), "shape": (array.nbytes,), "typestr": "|u1"}
            return np.asarray(types.SimpleNamespace(owner=array, __array_interface__=interface))
        flat = array.detach().as_strided((array.numel(),), (1,)).view(loaded_torch().uint8)
        return flat.numpy() if flat.is_cpu else flat

    def in_memory_order(self, array: Any) -> Any:
        return array if array.is_contiguous() else array.detach().permute(_by_stride(array.stride()))

    def to_numpy(self, array: Any) -> Any:
        return array.cpu().numpy()

    def copy(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())

    def copy_all(self, targets: list[Any], sources: list[Any]) -> None:
        with (torch := loaded_torch()).no_grad():
            torch._foreach_copy_(targets, sources)


class _Jax(_Numpy):
    """The backend for `jax.Array`, which is read through NumPy: in place on a CPU, and otherwise as a copy."""

    def owns(self, kind: type) -> bool:
        return (jax := sys.modules.get("jax")) is not None and issubclass(kind, jax.Array)

    def is_dense(self, array: Any) -> bool:
        return True

    def storage_of(self, array: Any) -> object:
        return object()  # nothing is written to it, so sharing it does no harm

    def is_writable(self, array: Any) -> bool:
        return False

    def flat_bytes(self, array: Any) -> Any:
        return super().flat_bytes(np.ascontiguousarray(array))

    def in_memory_order(self, array: Any) -> Any:
        return array

    def to_numpy(self, array: Any) -> Any:
        return np.asarray(array)

    def copy_all(self, targets: list[Any], sources: list[Any]) -> None:
        for source in sources:
            source.copy_to_host_async()
        is_large = sum(each.nbytes for each in targets) > _WORTH_THREADS
        threads = min(_COPYING_THREADS, len(os.sched_getaffinity(0))) if is_large else 1
        in_parallel(lambda pair: np.copyto(pair[0], np.asarray(pair[1])), zip(targets, sources, strict=True), threads)


def _by_stride(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


NUMPY: Backend = _Numpy()
JAX: Backend = _Jax()
TORCH: Backend = _Torch()


@functools.lru_cache(1024)
def _find_backend(kind: type) -> Backend | None:
    return next((each for each in (NUMPY, TORCH, JAX) if each.owns(kind)), None)


def backend_of(array: Any) -> Backend:
    backend = _find_backend(array.__class__)
    assert backend
    return backend


def is_array(value: Any) -> bool:
    """Whether a backend can store it as bytes."""
    return (backend := _find_backend(value.__class__)) is not None and backend.is_dense(value)


def meta_of(array: Any) -> TensorMeta:
    return TensorMeta(is_tensor(array), _dtype_name(array.dtype), array.itemsize, tuple(array.shape))


@functools.cache
def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, np.dtype):
        return dtype.name if dtype.isnative and dtype.kind not in "SU" else dtype.str
    return str(dtype).removeprefix("torch.")


def identity(array: Any) -> object:
    return backend_of(array).identity(array)


def flat_bytes(array: Any) -> Any:
    return backend_of(array).flat_bytes(array)


def allocate(meta: TensorMeta, device: Any = "cpu") -> Any:
    return (TORCH if meta.tensor else NUMPY).allocate(meta, device)


def read_bytes(array: Any, start: int, end: int) -> Bytes:
    """Part of the array's bytes in row order, without a copy of the whole."""
    if (flat := flat_bytes(array)) is None:
        if array.ndim:
            row = meta_of(array).size // len(array)
            array, start, end = array[start // row : -(-end // row)], start % row, start % row + end - start
        backend_of(array).copy(ordered := allocate(meta_of(array)), array)
        flat = flat_bytes(ordered)
    part: Bytes = backend_of(flat).to_numpy(flat[start:end])
    return part


def write_bytes(flat: Any, start: int, data: memoryview) -> None:
    """Into what `flat_bytes` has returned, which is a tensor only if it lies on a GPU."""
    source = np.frombuffer(data, np.uint8)
    backend_of(flat).copy(
        flat[start : start + len(data)], loaded_torch().from_numpy(source) if is_tensor(flat) else source
    )


def loaded_torch() -> Any:
    return sys.modules.get("torch")


def import_torch() -> Any:
    """Loads PyTorch, for a checkpoint that holds what only it can make."""
    return loaded_torch() or importlib.import_module("torch")


def is_tensor(value: Any) -> bool:
    return _find_backend(value.__class__) is TORCH


def is_jax(value: Any) -> bool:
    return _find_backend(value.__class__) is JAX


def is_parameter(value: object) -> bool:
    return is_tensor(value) and isinstance(value, loaded_torch().nn.Parameter)


def is_lazy(value: object) -> bool:
    """A parameter or buffer that gets its shape in its module's first forward pass."""
    return is_tensor(value) and bool(loaded_torch().nn.parameter.is_lazy(value))


def is_sharded(value: object) -> bool:
    """A DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(array: Any) -> Any:
    # to_local() goes through autograd, which for thousands of tensors takes longer than their copy.
    return getattr(array, "_local_tensor", array)


def is_on_gpu(array: Any) -> bool:
    return bool(getattr(array, "is_cuda", False))


def is_device_array(value: object) -> bool:
    """CuPy's or Numba's, which have no backend: they are saved through a copy on the host."""
    is_theirs = (kind := type(value)).__module__.startswith(("cupy", "numba"))
    return is_theirs and (hasattr(kind, "copy_to_host") or hasattr(kind, "__cuda_array_interface__"))
