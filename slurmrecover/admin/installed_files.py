"""Lays files out under a root and takes them away again, by a manifest. It never loses what someone has edited."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from slurmrecover.errors import SlurmRecoverError

_MANIFEST = Path("/etc/slurmrecover/installed.json")
_FORMAT_VERSION = 1


class File(NamedTuple):
    """A file to install."""

    text: str
    is_program: bool = False
    is_the_sites: bool = False  # written only if it is missing


class _Manifest(msgspec.Struct):
    version: int = _FORMAT_VERSION
    files: dict[str, str] = {}  # the SHA-256 of what was written
    folders: list[str] = []  # those that had to be made, parents first


class InstalledFiles:
    def __init__(self, root: Path, dry_run: bool, say: Callable[[str], None]) -> None:
        self._root, self._dry_run, self._say = root, dry_run, say
        self._manifest = _Manifest()
        with self._plain_errors(), contextlib.suppress(FileNotFoundError):
            try:
                self._manifest = msgspec.json.decode(self.at(_MANIFEST).read_bytes(), type=_Manifest)
            except ValueError:
                raise SlurmRecoverError(f"{self.at(_MANIFEST)} is damaged; delete it, and run install again.") from None
        if self._manifest.version > _FORMAT_VERSION:
            raise SlurmRecoverError(f"{self.at(_MANIFEST)} was written by a newer slurmrecover; use that one.")

    @property
    def is_empty(self) -> bool:
        return not self._manifest.files

    def has(self, path: Path) -> bool:
        return str(path) in self._manifest.files

    def at(self, path: Path | str) -> Path:
        found = self._root / Path(path).relative_to("/")
        # In an image, a link to an absolute path would lead to this machine's own files.
        if not Path(os.path.realpath(found.parent)).is_relative_to(self._root):
            raise SlurmRecoverError(f"{found.parent} points outside {self._root}; run this in a chroot of it instead.")
        return found

    def put(self, files: Mapping[Path, File]) -> None:
        targets = {path: self.at(path) for path in files}
        with self._plain_errors():
            for path, file in files.items():
                target, wanted = targets[path], _digest(os.fsencode(file.text))
                found = _digest_of(target)
                if found == wanted:
                    self._manifest.files[str(path)] = wanted
                    self._say(f"Unchanged {target}")
                elif found and file.is_the_sites:
                    self._say(f"Kept your {target}")
                else:
                    if found and found != self._manifest.files.get(str(path)):
                        self._set_aside(target)
                    self._tell("Wrote", "Would write", target)
                    self._write(path, file)
                    self._manifest.files[str(path)] = wanted
                self._save()

    def remove(self, replacements: Mapping[Path, File], with_edited: bool) -> None:
        """`replacements` stay behind, for a later removal."""
        with self._plain_errors():
            for name, written in list(self._manifest.files.items()):
                target, found = self.at(name), _digest_of(self.at(name))
                del self._manifest.files[name]
                if found and found != written and not with_edited:
                    self._manifest.files[name] = written
                    self._say(f"Kept {target}, which was edited; --purge removes it")
                elif replacement := replacements.get(Path(name)):
                    self._tell("Emptied", "Would empty", target)
                    self._write(Path(name), replacement)
                    self._manifest.files[name] = _digest(os.fsencode(replacement.text))
                elif found:
                    self._tell("Removed", "Would remove", target)
                    if not self._dry_run:
                        target.unlink()
                for saved in sorted(target.parent.glob(f"{target.name}.edited*")):
                    self._say(f"Kept {saved}, which is yours")
            self._save()
            for folder in () if self._dry_run else list(reversed(self._manifest.folders)):
                with contextlib.suppress(OSError):
                    self.at(folder).rmdir()

    def _set_aside(self, target: Path) -> None:
        names = (target.with_name(f"{target.name}.edited{number or ''}") for number in range(1000))
        kept = next(name for name in names if not os.path.lexists(name))
        self._tell("Saved", "Would save", f"{target}, which someone else wrote or edited, as {kept}")
        if not self._dry_run:
            os.link(target, kept, follow_symlinks=False)

    def _save(self) -> None:
        if self._manifest.files:
            self._make_folder(_MANIFEST.parent)
            self._write(_MANIFEST, File(msgspec.json.format(msgspec.json.encode(self._manifest)).decode() + "\n"))
        elif not self._dry_run:
            self.at(_MANIFEST).unlink(missing_ok=True)

    def _write(self, path: Path, file: File) -> None:
        """In one step, since Slurm may run the hook at any moment."""
        if not self._dry_run:
            self._make_folder(path.parent)
            draft = self.at(path.with_name(f".{path.name}.new"))
            draft.unlink(missing_ok=True)
            draft.write_bytes(os.fsencode(file.text))
            draft.chmod(0o755 if file.is_program else 0o644)
            draft.replace(self.at(path))

    def _make_folder(self, path: Path) -> None:
        for folder in () if self._dry_run else (*reversed(path.parents[:-1]), path):
            if not self.at(folder).is_dir():
                self.at(folder).mkdir(parents=True)
                self.at(folder).chmod(0o755)
                self._manifest.folders.append(str(folder))

    def _tell(self, done: str, planned: str, what: object) -> None:
        self._say(f"{planned if self._dry_run else done} {what}")

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "run as root, or try it out with --root DIR" if isinstance(error, PermissionError) else "fix that"
            raise SlurmRecoverError(f"Cannot use {error.filename or self._root} ({error.strerror}); {fix}.") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_of(path: Path) -> str:
    if path.is_symlink():
        return "a link"
    with contextlib.suppress(FileNotFoundError):
        return _digest(path.read_bytes())
    return ""
