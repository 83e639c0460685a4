"""What people do at the site: users submit and cancel, an admin evacuates, and a technician swaps GPUs."""

import bisect
import contextlib
import random
import re
import subprocess
import time
from collections import Counter, defaultdict

from hosts import AS_ADA, OUT, output, run
from jobs import KINDS, WITH_DAEMONS, WITHOUT_DAEMONS
from judge import UNSAVED_SECONDS, Blow, Submission

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire

QUEUED_JOBS, BOOT_SECONDS, SECONDS_TO_VERIFY = 7, 5.0, 30.0
# Slurm's reason for a drain, and what slurmd logs of it. --slurm-alone shows that each needs no daemon.
SLURMS_OWN = {
    "Duplicate jobid": r"Job(Id=| ){job} .*already running",  # after a killed controller has started it twice
    "Prolog error": r"JobId={job} .*REQUEST_LAUNCH_PROLOG notification failed",  # which a lost network has dropped
}


class Site:
    def __init__(self, cluster, seed, steps, has_daemons):
        self.cluster, self._steps, self._has_daemons = cluster, steps, has_daemons
        self.submissions, self.cancels, self.blows, self.findings = [], {}, [], []
        self.counts, self.slurms_own = Counter(), Counter()
        self.away, self.is_without_controller = set(), False
        self.worn = defaultdict(set)  # by node, the GPUs that a person may have to replace
        self._chance, self._due, self._asked_at = random.Random(f"jobs {seed}"), [], 0.0
        self._kinds = []  # that are still to come in this round
        self._rebooted_at = {}  # by its daemon
        self._in_hand = set()  # nodes that the admin or the technician is at work on

    def later(self, seconds, work):
        bisect.insort(self._due, (time.time() + seconds, work), key=lambda each: each[0])

    def begin(self, arguments, then=lambda: None):
        """Runs a command of slurmrecover's on the head node, beside all else."""
        with (OUT / "commands.log").open("a") as log:
            print(time.strftime("%T"), "slurmrecover", arguments, file=log, flush=True)
            command = subprocess.Popen(["slurmrecover", *arguments.split()], stdout=log, stderr=log)

        def look():
            then() if command.poll() is not None else self.later(1, look)

        look()

    def tend(self, submits=True):
        """Returns whether a job or a person is still at work."""
        while self._due and self._due[0][0] < time.time():
            self._due.pop(0)[1]()
        for node in self.cluster.nodes.values():
            if node.has_shut_down and node.name not in self.away:
                self.counts["reboots by the daemon"] += 1
                self._rebooted_at[node.name] = time.time()
                self.power_cycle(node, BOOT_SECONDS)
        if self.is_without_controller:
            return True
        queue = [line.split(maxsplit=1) for line in output("squeue", "--noheader", "--format=%i %r").splitlines()]
        if submits and len(queue) < (QUEUED_JOBS if self._has_daemons else 5 * QUEUED_JOBS):
            self._submit()
        listing = output("sinfo", "--noheader", "--Node", "--format=%N %T %E").splitlines()
        out = [line.split(maxsplit=2) for line in listing if not line.endswith(" none")]
        self._undo_slurms_own(queue, out)
        for name, state, reason in out:
            is_taken = name in self.away | self._in_hand or reason.startswith("evacuated")  # whose repairs wait
            if state.startswith(("drained", "down")) and not is_taken and self._has_daemons:
                with contextlib.suppress(SlurmRecoverError, OSError, IndexError):  # its daemon is away
                    self._visit_if_asked(self.cluster.nodes[name])
        return bool(queue or self._due)

    def _submit(self):
        kinds = WITH_DAEMONS if self._has_daemons else WITHOUT_DAEMONS
        self._kinds = self._kinds or self._chance.sample(kinds, len(kinds))
        name, steps = self._kinds.pop(), self._chance.choice(self._steps)
        job = Submission(f"{name}-{len(self.submissions)}", name, steps)
        output(*AS_ADA, *KINDS[name].submission(job.name, steps))
        self.submissions.append(job)
        self._asked_at = time.time()

    def cancel_one(self, node, chance):
        if names := run("squeue", "--noheader", f"--nodelist={node}", "--format=%j").stdout.split():
            said = run(*AS_ADA, "scancel", "--verbose", f"--name={(name := chance.choice(names))}").stderr
            # Slurm refuses the cancel of a job that is between a failure and its requeue, and records nothing.
            if said and "error" not in said:
                self._asked_at = time.time()
                self.cancels.setdefault(name, self._asked_at)

    def wait_until_saved(self):
        """So that a killed controller forgets what the daemons do, and none of the users' jobs or cancels."""
        time.sleep(max(0, self._asked_at + UNSAVED_SECONDS - time.time()))

    def kill_controller(self, seconds):
        def start():
            self.cluster.start_controller()
            self.is_without_controller = False

        self.counts["controllers killed"] += 1
        self.cluster.kill_controller()
        self.is_without_controller = True
        self.later(seconds, start)

    def power_cycle(self, node, seconds, then=lambda: None):
        def power_on():
            node.power_on()
            self.away.discard(node.name)
            then()

        self.away.add(node.name)
        node.power_off()
        self.later(seconds, power_on)

    def plug_in(self, node):
        node.set_cable(is_in=True)
        self.away.discard(node.name)

    def evacuate(self, name, seconds):
        def release():
            records = run("sinfo", "-hN", f"--nodes={name}", "--format=%E").stdout + run("sinfo", "-T").stdout
            if self.is_without_controller or name in self.away or not self.cluster.nodes[name].is_serving:
                self.later(5, release)
            elif "evacuated" in records or f"maintenance-{name}" in records:
                self.begin(f"release {name}", then=lambda: self.later(5, release))

        self.begin(f"evacuate {name} --reason BIOS", then=lambda: self.later(seconds, release))

    def _incidents(self, node):
        return client.ask(
            wire.AskStatus(), wire.Status, path=node.root / wire.DEFAULT_SOCKET.relative_to("/")
        ).incidents

    def _visit_if_asked(self, node):
        """He replaces the worn GPUs, which needs the power off, and then says so by `release`."""
        if not (incidents := self._incidents(node)) or not all(each.phase == "kept-out" for each in incidents):
            return
        rebooted_at = self._rebooted_at.pop(node.name, 0)
        early = {
            each.name for each in self.blows if each.on == node.name and 0 < each.at - rebooted_at < SECONDS_TO_VERIFY
        }
        for each in incidents:
            if "wedged-driver" in early and "did not answer" in each.verdict:  # no different from a reboot that failed
                self.counts["drivers that hung right after a reboot"] += 1
            elif "the reboot failed" in each.verdict or not any(
                f"GPU {gpu} (" in each.summary for gpu in self.worn[node.name]
            ):
                self.findings.append(f"{node.name} was left to a person without need: {each.summary}; {each.verdict}")

        def release():
            if self.is_without_controller or node.name in self.away or not node.is_serving:
                self.later(2, release)
            else:
                self.begin(f"release {node.name}", then=lambda: self.later(10, lambda: self._in_hand.remove(node.name)))

        self.counts["visits of the technician"] += 1
        for gpu in self.worn.pop(node.name, ()):
            node.ask_driver("swap", gpu)
        self._in_hand.add(node.name)
        self.blows.append(Blow(time.time(), node.name, "technician"))
        self.power_cycle(node, BOOT_SECONDS, then=release)

    def _undo_slurms_own(self, queue, out):
        """Any other drain or hold stays, as a finding."""
        for name, _, reason in out:
            if "unexpectedly rebooted" in reason and not self._has_daemons:
                run("scontrol", "update", f"NodeName={name}", "State=RESUME")
            elif reason in SLURMS_OWN and _slurmd_has_said(reason, r"\d+", name):
                self.slurms_own[f"nodes drained for {reason}"] += 1
                run("scontrol", "update", f"NodeName={name}", "State=RESUME")
        for job in (job for job, reason in queue if reason.startswith("launch")):
            number = run("squeue", "--noheader", f"--job={job}", "--format=%A").stdout.strip()
            if reason := next((each for each in SLURMS_OWN if _slurmd_has_said(each, number)), None):
                self.slurms_own[f"jobs held for {reason}"] += 1
                run("scontrol", "release", job)


def _slurmd_has_said(reason, job, node="n?"):
    logs = (each.read_text(errors="replace") for each in OUT.glob(f"{node}.log"))
    return any(re.search(SLURMS_OWN[reason].format(job=job), log) for log in logs)
