"""The node's durable memory: its state, its decisions, and each action's intent and result."""

import contextlib
import fcntl
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import structlog

from slurmrecover import wire
from slurmrecover.core.messages import Note
from slurmrecover.core.state import NodeState
from slurmrecover.core.trail import Interruption
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.log_file import Place

FORMAT_VERSION = 1
_ROWS_KEPT = 100_000
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY CHECK (id = 1), json TEXT NOT NULL, cursor TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL,
    incident INTEGER, job INTEGER, uid INTEGER, story TEXT
);
CREATE INDEX IF NOT EXISTS events_by_job ON events (job) WHERE job IS NOT NULL;
CREATE TABLE IF NOT EXISTS actions (
    id INTEGER PRIMARY KEY, began REAL NOT NULL, subject TEXT NOT NULL, phase TEXT NOT NULL,
    ended REAL, outcome TEXT, detail TEXT
);
PRAGMA user_version = {FORMAT_VERSION};
"""
_log = structlog.get_logger()


class Cursor(msgspec.Struct):
    """How far the state takes account of the kernel's messages."""

    record: int = -1  # of /dev/kmsg, in this boot
    syslog: Place | None = None


class Journal:
    def __init__(self, folder: Path) -> None:
        path = folder / "journal.sqlite"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._database = sqlite3.connect(path)
            if self._database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise SlurmRecoverError(f"{path} was written by a newer slurmrecover; upgrade this one.")
            # A commit then survives the daemon's death without waiting for the disk, which would delay a drain.
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;" + _SCHEMA)
            saved, cursor = self._database.execute("SELECT json, cursor FROM state").fetchone() or ("{}", "{}")
            self.saved_state = msgspec.json.decode(saved, type=NodeState)
            self.saved_cursor = msgspec.json.decode(str(cursor), type=Cursor)
        except BlockingIOError:
            raise SlurmRecoverError(f"Another slurmrecover daemon is using {folder}; stop that one first.") from None
        except (OSError, sqlite3.OperationalError) as error:
            raise SlurmRecoverError(
                f"The state folder {folder} cannot be written ({getattr(error, 'strerror', error)}); "
                "run as root, or set paths.state in the config to a local folder that can."
            ) from None
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise SlurmRecoverError(f"{path} is damaged ({error}); move it aside to start afresh.") from None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A full disk must not stop a recovery."""
        try:
            with self._database:
                yield self._database
        except sqlite3.Error as error:
            _log.error("The journal cannot be written", cause=str(error))

    def record(self, state: NodeState, cursor: Cursor, notes: Sequence[Note]) -> None:
        with self._transaction() as database:
            texts = [msgspec.json.encode(each).decode() for each in (state, cursor)]
            database.execute("REPLACE INTO state VALUES (1, ?, ?)", texts)
            for note in notes:
                story = msgspec.json.encode(note.story).decode() if note.story else None
                row = (time.time(), note.kind, note.text, note.incident, note.job, note.uid, story)
                added = database.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
                database.execute("DELETE FROM events WHERE id <= ? - ?", (added, _ROWS_KEPT))

    def record_intent(self, subject: str, phase: str) -> int | None:
        added = None
        with self._transaction() as database:
            row = (time.time(), subject, phase)
            added = database.execute("INSERT INTO actions (began, subject, phase) VALUES (?, ?, ?)", row).lastrowid
            database.execute("DELETE FROM actions WHERE id <= ? - ?", (added, _ROWS_KEPT))
        return added

    def record_result(self, intent: int | None, outcome: str, detail: str) -> None:
        with self._transaction() as database:
            row = (time.time(), outcome, detail, intent)
            database.execute("UPDATE actions SET ended = ?, outcome = ?, detail = ? WHERE id = ?", row)

    def events(self, after: int, limit: int, owner: int | None) -> list[wire.JournalEvent]:
        """The newest ones, oldest first. With `owner`, other users' jobs are left out."""
        rows = self._database.execute(
            "SELECT id, at, kind, text, incident, job FROM events "
            "WHERE id > :after AND (:owner IS NULL OR job IS NULL OR uid = :owner) ORDER BY id DESC LIMIT :limit",
            {"after": after, "owner": owner, "limit": limit},
        )
        return [wire.JournalEvent(*row) for row in rows][::-1]

    def stories(self, job: int, owner: int | None) -> list[Interruption]:
        rows = self._database.execute(
            "SELECT story FROM events "
            "WHERE job = :job AND story IS NOT NULL AND (:owner IS NULL OR uid = :owner) ORDER BY id",
            {"job": job, "owner": owner},
        )
        stories = (msgspec.json.decode(story, type=Interruption) for (story,) in rows)
        return list({story.attempt: story for story in stories}.values())
