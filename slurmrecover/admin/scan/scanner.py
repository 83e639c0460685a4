"""Reads logs, and hands each fault to its host's replay."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from slurmrecover.admin.scan import files, host, quotes
from slurmrecover.admin.scan.addresses import Addresses
from slurmrecover.admin.scan.findings import Finding, SeenFault
from slurmrecover.admin.scan.host import Host
from slurmrecover.admin.scan.line import Line, Tally
from slurmrecover.admin.scan.lines import LineFinder
from slurmrecover.admin.scan.replay import Story
from slurmrecover.config.schema import Config
from slurmrecover.core.model.faults import UNKNOWN_GPU, Fault
from slurmrecover.rules import stamps
from slurmrecover.rules.book import Rulebook
from slurmrecover.rules.layouts import Layout
from slurmrecover.rules.table import IGNORED

_QUOTED_FAULTS = ("NVRM: Xid (", "SXid (PCI:")
_MAX_REMEMBERED = 100_000


def keywords(rules: Rulebook) -> list[str]:
    return [*rules.keywords, *host.KEYWORDS]


class Scanner:
    """Keeps one replay for each host that the logs name."""

    def __init__(self, config: Config, warn: Callable[[str], None], on_end: Callable[[str, Story], None]) -> None:
        self.lines = 0
        self.kernel_logs = 0
        self.left_out = 0
        self._config = config
        self._rules = Rulebook(config.rules)
        self._finder = LineFinder(keywords(self._rules))
        self._warn = warn
        self._on_end = on_end
        self._hosts: dict[str, Host] = {}
        self._origins: dict[int, int] = {}  # of recent faults' lines: in which of the logs they first stood
        self._fields: dict[tuple[object, ...], str] = {}  # where each line of the current JSON first stood
        self._document = (0, 0)
        self._fallback_host = ""
        self._port_lines: dict[tuple[str, str], SeenFault] = {}
        self._addresses: dict[Host, Addresses] = defaultdict(Addresses)

    def read(self, name: str, fallback_host: str, advance: Callable[[int], None]) -> Iterator[Finding]:
        """Raises UnreadableError, after what could be read."""
        self._fallback_host = fallback_host
        quoted = Tally()
        try:
            for line in self._finder.read(name, advance):
                self._fallback_host = line.heading or self._fallback_host
                if line.layout.readings and (found := self._read_line(name, line)) is not None:
                    yield from found
                elif any(text in line.text for text in _QUOTED_FAULTS):
                    quoted.add(line.number)
        finally:
            self.lines += self._finder.lines
            self.kernel_logs += self._finder.saw_kernel
            self.left_out += quoted.count
            unparsed = f"JSON that is broken or has over {files.MAX_DOCUMENT // 10**6} MB"
            for tally, what in (
                (self._finder.cut, f"truncated to {files.MAX_LINE} bytes"),
                (
                    self._finder.unparsed,
                    f"read as plain text, so hosts, times and repeats can be missing: it is {unparsed}",
                ),
                (quoted, "skipped: an Xid is only quoted there, or the log format is unknown"),
            ):
                if tally.count:
                    self._warn(f"{name}: {tally} {what}.")

    def end(self) -> Iterator[Finding]:
        for each in self._hosts.values():
            yield from map(self._feed, self._addresses[each].overdue(math.inf))
            yield from self._lost_ports(each, math.inf)
            each.replay.end()

    def _read_line(self, name: str, line: Line) -> list[Finding] | None:
        """None if no rule knows the line."""
        layout = line.layout
        host_name, message, fault = self._match(layout)
        may_quote = fault is None and quotes.may_quote(line.text, layout)
        if may_quote and (found := self._read_quotes(name, line)) is not None:
            return found
        return self._take(name, line, host_name, message, fault)

    def _read_quotes(self, name: str, line: Line) -> list[Finding] | None:
        found, known, has_fault = [], set(), False
        for layout in quotes.quoted(line.text, line.layout):
            host_name, message, fault = self._match(layout) if layout.readings else ("", "", None)
            # A monitor can quote one line twice. A line that is no fault can hold the next one's address.
            if (key := fault.identity if fault else message) not in known and (fault or message.startswith("NVRM:")):
                known.add(key)
                has_fault |= bool(fault)
                found += self._take(name, dataclasses.replace(line, layout=layout), host_name, message, fault) or []
        return found if found or has_fault else None

    def _match(self, layout: Layout) -> tuple[str, str, Fault | None]:
        """The host, the message and its fault."""
        unnamed = files.host_of(layout.file) if layout.file else self._fallback_host
        for host_name, message in layout.readings:
            known = self._hosts.get(self._key(host_name or unnamed))
            if fault := self._rules.read(message, known.earlier if known else (), layout.uptime):
                return host_name or unnamed, message, fault
        # Without a rule to decide, a leading "NVRM:" is the message's own, and any other label a host's.
        host_name, message = next(
            (each for each in layout.readings if each[1].startswith("NVRM:")), layout.readings[-1]
        )
        return host_name or unnamed, message, None

    def _take(self, name: str, line: Line, host_name: str, message: str, fault: Fault | None) -> list[Finding] | None:
        layout, machine = line.layout, self._host(host_name)
        self._fallback_host = machine.name if self._finder.is_report else self._fallback_host
        self._finder.saw_kernel |= bool(fault)
        if fault is IGNORED:
            return []
        if self._is_copy(machine.name, line, message) or self._is_echo(
            machine.name, line, fault.identity if fault else message
        ):
            return []
        found: list[Finding] = []
        if layout.from_user_space:
            found += [Finding(SeenFault(fault, machine, name, line), [])] if fault else []
            return found
        if machine.has_rebooted(layout, message):
            found += map(self._feed, self._addresses.pop(machine, Addresses()).overdue(math.inf))
            machine.reboot()
        machine.advance(layout)
        addresses = self._addresses[machine]
        found += map(self._feed, addresses.overdue(machine.now))
        found += self._lost_ports(machine, machine.now)
        machine.earlier.appendleft(message)
        port = machine.learn(message, None if fault is None or fault.gpu == UNKNOWN_GPU else fault)
        if fault:
            seen = SeenFault(replace(fault, at=machine.now), machine, name, line)
            found += map(self._feed, addresses.take(seen))
            if port:
                self._port_lines[machine.name, port] = seen
        elif pci := host.announced_gpu(message):
            addresses.mention(pci, machine.now, line.number)
        return found if fault or found or "Xid (" not in message else None

    def _host(self, name: str) -> Host:
        if (key := self._key(name)) not in self._hosts:
            self._hosts[key] = Host(name, self._config, partial(self._on_end, name))
        return self._hosts[key]

    def _key(self, name: str) -> str:
        """A host's short name and its full one are the same host, but two full ones are not."""
        short = name.partition(".")[0]
        if short == name or short.isdigit() or name.startswith(files.UNNAMED):
            return name
        known = self._hosts.get(short)
        return short if known is None or known.name in (short, name) else name

    def _is_copy(self, host_name: str, line: Line, message: str) -> bool:
        """syslog and kern.log hold the same lines, and nvidia-bug-report holds them several times."""
        layout, log = line.layout, self._finder.logs
        if len(self._origins) >= _MAX_REMEMBERED:
            self._origins = dict(list(self._origins.items())[_MAX_REMEMBERED // 2 :])
        times = filter(None, (layout.uptime, layout.stamp and stamps.fingerprint(layout.stamp)))
        return bool({self._origins.setdefault(hash((host_name, time, message)), log) for time in times} - {log})

    def _is_echo(self, host_name: str, line: Line, what: object) -> bool:
        """An event can hold a line in two fields, as Ansible's does. Twice in one field, it was logged twice."""
        if not line.document:
            return False
        if self._document != (document := (self._finder.logs, line.document)):
            self._document, self._fields = document, {}
        return (
            self._fields.setdefault((host_name, line.layout.stamp, line.layout.uptime, what), line.field) != line.field
        )

    def _lost_ports(self, machine: Host, now: float) -> Iterator[Finding]:
        for port, since in machine.ports.lost(now).items():
            down, fault = self._port_lines.pop((machine.name, port), None), self._rules.named("port-lost", part=port)
            if down and fault:
                yield self._feed(
                    SeenFault(replace(fault, at=since, line=down.fault.line), machine, down.file, down.line)
                )

    def _feed(self, seen: SeenFault) -> Finding:
        replay = seen.host.replay
        if seen.fault.gpu == UNKNOWN_GPU:
            replay.learn_gpu(UNKNOWN_GPU, ())
        taken = replay.feed(seen.fault, seen.stamp)
        seen.fault = taken[0][0]
        return Finding(seen, [story for _, story in taken])
