"""What training collects in a LightningModule's own attributes, such as the outputs for `on_train_epoch_end`."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule

from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.fingerprint import walk

_CONTAINERS = (list, deque, dict)
_MAX_ITEMS_WATCHED = 64
_MAX_SUM_SIZE = 1 << 20  # a larger array is a cache or an activation, and no running sum


class ChangedAttributes:
    """The containers, numbers and small arrays that have changed since the first epoch began.

    The others come from the script, which may have been edited since.
    """

    def __init__(self, module: Any, warn: Callable[[str], None]) -> None:
        self._module, self._warn = module, warn
        self._lightnings = vars(LightningModule()).keys() | {"_hparams", "_hparams_initial"}
        self._initial: dict[str, object] | None = None
        self._changed: set[str] = set()

    def begin_epoch(self) -> None:
        if self._initial is None:
            self._initial = {name: _signature(value) for name, value in self._candidates().items()}

    def _candidates(self) -> dict[str, Any]:
        own = vars(self._module).items()
        return {name: value for name, value in own if name not in self._lightnings and _can_accumulate(value)}

    def state_dict(self) -> dict[str, Any]:
        saved = {}
        for name, value in self._candidates().items():
            if name in self._changed or _signature(value) != (self._initial or {}).get(name):
                self._changed.add(name)
                if packed := _pack(value):
                    saved[name] = packed
                else:
                    self._warn(
                        f"self.{name} holds objects that cannot be saved, so a restart resets it; "
                        "store tensors or plain values in it, or save it in on_save_checkpoint"
                    )
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._changed |= saved.keys()
        for name, packed in saved.items():
            value = [each.clone() for each in packed["stacked"]] if "stacked" in packed else packed["value"]
            live = getattr(self._module, name, None)
            if isinstance(live, _CONTAINERS) and isinstance(value, _CONTAINERS) and live is not value:
                live.clear()  # in place, since a callback may hold it too
                live.update(value) if isinstance(live, dict) else live.extend(value)
            else:
                setattr(self._module, name, value)


def _can_accumulate(value: Any) -> bool:
    if arrays.is_array(value):
        return arrays.meta_of(value).size < _MAX_SUM_SIZE
    return isinstance(value, (*_CONTAINERS, int, float, np.number))


def _signature(value: Any, depth: int = 2) -> object:
    """Changes with the value, and is cheap even for a vocabulary."""
    if isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        is_watched = depth and len(value) <= _MAX_ITEMS_WATCHED
        return len(value), [_signature(each, depth - 1) for each in items] if is_watched else id(value)
    if isinstance(value, torch.Tensor):
        return id(value), None if value.is_inference() else value._version
    if isinstance(value, np.ndarray) and value.nbytes < _MAX_SUM_SIZE:
        return value.tobytes()
    return repr(value) if isinstance(value, int | float | str | np.number) else id(value)


def _pack(value: Any) -> dict[str, Any] | None:
    """An epoch's many losses become one array, since each array costs a snapshot time."""
    are_tensors = isinstance(value, list) and all(type(each) is torch.Tensor and not each.is_sparse for each in value)
    if are_tensors and len({(each.shape, each.dtype, each.device) for each in value}) == 1:
        return {"stacked": torch.stack([each.detach() for each in value])}
    return {"value": value} if all(_is_saved_as_data(each) for _, each in walk([value])) else None


def _is_saved_as_data(value: Any) -> bool:
    if arrays.is_array(value):
        return not (arrays.is_parameter(value) or arrays.is_sharded(value))
    return isinstance(value, (*_CONTAINERS, tuple, np.number, np.bool_))
