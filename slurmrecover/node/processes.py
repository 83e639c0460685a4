"""Signals the processes of a job that has no step, where Slurm can only signal all or none."""

import contextlib
import os
import re
import signal
from collections.abc import Iterable
from pathlib import Path

_SHELLS = {"bash", "dash", "sh", "zsh", "ksh", "tcsh", "slurm_script"}


def signal_handlers(pids: Iterable[int], uid: int, name: str) -> int:
    """Returns how many were signalled. Only those with a handler are, since the others would die.

    Shells come last: one with an EXIT trap catches every signal, and then exits.
    """
    number = signal.Signals[f"SIG{name}"]
    programs: list[int] = []
    shells: list[int] = []
    for pid in pids:
        with contextlib.suppress(OSError):
            page = Path(f"/proc/{pid}/status").read_text(errors="replace")
            status = dict(re.findall(r"^(\w+):\t(.*)$", page, re.MULTILINE))
            if int(status["Uid"].split()[0]) == uid and int(status["SigCgt"], 16) >> (number - 1) & 1:
                (shells if status["Name"] in _SHELLS else programs).append(pid)
    for pid in programs or shells:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    return len(programs or shells)
