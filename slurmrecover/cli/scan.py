import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click
from msgspec.structs import replace

from slurmrecover.admin.scan import files, report
from slurmrecover.admin.scan.findings import Finding
from slurmrecover.admin.scan.scanner import Scanner
from slurmrecover.cli.output import config_option, json_option
from slurmrecover.config import loader, schema
from slurmrecover.system import json_codec
from slurmrecover.system.text import printable

_BIG_BYTES = 10_000_000

atexit.register(gc.freeze)  # the last search for garbage takes as long as several megabytes of log


@click.command()
@click.argument("names", metavar="FILE|FOLDER|-...", nargs=-1)
@config_option
@json_option
def scan(names: tuple[str, ...], config_file: Path | None, as_json: bool) -> None:
    """Find faults in saved kernel logs, and show what the daemon would have done.

    It reads dmesg, syslog, journalctl and nvidia-bug-report output, compressed or not, and changes nothing. Without
    --config, it uses this machine's config as if it had `mode: act`.
    """
    if not names and sys.stdin.isatty():
        raise click.UsageError("Give a log, such as /var/log/kern.log, or pipe one in: dmesg | slurmrecover scan -")
    settings = loader.load(config_file) if config_file else replace(loader.load_if_readable(), mode=schema.Mode.ACT)
    summary = report.Summary()
    failures: list[str] = []
    scanner = Scanner(settings, _warn, (lambda host, story: None) if as_json else summary.add)

    def show(findings: Iterable[Finding]) -> None:
        for finding in findings:
            summary.from_user_space += not finding.stories
            if as_json:
                sys.stdout.buffer.write(json_codec.encode(report.record(finding)) + b"\n")

    logs = files.list_files(names or (files.STANDARD_INPUT,), failures.append)
    with _progress([name for name, _ in logs]) as advance:
        for name, is_named in logs:
            before = scanner.kernel_logs
            try:
                show(scanner.read(name, files.host_of(name) if len(logs) > 1 else "", advance))
            except files.UnreadableError as error:
                is_stray = isinstance(error, files.ForeignFormatError) and not is_named
                (_warn if is_stray else failures.append)(str(error))
                continue
            if is_named and len(logs) > 1 and scanner.kernel_logs == before:
                _warn(f"{name} has no kernel lines.")
    show(scanner.end())
    if scanner.kernel_logs and not as_json:
        click.echo("\n".join(summary.text(scanner.lines, scanner.left_out)))
    elif not scanner.kernel_logs and (scanner.lines or not failures):
        click.echo(
            f"No kernel lines were found in {scanner.lines:,} lines, so this says nothing about the hardware. "
            "Scan the output of dmesg or journalctl -k, /var/log/kern.log or /var/log/messages.",
            err=as_json,
        )
    if failures:
        raise click.ClickException("\n".join(map(printable, failures)))


def _warn(text: str) -> None:
    click.echo(f"Warning: {printable(text)}", file=sys.stderr)


@contextlib.contextmanager
def _progress(names: list[str]) -> Iterator[Callable[[int], None]]:
    total = None if files.STANDARD_INPUT in names else sum(map(os.path.getsize, filter(os.path.isfile, names)))
    if not sys.stderr.isatty() or (total is not None and total < _BIG_BYTES):
        yield lambda size: None
        return
    from rich import console, progress  # only now, since it takes longer to load than a small log to read

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)
