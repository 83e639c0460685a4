"""Turns files, folders and standard input into blocks of plain lines, however they were saved."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from slurmrecover.errors import SlurmRecoverError

MAX_LINE = 8192  # a kernel record has at most 1,024 bytes, which escapes and journald's fields can multiply
MAX_DOCUMENT = 32_000_000  # of JSON, which takes ten times as much memory once it is parsed
STANDARD_INPUT = "-"
UNNAMED = "in "
_BLOCK = 1 << 18
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_UNREADABLE = {
    b"LPKSHHRH": "is a binary journald file; use: journalctl --file FILE -o json | slurmrecover scan -",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; use: zstdcat FILE | slurmrecover scan -",
    b"\x04\x22\x4d\x18": "is compressed with lz4; use: lz4cat FILE | slurmrecover scan -",
    b"PK\x03\x04": "is a zip archive; use: unzip -p FILE | slurmrecover scan -",
}
_COLOURS = re.compile(rb"\x1b\[[0-9;]{0,40}[mK]")
_ROTATION = re.compile(r"(.*?)(?:\.(\d{1,3})|-(\d{8,10}))?(?:\.(?:gz|bz2|xz))?", re.DOTALL)


class UnreadableError(SlurmRecoverError):
    pass


class ForeignFormatError(UnreadableError):
    pass


def list_files(names: Sequence[str], complain: Callable[[str], None]) -> list[tuple[str, bool]]:
    """Each file, and whether it was named rather than found in a folder."""
    files = []
    for name in names:
        if name == STANDARD_INPUT or not os.path.isdir(name):
            files.append((name, True))
            continue
        walk = os.walk(name, onerror=lambda error: complain(f"Cannot read {error.filename}: {error.strerror}."))
        found = [
            path for folder, _, inside in walk for each in inside if os.path.isfile(path := f"{Path(folder, each)}")
        ]
        if not found:
            complain(f"The folder {name} has no files.")
        files += [(path, False) for path in found]
    # Rotated logs go oldest first, also when a shell has expanded them in another order.
    first_place = {_age(name)[0]: place for place, (name, _) in reversed(list(enumerate(files)))}
    return sorted(
        dict(files).items(), key=lambda each: (first_place[_age(each[0])[0]] if each[1] else -1, _age(each[0]))
    )


def host_of(name: str) -> str:
    """Stands in for the host of a log that names none: the same for all its rotations."""
    return UNNAMED + _age(name)[0]


def _age(name: str) -> tuple[str, int, str]:
    base, number, date = cast(re.Match[str], _ROTATION.fullmatch(name)).groups()
    return base, -int(number or 0), date or "~"


def blocks(name: str, advance: Callable[[int], None]) -> Iterator[bytes]:
    """Whole lines. `advance` gets the stored bytes that were read.

    A line of more than MAX_DOCUMENT bytes loses its middle, and is the first of its block.
    """
    rest = bytearray()
    for chunk in _text(name, advance):
        if b"\n" not in chunk and chunk.count(b"\r") > 1:
            chunk = chunk.replace(b"\r", b"\n")
        if end := chunk.rfind(b"\n") + 1:
            yield _cleaned(b"".join((rest, memoryview(chunk)[:end])))
            rest.clear()
        if len(rest) <= MAX_DOCUMENT:
            rest += chunk[end:]
    if rest:
        yield _cleaned(bytes(rest) + b"\n")


def _cleaned(block: bytes) -> bytes:
    if b"\x1b" in block:
        block = _COLOURS.sub(b"", block)
    return block.replace(b"\xc2\xa0", b" ") if b"\xc2" in block else block


def _text(name: str, advance: Callable[[int], None]) -> Iterator[bytes]:
    """UTF-8 or its like, without the NULs that a crash leaves in a log."""
    decoder = None
    for place, chunk in enumerate(_unpacked(name, advance)):
        if place == 0 and chunk[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) and chunk[2:4] != b"\0\0":
            decoder = codecs.getincrementaldecoder("utf-16")("replace")
        if decoder:
            chunk = decoder.decode(chunk).encode()
        yield chunk.replace(b"\0", b"") if b"\0" in chunk else chunk


def _unpacked(name: str, advance: Callable[[int], None]) -> Iterator[bytes]:
    shown = "Standard input" if name == STANDARD_INPUT else name
    try:
        with contextlib.ExitStack() as stack:
            source = sys.stdin.buffer if name == STANDARD_INPUT else stack.enter_context(open(name, "rb", buffering=0))
            raw = io.BufferedReader(cast(io.RawIOBase, source))
            stack.callback(raw.detach)
            start = raw.peek(8)
            for magic, advice in _UNREADABLE.items():
                if start.startswith(magic):
                    raise ForeignFormatError(f"{shown} {advice}")
            unpack = next((unpack for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), None)
            stream = stack.enter_context(unpack(raw)) if unpack else raw
            is_seekable, position = raw.seekable(), 0
            # One read at a time, so that what precedes damage is kept.
            while chunk := stream.read1(_BLOCK):
                if position == 0 and chunk[257:262] == b"ustar":
                    raise ForeignFormatError(f"{shown} is a tar archive; unpack it, and scan the folder.")
                before, position = position, raw.tell() if is_seekable else position + len(chunk)
                advance(position - before)
                yield chunk
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bzip2 report damage as one without a number
            fix = "; run this as root" if isinstance(error, PermissionError) else ""
            raise UnreadableError(f"Cannot read {shown}: {error.strerror}{fix}.") from None
        raise UnreadableError(f"{shown} is damaged or truncated ({error}), and was read only up to there.") from None
