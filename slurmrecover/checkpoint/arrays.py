"""NumPy arrays and PyTorch tensors, seen alike as typed bytes. PyTorch is used only if the job has loaded it."""

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurmrecover.errors import CheckpointError

Bytes = NDArray[np.uint8]

# NumPy's and PyTorch's name for each type, and safetensors'.
_TYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in _TYPES.items()}


class Form(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{_NAMES[self.dtype]}{list(self.shape)}"


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def form_of(array: Any, name: str) -> Form:
    if is_tensor(array) and (hasattr(array, "to_local") or array.layout is not sys.modules["torch"].strided):
        raise CheckpointError(f"{name} is a sharded or sparse tensor, which cannot be saved; use dense local ones.")
    dtype = str(array.dtype).removeprefix("torch.")
    if dtype not in _TYPES:
        raise CheckpointError(f"{name} has the type {dtype}, which cannot be saved; convert it to a plain number type.")
    return Form(_TYPES[dtype], tuple(array.shape))


def item_size(array: Any) -> int:
    return int(array.element_size() if is_tensor(array) else array.itemsize)


def view(memory: Bytes, form: Form, as_tensor: bool) -> Any:
    if not as_tensor:
        return memory.view(_NAMES[form.dtype]).reshape(form.shape)
    import torch

    dtype = getattr(torch, _NAMES[form.dtype])
    return (
        torch.from_numpy(memory).view(dtype).view(form.shape) if memory.size else torch.empty(form.shape, dtype=dtype)
    )


def copy(target: Any, source: Any) -> None:
    if is_tensor(target):
        target.detach().copy_(source.detach())
    else:
        np.copyto(target, source)
