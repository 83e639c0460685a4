"""Gives nodes back after a repair or an evacuation. Each one's own daemon verifies it, and resumes it."""

from collections.abc import Callable, Sequence

from slurmrecover.admin.cluster import events
from slurmrecover.admin.cluster.daemons import Daemons
from slurmrecover.admin.cluster.evacuate import known_groups
from slurmrecover.core.model.slurm import HELD_REASON, REASON_PREFIX, maintenance_hold
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.system.text import printable

_CHECKING = ("verifying", "testing", "resuming", "keeping-out")


async def release(
    slurm: SlurmCommands, daemons: Daemons, nodes: Sequence[str], say: Callable[[str, str], None]
) -> tuple[dict[str, wire.Status], dict[str, str]]:
    """Each node's status afterwards, and why any stays out."""
    groups = await known_groups(slurm, nodes) if list(nodes) != [daemons.here] else {}
    kept = await _lift_holds(slurm, nodes)
    told: set[str] = set()

    def tell(node: str, event: wire.JournalEvent) -> None:
        if event.code != "daemon.release-asked":
            told.add(node)
            say(node, event.text)

    statuses, problems = await events.begin_and_watch(
        daemons,
        [node for node in nodes if node not in kept],
        lambda daemon: daemon.ask(wire.Release(), wire.Status),
        tell,
        lambda status: any(incident.phase in _CHECKING for incident in status.incidents),
    )
    for node, status in statuses.items():
        if status.incidents:
            problems[node] = _why_out(status.incidents[0])
        elif node not in told:
            other = groups[node].reason if node in groups and groups[node].out_of_service else ""
            say(node, f"Nothing of slurmrecover's keeps {status.node} out." + (other and f" It stays out for: {other}"))
    return statuses, kept | problems


async def _lift_holds(slurm: SlurmCommands, nodes: Sequence[str]) -> dict[str, str]:
    """Of nodes that were out already when they were evacuated. Returns those that a fault still keeps out."""
    listed, kept = await slurm.reservations(), {}
    for name in (node for node in nodes if maintenance_hold(node) in listed):
        if not (node := await slurm.node(name)).out_of_service:  # so that it is verified like the others
            await slurm.drain(name, HELD_REASON)
        elif node.ours:
            fault = printable(node.reason.removeprefix(REASON_PREFIX))
            kept[name] = f"Its maintenance is over, but it stays out for {fault}. If that is repaired, run this again."
        await slurm.delete_reservation(maintenance_hold(name))
    return kept


def _why_out(incident: wire.IncidentStatus) -> str:
    if incident.verdict:
        return (
            f"It is not released: {incident.summary}; {incident.verdict}. Repair it or reboot it, and run this again."
        )
    return f"It is not released: the repair of {incident.summary} is {incident.phase}. See slurmrecover events."
