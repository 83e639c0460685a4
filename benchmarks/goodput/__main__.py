"""Useful steps of one DDP job under one schedule of faults, over those of a run with no fault and no checkpoint."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from contenders import WARM_UP_STEPS, WAYS, TunedSlurm, training, wait_for

from slurmrecover.checkpoint.save.schedule import best_interval

FAULTS = 5  # of which one is a dead host
TRIALS, TRIAL_INTERVAL = 16, 20  # saves, and the steps between them


class Pace(NamedTuple):
    steps_a_second: float
    cpu_a_step: float  # of the training thread alone, so it follows the machine's speed and not its load
    start_up: float


def pace(job, steps_a_second):
    times = [value for _, value in job.notes("cpu")]
    most = 2 * statistics.median(times)  # a process's first steps take more
    return Pace(steps_a_second, statistics.mean(each for each in times if each < most), job.notes("ready")[0][1])


def undisturbed(seconds):
    with training(TunedSlurm, "none") as job:
        time.sleep(seconds)
        (began, first), *_, (ended, last) = job.notes("step")[WARM_UP_STEPS:]
        return pace(job, (last - first) / (ended - began))


def cost_of_a_save():
    """By how much longer the steps right after an `async_save` take than those before the next."""
    with training(TunedSlurm, TRIAL_INTERVAL) as job:
        wait_for(lambda: time.sleep(2) or len(job.notes("step")) >= TRIALS * TRIAL_INTERVAL, 600)
        halves = defaultdict(list)
        for (before, _), (after, step) in pairwise(job.notes("step")[2 * TRIAL_INTERVAL - 1 :]):
            halves[step % TRIAL_INTERVAL < TRIAL_INTERVAL / 2].append(after - before)
    return (statistics.mean(halves[True]) - statistics.mean(halves[False])) * TRIAL_INTERVAL / 2


def under_faults(kind, how, period, seed, logs):
    """Each fault comes in the middle of its period. One that finds the job down costs it nothing."""
    chance, hits = random.Random(seed), []
    death = chance.randrange(FAULTS)
    with training(kind, how, logs) as job:
        began = time.time()
        for number in range(FAULTS):
            time.sleep(began + (number + 0.5) * period - time.time())
            rank = chance.randrange(2)
            if (now := time.time()) - job.notes("step")[-1][0] < 2:
                node, gpu = job.sandbox.read(f"place-{rank}").split()
                job.kill_host(node) if number == death else job.break_gpu(node, int(gpu))
                hits.append((now, f"rank {rank}'s {'host' if number == death else 'GPU'}"))
        time.sleep((ended := began + FAULTS * period) - time.time())
        steps = [each for each in job.notes("step") if each[0] <= ended]

        def reached(moment):
            return max(each for each in steps if each[0] <= moment)

        useful = pace(job, (reached(ended)[1] - reached(began)[1]) / (ended - began))

    for at, what in hits:
        last, resumed = reached(at + 0.3), min((each for each in steps if each[0] > at + 0.3), default=(ended, 0))
        print(f"    {what}: {resumed[0] - at:.1f} s until the next step, {last[1] + 1 - resumed[1]:.0f} steps redone")
    return useful


def simulated(way, period, start_up):
    """From the undisturbed runs and the other benchmarks' times, and from nothing of the runs with faults."""
    options = f"--gpus=2 --gpus-per-node=1 --fault-every={period}s --evenly --hangs=0 --lost-nodes={1 / FAULTS} --json"
    options += f" --start-up={start_up:.2f} --imports=0.95 --load=0.12 --stall=0.008 --write=0.15 --transfer=0.05"
    options += f" --incurable=0 --reset=2s --repair=2s --hang-notice=5s --restart={way}"
    output = subprocess.check_output([sys.executable, "-m", "slurmrecover", "simulate", *options.split()])
    return json.loads(output)["effective_time"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one run of each way for each")
    parser.add_argument("--period", type=float, default=120, help="seconds between faults")
    parser.add_argument("--way", choices=WAYS, action="append")
    parser.add_argument("--save-every", type=int, help="steps, for dcp.async_save; by default the best")
    parser.add_argument("--logs", type=Path, help="a folder in which each run's sandbox stays")
    args = parser.parse_args()
    ways, before, every = args.way or list(WAYS), undisturbed(args.period / 4), args.save_every
    print(f"Undisturbed: {before.steps_a_second:.2f} steps a second, after a start-up of {before.start_up:.1f} s.")
    if not every and not all(WAYS[way].has_daemons for way in ways):
        cost = cost_of_a_save()
        every = max(1, round(best_interval(cost, args.period) * before.steps_a_second))
        print(f"dcp.async_save costs {cost:.2f} s, and is best every {every} steps.", flush=True)
    goodputs = defaultdict(list)
    for seed in args.seeds:
        for way in ways:
            print(f"{way}, seed {seed}:")
            logs = args.logs and args.logs / f"{way}-{seed}"
            useful = under_faults(WAYS[way], "ours" if WAYS[way].has_daemons else every, args.period, seed, logs)
            after = undisturbed(args.period / 4)  # the machine's speed drifts
            raw = useful.steps_a_second / statistics.mean(each.steps_a_second for each in (before, after))
            work = statistics.mean(each.steps_a_second * each.cpu_a_step for each in (before, after))
            goodputs[way].append((raw, level := useful.steps_a_second * useful.cpu_a_step / work))
            print(f"    goodput {raw:.1%}, or {level:.1%} at equal machine speed; {useful}, then {after}", flush=True)
            before = after
    for way, found in goodputs.items():
        forecast = f", simulated {simulated(way, args.period, before.start_up):.1%}" if WAYS[way].has_daemons else ""
        raw, level = (
            f"{statistics.mean(each):.1%} ({min(each):.1%} to {max(each):.1%})" for each in zip(*found, strict=True)
        )
        print(f"{way}: {raw}, or {level} at equal machine speed{forecast}")


main()
