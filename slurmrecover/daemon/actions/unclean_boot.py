"""Takes over a node that Slurm keeps down because it has rebooted by itself, where the site wants it back."""

import contextlib
from collections.abc import Callable

from slurmrecover.core.health import history
from slurmrecover.core.model.actions import Outcome, Result
from slurmrecover.core.model.events import Event, WentDown
from slurmrecover.core.model.slurm import DOWN_BY_SLURM
from slurmrecover.core.model.state import Incident
from slurmrecover.core.repair import reasons
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.waiting import looks, now
from slurmrecover.slurm.errors import SlurmError

_REGISTRATION_SECONDS = 15.0  # from the start of slurmd. Only a list of all nodes would tell when it has registered.


async def claim(context: Context, incident: Incident) -> Result:
    slurm, state = context.slurm, context.state()
    if not await _await_registration(context):
        return Result(Outcome.TIMEOUT, "its slurmd does not answer")
    for is_last_look in (False, True):
        if not (node := await slurm.node(context.node)).out_of_service:
            return Result(Outcome.ALREADY)
        if reasons.is_drain_of(incident, node):
            return Result(Outcome.DONE)
        if node.reason not in DOWN_BY_SLURM:
            return Result(Outcome.FOREIGN)
        if not is_last_look:
            await context.gate.require("return_rebooted", node.partitions)
            await context.gate.require("drain")
    if (times := history.unclean_boots(state, state.epoch + now())) > state.policy.reboots:
        return Result(Outcome.OVER_BUDGET, f"it has gone down {times} times, which is more than budgets.reboots")
    await slurm.drain(context.node, reasons.of(incident))
    return Result(Outcome.DONE)


async def ask_slurm(context: Context, dispatch: Callable[[Event], None]) -> None:
    """A node without a journal cannot tell by itself that it went down."""
    async for _ in looks(now() + context.config.repair.reboot_timeout, shortest=1.0):
        with contextlib.suppress(SlurmError):
            if await _await_registration(context):
                node = await context.slurm.node(context.node)
                dispatch(WentDown()) if node.out_of_service and node.reason in DOWN_BY_SLURM else None
            return


async def _await_registration(context: Context) -> bool:
    slurm = context.slurm
    # Until slurmd has registered, the controller may not know of the reboot.
    async for _ in looks(now() + context.config.repair.reboot_timeout, shortest=1.0):
        if await slurm.has_registered(context.node):
            break
    else:
        return False
    async for _ in looks(now() + _REGISTRATION_SECONDS, shortest=2.0, first=2.0):
        if (await slurm.node(context.node)).out_of_service:
            break
    return True
