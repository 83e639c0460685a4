"""Puts the daemon together, and runs it until it is told to stop."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

import structlog

from slurmrecover import wire
from slurmrecover.config import Config
from slurmrecover.core.faults import Gpu
from slurmrecover.core.messages import Started
from slurmrecover.daemon.control import Control
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.job_service import JobService
from slurmrecover.daemon.journal import Journal
from slurmrecover.daemon.keepers import Keepers
from slurmrecover.daemon.occupants import Occupants
from slurmrecover.daemon.sources import Sources
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.inventory import boot_id, list_gpus
from slurmrecover.rules.book import Rulebook
from slurmrecover.slurm import gres
from slurmrecover.slurm.commands import SlurmCommands

_STOP_SECONDS = 5.0


class _Log(structlog.WriteLogger):
    def msg(self, message: str) -> None:
        """A journald that is down must not stop a recovery."""
        with contextlib.suppress(OSError):
            super().msg(message)

    info = warning = error = exception = msg


def run(config: Config) -> None:
    renderer = structlog.processors.LogfmtRenderer(key_order=["timestamp", "level", "event"])
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        logger_factory=lambda: _Log(sys.stderr),
    )
    os.umask(0o022)
    asyncio.run(_serve(config))


async def _find_gpus(config: Config, node: str, slurm: SlurmCommands) -> tuple[Gpu, ...]:
    gpus = list_gpus(Path(config.paths.driver_proc), Path(config.paths.sysfs))
    if config.gpus.gres_order:
        return gres.with_gres_indexes(gpus, gres.devices_of(gpus, config.gpus.gres_order))
    release = await slurm.release() if any(gpu.instances for gpu in gpus) else ()  # only their order depends on it
    return gres.with_gres_indexes(gpus, gres.gres_order(gres.find_gres_conf(config.slurm.conf), node, gpus, release))


async def _serve(config: Config) -> None:
    rules = Rulebook(config.rules)
    node = config.slurm.node or socket.gethostname().partition(".")[0]
    journal = Journal(Path(config.paths.state))
    slurm = SlurmCommands(config.slurm)
    gpus = await _find_gpus(config, node, slurm)
    socket_path = Path(config.paths.run) / wire.DEFAULT_SOCKET.name
    sources = Sources(config, rules, gpus)
    try:
        socket_path.parent.mkdir(parents=True, exist_ok=True)
        keepers = Keepers(socket_path.parent, config)
        executor = Executor(config, node, journal, slurm, sources, keepers)
        jobs = JobService(config, executor, sources, keepers, Occupants(slurm, node))
        server = await Control(executor, journal, sources, jobs).listen(socket_path)
    except OSError as error:
        raise SlurmRecoverError(
            f"The socket {socket_path} cannot be made ({error.strerror or error}); "
            "run as root, or set paths.run in the config to a folder that can be written."
        ) from None

    if journal.saved_state.boot != boot_id():
        executor.cursor.record = -1
    executor.dispatch(Started(node, boot_id(), config.policy, gpus))
    watchers = [asyncio.create_task(each) for each in sources.start(executor.cursor, executor.dispatch)]
    told = asyncio.create_task(_until_told_to_stop())
    chore = asyncio.create_task(jobs.catch_up_with_jobs())
    structlog.get_logger().info("Watching", node=node, gpus=len(gpus), mode=executor.permission.mode.value)
    # A watcher ends only by a bug, and a restart is better than a daemon that is blind without knowing it.
    ended, _ = await asyncio.wait([told, *watchers], return_when=asyncio.FIRST_COMPLETED)

    server.close()
    socket_path.unlink(missing_ok=True)
    await executor.stop()
    running = {*watchers, chore}
    while running:  # asyncio.wait_for can swallow a cancel before Python 3.12
        for task in running:
            task.cancel()
        _, running = await asyncio.wait(running, timeout=_STOP_SECONDS)
    for task in ended:
        task.result()


async def _until_told_to_stop() -> None:
    told = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, told.set)
    await told.wait()
