"""Writes a sandbox's folder: its programs, its nodes and their daemons' settings."""

import copy
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import yaml

from slurmrecover.admin import plugin
from slurmrecover.admin.hooks import AS_TASK_PROLOG
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.sandbox import slurm_conf
from slurmrecover.sandbox.plan import CONTROLLER, INSIDE, PLAN_FILE, Plan
from slurmrecover.sandbox.programs import Programs, find_database
from slurmrecover.sandbox.simulated import hardware
from slurmrecover.sandbox.simulated.hardware import HARDWARE
from slurmrecover.sandbox.simulated.servers import PROGRAMS
from slurmrecover.system.resources import bundled

_SOURCES = Path(__file__).with_name("simulated")


def environment_inside(outside: dict[str, str], folder: Path = INSIDE) -> dict[str, str]:
    # Started from within a real job, its variables would make srun look for that job here.
    kept = {name: value for name, value in outside.items() if not name.startswith(("SLURM_", "SLURMD_"))}
    kept.pop("SLURMRECOVER_SOCKET", None)
    libraries = [f"{INSIDE}/lib/{name}" for name in sorted(os.listdir(folder / "lib"))]
    libraries += filter(None, [kept.get("LD_LIBRARY_PATH")])
    return kept | {
        "PATH": os.pathsep.join([f"{INSIDE}/bin", kept.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "SLURM_CONF": f"{INSIDE}/slurm.conf",
    }


def machine_settings(settings: dict[str, Any], folder: Path) -> list[tuple[str, str]]:
    """The section and key of each setting that names a file or a program of the real machine.

    The schema has every such setting begin with a slash. `paths` is left out, since the sandbox replaces it whole.
    """
    own = ("/run/", f"{folder}/")
    return [
        (name, key)
        for name, section in settings.items()
        if isinstance(section, dict) and name != "paths"
        for key, value in section.items()
        if isinstance(value, str) and value.lstrip().startswith("/") and (".." in value or not value.startswith(own))
    ]


def lay_out(folder: Path, plan: Plan, programs: Programs) -> None:
    (folder / PLAN_FILE).write_bytes(msgspec.json.encode(plan))
    for name in ("bin", "lib/nvml", "dev/nvidia-caps", "dev/dri", "log", "state"):
        (folder / name).mkdir(parents=True)
    (folder / "lib/nvml/libnvidia-ml.so.1").write_bytes(compiled_nvml())
    _write_programs(folder, plan, programs)
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    release = _slurm_release(programs)
    slurm_conf.write(folder, plan, programs, release)
    if plan.accounting:
        (folder / "mariadb").symlink_to(database := find_database())
        for number, path in enumerate(database.glob("**/lib/*-linux-gnu")):
            (folder / "lib" / f"mariadb{number}").symlink_to(path)
    headers = plugin.find_headers(programs.paths["scontrol"])
    if headers and plugin.release_of(headers)[0] == release:  # a Slurm without its headers gets no plugin
        (folder / "bin/recover.so").write_bytes(_compiled_plugin(headers))
        (folder / "plugstack.conf").write_text(f"optional {INSIDE}/bin/recover.so\n")
    addresses = [f"127.0.1.{name[1:]} {name}\n" for name in plan.node_names]
    (folder / "hosts").write_text("".join([f"127.0.0.1 localhost {CONTROLLER}\n", *addresses]))

    _write_gres_conf(folder, plan)
    settings: dict[str, Any] = {"mode": "act"} | copy.deepcopy(plan.settings)
    for section, key in machine_settings(settings, folder):
        del settings[section][key]
    for node in plan.node_names:
        _lay_out_node(folder / "nodes" / node, plan, settings)


def _write_gres_conf(folder: Path, plan: Plan) -> None:
    lines = []
    for gpu in plan.gpus_of("n1"):
        card = f"dev/dri/renderD{128 + gpu.minor}" if plan.amd else f"dev/nvidia{gpu.minor}"
        caps = [[f"dev/nvidia-caps/nvidia-cap{minor}" for minor in pair] for pair in gpu.capabilities().values()]
        for name in (card, *(name for pair in caps for name in pair)):
            (folder / name).symlink_to("/dev/null")  # Slurm insists on a character device
        files = ["MultipleFiles=" + ",".join(f"{INSIDE}/{name}" for name in (card, *pair)) for pair in caps]
        lines += [f"Name=gpu {each} Flags=nvidia_gpu_env\n" for each in files or [f"File={INSIDE}/{card}"]]
    lines += [f"Name=shard Count={plan.shards * plan.gres_count}\n"] if plan.shards else []
    (folder / "gres.conf").write_text("".join(lines))


def _lay_out_node(folder: Path, plan: Plan, settings: dict[str, Any]) -> None:
    for name in ("spool", "run", "munge"):
        (folder / name).mkdir(parents=True)
    hardware.lay_out(folder / "hardware", folder.name, plan.gpus_of(folder.name), plan.amd, plan.kind)
    paths = {
        "state": f"{INSIDE}/nodes/{folder.name}/state",
        "kernel_log": f"{HARDWARE}/kmsg",
        "driver_proc": f"{HARDWARE}/proc",
        "sysfs": f"{HARDWARE}/sys",
        "devices": f"{HARDWARE}/dev",
        "page_flags": f"{HARDWARE}/kpageflags",
        "proc": f"{HARDWARE}/host-proc",
        "golden": f"{INSIDE}/golden.yaml",
    }
    # With a syslog file, the daemon's /dev/kmsg is closed, and the kernel's messages go to the file.
    if settings.get("paths", {}).get("syslog"):
        (folder / "hardware/syslog").touch()
        paths |= {"kernel_log": f"{HARDWARE}/closed", "syslog": f"{HARDWARE}/syslog"}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings | {"paths": paths}))


def _write_programs(folder: Path, plan: Plan, programs: Programs) -> None:
    for name, path in programs.paths.items():
        (folder / "bin" / name).symlink_to(path)
    for number, path in enumerate(programs.library_folders):
        (folder / "lib" / f"slurm{number}").symlink_to(path)
    if programs.plugin_folder:
        (folder / "plugins").symlink_to(programs.plugin_folder)

    def python(*arguments: str | Path) -> str:
        return shlex.join([sys.executable, *map(str, arguments)])

    hook = python("-IS", bundled("plugins/slurmrecover_hook.py"))
    ask_driver = python("-IS", _SOURCES / "ask_driver.py")
    hold_devices = python("-IS", _SOURCES / "hold_devices.py")
    scripts = {
        "slurmrecover": f'exec {python("-m", "slurmrecover")} "$@"',
        "ssh": f'exec {python("-IS", Path(__file__).with_name("ssh.py"), INSIDE / "nodes")} "$@"',
        "nvidia-smi": f'exec {ask_driver} smi "$@"',
        **{PROGRAMS[unit]: f"exec {hold_devices} {PROGRAMS[unit]}" for unit in plan.units},
        **{name: f'exec {ask_driver} {name} "$@"' for name in ("modprobe", "systemctl", "reboot", "dcgmi")},
        "slurm-prolog": f"{AS_TASK_PROLOG}\nexec {hook}",
        # A real cluster's cgroups kill whatever a job leaves behind. Without this, orphans would live on.
        "slurm-epilog": f'{ask_driver} end-job "$SLURM_JOB_ID"\nexec {hook}',
    }
    for name, body in scripts.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / "bin" / name).chmod(0o755)


@functools.cache
def compiled_nvml() -> bytes:
    """Compiling is a good part of a start, so a program that starts many sandboxes does it once."""
    compiler = shutil.which("cc") or shutil.which("gcc")
    if not compiler:
        raise SlurmRecoverError("The sandbox builds its simulated GPU driver with a C compiler; install gcc.")
    with tempfile.TemporaryDirectory() as scratch:
        command = [compiler, "-shared", "-fPIC", "-o", f"{scratch}/nvml.so", str(_SOURCES / "nvml.c")]
        if (built := subprocess.run(command, capture_output=True, text=True)).returncode != 0:
            raise SlurmRecoverError(
                f"Could not build the simulated GPU driver; install gcc and libc6-dev.\n{built.stderr.strip()}"
            )
        return Path(scratch, "nvml.so").read_bytes()


@functools.cache
def _compiled_plugin(headers: Path) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        plugin.build(headers, library := Path(scratch, "recover.so"))
        return library.read_bytes()


def _slurm_release(programs: Programs) -> int:
    libraries = [*map(str, programs.library_folders), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(libraries)}
    version = subprocess.run([programs.paths["slurmd"], "-V"], capture_output=True, text=True, env=environment)
    if version.returncode != 0:
        raise SlurmRecoverError(f"{programs.paths['slurmd']} does not run: {version.stderr.strip()}")
    return int(version.stdout.split()[-1].split(".")[0])
