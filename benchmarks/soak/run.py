"""One run of the soak, as process 1's child in the guest."""

import os
import random
import re
import shutil
import statistics
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import judge
from hosts import AS_ADA, HOME, OUT, STEADY, Cluster, output
from people import Site
from storm import Storm

SECONDS_TO_SETTLE, SECONDS_TO_TIDY, MAX_GROWTH = 600, 180, 0.1


def footprint(cluster):
    """Of the daemon that is never killed: MiB, descriptors, and its process id."""
    [pid] = cluster.nodes[STEADY].daemon()
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir(f"/proc/{pid}/fd")), pid


def time_the_timers(delays):
    while True:
        began = time.monotonic()
        time.sleep(0.2)
        delays.append(time.monotonic() - began - 0.2)


def tend_for(site, seconds, is_over=lambda is_busy: False, submits=False):
    deadline = time.monotonic() + seconds
    while not is_over(site.tend(submits)) and time.monotonic() < deadline:
        time.sleep(min(1, max(0, deadline - time.monotonic())))


def leftovers(cluster):
    """Once every job has ended, and every part is well."""
    if out := output("sinfo", "--noheader", "--list-reasons", "--format=%N: %E"):
        yield f"healthy nodes are left out of service: {out}"
    if reservations := re.findall(r"ReservationName=(.+?) ", output("scontrol", "show", "reservations")):
        yield f"reservations are left: {reservations}"
    if queued := output("squeue", "--noheader", "--format=%j %T %r"):
        yield f"jobs are left: {queued}"
    for name, node in cluster.nodes.items():
        for program in (r"slurmrecover\.(keeper|launcher|monitor)", r"task\.py", "slurmstepd: .[0-9]"):
            if pids := node.processes(program):
                yield f"{len(pids)} processes of {program} are left on {name}"
        for path in node.root.glob("run/slurmrecover/**/*") if node.has_gpus else ():
            if path.is_socket() and path.name not in ("control.sock", "admin.sock"):
                yield f"{path.name} is left on {name}"


def report(site, sizes):
    runs, steps = judge.read_runs((OUT / "runs").read_text()), judge.read_steps(HOME / "steps")
    found = [*site.findings, *dict.fromkeys((HOME / "findings").read_text().splitlines()), *leftovers(site.cluster)]
    found += judge.findings(site.submissions, site.cancels, site.blows, runs, (HOME / "results").read_text())
    found += judge.lost_work(site.submissions, site.blows, runs, steps)
    for log in OUT.glob("*.log"):
        found += [f"{log.name} has a traceback"] * ("Traceback" in log.read_text(errors="replace"))
    if sizes:
        (_, idle, first_pid), (warm, _, _), (last, at_end, last_pid) = sizes[0], sizes[len(sizes) // 3], sizes[-1]
        if first_pid != last_pid or last > warm * (1 + MAX_GROWTH) or at_end > idle:
            found.append(f"the daemon on {STEADY} has died or grown")
        print(f"The daemon on {STEADY}, MiB and descriptors:", ", ".join(f"{size:.1f} {fds}" for size, fds, _ in sizes))
    outputs = "".join(each.read_text(errors="replace") for each in HOME.glob("*.out"))
    counts = Counter(site.counts)
    counts.update({what: len(re.findall(words, outputs)) for what, words in judge.SIGNS.items()})
    counts.update(jobs=len(runs), requeues=sum(len(each) - 1 for each in runs.values()), cancels=len(site.cancels))
    forgotten = sum(judge.was_forgotten(each, site.blows) for each in runs.values())
    site.slurms_own["finished jobs that a killed controller ran again"] += forgotten
    print("Faults:", dict(Counter(each.name for each in site.blows if each.name not in judge.ASIDES).most_common()))
    print("Counts:", dict(counts))
    print("Slurm's own:", dict(+site.slurms_own))
    print("Jobs' ends:", dict(Counter(each[-1].state for each in runs.values())))
    print("\n".join(f"FINDING: {each}" for each in found) or "No finding.")
    return found


def soak(seed, faults, pause, has_daemons):
    cluster = Cluster(["PrologFlags=Contain"] * (seed % 2), has_daemons)
    output(*AS_ADA, "sh", "-c", "mkdir ckpt steps orders; touch results findings")
    site = Site(cluster, seed, range(200, 600) if has_daemons else range(20, 60), has_daemons)
    storm, pauses, began, delays = Storm(site, seed, has_daemons), random.Random(seed), time.monotonic(), []
    threading.Thread(target=time_the_timers, args=(delays,), daemon=True).start()
    sizes = [footprint(cluster)] if has_daemons else []
    tend_for(site, 30, submits=True)
    for number in range(1, faults + 1):
        while not storm.strike():
            tend_for(site, 0.3)
        tend_for(site, pauses.expovariate(1 / pause), submits=True)
        (OUT / "faults").write_text(
            "".join(f"{time.strftime('%T', time.localtime(at))} {on} {name}\n" for at, on, name in site.blows)
        )
        if number % max(1, faults // 10) == 0:
            sizes += [footprint(cluster)] if has_daemons else []
            took, load = time.monotonic() - began, os.getloadavg()[0]
            print(f"{number} faults in {took:.0f} s, {len(site.submissions)} jobs, load {load:.1f}")
    tend_for(site, SECONDS_TO_SETTLE, lambda is_busy: not is_busy)
    tend_for(site, SECONDS_TO_TIDY, lambda _: not list(leftovers(cluster)))
    late = statistics.quantiles(delays, n=100)
    print(f"It took {time.monotonic() - began:.0f} s. Timers were late by {late[49]:.3f} s in the median,", end=" ")
    print(f"{late[98]:.2f} s at p99 and {max(delays):.2f} s at most.")
    return report(site, [*sizes, footprint(cluster)] if has_daemons else [])


if "User Mode Linux" not in Path("/proc/cpuinfo").read_text():
    sys.exit("This runs only in the soak's guest; start that with: python benchmarks/soak")
try:
    sys.exit(bool(soak(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4] == "0")))
finally:
    shutil.copytree("/disks", OUT / "disks", ignore=shutil.ignore_patterns("run", "slurmd", "munge"))
    shutil.copytree(HOME, OUT / "jobs", ignore=shutil.ignore_patterns("attempt-*"), ignore_dangling_symlinks=True)
