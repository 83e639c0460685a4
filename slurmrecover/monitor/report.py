"""Tells this node's daemon what the job has noticed, for `explain`."""

import os
from collections.abc import Callable
from typing import Any, Literal

from slurmrecover.core.model.suspicion import Sign, Suspicion
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire

_STEP_SECONDS, _START_SECONDS, _WAIT_SECONDS = 0.25, 2.0, 60.0


def report_anomaly(
    kind: Literal["hang", "straggler", "loss-spike", "loss-not-finite"], text: str, waits: bool = False, **facts: Any
) -> wire.AnomalyReply:
    return _ask(lambda job: wire.ReportAnomaly(job, kind, text[:1000], **facts), waits)


def suspect_dead_node() -> wire.AnomalyReply:
    return _ask(lambda job: wire.Suspect(job, Suspicion(Sign.HANG)), waits=True)


def _ask(request: Callable[[int], wire.Request], waits: bool) -> wire.AnomalyReply:
    if (job := client.current_job()) is None:
        return wire.AnomalyReply("this is not a Slurm job")
    try:
        return client.ask(request(job), wire.AnomalyReply, _WAIT_SECONDS if waits else _STEP_SECONDS)
    except client.NoDaemonError:
        return wire.AnomalyReply("no daemon answers on its node")
    except SlurmRecoverError as error:
        return wire.AnomalyReply(str(error))


def is_retried() -> bool:
    """Whether the job has asked for that, of its launcher or with `recover=`."""
    if "SLURMRECOVER_RETRIES" in os.environ or (job := client.current_job()) is None:
        return client.launch_count("SLURMRECOVER_RETRIES") > 0
    try:
        return client.ask(wire.Poll(job, None), wire.PollReply, _START_SECONDS).is_retried
    except SlurmRecoverError:
        return False
