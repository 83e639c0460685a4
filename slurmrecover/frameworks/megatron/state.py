"""The entries of a Checkpointer's state for a Megatron Core job."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import random

from slurmrecover.checkpoint.state.sharded import Outlined, PerRank
from slurmrecover.errors import CheckpointError
from slurmrecover.frameworks.megatron import tensors
from slurmrecover.frameworks.megatron.optimizer import OptimizerState
from slurmrecover.frameworks.megatron.tensors import REST, Declared, Expanded
from slurmrecover.system.text import warn


def megatron_state(model: Any, optimizer: Any = None, scheduler: Any = None) -> dict[str, Any]:
    """The state for a `Checkpointer`, with the keys "model", "optim", "scheduler" and "rng". All ranks call it.

    Args:
        model: A module with `sharded_state_dict()`, wrapped or not, or the list of a pipeline's chunks.
        optimizer: One of Megatron's, or one of PyTorch's.
        scheduler: An `OptimizerParamScheduler`, or any other with a `state_dict()`.
    """
    if not parallel_state.model_parallel_is_initialized():
        raise CheckpointError("Megatron has no process groups yet; call initialize_model_parallel() first.")
    state: dict[str, Any] = {"model": (chunks := _ModelState(model if isinstance(model, list | tuple) else [model]))}
    if optimizer is not None:
        state["optim"] = OptimizerState(optimizer, chunks.leaves, chunks.replicas)
    if scheduler is not None:
        state["scheduler"] = _SchedulerState(scheduler) if hasattr(scheduler, "num_steps") else scheduler
    return state | {"rng": _TrackerState()}


class _ModelState(Outlined):
    """Goes through each chunk's `sharded_state_dict()` and `load_state_dict()`, as Megatron's checkpoints do."""

    def __init__(self, chunks: Any) -> None:
        self._wrapped, self._chunks = list(chunks), [_unwrapped(each) for each in chunks]
        self.leaves = [leaf for leaf in tensors.leaves(self._sharded()) if tensors.is_sharded_tensor(leaf)]
        places = (tensors.place_of(piece) for leaf in self.leaves for piece in tensors.pieces_of(leaf))
        self.replicas = tensors.find_replicas(places)
        self._loading: list[Any] = []

    def _sharded(self) -> list[Any]:
        return [chunk.sharded_state_dict() for chunk in self._chunks]

    def _expand(self) -> tuple[list[Any], Declared]:
        declared = Declared()

        def expand(leaf: Any) -> Any:
            if not tensors.is_sharded_tensor(leaf):
                return leaf
            for piece in (expanded := Expanded(leaf)).pieces:
                place = tensors.place_of(piece)
                if place not in seen:  # two chunks on one rank can both have the embedding
                    declared.add(piece, piece.data, replicas=self.replicas[place])
                seen.setdefault(place, piece)
                piece.data = seen[place].data
            return expanded

        seen: dict[tensors.Place, Any] = {}
        return tensors.map_leaves(expand, self._sharded()), declared

    def state_dict(self) -> dict[str, Any]:
        for chunk in self._wrapped:
            # Otherwise the other ranks' last updates arrive only in the next forward pass.
            if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
                chunk.start_param_sync(force_sync=True)
        tree, declared = self._expand()
        rest = {"objects": tensors.objects_in(tree), "common": [*filter(_is_common, tensors.leaves(tree))]}
        return {**declared, self.OUTLINE: None, REST: PerRank(rest)}

    def example(self, outline: None) -> dict[str, Any]:
        self._loading, declared = self._expand()
        return dict(declared)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        tree, self._loading, rest = self._loading, [], state[REST].value
        if len(common := rest["common"]) != sum(map(_is_common, tensors.leaves(tree))):
            raise ValueError(
                "Its values that are not sharded cannot be loaded on another rank; use the layout that saved it."
            )

        def value_of(leaf: Any) -> Any:
            if isinstance(leaf, Expanded):
                return leaf.value()
            return tensors.restored_object(leaf, rest["objects"]) if tensors.is_object(leaf) else common.pop(0)

        for chunk, loaded in zip(self._chunks, tensors.map_leaves(value_of, tree), strict=True):
            chunk.load_state_dict(loaded)


def _is_common(leaf: Any) -> bool:
    return not (isinstance(leaf, Expanded) or tensors.is_object(leaf))


def _unwrapped(chunk: Any) -> Any:
    if "FullySharded" in type(chunk).__name__:
        raise CheckpointError("Megatron's FSDP is not supported; use its DDP, or keep Megatron's own checkpoints.")
    if isinstance(getattr(chunk, "module", None), torch.nn.Module):
        return _unwrapped(chunk.module)
    if not hasattr(chunk, "sharded_state_dict"):
        raise CheckpointError(f"A {type(chunk).__name__} has no sharded_state_dict(); put it into the state itself.")
    return chunk


class _SchedulerState:
    """An `OptimizerParamScheduler` adds the saved count of steps to its own."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self.state_dict = scheduler, scheduler.state_dict

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scheduler.num_steps = 0
        self._scheduler.load_state_dict(state)


class _TrackerState(Outlined):
    """The generators of tensor-parallel regions. Which ranks must share a state depends on the layout."""

    def state_dict(self) -> dict[str, Any]:
        states = random.get_cuda_rng_tracker().get_states()
        plain = {name: each.get_state() if isinstance(each, torch.Generator) else each for name, each in states.items()}
        return {self.OUTLINE: PerRank(_layout()), "states": PerRank(plain)}

    def example(self, outline: PerRank) -> dict[str, Any]:
        self.keeps_fresh_generators = outline.value != _layout()
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.keeps_fresh_generators:
            if dist.get_rank() == 0:
                warn("Megatron's layout has changed, so the random generators start from the script's seed")
            return
        tracker, saved = random.get_cuda_rng_tracker(), state["states"].value
        for name, generator in tracker.get_states().items():
            if isinstance(generator, torch.Generator):  # a CUDA graph holds on to it
                saved[name] = generator.set_state(saved[name])
        tracker.set_states(saved)


def _layout() -> list[int]:
    kinds = ("tensor_model_parallel", "pipeline_model_parallel", "context_parallel", "expert_model_parallel")
    return [dist.get_world_size(), *(getattr(parallel_state, f"get_{kind}_world_size")() for kind in kinds)]
