"""The node's durable memory: its state, its decisions, each action's intent and result, and its telemetry."""

import contextlib
import errno
import fcntl
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import structlog

from slurmrecover.core import facts
from slurmrecover.core.health.trends import Trends
from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.anomalies import Anomaly
from slurmrecover.core.model.job_history import Interruption
from slurmrecover.core.model.samples import Sample
from slurmrecover.core.model.state import NodeState
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.log_file import Place
from slurmrecover.protocol import daemon as wire
from slurmrecover.system import json_codec
from slurmrecover.system.text import printable, readable

FORMAT_VERSION = 2
_ROWS_KEPT = 100_000
_CODE = "CASE WHEN json_valid(facts) THEN json_extract(facts, '$.code') END"
_EVENT = f"id, at, kind, text, incident, job, COALESCE({_CODE}, '') AS code"
_RETRY_SECONDS = 5.0
_MAX_ANOMALIES = 100
# A commit then survives the daemon's death without waiting for the disk, which would delay a drain.
_SPEED = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY CHECK (id = 1), json TEXT NOT NULL, cursor TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL,
    incident INTEGER, job INTEGER, uid INTEGER, story TEXT, facts TEXT
);
CREATE INDEX IF NOT EXISTS events_by_job ON events (job) WHERE job IS NOT NULL;
CREATE TABLE IF NOT EXISTS actions (
    id INTEGER PRIMARY KEY, began REAL NOT NULL, subject TEXT NOT NULL, phase TEXT NOT NULL,
    ended REAL, outcome TEXT, detail TEXT
);
CREATE TABLE IF NOT EXISTS samples (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, json BLOB NOT NULL, score REAL NOT NULL, seconds REAL NOT NULL
);
CREATE TABLE IF NOT EXISTS trends (id INTEGER PRIMARY KEY CHECK (id = 1), at REAL NOT NULL, json TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
"""
_log = structlog.get_logger()


class Cursor(msgspec.Struct):
    """How far the kernel's messages have been read, and our events posted."""

    record: int = -1  # of /dev/kmsg, in this boot
    syslog: Place | None = None
    posted: int | None = None  # None while there is no webhook


class Journal:
    """Neither a damaged file nor a full disk stops the daemon: it starts afresh, or keeps the journal in memory."""

    def __init__(self, folder: Path) -> None:
        self.problem = ""  # why it is not on disk
        self.news: list[str] = []
        self.saved_state, self.saved_cursor = NodeState(), Cursor()
        self._path = folder / "journal.sqlite"
        self._in_memory, self._tried_disk = False, 0.0
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(folder, os.O_RDONLY | os.O_CLOEXEC)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                self._open()
            except (sqlite3.DatabaseError, msgspec.DecodeError, ValueError) as error:
                if not _is_damage(error):
                    raise
                self._set_aside(error)
                self._open()
        except BlockingIOError:
            raise SlurmRecoverError(f"Another slurmrecover daemon is using {folder}; stop that one first.") from None
        except (OSError, sqlite3.OperationalError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            if not _is_the_disks_fault(error, folder):
                raise SlurmRecoverError(
                    f"The state folder {folder} cannot be written ({cause}); run as root, or set paths.state in "
                    "the config to a writable local folder."
                ) from None
            self._move_to_memory(cause)

    def _open(self) -> None:
        self._database = sqlite3.connect(self._path)
        if self._database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
            raise SlurmRecoverError(f"{self._path} was written by a newer slurmrecover; upgrade this one.")
        self._database.executescript(_SPEED + _SCHEMA)
        self._load()

    def _load(self) -> None:
        saved, cursor = self._database.execute("SELECT json, cursor FROM state").fetchone() or ("{}", "{}")
        self.saved_state = msgspec.convert(
            _migrated(json_codec.decode(str(saved), dict[str, Any])), NodeState, str_keys=True
        )
        self.saved_cursor = json_codec.decode(str(cursor), Cursor)

    def _set_aside(self, error: Exception) -> None:
        kept = f"{self._path}.damaged-{time.time_ns()}"
        for ending in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{self._path}{ending}", kept + ending)
        self._database.close()
        cause = printable(str(error), 120)
        self.news.append(f"The journal was damaged ({cause}), so a new one was created. The old one is kept as {kept}.")

    def _move_to_memory(self, cause: str) -> None:
        """With what can still be read. A locked file needs no shared memory, for which there may be no room."""
        self.problem = f"The journal cannot be written ({cause}), and is kept in memory until it can."
        self._in_memory, self._tried_disk = True, time.monotonic()
        with contextlib.suppress(AttributeError):
            self._database.close()
        self._database = sqlite3.connect(":memory:")
        with (
            contextlib.suppress(sqlite3.Error, UnicodeDecodeError),
            contextlib.closing(sqlite3.connect(self._path)) as disk,
        ):
            disk.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._database.executescript(_SCHEMA)
            rows = disk.execute("SELECT * FROM state").fetchall()
            self._database.executemany("INSERT INTO state VALUES (?, ?, ?)", rows)
            # So that the events in memory are numbered after those on disk.
            rows = disk.execute("SELECT * FROM events ORDER BY id DESC LIMIT 1000").fetchall()
            self._database.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self._database.executescript(_SCHEMA)
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            self._load()
        _log.error(self.problem)

    def _return_to_disk(self) -> None:
        self._tried_disk = time.monotonic()
        with contextlib.suppress(sqlite3.Error, OSError), contextlib.ExitStack() as undo:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            disk = undo.enter_context(contextlib.closing(sqlite3.connect(self._path)))
            disk.executescript(_SPEED + _SCHEMA)
            with disk:
                for table, cells in (("state", 3), ("events", 9)):
                    rows = self._database.execute(f"SELECT * FROM {table}")
                    disk.executemany(f"REPLACE INTO {table} VALUES ({', '.join('?' * cells)})", rows)
            undo.pop_all()
            self._database.close()
            self._database, self._in_memory, self.problem = disk, False, ""

    def _write(self, change: Callable[[sqlite3.Connection], int | None]) -> int | None:
        try:
            with self._database:
                added = change(self._database)
        except sqlite3.Error as error:
            if self._in_memory:
                return None
            if _is_damage(error):
                with contextlib.suppress(OSError):
                    self._set_aside(error)
                    _log.error(self.news[-1])
            self._move_to_memory(str(error))
            return self._write(change)
        self.fix()
        return added

    def fix(self) -> None:
        """Cheap enough to call often."""
        if self._in_memory and time.monotonic() - self._tried_disk > _RETRY_SECONDS:
            self._return_to_disk()

    def sync(self) -> bool:
        """Whether all that was recorded would now survive a power cut."""
        if self._in_memory:
            self._return_to_disk()
        with contextlib.suppress(sqlite3.Error):
            return not self._in_memory and self._database.execute("PRAGMA wal_checkpoint(FULL)").fetchone()[0] == 0
        return False

    def read(self, query: str, values: Mapping[str, float | None]) -> list[Any]:
        try:
            return self._database.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise SlurmRecoverError(f"The journal cannot be read ({error}); the daemon keeps running.") from None

    def record(self, state: NodeState, cursor: Cursor, notes: Sequence[Note], before: NodeState | None = None) -> None:
        """`before` is the state from which the notes led to this one."""

        def change(database: sqlite3.Connection) -> None:
            texts = [json_codec.encode(each).decode() for each in (state, cursor)]
            database.execute("REPLACE INTO state VALUES (1, ?, ?)", texts)
            for note in notes:
                story = json_codec.encode_readable(note.story).decode() if note.story else None
                figures = json_codec.encode_readable(facts.of_note(note, before or state, state)).decode()
                row = (time.time(), note.kind, readable(note.text), note.incident, note.job, note.uid, story, figures)
                added = database.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
                database.execute("DELETE FROM events WHERE id <= ? - ?", (added, _ROWS_KEPT))

        self._write(change)

    def record_intent(self, subject: str, phase: str) -> int | None:
        def change(database: sqlite3.Connection) -> int | None:
            row = (time.time(), subject, phase)
            added = database.execute("INSERT INTO actions (began, subject, phase) VALUES (?, ?, ?)", row).lastrowid
            database.execute("DELETE FROM actions WHERE id <= ? - ?", (added, _ROWS_KEPT))
            return added

        return self._write(change)

    def record_result(self, intent: int | None, outcome: str, detail: str) -> None:
        query = "UPDATE actions SET ended = ?, outcome = ?, detail = ? WHERE id = ? AND ended IS NULL"
        self._write(lambda database: database.execute(query, (time.time(), outcome, detail, intent)).rowcount)

    def record_sample(self, sample: Sample, trends: Trends, kept: int, score: float, seconds: float) -> None:
        """They are counted, not dated, so that a clock that jumps costs none. Without a disk they are dropped."""

        def change(database: sqlite3.Connection) -> None:
            row = (sample.at, zlib.compress(msgspec.json.encode(sample), 1), score, seconds)
            added = database.execute("INSERT INTO samples VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
            database.execute("DELETE FROM samples WHERE id <= ? - ?", (added, kept))
            database.execute("REPLACE INTO trends VALUES (1, ?, ?)", (sample.at, msgspec.json.encode(trends).decode()))

        self.fix()
        if not self._in_memory:
            self._write(change)

    def trends(self) -> tuple[Trends, float | None]:
        """With the time at which they were saved."""
        with contextlib.suppress(SlurmRecoverError, msgspec.DecodeError, TypeError):
            for at, text in self.read("SELECT at, json FROM trends", {}):
                return msgspec.json.decode(text, type=Trends), float(at)
        return Trends(), None

    def samples(self, after: int | None, limit: int) -> wire.Samples:
        """Oldest first: those just after one, or else the newest."""
        query = (
            "SELECT id, json FROM samples WHERE id > COALESCE(:after, (SELECT MAX(id) FROM samples) - :limit) "
            "ORDER BY id LIMIT :limit"
        )
        found = wire.Samples([], after or 0)
        for number, packed in self.read(query, {"after": after, "limit": limit}):
            found.last = number
            found.samples += filter(None, [unpack_sample(packed)])
        return found

    def events(
        self, after: int, limit: int, owner: int | None, since: float = 0.0, job: int | None = None
    ) -> list[wire.JournalEvent]:
        """The newest ones, oldest first. With `owner`, other users' jobs are left out."""
        rows = self.read(
            f"SELECT {_EVENT} FROM events "
            "WHERE id > :after AND at >= :since AND (:job IS NULL OR job = :job) "
            "AND (:owner IS NULL OR job IS NULL OR uid = :owner) ORDER BY id DESC LIMIT :limit",
            {"after": after, "owner": owner, "limit": limit, "since": since, "job": job},
        )
        return [wire.JournalEvent(*row) for row in rows][::-1]

    def last_event(self) -> int:
        return int(self.read("SELECT COALESCE(MAX(id), 0) FROM events", {})[0][0])

    def was_acted_on(self, fault: wire.JournalEvent) -> bool:
        query = (
            "SELECT 1 FROM events "
            "WHERE id BETWEEN :id - 1000 AND :id + 1000 AND incident = :incident AND kind != 'fault' LIMIT 1"
        )
        return bool(self.read(query, {"id": fault.id, "incident": fault.incident}))

    def stories(self, job: int, owner: int | None) -> wire.History:
        rows = self.read(
            "SELECT kind, story FROM events "
            "WHERE job = :job AND story IS NOT NULL AND (:owner IS NULL OR uid = :owner) ORDER BY id",
            {"job": job, "owner": owner},
        )
        stories = [msgspec.json.decode(story, type=Interruption) for kind, story in rows if kind != "sighting"]
        anomalies = [msgspec.json.decode(story, type=Anomaly) for kind, story in rows if kind == "sighting"]
        # A restart in place that became a requeue has the same fault, and is told once.
        latest = {(each.attempt, each.at): each for each in stories}.values()
        return wire.History(list({each.key: each for each in latest}.values()), anomalies[-_MAX_ANOMALIES:])

    def faults_since(self, moment: float, limit: int) -> list[wire.JournalEvent]:
        """The newest ones of the hardware's, oldest first."""
        query = (
            f"SELECT {_EVENT} FROM (SELECT * FROM events ORDER BY id DESC LIMIT 1000) "
            "WHERE kind = 'fault' AND at >= :moment AND code = 'fault.seen' "
            "ORDER BY id DESC LIMIT :limit"
        )
        return [wire.JournalEvent(*row) for row in self.read(query, {"moment": int(moment), "limit": limit})][::-1]

    def events_of(self, incident: int) -> list[wire.JournalEvent]:
        """Without users' jobs, since they are meant for people outside."""
        query = f"SELECT {_EVENT} FROM events WHERE incident = :incident AND job IS NULL"
        return [wire.JournalEvent(*row) for row in self.read(f"{query} ORDER BY id LIMIT 200", {"incident": incident})]


def _migrated(state: dict[str, Any]) -> dict[str, Any]:
    """In version 1 a recovery's fields were flat, and a flag stood for the phase `expediting`."""
    for old in (each for each in state.get("recoveries", {}).values() if "options" in each):
        old |= {"save": old["options"] | old, "restarts": dict(old), "placement": dict(old)}
        if old.get("expedited") and "flushing" in old.get("entered", ()):
            old["entered"]["expediting"] = old["entered"].pop("flushing")
            old["phase"] = old["phase"].replace("flushing", "expediting")
    return state


def unpack_sample(packed: bytes) -> Sample | None:
    """None for a damaged one."""
    with contextlib.suppress(zlib.error, msgspec.DecodeError, TypeError):
        return msgspec.json.decode(zlib.decompress(packed), type=Sample)
    return None


def _is_damage(error: Exception) -> bool:
    """Rather than a disk that is full or closed to us."""
    return not isinstance(error, sqlite3.OperationalError) or str(error).startswith(("no such", "Could not decode"))


def _is_the_disks_fault(error: Exception, folder: Path) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO)
    # SQLite cannot tell a missing right from a disk that has no room, or has turned read-only.
    return os.access(folder, os.W_OK) or bool(os.statvfs(folder).f_flag & os.ST_RDONLY)
