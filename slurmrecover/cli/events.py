import asyncio
import contextlib
import time
from datetime import datetime
from functools import partial

import click
import msgspec

from slurmrecover.admin.cluster import events as journals
from slurmrecover.cli import targets
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.config.loader import slurm_settings
from slurmrecover.core.model.options import parse_duration
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.system import event_loop
from slurmrecover.system.text import local_time, printable


def _moment(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float:
    if text is None:
        return 0.0
    with contextlib.suppress(ValueError):
        return time.time() - parse_duration(text.removesuffix("ago")) if not text.isdigit() else _refuse(text)
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip().replace("Z", "+00:00")).timestamp()
    return _refuse(text)


def _refuse(text: str) -> float:
    raise click.BadParameter(
        f"{text[:50]!r} is not a time; write one like 90m, 2h, 7d, 2026-03-01 or '2026-03-01 14:30'."
    )


def _job(_context: click.Context, _parameter: click.Parameter, name: str | None) -> int | None:
    """Journals know an array's task by its own id."""
    if name is None or (name.isdecimal() and len(name) < 11):
        return name if name is None else int(name)
    is_task = name.replace("_", "", 1).replace("+", "", 1).isdecimal()
    if not (job := asyncio.run(SlurmCommands(slurm_settings()).job(name)) if is_task else None):
        raise click.BadParameter(f"Slurm has no job {name[:50]!r}; give its number, which sacct shows as JobIDRaw.")
    return job.id


@click.command()
@targets.nodes_argument
@click.option(
    "-n", "--last", type=click.IntRange(1, wire.MAX_EVENTS), help="Show at most this many events.  [default: 100]"
)
@click.option(
    "--since",
    metavar="TIME",
    callback=_moment,
    help="Show events since this time, such as 2h, 7d or '2026-03-01 14:30'.",
)
@click.option("--job", metavar="JOB", callback=_job, help="Show only events about this job.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events as they happen.")
@json_option
def events(nodes: list[str], last: int | None, since: float, job: int | None, follow: bool, as_json: bool) -> None:
    """Show the log of faults and the daemon's actions, oldest first.

    NODELIST defaults to this node.
    """
    if follow and len(nodes) > journals.MAX_FOLLOWED:
        raise click.UsageError(
            f"At most {journals.MAX_FOLLOWED} nodes can be followed at once; for more, use the webhook."
        )
    wanted = wire.AskEvents(limit=last or (wire.MAX_EVENTS if since else 100), since=since, job=job)
    began, tell = time.time(), partial(_print, max(map(len, nodes), default=0), as_json)
    found, errors = targets.on_each(nodes, lambda daemon: journals.read(daemon, wanted))
    merged = [(node, event) for node, each in found.items() for event in each]
    if len(found) > 1:  # one journal's own order holds even if its clock has jumped
        merged.sort(key=lambda each: each[1].at)
    if since and not last and len(merged) >= wire.MAX_EVENTS:
        click.echo(f"These are only the last {wire.MAX_EVENTS:,}; choose a later time, or fewer nodes.", err=True)
    for node, event in merged[-wanted.limit :]:
        tell(node, event)
    if follow and found:
        seen = dict.fromkeys(errors, began) | {node: each[-1].at if each else since for node, each in found.items()}
        with contextlib.suppress(KeyboardInterrupt):
            event_loop.run(_follow(seen, wanted, tell))
        return
    if found and not merged and not as_json:
        click.echo(
            "No event matches."
            if since or job
            else f"No events are recorded on {'these nodes' if nodes[1:] else 'this node'}."
        )
    targets.fail_for(nodes, errors)


async def _follow(seen: dict[str, float], wanted: wire.AskEvents, tell: journals.Tell) -> None:
    daemons, complain = targets.daemons(), partial(click.echo, err=True)
    await asyncio.gather(*(journals.follow(daemons, node, wanted, at, tell, complain) for node, at in seen.items()))


def _print(width: int, as_json: bool, node: str, event: wire.JournalEvent) -> None:
    if as_json:
        print_json({**msgspec.to_builtins(event), "node": node})
    else:
        incident = f"incident {event.incident}" if event.incident else ""
        click.echo(
            f"{local_time(event.at)}  {f'{node:<{width}}  ' * bool(width)}{incident:<12} {printable(event.text)}"
        )
