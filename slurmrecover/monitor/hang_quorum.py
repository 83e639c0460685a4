"""How the watchers of a job's ranks agree that it hangs, and which rank stopped first.

They reach each other through the job's folder, since that needs no rank. The first to make a *call's* folder asks, and
the others put their answers into it.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

_CLOSED = "closed"
_MAX_SPANS = 4
_LIBRARY = re.compile(r"/lib(64)?/python3|^<")


@dataclass(frozen=True)
class Answer:
    """Where one rank stands, as its watcher has found it."""

    rank: int
    host: str
    step: int
    is_overdue: bool
    is_stopped: bool = False  # by a signal
    holds_gil: bool = False
    in_vote: bool = False
    collectives: dict[str, int] = field(default_factory=dict)  # entered so far, by group
    stack: list[str] = field(default_factory=list)  # from the inside out
    threads: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    """The ranks that hold the job up, and why, in words."""

    step: int
    ranks: list[int]  # empty if none stands out
    finding: str


class HangQuorum:
    """The calls and the reports in a job's `hangs/`."""

    def __init__(self, checkpoints: Path, run: str) -> None:
        self._reports = checkpoints / "hangs"
        self._calls = self._reports / f".calls-{run}"

    def latest(self) -> int:
        return max(map(int, filter(str.isdigit, _names(self._calls))), default=0)

    def open(self, call: int) -> bool:
        """Opens that call. Returns False if another watcher has."""
        self._reports.mkdir(exist_ok=True)
        self._calls.mkdir(exist_ok=True)
        try:
            (self._calls / str(call)).mkdir()
        except FileExistsError:
            return False
        shutil.rmtree(self._calls / str(call - 2), ignore_errors=True)
        return True

    def answer(self, call: int, answer: Answer) -> None:
        draft = self._calls / str(call) / f".{answer.rank}"
        draft.write_text(json.dumps(dataclasses.asdict(answer)))
        draft.replace(draft.with_name(str(answer.rank)))

    def collect(self, call: int, answers: dict[int, Answer]) -> None:
        for name in filter(str.isdigit, _names(self._calls / str(call))):
            if int(name) not in answers:
                answers[int(name)] = Answer(**json.loads((self._calls / str(call) / name).read_text()))

    def close(self, call: int) -> None:
        """The hang is known, so nobody need call again."""
        (self._calls / str(call) / _CLOSED).touch()

    def is_closed(self, call: int) -> bool:
        return (self._calls / str(call) / _CLOSED).exists()

    def keep_report(self, step: int, text: str) -> Path:
        path = self._reports / f"{time.strftime('%Y%m%d-%H%M%S')}-step-{step}.txt"
        path.write_text(text, errors="replace")
        return path

    def reports_near(self, step: int) -> int:
        steps = (re.search(r"-step-(\d+)\.txt$", name) for name in _names(self._reports))
        return sum(abs(int(found[1]) - step) <= 1 for found in steps if found)

    def tidy(self) -> None:
        shutil.rmtree(self._calls, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._reports.rmdir()


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def diagnose(answers: Sequence[Answer], size: int) -> Diagnosis:
    step = min(each.step for each in answers)
    if absent := sorted(set(range(size)) - {each.rank for each in answers}):
        return Diagnosis(step, absent, f"{_spell(absent)} did not respond in step {step}, which can mean a dead node")
    stacks = Counter(tuple(each.stack) for each in answers)
    suspects = (
        ([each for each in answers if each.is_stopped], "stopped by a signal"),
        ([each for each in answers if each.step == step], "behind the others"),
        (_never_arrived(answers), "missing from the collective where the others wait"),
        ([each for each in answers if not each.in_vote], "missing from the snapshot where the others wait"),
        ([each for each in answers if each.holds_gil], "stuck with the GIL held"),
        (
            [each for each in answers if stacks[tuple(each.stack)] * 2 < size],
            "stuck in a different place than the others",
        ),
    )
    # Each sign narrows down those that the stronger ones have left.
    left = list(answers)
    reasons: list[str] = []
    for chosen, reason in suspects:
        ranks = {each.rank for each in chosen}
        if 0 < len(narrower := [each for each in left if each.rank in ranks]) < len(left):
            left, reasons = narrower, [*reasons, reason]
    own_lines = [line for line in left[0].stack if not _LIBRARY.search(line)] or left[0].stack
    where = f", at {PurePath(own_lines[0]).name}" if own_lines else ""
    if not reasons and size > 1:
        return Diagnosis(step, [], f"all {size} ranks wait in step {step}{where}, and none stands out")
    culprits, reason = sorted(each.rank for each in left), next(iter(reasons), "stuck")
    host = f" on {left[0].host}" if len({each.host for each in left}) == 1 else ""
    verb = "is" if len(left) == 1 else "are"
    return Diagnosis(left[0].step, culprits, f"{_spell(culprits)}{host} {verb} {reason} in step {left[0].step}{where}")


def _never_arrived(answers: Sequence[Answer]) -> list[Answer]:
    """A rank that is behind in one group may only be waiting in another, where it is ahead."""
    counts = defaultdict(list)
    for each in answers:
        for group, count in each.collectives.items():
            counts[group].append(count)
    spans = {group: (min(found), max(found)) for group, found in counts.items()}
    return [
        each
        for each in answers
        if not each.collectives
        or (
            any(count < spans[group][1] for group, count in each.collectives.items())
            and not any(count > spans[group][0] for group, count in each.collectives.items())
        )
    ]


def _spell(ranks: Iterable[int], most: int | None = _MAX_SPANS) -> str:
    """Such as "ranks 0-7, 12"."""
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in spans]
    name = "rank" if len(spans) == 1 and spans[0][0] == spans[0][1] else "ranks"
    return f"{name} {', '.join(words[:most])}" + (" and more" if most and words[most:] else "")


def report(diagnosis: Diagnosis, answers: Sequence[Answer]) -> str:
    """Ranks with the same stacks share an entry, and the rarest comes first."""
    alike = defaultdict(list)
    for each in answers:
        lines = [f"  {line}" for line in reversed(each.stack)] or ["  Its stack could not be read."]
        for name, stack in sorted(each.threads.items()):
            lines += [f"  Thread {name}:", *(f"    {line}" for line in reversed(stack))]
        alike[each.step, "\n".join(lines)].append(each)
    entries = [f"The job hangs: {diagnosis.finding}.\nIn each stack, the innermost call comes last."]
    for (step, stacks), ranks in sorted(alike.items(), key=lambda pair: (len(pair[1]), pair[1][0].rank)):
        hosts = sorted({each.host for each in ranks})
        where = hosts[0] if len(hosts) == 1 else f"{len(hosts)} hosts"
        entries.append(f"Step {step}, {_spell((each.rank for each in ranks), None)} on {where}:\n{stacks}")
    return "\n\n".join(entries) + "\n"
