"""The cluster in the guest. Each node has its own systemd, cgroups, clocks, processes and network interface."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

NODES = [f"n{number}" for number in range(1, 8)]
GPUS = 2
STEADY = "n1"  # whose daemon is never killed or rebooted, so that a leak would show
STATELESS = "n7"
OUT, HOME = Path("/out"), Path("/home/ada")
AS_ADA = ("setpriv", "--reuid=ada", "--regid=ada", "--init-groups", "env", "HOME=/home/ada", "USER=ada")
_IP_LIBRARIES = ":".join(map(str, Path("/opt/iproute2").glob("**/lib/*-linux-gnu")))


def run(*command):
    return subprocess.run(command, cwd=HOME, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def output(*command):
    if (done := run(*command)).returncode:
        raise RuntimeError(f"{command}: {done.stderr}")
    return done.stdout.strip()


def ip(words):
    output("env", f"LD_LIBRARY_PATH={_IP_LIBRARIES}", next(Path("/opt/iproute2").glob("**/bin/ip")), *words.split())


class Node:
    def __init__(self, name):
        self.name, self._cgroup, self._process = name, Path("/sys/fs/cgroup", name), None
        Path("/disks", name).mkdir(parents=True)

    @property
    def is_on(self):
        return self._process is not None

    @property
    def has_shut_down(self):
        return self.is_on and self._process.poll() is not None

    @property
    def root(self):
        return Path("/proc", (self._cgroup / "init.scope/cgroup.procs").read_text().split()[0], "root")

    def power_on(self):
        name, number = self.name, self.name[1:]
        if name == STATELESS:
            shutil.rmtree(f"/disks/{name}/lib/slurmrecover", ignore_errors=True)
        self._cgroup.mkdir()
        ip(f"netns add {name}")
        ip(f"link add {name} up master switch type veth peer name eth0 address 02:00:00:00:00:0{number} netns {name}")
        for words in (f"address add 10.0.0.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {name} {words}")
        uptime = int(time.clock_gettime(time.CLOCK_MONOTONIC))
        join = f"echo 0 > {self._cgroup}/cgroup.procs && exec unshare --cgroup /usr/local/lib/boot-node.sh {name}"
        self._process = subprocess.Popen(
            [
                *("nsenter", f"--net=/run/netns/{name}", "unshare", "--mount", "--uts", "--ipc", "--pid", "--fork"),
                *("--time", f"--monotonic={-uptime}", f"--boottime={-uptime}", "sh", "-c", join),
            ],
            stderr=subprocess.DEVNULL,
        )

    def power_off(self):
        """The cable goes first, so that no peer hears of a closed connection."""
        ip(f"link delete {self.name}")
        ip(f"netns delete {self.name}")
        while "populated 1" in (self._cgroup / "cgroup.events").read_text():
            (self._cgroup / "cgroup.kill").write_text("1")
            time.sleep(0.05)
        self._process.wait()
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)
        self._process = None

    def set_cable(self, is_in):
        ip(f"link set {self.name} {'master switch' if is_in else 'nomaster'}")

    def freeze(self):
        (self._cgroup / "cgroup.freeze").write_text("1")

    def ask_driver(self, *words):
        with socket.socket(socket.AF_UNIX) as driver:
            driver.connect(str(self.root / "run/hardware/driver.sock"))
            driver.sendall("\t".join(map(str, words)).encode() + b"\n")
            return driver.makefile().read()

    @property
    def has_gpus(self):
        with contextlib.suppress(OSError, IndexError):
            return self.ask_driver("count") == f"0 {GPUS}"
        return False

    def processes(self, pattern, unit="**"):
        """By their numbers in the guest."""
        found = []
        for listing in self._cgroup.glob(f"{unit}/cgroup.procs"):
            with contextlib.suppress(OSError):
                for pid in listing.read_text().split():
                    found += (
                        [int(pid)] if re.search(pattern.encode(), Path(f"/proc/{pid}/cmdline").read_bytes()) else []
                    )
        return sorted(found)

    @property
    def is_serving(self):
        return bool(self.processes("slurmd", "system.slice/slurmd.service/**") and self.daemon())

    def daemon(self):
        return self.processes("slurmrecover\0daemon", "system.slice/slurmrecover.service")[:1]


class Cluster:
    def __init__(self, slurm_conf, has_daemons):
        self.nodes, self._controller = {name: Node(name) for name in NODES}, None
        names = ["127.0.0.1 localhost", "10.0.0.100 head", *(f"10.0.0.{name[1:]} {name}" for name in NODES)]
        Path("/etc/hosts").write_text("\n".join(names) + "\n")
        Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+cpu +memory +pids")
        # Without an address of its own it takes a port's, and loses it with that node, which cuts off all others.
        switch = "link add switch up address 02:00:00:00:00:64 type bridge"
        for words in ("link set lo up", switch, "address add 10.0.0.100/24 dev switch"):
            ip(words)
        if has_daemons:
            said = output("/opt/slurmrecover/bin/python", "-m", "slurmrecover", "install")
            slurm_conf = [*slurm_conf, *re.findall(r"slurm\.conf: +(\S+)", said)]
        with open("/etc/slurm/slurm.conf", "a") as conf:
            conf.writelines(f"{line}\n" for line in slurm_conf)
        output("munged", "--force", "--key-file=/etc/munge.key", "--log-file=/var/log/munged.log")
        self.start_controller()
        for node in self.nodes.values():
            node.power_on()
        deadline = time.monotonic() + 120
        while (states := run("sinfo", "--noheader", "--format=%D %T").stdout.strip()) != f"{len(NODES)} idle":
            if time.monotonic() > deadline:
                raise RuntimeError(f"The cluster did not start: {states}")
            time.sleep(1)

    def start_controller(self):
        self._controller = subprocess.Popen(["slurmctld", "-D"], stderr=subprocess.DEVNULL, start_new_session=True)
        while run("scontrol", "ping").returncode:
            time.sleep(0.1)

    def kill_controller(self):
        os.killpg(self._controller.pid, signal.SIGKILL)
        self._controller.wait()
