"""Starts a new run from the weights that `init_from` names. All is checked on all ranks before anything is changed."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from slurmrecover.checkpoint import adapters
from slurmrecover.checkpoint.context import JobContext
from slurmrecover.checkpoint.load.saved_tree import label_of, without_wrappers
from slurmrecover.checkpoint.load.weights.find import Location, locate
from slurmrecover.checkpoint.load.weights.jax_trees import JaxTree
from slurmrecover.checkpoint.load.weights.naming import Naming, find_naming
from slurmrecover.checkpoint.load.weights.optimizers import plan_optimizer
from slurmrecover.checkpoint.load.weights.targets import FIX, Targets
from slurmrecover.checkpoint.sharding.placement import Placements
from slurmrecover.checkpoint.state import arrays, deepspeed, pytrees
from slurmrecover.checkpoint.state.fingerprint import walk
from slurmrecover.checkpoint.state.sharded import Sharded
from slurmrecover.checkpoint.state.stateful import as_stateful, is_optimizer, own_tensors
from slurmrecover.errors import CheckpointError

# What lies beside a model's own names where those have no prefix, as in torchtitan's checkpoints.
_NO_WEIGHTS = {"optim", "optimizer", "optimizers", "scheduler", "lr_scheduler", "dataloader", "train_state", "ema"}


def initialize(job: JobContext) -> str:
    """For a run that has no checkpoint yet. All ranks call it. Returns what it has done, or "" without `init_from`."""
    ranks, path = job.ranks, job.settings.init_from
    if path is None:
        return ""
    if any(deepspeed.is_engine(each) for _, each in walk(job.state)):
        raise CheckpointError(
            "init_from cannot set a DeepSpeed engine's master weights; load them before deepspeed.initialize()."
        )
    location = Location(*ranks.from_rank_0(locate, path, job.settings.timeout))
    plan = ranks.together(_Plan, job, location)
    if first := ranks.first(plan.unused()):  # which another stage of a pipeline may have
        is_unused = ranks.minimum([name not in plan.used for name in first[1]])
        _refuse([name for name, flag in zip(first[1], is_unused, strict=True) if flag], location.path, "the job")
    ranks.together(plan.run)
    afresh = [key for key, value in job.state.items() if key not in plan.loaded and _has_arrays(value)]
    rest = f", with {_listed(afresh)} as the script has built {'them' if afresh[1:] else 'it'}" if afresh else ""
    return f"starting from {_listed(plan.loaded)} in {location.path}{rest}"


class _Weights:
    """The arrays in one entry of the state, by their dotted names."""

    def __init__(self, key: object, entry: Any, is_named: bool) -> None:
        self.jax = JaxTree(str(key), entry, takes_all=is_named)
        self.key, self.arrays, self.optional = str(key), self.jax.stage(), list[str]()
        self.modules: dict[str, tuple[Any, dict[str, Any]]] = {}  # each with its state_dict(), by its path
        for keys, value in walk(entry):
            path = label_of((self.key, *keys))
            if _is_module(value) and (stateful := as_stateful(value)):
                self.modules[path] = value, (state := stateful.state_dict())
                self.arrays |= _named(path, {name: each for name, each in state.items() if arrays.is_tensor(each)})
                self.optional += _named(path, own_tensors(value))  # buffers that are no longer saved
            elif _is_array(value):
                self.arrays[path] = value

    def take_adapter(self, saved: Iterable[str]) -> None:
        """An adapter's file has names of its own, and lacks the base model."""
        for model in filter(None, (adapters.find_peft_model(module) for module, _ in self.modules.values())):
            try:
                tensors, whole = adapters.adapter_tensors(model, model.active_adapter), model.state_dict()
            except ValueError as error:
                raise CheckpointError(f"init_from cannot load this adapter, as {error}; {FIX}.") from None
            self.arrays = _named(self.key, tensors | {name: whole[name] for name in saved if name in whole})

    def tied(self) -> list[list[str]]:
        groups: dict[object, list[str]] = {}
        for name, array in self.arrays.items():
            groups.setdefault(arrays.identity(array) if arrays.is_array(array) else name, []).append(name)
        return list(groups.values())

    def ignored(self) -> list[str]:
        """Patterns of what a checkpoint may hold besides. Transformers has those for a model's older checkpoints."""
        inner = (each for module, _ in self.modules.values() for each in module.modules())
        older = [pattern for each in inner for pattern in getattr(each, "_keys_to_ignore_on_load_unexpected", ()) or ()]
        return older + [rf"(^|\.){re.escape(path.partition('.')[2])}(\.|$)" for path in self.jax.left_out]


class _Plan:
    """What one rank is to load."""

    def __init__(self, job: JobContext, location: Location) -> None:
        state, named = job.state, job.settings.init_keys
        chosen = {
            key: value for key, value in state.items() if key in (named or state) and key not in job.any_ranks_keys
        }
        optimizers = [key for key in named or () if any(is_optimizer(each) for _, each in walk(chosen.get(key)))]
        found = {key: _Weights(key, value, is_named=bool(named)) for key, value in chosen.items()}
        keys = [key for key, weights in found.items() if weights.arrays or weights.modules]
        if others := [key for key in named or () if key not in (*keys, *optimizers)]:
            raise CheckpointError(f"init_keys names {others[0]!r}, but takes only modules, arrays and optimizers.")
        self.loaded: list[object] = []
        self.used: set[str] = set()
        self._path, self._keys = location.path, set(map(str, state))
        self._source = source = location.open(job.settings.timeout, job.ranks.identity, bool(optimizers))
        self._targets = Targets(source, Placements(job.ranks, ()))
        self._finishes: list[Callable[[], object]] = []
        self._scopes: list[tuple[str, list[str]]] = []  # a prefix that the job must have all of, but for some patterns
        self._parameters: dict[object, list[str]] = {}  # the names that an optimizer may know each by
        modules = [key for key in keys if found[key].modules]
        main = next(
            (each[0] for each in ([key for key in keys if key == "model"], modules, keys) if len(each) == 1), None
        )
        for key in keys:
            if self._add(found[key], key == main, is_needed=key == main or bool(named)):
                self.loaded.append(key)
                if rebuild := found[key].jax.rebuild:
                    self._finishes.append(partial(_put, state, key, rebuild))
        if not self.loaded:
            raise CheckpointError(f"{self._describe_source()}, but the job's modules and arrays are {keys}; {FIX}.")
        for key in optimizers:
            for path, optimizer in (each for each in walk(state[key]) if is_optimizer(each[1])):
                label = label_of((key, *path))
                self._finishes.append(plan_optimizer(label, optimizer, self._parameters, source, self._targets))
            self.loaded.append(key)

    def _describe_source(self) -> str:
        return f"{self._path} holds {_some(list(self._source.metas)) or 'no arrays'}"

    def _add(self, weights: _Weights, is_main: bool, is_needed: bool) -> bool:
        saved = self._source.metas
        if Path(self._path).name == adapters.WEIGHTS_FILE:
            weights.take_adapter(saved)
        if not (tied := weights.tied()):
            return False
        if not (naming := find_naming(weights.key, tied, saved, is_main, self._keys - {weights.key})):
            if is_needed:
                raise CheckpointError(f"{self._describe_source()}, but the job has {_some([*weights.arrays])}; {FIX}.")
            return False
        _refuse([names[0] for names in tied if not naming.find(names, saved)], "the job", self._path)
        for names in tied:
            array, theirs = weights.arrays[names[0]], naming.find(names, saved)
            self._targets.add(names[0], array, theirs)
            if arrays.is_tensor(array):
                self._parameters[arrays.identity(array)] = [
                    *(each.removeprefix(naming.theirs) for each in theirs),
                    *theirs,
                ]
        self.used.update(naming.find([*weights.arrays, *weights.optional], saved))
        if naming.ours:
            self._scopes.append((naming.theirs, weights.ignored()))
        self._finishes += [self._plan_module(path, *each, naming) for path, each in weights.modules.items()]
        return True

    def _plan_module(self, path: str, module: Any, state: dict[str, Any], naming: Naming) -> Callable[[], object]:
        """Its own load_state_dict() runs last, for its hooks, and in case its state_dict() has given copies."""
        for name in [name for name, value in state.items() if not arrays.is_tensor(value)]:
            for theirs in naming.find([*_named(path, {name: None})], self._source.values):
                state[name] = self._source.values[theirs]()
        stateful = as_stateful(module)
        assert stateful
        return partial(stateful.load_state_dict, state)

    def unused(self) -> list[str]:
        """What belongs to an entry that is loaded, and has no place in it."""
        beside = _NO_WEIGHTS | self._keys - set(map(str, self.loaded))
        return [
            name
            for prefix, ignored in self._scopes
            for name in self._source.metas
            if name not in self.used and (name.startswith(prefix) if prefix else name.partition(".")[0] not in beside)
            if not any(re.search(pattern, name) for pattern in ignored)
        ]

    def run(self) -> None:
        self._targets.fill()
        for finish in self._finishes:
            finish()


def _is_array(value: Any) -> bool:
    return (arrays.is_array(value) and not arrays.is_jax(value)) or isinstance(value, Sharded)


def _put(state: dict[Any, Any], key: object, make: Callable[[], Any]) -> None:
    state[key] = make()


def _is_module(value: Any) -> bool:
    return not arrays.is_array(value) and (stateful := as_stateful(value)) is not None and stateful.kind == "module"


def _has_arrays(entry: Any) -> bool:
    kinds = (_is_array, arrays.is_jax, pytrees.is_node, _is_module, is_optimizer)
    return any(is_kind(each) for _, each in walk(entry) for is_kind in kinds)


def _named(path: str, values: dict[str, Any]) -> dict[str, Any]:
    return {without_wrappers(f"{path}.{name}"): value for name, value in values.items()}


def _refuse(names: list[str], has: str, lacks: str) -> None:
    if names:
        raise CheckpointError(
            f"init_from does not match the model: {has} has {_some(names)}, which {lacks} lacks; {FIX}."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _listed(keys: list[object]) -> str:
    return _some([*map(repr, keys)])
