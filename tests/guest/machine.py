"""A QEMU guest with Debian's kernel, systemd and Slurm, on this machine's /usr, read-only and without a network."""

import contextlib
import json
import lzma
import select
import shutil
import subprocess
import time
from pathlib import Path

import tools

from slurmrecover.sandbox.layout import compiled_nvml
from slurmrecover.sandbox.programs import DEBIAN_PACKAGES

HERE = Path(__file__).parent
PACKAGES = (
    *("qemu-system-x86", "linux-image-amd64", "busybox-static", "systemd", "dbus-daemon", "dbus-system-bus-common"),
    *("dbus", "kmod", "nftables", "procps", "python3-apt", *DEBIAN_PACKAGES),
)
BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")


class Guest:
    def __init__(self, qemu, folder):
        self._qemu, self.folder = qemu, folder

    def attempt(self, script, seconds=180):
        self._qemu.stdin.write(json.dumps(script) + "\n")
        self._qemu.stdin.flush()
        return self.reply(seconds)

    def reply(self, seconds):
        line = self._qemu.stdout.readline() if select.select([self._qemu.stdout], [], [], seconds)[0] else ""
        assert line, f"The guest does not answer:\n{(self.folder / 'console').read_text(errors='replace')[-5000:]}"
        return json.loads(line)

    def run(self, script, seconds=180):
        status, output = self.attempt(script, seconds)
        assert status == 0, f"{script}\n{output}"
        return output.strip()

    def wait_until(self, script, seconds=120):
        deadline = time.monotonic() + seconds
        while (done := self.attempt(script))[0] != 0:
            assert time.monotonic() < deadline, f"{script}\n{done[1]}\n{self.run('journalctl -n 60 -o cat')}"
            time.sleep(1)
        return done[1].strip()

    def printk(self, text):
        """Only the kernel can write a record of its own facility, so its firewall logs a packet under this prefix."""
        self.run(f"""nft -f - <<'END'
flush ruleset
table ip lines {{ chain out {{ type filter hook output priority 0; udp dport 9 log prefix "{text} "; }}; }}
END
echo > /dev/udp/127.0.0.1/9""")


@contextlib.contextmanager
def running(folder, **under_opt):
    """Each folder is shared as /opt/NAME. `simulator` is a virtual environment of this release, for the GPUs."""
    packages = tools.unpacked("guest", *PACKAGES)
    kernel = next(packages.glob("boot/vmlinuz-*"))
    write_initramfs(folder / "initramfs", packages, _indexed_modules(packages, folder), BOOT_MODULES)
    shutil.copytree(HERE / "root", folder / "root")
    (folder / "root/usr/local/lib").mkdir(parents=True, exist_ok=True)
    (folder / "root/usr/local/lib/libnvidia-ml.so.1").write_bytes(compiled_nvml())
    shares = {"host": "/usr", "packages": packages, "root": folder / "root"} | under_opt
    arguments = [
        *("-accel", "tcg", "-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt", "-m", 2048, "-nodefaults", "-nic", "none"),
        *("-display", "none", "-no-reboot", "-serial", f"file:{folder}/console", "-serial", "stdio"),
        *(
            word
            for data in (*packages.glob("usr/share/qemu"), *packages.glob("usr/share/seabios"))
            for word in ("-L", data)
        ),
        *(
            "-kernel",
            kernel,
            "-initrd",
            folder / "initramfs",
            "-append",
            f"console=ttyS0 quiet panic=-1 mitigations=off opt={','.join(under_opt)}",
        ),
    ]
    for tag, path in shares.items():
        arguments += ["-virtfs", f"local,path={path},mount_tag={tag},security_model=none,readonly=on,multidevs=remap"]
    modules = {"QEMU_MODULE_DIR": str(next(packages.glob("usr/lib/*/qemu"), ""))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "runner": subprocess.Popen, "env": modules}
    with tools.run_from(packages, "qemu-system-x86_64", *arguments, **pipes) as qemu:
        try:
            guest = Guest(qemu, folder)
            assert guest.reply(240) == "ready"
            yield guest
        finally:
            qemu.kill()


def _indexed_modules(packages, scratch):
    modules = next(packages.glob("**/lib/modules/*-amd64"))
    if not (modules / "modules.dep").exists():
        (depmod := scratch / "depmod").symlink_to(next(packages.glob("**/bin/kmod")))
        libraries = ":".join(map(str, packages.glob("**/lib/*-linux-gnu")))
        subprocess.run([depmod, "-b", modules.parents[2], modules.name], env={"LD_LIBRARY_PATH": libraries}, check=True)
    return modules


def write_initramfs(archive, packages, modules, wanted):
    tree = archive.with_name("early")
    tree.mkdir()
    busybox = shutil.copy(next(packages.glob("**/bin/busybox")), tree)
    shutil.copy(HERE / "init.sh", tree / "init")
    needs = dict(line.split(":") for line in (modules / "modules.dep").read_text().splitlines())
    paths = {Path(path).name.partition(".")[0]: path for path in needs}
    order = [each for name in wanted if name in paths for each in (*needs[paths[name]].split()[::-1], paths[name])]
    for number, path in enumerate(dict.fromkeys(order)):
        content = (modules / path).read_bytes()
        (tree / f"{number:02}.ko").write_bytes(lzma.decompress(content) if path.endswith(".xz") else content)
    names = "".join(f"{path.name}\n" for path in tree.iterdir()).encode()
    archive.write_bytes(subprocess.check_output([busybox, "cpio", "-o", "-H", "newc"], input=names, cwd=tree))
