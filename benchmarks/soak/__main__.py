"""A busy Slurm cluster under a storm of faults, in a guest with a kernel of its own. See docs/benchmarks.md."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))
import uml

SECONDS_A_RUN = 3600


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=[1, 2, 3, 4, 5], help="one run for each")
    parser.add_argument("--faults", type=int, default=100, help="in each run")
    parser.add_argument("--pause", type=float, default=10, help="mean seconds between faults")
    parser.add_argument("--slurm-alone", action="store_true", help="without slurmrecover, to show what Slurm does")
    parser.add_argument("--core", type=int, default=max(os.sched_getaffinity(0)), help="that the guest runs on")
    parser.add_argument("--logs", type=Path, help="a folder for each run's logs and console; by default a new one")
    args = parser.parse_args()
    logs, have_passed = args.logs or Path(tempfile.mkdtemp(prefix="slurmrecover-soak-")), []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with uml.prepared() as guest:
        for seed in args.seeds:
            (out := logs.resolve() / f"seed-{seed}").mkdir(parents=True)
            print(f"Seed {seed}: follow {out}/report", flush=True)
            guest.run(out, f"{seed} {args.faults} {args.pause} {args.slurm_alone:d}", SECONDS_A_RUN, args.core)
            print(uml.tail(out / "report", 60))
            if not (out / "status").exists():
                print(f"The guest crashed or ran out of time. Its console ends:\n{uml.tail(out / 'console', 60)}")
            have_passed.append(uml.tail(out / "status", 1) == "0")
    sys.exit(not all(have_passed))


main()
