"""A miniature of `python -m simulation`, and the proof that it notices a wrong core."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tables import TABLES

import slurmrecover

TESTS = Path(__file__).parents[1]
SCHEDULES = 400
# The first is where a launcher begins. The others are rare, so tests/unit/test_launcher.py has them.
UNMET = ["Phase.GATHERING", "Phase.CHECKING_ALLOCATION", "Phase.CHECKING_NODES", "Phase.CHECKING_STEPS"]
UNMET += ["Phase.CHECKING_HOSTS"]
# The rule that each must break, and the change to a file of the core or the launcher.
PLANTED_BUGS = {
    "a job that began after the fault is taken for its victim": (
        "once a run",
        "incidents/attribution.py",
        " and _ran_at(state, fault, each)",
        "",
    ),
    "a job that may have been cancelled is taken to have failed": (
        "cancel",
        "model/slurm.py",
        "return JobOutcome.UNCLEAR",
        "return JobOutcome.FAILED",
    ),
    "a reset does not wait for the jobs on its peers": (
        "reset",
        "repair/escalation.py",
        "not gpu.indexes().isdisjoint(gpus) for gpu in touched(state, incident)",
        "index in gpus for index in incident.indexes",
    ),
    "every drain is taken for ours": (
        "foreign drain",
        "model/slurm.py",
        "self.reason.startswith(REASON_PREFIX)",
        "True",
    ),
    "the budget of resets is off by one": (
        "budget",
        "repair/escalation.py",
        ") < limit(state, rung)",
        ") <= limit(state, rung)",
    ),
    "a new daemon forgets the recoveries under way": (
        "ends",
        "reconcile.py",
        "yield recovery.action(each, repeated=True)",
        "pass",
    ),
    "one repair resumes the node although another is open": (
        "bad return",
        "repair/machine.py",
        "each.id != incident_id",
        "each.id == incident_id",
    ),
    "a repair changes its phase outside its table": (
        "table",
        "incidents/correlate.py",
        "yield from repair.fire(state, incident, Trigger.HITS_JOBS, incident.last_at)",
        "incident.phase = Phase.SURVEYING; yield from repair.start_action(incident)",
    ),
    "a node under repair is offered to the launcher": (
        "bad launch",
        "recovery/in_place.py",
        "return not _repairs_under(state, job) and not",
        "return not",
    ),
    "the launcher starts a step before it has stopped the last": (
        "one launch",
        "../launcher/machine.py",
        "_look(Phase.STOPPING, lambda s: s.offer),",
        "_look(Phase.CHOOSING, lambda s: s.offer),",
    ),
    "a job is continued once more than it asked": (
        "rerun",
        "recovery/reruns.py",
        "number > job.continuations",
        "number > job.continuations + 1",
    ),
    "the launcher waits for ever for a dead node's tasks": (
        "lost time",
        "../launcher/machine.py",
        "s.silent and s.waited >= _COUNT_SECONDS",
        "False",
    ),
}


def simulate(*options, source=None):
    command = [sys.executable, "-m", "simulation", *map(str, options)]
    paths = {"PYTHONPATH": str(source)} if source else {}
    return subprocess.run(command, cwd=TESTS, env=os.environ | paths, capture_output=True, text=True)


def test_no_schedule_breaks_a_rule_and_every_phase_is_met():
    done = simulate("--schedules", SCHEDULES)

    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert f"{SCHEDULES} schedules\n" in done.stdout
    met = done.stdout.partition("phases:")[2].split()
    unmet = [str(phase) for phases in TABLES for phase in phases if str(phase) not in met]
    assert set(unmet) <= set(UNMET)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(7032, id="a GPU is condemned after a reboot during a pause, beside one that is repaired"),
        pytest.param(3967, id="a link returns while its incident waits for the budget, under another repair's drain"),
        pytest.param(2845, id="a job ends well that was only a spare on a GPU whose repair is withheld"),
    ],
)
def test_a_rare_schedule(seed):
    done = simulate("--first", seed, "--schedules", 1, "--tell")

    assert done.returncode == 0, done.stdout


def test_a_seed_always_tells_the_same_story():
    first, second = (simulate("--schedules", 10, "--tell").stdout for _ in range(2))

    assert first == second and "Requeued job" in first


@pytest.mark.extended
@pytest.mark.parametrize(
    ("rule", "file", "right", "wrong"),
    [
        pytest.param(*bug, id=name, marks=() if bug[0] in ("foreign drain", "reset") else pytest.mark.slow)
        for name, bug in PLANTED_BUGS.items()
    ],
)
def test_a_bug_planted_in_the_core_is_caught(tmp_path, rule, file, right, wrong):
    caches = shutil.ignore_patterns("__pycache__")  # where other tests' processes rename files meanwhile
    core = shutil.copytree(Path(slurmrecover.__file__).parent, tmp_path / "slurmrecover", ignore=caches) / "core"
    source = (core / file).read_text()
    assert source.count(right) == 1
    (core / file).write_text(source.replace(right, wrong))

    done = simulate("--schedules", 5 * SCHEDULES, "--stop", rule, source=tmp_path)

    assert done.returncode == 1 and f"breaks the rule {rule}:" in done.stdout, done.stdout + done.stderr
