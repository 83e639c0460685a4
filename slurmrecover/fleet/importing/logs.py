"""The incidents in old kernel logs that a daemon would have acted on."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from msgspec.structs import replace

from slurmrecover.admin.scan import files
from slurmrecover.admin.scan.findings import Finding, SeenFault
from slurmrecover.admin.scan.replay import Story
from slurmrecover.admin.scan.scanner import Scanner
from slurmrecover.config import loader, schema
from slurmrecover.core import facts
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet.importing import dates
from slurmrecover.fleet.importing.past import Options
from slurmrecover.fleet.store.imports import PastFault
from slurmrecover.fleet.store.schema import DAY
from slurmrecover.system.text import printable


def read(names: Sequence[str], options: Options, warn: Callable[[str], None]) -> list[PastFault]:
    first_lines: dict[int, SeenFault] = {}
    past: list[PastFault] = []
    ended: list[Story] = []
    scanner = Scanner(
        replace(loader.load_if_readable(), mode=schema.Mode.ACT), warn, lambda _, story: ended.append(story)
    )

    def findings() -> Iterator[Finding]:
        for name in names:
            before = scanner.kernel_logs
            yield from scanner.read(
                name, options.node or (files.host_of(name) if len(names) > 1 else ""), lambda _: None
            )
            if scanner.kernel_logs == before:
                warn(f"{name} has no kernel lines.")
        yield from scanner.end()

    def settle() -> None:
        for story in ended:
            if (first := first_lines.pop(id(story), None)) and story.incident.is_a_failure:
                past.append(_fault(story, first, options))
        ended.clear()

    for finding in findings():
        for story in finding.stories:
            first_lines.setdefault(id(story), finding.seen)
        settle()
    settle()
    if not scanner.kernel_logs:
        raise SlurmRecoverError(
            f"{names[0]} is not a kernel log, a trace, or a CSV with the headings node and start (or host and date)."
        )
    return past


def _fault(story: Story, first: SeenFault, options: Options) -> PastFault:
    place, host = f"{first.file}, line {first.line.number}", printable(first.host.name, 255)
    if not host or host.startswith(files.UNNAMED):
        raise SlurmRecoverError(f"{place} names no host; import that file alone, with --node NAME.")
    try:
        at = _moment(first, options)
    except ValueError:
        raise SlurmRecoverError(
            f"{place} has no date that can be read; use dmesg -T or journalctl -k, or give the boot time with --start."
        ) from None
    fault = replace(facts.of_incident(story.incident), at=at, phase="", verdict="")
    return PastFault(host, f"{at // 1:.0f} {story.incident.subject}", fault)


def _moment(first: SeenFault, options: Options) -> float:
    """A missing year is the latest that fits the file's own date."""
    layout = first.line.layout
    if not layout.stamp and options.start is not None and layout.uptime is not None:
        return options.start + layout.uptime
    if re.search(r"(?<![\d.,])\d{4}", layout.stamp) or not layout.stamp:
        return dates.moment(layout.stamp, bool(options.day_first), options.zone)
    written = os.path.getmtime(first.file) if os.path.isfile(first.file) else time.time()
    stamp, year = re.sub(r"^([A-Za-z]{3})(?=\d)", r"\1 ", layout.stamp), datetime.fromtimestamp(written).year
    for guess in range(year + 1, year - 5, -1):
        try:
            if (found := dates.moment(f"{stamp} {guess}", False, options.zone)) <= written + DAY:
                return found
        except ValueError:
            continue
    raise ValueError
