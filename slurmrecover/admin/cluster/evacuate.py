"""Empties nodes for maintenance. All are drained at once, and then each job is moved by one of its own daemons."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from slurmrecover.admin.cluster import events
from slurmrecover.admin.cluster.daemons import Daemon, Daemons
from slurmrecover.core.model.slurm import EVACUATED_PREFIX, JobRecord, NodeGroup, maintenance_hold
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.hostlist import compress, expand
from slurmrecover.system.text import counted, local_time, printable

_HOLD_MINUTES = 365 * 24 * 60
_MAX_ASKED = 4  # of a job's nodes. A launcher's spare has no rank that could save.
_HANDED_BACK = ("starting", "shunning")  # phases of a recovery in which the job may wait long for nodes
_SETTLE_SECONDS = 5.0  # for the daemon to begin, and for the scheduler's next pass
_LONGEST_PAUSE = 30.0


class JobMove(Struct, frozen=True):
    """What has become of a job on the evacuated nodes."""

    job: str
    user: str
    name: str
    nodes: str  # of those that are evacuated
    outcome: Literal["moved", "queued", "ended", "would-move", "stays", "unreached"]
    why: str = ""  # it stays
    ends: float | None = None  # at the latest, if it stays and has a time limit
    now_on: str = ""


class Evacuated(Struct):
    """What `evacuate` shows."""

    drained: list[str]
    out_already: dict[str, str]  # with the reason, which stays
    jobs: list[JobMove]
    is_empty: bool


@dataclass
class Evacuation:
    slurm: SlurmCommands
    daemons: Daemons
    nodes: Sequence[str]
    reason: str
    is_dry: bool
    say: Callable[[str], None]
    _moves: dict[str, JobMove] = field(default_factory=dict)

    async def run(self, waits: bool) -> Evacuated:
        groups = await known_groups(self.slurm, self.nodes)
        others = {
            node: printable(it.reason)
            for node, it in groups.items()
            if it.out_of_service and not it.reason.startswith(EVACUATED_PREFIX)
        }
        drained = [node for node in self.nodes if node not in others]
        await self._take_out(drained, others)
        found = {job.whole: (job, user, end) for job, user, end in await self.slurm.ends_of_jobs_on(self.nodes)}
        await asyncio.gather(*(self._move(*each) for each in found.values()))
        is_empty = not found or await self._is_empty(math.inf if waits else 0.0)
        return Evacuated(drained, others, [self._moves[job] for job in found], is_empty)

    async def _take_out(self, drained: list[str], others: dict[str, str]) -> None:
        if drained and not self.is_dry:
            await self.slurm.drain(compress(drained), f"{EVACUATED_PREFIX} {self.reason}")
        if drained:
            self.say(f"{'Would drain' if self.is_dry else 'Drained'} {compress(drained)}.")
        for node, reason in others.items():
            if not self.is_dry:
                await self.slurm.reserve(maintenance_hold(node), (node,), _HOLD_MINUTES, as_maintenance=True)
            self.say(f"{node} is out already ({reason}). That reason stays, and a reservation keeps jobs off it too.")

    async def _move(self, job: JobRecord, user: str, end: float | None) -> None:
        own, wanted = expand(job.node_list), set(self.nodes)
        here = [node for node in own if node in wanted] or [self.nodes[0]]
        move = JobMove(job.whole, user, printable(job.name, 80), compress(here), "ended")
        request = wire.Evacuate(job.id, here[0], self.reason, self.is_dry)
        replies: list[wire.EvacuateReply | SlurmRecoverError] = []
        for node in [*dict.fromkeys([here[0], *own])][:_MAX_ASKED] if job.running else ():
            replies.append(reply := await self.daemons.on(node, lambda daemon: self._ask(daemon, request)))
            if isinstance(reply, wire.EvacuateReply) and reply.outlook != "cannot-save":
                break
        answered = [each for each in replies if isinstance(each, wire.EvacuateReply)]
        if self.is_dry and answered and answered[-1].outlook == "moving":
            move = replace(move, outcome="would-move")
        elif answered or not replies:
            why = answered[-1].why if answered else ""
            move = await self._look(
                job, replace(move, why=why), was_moved=bool(answered) and answered[-1].outlook == "moving"
            )
        else:
            move = await self._look(job, replace(move, why=f"{here[0]}: {replies[0]}".rstrip(".")), was_moved=False)
            move = replace(move, outcome="unreached") if move.outcome == "stays" else move
        self._moves[job.whole] = move = replace(move, ends=end if move.outcome in ("stays", "unreached") else None)
        self.say(in_words(move))

    async def _ask(self, daemon: Daemon, request: wire.Evacuate) -> wire.EvacuateReply:
        seen, clock = await events.last_id(daemon), asyncio.get_running_loop().time
        reply, told = await daemon.ask(request, wire.EvacuateReply), list[str]()
        begins_by = clock() + _SETTLE_SECONDS

        def is_busy(status: wire.Status) -> bool:
            phases = [each.phase for each in status.recoveries if each.job == request.job]
            return any(each not in _HANDED_BACK for each in phases) or not (told or clock() > begins_by)

        if reply.outlook == "moving" and not self.is_dry:
            self.say(f"Job {request.job} is asked to save, and is then moved.")
            await events.watch(daemon, seen, lambda _, event: told.append(event.text), is_busy, request.job)
            reply.why = printable(told[-1]).rstrip(".") if told else "its move has not begun yet"
        return reply

    async def _look(self, before: JobRecord, move: JobMove, was_moved: bool) -> JobMove:
        """Slurm has the last word on where it is."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + _SETTLE_SECONDS * was_moved
        while (job := await self.slurm.state_of(before)) and job.queued and clock() < deadline:
            await asyncio.sleep(0.5)
        if job is None or not (job.running or job.queued or job.restarts > before.restarts):
            return replace(move, outcome="ended", why="")
        if job.restarts == before.restarts:
            return replace(move, outcome="stays")
        return replace(move, outcome="moved" if job.running else "queued", why="", now_on=job.node_list * job.running)

    async def _is_empty(self, patience: float) -> bool:
        pause, known = 1.0, set[str]()
        while left := {job.whole for job, _, _ in await self.slurm.ends_of_jobs_on(self.nodes)}:
            if not patience or self.is_dry:
                return False
            if left != known:
                self.say(f"Waiting for {counted(len(known := left), 'job')} to leave.")
            await asyncio.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE))
        return True


async def known_groups(slurm: SlurmCommands, nodes: Sequence[str]) -> dict[str, NodeGroup]:
    """Nothing is changed if any name is wrong."""
    groups = {name: group for group in await slurm.nodes() for name in group.names}
    if unknown := [node for node in nodes if node not in groups]:
        raise SlurmRecoverError(f"Slurm knows no node {compress(unknown)[:200]}; sinfo lists their names.")
    return {node: groups[node] for node in nodes}


def in_words(move: JobMove) -> str:
    ends = f"It ends by {local_time(move.ends)}." if move.ends else "It has no time limit."
    what = {
        "moved": f"has saved, and now runs on {move.now_on}.",
        "queued": "has saved, and waits in the queue for nodes.",
        "ended": "has ended, or is ending.",
        "would-move": "would save, and be moved.",
    }.get(move.outcome, f"stays on {move.nodes}: {move.why}. {ends}")
    return f"Job {move.job} ({move.user}, {move.name}) {what}"
