"""The soak's guest: User-Mode Linux, which keeps the host's time and runs at about half its speed.

It has no network, sees a few of the host's folders read-only, and can write only its logs.
"""

import contextlib
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import tools
from guest import machine

from slurmrecover.sandbox import programs
from slurmrecover.sandbox.layout import compiled_nvml

HERE = Path(__file__).resolve().parent
NEWEST = max(programs.RELEASES)
MEMORY = "8G"
MODULES = ("overlay", "veth", "bridge")


class Guest:
    def __init__(self, folder):
        """It takes a copy of the code, so that a change to the checkout does not reach a run."""
        self._folder, self._packages = folder, tools.unpacked("guest", *machine.PACKAGES)
        self._slurm, self._kernel = programs.find_programs(NEWEST), _kernel()
        self._slurm_root = self._slurm.plugin_folder.parents[3]
        venv = tools.installed_from(tools.ROOT, folder / "venv")
        if not (libraries := venv / f"lib/python3.{sys.version_info.minor}/site-packages").exists():
            sys.exit("The guest takes PyTorch from this environment, so make .venv with /usr/bin/python3.")
        (libraries / "torch.pth").write_text("/opt/site-packages\n")
        shutil.copytree(HERE, folder / "soak")
        self._opt = {"slurmrecover": venv, "simulator": venv, "slurm": self._slurm_root, "soak": folder / "soak"}
        self._opt |= {
            "site-packages": sysconfig.get_path("purelib"),
            "iproute2": tools.unpacked("iproute2", "iproute2"),
        }
        modules = next(self._kernel.glob("usr/lib/uml/modules/*"))
        machine.write_initramfs(folder / "initramfs", self._packages, modules, MODULES)
        self._lay_out(folder / "soak/root")

    def _lay_out(self, root):
        shutil.copy(machine.HERE / "root/usr/local/lib/gpus.py", root / "usr/local/lib")
        (root / "usr/local/lib/libnvidia-ml.so.1").write_bytes(compiled_nvml())
        for name, path in self._slurm.paths.items():
            (root / "usr/local/bin" / name).symlink_to(path)
        with (root / "etc/slurm/slurm.conf").open("a") as conf:
            conf.write(f"PluginDir={self._slurm.plugin_folder}\n")

    def run(self, out, arguments, seconds, core):
        root, shares = self._folder / "soak/root", self._folder / "shares"
        (root / "etc/soak.env").write_text(f"export SLURM_ROOT='{self._slurm_root}' ARGUMENTS='{arguments}'\n")
        mounts = {"host": "/usr", "packages": self._packages, "root": root, **self._opt, "out": out}
        script = [
            ["mount", "--mkdir", "--bind", "-o", "rw" if name == "out" else "ro", path, shares / name]
            for name, path in mounts.items()
        ]
        script += [
            [
                *("taskset", "--cpu-list", core),  # a system call is ten times as slow if it wakes another core
                *("timeout", "--signal=KILL", seconds, self._kernel / "usr/bin/linux.uml", f"mem={MEMORY}"),
                *("seccomp=auto", "noreboot", "panic=-1", f"hostfs={shares}", f"uml_dir={self._folder}"),
                *(f"initrd={self._folder}/initramfs", "con=null", "con0=null,fd:1", f"opt={','.join(self._opt)}"),
            ]
        ]
        lines = "\n".join(shlex.join(map(str, line)) for line in script)
        walls = ("unshare", "--map-root-user", "--mount", "--net", "--pid", "--mount-proc", "--kill-child")
        with (out / "console").open("w") as console:
            subprocess.run([*walls, "sh", "-ec", lines], stdin=subprocess.DEVNULL, stdout=console, stderr=console)


@contextlib.contextmanager
def prepared():
    with tempfile.TemporaryDirectory(prefix="slurmrecover-guest-") as folder:
        yield Guest(Path(folder))


def tail(path, lines):
    return "\n".join(path.read_text(errors="replace").splitlines()[-lines:]) if path.exists() else ""


def _kernel():
    def bind(draft, root):
        programs.bind_to_own_libraries(draft, root, [draft / "usr/bin/linux.uml"], [*draft.glob("usr/lib/*-linux-gnu")])

    root = programs.private_root("uml")
    programs.unpack(("user-mode-linux",), root, "User-Mode Linux", programs.RELEASES[NEWEST], bind)
    return root
