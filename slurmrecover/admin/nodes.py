"""Which nodes are out of service, by Slurm's records alone, and what comes next for each."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from slurmrecover.config import schema
from slurmrecover.core import node_comment
from slurmrecover.core.model.slurm import (
    DOWN_BY_SLURM,
    EVACUATED_PREFIX,
    REASON_PREFIX,
    NodeGroup,
    Reservation,
    is_ours,
    maintenance_holds,
)
from slurmrecover.core.repair import reasons
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError
from slurmrecover.slurm.hostlist import compress, expand
from slurmrecover.system.text import counted, local_time, printable

Kind = Literal["repair", "quarantine", "maintenance", "slurm", "nhc", "admin"]
_NEXT: dict[Kind, str] = {
    "repair": "it is resumed automatically once it is verified",
    "quarantine": "see slurmrecover report, repair it, and run slurmrecover release",
    "maintenance": "run slurmrecover release when the work is done",
    "slurm": "inspect the node; whether Slurm resumes it depends on ReturnToService",
    "nhc": "NHC resumes it once its checks pass",
    "admin": "resume it with scontrol update State=RESUME",
}
_FOR_A_PERSON = ("quarantine", "slurm", "admin")
_REBOOT = "reboot it with scontrol reboot; it is then verified and resumed automatically"
_STILL_BUSY = "jobs are still on it (slurmrecover evacuate lists them); "
_LOOK_SECONDS = 2.0
_BUSY = {"allocated", "mixed", "completing"}


class OutNode(Struct, frozen=True):
    """A node that takes no new job."""

    node: str
    state: str  # down, not-responding, rebooting, draining, drained or reserved
    kind: Kind
    by: str
    reason: str
    since: float | None
    next: str
    needs_person: bool


async def list_out(slurm: SlurmCommands) -> list[OutNode]:
    """Those that wait for a person come first, and then the oldest."""
    groups, listed = await asyncio.gather(slurm.nodes(only_out=True), slurm.reservations())
    reserved = {each.node: each for each in _reserved(listed)}
    found = {each.node: each for group in groups for each in _out_of(group)}
    for node, each in reserved.items():
        if (out := found.setdefault(node, each)) is not each and each.reason.startswith(EVACUATED_PREFIX):
            then = f"{out.next}; but first, {each.next}"
            found[node] = replace(out, reason=f"{out.reason}; also {each.reason}", next=then)
    return sorted(found.values(), key=lambda each: (not each.needs_person, each.since or 0.0))


def reasons_of(settings: schema.Slurm) -> dict[str, str]:
    """Of the nodes that are out. Nothing if Slurm does not say at once."""
    with contextlib.suppress(SlurmError):
        found = asyncio.run(list_out(SlurmCommands(replace(settings, timeout=_LOOK_SECONDS))))
        return {each.node: each.reason for each in found}
    return {}


def _out_of(group: NodeGroup) -> Iterator[OutNode]:
    """Not one that only fails to respond, as each does for a moment after its resume."""
    if group.out_of_service:
        reason, since = printable(group.reason), group.since_wall
        kind, state = _kind(reason), _state(group)
        by = {"repair": "slurmrecover", "quarantine": "slurmrecover", "slurm": "Slurm", "nhc": "NHC"}.get(kind)
        then = _STILL_BUSY * (state == "draining" and kind == "maintenance") + _NEXT[kind]
        then = _REBOOT if kind == "quarantine" and reasons.awaits_reboot(reason) else then
        hidden = [] if reason.startswith(REASON_PREFIX) else node_comment.verdicts(group.comment)
        if hidden:
            reason, then = printable("; also ".join([reason, *hidden])), f"{_NEXT['quarantine']}; besides, {then}"
        facts = (state, kind, by or group.user, reason, since, then, kind in _FOR_A_PERSON or bool(hidden))
        yield from (OutNode(name, *facts) for name in group.names)


def _reserved(listed: Mapping[str, Reservation]) -> Iterator[OutNode]:
    """A node's own state shows such a reservation only after a while. A job's fence may have the same flag."""
    holds = {name: reason for name, _, reason in maintenance_holds(listed)}
    for name, each in listed.items():
        if name in holds:
            reason, then = holds[name], _NEXT["maintenance"]
        elif "MAINT" in each.flags and not is_ours(name) and each.starts_wall <= time.time() < each.ends_wall:
            reason, then = f"the reservation {printable(name)}", f"it returns at {local_time(each.ends_wall)}"
        else:
            continue
        for node in expand(each.node_list):
            yield OutNode(node, "reserved", "maintenance", "an admin", reason, each.starts_wall, then, False)


def _kind(reason: str) -> Kind:
    if reason.startswith(REASON_PREFIX):
        return "repair" if reasons.promises_return(reason) else "quarantine"
    if reason.startswith(EVACUATED_PREFIX):
        return "maintenance"
    return "slurm" if reason in DOWN_BY_SLURM else "nhc" if reason.startswith("NHC:") else "admin"


def _state(group: NodeGroup) -> str:
    if any(flag.startswith("reboot") for flag in group.flags):
        return "rebooting"
    if "down" in group.flags:
        return "down"
    if "not_responding" in group.flags:
        return "not-responding"
    return "draining" if group.flags & _BUSY else "drained"


def in_words(nodes: list[OutNode]) -> Iterator[str]:
    """Nodes that are out for the same reason share their lines."""
    alike: dict[tuple[str, str, str, str], list[OutNode]] = {}
    for each in nodes:
        alike.setdefault((each.state, each.by, each.reason, each.next), []).append(each)
    for (state, by, reason, then), group in alike.items():
        since = f" since {local_time(group[0].since)}" if group[0].since else ""
        yield f"{compress(sorted(each.node for each in group))}  {state}{since}, by {by}"
        yield f"  Why:  {reason}"
        yield f"  Next: {then}"
    waiting = sum(each.needs_person for each in nodes)
    planned = sum(each.kind == "maintenance" for each in nodes)
    summary = (
        f"\n{counted(len(nodes), 'node')} out of service: {planned:,} for maintenance, {waiting:,} waiting for an "
        "admin."
    )
    yield summary if nodes else "No node is out of service."
