"""Run by the last release: a collector's database, and what its pages show of it."""

import sys
from pathlib import Path

import msgspec
from click.testing import CliRunner
from slurmrecover.fleet.database import Database

from slurmrecover.cli import main
from slurmrecover.fleet import exports, generated, pages
from slurmrecover.fleet.selection import Selection

now, database = 1.75e9, Database(location := Path(sys.argv[1], "location").read_text())
generated.fill(database, 12, 90, now, samples=2)
sheets = {
    "--model=V100 --fleet-size=10": "old1,2025-05-04 14:07,2025-05-04 16:07,79\nold2,2025-05-21 09:30,,48\n",
    "--zone=cellar": "old3,2025-04-01 10:00,,74\n",
}
for options, rows in sheets.items():
    (sheet := Path(sys.argv[1], "faults.csv")).write_text(f"node,start,end,xid\n{rows}")
    arguments = ["fleet", "import", f"--db={location}", *options.split(), str(sheet)]
    assert CliRunner().invoke(main, arguments).exit_code == 0
shown = {}
with database.reading() as connection:
    for route in (each for each in pages.ROUTES if "{" not in each):
        selection = Selection(connection, {"range": "all"}, now)
        shown[route] = exports.as_plain_data(pages.ROUTES[route](selection), selection)
database.close()
print(msgspec.json.encode({"now": now, "pages": shown}).decode())
