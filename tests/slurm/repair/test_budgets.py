"""What limits the daemons as a whole: the budget of drains, the cluster's pause, and observe mode."""

import itertools
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import SLEEPER, wait_for
from codes import known

from slurmrecover.sandbox.plan import HOLDERS
from slurmrecover.sandbox.simulated.faults import FAULTS

EVERY_ACTION = dict.fromkeys(["drain", "requeue", "reset", "reload", "reboot", "offline_pages"], True)
AMD_FAULT = "amdgpu-uncorrected"
CALL_FOR_NOTHING = ("app-error", "corrected-ecc", "nvlink-nonfatal", "ib-port-up", "log-flood")
ONLY_RESTART_A_JOB = ("contained-only", "channel-timeout", AMD_FAULT)
ANSWERS = dict.fromkeys(ONLY_RESTART_A_JOB, "job.requeue-withheld") | {"host-memory-corrected": "node.page-withheld"}
# Questions, what slurmd reports, and the test's own sbatch.
HARMLESS_CALLS = (
    r"MESSAGE_\w+|\w+_INFO(_SINGLE)?|REQUEST_(PING|CONTROL_STATUS|COMPLETE_\w+|STEP_COMPLETE|SUBMIT_BATCH_JOB)"
)


def drained(cluster):
    return set(cluster.output("sinfo", "--noheader", "--Node", "--states=drain", "--format=%N").split())


def most_drained_at_once(cluster):
    out, most = set(), 0
    for node, state in re.findall(r"node (n\d+) state set to (\w+)", cluster.controller_log()):
        out = out | {node} if state.startswith("DRAIN") else out - {node}
        most = max(most, len(out))
    return most


def excluded(cluster, job):
    return cluster.output("squeue", "--noheader", f"--jobs={job}", "--format=%x")


def test_the_same_fault_on_every_node_at_once_drains_only_the_budget(make_cluster):
    cluster = make_cluster(nodes=6, budgets={"drains": 2})
    nodes = cluster.plan.node_names
    submitted = [cluster.submit(SLEEPER, "--exclusive") for _ in range(3)]
    jobs = {cluster.wait_for_run(job, 0)[0]: job for job in submitted}

    with ThreadPoolExecutor(len(nodes)) as threads:
        list(threads.map(lambda node: cluster.break_gpu("remap-failure", node), nodes))

    settled = [["awaiting-budget"]] * 4 + [["kept-out"]] * 2
    wait_for(lambda: sorted(cluster.phases(node) for node in nodes) == settled)
    out = drained(cluster)
    assert len(out) == 2
    for node in set(nodes) - out:
        assert cluster.wait_for_event("alert.over-budget", node).kind == "alert"
    for node, job in jobs.items():
        assert cluster.wait_for_output(job, r"after run 2, .* on node (\w+) had a known fault")[1] != node
        assert sum(len(cluster.events_of("job.found", each, job, saying="was using")) for each in nodes) == 1
    # Wherever they were sent, the GPU was known to be bad too.
    assert not any(cluster.nodes_of_run(job, 1) for job in submitted)
    cluster.output("scancel", *submitted)

    mended = min(out)
    cluster.output("scontrol", "update", f"NodeName={mended}", "State=RESUME")

    wait_for(lambda: drained(cluster) - out)
    wait_for(lambda: not any(cluster.status(node).recoveries for node in nodes))
    cluster.assert_nothing_left_behind()
    assert (len(drained(cluster)), most_drained_at_once(cluster)) == (2, 2)


@pytest.mark.extended
def test_a_drain_for_a_failed_epilog_counts_and_an_admins_does_not(make_cluster):
    cluster = make_cluster(nodes=3, budgets={"drains": 1})
    epilog = cluster.folder / "bin/slurm-epilog"
    epilog.write_text(epilog.read_text().replace("\n", '\n[ "$SLURMD_NODENAME" != n3 ] || exit 1\n', 1))
    cluster.submit("true", "--nodelist=n3")
    wait_for(lambda: cluster.drain_reason("n3").startswith("Epilog error"))
    job = cluster.start()

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(job, 1) == ["n2"]
    assert excluded(cluster, job) == "n1"
    assert cluster.wait_for_event("alert.over-budget").kind == "alert"
    assert (drained(cluster), cluster.resets()) == ({"n3"}, [0, 0, 0, 0])

    cluster.output("scontrol", "update", "NodeName=n3", "State=DRAIN", "Reason=new fans")

    cluster.wait_for_event("node.resumed")
    cluster.wait_until_settled()
    assert (drained(cluster), cluster.resets()) == ({"n3"}, [1, 0, 0, 0])
    cluster.assert_nothing_left_behind()


def test_one_command_pauses_the_whole_cluster_and_another_has_its_faults_taken_up(make_cluster):
    cluster = make_cluster(nodes=2)
    job = cluster.start()
    for _ in range(2):
        assert cluster.output("slurmrecover", "pause", "--cluster", node="n2") == "The cluster is paused."
    shown = cluster.output("slurmrecover", "status")
    assert "mode paused" in shown and "resume --cluster" in shown

    cluster.break_gpu("nvlink-fatal")

    cluster.wait_for_event("node.drain-withheld", saying="the whole cluster is paused")
    cluster.wait_until_settled()
    assert "end that with --cluster" in cluster.output("slurmrecover", "resume")
    cluster.start("--nodelist=n2")  # the pause is a reservation, which must keep no job out
    assert (drained(cluster), cluster.field(job, "RestartCnt"), cluster.resets()) == (set(), "0", [0, 0, 0, 0])

    cluster.output("slurmrecover", "resume", "--cluster", node="n2")

    cluster.wait_for_run(job, 1)
    cluster.wait_for_event("node.resumed")
    cluster.wait_until_settled()
    assert (drained(cluster), cluster.resets()) == (set(), [1, 0, 0, 0])
    assert "mode act" in cluster.output("slurmrecover", "status")
    cluster.assert_nothing_left_behind()


def fill_every_gpu(cluster):
    count = cluster.plan.nodes * cluster.plan.gpus
    cluster.submit("touch began-$SLURM_JOB_ID; exec sleep 1000", f"--array=1-{count}", "--mem=100")
    wait_for(lambda: len(list(cluster.folder.glob("began-*"))) == count)


def observe(cluster, name, node, gpu):
    """Injects a fault, and waits until the daemon says what it would have done about that one."""
    seen = max((event.id for event in cluster.events(node)), default=0)
    cluster.break_gpu(name, node, gpu)
    if name == "remap-pending":
        cluster.break_gpu("app-error", node, gpu)  # its reset is due only once the GPU's job has ended
    code = known(ANSWERS.get(name, "node.drain-withheld"))

    def is_answered():
        news = [event for event in cluster.events(node) if event.id > seen]
        incidents = {None, *(event.incident for event in news if event.kind == "fault")}
        return any(event.incident in incidents and event.code == code for event in news)

    if name not in CALL_FOR_NOTHING:
        print(f"Waiting for the answer to {name} on GPU {gpu} of {node}")
        wait_for(is_answered, seconds=30)


def assert_nothing_was_changed(cluster):
    for node in cluster.plan.node_names:
        cluster.catch_up(node)
        cluster.wait_until_settled(node)
    calls = cluster.calls_to_controller()
    assert "REQUEST_SUBMIT_BATCH_JOB" in calls
    assert {call for call in calls if not re.fullmatch(HARMLESS_CALLS, call)} == set()
    for node in cluster.plan.node_names:
        assert {(gpu.resets, gpu.reloads) for gpu in cluster.gpus(node)} == {(0, 0)}
        assert (cluster.reboots(node), cluster.offlined_pages(node)) == (0, [])
    assert not any(path.read_text() for path in cluster.folder.glob("[0-9]*.out"))
    assert drained(cluster) == set()
    cluster.assert_nothing_left_behind()


@pytest.mark.extended
def test_in_observe_mode_the_whole_list_of_faults_changes_nothing(make_cluster):
    names = [name for name in FAULTS if name not in (AMD_FAULT, "ib-port-up", "log-flood")]
    cluster = make_cluster(
        nodes=math.ceil(len(names) / 4),
        mode="observe",
        actions=EVERY_ACTION,
        holders=HOLDERS,
        repair={"holders": ["nvidia-persistenced", "persistence-mode", "module:nvidia_drm"]},
        network={"flap": 0.1},
    )
    places = dict(zip(names, itertools.product(cluster.plan.node_names, range(4)), strict=False))
    places["ib-port-up"] = places["log-flood"] = places["ib-port-down"]

    def holders():
        services = cluster.output("sh", "-c", "grep -lx nvidia-persiste /proc/[0-9]*/comm || true").split()
        modules = [path.stat().st_ctime_ns for path in sorted(cluster.folder.glob("nodes/*/hardware/sys/module"))]
        return (
            services,
            modules,
            [gpu.persistence_mode for node in cluster.plan.node_names for gpu in cluster.gpus(node)],
        )

    before = holders()
    assert len(before[0]) == cluster.plan.nodes
    fill_every_gpu(cluster)

    # The narrow faults come first, while their jobs still run.
    for name in sorted(places, key=lambda name: name not in (*ONLY_RESTART_A_JOB, "remap-pending")):
        observe(cluster, name, *places[name])

    assert_nothing_was_changed(cluster)
    assert holders() == before
    assert "Would have requeued job" in cluster.output("slurmrecover", "events")


@pytest.mark.extended
def test_in_observe_mode_an_amd_gpus_fault_changes_nothing(make_cluster):
    cluster = make_cluster(nodes=1, amd=True, mode="observe", actions=EVERY_ACTION)
    fill_every_gpu(cluster)

    observe(cluster, AMD_FAULT, "n1", 1)

    assert_nothing_was_changed(cluster)
