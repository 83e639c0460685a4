"""Gives nodes back after a repair or an evacuation. Each one's own daemon verifies it, and resumes it."""

from collections.abc import Callable, Sequence

from slurmrecover.admin.cluster import events
from slurmrecover.admin.cluster.daemons import Daemons
from slurmrecover.admin.cluster.evacuate import known_groups
from slurmrecover.core.model.slurm import maintenance_holds
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.commands import SlurmCommands

_BY_HAND = "If that is resolved, run slurmrecover verify, and then scontrol update State=RESUME"
_CHECKING = ("verifying", "testing", "resuming", "keeping-out")


async def release(
    slurm: SlurmCommands, daemons: Daemons, nodes: Sequence[str], is_named: bool, say: Callable[[str, str], None]
) -> tuple[dict[str, wire.Status], dict[str, str]]:
    """Each node's status afterwards, and why any stays out."""
    if is_named:
        await known_groups(slurm, nodes)
    held, told, is_many = await _lift_holds(slurm, nodes), set[str](), len(nodes) > 1

    def tell(node: str, event: wire.JournalEvent) -> None:
        if event.code not in ("daemon.release-asked", "alert.stays-out"):  # the error gives each verdict
            told.add(node)
            say(node, event.text)

    statuses, problems = await events.begin_and_watch(
        daemons,
        nodes,
        lambda daemon: daemon.ask(wire.Release(daemon.node in held, is_many), wire.Status),
        tell,
        lambda status: any(incident.phase in _CHECKING for incident in status.incidents),
    )
    for node, status in statuses.items():
        if status.incidents:
            problems[node] = _why_out(status.node, status.incidents)
        elif node not in told:
            say(node, f"slurmrecover is not keeping {status.node} out of service.")
    for group in await slurm.nodes(only_out=True) if is_named else ():
        for node in statuses.keys() & group.names:
            problems.setdefault(
                node, f"It stays out of service, because slurmrecover did not drain it ({group.reason}). {_BY_HAND}"
            )
    return statuses, problems


async def _lift_holds(slurm: SlurmCommands, nodes: Sequence[str]) -> set[str]:
    """Of nodes that were out already when they were evacuated. Returns those nodes."""
    wanted = set(nodes)
    holds = [each for each in maintenance_holds(await slurm.reservations()) if each[1] in wanted]
    for name, node, reason in holds:
        if not (await slurm.node(node)).out_of_service:  # so that it is verified like the others
            await slurm.drain(node, reason)
        await slurm.delete_reservation(name)
    return {node for _, node, _ in holds}


def _why_out(node: str, incidents: Sequence[wire.IncidentStatus]) -> str:
    incident = incidents[0]
    if verdicts := {each.verdict: f"{each.summary}; {each.verdict}" for each in reversed(incidents) if each.verdict}:
        then = f"Once that is repaired: slurmrecover release {node}"
        return f"It is not released: {'. Also, '.join(reversed(verdicts.values()))}. {then}"
    then = (
        "The repair continues once the mode and the config allow it"
        if incident.phase == "withheld"
        else "It will be resumed automatically"
    )
    return f"It is not released yet: its repair is {incident.phase} ({incident.summary}). {then}."
