"""Puts the daemon together, and runs it until it is told to stop."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import structlog

from slurmrecover.config.schema import Config
from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.events import FaultSeen, Started, Stopping
from slurmrecover.core.model.faults import Gpu
from slurmrecover.core.model.state import RepairPhase
from slurmrecover.daemon import logs
from slurmrecover.daemon.actions import unclean_boot
from slurmrecover.daemon.actions.node_weight import NodeWeight
from slurmrecover.daemon.api.anomaly_reports import AnomalyReports
from slurmrecover.daemon.api.evidence import Evidence
from slurmrecover.daemon.api.jobs import JobService
from slurmrecover.daemon.api.launchers import Launchers
from slurmrecover.daemon.api.listener import Listener
from slurmrecover.daemon.api.router import Router
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.export.outlets import Outlets
from slurmrecover.daemon.host import ThisHost
from slurmrecover.daemon.journal import Journal
from slurmrecover.daemon.keepers import Keepers
from slurmrecover.daemon.reloader import Reloader
from slurmrecover.daemon.sources.combined import Sources
from slurmrecover.daemon.sources.health import Health
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.gpu.holders import Holders
from slurmrecover.node.gpu.inventory import DriverHungError, boot_id, list_gpus
from slurmrecover.node.processes import is_running
from slurmrecover.protocol import daemon as wire
from slurmrecover.rules.book import Rulebook
from slurmrecover.slurm import backends, gres
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.system import event_loop
from slurmrecover.system.systemd import ServiceManager


def run(path: Path | None) -> None:
    """Without a path, the default config is read if there is one."""
    logs.configure()
    os.umask(0o022)
    event_loop.run(_serve(path))


async def _find_gpus(config: Config, node: str, slurm: SlurmCommands) -> tuple[Gpu, ...]:
    gpus = await event_loop.on_own_thread(lambda: list_gpus(config.paths, config.gpus.read_timeout))
    if config.gpus.gres_order:
        return gres.with_gres_indexes(gpus, gres.devices_of(gpus, config.gpus.gres_order))
    return gres.with_gres_indexes(gpus, await gres.find_order(slurm, config.slurm.conf, node, gpus))


async def _serve(path: Path | None) -> None:
    manager, reloader = ServiceManager(), Reloader(path)
    async with backends.connected(reloader.settings.now.slurm) as slurm:
        await _serve_with(slurm, manager, reloader)


async def _serve_with(slurm: SlurmCommands, manager: ServiceManager, reloader: Reloader) -> None:
    settings, config = reloader.settings, reloader.settings.now
    rules = Rulebook(config.rules)
    node = config.slurm.node_name
    journal = Journal(Path(config.paths.state))
    run_folder = Path(config.paths.run)
    with contextlib.suppress(SlurmRecoverError):  # a daemon that died in mid-reload has left the driver unloaded
        await Holders.of(config).restore(only_modules=True)
    try:
        gpus, is_wedged = await _find_gpus(config, node, slurm), False
    except DriverHungError:  # which is when we are needed, so the last daemon's list must do
        gpus, is_wedged = journal.saved_state.gpus, True
    sources = Sources(config, rules, gpus)
    try:
        run_folder.mkdir(parents=True, exist_ok=True)
        keepers = Keepers(run_folder, settings)
        health = Health(settings, journal, sources, gpus)
        host = ThisHost(settings, gpus, sources, keepers, health)
        executor = Executor(settings, node, journal, slurm, host)
        health.connect(lambda: executor.state, executor.dispatch)
        jobs, outlets = JobService(executor, sources, keepers), Outlets(executor, sources, health, manager)
        reload = partial(reloader.reload, executor, sources)
        launchers, anomalies = Launchers(executor, sources, keepers), AnomalyReports(executor, sources)
        router = Router(executor, outlets, jobs, launchers, anomalies, Evidence(executor, host), health, reload)
        listener = Listener(run_folder, router.answer)
    except OSError as error:
        raise SlurmRecoverError(
            f"The socket {run_folder / wire.DEFAULT_SOCKET.name} cannot be created ({error.strerror or error}); "
            "run as root, or set paths.run in the config to a folder that can be written."
        ) from None

    if has_rebooted := journal.saved_state.boot != boot_id():
        executor.cursor.record = -1
    tidying = [executor.tidy_after_reboot()] if has_rebooted and journal.saved_state.open_repairs() else []
    executor.dispatch(Started(node, boot_id(), config.policy, gpus, time.time()))
    if executor.state.is_new and config.actions.return_rebooted:
        tidying.append(unclean_boot.ask_slurm(executor.context, executor.dispatch))
    reloader.report_leaks(executor)
    for news in journal.news:
        executor.dispatch(Note("alert.journal-damaged", news))
    watching = [health.run(), *sources.start(executor.cursor, executor.dispatch), *listener.run(), *outlets.watchers()]
    watching += [NodeWeight(executor).run(), executor.drains.repeat_forgotten_changes()]
    watching += [executor.comment.run(), executor.gpu_tests.run()]
    watching += [jobs.end_forgotten_jobs(), *([_await_driver(executor, sources)] if is_wedged else [])]
    watchers = [asyncio.create_task(each) for each in (*watching, executor.gate.watch_pause(executor.changed))]
    told = asyncio.create_task(_until_told_to_stop(reload))
    chores = [
        asyncio.create_task(_logging_a_crash(each))
        for each in (jobs.catch_up_with_jobs(is_running("slurmstepd")), _restore_holders(host, executor), *tidying)
    ]
    structlog.get_logger().info("Watching", node=node, gpus=len(gpus), mode=executor.gate.mode.value)
    manager.tell("READY=1")
    # A watcher ends only by a bug, and a restart is better than a daemon that is blind without knowing it.
    ended, _ = await asyncio.wait([told, *watchers], return_when=asyncio.FIRST_COMPLETED)

    manager.tell("STOPPING=1")
    listener.close()
    executor.dispatch(Stopping())
    await executor.stop()
    journal.sync()
    await event_loop.end([*watchers, *chores])
    for task in ended:
        task.result()


async def _logging_a_crash(chore: Awaitable[None]) -> None:
    """Nothing awaits it until the daemon stops."""
    try:
        await chore
    except Exception:
        structlog.get_logger().exception("A start-up task crashed")


async def _await_driver(executor: Executor, sources: Sources) -> None:
    """For a daemon that has started without the driver's list of GPUs."""
    config, since, fault = executor.settings.now, time.monotonic(), None
    while True:
        with contextlib.suppress(DriverHungError):
            if await _find_gpus(config, executor.state.node, executor.slurm) != executor.state.gpus:
                raise SlurmRecoverError(
                    "The NVIDIA driver responds again, but lists different GPUs; restart the daemon."
                )
            await asyncio.Event().wait()
        is_due = fault is None and time.monotonic() - since >= config.gpus.hang_timeout
        if is_due and (fault := sources.named("driver-hung", None)):
            executor.dispatch(FaultSeen(fault))


async def _restore_holders(host: ThisHost, executor: Executor) -> None:
    """Those that a daemon had stopped when it died. A repair that is taken up again sees to them itself."""
    at_work = (RepairPhase.RESETTING, RepairPhase.RELOADING)
    while any(incident.phase in at_work for incident in executor.state.incidents.values()):
        await executor.changed.wait(None)
    try:
        await host.restore_holders()
    except SlurmRecoverError as error:
        executor.dispatch(Note("alert.holders-not-restored", f"{error}."))


async def _until_told_to_stop(reload: Callable[[], object]) -> None:
    def on_hangup() -> None:
        with contextlib.suppress(SlurmRecoverError):  # the journal has the reason
            reload()

    told = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_hangup)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, told.set)
    await told.wait()
