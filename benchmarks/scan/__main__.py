"""How fast logs are read: by `scan`, and by the daemon in a flood."""

import argparse

import flood
import speed

parser = argparse.ArgumentParser(prog="benchmarks/scan", description=__doc__)
parser.add_argument("part", nargs="?", choices=["speed", "flood"], default="speed")
parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 300, 1000])
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--fault-factor", type=float, default=1.0, help="times as many faults as one line in a thousand")
parser.add_argument("--floods", nargs="+", choices=list(flood.FLOODS), default=list(flood.FLOODS))
parser.add_argument("--rate", type=int, default=50_000)
parser.add_argument("--seconds", type=int, default=60)
options = parser.parse_args()
if options.part == "speed":
    speed.run(options.megabytes, options.rounds, options.fault_factor)
else:
    for name in options.floods:
        flood.run(name, options.rate, options.seconds)
