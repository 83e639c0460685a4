"""Dates the faults of a trace, which counts only days."""

import time

from slurmrecover.core.facts import FaultFacts
from slurmrecover.fleet.importing.past import Options
from slurmrecover.fleet.store.imports import PastFault
from slurmrecover.fleet.store.schema import DAY
from slurmrecover.rules.fault_trace import read_trace


def read(name: str, text: str, options: Options) -> list[PastFault]:
    """Without a start, it ends just before today."""
    trace, past = read_trace(name, text), []
    start = options.start or (time.time() // DAY - 1 - trace.days // 1) * DAY
    for node, kind, began, ended in trace.outages:
        fault = FaultFacts(0, start + began * DAY, kind.kind, kind.desc or kind.kind or "fault", kind.level, kind.kind)
        key = f"day {began} {kind.kind} {kind.desc}"
        past.append(PastFault(node, key, fault, None if ended is None else start + ended * DAY))
    return past
