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

from contenders import WARM_UP_STEPS, WAYS, Requeue, TunedSlurm, training, wait_for

from slurmrecover.checkpoint.save.schedule import best_interval

FAULTS = 5  # of which one is a dead host
TRIALS, TRIAL_INTERVAL = 16, 20  # saves, and the steps between them
WINDOW = 600  # steps, whose median time is the pace. In fewer, the slow steps after a restart would pass for drift.


def busy_share(steps, began, ended):
    """The share of that time that its new steps would take at the usual pace around them, so that drift cancels."""
    steps = [each for each in steps if began <= each[0] <= ended]
    gaps = [after - before for (before, _), (after, _) in pairwise(steps)]
    windows = [gaps[at : at + WINDOW] for at in range(0, len(gaps), WINDOW)]
    usual = sum(statistics.median(each) * len(each) for each in windows) / len(gaps)
    return (steps[-1][1] - steps[0][1]) * usual / (ended - began)


def undisturbed(seconds):
    """Returns the busy share, the steps in a second, and the start-up's seconds."""
    with training(TunedSlurm, "none") as job:
        time.sleep(seconds)
        (began, first), *_, (ended, last) = steps = job.notes("step")[WARM_UP_STEPS:]
        return busy_share(steps, began, ended), (last - first) / (ended - began), job.notes("ready")[0][1]


def cost_of_a_save(kind, how):
    """By how much longer the steps right after a save take than those before the next."""
    with training(kind, how) as job:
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
        steps = job.notes("step")

    for at, what in hits:
        last = max(each for each in steps if each[0] <= at + 0.3)
        resumed = min((each for each in steps if each[0] > at + 0.3), default=(ended, 0))
        print(f"    {what}: {resumed[0] - at:.1f} s until the next step, {last[1] + 1 - resumed[1]:.0f} steps redone")
    return busy_share(steps, began, ended)


def simulated(way, period, start_up, stall):
    """From the undisturbed runs and the other benchmarks' times, and from nothing of the runs with faults."""
    options = f"--gpus=2 --gpus-per-node=1 --fault-every={period}s --evenly --hangs=0 --lost-nodes={1 / FAULTS} --json"
    options += f" --start-up={start_up:.2f} --imports=0.95 --load=0.12 --stall={stall:.3f} --write=0.15 --transfer=0.05"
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
    ways, every, (whole, rate, start_up) = args.way or list(WAYS), args.save_every, undisturbed(args.period / 2)
    print(f"Undisturbed: {rate:.2f} steps a second, a busy share of {whole:.1%}, and a start-up of {start_up:.1f} s.")
    if not every and not all(WAYS[way].has_daemons for way in ways):
        cost = cost_of_a_save(TunedSlurm, TRIAL_INTERVAL)
        every = max(1, round(best_interval(cost, args.period) * rate))
        print(f"dcp.async_save costs {cost:.3f} s, and is best every {every} steps.")
    if ours := [way for way in ways if WAYS[way].has_daemons]:
        stall = cost_of_a_save(Requeue, f"ours:{TRIAL_INTERVAL}")
        print(f"A snapshot and its copy cost {stall:.3f} s.")
        for way in ours:
            print(f"{way}, simulated: {simulated(way, args.period, start_up, stall):.1%}")
    goodputs = defaultdict(list)
    for seed in args.seeds:
        for way in ways:
            print(f"{way}, seed {seed}:", flush=True)
            how, logs = "ours" if way in ours else every, args.logs and args.logs / f"{way}-{seed}"
            goodputs[way].append(goodput := under_faults(WAYS[way], how, args.period, seed, logs) / whole)
            print(f"    goodput {goodput:.1%}")
    for way, found in goodputs.items():
        print(f"{way}: {statistics.mean(found):.1%}, from {min(found):.1%} to {max(found):.1%}")


main()
