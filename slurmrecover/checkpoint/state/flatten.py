"""Takes a job's state apart into JSON and named arrays, without copying the arrays.

In the JSON, anything but a plain value is an object with one key, which names its kind. This runs at every
snapshot and for every tensor, so the common cases come first.
"""

import collections
import pickle
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from slurmrecover.checkpoint.sharding.metadata import DeclaredEntry
from slurmrecover.checkpoint.state import arrays, jax_arrays, limits, plain_data, pytrees, values
from slurmrecover.checkpoint.state.fingerprint import Fingerprint
from slurmrecover.checkpoint.state.sharded import Part, PerRank, Sharded
from slurmrecover.checkpoint.state.stateful import GlobalGenerators, as_stateful, torch_class
from slurmrecover.checkpoint.state.values import PLAIN
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.shard_format import OWN_PREFIX, STATE_NAME

_RESERVED = frozenset(("__metadata__", STATE_NAME))
_MAPPINGS: dict[type, str] = {dict: "dict", collections.OrderedDict: "ordered", collections.Counter: "counter"}
REPLACED, PYTREE = "replaced", "pytree"  # in place of a class's name


class FlatState:
    """A state as JSON, in `tree`, and as the job's own arrays by name, in `named`."""

    @limits.walking_state()
    def __init__(self, state: dict[Any, Any], fingerprint: Fingerprint, allow_pickle: bool) -> None:
        self.named: dict[str, Any] = {}
        self.keys: list[object] = []  # for each array, the state's key that it lies under
        self.signature: list[object] = []  # while this stays the same, so does the layout
        self.declared: dict[str, DeclaredEntry] = {}
        self.parts: dict[str, Part] = {}  # the arrays that are parts of those
        self.must_be_covered: list[str] = []  # the declared arrays whose parts have to make up the whole
        self.jax_arrays: list[Any] = []
        self.parameters: set[str] = set()  # the arrays that Flax trains
        self.modules: list[Any] = []
        self.optimizers: list[Any] = []
        self._classes: dict[str, str] = {}
        self._allow_pickle = allow_pickle
        self._by_address: dict[object, list[str]] = {}
        self._torch = arrays.loaded_torch()
        self._common = (self._torch.Tensor, self._torch.nn.Parameter) if self._torch else ()
        self._above: list[Any] = []  # the containers that the current value lies in
        self._containers = 0
        self._first_containers = fingerprint.containers
        self._jax_nodes: dict[int, object] = {}
        self._parameter_paths: set[str] = set()
        pairs = [[self._take(key, ""), self._take_entry(key, value)] for key, value in state.items()]
        generators = self._take_entry(f"{OWN_PREFIX}random", GlobalGenerators().state_dict())
        notes = {"start": fingerprint.digest, "parted": fingerprint.parted(state), "classes": self._classes}
        tree = {"state": pairs, "random": generators, "hyperparameters": fingerprint.hyperparameters, **notes}
        try:
            self.tree = plain_data.encode(tree)
        except ValueError:
            raise CheckpointError(
                "The state holds an integer with more digits than Python can parse; store it with int.to_bytes()."
            ) from None
        if len(self.tree) > limits.MAX_JSON_BYTES:
            raise CheckpointError(limits.TOO_MUCH_JSON)

    def encode_tree(self, baseline: msgspec.Struct) -> list[bytes | memoryview]:
        """In pieces, since the tree may be too large to copy lightly."""
        return [memoryview(self.tree)[:-1], b',"baseline":%s}' % msgspec.json.encode(baseline)]

    def _take_entry(self, key: object, value: Any) -> object:
        tree = self._take(value, str(key))
        self.keys += [key] * (len(self.named) - len(self.keys))
        return tree

    def _take(self, value: Any, path: str) -> object:
        kind = type(value)
        if kind in self._common and value.layout is self._torch.strided and (address := value.data_ptr()):
            if not (value.is_quantized or value.is_nested):
                return self._take_array(value, path, address, value.dtype)
        elif kind in PLAIN:
            return values.write_float(value) if kind is float else value
        if kind in _MAPPINGS or kind is list or kind is tuple:
            return self._take_container(value, path)
        if kind is Sharded:
            return self._take_declared(value, path)
        if kind is PerRank:
            return {"per rank": self._take(value.value, path)}
        if arrays.is_sharded(value) and arrays.is_array(value):
            local = arrays.local_part(value)
            layout = (value.dtype, local.shape, value.placements, id(value.device_mesh))
            return self._take_array(value, path, local.untyped_storage()._cdata, layout)
        if arrays.is_jax(value):
            return self._take_jax(value, path)
        if arrays.is_array(value):
            return self._take_array(value, path, id(value), value.dtype)
        if pytrees.is_node(value):
            return self._take_node(pytrees.split(value), path)
        return values.write_value(value) or self._take_rare(value, path)

    def _take_container(self, container: Any, path: str) -> object:
        """JAX's functions return new containers. Others may still use the first, so a restore must not refill it."""
        known, kind = len(self.jax_arrays), _MAPPINGS.get(type(container))
        content = self._take_pairs(container, path) if kind else self._take_items(container, path)
        if len(self.jax_arrays) > known and self._first_containers.get(path) not in (None, id(container)):
            self._classes[path] = REPLACED
        return {kind or type(container).__name__: content}

    def _take_node(self, node: pytrees.Node, path: str) -> object:
        self._classes[path] = PYTREE
        self._parameter_paths.update(f"{path}.{key}" for key in node.parameters)
        return {"mapping": self._take_pairs(node.children, path)}

    def _take_jax(self, array: Any, path: str) -> object:
        if id(array) not in self._jax_nodes:
            if isinstance(local := jax_arrays.local_values(array, path), Sharded):
                node = self._take_declared(local, path)
                names = [name for name, _ in self.declared[node["sharded"]].parts]
            else:
                node = self._take_array(local, path, id(local), local.dtype)
                names = [node["array"]]
            self._jax_nodes[id(array)] = node
            if path in self._parameter_paths or ".params." in f".{path}.":
                self.parameters.update(names)
        self._classes[path] = jax_arrays.note_of(array)
        self.jax_arrays.append(array)
        return self._jax_nodes[id(array)]

    def _take_pairs(self, mapping: Mapping[Any, Any], path: str) -> list[object]:
        take = self._take
        self._enter(mapping, path)
        pairs: list[object] = [
            (key if type(key) in (str, int) else self._take_key(key, path), take(item, f"{path}.{key}"))
            for key, item in mapping.items()
        ]
        self._above.pop()
        return pairs

    def _take_items(self, items: Any, path: str) -> list[object]:
        self._enter(items, path)
        if plain_data.are_nodes(items):
            taken = list(items)
        else:
            taken = [self._take(item, f"{path}.{index}") for index, item in enumerate(items)]
        self._above.pop()
        return taken

    def _enter(self, container: Any, path: str) -> None:
        self._above.append(container)
        self._containers += 1
        if self._containers + len(self.named) > limits.MAX_OBJECTS:
            raise CheckpointError(limits.TOO_MANY_OBJECTS)
        if len(self._above) > limits.MAX_DEPTH:
            top = path.partition(".")[0]
            if len(set(map(id, self._above))) < len(self._above):
                raise CheckpointError(f"{top} contains itself, so it cannot be saved; remove the circular reference.")
            raise CheckpointError(
                f"{top} is nested more than {limits.MAX_DEPTH} levels deep, so it cannot be saved; make it flatter."
            )

    def _take_key(self, key: object, path: str) -> object:
        known = len(self.named)
        tree = self._take(key, path)
        if len(self.named) > known or arrays.is_array(key) or as_stateful(key):
            raise CheckpointError(f"{path} has a {type(key).__name__} as a key, which cannot be saved; use its name.")
        return tree

    def _take_declared(self, value: Sharded, path: str) -> dict[str, str]:
        name, parts = array_name(path), []
        while name in self.declared:
            name += "'"
        for part in (each for each in value.parts if each.region.count):
            local, role = part.local, (part.replicas, part.is_spare)
            address = (local.data_ptr() if arrays.is_tensor(local) else id(local), role)
            stored = self._take_array(local, f"{name}{part.region}", address, (local.dtype, role))["array"]
            self.parts[stored] = part
            parts.append((stored, part.region))
        self.declared[name] = DeclaredEntry(value.meta, parts)
        if value.must_be_covered and parts:
            self.must_be_covered.append(name)
        self.signature.append((name, self.declared[name]))
        return {"sharded": name}

    def _take_array(self, array: Any, name: str, address: object, layout: object) -> dict[str, str]:
        named = self.named
        if address in self._by_address:
            for other in self._by_address[address]:
                if arrays.identity(named[other]) == arrays.identity(array) and _reads_alike(named[other], array):
                    return {"array": other}
        name = name if name.isascii() else array_name(name)
        while name in named or name in _RESERVED:
            name += "'"
        named[name] = array
        self._by_address.setdefault(address, []).append(name)
        self.signature.append((name, array.shape, layout, getattr(array, "is_cuda", None)))
        return {"array": name}

    def _take_rare(self, value: Any, path: str) -> object:
        if stateful := as_stateful(value):
            if stateful.kind in ("module", "optimizer"):
                (self.modules if stateful.kind == "module" else self.optimizers).append(value)
            if name := torch_class(value):
                self._classes[path] = name
            try:
                state = stateful.state_dict()
            except Exception as error:
                raise CheckpointError(
                    f"{path}.state_dict() failed with {error!r}; fix that, as the run cannot resume without it."
                ) from error
            return {stateful.kind: self._take(state, path)}
        if isinstance(value, Mapping):
            if type(value) is collections.defaultdict and value.default_factory in values.FACTORIES.values():
                self._classes[path] = getattr(value.default_factory, "__name__", "")
            return {"mapping": self._take_pairs(value, path)}
        if isinstance(value, collections.deque):
            return {"deque": [self._take_items(value, path), value.maxlen]}
        if values.is_named_tuple(type(value)):
            return {"fields": [values.class_name(type(value)), list(enumerate(self._take_items(value, path)))]}
        for name, sequence in plain_data.SEQUENCES.items():
            if isinstance(value, sequence):
                return {name: self._take_items(value, path)}
        if values.has_fields(type(value)):
            return {"fields": [values.class_name(type(value)), self._take_pairs(values.fields_of(value), path)]}
        if jax_arrays.is_abstract(value) or (arrays.is_tensor(value) and value.is_meta and not arrays.is_lazy(value)):
            raise CheckpointError(f"{path} has no values yet, so it cannot be saved; initialise it first.")
        if arrays.is_tensor(value):
            if arrays.is_lazy(value):
                return {"lazy": None}
            if value.is_sparse:
                parts = self._take_items((value._indices(), value._values()), path)
                return {"sparse": [*parts, list(value.shape), value.is_coalesced()]}
        return self._pickle(value, path)

    def _pickle(self, value: Any, path: str) -> object:
        if any(kind.__name__ == "DataLoader" for kind in type(value).__mro__):
            raise CheckpointError(
                f"{path} is a DataLoader, which cannot save its position; wrap it in slurmrecover.ResumableLoader."
            )
        detail = ""
        if arrays.is_tensor(value) or isinstance(value, np.ndarray):
            detail = f" ({value.dtype}, {getattr(value, 'layout', 'not plain numbers')})"
        what = f"{path} is of the type {type(value).__name__}{detail}, which cannot be saved"
        if not self._allow_pickle:
            raise CheckpointError(f"{what}; give it state_dict() and load_state_dict(), or pass allow_pickle=True.")
        try:
            return {"pickle": pickle.dumps(value, protocol=5)}
        except Exception as error:
            raise CheckpointError(
                f"{what} or pickled ({error}); give it state_dict() and load_state_dict()."
            ) from error


def array_name(path: str) -> str:
    """A safetensors header is UTF-8, and a key that is a file's name need not be."""
    return path.encode(errors="backslashreplace").decode()


def _reads_alike(one: Any, other: Any) -> bool:
    """Tensors over one memory can still differ, by a sign that is applied late or by how they are sharded."""
    traits = [arrays.is_tensor(t) and (t.is_conj(), t.is_neg(), getattr(t, "placements", None)) for t in (one, other)]
    return traits[0] == traits[1]
