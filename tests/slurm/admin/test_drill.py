import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster, wait_for
from users import AS_ORDINARY_USER, run_with_open_checkout


def drill(cluster, *words, node="n1"):
    done = cluster.run("slurmrecover", "drill", "--json", "--wait=60", *words, node=node)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert done.returncode == (not result["passed"])
    return result, {check["name"]: check["passed"] for check in result["checks"]}


@pytest.mark.parametrize("mode", ["act", "observe"])
def test_a_nodes_drill_recovers_its_own_job_and_touches_no_device_or_other_job(make_cluster, mode):
    cluster = make_cluster(nodes=1, mode=mode)
    bystander = cluster.start()

    result, checks = drill(cluster)

    assert checks == {"drain": mode == "act" or None, "requeue": True, "flush": True, "resume": True, "node": True}
    assert result["interruption"]["drill"] and result["interruption"]["resumed_step"] >= 9
    assert ("state set to DRAIN" in cluster.controller_log()) == (mode == "act")
    assert cluster.output("squeue", "--noheader", "-OJobID,RestartCnt").split() == [bystander, "0"]
    assert (cluster.resets(), cluster.drain_reason(), cluster.status().incidents) == ([0] * 4, "", [])
    assert not any(gpu.probation_ends for gpu in cluster.status().gpus)
    assert "someone ran slurmrecover drill" in cluster.output("slurmrecover", "explain", result["job"])
    assert "fake GPU" not in cluster.run("slurmrecover", "report").stdout
    cluster.assert_nothing_left_behind()


@pytest.mark.extended
def test_a_drill_fails_when_the_epilog_is_missing_and_is_refused_during_a_pause(make_cluster):
    cluster = make_cluster(nodes=1)
    cluster.output("slurmrecover", "pause")
    assert "here: the mode is paused" in cluster.run("slurmrecover", "drill").stderr
    cluster.output("slurmrecover", "resume")
    assert "give sbatch more options" in cluster.run("slurmrecover", "drill", "--", "--partition=none").stderr
    assert cluster.output("squeue", "--noheader", "--states=all") == ""
    (cluster.folder / "bin/slurm-epilog").write_text("#!/bin/sh\n")

    result, checks = drill(cluster)

    assert not result["passed"] and checks["flush"] is False


@pytest.mark.extended
def test_an_owners_drill_gains_nothing_and_does_not_count_as_a_restart_without_progress(make_cluster):
    cluster = make_cluster(nodes=2, jobs={"blind_restarts": 1})
    job = cluster.start("--nodelist=n2")

    for run, node in ((1, "n1"), (2, "n2")):
        assert drill(cluster, job, node=node)[1] == {"requeue": True, "save": None}
        assert cluster.wait_for_run(job, run) == ["n2"]

    assert not re.search("update_node|Created reservation|setting priority", cluster.controller_log())
    cluster.break_gpu("gsp-timeout", node="n2")
    cluster.wait_for_run(job, 3)


@pytest.mark.extended
def test_an_owner_is_told_that_an_observing_daemon_restarts_nothing(make_cluster):
    cluster = make_cluster(nodes=2, mode="observe")
    job = cluster.submit_python("ailing.py", "1", nodes=1, options=["--nodelist=n2"])
    cluster.wait_for_output(job, "will not be restarted after a fault, because the mode is observe")

    result, checks = drill(cluster, job)

    assert checks["requeue"] and "a real fault would not restart the job" in result["checks"][-1]["detail"]


@pytest.mark.extended
@pytest.mark.needs_root
def test_a_user_drills_only_their_own_job_and_never_the_node():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        cluster, as_user = Cluster(Path(folder)), AS_ORDINARY_USER.split()
        assert run_with_open_checkout(f"{sys.executable} -m slurmrecover sandbox up {folder} --nodes 1").returncode == 0
        ask = (
            "import sys; from slurmrecover.protocol import client, daemon as wire; "
            "client.ask(wire.Drill(int(sys.argv[1]), {}), wire.Done)"
        )
        try:
            others = cluster.start()
            own = cluster.output(*as_user, "sbatch", "--parsable", "--no-requeue", "--wrap", "sleep 1000")
            wait_for(lambda: cluster.field(own, "State") == "RUNNING")

            def refusal(*command):
                return cluster.run(*as_user, *command).stderr

            assert "Only root may drill the node" in refusal("slurmrecover", "drill")
            assert "Only root may drill the node" in refusal(sys.executable, "-c", ask.format(True), own)
            assert "not a running job of yours" in refusal(sys.executable, "-c", ask.format(False), others)
            assert "requeueing is off for it" in refusal("slurmrecover", "drill", own)
            assert cluster.events() == []
        finally:
            cluster.down()
