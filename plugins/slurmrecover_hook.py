#!/usr/bin/python3 -IS
"""Slurm's prolog and epilog: tells this node's slurmrecover daemon that a job starts or ends.

It always exits 0, since a failing hook drains the node, and it needs only Python 3.9's standard library.
"""

import json
import os
import socket
import sys

SOCKET = os.environ.get("SLURMRECOVER_SOCKET", "/run/slurmrecover/control.sock")
ANSWER_TIMEOUT = 5.0


def describe_job() -> "dict[str, object]":
    variable = os.environ.get
    job: dict[str, object] = {
        "version": 1,
        "job": int(os.environ["SLURM_JOB_ID"]),
        "uid": int(os.environ["SLURM_JOB_UID"]),
        "gpus": [int(index) for index in variable("SLURM_JOB_GPUS", "").split(",") if index.isdigit()],
    }
    if os.environ["SLURM_SCRIPT_CONTEXT"] == "prolog_slurmd":
        return {"op": "prolog", **job, "attempt": int(variable("SLURM_JOB_RESTART_COUNT", "0"))}
    exit_codes = (variable("SLURM_JOB_EXIT_CODE", "0"), variable("SLURM_JOB_DERIVED_EC", "0"))
    several = any(mark in variable("SLURM_JOB_NODELIST", variable("SLURM_NODELIST", "")) for mark in "[,")
    nodes = int(variable("SLURM_JOB_NUM_NODES", "2" if several else "1"))
    return {"op": "epilog", **job, "nodes": nodes, "failed": any(code != "0" for code in exit_codes)}


def tell_daemon() -> None:
    message = describe_job()
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.settimeout(ANSWER_TIMEOUT)
        daemon.connect(SOCKET)
        daemon.sendall(json.dumps(message).encode() + b"\n")
        replies = daemon.makefile("rb")
        hold = json.loads(replies.readline()).get("seconds")
        if hold:
            daemon.settimeout(hold + ANSWER_TIMEOUT)
            replies.readline()


if __name__ == "__main__":
    try:
        tell_daemon()
    except Exception as error:
        print(f"slurmrecover: going on without the daemon ({error!r})", file=sys.stderr)
