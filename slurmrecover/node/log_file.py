"""Follows a log file through rotation and truncation, from a place that survives restarts."""

import asyncio
import contextlib
import os
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import aiofiles
import aiofiles.os
from aiofiles.threadpool.binary import AsyncFileIO
from msgspec import Struct
from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer

_CHUNK = 1 << 16
_CHECKED_BYTES = 128
_LOOK_SECONDS = 1.0  # for file systems that send no events
_QUIET_EVENTS = ("opened", "closed_no_write")


class Place(Struct, frozen=True):
    inode: int
    offset: int
    check: int  # of the bytes before the offset, which differ once the file has been emptied and filled again


@dataclass
class _Open:
    file: AsyncFileIO
    place: Place


class _Waker(FileSystemEventHandler):
    def __init__(self, name: str, changed: asyncio.Event) -> None:
        self._name = name
        self._changed = changed
        self._loop = asyncio.get_running_loop()

    def on_any_event(self, event: FileSystemEvent) -> None:
        is_ours = Path(os.fsdecode(event.src_path)).name.startswith(self._name)
        if is_ours and event.event_type not in _QUIET_EVENTS and not self._changed.is_set():
            self._loop.call_soon_threadsafe(self._changed.set)


class LogFile:
    def __init__(self, path: Path, place: Place | None) -> None:
        self.place = place  # behind the lines that were last yielded
        self.problem = "starting"
        self.caught_up = False  # else the lines were in the file before we opened it, or it was written anew
        self.fresh_starts = 0
        self._path = path
        self._files: list[_Open] = []  # the rotated one first, to which the logger writes until it is told

    async def lines(self) -> AsyncIterator[list[bytes]]:
        changed, observer = asyncio.Event(), Observer()
        with contextlib.suppress(OSError):  # no such folder yet, or no inotify watches left
            observer.schedule(_Waker(self._path.name, changed), str(self._path.parent))
            observer.start()
        try:
            while True:
                changed.clear()
                try:
                    async for lines in self._waiting():
                        yield lines
                    self.problem, self.caught_up = "", True
                except OSError as error:
                    self.problem = f"{self._path} cannot be read: {error.strerror}"
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(changed.wait(), _LOOK_SECONDS)
        finally:
            observer.stop()
            for each in self._files:
                await each.file.close()

    async def _waiting(self) -> AsyncIterator[list[bytes]]:
        if not self._files and self.place:
            await self._open_where_we_were(self.place)
        failure = None
        try:
            inode = (await aiofiles.os.stat(self._path)).st_ino
            if not self._files or self._files[-1].place.inode != inode:
                self._files.append(await _open(self._path))
                self._start_afresh()
        except OSError as error:
            failure = error
        for each in self._files:
            while lines := await self._read(each):
                # Once the new file has begun, the place stays with it.
                if each is self._files[-1] or not self._files[-1].place.offset:
                    self.place = each.place
                yield lines
        while len(self._files) > 2:
            await self._files.pop(0).file.close()
        if len(self._files) == 2 and not os.fstat(self._files[0].file.fileno()).st_nlink:
            await self._files.pop(0).file.close()  # deleted, and its space is wanted back
        if failure:
            raise failure

    def _start_afresh(self) -> None:
        self.caught_up = False
        self.fresh_starts += 1

    async def _open_where_we_were(self, place: Place) -> None:
        """The file may have been rotated while no daemon ran."""
        for name in await aiofiles.os.listdir(self._path.parent):
            path = self._path.with_name(name)
            with contextlib.suppress(OSError):
                if name.startswith(self._path.name) and (await aiofiles.os.stat(path)).st_ino == place.inode:
                    self._files = [_Open((await _open(path)).file, place)]
                    return

    async def _read(self, log: _Open) -> list[bytes]:
        """The next whole lines."""
        place = log.place
        known = min(place.offset, _CHECKED_BYTES)
        await log.file.seek(place.offset - known)
        data = await log.file.read(known + _CHUNK)
        if zlib.crc32(data[:known]) != place.check:
            log.place = Place(place.inode, 0, 0)
            self._start_afresh()
            return await self._read(log)
        # A line that fills the chunk is taken as it is.
        end = data.rfind(b"\n", known) + 1 or (len(data) if len(data) == known + _CHUNK else 0)
        if not end:
            return []
        log.place = Place(place.inode, place.offset + end - known, zlib.crc32(data[:end][-_CHECKED_BYTES:]))
        return data[known:end].removesuffix(b"\n").split(b"\n")


async def _open(path: Path) -> _Open:
    file = await aiofiles.open(path, "rb", buffering=0)
    return _Open(file, Place(os.fstat(file.fileno()).st_ino, 0, 0))
