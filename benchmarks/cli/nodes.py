"""How long `slurmrecover nodes` takes among 16,000 nodes, beside Slurm's own list of reasons."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from slurmrecover.sandbox.cluster import Sandbox
from slurmrecover.sandbox.plan import Plan
from slurmrecover.slurm.hostlist import compress

LISTED, OUT, ROUNDS = 16_000, 800, 9
COMMANDS = ("slurmrecover nodes", "slurmrecover nodes --json", "sinfo --list-reasons")


def main(release):
    print("| Nodes out |", *(f"`{each}` |" for each in COMMANDS), f"\n|{'---|' * (len(COMMANDS) + 1)}")
    plan = Plan(nodes=2, listed_nodes=LISTED, partitions=3, slurm_release=release)
    with tempfile.TemporaryDirectory() as folder, Sandbox(Path(folder)).running(plan) as sandbox:

        def row(title):
            print(f"| {title} | {sandbox.output(sys.executable, Path(__file__).resolve())} |", flush=True)

        row("All, for one reason")
        sandbox.output("scontrol", "update", f"NodeName={compress(plan.listed_names)}", "State=UNDRAIN")
        row("None")
        drain = (
            'for n; do scontrol update NodeName=$n State=DRAIN Reason="slurmrecover: Xid 48 on $n; replace it"; done'
        )
        sandbox.output("sh", "-c", drain, "sh", *plan.listed_names[:: LISTED // OUT])
        row(f"{OUT}, each for its own")


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command.split(), stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


if __name__ == "__main__":  # inside the sandbox
    rounds = [[seconds(command) for command in COMMANDS] for _ in range(ROUNDS)]
    print(" | ".join(f"{statistics.median(times):.2f} s" for times in zip(*rounds, strict=True)))
