import sys
from pathlib import Path

import click

from slurmrecover.admin import health_text
from slurmrecover.admin.health import ask
from slurmrecover.cli.output import config_option, json_option, print_json
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.system.text import printable

_cached_option = click.option(
    "--cached", is_flag=True, help="Use the daemon's last sample. For users other than root, this is always on."
)


@click.command()
@_cached_option
@click.option("--samples", type=click.IntRange(1), metavar="N", help="Print the last N samples instead, as JSON lines.")
@config_option
@json_option
def health(cached: bool, samples: int | None, config_file: Path | None, as_json: bool) -> None:
    """Show the health scores of this node and its GPUs, their causes, and what to do."""
    if samples:
        _print_samples(samples)
        return
    report = ask(config_file, afresh=not cached)
    print_json(report) if as_json else click.echo("\n".join(health_text.score_lines(report)))


def _print_samples(count: int) -> None:
    last = client.ask(wire.AskSamples(), wire.Samples).last
    after = max(0, last - count)
    while after < last:
        found = client.ask(wire.AskSamples(after, min(wire.MAX_SAMPLES, last - after)), wire.Samples)
        for sample in found.samples:
            print_json(sample)
        after = found.last if found.last > after else last


@click.command()
@_cached_option
@click.option("--drain", is_flag=True, help="Drain the node if a check fails, and resume it once the checks pass.")
@config_option
@json_option
def check(cached: bool, drain: bool, config_file: Path | None, as_json: bool) -> None:
    """Run the health checklist on this node. Exits with 1 if a check fails, but not for advice."""
    if drain and (cached or config_file):
        raise click.UsageError(
            "--drain makes the daemon run the checks with its own config; leave out --cached and --config."
        )
    has_no_daemon = False
    try:
        client.ask(wire.DrainIfFailing(), wire.Done, timeout=50) if drain else None
    except client.NoDaemonError:
        has_no_daemon = True
    report = ask(config_file, afresh=not (cached or drain))
    failures = sum(each.level == "failure" for each in report.findings)
    report.problems += ["The node is not drained, since no daemon answers."] * (has_no_daemon and failures > 0)
    if as_json:
        print_json(
            {"node": report.node, "passed": not failures, "findings": report.findings, "problems": report.problems}
        )
    else:
        verdict = {0: "passes", 1: "has one failure"}.get(failures, f"has {failures} failures")
        lines = [*health_text.check_lines(report.findings), "", *map(printable, report.problems)]
        click.echo("\n".join([*lines, f"Node {report.node} {verdict}."]))
    sys.exit(bool(failures))
