"""How long the command takes to print its version and its help, and to complete a command's name.

With `nodes [RELEASE]`, how long that command takes on a large cluster.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import nodes

ROUNDS = 40
COMMAND = Path(sys.executable).with_name("slurmrecover")
COMPLETING = {"_SLURMRECOVER_COMPLETE": "bash_complete", "COMP_WORDS": "slurmrecover ", "COMP_CWORD": "1"}
CASES = {"`--version`": (["--version"], {}), "`--help`": (["--help"], {}), "Completion": ([], COMPLETING)}


def seconds(arguments, environment):
    start = time.perf_counter()
    subprocess.run([COMMAND, *arguments], env=os.environ | environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
if sys.argv[1:2] == ["nodes"]:
    sys.exit(nodes.main("".join(sys.argv[2:3])))
rounds = [[seconds(*case) for case in CASES.values()] for _ in range(ROUNDS)]  # in turns, so that load hits all alike
medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
print("| | Median ms | Against `--version` |\n|---|---|---|")
for name, median in zip(CASES, medians, strict=True):
    print(f"| {name} | {median * 1000:.0f} | {median / medians[0]:.2f} |")
