"""Stores past faults as one import, in place of an earlier one that they correct."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from typing import Any, NamedTuple

import sqlalchemy as sql
from msgspec.structs import replace

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet.store import imports, names, schema
from slurmrecover.fleet.store.database import Database, Row
from slurmrecover.fleet.store.imports import LABELS, PastFault
from slurmrecover.fleet.store.rows import as_json
from slurmrecover.fleet.store.schema import DAY
from slurmrecover.system.text import counted, printable

_USUAL_GPUS = 8


class Options(NamedTuple):
    labels: dict[str, str]  # for nodes whose file gives none
    gpus: int | None = None
    fleet_size: int | None = None
    node: str | None = None
    start: float | None = None
    day_first: bool | None = None
    zone: tzinfo | None = None  # None is this machine's
    replaces: tuple[int, ...] | None = None  # None for the imports that it is found to correct


def store(database: Database, past: Sequence[PastFault], files: str, options: Options) -> Iterator[str]:
    """All or nothing. It yields what there is to say."""
    if not past:
        yield "Imported 0 faults."
        return
    with database.writing() as connection:
        earlier = imports.in_force(connection)
        replaced = _replaced(earlier, past, files, options.replaces)
        row = _row(past, files, _with_inherited(options, replaced[-1]) if replaced else options)
        before = _count(connection, schema.faults.c.import_id.not_in([each.id for each in replaced]))
        number = imports.add(connection, row, [each.id for each in replaced])
        own = _count(connection, schema.faults.c.import_id == number)
        known = before + own - _count(connection)
    nodes = counted(len(_nodes(past)), "node")
    yield f"Imported {counted(own, 'fault')} on {nodes}."
    for each in earlier:
        if each in replaced:
            yield f"It replaces import {each.id}, and keeps the options that you left out. To have both, give --add."
        elif each.files == files:
            yield f"Import {each.id} of the same files is kept. To replace it, give --replace {each.id}."
    if known > 0:
        yield f"{known:,} of them were already known, and are counted once."
    if left_out := len(past) - own:
        yield f"{left_out:,} were skipped: they are duplicates, or a daemon or another import has reported them."
    if not row["fleet_size"]:
        yield "For rates as well as counts, import it again with --fleet-size N, the number of nodes that it covers."
    yield f"They are from {_day(row['began'])} to {_day(row['ended'] - 1)}. With fleet serve, see /trends?range=all."
    yield f"To undo this import: slurmrecover fleet undo-import {number}"


def listed(database: Database) -> list[Row]:
    with database.reading() as connection:
        return [
            {
                "import": each.id,
                "faults": len(imports.faults_of(each.faults)),
                "from": _day(each.began),
                "to": _day(each.ended - 1),
                **{name: getattr(each, name) for name in (*LABELS, "fleet_size", "gpus")},
                "files": printable(each.files.replace("\n", " ")),
            }
            for each in imports.in_force(connection)
        ]


def _day(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(moment))


def _count(connection: sql.Connection, *conditions: sql.ColumnElement[bool]) -> int:
    query = sql.select(sql.func.count()).where(schema.faults.c.import_id.is_not(None), *conditions)
    return connection.execute(query).scalar_one()


def _nodes(past: Sequence[PastFault]) -> set[str]:
    return set(names.unify({each.node for each in past}, ()).values())


def _replaced(
    earlier: Sequence[Any], past: Sequence[PastFault], files: str, asked: tuple[int, ...] | None
) -> list[Any]:
    if asked is None:
        return [each for each in earlier if _corrects(past, imports.faults_of(each.faults), each.files == files)]
    if unknown := set(asked) - {each.id for each in earlier}:
        raise SlurmRecoverError(f"No import {min(unknown)} is active; see slurmrecover fleet imports.")
    return [each for each in earlier if each.id in asked]


def _corrects(new: Sequence[PastFault], old: Sequence[PastFault], has_same_files: bool) -> bool:
    """Next month's export, or a folder of rotated logs, has the same name and is no correction."""
    alike = defaultdict[tuple[str, str], list[PastFault]](list)
    for each in new:
        alike[_subject(each)].append(each)
    # A day is more than a wrong time zone can move a fault.
    dropped = [
        each
        for each in old
        if not any(
            again.key == each.key or abs(again.fault.at - each.fault.at) <= DAY for again in alike[_subject(each)]
        )
    ]
    has_some, has_same_faults = len(dropped) < len(old), Counter(map(_subject, new)) == Counter(map(_subject, old))
    if not has_same_files:
        return has_some and has_same_faults
    first = min(each.fault.at for each in new)
    has_same_times = Counter(each.key for each in new) == Counter(each.key for each in old)
    return has_same_faults or has_same_times or (has_some and all(each.fault.at >= first for each in dropped))


def _subject(each: PastFault) -> tuple[str, str]:
    return names.host_of(each.node), each.fault.label


def _with_inherited(options: Options, earlier: Any) -> Options:
    labels = {"model": earlier.label, "zone": earlier.zone, "region": earlier.region} | options.labels
    fleet_size = options.fleet_size or earlier.fleet_size
    return options._replace(labels=labels, gpus=options.gpus or earlier.gpus, fleet_size=fleet_size)


def _row(past: Sequence[PastFault], files: str, options: Options) -> Row:
    if options.fleet_size and options.fleet_size < (named := len(_nodes(past))):
        raise SlurmRecoverError(
            f"The files name {named:,} nodes; set --fleet-size to the number of all nodes that they cover."
        )
    labels = dict.fromkeys(LABELS, "") | options.labels
    if len({tuple((labels | each.labels).values()) for each in past}) == 1:
        labels, past = labels | past[0].labels, [replace(each, labels={}) for each in past]
    elif options.fleet_size:
        raise SlurmRecoverError(
            "--fleet-size cannot tell how many nodes each model, zone and region has; import a file for each."
        )
    first, last = (int(pick(each.fault.at for each in past) // DAY) * DAY for pick in (min, max))
    size = {"gpus": options.gpus or _USUAL_GPUS, "fleet_size": options.fleet_size}
    kept = {"files": files, "faults": as_json(past), "began": first, "ended": last + DAY}
    return {"label": labels["model"], **labels, **size, **kept}
