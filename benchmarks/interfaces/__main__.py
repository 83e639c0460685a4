"""Times each public interface that needs no cluster, against a peer or the machine's floor. See docs/benchmarks.md."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / each) for each in ("checkpoint", "")]

import commands
import library
from inputs import STATES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="*", help=f"any of: {', '.join([*STATES, *commands.GROUPS])}")
parser.add_argument("--folder", default=".", help="where to write; the default is here, as /tmp may be in memory")
parser.add_argument("--rounds", type=int, default=3)
given = parser.parse_args()
if unknown := set(given.only) - {*STATES, *commands.GROUPS}:
    parser.error(f"there is no {min(unknown)!r}; see --help")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.stdout.reconfigure(line_buffering=True)
with tempfile.TemporaryDirectory(prefix="benchmark-", dir=given.folder) as folder:
    for part, names in ((library, STATES), (commands, commands.GROUPS)):
        if chosen := [name for name in names if name in given.only or not given.only]:
            part.run(Path(folder).absolute(), chosen, given.rounds)
