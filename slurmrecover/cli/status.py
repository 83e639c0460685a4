import time

import click

from slurmrecover.admin.cluster import pause
from slurmrecover.admin.nodes import reasons_of
from slurmrecover.cli import targets
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.config.loader import slurm_settings
from slurmrecover.protocol import daemon as wire
from slurmrecover.system.text import printable


@click.command()
@targets.nodes_argument
@json_option
def status(nodes: list[str], as_json: bool) -> None:
    """Show the state of each GPU, and any repairs and recoveries in progress.

    NODELIST defaults to this node. For several nodes, it prints one line for each, and its open faults.
    """
    found, errors = targets.on_each(nodes, lambda daemon: daemon.ask(wire.AskStatus(), wire.Status))
    acting = [each for each in found.values() if each.mode != "observe"]
    for each in acting if acting and pause.is_on() else ():  # an idle daemon does not ask Slurm
        each.mode = "paused"
        each.problems.append("The whole cluster is paused; end that with: slurmrecover resume --cluster")
    width = max(map(len, ["NODE", *nodes]))
    if nodes[1:] and found and not as_json:
        click.echo(f"{'NODE':<{width}}  {'MODE':<8} {'VERSION':<8} {'GPUS OK':<8} JOBS")
    out = reasons_of(slurm_settings()) if nodes and found and not as_json else {}
    for each in found.values():
        each.problems += [f"Out of service: {out[each.node]}"] if each.node in out else []
        print_json(each) if as_json else _print_row(each, width) if nodes[1:] else _print_whole(each)
    targets.fail_for(nodes, errors)


def _print_row(found: wire.Status, width: int) -> None:
    well = f"{sum(each.condition == 'no open fault' for each in found.gpus)}/{len(found.gpus)}"
    jobs = " ".join(map(str, sorted({job for each in found.gpus for job in each.jobs}))) or "-"
    click.echo(f"{found.node:<{width}}  {found.mode:<8} {found.version:<8} {well:<8} {jobs}")
    blind = [f"{each.name} is NOT WATCHED: {each.detail}" for each in found.sources if not each.watching]
    for line in (*found.problems, *blind, *map(_incident, found.incidents), *map(_recovery, found.recoveries)):
        click.echo(f"  {printable(line)}")


def _print_whole(found: wire.Status) -> None:
    click.echo(f"Node {found.node}, mode {found.mode}")
    for problem in found.problems:
        click.echo(f"  {problem}")
    for source in found.sources:
        click.echo(f"  {source.name:<11} {'watching' if source.watching else 'NOT WATCHING'}: {source.detail}")
    click.echo(f"\n{'GPU':<5} {'PCI':<11} {'MODEL':<26} {'CONDITION':<15} JOBS")
    for each in found.gpus:
        indexes, jobs = sorted(each.gpu.indexes()), " ".join(map(str, each.jobs)) or "-"
        index = f"{indexes[0]}-{indexes[-1]}" if len(indexes) > 1 else indexes[0] if indexes else "-"
        ends = each.probation_ends and time.strftime(
            "  on probation until %b %e %H:%M", time.localtime(each.probation_ends)
        )
        click.echo(f"{index:<5} {each.gpu.pci:<11} {each.gpu.model:<26} {each.condition:<15} {jobs}{ends or ''}")
    for incident in found.incidents:
        click.echo(f"\n{printable(_incident(incident))}")
        if incident.phase == "kept-out":
            click.echo("  slurmrecover report has the evidence. After the repair, run: slurmrecover release")
    for recovery in found.recoveries:
        click.echo(_recovery(recovery))
    if found.is_testing:
        click.echo("\nThe GPUs are being tested.")


def _incident(incident: wire.IncidentStatus) -> str:
    verdict = f"; {incident.verdict}" if incident.verdict else ""
    return f"Incident {incident.id} ({incident.phase}): {incident.summary}{verdict}."


def _recovery(recovery: wire.RecoveryStatus) -> str:
    return f"Recovering job {recovery.job}: {recovery.phase}"
