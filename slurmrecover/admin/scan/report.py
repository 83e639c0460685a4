"""What `scan` prints: each fault as JSON, or the incidents by host and part."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

from slurmrecover.admin.scan.files import UNNAMED
from slurmrecover.admin.scan.findings import Finding
from slurmrecover.admin.scan.replay import Story
from slurmrecover.core.model.faults import UNKNOWN_GPU, Culprit, Remedy, Restart, Scope, Severity
from slurmrecover.core.model.state import Incident
from slurmrecover.rules.wording import describe_jobs
from slurmrecover.system.text import counted, printable

_MAX_ROWS_A_HOST = 200


class FaultRecord(Struct):
    kind: str
    code: int | None
    pci: str | None
    line: int
    action: Remedy
    restart: Restart
    severity: Severity
    scope: Scope
    culprit: Culprit
    rule: str
    explanation: str
    host: str | None
    gpus: list[str]
    instance: int | None
    part: str | None
    incidents: list[int]
    would: list[str]
    from_user_space: bool
    file: str
    time: str | None
    uptime: float | None
    message: str


def record(finding: Finding) -> FaultRecord:
    seen, stories = finding.seen, finding.stories
    fault, layout = seen.fault, seen.line.layout
    diagnosis = fault.diagnosis if stories else fault.diagnosis.disarmed()
    deeds = [deed for story in stories for deed, withheld in story.deeds.items() if not withheld]
    return FaultRecord(
        kind=fault.kind,
        code=fault.code,
        pci=fault.pci,
        line=seen.line.number,
        action=diagnosis.remedy,
        restart=diagnosis.restart,
        severity=diagnosis.severity,
        scope=diagnosis.scope,
        culprit=diagnosis.culprit,
        rule=fault.name,
        explanation=diagnosis.explanation,
        host=None if seen.host.name.startswith(UNNAMED) else printable(seen.host.name) or None,
        gpus=[story.incident.subject for story in stories if story.incident.pci not in (None, UNKNOWN_GPU)],
        instance=fault.instance,
        part=printable(fault.part) or None,
        incidents=[story.incident.id for story in stories],
        would=list(dict.fromkeys(deeds)),
        from_user_space=layout.from_user_space,
        file=seen.file,
        time=printable(layout.stamp) or None,
        uptime=layout.uptime,
        message=printable(fault.line),
    )


@dataclass(slots=True)
class _Row:
    """Incidents that are alike."""

    severity: Severity
    first: str
    last: str
    incidents: int = 0
    lines: int = 0


class Summary:
    def __init__(self) -> None:
        self.from_user_space = 0
        self._rows: dict[str, dict[tuple[str, str, str], _Row]] = defaultdict(dict)
        self._unlisted: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()
        self._drained: set[str] = set()
        self._withheld = ""

    def add(self, host: str, story: Story) -> None:
        incident, rows = story.incident, self._rows[host]
        cause = incident.cause
        others = [code for code in incident.codes if code != cause.label]
        parts = dict.fromkeys(fault.part for fault in incident.faults if fault.part not in ("", cause.part))
        title = f"{cause.label}: {cause.diagnosis.explanation}" + (f" (with {', '.join(others)})" if others else "")
        title += f"; also on {', '.join(parts)}" if parts else ""
        key = (incident.place, title, _would(story))
        self._totals.update(["incidents", *(deed for deed, withheld in story.deeds.items() if not withheld)])
        self._drained |= {host} if story.deeds.get("drain") == "" else set()
        self._withheld = self._withheld or next(filter(None, story.deeds.values()), "")
        if key not in rows and len(rows) >= _MAX_ROWS_A_HOST * (1 + bool(story.deeds)):
            self._unlisted[host] += 1
            return
        severity = max((fault.diagnosis.severity for fault in incident.faults), key=lambda each: each.rank)
        row = rows.setdefault(key, _Row(severity, story.first, story.last))
        row.last, row.incidents, row.lines = story.last, row.incidents + 1, row.lines + story.lines

    def text(self, lines: int, left_out: int) -> Iterator[str]:
        for host in sorted(self._rows):
            yield f"Host {printable(host)}" if host else "Host not named in the log"
            yield from self._host_text(host)
            yield ""
        totals = self._totals
        if self.from_user_space:
            written = counted(self.from_user_space, "fault")
            yield (
                f"A user-space program wrote {written} into the kernel log. The daemon ignores those; --json lists "
                "them."
            )
        if not totals["incidents"]:
            doubt = f", apart from {left_out} that quote an Xid and were skipped" if left_out else ""
            yield f"No fault in {counted(lines, 'line')}{doubt}."
            return
        hosts = counted(len(self._rows), "host")
        yield f"{counted(totals['incidents'], 'incident')} on {hosts}, in {counted(lines, 'line')}."
        if totals["drain"] or totals["requeue"]:
            yield (
                f"The daemon would have drained {counted(len(self._drained), 'host')}, "
                f"reset a GPU {counted(totals['reset'], 'time')}, "
                f"and looked for jobs to restart {counted(totals['requeue'], 'time')}."
            )
        else:
            yield f"The daemon would have changed nothing{f', as {self._withheld}' if self._withheld else ''}."

    def _host_text(self, host: str) -> Iterator[str]:
        by_place = defaultdict(list)
        for (place, title, would), row in self._rows[host].items():
            by_place[place].append((title, would, row))
        for place in sorted(by_place, key=lambda place: (not place.startswith("GPU"), place)):
            yield f"  {printable(place[0].upper() + place[1:])}"
            for title, would, row in by_place[place]:
                span = row.first if row.first == row.last else f"{row.first} to {row.last}"
                counts = (f"{row.incidents:,} incidents, " if row.incidents > 1 else "") + counted(row.lines, "line")
                yield f"    {row.severity.value:<8}{printable(title)}"
                yield f"            {printable(span)}; {counts}"
                yield f"            {would}"
        if self._unlisted[host]:
            yield f"  ... and {counted(self._unlisted[host], 'more incident')}, which --json lists"


def _would(story: Story) -> str:
    incident = story.incident
    phrases = {
        "drain": "drained the node",
        "requeue": f"restarted {_jobs(incident)}",
        "reset": "reset the GPU",
        "reload": "reloaded the driver",
        "reboot": "rebooted the node",
        "resume": "resumed the node once " + ("its link was back" if incident.ports else "the GPU was verified"),
        "keep-out": f"kept the node drained ({incident.verdict})",
    }
    done = [phrase for deed, phrase in phrases.items() if story.deeds.get(deed) == ""]
    withheld = [f"not have {phrases[deed]}, as {why}" for deed, why in story.deeds.items() if why]
    if done or withheld:
        return "Would " + "; would ".join([*(["have " + ", ".join(done)] if done else []), *withheld]) + "."
    cause = incident.cause
    if incident.remedy is Remedy.RESET_WHEN_IDLE:
        return "Would have left the jobs running, and reset the GPU once it was idle, if the config allows a reset."
    if cause.diagnosis.culprit is Culprit.USER:
        return "Would only have recorded it: it is usually caused by the application."
    if cause.kind == "pcie" and cause.gpu is None:
        return "Would only have recorded it, unless a GPU is behind this PCIe device. The log shows none."
    return "Would only have recorded it."


def _jobs(incident: Incident) -> str:
    order = list(Scope)
    widest = max(incident.faults, key=lambda fault: (fault.diagnosis.restart.rank, order.index(fault.diagnosis.scope)))
    return describe_jobs(widest.diagnosis, widest.gpu is not None)
