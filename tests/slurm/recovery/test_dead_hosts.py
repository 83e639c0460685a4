"""Hosts that freeze, lose power and come back, with Slurm's default SlurmdTimeout unless a test says otherwise."""

import json
import re
import time

import pytest
from cluster import JOBS, NEWEST, SLEEPER, wait_for

from slurmrecover.core.model.suspicion import Sign, Suspicion
from slurmrecover.protocol import daemon as wire

UNTIL_BROKEN = "until [ -e broken-${SLURM_RESTART_COUNT:-0} -o -e finish ]; do sleep 0.2; done; test -e finish"
LAUNCHED = f"exec slurmrecover run --spares 1 -- {SLEEPER.replace('exec sleep 1000', UNTIL_BROKEN)}"


def launched(cluster, *options):
    job = cluster.submit(LAUNCHED, "--nodes=3", "--no-kill", *options)
    assert cluster.wait_for_run(job, 0, 2) == ["n1", "n2"]
    return job


def interruptions(cluster, job, node):
    return json.loads(cluster.output("slurmrecover", "explain", "--json", job, node=node))["interruptions"]


@pytest.mark.parametrize(
    ("death", "site"),
    [
        ("freeze", {}),
        pytest.param("power_off", {}, marks=pytest.mark.slow),
        pytest.param("freeze", {"stepmgr": True, "slurm_release": NEWEST}, marks=pytest.mark.slow),
    ],
)
def test_a_job_outlives_its_batch_host_at_its_full_size_whose_return_harms_nothing(make_cluster, death, site):
    cluster = make_cluster(nodes=4, **site)
    job = launched(cluster)
    old_sruns = cluster.output("sh", "-c", "grep -lx srun /proc/[0-9]*/comm; true").split()

    getattr(cluster, death)("n1")
    (cluster.folder / "broken-0").touch()

    assert cluster.wait_for_run(job, 1, 2) == ["n2", "n3"]
    assert (cluster.field(job, "NodeList"), cluster.drain_reason()) == ("n[2-4]", "Not responding")
    assert [each["dead_nodes"] for each in interruptions(cluster, job, "n4")] == [["n1"]]

    (cluster.thaw if death == "freeze" else cluster.reboot)("n1")
    wait_for(lambda: old_sruns and not cluster.run("cat", *old_sruns).stdout)
    (cluster.folder / "finish").touch()

    cluster.wait_for_state(job, "COMPLETED")
    returns = [each["node"] for each in interruptions(cluster, job, "n4") if each.get("has_returned")]
    assert returns in ([], ["n1"]) and cluster.field(job, "RestartCnt") == str(1 + len(returns))
    assert (cluster.nodes_of_run(job, 0), cluster.nodes_of_run(job, 1)) == (["n1", "n2"], ["n2", "n3"])
    assert [cluster.drain_reason(f"n{number}") for number in (2, 3, 4)] == [""] * 3
    cluster.assert_nothing_left_behind()


@pytest.mark.slow
@pytest.mark.parametrize(("option", "state"), [("--requeue", "PENDING"), ("--no-requeue", "CANCELLED")])
def test_where_no_daemon_acts_a_job_does_not_stay_running_without_its_batch_host(make_cluster, option, state):
    cluster = make_cluster(nodes=4, mode="observe", slurm_conf=["SlurmdTimeout=10"])
    job = launched(cluster, option)

    cluster.freeze("n1")

    cluster.wait_for_state(job, state, 170)


@pytest.mark.extended
def test_a_plain_job_goes_on_from_its_peers_copy_and_the_node_is_verified_and_returned(make_cluster):
    cluster = make_cluster(actions={"return_rebooted": True})
    job = cluster.submit_python("steady.py", "10000", "report")
    cluster.wait_for_output(job, "rank 1 on n2 did step 20")

    cluster.power_off("n2")

    cluster.wait_for_output(job, "start 1 rank 1 on n3")
    assert int(re.search(r"resumed after step (\d+)", cluster.read(f"{job}.out"))[1]) >= 10
    assert cluster.wait_for_first_step(job).steps_redone in range(4)
    assert "node n2 stopped answering" in cluster.output("slurmrecover", "explain", job, node="n3")
    cluster.reboot("n2")
    cluster.wait_for_event("node.resumed", "n2")
    assert cluster.events_of("alert.unclean-boot", "n2", saying=f"job {job}") and not cluster.drain_reason("n2")
    assert cluster.field(job, "RestartCnt") == "1"


@pytest.mark.slow
@pytest.mark.parametrize("stateless", [False, True])
def test_a_job_is_requeued_if_a_new_controller_misses_the_reboot_of_its_batch_host(make_cluster, stateless):
    cluster = make_cluster(nodes=2, stateless=stateless, slurm_release=NEWEST, slurm_conf=["ReturnToService=2"])
    job = cluster.start()
    cluster.power_off("n1")
    cluster.stop_controller()
    cluster.start_controller()

    cluster.reboot("n1")

    cluster.wait_for_event("job.lost-run-requeued")
    cluster.wait_for_state(job, "PENDING")
    assert cluster.field(job, "RestartCnt") == "1"


@pytest.mark.slow
def test_a_node_that_dies_in_a_long_first_step_is_found_and_the_step_alone_is_no_hang(cluster):
    (pause := cluster.folder / "pause").touch()
    job = cluster.submit_python("steady.py", "10000", "restart")
    cluster.wait_for_output(job, "no checkpoint yet")
    wait_for(lambda: len(list(cluster.folder.glob("ckpt/hangs/.calls-*/1/[01]"))) == 2)

    cluster.freeze("n2")

    wait_for(lambda: cluster.field(job, "RestartCnt") == "1", 100)
    pause.unlink()
    cluster.wait_for_output(job, "start 1 rank 1 on n3")
    assert [each["dead_nodes"] for each in interruptions(cluster, job, "n3")] == [["n2"]]
    assert "HANG" not in cluster.read(f"{job}.out")


@pytest.mark.extended
def test_a_silent_node_is_replaced_by_default_and_its_return_harms_nothing(cluster):
    step = f"srun {cluster.python} -u {JOBS / 'steady.py'} 400 report"
    job = cluster.submit(f"slurmrecover run --spares 1 -- {step}", "--nodes=3", "--no-kill")
    cluster.wait_for_output(job, "rank 1 on n2 did step 20")

    cluster.freeze("n2")

    cluster.wait_for_output(job, "start 1 rank 1 on n3")
    [entry] = wait_for(lambda: [each for each in interruptions(cluster, job, "n3") if "resumed_step" in each])
    assert (entry["dead_nodes"], entry["launch"]) == (["n2"], 1) and entry["resumed_step"] >= 10
    assert cluster.wait_for_first_step(job).steps_redone in range(4)
    cluster.thaw("n2")
    (cluster.folder / "hurry").touch()
    cluster.wait_for_state(job, "COMPLETED")
    assert cluster.field(job, "RestartCnt") == "0" and "DOWN" not in cluster.controller_log()
    assert "start 2" not in (output := cluster.read(f"{job}.out")) and output.count("weights") == 1


def test_a_jobs_word_takes_no_healthy_node_down_and_one_that_rebooted_is_left_to_the_site(cluster):
    job = cluster.start(nodes=2)

    for sign in (Sign.HANG, Sign.LAUNCHER_SILENT, Sign.STEP_KILLED):
        reply = cluster.ask_daemon("n1", wire.Suspect(int(job), Suspicion(sign, ("n2", "n3"))), wire.AnomalyReply)
        assert not reply.is_requeued
    cluster.reboot("n3")

    assert "actions.return_rebooted is off" in cluster.wait_for_event("alert.left-down", "n3").text
    assert [cluster.drain_reason(node) for node in ("n2", "n3")] == ["", "Node unexpectedly rebooted"]
    assert cluster.field(job, "RestartCnt") == "0" and not interruptions(cluster, job, "n1")


@pytest.mark.slow
@pytest.mark.parametrize(("script", "nodes"), [(LAUNCHED, 3), (SLEEPER, 2)], ids=["launcher", "plain"])
def test_a_job_that_is_started_on_a_dead_node_is_requeued(make_cluster, script, nodes):
    cluster = make_cluster(nodes=4, slurm_release=NEWEST)
    cluster.power_off("n2")

    job = cluster.submit(script, f"--nodes={nodes}", "--no-kill")

    wait_for(lambda: len(cluster.nodes_of_run(job, 1)) == 2, 120)
    assert cluster.drain_reason("n2") == "Not responding"


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "reason"), [(1, ""), (0, "Not responding")])
@pytest.mark.parametrize("site", [{}, {"slurm_release": NEWEST}], ids=["oldest", "newest"])
def test_a_node_that_was_only_cut_off_is_called_and_returns_as_the_site_says(make_cluster, site, policy, reason):
    cluster = make_cluster(slurm_conf=[f"ReturnToService={policy}"], **site)
    cluster.freeze("n2")
    job = cluster.submit(SLEEPER, "--nodes=2")
    wait_for(lambda: len(cluster.nodes_of_run(job, 1)) == 2, 180)
    assert cluster.drain_reason("n2") == "Not responding"

    cluster.thaw("n2")

    cluster.wait_for_event("job.dead-node-back")
    wait_for(lambda: "*" not in cluster.output("sinfo", "--noheader", "--nodes=n2", "--format=%t"))
    assert cluster.drain_reason("n2") == reason


def srun_that_misses_n2(cluster, when):
    """The real srun, with a config in which n2's port is closed."""
    (folder := cluster.folder / "astray").mkdir()
    (folder / "srun").write_text(
        f"""#!/bin/sh
        if {when}; then
            sed '/^NodeName=n2 /s/Port=[0-9]*/Port=1/' "${{SLURM_CONF:-/etc/slurm/slurm.conf}}" > {folder}/slurm.conf
            export SLURM_CONF={folder}/slurm.conf
        fi
        PATH=${{PATH#*:}} exec srun "$@"
        """
    )
    (folder / "srun").chmod(0o755)
    return f"export PATH={folder}:$PATH RESTARTS=$SLURM_RESTART_COUNT"


@pytest.mark.slow
@pytest.mark.parametrize("script", [LAUNCHED, SLEEPER], ids=["launcher", "plain"])
def test_a_job_is_requeued_if_srun_cannot_reach_a_node_that_then_answers_again(cluster, script):
    astray = srun_that_misses_n2(cluster, '[ -z "$RESTARTS" ]')

    job = cluster.submit(f"{astray}; {script}", f"--nodes={2 + (script is LAUNCHED)}", "--no-kill")

    wait_for(lambda: len(cluster.nodes_of_run(job, 1)) == 2, 120)
    [hit] = interruptions(cluster, job, "n1")
    assert ("srun could not connect to n2" if script is SLEEPER else "lost a node before") in hit["cause"]
    assert (cluster.field(job, "RestartCnt"), cluster.drain_reason("n2")) == ("1", "")


@pytest.mark.slow
def test_a_program_that_exits_with_the_status_of_an_unreachable_node_is_not_requeued(cluster):
    job = cluster.submit("srun sh -c 'exit 233'", "--nodes=2")

    cluster.wait_for_state(job, "FAILED")

    assert cluster.field(job, "RestartCnt") == "0"


@pytest.mark.slow
def test_a_launch_that_slurm_fails_to_start_is_repeated_in_place(cluster):
    astray = srun_that_misses_n2(cluster, """case "$*" in *SLURMRECOVER_RESTART_COUNT=0*) ;; *) false; esac""")

    job = cluster.submit(f"{astray}; {LAUNCHED}", "--nodes=3", "--no-kill")

    cluster.wait_for_output(job, "(?s)Slurm has aborted the job step.*restarting the job step on the same nodes")
    (cluster.folder / "finish").touch()
    cluster.wait_for_state(job, "COMPLETED")
    assert cluster.field(job, "RestartCnt") == "0"


@pytest.mark.slow
def test_a_launcher_without_a_spare_gets_a_fast_requeue(cluster):
    step = f"srun {cluster.python} -u {JOBS / 'steady.py'} 10000 report"
    job = cluster.submit(f"slurmrecover run -- {step}", "--nodes=2", "--no-kill")
    cluster.wait_for_output(job, "rank 1 on n2 did step 20")

    cluster.freeze("n2")

    cluster.wait_for_output(job, "start 1 rank 1 on n3")
    assert cluster.field(job, "RestartCnt") == "1" and "resumed after step" in cluster.read(f"{job}.out")


@pytest.mark.slow
def test_a_job_that_works_on_outlasts_a_silence_of_its_batch_host(make_cluster):
    cluster = make_cluster(nodes=4, repair={"probation": 0})
    step = f"srun {cluster.python} -u {JOBS / 'steady.py'} 10000 report"
    job = cluster.submit(f"slurmrecover run --spares 1 -- {step}", "--nodes=3", "--no-kill")
    cluster.wait_for_output(job, "rank 0 on n1 did step 10")
    cluster.break_gpu("contained-ecc")
    cluster.wait_for_output(job, r"(?s)(start 1 rank 0 on n3.*){4}")

    cluster.freeze("n1")
    time.sleep(40)
    cluster.thaw("n1")

    cluster.wait_for_output(job, r"start 1 rank 0 on n3 did step 4\d\d")
    assert cluster.field(job, "RestartCnt") == "0" and "start 2" not in cluster.read(f"{job}.out")


@pytest.mark.slow
def test_the_batch_host_of_the_next_run_may_die_too_although_slurm_has_skipped_its_prologs(make_cluster):
    cluster = make_cluster(nodes=5)
    job = launched(cluster)

    for run, nodes in enumerate([["n2", "n3"], ["n3", "n4"]]):
        cluster.freeze(f"n{run + 1}")
        (cluster.folder / f"broken-{run}").touch()
        assert cluster.wait_for_run(job, run + 1, 2) == nodes


@pytest.mark.slow
def test_a_plain_job_outlives_the_srun_of_a_batch_host_that_comes_back(cluster):
    address = "export MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=$((20000 + ${SLURM_RESTART_COUNT:-0}))"
    job = cluster.submit(
        f"{address}; srun {cluster.python} -u {JOBS / 'steady.py'} 10000 report; echo end", "--nodes=2"
    )
    cluster.wait_for_output(job, "rank 1 on n2 did step 20")
    cluster.freeze("n1")
    cluster.wait_for_output(job, "start 1 rank 1 on n3 did step 40")

    cluster.thaw("n1")

    cluster.wait_for_output(job, "start 2 rank 1")
    assert "node n1, an earlier run's batch host, came back" in cluster.output("slurmrecover", "explain", job)


@pytest.mark.slow
@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_job_that_slurm_requeues_for_a_quick_reboot_does_not_wait_and_is_told_why(cluster, node):
    job = cluster.submit_python("steady.py", "10000", "report")
    cluster.wait_for_output(job, "rank 1 on n2 did step 20")

    cluster.reboot(node)

    cluster.wait_for_output(job, "start 1 rank 1 on n3")
    assert f"node {node} stopped answering" in cluster.output("slurmrecover", "explain", job, node="n3")
    cluster.wait_for_event("alert.left-down", node)
