"""A DeepSpeed engine's state: this rank's part of what `save_checkpoint` would write. DeepSpeed's own code loads it.

An engine's `state_dict()` is only its module's. Under ZeRO the weights that count lie in the optimizer.
"""

import gc
import sys
import weakref
from typing import Any

from slurmrecover.checkpoint.state.sharded import Sharded
from slurmrecover.errors import CheckpointError

_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_CONSTANT = ("param_slice_mappings", "universal_checkpoint_info")  # only for DeepSpeed's converters
_parts: weakref.WeakSet[Any] = weakref.WeakSet()


def is_engine(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ()))


def is_saved_with_engine(value: object) -> bool:
    return bool(_parts) and hasattr(value, "param_groups") and value in _parts


def check_state(values: list[Any]) -> None:
    """Refuses a state that would resume an engine wrongly. Notes which optimizers an engine in it stands for."""
    if not ((comm := sys.modules.get("deepspeed.comm")) and comm.is_initialized()):
        return
    held = {id(each) for each in values}
    for engine in filter(is_engine, values):
        if engine.zero_nvme_offload_optimizer() or getattr(engine.optimizer, "params_in_nvme_and_cpu", False):
            raise CheckpointError(
                "A snapshot cannot include state that DeepSpeed offloads to NVMe; offload to the CPU."
            )
        if engine.zero_elastic_checkpoint() or engine.zero_quantized_nontrainable_weights():
            raise CheckpointError(
                "A snapshot cannot hold DeepSpeed's elastic_checkpoint or zero_quantized_nontrainable_weights; "
                "turn that off."
            )
        _parts.update(_optimizers(engine))
    kind = sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine
    for engine in (each for each in gc.get_objects() if issubclass(type(each), kind) and id(each) not in held):
        is_in_part = held & {
            id(each) for each in (vars(engine).get("module"), *_optimizers(engine)) if each is not None
        }
        if is_in_part and len(_optimizers(engine)) > 1:
            raise CheckpointError(
                "The state holds a part of a DeepSpeed engine, whose optimizer has weights of its own; "
                'put the engine itself into the state, as {"model": engine}.'
            )


def _optimizers(engine: Any) -> set[Any]:
    return {vars(engine).get(name) for name in ("optimizer", "basic_optimizer")} - {None}


def is_between_steps(engine: Any) -> bool:
    """Whether it holds no gradients that a later step would use."""
    if (is_at_boundary := engine._is_gradient_accumulation_boundary) is not None:  # the script counts for itself
        return bool(is_at_boundary or not engine.micro_steps)
    return bool(engine.micro_steps % engine.gradient_accumulation_steps() == 0)


def read_state(engine: Any) -> dict[str, Any]:
    if not is_between_steps(engine):
        raise CheckpointError(
            "DeepSpeed is accumulating gradients, which no snapshot holds; run all micro-batches of a step within it"
        )
    return {
        "module": _weights(engine),
        "optimizer": _optimizer_state(engine.optimizer) if hasattr(engine.optimizer, "state_dict") else None,
        "others": {name: each.state_dict() for name, each in _others(engine).items()},
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "zero_stage": int(engine.zero_optimization_stage()),
    }


def write_state(engine: Any, state: dict[str, Any]) -> None:
    if state["zero_stage"] != (stage := int(engine.zero_optimization_stage())):
        raise CheckpointError(f"It was saved under ZeRO stage {state['zero_stage']}, and this is stage {stage}.")
    optimizer = engine.optimizer
    if engine._optimizer_has_ckpt_event_prologue():
        optimizer.checkpoint_event_prologue()
    _load_weights(engine, state["module"])
    if state["optimizer"] is not None:
        _load_optimizer(optimizer, state["optimizer"])
    if engine._optimizer_has_ckpt_event_epilogue():
        optimizer.checkpoint_event_epilogue()
    for name, each in _others(engine).items():
        each.load_state_dict(state["others"][name])
    vars(engine).update(state["counters"])


def _weights(engine: Any) -> dict[str, Any]:
    """Each parameter says how the ranks share it, unless the model itself is split between them."""
    weights, parameters = engine.module.state_dict(), dict(engine.module.named_parameters(remove_duplicate=False))
    distributed = sys.modules["deepspeed.comm"]
    ranks, shared = range(distributed.get_world_size()), dict[int, Any]()
    is_split = engine.has_moe_layers or engine.seq_dp_world_size != len(ranks)

    def declare(parameter: Any) -> Any:
        if (local := getattr(parameter, "ds_tensor", None)) is None:
            return parameter.detach() if is_split else Sharded(parameter.detach(), parameter.shape, replicas=ranks)
        if is_split or distributed.get_world_size(parameter.ds_process_group) != len(ranks):
            return local
        start = distributed.get_rank() * len(local)
        return Sharded(local[: max(0, parameter.ds_numel - start)], parameter.ds_shape, start=start)

    for name in filter(parameters.__contains__, list(weights)):
        weights[name] = shared.setdefault(id(parameters[name]), declare(parameters[name]))
    return dict(weights)


def _load_weights(engine: Any, saved: dict[str, Any]) -> None:
    """Not by the module's `load_state_dict()` alone, since under ZeRO-3 that would want whole parameters."""
    weights, parameters = _weights(engine), dict(engine.module.named_parameters(remove_duplicate=False))
    if different := sorted(weights.keys() ^ saved.keys()):
        raise CheckpointError(f"{different[0]} is only in the {'job' if different[0] in weights else 'checkpoint'}.")
    engine.module.load_state_dict({name: each for name, each in saved.items() if name not in parameters}, strict=False)
    for name in weights.keys() & parameters.keys():
        ours, theirs = (each.local if isinstance(each, Sharded) else each for each in (weights[name], saved[name]))
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise CheckpointError(f"{name} has another shape or type in the checkpoint.")
        ours.copy_(theirs)  # which costs nothing if it was restored in place


def _optimizer_state(optimizer: Any) -> dict[str, Any]:
    state = {key: value for key, value in optimizer.state_dict().items() if key not in _CONSTANT}
    return state | ({"loss_scaler": dict(vars(state["loss_scaler"]))} if "loss_scaler" in state else {})


def _load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    if "loss_scaler" in state:
        vars(optimizer.loss_scaler).update(state["loss_scaler"])
        state = state | {"loss_scaler": optimizer.loss_scaler}
    if not hasattr(optimizer, "dp_process_group"):
        optimizer.load_state_dict(state)
        return
    distributed, group = sys.modules["deepspeed.comm"], optimizer.dp_process_group
    by_rank = [
        state if rank == distributed.get_rank(group) else None for rank in range(distributed.get_world_size(group))
    ]
    optimizer.load_state_dict(by_rank, load_optimizer_states=True, load_from_fp32_weights=True)


def _others(engine: Any) -> dict[str, Any]:
    has_curriculum = engine.training_dataloader is not None and engine.curriculum_learning_enabled()
    found = {
        "lr_scheduler": engine.lr_scheduler,
        "data_sampler": engine.training_dataloader.data_sampler if has_curriculum else None,
        "random_ltd": engine.random_ltd_scheduler if engine.random_ltd_enabled() else None,
    }
    return {name: each for name, each in found.items() if each is not None}
