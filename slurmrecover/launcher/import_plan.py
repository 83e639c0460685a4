"""What the standbys are to import, as learned from the records of rank 0 and, under torchrun, of its first worker."""

import ast
from collections.abc import Iterator
from typing import Any

from slurmrecover.standby.imports.environment import PER_TASK, stand_in
from slurmrecover.standby.process import changes

_MAX_PROGRAMS = 2
_WORTH_A_NEW_STANDBY = 25  # modules


class ImportPlan:
    def __init__(self) -> None:
        self.programs: list[dict[str, Any]] = []
        self.environment: dict[str, str] = {}  # of the rank, with what it has changed
        self.is_from_cold_start = False  # the last records are
        self._modules_sent = 0

    def learn(self, records: list[str]) -> None:
        """A warm rank has recorded only what it still had to import."""
        read = sorted(filter(None, map(_read, records)), key=lambda each: each[0]["began"])[:_MAX_PROGRAMS]
        self.is_from_cold_start = not all(process["is_warm"] for process, _ in read)
        for number, (process, imports) in enumerate(read):
            known = next(iter(self.programs[number:]), None)
            if known and process["is_warm"]:
                known["imports"] += _only_new(imports, known["imports"])
                continue
            changed = changes(read[0][0]["environment"], environment := process["environment"])
            program = {key: process[key] for key in ("python", "arguments", "began")} | {
                "imports": imports,
                "per_task": {name: stand_in(name) for name in environment if PER_TASK(name)},
                "variables": {name: value for name, value in changed.items() if not PER_TASK(name)},
                "late": [],
            }
            self.programs[number : number + 1] = [program]
        for process, imports in read[-1:]:
            last: dict[str, str] = next(
                (each["environment"] for each in reversed(imports) if isinstance(each, dict)), {}
            )
            self.environment = {name: each for name, each in (process["environment"] | last).items() if each}

    @property
    def modules(self) -> list[str]:
        return [each for program in self.programs for each in program["imports"] if isinstance(each, str)]

    @property
    def has_outgrown_standbys(self) -> bool:
        return abs(len(self.modules) - self._modules_sent) >= _WORTH_A_NEW_STANDBY

    def note_sent(self) -> None:
        self._modules_sent = len(self.modules)


def _only_new(imports: list[Any], known: list[Any]) -> Iterator[Any]:
    """Each with the last change before it."""
    names, change = {each for each in known if isinstance(each, str)}, []
    for each in imports:
        if isinstance(each, dict):
            change = [each]
        elif each not in names:
            yield from (*change, each)
            change = []


def _read(record: str) -> tuple[dict[str, Any], list[Any]] | None:
    *lines, _ = record.split("\n")
    try:
        process, *imports = [ast.literal_eval(line) if line.startswith("{") else line for line in lines]
    except (ValueError, SyntaxError):
        return None
    return (process, imports) if isinstance(process, dict) else None
