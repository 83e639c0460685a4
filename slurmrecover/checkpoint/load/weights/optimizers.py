"""Gives an optimizer the saved state of its parameters, found by their names. Its settings stay the script's."""

import re
from collections.abc import Callable
from typing import Any

from slurmrecover.checkpoint.load.weights.source import Source
from slurmrecover.checkpoint.load.weights.targets import Targets
from slurmrecover.checkpoint.sharding.placement import allocate_sharded
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.stateful import load_optimizer, parameters_of
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.shard_format import TensorMeta

_FIELD = re.compile(r"(|.*?\.)state\.(.+)\.([^.]+)")  # the optimizer, the parameter, and a field such as exp_avg


def plan_optimizer(
    path: str, optimizer: Any, names: dict[object, list[str]], source: Source, targets: Targets
) -> Callable[[], None]:
    """`names` are those that each loaded parameter may have been saved under, by its identity."""
    parameters, saved = parameters_of(optimizer), dict[str, dict[int, dict[str, str]]]()
    numbers = {name: number for number, each in parameters.items() for name in names.get(arrays.identity(each), ())}
    for found in filter(None, map(_FIELD.fullmatch, (*source.metas, *source.values))):
        if found[2] in numbers:
            saved.setdefault(found[1], {}).setdefault(numbers[found[2]], {})[found[3]] = found[0]
    if (prefix := f"{path}." if f"{path}." in saved or len(saved) != 1 else next(iter(saved))) not in saved:
        raise CheckpointError(
            f"init_from has {'several optimizers' if saved else 'no optimizer'} whose state names the parameters of "
            f"{path}; take that out of init_keys, or {'give it the saved key' if saved else 'add its model'}."
        )
    state: dict[int, dict[str, Any]] = {}
    for number, fields in saved[prefix].items():
        state[number] = {}
        for field, name in fields.items():
            if name in source.metas:
                state[number][field] = made = _allocate(name, source.metas[name], parameters[number])
                targets.add(f"{path}.{field}", made, [name])
            else:
                state[number][field] = source.values[name]()
    return lambda: load_optimizer(optimizer, {"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _allocate(name: str, meta: TensorMeta, parameter: Any) -> Any:
    if not (meta.shape and arrays.is_sharded(parameter)):
        return arrays.TORCH.allocate(meta, parameter.device if meta.shape else "cpu")
    if meta.shape != parameter.shape:
        raise CheckpointError(
            f"{name} does not have its parameter's shape, so it cannot be sharded; take it out of init_keys."
        )
    return allocate_sharded(meta, parameter, None)
