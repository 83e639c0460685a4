"""Opens the fleet database, on SQLite or PostgreSQL, and brings it to this release's format."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet.store import schema
from slurmrecover.system.text import printable, readable

_MIGRATION_LOCK = 0x736C7572
_NAMES_AT_ONCE = 5000
Row = dict[str, Any]


class DatabaseError(SlurmRecoverError):
    pass


class Database:
    def __init__(self, location: str, must_exist: bool = False) -> None:
        url = _url(location)
        self.name = url.set(query={}, database=url.database and readable(url.database)).render_as_string()
        self._is_sqlite = url.drivername == "sqlite"
        if self._is_sqlite and must_exist and not os.path.exists(url.database or ""):
            raise DatabaseError(f"There is no database {url.database}; give the same --db as the collector uses.")
        options = {"timeout": 30} if self._is_sqlite else {"connect_timeout": 10, "options": "-c jit=off"}
        self._engine = sql.create_engine(url, connect_args=options, pool_pre_ping=True, hide_parameters=True)
        if self._is_sqlite:
            sql.event.listen(self._engine, "connect", _set_up_sqlite)
        self._migrate()

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = printable(str(getattr(error, "orig", error)).partition("\n")[0], 300)
            raise DatabaseError(f"The database {self.name} cannot be used ({cause}).") from error

    @contextlib.contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        with self.reading() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        known = [each.revision for each in ScriptDirectory.from_config(config).walk_revisions()]
        with self.reading() as connection:
            found = MigrationContext.configure(connection).get_current_heads()
            is_foreign = not found and sql.inspect(connection).get_table_names()
        if is_foreign:
            raise DatabaseError(f"{self.name} holds another program's tables; give --db an empty database.")
        if not set(found) <= set(known):
            raise DatabaseError(f"{self.name} was written by a newer slurmrecover, or another program; upgrade.")
        if found != (known[0],):
            with self.writing() as connection:
                if not self._is_sqlite:
                    connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                config.attributes["connection"] = connection
                command.upgrade(config, "head")


def _url(location: str) -> sql.URL:
    try:
        url = sql.make_url(location) if "://" in location else sql.URL.create("sqlite", database=location)
    except (ArgumentError, ValueError):
        url = sql.URL.create("")
    backend = url.drivername.partition("+")[0]
    if backend in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite" or url.database in (None, "", ":memory:"):
        raise DatabaseError("Give --db a file, sqlite:///FILE or postgresql://USER@HOST/DATABASE.")
    return url.set(drivername="sqlite")


def _set_up_sqlite(connection: Any, _: object) -> None:
    """A commit that a power cut takes is sent again, since its receipt goes with it."""
    connection.isolation_level = None
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA mmap_size = 1073741824")


def put(
    connection: sql.Connection,
    table: sql.Table,
    rows: Iterable[Mapping[str, Any]],
    if_known: Literal["keep", "replace", "add"] = "replace",
) -> None:
    if not (rows := list(rows)):
        return
    insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)
    others = [each for each in table.c if not each.primary_key]
    changes = {
        each: each + insert.excluded[each.name] if if_known == "add" else insert.excluded[each.name] for each in others
    }
    if if_known == "keep":
        connection.execute(insert.on_conflict_do_nothing(), rows)
    else:
        connection.execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes), rows)


def claim_nodes(
    connection: sql.Connection,
    names: Collection[str],
    source: str,
    rename: Callable[[sql.Connection, Collection[str]], None] = lambda connection, missing: None,
) -> dict[str, Row]:
    """Their rows, locked in one order against another writer. Those that `rename` does not find are made."""
    in_order, found = sorted(names), dict[str, Row]()
    for start in range(0, len(in_order), _NAMES_AT_ONCE):
        some = in_order[start : start + _NAMES_AT_ONCE]
        query = sql.select(schema.nodes).where(schema.nodes.c.name.in_(some)).order_by("name").with_for_update()
        rows = connection.execute(query).all()
        if missing := set(some) - {row.name for row in rows}:
            rename(connection, missing)
            put(connection, schema.nodes, (schema.new_node(name, source) for name in sorted(missing)), "keep")
            rows = connection.execute(query).all()
        found |= {row.name: row._asdict() for row in rows}
    return found
