"""Under manual optimization, one optimizer may still be accumulating gradients when another has stepped."""

from typing import Any

import torch

from slurmrecover.checkpoint.state import arrays


def read_gradients(module: Any) -> dict[str, Any]:
    """All of them, since only the script knows which it will zero."""
    parameters = () if module.automatic_optimization else module.named_parameters()
    return {name: arrays.local_part(each.grad) for name, each in parameters if each.grad is not None}


def write_gradients(module: Any, saved: dict[str, Any], is_resized: bool) -> None:
    for name, parameter in module.named_parameters():
        if name not in saved:
            continue
        if not arrays.is_sharded(parameter):
            parameter.grad = saved[name].to(parameter.device)
        elif not is_resized:  # or it is another part of the gradient
            parameter.grad = torch.zeros_like(parameter)
            arrays.local_part(parameter.grad).copy_(saved[name])
