"""The fleet database's tables. Times are seconds since the epoch. A change here needs a migration."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, MetaData, Table, Text

HOUR, DAY = 3600, 86400
DAEMON, IMPORTED, GENERATED = "daemon", "imported", "generated"
# Each is a sum over samples. `heat` is the hottest GPU's degrees and `use` a mean percentage, both times seconds.
SUMS = (
    *("seconds", "score", "gpu_seconds", "allocated_seconds"),
    *("heat", "heat_seconds", "loaded_heat", "loaded_heat_seconds"),
    *("use", "use_seconds", "allocated_use", "allocated_use_seconds"),
)
NO_NODE = 0  # of an interruption's row that only holds its resumption, for the rows of the nodes that tell of it
metadata = MetaData()


def _key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _all(kind: Any, *names: str, nullable: bool = False) -> list[Column[Any]]:
    return [Column(name, kind, nullable=nullable) for name in names]


nodes = Table(
    "nodes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    *_all(Text, "source", "model", "zone", "region", "product", "versions", "mode", "status", "boards"),
    *_all(Integer, "gpus"),
    *_all(Boolean, "has_news", "is_wary", "has_drift"),
    *_all(Double, "first_at", "seen_at", "silent_at", "out_since", "score", "clock_error", nullable=True),
    Column("heat", Double),  # of its hottest GPU, in its latest sample
    *_all(BigInteger, "event_id", "point_id", "lost_events", "lost_points"),
    *_all(Double, "event_at", "point_at"),
)
events = Table(
    "events",
    metadata,
    _key("node", Integer),
    _key("at", Double),
    _key("number", BigInteger),
    *_all(Text, "kind", "text"),
    *_all(BigInteger, "job", "uid", nullable=True),
    *_all(Text, "fault", "sighting", nullable=True),
    Index("events_by_job", "job"),
)
faults = Table(
    "faults",
    metadata,
    _key("node", Integer),
    _key("key", Text),
    *_all(Double, "at"),
    *_all(Text, "kind", "label", "explanation", "part", "phase", "verdict", "lines", "board"),
    Column("import_id", Integer),
    *_all(Boolean, "is_rated"),  # the GPU-hours in which it came are known
    Index("faults_by_time", "at"),
)
interruptions = Table(
    "interruptions",
    metadata,
    _key("job", BigInteger),
    _key("attempt", BigInteger),
    _key("node", Integer),
    _key("key", Double),
    *_all(Double, "at", "seconds"),
    *_all(BigInteger, "launch"),
    *_all(Integer, "nodes", "gpus"),
    *_all(BigInteger, "uid", nullable=True),
    *_all(Text, "target", "name", "partition", "user_name", "account", "occasion", "story", "result"),
    *_all(Text, "fault", nullable=True),
    Column("checked_at", Double),  # see results.py
    Index("interruptions_by_time", "at"),
    Index("interruptions_followed", "checked_at"),
)
outages = Table(
    "outages",
    metadata,
    _key("node", Integer),
    _key("began", Double),
    Column("ended", Double),
    *_all(Boolean, "is_imported"),
)
points = Table(
    "points", metadata, _key("node", Integer), _key("at", Double), *_all(Text, "json"), sqlite_with_rowid=False
)
hours, days = (
    Table(
        name, metadata, _key("began", BigInteger), _key("node", Integer), *_all(Double, *SUMS), sqlite_with_rowid=False
    )
    for name in ("hours", "days")
)
imported_days = Table(
    "imported_days",
    metadata,
    _key("began", BigInteger),
    *(_key(name, Text) for name in ("model", "zone", "region")),
    *_all(Double, "gpu_seconds"),
)
imports = Table(
    "imports",
    metadata,
    Column("id", Integer, primary_key=True),
    *_all(Text, "files", "label", "model", "zone", "region", "faults"),  # `label` is the model as it was given
    *_all(BigInteger, "began", "ended"),  # its whole days
    *_all(Integer, "gpus"),
    *_all(Integer, "fleet_size", "replaced_by", nullable=True),
)
slurm_out = Table("slurm_out", metadata, _key("name", Text), *_all(Text, "json"))  # the nodes that Slurm has out
tasks = Table("tasks", metadata, _key("name", Text), Column("done_at", Double), *_all(Text, "problem"))
outbox = Table("outbox", metadata, Column("id", Integer, primary_key=True), *_all(Double, "at"), *_all(Text, "json"))


def new_node(name: str, source: str) -> dict[str, Any]:
    blanks = {Text: "", Boolean: False}
    row = {each.name: None if each.nullable else blanks.get(type(each.type), 0) for each in nodes.c[1:]}
    return row | {"name": name, "source": source, "versions": "{}", "status": "{}", "boards": "[]"}
