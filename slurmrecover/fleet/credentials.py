"""Who may report, and who may look. The file holds only digests of their tokens."""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.system.text import decode

_HEADING = "format 1"
_LINE = re.compile(r"(node|viewer)\s+([^\s/]+)\s+([0-9a-f]{64})")


class Identity(NamedTuple):
    role: Literal["node", "viewer"]
    name: str


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _read(path: Path) -> dict[str, Identity]:
    try:
        lines = decode(path.read_bytes(), errors="replace").splitlines()
    except OSError as error:
        raise SlurmRecoverError(
            f"Cannot read {path} ({error.strerror}); slurmrecover fleet token creates it."
        ) from None
    known = {}
    for number, line in enumerate((each.partition("#")[0].strip() for each in lines), start=1):
        if found := _LINE.fullmatch(line):
            known[found[3]] = Identity("node" if found[1] == "node" else "viewer", found[2])
        elif line and line != _HEADING:
            raise SlurmRecoverError(f"{path}, line {number}: expected 'node NAME DIGEST' or 'viewer NAME DIGEST'.")
    return known


def issue(path: Path, identities: Iterable[Identity], hand_over: Callable[[dict[Identity, str]], None]) -> None:
    """A new token replaces its owner's old one, but only once it has been handed over."""
    tokens = {each: secrets.token_urlsafe(32) for each in identities}
    if wrong := [each.name for each in tokens if not re.fullmatch(r"\w[\w.@-]{0,254}", each.name)]:
        raise SlurmRecoverError(f"{wrong[0]!r} is not a valid name; use letters, digits, dots and dashes.")
    try:
        with contextlib.ExitStack() as held:
            held.callback(os.close, lock := os.open((path := path.resolve()).parent, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
            known = _read(path) if path.exists() else {}
            known = {digest: each for digest, each in known.items() if each not in tokens}
            known |= {_digest(token): each for each, token in tokens.items()}
            draft = Path(held.enter_context(tempfile.TemporaryDirectory(dir=path.parent)), path.name)
            lines = sorted(f"{each.role} {each.name} {digest}\n" for digest, each in known.items())
            draft.write_text("".join([f"{_HEADING}\n", *lines]))
            draft.chmod(0o644)
            hand_over(tokens)
            draft.replace(path)
    except OSError as error:
        raise SlurmRecoverError(f"Cannot write {error.filename or path} ({error.strerror}).") from None


class Credentials:
    """The file is read again when it changes. If it has gone wrong, the last good one stays in force."""

    def __init__(self, path: Path, complain: Callable[[str], None]) -> None:
        self._path, self._complain = path, complain
        self._stamp, self._known = self._look(), _read(path)

    def _look(self) -> tuple[int, int, int] | None:
        with contextlib.suppress(OSError):
            found = self._path.stat()
            return found.st_ino, found.st_mtime_ns, found.st_size
        return None

    def identify(self, token: str) -> Identity | None:
        if (stamp := self._look()) != self._stamp:
            self._stamp = stamp
            try:
                self._known = _read(self._path)
            except SlurmRecoverError as error:
                self._complain(str(error))
        return self._known.get(_digest(token))
