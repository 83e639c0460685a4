"""Objects that give and take their own state: modules, optimizers and random generators."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Stateful(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def as_stateful(value: Any) -> Stateful | None:
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful(value.state_dict, value.load_state_dict)
    if hasattr(value, "get_state") and hasattr(value, "set_state"):  # NumPy's RandomState, PyTorch's Generator
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        return Stateful(lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state"))
    return None


class GlobalGenerators:
    """Without these, dropout and shuffling would differ after a restart."""

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state()
            if torch.cuda.is_initialized():
                state["cuda"] = torch.cuda.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if "torch" in state:
            torch = sys.modules["torch"]
            torch.set_rng_state(state["torch"])
            if "cuda" in state and torch.cuda.is_available():
                torch.cuda.set_rng_state(state["cuda"])
