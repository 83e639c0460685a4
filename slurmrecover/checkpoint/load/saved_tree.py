"""Turns a saved tree into dotted names, as torch.distributed.checkpoint names a state_dict's values."""

from collections.abc import Iterator
from typing import Any

from slurmrecover.checkpoint.sharding.metadata import descendants, kind_of
from slurmrecover.checkpoint.state import plain_data
from slurmrecover.checkpoint.state.flatten import array_name
from slurmrecover.checkpoint.state.stateful import KINDS

Keys = tuple[str | int, ...]  # a list's index is a number, and a mapping's key is text
ARRAYS = ("array", "sharded")
_MAPPINGS = ("dict", "ordered", "mapping", "counter")
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")  # of torch.compile and of activation checkpointing


def without_wrappers(name: str) -> str:
    for each in _WRAPPERS:
        name = name.replace(each, "")
    return name


def label_of(keys: Keys) -> str:
    return array_name(".".join(map(str, keys)))


def leaves(saved: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each array's node, and each other node that holds neither arrays nor mappings."""
    kind, content = kind_of(saved)
    if kind == "object" and kind_of(content)[0] == "dict" and _items_of(content).keys() >= {"module", "zero_stage"}:
        yield from leaves(_items_of(content)["module"], keys)  # of a DeepSpeed engine, only the model is of use
    elif kind in KINDS:
        yield from leaves(content, keys)
    elif kind in (*_MAPPINGS, "fields"):
        for name, item in content[1] if kind == "fields" else content:
            yield from leaves(item, (*keys, without_wrappers(str(name))))
    elif kind in ("list", "tuple", "record", "deque") and holds(content, *ARRAYS, *_MAPPINGS * (kind == "list")):
        for index, item in enumerate(content[0] if kind == "deque" else content):
            yield from leaves(item, (*keys, index))
    else:
        yield keys, saved


def holds(saved: Any, *kinds: str) -> bool:
    return any(kind in kinds for kind, _ in descendants(saved))


def plain_value(saved: Any) -> Any:
    """Of a leaf that is no array. It raises for one that only the job's own code could make."""
    return plain_data.value_of(saved, dict.fromkeys(_MAPPINGS, dict))


def name_parameters(state: list[Any], parameters: list[list[str | None]]) -> None:
    """Has each optimizer know its parameters by name, not by number. One whose names were not saved stays as it is."""
    nodes, labels = list(descendants(state)), dict[str, str]()
    for module in (content for kind, content in nodes if kind == "module"):
        for keys, leaf in leaves(module):
            if kind_of(leaf)[0] == "array":
                labels.setdefault(leaf["array"], label_of(keys))
    optimizers = [content for kind, content in nodes if kind == "optimizer"]
    for optimizer, stored in zip(optimizers, parameters, strict=False):
        states, numbers = _parts_of(optimizer)
        if len(stored) == sum(map(len, numbers)) and None not in stored:
            names = [labels.get(each, each) for each in stored if each]
            for pair in (each for each in states if type(each[0]) is int):
                pair[0] = names[pair[0]]
            for group in numbers:
                group[:] = [names[number] for number in group]


def has_numbered_parameters(saved: Any) -> bool:
    groups = (group for kind, each in descendants(saved) if kind == "optimizer" for group in _parts_of(each)[1])
    return any(type(each) is int for group in groups for each in group)


def _parts_of(optimizer: Any) -> tuple[list[Any], list[list[Any]]]:
    """The pairs of its state, and each group's list of parameters."""
    top = _items_of(optimizer)
    return kind_of(top["state"])[1], [_items_of(group)["params"]["list"] for group in top["param_groups"]["list"]]


def _items_of(mapping: Any) -> dict[str, Any]:
    return {str(key): item for key, item in kind_of(mapping)[1]}
