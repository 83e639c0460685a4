"""Runs the checks in the order of a recovery. One that cannot be made says so."""

import os
from collections.abc import Coroutine
from pathlib import Path

from slurmrecover.admin.doctor import node_checks, slurm_checks
from slurmrecover.admin.doctor.findings import Finding, from_error
from slurmrecover.config import loader, schema
from slurmrecover.core.model.faults import Gpu
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.gpu.inventory import list_gpus
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.rules.book import Rulebook
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError
from slurmrecover.system import event_loop

_DAEMON_SECONDS = 5.0


def examine(config_file: Path | None) -> list[Finding]:
    return event_loop.run(_examine(config_file))


async def _examine(config_file: Path | None) -> list[Finding]:
    findings: list[Finding] = []
    try:
        status = client.ask(wire.AskStatus(), wire.Status, _DAEMON_SECONDS)
    except SlurmRecoverError as error:
        status = None
        findings.append(from_error("daemon", error, "See journalctl -u slurmrecover."))
    path = config_file or Path(status.config if status and status.config else loader.DEFAULT_PATH)
    settings = _settings(path, config_file is not None, findings)
    findings += node_checks.named_files(settings)
    findings += node_checks.daemon(status, settings) if status else node_checks.log_access(settings)
    gpus: list[Gpu] = []
    try:
        gpus = list_gpus(settings.paths, settings.gpus.read_timeout)
        findings.append(Finding("driver", "ok", f"It lists {len(gpus)} GPUs ({gpus[0].model})."))
    except SlurmRecoverError as error:
        findings.append(from_error("driver", error, "Load the driver."))
    findings += await _of_slurm(settings, gpus, status)
    findings += node_checks.state_folder(settings)
    findings += node_checks.keepers(os.getuid() == 0)
    findings += await node_checks.reset_blockers(settings, gpus, status.own_pids if status else []) if gpus else []
    return [*findings, *node_checks.nhc()]


def _settings(path: Path, must_exist: bool, findings: list[Finding]) -> schema.Config:
    if not must_exist and not os.path.lexists(path):
        findings.append(
            Finding("config", "advice", f"There is no {path}, so the defaults apply.", "slurmrecover install")
        )
        return schema.Config()
    try:
        settings = loader.load(path)
        Rulebook(settings.rules)
    except SlurmRecoverError as error:
        fix = "Fix it. Until then, the other checks use the defaults."
        findings += [Finding("config", "problem", line, fix) for line in str(error).splitlines()]
        return schema.Config()
    findings.append(Finding("config", "ok", f"{path} is valid."))
    return settings


async def _of_slurm(settings: schema.Config, gpus: list[Gpu], status: wire.Status | None) -> list[Finding]:
    node = status.node if status else settings.slurm.node_name
    try:
        slurm = SlurmCommands(settings.slurm)
        site = slurm_checks.Site(await slurm.programs.site_config())
        record = await slurm.node(node)
    except SlurmError as error:
        return [
            from_error("Slurm", error, "Make scontrol ping work here; see slurm.bin and slurm.conf in the config."),
            Finding("settings", "unknown", "Slurm's hooks, settings and clock were not checked.", "Run this again."),
        ]
    findings = [Finding("Slurm", "ok", f"Slurm {site.text('SLURM_VERSION')} responds, and knows the node {node}.")]
    if (listed := settings.actions.partitions) and set(listed).isdisjoint(record.partitions):
        text = (
            f"actions.partitions has none of this node's ({', '.join(record.partitions)}), so the daemon only observes."
        )
        findings.append(Finding("Slurm", "advice", text, "Add one, if it should act here."))
    if gpus:
        findings += await _tried("numbering", slurm_checks.numbering(slurm, settings, node, gpus, status))
    return [
        *findings,
        *slurm_checks.hook_chain(site, settings),
        *slurm_checks.prolog_flags(site),
        *slurm_checks.consent(site, settings),
        *await _tried("plugin", slurm_checks.plugin(slurm)),
        *slurm_checks.output(site),
        *slurm_checks.slow_steps(site),
        *slurm_checks.dead_ranks(site),
        *slurm_checks.power_saving(site, node),
        *await _tried("spares", slurm_checks.scheduling(slurm, site, record.partitions[0])),
        *slurm_checks.scheduler(site, settings),
        *await _tried("clock", slurm_checks.clock(slurm)),
        *slurm_checks.reboots(site, settings),
    ]


async def _tried(check: str, work: Coroutine[None, None, list[Finding]]) -> list[Finding]:
    try:
        return await work
    except SlurmError as error:
        return [from_error(check, error, "Run this again, as root.", "unknown")]
