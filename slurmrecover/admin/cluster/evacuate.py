"""Empties nodes for maintenance. All are drained at once, and then each job is moved by one of its own daemons."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from slurmrecover.admin.cluster import events
from slurmrecover.admin.cluster.daemons import Daemon, Daemons
from slurmrecover.core.model.slurm import EVACUATED_PREFIX, JobRecord, NodeGroup, maintenance_hold
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError
from slurmrecover.slurm.hostlist import compress, expand
from slurmrecover.system.text import counted, local_time, printable

_HOLD_MINUTES = 365 * 24 * 60
_MAX_ASKED = 4  # of a job's nodes. A launcher's spare has no rank that could save.
_AND = " + "
_MAX_LOOKS = 8  # at the controller at once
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
    needs: str = ""  # the evacuated nodes that it has asked for by name


class Evacuated(Struct):
    """What `evacuate` shows."""

    drained: list[str]
    out_already: dict[str, str]  # with the reason, which stays
    jobs: list[JobMove]
    busy: list[str]  # the nodes that still have jobs


@dataclass
class Evacuation:
    slurm: SlurmCommands
    daemons: Daemons
    nodes: Sequence[str]
    reason: str
    is_dry: bool
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._wanted, self._turn = set(self.nodes), asyncio.Semaphore(_MAX_LOOKS)

    async def run(self, waits: bool) -> Evacuated:
        try:
            drained, others = await self._take_out(await known_groups(self.slurm, self.nodes))
        except SlurmError as error:
            raise SlurmError(f"{error} evacuate needs root or a Slurm admin, and a running slurmctld.") from None
        found = {job.whole: (job, end) for job, end in await self.slurm.ends_of_jobs_on(self.nodes)}
        moves = await asyncio.gather(*(self._move(*each) for each in found.values()))
        return Evacuated(drained, others, moves, await self._busy(waits) if found else [])

    async def _take_out(self, groups: dict[str, NodeGroup]) -> tuple[list[str], dict[str, str]]:
        """Another evacuation's reason is added to, since its work may not be over."""
        by_reason, others = dict[str, list[str]](), dict[str, str]()
        for node, group in groups.items():
            earlier = group.reason if group.out_of_service else ""
            if earlier and not earlier.startswith(EVACUATED_PREFIX):
                others[node] = printable(earlier)
            else:
                texts = [*filter(None, earlier.removeprefix(EVACUATED_PREFIX).strip().split(_AND)), self.reason]
                by_reason.setdefault(f"{EVACUATED_PREFIX} {_AND.join(dict.fromkeys(texts))}", []).append(node)
        for reason, nodes in by_reason.items():
            # Slurm ignores a reason that a node has already, but a release under way must see a new drain.
            repeated = [node for node in nodes if groups[node].reason == reason]
            for names, text in ((repeated, f"{reason}."), (nodes, reason)):
                if names and not self.is_dry:
                    await self.slurm.drain(compress(names), text)
            self.say(f"{'Would drain' if self.is_dry else 'Drained'} {compress(nodes)} ({printable(reason)}).")
        for node, reason in others.items():
            if not self.is_dry:
                await self.slurm.reserve(maintenance_hold(node, self.reason), (node,), _HOLD_MINUTES, True)
            self.say(
                f"{node} is already out of service ({reason}). That reason is kept, and a maintenance reservation "
                "also keeps jobs off it."
            )
        return [node for node in groups if node not in others], others

    async def _move(self, job: JobRecord, end: float | None) -> JobMove:
        own = expand(job.node_list)
        here = [node for node in own if node in self._wanted] or [self.nodes[0]]
        move = JobMove(job.whole, job.user, printable(job.name, 80), compress(here), "stays", ends=end)
        reply = await self._ask_any([here[0], *own], job, here[0]) if job.running else wire.EvacuateReply("ending")
        if isinstance(reply, SlurmRecoverError):
            move = await self._look(job, replace(move, outcome="unreached", why=str(reply).rstrip(".")))
        else:
            move = replace(move, why=reply.why, needs=compress(it for it in reply.required if it in self._wanted))
            would_move = reply.outlook == "moving" and self.is_dry
            move = replace(move, outcome="would-move", ends=None) if would_move else await self._look(job, move)
        self.say(in_words(move))
        return move

    async def _ask_any(self, nodes: list[str], job: JobRecord, node: str) -> wire.EvacuateReply | SlurmRecoverError:
        """The last answer, or else the first error."""
        request, replies, errors = wire.Evacuate(job.id, node, self.reason, self.is_dry), [], []
        for each in [*dict.fromkeys(nodes)][:_MAX_ASKED]:
            reply = await self.daemons.on(each, lambda daemon: self._ask(daemon, request, job.whole))
            if isinstance(reply, SlurmRecoverError):
                errors.append(SlurmRecoverError(f"Could not reach the daemon on {each}. {reply}"))
            elif reply.outlook != "cannot-save":
                return reply
            else:
                replies.append(reply)
        return replies[-1] if replies else errors[0]

    async def _ask(self, daemon: Daemon, request: wire.Evacuate, name: str) -> wire.EvacuateReply:
        seen, clock = await events.last_id(daemon), asyncio.get_running_loop().time
        reply, told = await daemon.ask(request, wire.EvacuateReply), list[str]()
        begins_by = clock() + _SETTLE_SECONDS

        def is_busy(status: wire.Status) -> bool:
            phases = [each.phase for each in status.recoveries if each.job == request.job]
            return any(each not in _HANDED_BACK for each in phases) or not (told or clock() > begins_by)

        if reply.outlook == "moving" and not self.is_dry:
            self.say(f"Asked job {name} to save; it will then be moved.")
            await events.watch(daemon, seen, lambda _, event: told.append(event.text), is_busy, request.job)
            reply.why = printable(told[-1]).rstrip(".") if told else "its move has not started yet"
        return reply

    async def _look(self, before: JobRecord, move: JobMove) -> JobMove:
        """Slurm has the last word on where it is."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + _SETTLE_SECONDS
        async with self._turn:
            while (job := await self.slurm.state_of(before)) and job.queued and clock() < deadline:
                await asyncio.sleep(0.5)
        if job and job.running and job.restarts == before.restarts:
            return move
        move = replace(move, why="", ends=None)
        if job is None or job.restarts == before.restarts:
            return replace(move, outcome="ended")
        return replace(move, outcome="moved", now_on=job.node_list) if job.running else replace(move, outcome="queued")

    async def _busy(self, waits: bool) -> list[str]:
        pause, known = 1.0, list[str]()
        while True:
            jobs = [job for job, _ in await self.slurm.ends_of_jobs_on(self.nodes)]
            used = {node for job in jobs for node in expand(job.node_list)}
            if not (busy := [node for node in self.nodes if node in used]) or not waits or self.is_dry:
                return busy
            if busy != known:
                self.say(f"Waiting for {counted(len(jobs), 'job')} on {compress(known := busy)}.")
            await asyncio.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE))


async def known_groups(slurm: SlurmCommands, nodes: Sequence[str]) -> dict[str, NodeGroup]:
    """Nothing is changed if any name is wrong."""
    groups = {name: group for group in await slurm.nodes() for name in group.names}
    if unknown := [node for node in nodes if node not in groups]:
        raise SlurmRecoverError(f"Slurm knows no node {compress(unknown)[:200]}; sinfo lists their names.")
    return {node: groups[node] for node in nodes}


def in_words(move: JobMove) -> str:
    ends = f"It ends by {local_time(move.ends)}." if move.ends else "It has no time limit."
    what = {
        "moved": f"was requeued, and now runs on {move.now_on}.",
        "queued": "was requeued, and waits in the queue for nodes.",
        "ended": "has ended, or is ending.",
        "would-move": "would save, and be moved.",
    }.get(move.outcome, f"stays on {move.nodes}: {move.why}. {ends}")
    is_pinned = move.needs and move.outcome in ("queued", "would-move")
    needs = f" It has asked for {move.needs} by name, so it cannot run until that is released." if is_pinned else ""
    return f"Job {move.job} ({move.user}, {move.name}) {what}{needs}"
