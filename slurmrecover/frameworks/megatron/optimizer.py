"""An optimizer's state, cut as the model's parameters are.

Megatron's formats for its distributed optimizer either gather the state on one rank or cannot go to another
tensor-parallel size. So each rank's stretch of a parameter is declared where it lies, and nothing moves.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor

from slurmrecover.checkpoint.state.sharded import Outlined, PerRank
from slurmrecover.checkpoint.state.stateful import load_optimizer, parameters_of
from slurmrecover.errors import CheckpointError
from slurmrecover.frameworks.megatron import tensors
from slurmrecover.frameworks.megatron.tensors import REST, Declared, Expanded, Place

_MAIN = "fp32_param"
_GROUP_NAMES = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")
_OUT_OF_REACH = ("use_precision_aware_optimizer", "optimizer_cpu_offload", "overlap_param_gather_with_optimizer_step")
_KEEP_OWN = "or keep Megatron's own checkpoints"


class _Stretch(NamedTuple):
    """What a distributed optimizer's rank has of one ShardedTensor."""

    piece: Any
    within: slice  # of the optimizer's flat tensor
    start: int  # in the piece
    is_spare: bool


class _Parameter(NamedTuple):
    """A tensor that the optimizer updates: the model's own, its copy in fp32, or a flat stretch of either."""

    main: Any
    name: str  # alike on any layout
    leaf: Any  # of the model's sharded state dict
    stretches: list[_Stretch] | None

    @property
    def is_copy(self) -> bool:
        return bool(self.main.dtype != self.leaf.data.dtype)


class OptimizerState(Outlined):
    """One of Megatron's optimizers, or one of PyTorch's over a Megatron model."""

    def __init__(self, optimizer: Any, leaves: list[Any], replicas: dict[Place, tuple[int, ...]]) -> None:
        self._wrappers = list(_unchained(optimizer))
        by_tensor = {id(leaf.data): leaf for leaf in leaves}
        self._parameters = [list(_parameters_of(each, by_tensor)) for each in self._wrappers]
        self._replicas = replicas
        self._loading: dict[int, dict[str, Any]] = {}  # by the identity of a main tensor: its state to be

    def state_dict(self) -> dict[str, Any]:
        declared, outline = Declared(), []
        for wrapper, parameters in zip(self._wrappers, self._parameters, strict=True):
            outline.append(kinds := dict[str, Any]())
            for parameter in parameters:
                state = _inner(wrapper).state.get(parameter.main, {})
                kinds[parameter.name] = {kind: _describe(parameter, kind, value) for kind, value in state.items()}
                shaped = {kind: value for kind, value in state.items() if _is_shaped(parameter, value)}
                self._declare(declared, parameter, shaped)
        rest = [{"groups": _settings_of(each), "scaler": _scaler_state(each)} for each in self._wrappers]
        return {**declared, self.OUTLINE: PerRank([_shortened(each) for each in outline]), REST: PerRank(rest)}

    def _declare(self, declared: Declared, parameter: _Parameter, state: dict[str, Any]) -> dict[str, Any]:
        """Returns the state, with those tensors `Expanded` that a factory may have copied."""
        found = {**state, _MAIN: parameter.main.detach()} if parameter.is_copy else dict(state)
        for kind, tensor in found.items():
            if parameter.stretches is None:
                found[kind] = Expanded(make_sharded_optimizer_tensor(parameter.leaf, tensor, kind))
                for piece in found[kind].pieces:
                    place = (piece.key.removeprefix(f"{kind}."), tuple(piece.global_offset))
                    declared.add(piece, piece.data, replicas=self._replicas[place])
            for piece, within, start, is_spare in parameter.stretches or ():
                extent = tensors.extent_of(piece)
                declared.add(piece, tensor[within], prefix=f"{kind}.", is_spare=is_spare, start=start, extent=extent)
        return found

    def example(self, outline: PerRank) -> dict[str, Any]:
        """With the tensors that the optimizer would make at its first step."""
        if len(outline.value) != len(self._wrappers):
            raise CheckpointError("The checkpoint has a different ChainedOptimizer; build it as it was saved.")
        declared = Declared()
        for wrapper, parameters, saved in zip(self._wrappers, self._parameters, outline.value, strict=True):
            for parameter in parameters:
                has, kinds = _inner(wrapper).state.get(parameter.main, {}), _kinds_of(parameter, saved)
                state = {kind: _make(parameter, has.get(kind), *described) for kind, described in kinds.items()}
                shaped = {kind: value for kind, value in state.items() if _is_shaped(parameter, value)}
                self._loading[id(parameter.main)] = state | self._declare(declared, parameter, shaped)
        return dict(declared)

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        loaded, self._loading = self._loading, {}
        for wrapper, rest in zip(self._wrappers, state[REST].value, strict=True):
            inner, states = _inner(wrapper), {}
            for index, main in parameters_of(inner).items():
                found = loaded.pop(id(main), {})
                found = {kind: each.value() if isinstance(each, Expanded) else each for kind, each in found.items()}
                if _MAIN in found:
                    main.copy_(found.pop(_MAIN))
                if found:
                    states[index] = found
            load_optimizer(inner, {"state": states, "param_groups": _groups_for(inner, rest["groups"])})
            if (rest["scaler"] is None) != (_scaler_state(wrapper) is None):
                raise ValueError("Only one of the job and the checkpoint has a loss scale.")
            if rest["scaler"] is not None:
                wrapper.grad_scaler.load_state_dict(rest["scaler"])


def _unchained(optimizer: Any) -> Iterator[Any]:
    config = getattr(optimizer, "config", None)
    if setting := next((name for name in _OUT_OF_REACH if getattr(config, name, False)), None):
        raise CheckpointError(f"With {setting}, the optimizer's state cannot be saved; turn it off, {_KEEP_OWN}.")
    if type(optimizer).__name__ == "LayerWiseDistributedOptimizer":
        raise CheckpointError(f"A layer-wise optimizer is not supported; use the distributed optimizer, {_KEEP_OWN}.")
    if hasattr(optimizer, "chained_optimizers"):
        for each in optimizer.chained_optimizers:
            yield from _unchained(each)
    elif _inner(optimizer) is not None:  # which it is on a rank with nothing to train
        yield optimizer


def _inner(wrapper: Any) -> Any:
    return wrapper if isinstance(wrapper, torch.optim.Optimizer) else wrapper.optimizer


def _parameters_of(wrapper: Any, leaves: dict[int, Any]) -> Iterator[_Parameter]:
    is_distributed = hasattr(wrapper, "gbuf_ranges")
    if is_distributed:
        models = [*wrapper.model_float16_groups, *wrapper.model_fp32_groups]
        mains = [*wrapper.shard_fp32_from_float16_groups, *wrapper.shard_fp32_groups]
    else:
        models, mains = getattr(wrapper, "float16_groups", []), getattr(wrapper, "fp32_from_float16_groups", [])
    owners = {id(main): model for pair in zip(mains, models, strict=True) for main, model in zip(*pair, strict=True)}
    for main in parameters_of(_inner(wrapper)).values():
        if (leaf := leaves.get(id(model := owners.get(id(main), main)))) is None:
            raise CheckpointError(
                f"The optimizer has a parameter of shape {list(model.shape)} that the model's sharded_state_dict() "
                "lacks; pass every chunk of the model."
            )
        pieces = tensors.pieces_of(leaf)
        name = f"{pieces[0].key}{list(pieces[0].global_offset[: pieces[0].prepend_axis_num])}"
        yield _Parameter(main, name, leaf, list(_stretches_of(wrapper, model, pieces)) if is_distributed else None)


def _stretches_of(wrapper: Any, model: Any, pieces: list[Any]) -> Iterator[_Stretch]:
    own = wrapper._get_model_param_range_map(model)["param"]
    for piece in pieces:
        data = piece.data
        if not data.is_contiguous() or data.untyped_storage().data_ptr() != model.untyped_storage().data_ptr():
            raise CheckpointError(
                f"{piece.key} is saved in a different order than it has in memory, so its distributed optimizer "
                f"shard cannot be located; turn use_distributed_optimizer off, {_KEEP_OWN}."
            )
        first = data.storage_offset() - model.storage_offset()
        start, end = max(first, own.start), min(first + data.numel(), own.end)
        # The last of a replica's numbers is the data-parallel rank, and those have different stretches.
        is_spare = bool(wrapper.distributed_optimizer_instance_id or any(piece.replica_id[:-1]))
        if start < end:
            yield _Stretch(piece, slice(start - own.start, end - own.start), start - first, is_spare)


def _is_shaped(parameter: _Parameter, value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim > 0 and value.shape == parameter.main.shape


def _describe(parameter: _Parameter, kind: str, value: Any) -> tuple[Any, Any]:
    """A tensor's type, and the value of what is only one number, such as a count of steps."""
    if not torch.is_tensor(value):
        return None, value
    if value.ndim and not _is_shaped(parameter, value):
        raise CheckpointError(
            f"The optimizer's {kind} of {parameter.name} has another shape than that parameter, so its sharding is "
            f"unknown; use an optimizer such as Adam or SGD, {_KEEP_OWN}."
        )
    return value.dtype, None if value.ndim else value.item()


def _make(parameter: _Parameter, existing: Any, dtype: Any, number: Any) -> Any:
    if dtype is None or number is not None:
        return number if dtype is None else torch.tensor(number, dtype=dtype)
    fits = _is_shaped(parameter, existing) and existing.dtype == dtype
    return existing if fits else torch.empty_like(parameter.main.detach(), dtype=dtype)


def _shortened(kinds: dict[str, Any]) -> dict[str, Any]:
    """Nearly always, all parameters have the same."""
    first: Any = next(iter(kinds.values()), {})
    return {"all": first} if all(each == first for each in kinds.values()) else {"each": kinds}


def _kinds_of(parameter: _Parameter, saved: dict[str, Any]) -> Any:
    if "all" in saved:
        return saved["all"]
    if parameter.name not in saved["each"]:
        raise CheckpointError(
            f"The optimizer's parameters have made different numbers of steps, so {parameter.name} cannot be loaded "
            "on another rank; use the layout that saved it."
        )
    return saved["each"][parameter.name]


def _settings_of(wrapper: Any) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in _inner(wrapper).param_groups]


def _scaler_state(wrapper: Any) -> Any:
    return scaler.state_dict() if (scaler := getattr(wrapper, "grad_scaler", None)) else None


def _groups_for(inner: Any, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A fused optimizer counts its steps by group, but not in a group that was empty on the rank that saved."""
    groups = inner.state_dict()["param_groups"]
    has, had = ([[group.get(name) for name in _GROUP_NAMES] for group in each] for each in (groups, saved))
    if has != had:
        raise ValueError(f"Its parameter groups are {has}, but were {had}.")
    steps = next(({"step": group["step"]} for group in saved if "step" in group), {})
    return [steps | settings | {"params": group["params"]} for group, settings in zip(groups, saved, strict=True)]
