"""The task that `caches.py` runs on a node: it offers the compilers' caches, says what it lacks, or receives that.

It runs in the job's container, so it needs only the standard library and `mounts.py`, which is sent with it.
An entry is the files of one folder, such as those of one Triton kernel.
"""

import contextlib
import fcntl
import getpass
import json
import os
import re
import shutil
import signal
import stat
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from typing import Any

from slurmrecover.system.mounts import IN_MEMORY, OVERLAYS, mount_of

MARK = "slurmrecover-caches"  # before each line of ours, since a container or a task prolog can print too
SECONDS = 300
_MAX_BYTES, _MAX_FILES = 1 << 30, 50_000
_MAX_PIECE = 800  # srun may put another node's output into a line of more than 1,024 bytes
_CHUNK = 1 << 20
_FREE_SHARE, _ENOUGH_FREE = 0.1, 10 << 30  # one of them stays free
_SETTLED_SECONDS = 60.0
_LOCAL = (*IN_MEMORY, *OVERLAYS, "ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs")
_UNFINISHED = re.compile(r"\.|tmp\.pid_|locks$")
_STAGING = ".slurmrecover-"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# With a `root`, a `path` of names below it, and `files`, each with a `name`, `size`, `mode` and `mtime`.
Entry = dict[str, Any]


def cache_folders() -> list[str]:
    """By the rules of `torch._inductor.runtime.cache_dir_utils` and `triton.knobs`."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    default, get = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}"), os.environ.get
    triton = get("TRITON_CACHE_DIR") or os.path.join(get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "cache")
    named = (get("TORCHINDUCTOR_CACHE_DIR") or default, triton, os.path.join(default, "precompiled_headers"))
    folders = sorted({os.path.abspath(each) for each in named})
    return [each for each in folders if not any(each.startswith(f"{other}/") for other in folders)]


def _nearest(path: str) -> str:
    return path if os.path.lexists(path) else _nearest(os.path.dirname(path))


def _is_local(root: str) -> bool:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, folder := os.open(_nearest(root), os.O_PATH))
        return (mount := mount_of(folder)) is not None and mount.kind in _LOCAL


@contextlib.contextmanager
def _own_folder(root: str, path: list[str], makes: bool = False) -> Iterator[int]:
    """Follows no link below the root. In /tmp, anyone could have made the root first."""
    if os.lstat(nearest := _nearest(root)).st_uid not in (0, os.getuid()):
        raise PermissionError(f"{nearest} belongs to another user")
    if makes:
        os.makedirs(root, 0o700, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = None
        for name in (os.path.realpath(root), *path):
            if makes and folder is not None:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            stack.callback(os.close, folder := os.open(name, _FOLDER, dir_fd=folder))
            if os.fstat(folder).st_uid != os.getuid():
                raise PermissionError(f"a folder in {root} belongs to another user")
        assert folder is not None
        yield folder


def _is_whole(name: str, folder: int, status: os.stat_result) -> bool:
    """A linker writes in place. The kernel refuses a read lease while a file is open for writing."""
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return False
        except OSError:
            return time.time() - status.st_mtime > _SETTLED_SECONDS
    return True


def _entries_in(root: str) -> Iterator[Entry]:
    if not _is_local(root):
        return
    with _own_folder(root, []) as top:
        for path, folders, names, folder in os.fwalk(dir_fd=top):
            folders[:] = [name for name in folders if not _UNFINISHED.match(name)]
            with contextlib.suppress(OSError):  # it has changed meanwhile
                found = {name: os.lstat(name, dir_fd=folder) for name in names if not _UNFINISHED.match(name)}
                found = {name: each for name, each in found.items() if stat.S_ISREG(each.st_mode) and each.st_size}
                if found and all(_is_whole(name, folder, each) for name, each in found.items()):
                    files = [
                        {"name": name, "size": each.st_size, "mode": each.st_mode & 0o755, "mtime": each.st_mtime_ns}
                        for name, each in found.items()
                    ]
                    yield {"root": root, "path": path.split("/")[1:], "files": files}


def _newest_entries() -> list[Entry]:
    """As many as the limits allow. A cache can hold years of other jobs' kernels."""
    found: list[Entry] = []
    for root in cache_folders():
        with contextlib.suppress(OSError):
            found += _entries_in(root)
    chosen, size, count = [], 0, 0
    for entry in sorted(found, key=lambda each: -max(file["mtime"] for file in each["files"])):
        if size + _size(entry) <= _MAX_BYTES and count + len(entry["files"]) <= _MAX_FILES:
            chosen.append(entry)
            size, count = size + _size(entry), count + len(entry["files"])
    return chosen


def _size(entry: Entry) -> int:
    return sum(file["size"] for file in entry["files"])


def _chunks(size: int) -> Iterator[int]:
    return (min(_CHUNK, size - done) for done in range(0, size, _CHUNK))


def offer() -> None:
    """Reads a rank's variables, lists the entries, reads which files are wanted, and sends those."""
    variables = json.loads(sys.stdin.buffer.readline())
    os.environ.clear()
    os.environ.update(variables)
    print(f"\n{MARK}", json.dumps(_newest_entries()), flush=True)
    for entry in json.loads(sys.stdin.buffer.readline() or "[]"):
        for file in entry["files"]:
            _send(os.path.join(entry["root"], *entry["path"], file["name"]), file)
    sys.stdout.buffer.flush()


def _send(path: str, file: dict[str, Any]) -> None:
    """Always as many bytes as were listed. The checksum after them is wrong if the file has changed since."""
    left, checksum, is_same = file["size"], 0, False
    with contextlib.suppress(OSError), open(path, "rb") as source:
        while left and (data := source.read(min(left, _CHUNK))):
            left, checksum = left - sys.stdout.buffer.write(data), zlib.crc32(data, checksum)
        status = os.fstat(source.fileno())
        is_same = not left and (status.st_size, status.st_mtime_ns) == (file["size"], file["mtime"])
    for size in _chunks(left):
        checksum = zlib.crc32(data := bytes(size), checksum)
        sys.stdout.buffer.write(data)
    sys.stdout.buffer.write((checksum ^ (not is_same)).to_bytes(4, "little"))


def _lacking(entry: Entry) -> set[str]:
    names = {file["name"] for file in entry["files"]}
    with contextlib.suppress(FileNotFoundError), _own_folder(entry["root"], entry["path"]) as folder:
        return names - set(os.listdir(folder))
    return names


def _local_roots(entries: list[Entry]) -> set[str]:
    return set(filter(_is_local, {entry["root"] for entry in entries}))


def compare(entries: list[Entry]) -> str:
    """Prints a digit for each file, which is 1 if this node lacks it."""
    digits, problem, roots = [], "", _local_roots(entries)
    for entry in entries:
        try:
            lacking = _lacking(entry) if entry["root"] in roots else set()
        except OSError as error:
            lacking, problem = set(), str(error)
        digits += ["01"[file["name"] in lacking] for file in entry["files"]]
    for start in range(0, len(digits), _MAX_PIECE):
        _say("+" + "".join(digits[start : start + _MAX_PIECE]))
    return problem


def receive(entries: list[Entry]) -> str:
    """All targets get the same bytes, so it reads past those that it does not take."""
    problem, roots = "", _local_roots(entries)
    for root in roots:
        with contextlib.suppress(OSError):
            _remove_leftovers(root)
    for entry in entries:
        pieces = _pieces(entry)
        try:
            if entry["root"] in roots and (lacking := _lacking(entry)):
                _take(entry, lacking, pieces)
        except OSError as error:
            problem = str(error)
        for _ in pieces:
            pass
    return problem


def _pieces(entry: Entry) -> Iterator[tuple[dict[str, Any], bytes | None]]:
    """Each with its file. None says that the file is not the one that was listed."""
    for file in entry["files"]:
        checksum = 0
        for size in _chunks(file["size"]):
            checksum = zlib.crc32(data := _read(size), checksum)
            yield file, data
        if _read(4) != checksum.to_bytes(4, "little"):
            yield file, None


def _read(size: int) -> bytes:
    if len(data := sys.stdin.buffer.read(size)) < size:
        raise EOFError("the copy was interrupted")
    return data


def _take(entry: Entry, lacking: set[str], pieces: Iterator[tuple[dict[str, Any], bytes | None]]) -> None:
    with _own_folder(root := entry["root"], [], makes=True):
        disk = shutil.disk_usage(root)
    if disk.free - _size(entry) < min(_FREE_SHARE * disk.total, _ENOUGH_FREE):
        raise OSError(f"the disk of {root} is nearly full")
    staging = tempfile.mkdtemp(prefix=_STAGING, dir=root)
    try:
        for file, data in pieces:
            if data is None:
                return  # the next copy takes it
            if file["name"] in lacking:
                with open(path := os.path.join(staging, file["name"]), "ab") as staged:
                    staged.write(data)
        for file in (each for each in entry["files"] if each["name"] in lacking):
            os.chmod(path := os.path.join(staging, file["name"]), file["mode"])
            os.utime(path, ns=(file["mtime"], file["mtime"]))  # Clang compares a header's with its precompiled form
        _publish(staging, root, entry["path"])
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: str, root: str, path: list[str]) -> None:
    """A new folder appears whole. In one that has files, Triton's list of an entry's files comes last."""
    if path:
        with _own_folder(root, path[:-1], makes=True) as parent, contextlib.suppress(OSError):
            return os.rename(staging, path[-1], dst_dir_fd=parent)
    with _own_folder(root, path) as folder:
        for name in sorted(os.listdir(staging), key=lambda name: name.startswith("__grp__")):
            with contextlib.suppress(FileExistsError):
                os.link(os.path.join(staging, name), name, dst_dir_fd=folder)
    return None


def _remove_leftovers(root: str) -> None:
    """Of a task that was killed."""
    with _own_folder(root, []):
        for each in os.scandir(root):
            if each.name.startswith(_STAGING) and time.time() - each.stat().st_mtime > SECONDS:
                shutil.rmtree(each.path)


def _say(text: str) -> None:
    os.write(1, f"\n{MARK} {os.environ.get('SLURMD_NODENAME')} {text}\n".encode(errors="replace"))


def main(role: str) -> None:
    # Signals to the job reach this step too, and a lease that is broken sends SIGIO.
    for name in ("USR1", "USR2", "HUP", "XCPU", "IO"):
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    for name in ("TERM", "ALRM"):
        signal.signal(signal.Signals[f"SIG{name}"], lambda *_: sys.exit(1))
    signal.alarm(SECONDS)
    os.nice(19)
    if role == "offer":
        return offer()
    _say("+")  # it has started
    try:
        problem = (compare if role == "compare" else receive)(json.loads(sys.stdin.buffer.readline()))
    except (OSError, EOFError) as error:
        problem = str(error)
    return _say("=" + " ".join(problem.split())[:200])


if __name__ == "__main__":
    main(sys.argv[1])
