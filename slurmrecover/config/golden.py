"""The file of golden configs, one for each kind of node."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
import yaml
from msgspec import Meta

from slurmrecover.config import yaml_file
from slurmrecover.config.yaml_file import ConfigError, Section
from slurmrecover.core.health.golden import Golden

FORMAT_VERSION = 1
_HEADING = "# What a healthy node of each type has. A list allows several versions; what is left out is not compared.\n"


class _File(Section, frozen=True):
    format: Annotated[int, Meta(ge=1, le=FORMAT_VERSION, description="a format that this slurmrecover knows")] = 1
    kinds: dict[str, Golden] = {}  # noqa: RUF012


def load(path: Path) -> dict[str, Golden]:
    """Raises ConfigError. Without the file there are none."""
    if not os.path.lexists(path):
        return {}
    return msgspec.convert(yaml_file.read(path, _File, "golden config"), _File).kinds


def as_text(kinds: dict[str, Golden]) -> str:
    plain = msgspec.json.decode(msgspec.json.encode({"format": FORMAT_VERSION, "kinds": kinds}))
    return _HEADING + yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)


def save(path: Path, kinds: dict[str, Golden]) -> Path | None:
    """Returns where the old file is kept, since its comments are not carried over."""
    path, kept = path.resolve(), None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            new = Path(scratch, path.name)
            new.write_text(as_text(kinds), encoding="utf-8")
            new.chmod(0o644)
            with contextlib.suppress(FileNotFoundError):
                old = path.read_bytes()
                (kept := path.with_name(f"{path.name}.old")).write_bytes(old)
            new.replace(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path} ({error.strerror}); run as root, or give -o FILE.") from None
    return kept


class Watched:
    """A file that has gone wrong leaves the last good one in force."""

    def __init__(self, path: Path) -> None:
        self.path, self.problem = path, ""
        self.kinds: dict[str, Golden] = {}
        self._stamp: object = None

    def refresh(self) -> None:
        try:
            found = self.path.stat()
            stamp: object = found.st_ino, found.st_mtime_ns, found.st_size
        except OSError:
            stamp = None
        if stamp != self._stamp:
            self._stamp = stamp
            try:
                self.kinds, self.problem = load(self.path), ""
            except ConfigError as error:
                self.problem = " ".join(str(error).split())
