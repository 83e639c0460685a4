"""The checks of the node itself."""

import os
import shlex
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from slurmrecover.admin import hooks
from slurmrecover.admin.doctor.findings import Finding, from_error
from slurmrecover.admin.install import NHC_CHECK
from slurmrecover.config.schema import Config, Mode
from slurmrecover.core.model.faults import Gpu, Rung
from slurmrecover.core.repair.escalation import NAMES
from slurmrecover.node import processes, units
from slurmrecover.node.gpu import clearance
from slurmrecover.node.gpu.holders import PERSISTENCE_MODE, Holders
from slurmrecover.node.gpu.nvml import GpuError
from slurmrecover.protocol import daemon as wire
from slurmrecover.system import mounts
from slurmrecover.system.text import printable
from slurmrecover.version import VERSION

_SHARED = ("nfs", "nfs4", "lustre", "gpfs", "ceph", "cifs", "beegfs", "wekafs", "9p")
_SOURCE_CHECKS = {"kernel log": "log", "NVML": "driver"}
_SOURCE_FIXES = {
    "kernel log": "Run the daemon as root under the shipped unit, or set paths.syslog.",
    "NVML": "Make nvidia-smi work on this node; the daemon retries automatically.",
}
_RESTART = "systemctl restart slurmrecover"


def daemon(status: wire.Status, config: Config) -> Iterator[Finding]:
    if status.version != VERSION:
        yield Finding("daemon", "advice", f"It runs {status.version or 'an older version'}, not {VERSION}.", _RESTART)
    elif status.mode == "act" or status.mode == "observe" == config.mode.value:
        next_step = " It changes nothing until the config says mode: act." * (status.mode == "observe")
        yield Finding("daemon", "ok", f"Version {VERSION} runs in mode {status.mode}.{next_step}")
    if status.mode == "paused" and config.mode is not Mode.PAUSED:
        yield Finding("daemon", "advice", "It is paused.", "slurmrecover resume, or slurmrecover resume --cluster")
    elif status.mode != config.mode.value:
        text = f"Its mode is {status.mode}, but the config says {config.mode.value}."
        yield Finding("daemon", "advice", text, "systemctl reload slurmrecover")
    elif status.mode == "paused":
        yield Finding("daemon", "advice", "The config pauses it.", "Set mode to act or observe, and reload.")
    for problem in status.problems:
        yield from_error("daemon", problem, "See journalctl -u slurmrecover.")
    for source in status.sources:
        check = _SOURCE_CHECKS.get(source.name, source.name)
        if not source.watching:
            fix = _SOURCE_FIXES.get(source.name, "See ibstat, and the kernel log.")
            yield from_error(check, f"The source {source.name} is not watched: {source.detail}", fix)
        elif source.code == "forgeable":
            yield Finding(check, "advice", f"It reads {source.detail}.", "Let the daemon read /dev/kmsg.")
        else:
            yield Finding(check, "ok", f"Watching {source.name}: {source.detail}.")


def log_access(config: Config) -> Iterator[Finding]:
    """For want of a daemon to ask."""
    try:
        os.close(os.open(config.paths.kernel_log, os.O_RDONLY | os.O_NONBLOCK))
        yield Finding("log", "ok", f"{config.paths.kernel_log} can be read.")
    except OSError as error:
        text = f"{config.paths.kernel_log} cannot be read ({error.strerror})."
        if config.paths.syslog and os.access(config.paths.syslog, os.R_OK):
            yield Finding("log", "advice", f"{text} Users can forge lines in the syslog.", "Allow /dev/kmsg.")
        elif os.getuid() != 0 and isinstance(error, PermissionError):
            yield Finding("log", "unknown", text, "Run this as root.")
        else:
            yield Finding("log", "problem", text, "Give the daemon CAP_SYSLOG and the device, or set paths.syslog.")


def named_files(config: Config) -> Iterator[Finding]:
    """Those that would otherwise be missed only at a fault."""
    if config.repair.check and not shutil.which(program := shlex.split(config.repair.check)[0]):
        text = f"repair.check runs {program}, which is not an executable, so every repair would fail."
        yield Finding("config", "problem", text, "Install it, or correct the path.")
    files = {"webhook.url_file": config.webhook.url_file, "webhook.token_file": config.webhook.token_file}
    files["metrics.textfile"] = config.metrics.textfile and os.path.dirname(config.metrics.textfile)
    for key, path in files.items():
        if path and not os.path.exists(path):
            yield Finding(
                "config", "problem", f"{key} needs {path}, which is missing.", "Create it, or correct the path."
            )


def state_folder(config: Config) -> Iterator[Finding]:
    path = Path(config.paths.state)
    folder = os.open(next(each for each in (path, *path.parents) if os.path.exists(each)), os.O_PATH)
    mount = mounts.mount_of(folder)
    os.close(folder)
    fix = "Set paths.state to a folder on a local disk."
    loss = "a reboot wipes the daemon's events and health samples. Repairs and quarantines are kept in Slurm"
    keeping = "To keep them, report to a collector, or set paths.state to a folder on a local disk."
    if mount is None:
        yield Finding("state", "unknown", f"Cannot tell which file system {path} is on.", "Make sure that it is local.")
    elif mount.kind in mounts.IN_MEMORY or path.resolve().is_relative_to("/dev/shm"):
        yield Finding("state", "advice", f"{path} is on {mount.kind}, so {loss}.", keeping)
    elif mount.kind in mounts.OVERLAYS:
        yield Finding("state", "advice", f"{path} is on an overlay. If that is kept in memory, {loss}.", keeping)
    elif mount.kind in _SHARED:
        yield Finding("state", "problem", f"{path} is on {mount.kind}, whose outage would freeze the daemon.", fix)
    elif any(path.is_relative_to(scratch) for scratch in ("/tmp", "/var/tmp")):
        yield Finding("state", "advice", f"{path} is scratch space, which may be cleaned.", fix)
    else:
        yield Finding("state", "ok", f"{path} is on {mount.kind}.")


def keepers(run_by_root: bool) -> Iterator[Finding]:
    """They run our code as each job's user."""
    needed = (Path(sys.executable), Path(sys.executable).resolve(), Path(__file__).resolve())
    closed = [each for path in needed for each in (*reversed(path.parents), path) if not _is_open_to_all(each)]
    if run_by_root and not shutil.which("setpriv"):
        yield Finding(
            "keepers",
            "problem",
            "setpriv is missing, so keepers cannot be started as a job's user.",
            "Install util-linux.",
        )
    elif run_by_root and closed:
        fix = "Install slurmrecover in /opt, and run: chmod -R a+rX /opt/slurmrecover"
        if needed[1].is_relative_to(closed[0]) and not needed[0].is_relative_to(closed[0]):
            fix = f"Create {sys.prefix} with a Python other than {needed[1]}, such as the system's."
        yield Finding("keepers", "problem", f"Users cannot read {closed[0]}, so their keepers would not start.", fix)
    else:
        yield Finding("keepers", "ok", "Keepers can be started as a job's user.")


def _is_open_to_all(path: Path) -> bool:
    return bool(path.stat().st_mode & (stat.S_IXOTH if path.is_dir() else stat.S_IROTH))


async def reset_blockers(config: Config, gpus: Sequence[Gpu], own_pids: Sequence[int]) -> list[Finding]:
    if any(gpu.amd for gpu in gpus):
        return [Finding("reset", "advice", "AMD GPUs can only be repaired by a reboot.", "Consider actions.reboot.")]
    if not shutil.which("nvidia-smi"):
        return [Finding("reset", "problem", "There is no nvidia-smi on PATH.", "Install the driver's utilities.")]
    findings, holders = [], Holders.of(config)
    blockers: dict[str, tuple[Rung, str]] = {}  # each with the first rung that it blocks, and the fix
    rungs = (Rung.RESET, *[Rung.RELOAD] * config.actions.reload)
    plans = {rung: await clearance.find(config, rung, gpus, own_pids) for rung in rungs}
    plan = plans[Rung.RESET]
    for rung in rungs:
        for pid, name in plans[rung].strangers.items():
            if processes.job_of(pid) == 0:
                blockers.setdefault(f"{printable(name)} (pid {pid})", (rung, _how_to_free(pid, config)))
    try:
        is_persistent = any([await holders.is_persistent(gpu.uuid) for gpu in gpus])
        for rung in rungs:
            for kept in (each for each in plans[rung].kept if each != PERSISTENCE_MODE or is_persistent):
                blockers.setdefault(kept, (rung, "Remove it from repair.never_stop."))
    except GpuError as error:
        findings.append(Finding("reset", "problem", f"nvidia-smi fails: {error}", "Fix the driver."))
    if plan.doubtful:
        text = (
            f"{clearance.named(plan.doubtful)}, in a container, would block a GPU reset unless a unit in "
            "repair.holders stops it."
        )
        findings.append(Finding("reset", "advice", text, "Make sure that its unit is in repair.holders."))
    for kept in plan.kept_fabric:
        text = f"{kept} may block a GPU reset, and the daemon may not stop it."
        findings.append(Finding("reset", "advice", text, "Remove it from repair.never_stop."))
    for idle in plan.inactive:
        text = f"repair.holders lists {idle}, which is not running on this node."
        findings.append(Finding("reset", "advice", text, "Check its spelling, unless only other nodes have it."))
    for blocker, (rung, fix) in blockers.items():
        text = f"{blocker} would block {NAMES[rung]}."
        findings.append(Finding("reset", "problem" if rung in config.policy.rungs else "advice", text, fix))
    if any(gpu.instances for gpu in gpus) and not config.actions.reboot:
        findings.append(Finding("reset", "advice", "GPUs in MIG mode are not reset.", "Consider actions.reboot."))
    if not findings and os.getuid() != 0:
        return [Finding("reset", "unknown", "Other users' processes cannot be seen.", "Run this as root.")]
    stopped = ", ".join(plan.first) or "nothing"
    return findings or [
        Finding("reset", "ok", f"Nothing would block a GPU reset. Before one, the daemon stops: {stopped}.")
    ]


def _how_to_free(pid: int, config: Config) -> str:
    if (unit := units.unit_of(pid)) is None:
        return "Stop it, or run it as a systemd unit that is in repair.holders and not in repair.never_stop."
    if unit in map(units.plain, config.repair.never_stop):
        return f"Remove {unit} from repair.never_stop."
    return f"Add {unit} to repair.holders, and make sure that neither slurmd nor the Fabric Manager requires it."


def nhc(folder: Path = NHC_CHECK.parents[1]) -> Iterator[Finding]:
    if os.access(folder / "nhc.conf", os.R_OK):
        if "check_slurmrecover" not in hooks.code_of(folder / "nhc.conf"):
            fix = "Run slurmrecover install, and add to nhc.conf:  * || check_slurmrecover"
            yield Finding("NHC", "problem", "NHC can resume a node in the middle of a repair.", fix)
        elif not (folder / "scripts" / NHC_CHECK.name).exists():
            yield Finding(
                "NHC", "problem", "nhc.conf uses check_slurmrecover, which is not installed.", "slurmrecover install"
            )
        else:
            yield Finding("NHC", "ok", "It runs check_slurmrecover.")
