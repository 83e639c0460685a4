"""Words a node's evidence for a technician or a vendor."""

import time
from collections.abc import Iterator

from msgspec.structs import asdict

from slurmrecover.core.model.readings import Reading
from slurmrecover.core.repair.escalation import NAMES
from slurmrecover.protocol import daemon as wire
from slurmrecover.system.text import printable

_MACHINE = {"product_name": "Machine", "product_serial": "Its serial", "bios_version": "BIOS"}
_IDENTITY = {"serial": "Serial", "part_number": "Part number", "vbios": "VBIOS"}
_NOT_COUNTERS = (*_IDENTITY, "architecture", "link_ends")


def in_words(evidence: wire.Evidence) -> str:
    lines = [f"Node {evidence.node}, {_clock(evidence.at)}"]
    lines += [
        _row(_MACHINE.get(key, key.title() if key != "slurmrecover" else key), value)
        for key, value in evidence.machine.items()
    ]
    for finding in evidence.findings:
        lines += ["", *_finding(finding)]
    if not evidence.findings:
        lines += ["", "No component of this node has a known fault."]
    if evidence.offline_pages:
        lines += [
            "",
            "Pages of host memory taken offline: " + " ".join(f"{page:#x}" for page in evidence.offline_pages),
        ]
    return "".join(" " * (len(line) - len(line.lstrip(" "))) + printable(line, 4000) + "\n" for line in lines)


def _finding(finding: wire.Finding) -> Iterator[str]:
    yield f"{'Repaired' if finding.phase == 'closed' else 'At fault'}: {finding.part}"
    yield _row("Why", finding.cause)
    yield _row("Verdict", finding.verdict or f"none; the incident is {finding.phase}")
    yield _row("Since", f"{_clock(finding.at)}, with {finding.faults} fault(s)")
    known = finding.before_repair or finding.now
    if finding.uuid:
        yield _row("Model", finding.gpu and finding.gpu.model)
        yield _row("UUID", finding.uuid)
        yield _row("Slot", finding.slot)
        yield from (_row(label, getattr(known, key, None)) for key, label in _IDENTITY.items())
        yield from _counters(finding)
    yield "  Kernel lines, the first of each kind:"
    yield from (f"    {line}" for line in finding.lines)
    yield "  Repairs of this component:" if finding.attempts else "  No repair of this component was tried."
    for attempt in finding.attempts:
        what = "by hand" if attempt.by_hand else NAMES[attempt.rung]
        yield f"    {_clock(attempt.wall)}  {what}, for {attempt.cause}. Result: {attempt.result or 'none yet'}."
        yield from [f"      {attempt.line}"] if attempt.line and attempt.incident != finding.incident else []
    yield "  What the daemon did:"
    yield from (f"    {_clock(event.at)}  {event.text}" for event in finding.events)


def _counters(finding: wire.Finding) -> Iterator[str]:
    before, now = (asdict(each or Reading()) for each in (finding.before_repair, finding.now))
    yield f"  {'Counters':<26}{'earlier':<10}now" + (
        f" (cannot be read: {finding.unreadable})" * bool(finding.unreadable)
    )
    for key in (key for key in before if key not in _NOT_COUNTERS):
        yield f"    {key.replace('_', ' '):<24}{_value(before[key]):<10}{_value(now[key])}"


def _row(label: str, value: object) -> str:
    return f"  {label + ':':<14}{_value(value)}"


def _value(value: object) -> str:
    return "unknown" if value is None else ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))
