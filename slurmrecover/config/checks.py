"""Refuses values that have the right type, but could never work. Each check raises ValueError with the fix."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""")
_SHELL = re.compile(r"(?<=\s)(?:[0-9]?[<>]|[|&;])\S*|\||;(?=\s)|`|\$[({]?\w+")
_PLACEHOLDER = re.compile(r"(?<!\$)\{+ ?[\w.-]+ ?\}+")
_PORT = re.compile(r"[\w*?\[\]!.-]+(/[0-9*?\[\]!-]+)?")


def _command(line: str) -> None:
    is_a_shells = "-c" in shlex.split(line)[1:3]
    if found := _SHELL.search(_QUOTED.sub("x", line)):
        inside = "put all of that in single quotes" if is_a_shells else "put it into a script, or into /bin/sh -c '...'"
        raise ValueError(f"it runs without a shell, so {found[0][:20]!r} would be a plain argument; {inside}")


def _check(line: str) -> None:
    _command(line)
    if unknown := [each for each in _PLACEHOLDER.findall(line) if each not in ("{gpus}", "{print}")]:
        raise ValueError(f"{unknown[0][:40]} is not a placeholder; the only one is {{gpus}}, for the GPUs' UUIDs")


def _partitions(names: tuple[str, ...]) -> None:
    for name in names:
        if (parts := name.replace(",", " ").rstrip("*").split()) != [name]:
            raise ValueError(f"{name[:60]!r} is not one partition; write [{', '.join(parts[:9])}], without quotes")


def _ports(patterns: tuple[str, ...]) -> None:
    for pattern in patterns:
        if not _PORT.fullmatch(pattern):
            fixed = ", ".join(pattern.replace(":", "/").replace(",", " ").split()[:9])
            like = fixed if all(map(_PORT.fullmatch, fixed.split(", "))) else "mlx5_0, mlx5_4/1"
            raise ValueError(f"{pattern[:60]!r} matches no port; write each as sysfs names it, as in [{like[:100]}]")


CHECKS: Mapping[str, Callable[[Any], None]] = {
    "repair.check": _check,
    "health.ipmitool": _command,
    "ssh.command": _command,
    "actions.partitions": _partitions,
    "network.ports": _ports,
}
