"""Breaks GPUs, hosts, jobs and processes at random, and mends only what passes by itself."""

import contextlib
import json
import os
import random
import signal
import time

from hosts import GPUS, HOME, NODES, STEADY, run
from jobs import KINDS
from judge import AMNESIA, HOST_FAULTS, KEEPER_KILLED, MAINTENANCE, OF_A_JOB, Blow

from slurmrecover.sandbox.simulated.faults import AILMENTS, FAULTS, Fault

RESET_CURES = ("contained-ecc", "uncontained-ecc", "gsp-timeout", "ecc-storm", "remap-pending", "nvlink-fatal")
NEED_A_PERSON = ("remap-failure", "sram-threshold", "pcie-fatal", "spare-rows-out", "overheating")
OF_A_WHOLE_SERVER = ("stuck-fabric", "corrupt-inforom")
PASSING = {"ib-port-down": "ib-port-up"} | dict.fromkeys(
    ("overheating", "firmware-drift", "narrow-pcie", "lost-rail"), "mended"
)
OF_PARTS = sorted({*FAULTS, *AILMENTS} - {"amdgpu-uncorrected", "ib-port-up", "mended", *OF_A_WHOLE_SERVER})
WEIGHTS = dict.fromkeys(OF_PARTS, 1) | dict.fromkeys(RESET_CURES, 3) | {"contained-ecc": 10, "uncontained-ecc": 6}
WEIGHTS |= dict.fromkeys((*HOST_FAULTS, *OF_A_JOB), 4) | {MAINTENANCE: 4, "site-check": 2, "log-flood": 0.3}
ON_STEADY = {name: WEIGHTS[name] for name in (*RESET_CURES, *OF_A_JOB, "contained-only", "corrected-ecc")}
WITHOUT_US = dict.fromkeys(HOST_FAULTS, 1) | {"network-loss": 8, "nothing": 10}
SEEN_BY_TASKS = {"uncontained-ecc": "poisoned", "gsp-timeout": "hung"}
PASSING_SECONDS, SECONDS_AWAY = 15.0, (20, 60)


class Storm:
    def __init__(self, site, seed, has_daemons):
        self._site, self._chance, self._has_daemons = site, random.Random(f"faults {seed}"), has_daemons

    def strike(self):
        """Returns whether it found something to strike."""
        chance, site = self._chance, self._site
        node = site.cluster.nodes[chance.choice(NODES)]
        weights = WITHOUT_US if not self._has_daemons else ON_STEADY if node.name == STEADY else WEIGHTS
        [name] = chance.choices(list(weights), list(weights.values()))
        if site.is_without_controller or node.name in site.away or not node.has_gpus:
            return False
        extra = chance.random() if self._has_daemons else chance.choice([0.14, 1, 1, 1, 1])
        if kills_controller := 0.13 <= extra < 0.16:
            site.wait_until_saved()
        if name in OF_A_JOB:
            if not self._upset_a_job(name):
                return False
        elif name in HOST_FAULTS:
            self._take_away(self._often_a_batch_host(node), name)
        elif name != "nothing":
            site.blows.append(Blow(time.time(), node.name, name))
            self._break(node, chance.randrange(GPUS), name)
        time.sleep(chance.uniform(0, 1.5))
        if extra < 0.08 and node.name != STEADY:
            self._kill("daemons killed", node.daemon())
        elif 0.08 <= extra < 0.13 and self._kill("keepers killed", node.processes(r"slurmrecover\.keeper")[:1]):
            site.blows.append(Blow(time.time(), node.name, KEEPER_KILLED))
        elif kills_controller:
            site.blows += [Blow(time.time(), each, AMNESIA) for each in NODES]
            site.kill_controller(chance.uniform(1, 5))
        elif 0.16 <= extra < 0.24:
            site.cancel_one(node.name, chance)
        return True

    def _kill(self, count, pids):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self._site.counts[count] += 1
        return bool(pids)

    def _break(self, node, gpu, name):
        chance, site = self._chance, self._site
        if name == MAINTENANCE:
            site.evacuate(node.name, chance.uniform(*SECONDS_AWAY))
        elif name == "site-check":
            site.begin(f"fault {gpu} --nodes {node.name} --action reset-gpu --name DCGM --reason memory")
        else:
            cure = chance.choice(["reset"] * 18 + ["reload", "reboot"]) if node.name != STEADY else "reset"
            poisons = name == "uncontained-ecc"
            linger, logged = 3 if poisons else chance.choice([0, 0, 0, 3]), poisons or chance.random() > 0.05
            self._play(node, gpu, name, linger, logged, cure, hangs=name == "contained-ecc" and chance.random() < 0.3)
            if name in SEEN_BY_TASKS:
                (node.root / f"run/{SEEN_BY_TASKS[name]}-gpu{gpu}").touch()
        if name in NEED_A_PERSON:
            site.worn[node.name].update(range(GPUS) if name == "pcie-fatal" else [gpu])  # of their common switch
        if name in PASSING:
            site.later(PASSING_SECONDS, lambda: self._pass(node, gpu, PASSING[name]))

    def _pass(self, node, gpu, name):
        if node.name in self._site.away or not node.has_gpus:
            self._site.later(5, lambda: self._pass(node, gpu, name))
        else:
            self._play(node, gpu, name)

    def _play(self, node, gpu, name, linger=0, logged=True, cure="reset", hangs=False):
        with contextlib.suppress(OSError):  # it has begun to reboot
            if name in AILMENTS:
                node.ask_driver("afflict", gpu, name)
            else:
                node.ask_driver("inject", json.dumps(Fault(gpu, FAULTS[name], linger, logged, True, cure, hangs)))

    def _running(self):
        listing = run("squeue", "--noheader", "--states=RUNNING", "--format=%j %B").stdout
        return [(name, KINDS[name.rpartition("-")[0]], host) for name, host in map(str.split, listing.splitlines())]

    def _upset_a_job(self, name):
        if jobs := [(job, kind) for job, kind, _ in self._running() if kind.retries]:
            job, kind = self._chance.choice(jobs)
            (order := HOME / f"orders/{name}-{job}.{self._chance.randrange(kind.ranks)}").touch()
            self._site.blows.append(Blow(time.time(), job, name))
            self._site.later(3, lambda: order.unlink(missing_ok=True))
        return bool(jobs)

    def _often_a_batch_host(self, node):
        hosts = sorted({host for _, kind, host in self._running() if kind.nodes > 1} - {STEADY, *self._site.away})
        chosen = self._site.cluster.nodes[self._chance.choice(hosts)] if hosts else node
        return chosen if self._chance.random() < 0.4 and chosen.has_gpus else node

    def _take_away(self, node, name):
        site, seconds = self._site, self._chance.uniform(*SECONDS_AWAY)
        site.blows.append(Blow(time.time(), node.name, name))
        if name == "power-cut":
            site.power_cycle(node, seconds)
            return
        site.away.add(node.name)
        node.set_cable(is_in=False)
        if name == "host-freeze":
            node.freeze()
            site.later(seconds, lambda: site.power_cycle(node, 0))
        else:
            site.later(seconds, lambda: site.plug_in(node))
