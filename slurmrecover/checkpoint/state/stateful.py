"""Objects that give and take their own state: modules, optimizers, random generators and the like."""

import random
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slurmrecover.checkpoint.state import deepspeed
from slurmrecover.checkpoint.state.arrays import is_device_array, is_tensor, loaded_torch

KINDS = ("module", "optimizer", "generator", "object")
never_saved: weakref.WeakSet[Any] = weakref.WeakSet()  # loaders that are in use, and have no purpose but to be saved


class Stateful(NamedTuple):
    """The two calls that get and set an object's state, whatever the object calls them."""

    kind: str
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


class Detached:
    """Stands in a state for an entry that its framework loads itself. A restore replaces it with the saved state.

    `example` is called only if that holds what cannot be built without one, such as a generator or a DTensor.
    """

    def __init__(self, example: Callable[[], Any] | None = None) -> None:
        self.example = example


def as_stateful(value: Any) -> Stateful | None:
    if isinstance(value, type):
        return None
    if is_device_array(value):
        return Stateful("object", partial(_read_device, value), partial(_write_device, value))
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return _with_state_dict(value)
    if hasattr(value, "get_state") and hasattr(value, "set_state"):  # NumPy's RandomState, PyTorch's Generator
        known = type(value).__module__.startswith(("numpy", "torch"))
        return Stateful("generator" if known else "object", value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Stateful("generator", value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful("generator", lambda: bits.state, partial(setattr, bits, "state"))
    return None


def _with_state_dict(value: Any) -> Stateful:
    if deepspeed.is_engine(value):
        return Stateful("object", partial(deepspeed.read_state, value), partial(deepspeed.write_state, value))
    if deepspeed.is_saved_with_engine(value):
        return Stateful("object", dict, len)
    if is_module(value):
        return Stateful("module", unwrap(value).state_dict, unwrap(value).load_state_dict)
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if zero and isinstance(value, zero.ZeroRedundancyOptimizer):
        return Stateful("object", partial(_own_part, value), partial(_load_own_part, value))
    if is_optimizer(value):
        return Stateful("optimizer", value.state_dict, partial(load_optimizer, value))
    return Stateful("object", value.state_dict, value.load_state_dict)


def _read_device(array: Any) -> Any:
    return array.copy_to_host() if hasattr(array, "copy_to_host") else array.get()


def _write_device(array: Any, saved: Any) -> None:
    ours, theirs = (f"{each.dtype}{list(each.shape)}" for each in (array, saved))
    if ours != theirs:
        raise ValueError(f"It is {ours}, but {theirs} was saved.")
    (array.copy_to_device if hasattr(array, "copy_to_device") else array.set)(saved)


def _own_part(zero: Any) -> dict[str, Any]:
    """ZeroRedundancyOptimizer's own state_dict() would gather all ranks' parts on one."""
    groups = [{key: value for key, value in group.items() if key != "params"} for group in zero.param_groups]
    return {"groups": groups, "part": zero.optim.state_dict()}


def _load_own_part(zero: Any, state: dict[str, Any]) -> None:
    zero.optim.load_state_dict(state["part"])
    for group, saved in zip(zero.param_groups, state["groups"], strict=True):
        group.update(saved)


def is_module(value: object) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(value, torch.nn.Module)


def is_optimizer(value: object) -> bool:
    """Whether it is a PyTorch optimizer with the stock state_dict(). One of its own may have any shape."""
    torch = loaded_torch()
    inner = getattr(value, "optimizer", None) if type(value).__name__ == "AcceleratedOptimizer" else value
    return torch is not None and getattr(type(inner), "state_dict", None) is torch.optim.Optimizer.state_dict


def is_optimizer_or_loader(value: object) -> bool:
    """Guesses by its class's names, for any library. A run that starts one afresh does not go on as it would have."""
    names = " ".join(kind.__name__ for kind in type(value).__mro__).lower()
    return hasattr(value, "param_groups") or any(word in names for word in ("optim", "loader", "sampler"))


def torch_class(value: object) -> str | None:
    """The class of a PyTorch optimizer or scheduler, which would take another's state without a word."""
    return type(value).__name__ if type(value).__module__.startswith("torch.optim") else None


def parameters_of(optimizer: Any) -> dict[int, Any]:
    """An optimizer's parameters, by the numbers that its state_dict() gives them."""
    return dict(enumerate(each for group in optimizer.param_groups for each in group["params"]))


def load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    """PyTorch casts loaded state to its parameter's type, which would round fp32 moments of bf16 weights."""
    optimizer.load_state_dict(state)
    for index, parameter in parameters_of(optimizer).items():
        for key, value in saved.items() if isinstance(saved := state["state"].get(index), dict) else ():
            loaded = optimizer.state[parameter].get(key)
            if key != "step" and is_tensor(value) and is_tensor(loaded) and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)


def unwrap(module: Any) -> Any:
    """DDP and torch.compile put a prefix on every name, which would tie a checkpoint to them."""
    parallel = loaded_torch().nn.parallel
    while True:
        if isinstance(module, parallel.DistributedDataParallel | parallel.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def own_tensors(module: Any) -> dict[str, Any]:
    inner = unwrap(module)
    return dict(inner.named_parameters(remove_duplicate=False)) | dict(inner.named_buffers(remove_duplicate=False))


class GlobalGenerators:
    """The state of Python's, NumPy's and PyTorch's own generators. Without it, dropout would differ after a restart."""

    def state_dict(self, with_gpus: bool = True) -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        if torch := loaded_torch():
            state["torch"] = torch.get_rng_state()
            if with_gpus and torch.cuda.is_initialized():
                state["cuda"], state["every cuda"] = torch.cuda.get_rng_state(), torch.cuda.get_rng_state_all()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if "torch" in state:
            torch = loaded_torch()
            torch.set_rng_state(state["torch"])
            if "cuda" in state and torch.cuda.is_available():
                torch.cuda.set_rng_state_all(state["every cuda"][: torch.cuda.device_count()])
                torch.cuda.set_rng_state(state["cuda"])  # last, since the current device may be another now
