"""A `jax.Array` as the parts that this process has, and back.

It cannot be written to, so a restore loads its parts on the host and makes a new one.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from slurmrecover.checkpoint.sharding.region import Region
from slurmrecover.checkpoint.sharding.spec import Box, Mesh
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.sharded import Part, Sharded, mesh_of
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.shard_format import TensorMeta

_PREFIX = "jax.Array"


class Traits(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an array is besides its values. Each decides which program `jit` compiles for it."""

    key: str = ""  # the generator of a typed PRNG key
    is_weak: bool = False
    mesh: str = ""  # a digest, since a list of its devices in every shard would grow as N²
    spec: tuple[str | tuple[str, ...] | None, ...] = ()
    memory: str | None = None


class _Slice(NamedTuple):
    """One of the different parts that this process has of an array."""

    region: Region
    device: Any  # one that has it
    replicas: Mesh | None


def _jax() -> Any:
    return sys.modules["jax"]


def is_abstract(value: Any) -> bool:
    """A `ShapeDtypeStruct`, which says what to restore and takes no memory."""
    return "jax" in sys.modules and isinstance(value, _jax().ShapeDtypeStruct)


def is_example(value: Any) -> bool:
    return arrays.is_jax(value) or is_abstract(value)


def _is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype)


def meta_of(example: Any) -> TensorMeta:
    """Of its stored values."""
    plain = _jax().eval_shape(_jax().random.key_data, example) if _is_key(example) else example
    return arrays.meta_of(np.empty((), plain.dtype)).with_shape(tuple(plain.shape))


def note_of(array: Any) -> str:
    """Its traits, as a shard keeps them."""
    key = str(_jax().random.key_impl(array)) if _is_key(array) else ""
    return _note(key, not key and array.weak_type, array.sharding)


@functools.lru_cache(1024)
def _note(key: str, is_weak: bool, sharding: Any) -> str:
    place = (_digest(sharding.mesh), tuple(sharding.spec), sharding.memory_kind) if hasattr(sharding, "spec") else ()
    return _PREFIX + msgspec.json.encode(Traits(key, is_weak, *place)).decode()


def traits_in(note: str) -> Traits | None:
    return msgspec.json.decode(note.removeprefix(_PREFIX), type=Traits) if note.startswith(_PREFIX) else None


@functools.lru_cache(16)
def _digest(mesh: Any) -> str:
    return xxhash.xxh3_64_hexdigest(f"{mesh.abstract_mesh} {[each.id for each in mesh.devices.flat]}".encode())


def local_values(array: Any, path: str) -> Any:
    """`Sharded` for an array that the job's devices share, and the array itself for one that is this process's own."""
    if array.is_deleted():
        raise CheckpointError(
            f"{path} was donated to a jitted function, and is deleted; "
            "put what the function returns back into the state."
        )
    if getattr(getattr(sharding := array.sharding, "spec", None), "unreduced", None):
        raise CheckpointError(f"{path} is an unreduced sum, which cannot be saved; reshard it first.")
    values = _jax().random.key_data(array) if _is_key(array) else array
    if not _is_shared(sharding):
        return values
    on_device = {shard.device: shard.data for shard in values.addressable_shards}
    parts = [Part(on_device[each.device], each.region, each.replicas) for each in _slices(sharding, values.shape)]
    return Sharded.of_parts(values.shape, parts) if parts else _nothing_of(meta_of(values))


def declared(value: Any) -> Sharded | None:
    """Its parts, if it is `Sharded` or a JAX array that is saved as such."""
    if arrays.is_jax(value) and _is_shared(value.sharding) and not value.is_deleted():
        value = local_values(value, "An array")
    return value if isinstance(value, Sharded) else None


def _nothing_of(meta: TensorMeta) -> Sharded:
    return Sharded(np.empty(0, meta.dtype), meta.shape)


def _is_shared(sharding: Any) -> bool:
    return not sharding.is_fully_addressable or (sharding.num_devices > 1 and _jax().process_count() == 1)


@functools.lru_cache(4096)
def _slices(sharding: Any, shape: tuple[int, ...]) -> list[_Slice]:
    holders: dict[Box, list[Any]] = defaultdict(list)
    for device, index in sharding.devices_indices_map(shape).items():
        holders[_box_of(index, shape)].append(device)
    return [
        _Slice(Region(box), own, mesh_of(tuple(each.process_index for each in devices)))
        for box, devices in holders.items()
        if (own := next((each for each in devices if each in sharding.addressable_devices), None))
    ]


def _box_of(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    return tuple(each.indices(size)[:2] for each, size in zip(index, shape, strict=True))


class Rebuilder:
    """Chooses each restored array's sharding, and makes the array."""

    def __init__(self) -> None:
        self._meshes: dict[str, Any] | None = None

    def saved_sharding(self, traits: Traits) -> Any:
        """None unless this run has the same mesh."""
        jax = _jax()
        if traits.mesh and self._meshes is None:
            meshes = {getattr(each.sharding, "mesh", None) for each in jax.live_arrays()} | {jax.sharding.get_mesh()}
            self._meshes = {_digest(each): each for each in meshes if each is not None and not each.empty}
        if (mesh := (self._meshes or {}).get(traits.mesh)) is None:
            return None
        return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*traits.spec), memory_kind=traits.memory)

    def stage(self, meta: TensorMeta, sharding: Any, traits: Traits, path: str) -> tuple[Any, Callable[[], Any]]:
        """What to load into, and the function that then makes the array. Without a sharding it is uncommitted."""
        jax = _jax()
        if jax.dtypes.canonicalize_dtype(meta.dtype) != np.dtype(meta.dtype):
            raise CheckpointError(f"{path} is {meta} in the checkpoint, which JAX would round; set jax_enable_x64.")
        if sharding is None or not _is_shared(sharding):
            staged = arrays.allocate(meta)
            return staged, lambda: _with_traits(jax.device_put(staged, sharding), traits)
        slices = _slices(sharding, meta.shape)
        parts = [Part(np.empty(each.region.shape, meta.dtype), each.region, each.replicas) for each in slices]
        by_box = {part.region.box: part.local for part in parts}

        def make() -> Any:
            indexes = sharding.addressable_devices_indices_map(meta.shape).items()
            places = {
                each: jax.sharding.SingleDeviceSharding(each, memory_kind=sharding.memory_kind) for each, _ in indexes
            }
            local = [jax.device_put(by_box[_box_of(index, meta.shape)], places[device]) for device, index in indexes]
            made = jax.make_array_from_single_device_arrays(meta.shape, sharding, local, dtype=np.dtype(meta.dtype))
            return _with_traits(made, traits)

        return Sharded.of_parts(meta.shape, parts) if parts else _nothing_of(meta), make


def sharding_of(example: Any) -> Any:
    """None for one that JAX may move wherever a computation needs it."""
    return example.sharding if is_abstract(example) or example.committed else None


def traits_of(example: Any) -> Traits:
    """Those that do not depend on where it lies."""
    return Traits(example.dtype._impl.name) if _is_key(example) else Traits(is_weak=example.weak_type)


def _with_traits(array: Any, traits: Traits) -> Any:
    jax = _jax()
    if traits.key:
        return jax.random.wrap_key_data(array, impl=traits.key)
    if traits.is_weak:  # which no public function sets
        return jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    return array
