"""Tells a file's kind from what it holds."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from slurmrecover.admin.scan.files import list_files
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet.importing import logs, sheet, trace
from slurmrecover.fleet.importing.past import Options
from slurmrecover.fleet.store.imports import PastFault
from slurmrecover.system.text import decode

_HEAD = 1 << 16


def read(names: Sequence[str], options: Options, warn: Callable[[str], None]) -> list[PastFault]:
    def refuse(problem: str) -> None:
        raise SlurmRecoverError(problem)

    past, log_names = [], []
    for name, _ in list_files(names, refuse):
        head = _text(name, _HEAD, "replace") if os.path.isfile(name) else ""
        if head.lstrip().startswith(("[", "{")) and '"node_id"' in head:
            past += trace.read(name, _text(name), options)
        elif delimiter := sheet.delimiter_of(head):
            past += sheet.read(name, _text(name), delimiter, options, warn)
        else:
            log_names.append(name)
    return past + (logs.read(log_names, options, warn) if log_names else [])


def _text(name: str, size: int = -1, errors: str = "strict") -> str:
    try:
        with Path(name).open("rb") as file:
            return decode(file.read(size), errors)
    except OSError as error:
        raise SlurmRecoverError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SlurmRecoverError(f"{name}, line {line}: this is not UTF-8; save it as CSV UTF-8.") from None
