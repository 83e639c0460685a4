"""Run as a script and as a job's owner: keeps a run's output from the requeue, which may empty the file.

Slurm does not tell whether the job appends. So `keep` makes a copy, and `settle` drops it if it was not needed.
`find` prints the latest lines that have some words, and `last` the end of what the latest run has written.
"""

import contextlib
import os
import stat
import sys

_LARGEST_COPY = 64 << 20  # a larger file is renamed, so that it does not delay the restart
_COMPARED, _SEARCHED = 4096, 1 << 20
_NOTICE, _KEPT = b"slurmrecover: after run ", "slurmrecover: the earlier output is in "
_MAX_LINES, _LONGEST_LINE = 64, 1000


def keep(path: str, kept: str, notice: bytes) -> None:
    if os.path.lexists(kept):
        return
    if not _tail(path).endswith(notice):
        _append(path, notice)
    if os.path.getsize(path) <= _LARGEST_COPY:
        try:
            _copy(path, f"{kept}.partial")
            os.rename(f"{kept}.partial", kept)
            return
        except OSError:  # a rename needs no space
            with contextlib.suppress(OSError):
                os.unlink(f"{kept}.partial")
    os.rename(os.path.realpath(path), kept)


def settle(path: str, kept: str, notice: bytes) -> None:
    if not os.path.lexists(kept):
        if notice not in _tail(path):
            _append(path, notice)
        return
    ending = _tail(kept)
    with open(path, "rb") as output:
        was_appended_to = os.pread(output.fileno(), len(ending), os.path.getsize(kept) - len(ending)) == ending
    if was_appended_to:
        os.unlink(kept)
    elif notice not in _tail(path):
        _append(path, notice + os.fsencode(f"{_KEPT}{kept}\n"))


def find(path: str, words: bytes) -> None:
    for rest in _tail(path, _SEARCHED).split(words)[1:][-_MAX_LINES:]:
        line, end, _ = rest[:_LONGEST_LINE].partition(b"\n")
        sys.stdout.buffer.write((words + line + end) * bool(end))


def last(path: str) -> None:
    """In a file that was emptied, the notice of the last restart can come after this run's first lines."""
    tail = _tail(path, _SEARCHED)
    since = tail.rpartition(_NOTICE)[2]
    sys.stdout.buffer.write((tail if since.partition(b"\n")[2].startswith(_KEPT.encode()) else since) + b"\n")


def _name_of_copy(path: str, run: str, notice: bytes) -> str:
    """The first that is free or holds this run, since earlier jobs may have had the same output file."""
    name, number = f"{path}.run{run}", 1
    while os.path.lexists(name):
        if os.path.isfile(name) and os.access(name, os.R_OK) and _tail(name).endswith(notice):
            break
        name = f"{path}.run{run}.{(number := number + 1)}"
    return name


def _tail(path: str, size: int = _COMPARED) -> bytes:
    with open(path, "rb") as output:
        return os.pread(output.fileno(), size, max(0, os.path.getsize(path) - size))


def _append(path: str, text: bytes) -> None:
    is_in_a_line = _tail(path)[-1:] not in (b"", b"\n")
    with open(path, "ab") as output:
        output.write(b"\n" * is_in_a_line + text)


def _copy(path: str, copy: str) -> None:
    with open(path, "rb") as source, open(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as target:
        os.fchmod(target.fileno(), stat.S_IMODE(os.fstat(source.fileno()).st_mode))
        while chunk := source.read(1 << 20):
            target.write(chunk)


def main(deed: str, run: str, notice: str, *paths: str) -> str | None:
    problems = []
    for path in filter(os.path.isfile, paths):
        try:
            if deed == "find":
                find(path, os.fsencode(notice))
            elif deed == "last":
                last(path)
            else:
                line = os.fsencode(f"{notice}\n")
                (keep if deed == "keep" else settle)(path, _name_of_copy(path, run, line), line)
        except OSError as error:
            problems.append(f"{error.filename or path}: {error.strerror}")
    return "; ".join(problems) or None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
