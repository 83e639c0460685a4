"""Runs on a node: times the two hooks of a healthy job, in turn with a bare Python."""

import json
import os
import statistics
import subprocess
import sys
import time

HOOK = "/run/sandbox/bin/slurm-prolog"  # a shell around the script, as on a real node
JOB = {"SLURM_JOB_UID": "0", "SLURM_JOB_GPUS": "0,1", "SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1"}
RUNS = {
    "bare": ([sys.executable, "-I", "-S", "-c", "import socket, json"], ""),
    "prolog": ([HOOK], "prolog_slurmd"),
    "epilog": ([HOOK], "epilog_slurmd"),
}

times = {name: [] for name in RUNS}
for job in range(1000, 1000 + int(sys.argv[1])):
    for name, (command, context) in RUNS.items():
        environment = os.environ | JOB | {"SLURM_JOB_ID": str(job), "SLURM_SCRIPT_CONTEXT": context}
        began = time.perf_counter()
        done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, check=True)
        times[name].append(time.perf_counter() - began)
        if done.stderr:
            sys.exit(done.stderr.decode())
print(json.dumps({name: statistics.median(each) for name, each in times.items()}))
