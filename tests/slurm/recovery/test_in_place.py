"""`slurmrecover run`, with tasks that start at once."""

import json
import re
import signal

import pytest
from cluster import JOBS, wait_for

START = "start-${SLURM_RESTART_COUNT:-0}-$SLURMRECOVER_RESTART_COUNT"
NOTE = f'echo "$RANK $SLURMD_NODENAME $MASTER_ADDR:$MASTER_PORT" >> {START}'


def launch(cluster, *options, nodes=3, flags="--spares 1", then="exec sleep 1000", after=""):
    script = f"slurmrecover run {flags} -- srun bash -c '{NOTE}; {then}'{after}"
    return cluster.submit(script, f"--nodes={nodes}", *options)


def places(cluster, start, tasks=2, run=0):
    """Each rank's node, once all have the same rendezvous, which is on the first one's."""
    wait_for(lambda: cluster.read(f"start-{run}-{start}").count("\n") == tasks, 30)
    _, nodes, addresses = zip(*sorted(map(str.split, cluster.read(f"start-{run}-{start}").splitlines())), strict=True)
    assert len(set(addresses)) == 1 and addresses[0].startswith(f"{nodes[0]}:")
    return list(nodes)


def explained(cluster, job, count, node="n1"):
    def look():
        found = json.loads(cluster.output("slurmrecover", "explain", "--json", job, node=node))["interruptions"]
        return len(found) == count and all(each.get("outcome") for each in found) and found

    return wait_for(look, 30)


def test_ranks_keep_their_nodes_and_the_repaired_node_is_the_next_spare(make_cluster):
    cluster = make_cluster(repair={"probation": 0})
    job = launch(cluster, "--ntasks-per-node=2", "--no-requeue")
    assert places(cluster, 0, 4) == ["n1", "n1", "n2", "n2"]

    cluster.break_gpu("contained-ecc")
    assert places(cluster, 1, 4) == ["n3", "n3", "n2", "n2"]
    cluster.wait_for_event("node.resumed")

    cluster.break_gpu("gsp-timeout")  # on the spare, so it hits nothing
    wait_for(lambda: cluster.resets() == [2, 0, 0, 0] and not cluster.status().incidents)
    cluster.stop_daemon("n2")
    cluster.restart_daemon("n2")
    cluster.break_gpu("contained-ecc", node="n2", linger=60)
    assert places(cluster, 2, 4) == ["n3", "n3", "n1", "n1"]

    cluster.break_gpu("contained-only", node="n3")  # which leaves the GPU good
    assert places(cluster, 3, 4) == ["n3", "n3", "n1", "n1"]
    cluster.wait_for_event("node.resumed", "n2")
    drilled = cluster.output("slurmrecover", "drill", job)

    assert "restarted in place" in drilled and places(cluster, 4, 4) == ["n3", "n3", "n1", "n1"]
    assert [(each["node"], each["launch"]) for each in explained(cluster, job, 4)] == [
        *[("n1", 1), ("n2", 2), ("n3", 3), ("n1", 4)]
    ]
    assert len(cluster.processes("1000")) == 4 and not cluster.read("start-0-5")
    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("RUNNING", "0")
    assert "Created reservation=slurmrecover-1-0 " not in cluster.controller_log()  # its fence
    cluster.assert_nothing_left_behind()


def test_the_status_and_signals_pass_through_and_a_bug_is_not_retried(make_cluster):
    cluster = make_cluster(nodes=2)
    traps = 'trap "echo got USR1" USR1; trap "echo got TERM; exit 9" TERM; echo waiting; while :; do sleep 0.1; done'
    steps = ["sh -c 'echo bug $SLURMRECOVER_LAUNCH; exit 7'", "-l echo fine", "no-such-program"]
    script = "".join(f"slurmrecover run --spares 1 -- srun {each}; echo status $?; " for each in steps)
    job = cluster.submit(f"{script} exec slurmrecover run -- srun bash -c '{traps}'", "--nodes=2")
    cluster.wait_for_output(job, "(?s)waiting.*waiting")
    cluster.break_gpu("app-error", gpu=3)
    second = cluster.run(
        "env", f"SLURM_JOB_ID={job}", "SLURM_JOB_NODELIST=n[1-2]", *["slurmrecover", "run", "srun", "true"]
    )

    cluster.output("scancel", "--batch", "--signal=USR1", job)
    cluster.wait_for_output(job, "(?s)got USR1.*got USR1")
    cluster.output("scancel", "--batch", "--signal=TERM", job)

    cluster.wait_for_state(job, "FAILED")
    said = re.findall(r"^(?:bug|status|0:|got) .*", cluster.read(f"{job}.out"), re.MULTILINE)
    assert said == ["bug 1", "status 7", "0: fine", "status 0", "status 127", *["got USR1"] * 2, *["got TERM"] * 2]
    assert "ExitCode=9:0" in cluster.output("scontrol", "show", "job", job)
    assert second.returncode == 1 and "Another slurmrecover run is active" in second.stderr


def test_without_a_spare_it_waits_for_a_reset_and_is_requeued_when_none_will_do(cluster):
    job = launch(cluster, nodes=2, flags="", after="; echo went on")
    places(cluster, 0)

    cluster.break_gpu("contained-ecc", node="n2")
    assert places(cluster, 1) == ["n1", "n2"] and cluster.resets("n2") == [1, 0, 0, 0]

    cluster.break_gpu("off-the-bus")
    assert places(cluster, 0, run=1) == ["n2", "n3"]
    assert [each.get("launch") for each in explained(cluster, job, 2)] == [1, None]
    assert re.search("(?s)waits for the repair of n2.*n1 will not be .*: .*reboot", cluster.read(f"{job}.out"))
    assert cluster.field(job, "RestartCnt") == "1"
    cluster.assert_nothing_left_behind()


@pytest.mark.slow
def test_a_slow_reset_is_not_waited_for_while_another_node_is_free(make_cluster):
    cluster = make_cluster(nodes=2, reset_seconds=100)
    job = launch(cluster, nodes=1, flags="")
    places(cluster, 0, 1)

    cluster.break_gpu("contained-ecc")

    assert places(cluster, 0, 1, run=1) == ["n2"]
    assert "a requeue is faster" in cluster.read(f"{job}.out")


@pytest.mark.extended
def test_under_salloc_a_job_saves_on_its_signal_and_ends_when_its_restarts_are_spent(make_cluster):
    cluster = make_cluster(nodes=2)
    task = f'trap "slurmrecover notice --last >> saved; slurmrecover notice && slurmrecover notice --ack" USR1; {NOTE}'
    run = f"slurmrecover run --restarts 0 -- srun bash -c '{task}; while :; do sleep 0.1; done'"
    salloc = "salloc --nodes=2 --gres=gpu:1 --comment=recover=signal=USR1,grace=600"
    cluster.output("sh", "-c", f"({salloc} {run}; echo status $?) > 1.out 2>&1 &")
    places(cluster, 0)

    cluster.break_gpu("contained-only", node="n2", linger=600)
    places(cluster, 1)
    cluster.break_gpu("off-the-bus", node="n2", linger=600)

    assert cluster.wait_for_output("1", r"status (\d+)", 30)[1] != "0"
    assert "cannot be requeued" in cluster.read("1.out") and "Xid 94" in cluster.read("saved")


@pytest.mark.extended
def test_a_node_that_is_lost_before_the_launcher_starts_has_the_job_requeued(cluster):
    script = f"until [ -e go ]; do touch began; sleep 0.1; done; slurmrecover run --spares 1 -- srun bash -c '{NOTE}'"
    job = cluster.submit(script, "--nodes=3", "--no-kill")
    wait_for((cluster.folder / "began").exists)

    cluster.output("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=lost")
    (cluster.folder / "go").touch()

    cluster.wait_for_output(job, "lost a node before its job step started")
    wait_for(lambda: cluster.field(job, "State") == "PENDING")
    assert cluster.field(job, "RestartCnt") == "1"


def launch_without_restarts(cluster, then, *options):
    (refusing := cluster.folder / "srun").write_text(
        '#!/bin/sh\ncase "$*" in *--gres=none*) ;; *--overlap*) exit 1 ;; esac\nexec srun "$@"\n'
    )
    refusing.chmod(0o755)
    job = cluster.submit(f"slurmrecover run --spares 1 -- ./srun bash -c '{then}'", "--nodes=3", *options)
    places(cluster, 0)
    return job


@pytest.mark.extended
def test_a_restart_that_slurm_refuses_becomes_a_requeue(cluster):
    job = launch_without_restarts(cluster, f"{NOTE}; exec sleep 1000")

    cluster.break_gpu("contained-ecc", "n2")

    cluster.wait_for_output(job, "Slurm refuses to start a new job step in this job")
    wait_for(lambda: (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("PENDING", "1"))


@pytest.mark.extended
def test_after_a_refused_restart_no_requeue_is_expected_of_a_daemon_that_answers_late(cluster):
    """Its last word is still of the fault, but the next launch has settled that for it."""
    saves = f'trap "touch told" USR1; {NOTE}; until [ -e saved ]; do sleep 0.1; done'
    job = launch_without_restarts(cluster, saves, "--comment=recover=signal=USR1,grace=60")
    cluster.break_gpu("contained-ecc", "n2", linger=1000)
    wait_for((cluster.folder / "told").exists)

    cluster.signal_daemon("n2", signal.SIGSTOP)
    (cluster.folder / "saved").touch()

    cluster.wait_for_output(job, "Slurm refuses to start a new job step in this job")
    wait_for(lambda: cluster.field(job, "RestartCnt") == "1", 30)
    cluster.signal_daemon("n2", signal.SIGCONT)
    cluster.wait_until_settled("n2")
    assert (cluster.field(job, "RestartCnt"), cluster.resets("n2")) == ("1", [1, 0, 0, 0])
    # Its second run is short, and may be over.
    wait_for(lambda: cluster.field(job, "State") in ("PENDING", "RUNNING") or cluster.read("start-1-0"), 20)
    cluster.assert_nothing_left_behind()


def test_a_dead_node_is_replaced_and_not_drained(cluster):
    job = launch(cluster, "--no-kill", then="until [ -e broken ] && rm broken; do sleep 0.1; done; exit 1")
    places(cluster, 0)

    cluster.power_off("n2")
    cluster.wait_for_output(job, "node n2, with task 1, does not answer")
    assert not cluster.read("start-0-1")  # its other task might not need it
    (cluster.folder / "broken").touch()

    assert places(cluster, 1) == ["n1", "n3"]
    assert cluster.drain_reason("n2") == "" and cluster.field(job, "RestartCnt") == "0"


@pytest.mark.extended
def test_a_step_that_lost_a_task_with_its_node_is_restarted_although_srun_exits_with_0(cluster):
    job = launch(cluster, "--no-kill", then="[ $SLURMD_NODENAME = n2 ] && sleep 1000; touch done-$RANK")
    places(cluster, 0)
    wait_for((cluster.folder / "done-0").exists)

    cluster.power_off("n2")
    cluster.output("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=lost")

    cluster.wait_for_state(job, "COMPLETED")
    assert (cluster.folder / "done-1").exists()
    assert places(cluster, 1) == ["n1", "n3"]


@pytest.mark.slow
def test_a_launcher_that_is_killed_or_stopped_leaves_the_job_to_the_daemons(make_cluster):
    cluster = make_cluster(jobs={"takeover": 2, "blind_restarts": 2})
    end = " & echo $! > pid-${SLURM_RESTART_COUNT:-0}; sleep 1000"
    job = launch(cluster, nodes=1, flags="", after=end)

    for run, how in enumerate(["-KILL", "-STOP"]):
        [node] = places(cluster, 0, 1, run)
        cluster.output("sh", "-c", f"kill {how} $(cat pid-{run})")
        cluster.break_gpu("gsp-timeout", node=node)

    cluster.wait_for_event("job.falls-back", node, saying="its launcher does not answer")
    wait_for(lambda: cluster.field(job, "RestartCnt") == "2", 30)


def test_a_daemon_that_observes_restarts_nothing(make_cluster):
    cluster = make_cluster(nodes=2, mode="observe")
    job = launch(cluster, nodes=2)
    places(cluster, 0, 1)
    cluster.wait_for_sleepers()

    cluster.break_gpu("contained-ecc")

    cluster.wait_for_state(job, "FAILED")
    assert "Would have restarted job 1 in place, but the mode is observe" in cluster.read(f"{job}.out")
    assert not cluster.read("start-0-1") and cluster.drain_reason() == ""


@pytest.mark.extended
def test_two_nodes_that_fail_together_are_both_replaced(make_cluster):
    cluster = make_cluster(nodes=4, reset_seconds=100, budgets={"drains": 4})
    job = launch(cluster, nodes=4, flags="--spares 2")
    places(cluster, 0)

    for node in ("n1", "n2"):
        cluster.break_gpu("uncontained-ecc", node=node)

    def newest():
        return max(path.name for path in cluster.folder.glob("start-0-*"))

    wait_for(lambda: sorted(re.findall(r" (n\d) ", cluster.read(newest()))) == ["n3", "n4"], 30)
    assert cluster.field(job, "RestartCnt") == "0"


def test_a_poisoned_node_is_used_again_after_its_reset(make_cluster):
    cluster = make_cluster(
        nodes=1, repair={"probation": 0}, metrics={"textfile": "/run/sandbox/n1.prom", "interval": 0.5}
    )
    job = cluster.submit(
        f"slurmrecover run -- srun --output=%j.out {cluster.python} -u {JOBS / 'counter.py'}", "--output=own"
    )
    resumed = -1

    for start in (1, 2):
        cluster.wait_for_output(job, f"(?s)(in {cluster.folder}/ckpt.*){{{start}}}step {resumed + 6} begins")
        cluster.break_gpu("uncontained-ecc")
        wait_for(lambda: cluster.read(f"{job}.out").count("resumed after") == start, 30)  # noqa: B023
        step = int(re.findall(r"resumed after step (\d+) in \S+ from memory", cluster.read(f"{job}.out"))[-1])
        assert step > resumed
        resumed = step
        story = cluster.wait_for_first_step(job, start)
        begun = re.findall(r"step (\d+) begins", cluster.read(f"{job}.out").rpartition("resumed after")[0])
        assert story.reached_step - int(begun[-1]) in (0, 1)  # it may be killed before it can say so
        assert (story.resumption.step, story.steps_redone) == (step + 1, max(0, story.reached_step - step - 1))
        wait_for(lambda: f"slurmrecover_first_step_seconds_count {start}.0" in cluster.read("n1.prom"))  # noqa: B023

    cluster.wait_for_output(job, f"step {resumed + 1} begins with {resumed + 1} ")
    assert "WARNING" not in cluster.read(f"{job}.out")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("to_sbatch", "to_srun"),
    [
        ("--ntasks-per-node=2", "--exclusive --open-mode append"),
        ("--exclusive", "--gres gpu:2 --ntasks-per-gpu 1"),
        ("--exclusive", "--ntasks-per-gpu=1"),
        ("--ntasks-per-gpu=1", ""),
    ],
)
def test_sruns_options_hold_at_a_restart_too(make_cluster, to_sbatch, to_srun):
    cluster = make_cluster()
    script = f"slurmrecover run --spares 1 -- srun {to_srun} bash -c '{NOTE}; exec sleep 1000'"
    cluster.submit(script, "--nodes=3", to_sbatch, gpus=2)
    first = places(cluster, 0, 4)

    cluster.break_gpu("contained-ecc", first[0])

    assert (first, places(cluster, 1, 4)) == (["n1", "n1", "n2", "n2"], ["n3", "n3", "n2", "n2"])
