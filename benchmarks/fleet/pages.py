"""Times every page in every range, over 90 days of generated history."""

import contextlib
import http.client
import time

import sqlalchemy as sql
from load import Collector

from slurmrecover.fleet import generated
from slurmrecover.fleet.pages import ROUTES
from slurmrecover.fleet.selection import RANGES
from slurmrecover.fleet.store import schema
from slurmrecover.fleet.store.database import Database, put
from slurmrecover.fleet.store.rows import as_json

DAYS, HOURS, SAMPLES, TIMES = 90, 168, 1440, 3


def _seed(location: str, count: int) -> list[str]:
    """Returns the paths. The node that is looked at is the one with the most faults, and has a day of samples."""
    now, hits = time.time(), schema.interruptions
    with contextlib.closing(Database(location)) as database:
        generated.fill(database, count, DAYS, now, HOURS)
        with database.writing() as connection:
            worst = sql.select(schema.nodes.c.name, hits.c.node, sql.func.max(hits.c.job))
            worst = worst.join(hits, hits.c.node == schema.nodes.c.id).group_by(schema.nodes.c.name, hits.c.node)
            name, node, job = connection.execute(worst.order_by(sql.func.count().desc())).first()
            points = [generated.Node(0).point(each, now - 60 * each, 60) for each in range(SAMPLES)]
            put(
                connection,
                schema.points,
                ({"node": node, "at": each.at, "json": as_json(each)} for each in points),
            )
            print(f"{count:,} nodes, {connection.scalar(sql.select(sql.func.count()).select_from(hits)):,} faults")
            if connection.dialect.name == "postgresql":
                connection.exec_driver_sql("ANALYZE")  # as autovacuum would have, in 90 days
    return [each.replace("{name:path}", name).replace("{job}", str(job)) for each in ROUTES]


def _fetch(port: int, url: str) -> float:
    began = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", url)
        reply = connection.getresponse()
        assert reply.status == 200 and reply.read(), url
    return time.monotonic() - began


def measure(location: str, count: int) -> None:
    paths, collector = _seed(location, count), Collector(location)
    collector.start()
    try:
        print(f"The slowest of {TIMES}, in seconds".ljust(28), *(f"{each:>6}" for each in RANGES))
        for path in paths:
            times = (max(_fetch(collector.port, f"{path}?range={each}") for _ in range(TIMES)) for each in RANGES)
            print(path.ljust(28), *(f"{each:6.2f}" for each in times), flush=True)
    finally:
        collector.kill()
