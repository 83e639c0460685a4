"""The pause of the whole cluster, which is a reservation that every daemon looks for before it acts."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from slurmrecover.config.loader import slurm_settings
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import PAUSE, PAUSE_SECONDS, SlurmError

_LOOK_SECONDS = 2.0


def switch(paused: bool) -> None:
    slurm = SlurmCommands(slurm_settings())
    try:
        asyncio.run(slurm.pause_cluster() if paused else slurm.delete_reservation(PAUSE))
    except SlurmError as error:
        raise SlurmError(
            f"{error} Pausing or resuming the cluster needs root or a Slurm operator, and a running slurmctld."
        ) from None
    time.sleep(PAUSE_SECONDS)  # after which no daemon trusts an earlier look


def is_on() -> bool:
    """False also if Slurm does not say."""
    with contextlib.suppress(SlurmError):
        return PAUSE in asyncio.run(SlurmCommands(replace(slurm_settings(), timeout=_LOOK_SECONDS)).reservations())
    return False
