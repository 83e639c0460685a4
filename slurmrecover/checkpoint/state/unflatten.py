"""Puts a saved state back in place. A plan comes first, so that a mismatch is found before anything is changed."""

import base64
import collections
import copy
import functools
import pickle
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from slurmrecover.checkpoint.sharding.load_plan import FIX, LoadTargets
from slurmrecover.checkpoint.sharding.metadata import ShardContents, descendants, kind_of
from slurmrecover.checkpoint.sharding.part_targets import PartTargets
from slurmrecover.checkpoint.state import arrays, jax_arrays, plain_data, pytrees, values
from slurmrecover.checkpoint.state.fingerprint import walk
from slurmrecover.checkpoint.state.flatten import PYTREE, REPLACED, array_name
from slurmrecover.checkpoint.state.plain_data import SEQUENCES, NotPlainError
from slurmrecover.checkpoint.state.sharded import Outlined, PerRank, Sharded
from slurmrecover.checkpoint.state.stateful import (
    KINDS,
    Detached,
    Stateful,
    as_stateful,
    own_tensors,
    parameters_of,
    torch_class,
    unwrap,
)
from slurmrecover.errors import CheckpointError

# Called once the arrays are loaded. It changes what can be changed in place, and returns what belongs there.
Finish = Callable[[], Any]

_BUILT_IN: dict[str, type] = {"dict": dict, "ordered": collections.OrderedDict, "counter": collections.Counter}
_MAPPINGS = _BUILT_IN | {"mapping": dict}
_NEED_AN_EXAMPLE = (*KINDS, "mapping", "record", "lazy", "sharded")
_SHAPED_AS_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum")


class Unflattener:
    """Plans how a saved tree goes into the live state, and has `LoadTargets` find the memory for each array.

    `own` marks the job's own containers. The others are from a `state_dict()`, and serve only as examples.
    """

    def __init__(
        self, contents: ShardContents, targets: LoadTargets, digest: str, allow_pickle: bool, with_generators: bool
    ) -> None:
        self.parts = PartTargets(targets)
        self.keeps_fresh_generators = False
        self._rebuilder = jax_arrays.Rebuilder()
        self._targets = targets
        self._contents = contents
        self._same_start = digest == contents.start
        self._parted = set(contents.parted)
        self._planned: dict[int, tuple[str, Any, Any]] = {}  # the job's own objects, with their path and saved state
        self._allow_pickle = allow_pickle
        self._with_generators = with_generators
        self._find_class = functools.cache(values.find_class)

    def plan_state(self, state: dict[Any, Any], is_wanted: Callable[[object], bool]) -> Finish:
        items = self._by_key(self._contents.state)
        has, holds = (set(filter(is_wanted, keys)) for keys in (state, items))
        if not self._same_start and has != holds:
            fix = "to continue training, add the others to the state" if has < holds else FIX
            fix += f". For an evaluation alone, call restore(only={list(state)})" if has < holds else ""
            raise CheckpointError(f"The checkpoint holds {list(items)}, but the job's state has {list(state)}; {fix}.")
        plans = {key: _constant(state[key]) for key in state if key not in has}
        for key, item in items.items():
            if key in holds:
                self._targets.key, self._targets.is_detached = key, isinstance(state.get(key), Detached)
                if self._targets.is_detached:
                    plans[key] = self._plan_detached(state[key], item, str(key))
                else:
                    plans[key] = self.plan(state.get(key), item, str(key), own=True)
        self._targets.key, self._targets.is_detached = None, False
        return lambda: _refill(state, _finished({}, plans))

    def _plan_detached(self, entry: Detached, saved: Any, path: str) -> Finish:
        """The entry was an object with a state_dict(), or a list of such."""
        kind, content = kind_of(saved)
        if kind == "list":
            plans = [self._plan_detached(entry, item, f"{path}.{index}") for index, item in enumerate(content)]
            return lambda: [plan() for plan in plans]
        inner = content if kind in KINDS else saved
        entries = (self._targets.entries[name] for each, name in descendants(inner) if each == "array")
        kinds = {each for each, _ in descendants(inner)}
        needs_example = not kinds.isdisjoint((*KINDS, "sharded")) or any(each.dtensor for each in entries)
        return self.plan(entry.example() if entry.example and needs_example else None, inner, path, own=False)

    def plan(self, live: Any, saved: Any, path: str, own: bool) -> Finish:
        kind, content = kind_of(saved)
        if kind in ("array", "sharded") and (traits := self._jax_traits(live, path, own)):
            return self._plan_jax(live, kind, content, traits, path, own)
        if kind == "sharded" or (kind == "array" and isinstance(live, Sharded)):
            return self._plan_declared(live, kind, content, path)
        if kind == "per rank":
            inner = self.plan(live.value if isinstance(live, PerRank) else None, content, path, own)
            return lambda: PerRank(inner())
        if own and self._contents.classes.get(path) == REPLACED:
            live = copy.copy(live)
        elif own and kind not in ("array", "plain") and type(live) not in values.PLAIN:
            live = self._unshared(live, saved, path)
        if kind in _MAPPINGS and pytrees.is_node(live):
            return self._plan_node(pytrees.split(live), self._by_key(content), path, own)
        if own and "jax" in sys.modules and self._contents.classes.get(path) == PYTREE and not isinstance(live, dict):
            raise CheckpointError(f"{path} is a pytree in the checkpoint, but {live!r:.40} now; build it first.")
        if kind in KINDS:
            return self._plan_stateful(live, kind, content, path)
        if own and not self._same_start:
            self._check_kind(live, kind, path)
        if kind == "array":
            return self._plan_array(live, content, path, own)
        if kind == "plain":
            return _constant(content)
        if kind in _MAPPINGS:
            return self._plan_mapping(live, kind, content, path, own)
        if kind in (*SEQUENCES, "record", "deque"):
            return self._plan_sequence(live, kind, content, path, own)
        if kind == "fields":
            return self._plan_fields(live, *content, path=path, own=own)
        if kind == "lazy":
            if not arrays.is_lazy(live):
                raise CheckpointError(f"{path} has values in the job, but was still lazy in the checkpoint; {FIX}.")
            return _constant(live)
        if kind == "sparse":
            return self._plan_sparse(live if own else None, content, path)
        return _constant(self._unpickle(content, path) if kind == "pickle" else values.READERS[kind](content))

    def _unshared(self, live: Any, saved: Any, path: str) -> Any:
        """One object under two names can take only one state."""
        if path in self._parted:
            try:
                return copy.deepcopy(live)
            except Exception as error:
                raise CheckpointError(f"{path} needs an object of its own, but cannot be copied ({error}).") from error
        first_path, first_saved, _ = self._planned.setdefault(id(live), (path, saved, live))
        if first_path == path or repr(first_saved) == repr(saved):
            return live
        if _holds_state(live):
            raise CheckpointError(f"{first_path} and {path} are one object in the job, but two were saved; {FIX}.")
        return None

    def _check_kind(self, live: Any, kind: str, path: str) -> None:
        if kind == "plain" and jax_arrays.is_example(live) and not live.shape:
            return  # a count that only the first step, or an abstract example, makes an array
        if kind != "array" and _holds_values(live):
            describe = jax_arrays.meta_of if jax_arrays.is_example(live) else arrays.meta_of
            meta = live.meta if isinstance(live, Sharded) else describe(live)
            raise CheckpointError(f"{path} is {meta} in the job, but no array in the checkpoint; {FIX}.")
        if not arrays.is_array(live) and as_stateful(live):
            raise CheckpointError(f"{path} has a state_dict() in the job, but not in the checkpoint; {FIX}.")

    def _plan_array(self, live: Any, name: str, path: str, own: bool) -> Finish:
        if not arrays.is_array(live):
            return _constant(self._targets.make(name, path))
        difference = self._targets.difference(live, name)
        if not difference and path not in self._parted and self._targets.use(live, name, path):
            return _constant(live)
        if difference and own and not self._same_start and _holds_values(live):
            raise CheckpointError(f"{path} is {difference}; {FIX}.")
        made = self._targets.make(name, path, like=live)
        is_parameter = arrays.is_parameter(live) and not arrays.is_sharded(live)
        if not (own and difference and path not in self._parted and is_parameter and arrays.is_tensor(made)):
            return _constant(made)

        def reshape() -> Any:
            live.data = made  # an optimizer knows a parameter by the object
            return live

        return reshape

    def _jax_traits(self, live: Any, path: str, own: bool) -> jax_arrays.Traits | None:
        """None unless it is to be a JAX array. The script's example decides, unless the saved run began alike."""
        saved = jax_arrays.traits_in(self._contents.classes.get(path, "")) if "jax" in sys.modules else None
        if jax_arrays.is_abstract(live) or (arrays.is_jax(live) and not (own and self._same_start)):
            return saved or jax_arrays.traits_of(live)
        return None if _holds_values(live) and not (own and self._same_start) else saved

    def _plan_jax(self, live: Any, kind: str, name: str, traits: jax_arrays.Traits, path: str, own: bool) -> Finish:
        """A first step may shard its results otherwise than its inputs, and the next must find them as they were."""
        meta = (self._targets.entries if kind == "array" else self._targets.metadata.declared)[name].meta
        is_example, is_own_doing = jax_arrays.is_example(live), own and self._same_start
        fits = is_example and jax_arrays.meta_of(live) == meta
        if is_example and own and not (fits or is_own_doing) and _holds_values(live):
            raise CheckpointError(
                f"{path} is {jax_arrays.meta_of(live)} in the job, but {meta} in the checkpoint; {FIX}."
            )
        sharding = jax_arrays.sharding_of(live) if fits else None
        if sharding is None or (is_own_doing and not jax_arrays.is_abstract(live)):
            has_left_mesh = is_own_doing and not traits.mesh and hasattr(sharding, "mesh")
            sharding = None if has_left_mesh else self._rebuilder.saved_sharding(traits) or sharding
        staged, make = self._rebuilder.stage(meta, sharding, traits, path)
        if kind == "array" and not isinstance(staged, Sharded):
            self._targets.use(staged, name, path)
        else:
            self._plan_declared(staged, kind, name, path)
        return make

    def _plan_node(self, node: pytrees.Node, saved: dict[Any, Any], path: str, own: bool) -> Finish:
        _check_same_names(node.children.keys() - saved.keys(), saved.keys() - node.children.keys(), path)
        plans = {key: self.plan(node.children[key], item, f"{path}.{key}", own) for key, item in saved.items()}
        return lambda: node.rebuild({key: plan() for key, plan in plans.items()})

    def _plan_declared(self, live: Any, kind: str, name: str, path: str) -> Finish:
        if kind == "array":
            self.parts.cut_from_whole(live, name, path)
        elif arrays.is_array(live):
            self.parts.use(self.parts.around(live, path), name)
        else:
            self.parts.use(live := live if isinstance(live, Sharded) else self.parts.as_saved(name), name)
        return _constant(live)

    def _plan_mapping(self, live: Any, kind: str, pairs: list[Any], path: str, own: bool) -> Finish:
        factory = values.FACTORIES.get(self._contents.classes.get(path, ""))
        if factory and not isinstance(live, MutableMapping):
            live = collections.defaultdict(factory)
        fits = isinstance(live, MutableMapping)
        saved = self._by_key(pairs)
        saved = self._for_this_rank(live, saved, path) if fits else saved
        children = self._plan_children(live, saved, path, own)
        if fits and own and not self._same_start:  # the script has gained a key since
            saved |= {key: live[key] for key in live if key not in saved}
        target = live if fits and own else _empty_like(live) if isinstance(live, dict) else _MAPPINGS[kind]()
        return lambda: _refill(target, children())

    def _for_this_rank(self, live: Mapping[Any, Any], saved: dict[Any, Any], path: str) -> dict[Any, Any]:
        """On another layout, as of a pipeline, a rank declares other arrays than the one whose shard it reads."""
        declared = [key for key, item in live.items() if isinstance(item, Sharded)]
        if declared and self.parts.is_resized:
            saved = {key: item for key, item in saved.items() if key in live or kind_of(item)[0] != "sharded"}
        saved |= {key: {"sharded": array_name(f"{path}.{key}")} for key in declared if key not in saved}
        return saved

    def _plan_sequence(self, live: Any, kind: str, content: Any, path: str, own: bool) -> Finish:
        children = self._plan_children(live, list(content[0] if kind == "deque" else content), path, own)

        def finish() -> Any:
            items = children()
            if own and isinstance(live, {"list": list, "set": set, "deque": collections.deque}.get(kind, ())):
                mutable: Any = live
                mutable.clear()
                (mutable.update if kind == "set" else mutable.extend)(items)
                return live
            if kind == "record":
                return live._make(items) if len(getattr(live, "_fields", ())) == len(items) > 0 else tuple(items)
            return collections.deque(items, content[1]) if kind == "deque" else SEQUENCES[kind](items)

        return finish

    def _plan_fields(self, live: Any, name: str, pairs: list[Any], *, path: str, own: bool) -> Finish:
        fits = _takes_fields(type(live))
        children = self._plan_children(live, saved := self._by_key(pairs), path, own)
        kind: Any = type(live) if fits else self._find_class(name, _takes_fields)
        is_tuple = values.is_named_tuple(kind)
        if is_tuple and list(saved) != list(range(len(kind._fields))):
            raise CheckpointError(f"{path} has other fields in the job than in the checkpoint; {FIX}.")

        def finish() -> Any:
            if is_tuple:
                return kind._make(children().values())
            target = live if fits and own else kind.__new__(kind)
            for field, value in children().items():
                object.__setattr__(target, field, value)  # it may be frozen
            return target

        return finish

    def _plan_children(self, live: Any, saved: dict[Any, Any] | list[Any], path: str, own: bool) -> Finish:
        """Replaces each node in `saved` by its value. Plain data needs no plan unless it goes into a live object."""
        if plain_data.is_flat(saved) and (live is None or plain_data.is_flat(live)):
            return _constant(saved)
        mutable = {key: item for key, item in values.children(live) if not _is_constant(item)}
        pending = {}
        for key, item in saved.items() if isinstance(saved, dict) else enumerate(saved):
            if key in mutable or (type(item) is dict and not _build_in(saved, key)):
                pending[key] = item
        before = {key: item for key, item in values.children(live) if key in pending} if pending else {}
        if own and not self._same_start and (held := {key for key, item in mutable.items() if _holds_state(item)}):
            stored = {key for key, item in pending.items() if kind_of(item)[0] == "array" and key not in before}
            _check_same_names(held - pending.keys(), stored, path)
        if factory := isinstance(live, collections.defaultdict) and live.default_factory:  # it knows what they are
            before |= {
                key: factory()
                for key, item in pending.items()
                if key not in before and kind_of(item)[0] in _NEED_AN_EXAMPLE
            }
        plans = {key: self.plan(before.get(key), item, f"{path}.{key}", own) for key, item in pending.items()}
        return lambda: _finished(saved, plans)

    def _plan_sparse(self, live: Any, content: list[Any], path: str) -> Finish:
        indices, numbers = (self.plan(None, part, path, own=False) for part in content[:2])

        def finish() -> Any:
            made = arrays.loaded_torch().sparse_coo_tensor(
                indices(), numbers(), content[2], is_coalesced=content[3], check_invariants=True
            )
            if arrays.is_tensor(live) and live.is_sparse and live.shape == made.shape:
                with arrays.loaded_torch().no_grad():
                    return live.copy_(made)
            return made

        return finish

    def _plan_stateful(self, live: Any, kind: str, saved: Any, path: str) -> Finish:
        stateful = as_stateful(live)
        if stateful and (kind, stateful.kind) == ("object", "optimizer") and not torch_class(live):
            kind = "optimizer"  # the first release stored Accelerate's as any other object
        if stateful is None or stateful.kind != kind:
            raise CheckpointError(
                f"{path} has a state_dict() of a {kind} in the checkpoint, but is a {type(live).__name__} now; {FIX}."
            )
        if (was := self._contents.classes.get(path)) and torch_class(live) not in (None, was):
            raise CheckpointError(f"{path} is of the class {torch_class(live)} in the job, but {was} was saved; {FIX}.")
        if kind == "generator" and not self._with_generators:
            return _constant(live)
        if kind == "module":
            state = self._plan_module(live, stateful, saved, path)
        elif kind == "optimizer":
            state = self._plan_optimizer(live, saved, path)
        elif isinstance(live, Outlined):
            if live.OUTLINE not in (items := self._content(saved)):
                raise CheckpointError(f"{path} was saved from another kind of object; {FIX}.")
            state = self.plan(
                live.example(self.plan(None, items[live.OUTLINE], path, own=False)()), saved, path, own=False
            )
            self.keeps_fresh_generators |= live.keeps_fresh_generators
        else:
            # Asking a loader for its state starts its workers, so we ask only if there is need.
            state = self.plan(
                stateful.state_dict() if self._needs_example(saved, path) else None, saved, path, own=False
            )

        def finish() -> Any:
            loaded = state()
            try:
                stateful.load_state_dict(loaded)
            except Exception as error:
                raise CheckpointError(f"{path} does not match the checkpoint; {FIX}. {error}") from error
            return live

        return finish

    def _needs_example(self, saved: Any, path: str) -> bool:
        notes = (note for inner, note in self._contents.classes.items() if inner.startswith(f"{path}."))
        if "jax" in sys.modules and any(map(jax_arrays.traits_in, notes)):
            return True
        for kind, content in descendants(saved):
            entry = self._targets.entries[content] if kind == "array" else None
            if kind in _NEED_AN_EXAMPLE or (entry and (entry.gpu or entry.dtensor or entry.sharding is not None)):
                return True
        return False

    def _plan_module(self, module: Any, stateful: Stateful, saved: Any, path: str) -> Finish:
        example, tensors, items = stateful.state_dict(), own_tensors(module), self._content(saved)
        if not self._same_start:
            _check_same_names(set(example) - set(items), set(items) - set(example), path)
        plans, replaced = {}, []
        for key, item in items.items():
            live, (kind, name) = example.get(key), kind_of(item)
            if getattr(live, "is_meta", False):
                raise CheckpointError(f"{path}.{key} is on the meta device; call to_empty() before the restore.")
            is_own = kind == "array" and key in tensors
            if is_own and (other := self._targets.taken_by(live)) not in (None, name):
                raise CheckpointError(f"{path}.{key} is tied to {other} in the job, but not in the checkpoint; {FIX}.")
            differs = is_own and arrays.is_array(live) and self._targets.difference(live, name)
            plans[key] = self.plan(tensors[key] if differs else live, item, f"{path}.{key}", own=bool(differs))
            if differs or key not in example:
                replaced.append(key)

        def finish() -> Any:
            state = _refill(_empty_like(example), _finished({}, plans))
            for key in replaced:  # a buffer that has grown, or that began as None
                owner, _, name = key.rpartition(".")
                holder = dict(unwrap(module).named_modules()).get(owner)
                if holder is not None and name in holder._buffers:
                    setattr(holder, name, state[key])
            return state

        return finish

    def _plan_optimizer(self, optimizer: Any, saved: Any, path: str) -> Finish:
        top = self._content(saved)
        groups = [self._content(group) for group in kind_of(top["param_groups"])[1]]
        counts = [len(kind_of(group["params"])[1]) for group in groups]
        if counts != (has := [len(group["params"]) for group in optimizer.param_groups]):
            raise CheckpointError(f"{path} has {has} parameters in the job, but {counts} in the checkpoint; {FIX}.")
        parameters, states = parameters_of(optimizer), {}
        for index, state in self._content(top["state"]).items():
            if index in parameters and kind_of(state)[0] in _MAPPINGS:
                states[index] = self._optimizer_state(optimizer, parameters[index], state, f"{path}.state.{index}")
        return self.plan({"state": states}, saved, path, own=False)

    def _optimizer_state(self, optimizer: Any, parameter: Any, saved: Any, path: str) -> dict[Any, Any]:
        """What there is, and what there would be after the first step."""
        names = {key: item["array"] for key, item in self._content(saved).items() if kind_of(item)[0] == "array"}
        state, targets = dict(optimizer.state.get(parameter, {})), self._targets
        was_sharded = any(targets.entries[name].dtensor for name in names.values())
        for key, name in names.items():
            entry = targets.entries[name]
            known = key in _SHAPED_AS_PARAMETER and torch_class(optimizer) and not arrays.is_lazy(parameter)
            if known and not (self._same_start or entry.layout) and entry.meta.shape != parameter.shape:
                raise CheckpointError(
                    f"{path}.{key} is {entry.meta} in the checkpoint, but its parameter {list(parameter.shape)}; {FIX}."
                )
            if not arrays.is_array(state.get(key)) or targets.difference(state[key], name):
                sharded = entry.dtensor if was_sharded else bool(entry.meta.shape)
                state[key] = targets.for_optimizer(name, parameter, sharded)
        return state

    def _content(self, mapping: Any) -> dict[Any, Any]:
        return self._by_key(kind_of(mapping)[1])

    def _by_key(self, pairs: list[Any]) -> dict[Any, Any]:
        return {self.plan(None, key, "a key", False)() if type(key) is dict else key: item for key, item in pairs}

    def _unpickle(self, text: str, path: str) -> Any:
        if not self._allow_pickle:
            raise CheckpointError(
                f"{path} was pickled, and unpickling can run any code; pass allow_pickle=True if you trust the folder."
            )
        try:
            return pickle.loads(base64.b64decode(text))
        except Exception as error:
            raise CheckpointError(f"{path} cannot be unpickled ({error!r}); {FIX}.") from error


def _constant(value: Any) -> Finish:
    return lambda: value


def _is_constant(live: Any) -> bool:
    return type(live) in values.PLAIN or (type(live) is tuple and values.PLAIN.issuperset(map(type, live)))


def _build_in(nodes: Any, key: Any) -> bool:
    """Replaces that node by its value, if it is plain data."""
    try:
        nodes[key] = plain_data.value_of(nodes[key], _BUILT_IN)
    except NotPlainError:
        return False
    return True


def _finished(container: Any, plans: dict[Any, Finish]) -> Any:
    for key, plan in plans.items():
        container[key] = plan()
    return container


def _refill(target: Any, restored: dict[Any, Any]) -> Any:
    target.clear()
    target.update(restored)
    return target


def _empty_like(example: Any) -> Any:
    """Keeps its type, a defaultdict's factory and a module's version notes."""
    empty = copy.copy(example)
    empty.clear()
    return empty


def _takes_fields(kind: type) -> bool:
    return values.has_fields(kind) or values.is_named_tuple(kind)


def _holds_values(live: Any) -> bool:
    is_array = arrays.is_array(live) or isinstance(live, Sharded) or jax_arrays.is_abstract(live)
    return is_array and 0 not in live.shape


def _holds_state(live: Any) -> bool:
    return type(live) not in values.PLAIN and any(_holds_values(each) or as_stateful(each) for _, each in walk(live))


def _check_same_names(only_live: set[Any], only_saved: set[Any], path: str) -> None:
    for names, where in ((only_live, "the job"), (only_saved, "the checkpoint")):
        if names:
            more = f" and {len(names) - 1} more are" if len(names) > 1 else " is"
            raise CheckpointError(f"{path}.{min(map(str, names))}{more} only in {where}; {FIX}.")
