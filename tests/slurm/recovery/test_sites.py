"""Recoveries on a cluster of a real site's size, release and settings."""

import json
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cluster import JOBS, NEWEST, SLEEPER, Cluster, wait_for
from intercept import Interceptor
from users import AS_ORDINARY_USER, run_with_open_checkout

pytestmark = pytest.mark.extended

LARGE = {"listed_nodes": 16_000, "partitions": 3}
TABLE = "REQUEST_NODE_INFO"


def tables(cluster):
    return cluster.calls_to_controller().get(TABLE, 0)


def wait_until_all_is_settled(cluster, *nodes):
    for node in nodes:
        cluster.wait_until_settled(node)
    cluster.assert_nothing_left_behind()


@pytest.mark.parametrize("release", ["", NEWEST], ids=["this machine's", "the newest"])
def test_among_16000_nodes_a_rival_gets_none_of_the_jobs_and_they_are_listed_once(make_cluster, release):
    cluster = make_cluster(nodes=3, slurm_release=release, **LARGE)
    job = cluster.start(nodes=2, gpus=4, script=SLEEPER.replace("srun", "srun --kill-on-bad-exit"))
    rival, before = cluster.submit("sleep 1000", "--nodes=2", gpus=4), tables(cluster)

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(job, 1, nodes=2) == ["n2", "n3"]
    wait_until_all_is_settled(cluster, "n1")
    assert (tables(cluster) - before, cluster.field(rival, "State")) == (1, "PENDING")
    codes = [event.code for event in cluster.events()]
    assert codes.index("job.fenced") < codes.index("node.drained") < codes.index("node.resumed")


def test_a_node_that_waits_for_a_job_asks_little_and_lists_no_nodes(make_cluster):
    cluster = make_cluster(nodes=1)
    job = cluster.start("--no-requeue")
    cluster.break_gpu("contained-ecc", linger=1000)
    cluster.wait_for_event("job.refused")
    wait_for(lambda: cluster.phases() == ["awaiting-idle"] and not cluster.status().recoveries)
    before = cluster.calls_to_controller()

    cluster.wait_until_repair_holds_back()

    after = cluster.calls_to_controller()
    assert [after.get(call) for call in (TABLE, "REQUEST_JOB_INFO")] == [before[TABLE], before.get("REQUEST_JOB_INFO")]
    cluster.output("scancel", job)
    cluster.wait_for_event("node.resumed")


def test_a_job_that_has_run_nothing_on_the_node_yet_is_found(make_cluster):
    cluster = make_cluster(nodes=3)
    job = cluster.submit("echo up; sleep 1000", "--nodes=2")  # so n2 has heard no prolog
    cluster.wait_for_output(job, "up")

    cluster.break_gpu("contained-ecc", node="n2")

    cluster.wait_for_event("job.restarted", "n2", saying="n[1,3]")


@pytest.mark.slow
def test_six_faulty_nodes_of_one_job_share_their_counts_of_the_drains(make_cluster):
    cluster = make_cluster(nodes=6, **LARGE)
    job, nodes = cluster.start(nodes=6, gpus=4), cluster.plan.node_names
    before = tables(cluster)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda node: cluster.break_gpu("contained-ecc", node), nodes))

    assert cluster.wait_for_run(job, 1, nodes=6) == nodes
    wait_until_all_is_settled(cluster, *nodes)
    assert tables(cluster) - before <= 3
    assert [sum(cluster.resets(node)) for node in nodes] == [1] * 6 and cluster.field(job, "RestartCnt") == "1"


@pytest.mark.slow
def test_a_slow_controller_is_waited_for_and_no_follower_takes_over(make_cluster):
    cluster = make_cluster(nodes=4, controller_stall=0.7, jobs={"takeover": 2})
    job = cluster.start(nodes=2)

    for node in ("n1", "n2"):
        cluster.break_gpu("off-the-bus", node, linger=1000)

    assert cluster.wait_for_run(job, 1, nodes=2) == ["n3", "n4"]
    wait_until_all_is_settled(cluster, "n1", "n2")
    assert not (cluster.events_of("job.taken-over", "n1") or cluster.events_of("job.taken-over", "n2"))


def test_a_script_that_execs_its_program_and_dies_of_a_signal_is_requeued(make_cluster):
    cluster = make_cluster(nodes=2, slurm_release=NEWEST)
    job = cluster.start(script="echo $SLURMD_NODENAME >> ran-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}; exec sleep 1000")
    cluster.signal_daemon("n1", signal.SIGSTOP)

    cluster.break_gpu("contained-ecc")
    wait_for(lambda: cluster.field(job, "Reason").startswith("RaisedSignal:"))
    cluster.signal_daemon("n1", signal.SIGCONT)

    assert cluster.wait_for_run(job, 1) == ["n2"]


def test_under_stepmgr_every_rank_is_told_to_save(make_cluster):
    cluster = make_cluster(nodes=3, slurm_release=NEWEST, stepmgr=True)
    script = SLEEPER.replace("exec sleep 1000", 'trap "touch told-$SLURMD_NODENAME; exit 1" USR1; sleep 1000 & wait')
    job = cluster.start("--comment=recover=signal=USR1", nodes=2, script=script)

    cluster.break_gpu("gsp-timeout", "n2", linger=1000)  # on n1, srun itself would pass a local signal on

    assert cluster.wait_for_run(job, 1, nodes=2) == ["n1", "n3"]
    assert sorted(path.name for path in cluster.folder.glob("told-*")) == ["told-n1", "told-n2"]


def test_a_job_that_shares_nodes_takes_a_spare_that_has_another_job(make_cluster):
    cluster = make_cluster(nodes=2, slurm_release=NEWEST, reset_seconds=1000)
    job, _ = cluster.start(), cluster.start("--nodelist=n2")

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(job, 1) == ["n2"]
    assert not cluster.events_of("job.awaits-repair")


def test_a_free_node_of_another_block_is_no_spare(make_cluster):
    cluster = make_cluster(nodes=3, slurm_release=NEWEST, block_size=2, reset_seconds=3)
    job = cluster.start("--segment=2", nodes=2, gpus=4)
    rival = cluster.submit("sleep 1000", "--nodelist=n2", gpus=4)

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(job, 1, nodes=2) == ["n1", "n2"]
    assert cluster.events_of("job.awaits-repair") and cluster.field(rival, "State") == "PENDING"


def test_a_node_with_a_preemptible_job_is_a_spare(make_cluster):
    cluster = make_cluster(nodes=2, preemption=True, reset_seconds=1000)
    job, low = cluster.start(gpus=4), cluster.start("--partition=low", "--nodelist=n2", gpus=4)

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(job, 1) == ["n2"]
    assert cluster.field(low, "RestartCnt") == "1" and not cluster.events_of("job.awaits-repair")


@pytest.mark.parametrize(("features", "is_spare"), [("h100,rack2", True), ("a100,rack1", False)])
def test_a_spare_needs_the_features_that_the_job_asks_for_and_no_others(make_cluster, features, is_spare):
    cluster = make_cluster(nodes=2, reset_seconds=1000)
    for node, its in (("n1", "h100,rack1"), ("n2", features)):
        cluster.output("scontrol", "update", f"NodeName={node}", f"AvailableFeatures={its}", f"ActiveFeatures={its}")
    cluster.start("--constraint=h100")

    cluster.break_gpu("contained-ecc")

    cluster.wait_for_event("job.spare-found" if is_spare else "job.awaits-repair")


def test_the_exclusion_is_lifted_once_the_node_is_well_if_the_spare_has_gone(make_cluster):
    cluster = make_cluster(nodes=2)
    daemons, job = Interceptor(cluster), cluster.start()
    daemons.stall("before", "make-eligible")
    cluster.break_gpu("contained-ecc")

    with daemons.stalled():
        cluster.output("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=new fans")

    assert cluster.wait_for_run(job, 1) == ["n1"] and cluster.events_of("job.spare-found")
    wait_until_all_is_settled(cluster, "n1")


@pytest.mark.parametrize(
    ("obstacle", "fault", "gpu"),
    [("maintenance", "off-the-bus", 3), ("deadline", "off-the-bus", 3), ("maintenance", "ecc-storm", 0)],
)
def test_a_job_that_could_not_start_again_is_not_moved(make_cluster, obstacle, fault, gpu):
    cluster = make_cluster(nodes=2, actions={"reboot": True})
    deadline = ["--deadline=now+61minutes"] * (obstacle == "deadline")
    job = cluster.submit_python("counter.py", nodes=1, options=["--time=60", *deadline])
    cluster.wait_for_output(job, "step 3 begins")
    cluster.output("scontrol", "update", f"JobId={job}", "TimeLimit=600")
    if obstacle == "maintenance":
        when = ("StartTime=now+2hours", "Duration=600", "Nodes=ALL", "Users=root", "Flags=MAINT,IGNORE_JOBS")
        cluster.output("scontrol", "create", "Reservation=maintenance", *when)

    cluster.break_gpu(fault, gpu=gpu)

    cluster.wait_for_event("job.not-moved", saying=obstacle)
    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("RUNNING", "0")


def test_the_fence_holds_against_the_jobs_of_an_overlapping_reservation(make_cluster):
    cluster = make_cluster(nodes=2, reset_seconds=4)
    team = ("StartTime=now", "Duration=600", "Nodes=n[1-2]", "Users=root", "Flags=OVERLAP")
    cluster.output("scontrol", "create", "Reservation=team", *team)
    job = cluster.start("--reservation=team", "--time=60", nodes=2, gpus=4)
    rival = cluster.submit("sleep 1000", "--reservation=team", "--time=60", gpus=4)

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(job, 1, nodes=2) == ["n1", "n2"]
    assert cluster.field(rival, "State") == "PENDING"


@pytest.mark.parametrize("fate", ["requeued", "cancelled"])
def test_a_job_that_exits_with_0_lets_its_dependent_start_only_if_it_is_not_rerun(make_cluster, fate):
    cluster = make_cluster(nodes=3, slurm_conf=["SchedulerParameters=batch_sched_delay=0,sched_interval=1"])
    job = cluster.start(script=f"{SLEEPER}; echo done")
    dependent = cluster.submit(SLEEPER, f"--dependency={'afterok' if fate == 'requeued' else 'afterany'}:{job}")
    cluster.signal_daemon("n1", signal.SIGSTOP)
    cluster.break_gpu("contained-ecc", linger=1000 * (fate == "cancelled"))
    if fate == "cancelled":
        cluster.output("scancel", job)
    cluster.wait_for_state(job, "COMPLETING")

    cluster.signal_daemon("n1", signal.SIGCONT)

    if fate == "requeued":
        cluster.wait_for_run(job, 1)
        cluster.wait_until_settled()
        assert (cluster.field(dependent, "State"), cluster.nodes_of_run(dependent, 0)) == ("PENDING", [])
        cluster.output("scancel", "--signal=KILL", f"{job}.0")  # now it ends well
    cluster.wait_for_run(dependent, 0)


def test_a_requeue_does_not_empty_the_files_of_srun(make_cluster):
    cluster = make_cluster(nodes=3)
    script = SLEEPER.replace("srun", "srun --output=rank-%t.log").replace(
        "'echo", "'echo run $SLURM_RESTART_COUNT; echo"
    )
    job = cluster.output("sbatch", "--parsable", "--nodes=2", "--gres=gpu:1", "--wrap", script)
    wait_for(lambda: cluster.read("rank-0.log") and cluster.read("rank-1.log"))

    cluster.break_gpu("contained-ecc")

    cluster.wait_for_run(job, 1, nodes=2)
    for name in ("rank-0.log", "rank-1.log"):
        wait_for(lambda name=name: "run 1" in cluster.read(name))
        assert cluster.read(name).startswith("run\n")


@pytest.mark.needs_root
@pytest.mark.slow
def test_explain_works_from_accounting_alone_and_a_json_comment_stays_json(make_cluster):
    cluster = make_cluster(nodes=3, slurm_release=NEWEST, accounting=True, slurm_conf=["MinJobAge=2"])
    job = cluster.start()
    cluster.output("scontrol", "update", f"JobId={job}", 'AdminComment={"team": "it\'s 7"}')
    cluster.break_gpu("contained-ecc")
    cluster.wait_for_run(job, 1)
    cluster.wait_until_settled()
    assert json.loads(cluster.field(job, "admin_comment"))["team"] == "it's 7"
    cluster.output("scancel", job)
    wait_for(lambda: cluster.run("scontrol", "show", "job", job).returncode, seconds=120)

    told = cluster.output("slurmrecover", "explain", job, node="n3")

    assert "has ended. A fault hit it once" in told and "on node n1 failed" in told


def test_a_port_that_is_down_for_a_while_on_all_nodes_kills_no_job(make_cluster):
    cluster = make_cluster(nodes=2, network={"flap": 0.1, "settle": 0.1})
    job = cluster.start(nodes=2)

    for node in ("n1", "n2"):
        cluster.break_gpu("ib-port-down", node)
        cluster.wait_for_event("job.watched", node)
    for node in ("n1", "n2"):
        cluster.break_gpu("ib-port-up", node)
        cluster.wait_for_event("node.resumed", node)

    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("RUNNING", "0")


def test_beyond_the_budget_of_kills_a_step_is_restarted_in_place_only_once_it_fails(make_cluster):
    cluster = make_cluster(nodes=2, budgets={"kills": 0})
    task = "sh -c 'echo $SLURMD_NODENAME $$ > ran-$SLURM_JOB_ID-$SLURMRECOVER_RESTART_COUNT; exec sleep 1000'"
    job = cluster.submit(f"slurmrecover run --spares 1 -- srun {task}", "--nodes=2")
    pid = wait_for(lambda: cluster.read(f"ran-{job}-0")).split()[1]
    cluster.break_gpu("gsp-timeout")
    cluster.wait_for_event("alert.job-spared")
    cluster.wait_until_repair_holds_back()

    cluster.output("sh", "-c", f"kill {pid}")

    assert wait_for(lambda: cluster.read(f"ran-{job}-1")).startswith("n2")
    cluster.wait_for_event("node.resumed")
    cluster.assert_nothing_left_behind()


def test_beyond_the_budget_of_kills_a_job_is_restarted_only_once_it_fails(make_cluster):
    cluster = make_cluster(nodes=2, budgets={"kills": 0}, faults={"blame_window": 0.5})
    job = cluster.start()
    began = cluster.break_gpu("gsp-timeout", linger=1000)
    cluster.wait_for_event("alert.job-spared")
    cluster.wait_until_repair_holds_back()
    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("RUNNING", "0")
    assert time.time() > began + 0.5

    cluster.output("scancel", "--signal=KILL", f"{job}.0")

    assert cluster.wait_for_run(job, 1) == ["n2"]


@pytest.mark.parametrize("fault", ["off-the-bus", "uncontained-ecc"])
def test_a_dead_gpu_is_drained_whatever_the_budget(make_cluster, fault):
    cluster = make_cluster(nodes=2, reset_seconds=1000, budgets={"drains": 0})

    cluster.break_gpu(fault)

    cluster.wait_for_event("node.drained")
    assert cluster.output("srun", "--gres=gpu:4", "hostname") == "n2"


def test_a_node_that_has_long_awaited_its_repair_leaves_its_place_in_the_budget(make_cluster):
    cluster = make_cluster(nodes=2, budgets={"drains": 1, "drain_window": 5})
    cluster.break_gpu("remap-failure", "n1")
    cluster.wait_until_settled("n1")

    cluster.break_gpu("remap-failure", "n2")

    cluster.wait_for_event("alert.over-budget", "n2")
    wait_for(lambda: cluster.drain_reason("n2"))
    assert cluster.drain_reason("n1")


def test_a_job_that_can_save_is_moved_off_a_node_whose_port_stays_down(make_cluster):
    cluster = make_cluster(nodes=3, network={"flap": 0.1, "settle": 1})
    script = f"srun -N1 -n1 -w $SLURMD_NODENAME {cluster.python} -u {JOBS / 'counter.py'}"
    job = cluster.submit(script, "--nodes=2")
    cluster.wait_for_output(job, "step 3 begins")

    cluster.break_gpu("ib-port-down")

    saved = cluster.wait_for_output(job, r"saved step (\d+), and waiting to be restarted")[1]
    cluster.wait_for_output(job, f"resumed after step {saved} ")


def test_a_sandbox_with_a_maintenance_ahead_starts_only_the_jobs_that_end_before_it(make_cluster):
    cluster = make_cluster(nodes=1, maintenance_in=60)

    long = cluster.submit("true", "--time=90")
    cluster.start("--time=30")

    assert cluster.field(long, "State") == "PENDING"


def test_a_reboot_that_waits_for_a_job_without_a_gpu_or_a_step_here_lists_nothing_meanwhile(make_cluster):
    cluster = make_cluster(nodes=2, actions={"reboot": True})
    job = cluster.submit("echo up; sleep 1000", "--nodes=2", "--gres=none")
    cluster.wait_for_output(job, "up")
    cluster.break_gpu("off-the-bus", "n2")
    cluster.wait_for_event("node.reboot-waits", "n2")
    before = cluster.calls_to_controller()

    wait_for(lambda: cluster.calls_to_controller()[f"{TABLE}_SINGLE"] >= before[f"{TABLE}_SINGLE"] + 3)

    assert (tables(cluster), cluster.reboots("n2")) == (before[TABLE], 0)
    cluster.output("scancel", job)
    cluster.wait_for_event("node.resumed", "n2")


@pytest.mark.slow
def test_a_job_that_ends_well_after_a_lost_port_is_not_rerun_for_a_step_that_failed_before(make_cluster):
    cluster = make_cluster(nodes=2, network={"flap": 0.1})
    job = cluster.submit("srun false; echo up; srun sh -c 'until [ -e go ]; do sleep 0.1; done'", "--nodes=2")
    cluster.wait_for_output(job, "up")
    cluster.break_gpu("ib-port-down")
    cluster.wait_for_event("job.watched")

    (cluster.folder / "go").touch()

    cluster.wait_for_state(job, "COMPLETED")
    cluster.catch_up()
    assert not cluster.events_of("job.found")


@pytest.mark.needs_root
def test_a_spare_is_found_for_a_job_of_a_qos_that_root_lacks():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        cluster, options = Cluster(Path(folder)), "--nodes 2 --accounting --reset-seconds 1000"
        assert run_with_open_checkout(f"{sys.executable} -m slurmrecover sandbox up {folder} {options}").returncode == 0
        try:
            for addition in ("qos gold", "user nobody account=science qos=gold defaultqos=gold"):
                cluster.output("sacctmgr", "--immediate", "add", *addition.split())
            submit = (*AS_ORDINARY_USER.split(), "sbatch", "--parsable", "--gres=gpu:1", "--wrap", SLEEPER)
            cluster.wait_for_run(job := wait_for(lambda: cluster.run(*submit).stdout.strip()), 0)

            cluster.break_gpu("contained-ecc")

            assert cluster.wait_for_run(job, 1) == ["n2"] and cluster.events_of("job.spare-found")
        finally:
            cluster.down()


def test_a_dependent_of_two_jobs_that_are_hit_together_starts_when_both_have_ended(make_cluster):
    cluster = make_cluster(nodes=4, slurm_conf=["SchedulerParameters=batch_sched_delay=0,sched_interval=1"])
    epilog = cluster.folder / "bin/slurm-epilog"
    epilog.write_text(epilog.read_text().replace("exec ", "") + "while [ -e /run/sandbox/slow ]; do sleep 0.1; done\n")
    jobs = [cluster.start(script=f"{SLEEPER}; echo done", gpus=4) for _ in range(2)]
    dependent = cluster.submit(SLEEPER, f"--dependency=afterok:{':'.join(jobs)}")
    (cluster.folder / "slow").touch()
    for job, node in zip(jobs, ("n1", "n2"), strict=True):
        cluster.signal_daemon(node, signal.SIGSTOP)
        cluster.break_gpu("contained-ecc", node)
        cluster.wait_for_state(job, "COMPLETING")
        cluster.signal_daemon(node, signal.SIGCONT)
        cluster.wait_for_event("job.maybe-cancelled", node)

    (cluster.folder / "slow").unlink()

    for job in jobs:
        cluster.wait_for_run(job, 1)
        assert cluster.field(dependent, "State") == "PENDING"
        cluster.output("scancel", "--signal=KILL", f"{job}.0")
    cluster.wait_for_run(dependent, 0)


@pytest.mark.parametrize(
    ("memory", "is_spare"), [("--mem-per-gpu=50000", False), ("--mem=0", False), ("--mem-per-gpu=1000", True)]
)
def test_a_spare_needs_the_memory_that_the_job_asks_for(make_cluster, memory, is_spare):
    counts_memory = ["SchedulerParameters=batch_sched_delay=0", "SelectTypeParameters=CR_CPU_Memory"]
    cluster = make_cluster(nodes=2, reset_seconds=1000, slurm_conf=counts_memory)
    cluster.start(memory)
    cluster.start("--nodelist=n2", "--mem=30000")

    cluster.break_gpu("contained-ecc")

    cluster.wait_for_event("job.spare-found" if is_spare else "job.awaits-repair")


def test_a_spare_may_be_in_another_of_the_jobs_partitions(make_cluster):
    cluster = make_cluster(nodes=2, reset_seconds=1000)
    for number in (1, 2):
        cluster.output("scontrol", "create", f"PartitionName=only{number}", f"Nodes=n{number}")
    job = cluster.start("--partition=only1,only2")
    [node] = cluster.nodes_of_run(job, 0)

    cluster.break_gpu("contained-ecc", node)

    assert cluster.wait_for_run(job, 1) != [node] and cluster.events_of("job.spare-found", node)


def test_a_node_without_a_feature_that_the_job_counts_is_no_spare(make_cluster):
    cluster = make_cluster(nodes=3, reset_seconds=1000)
    for node, its in (("n1", "h100"), ("n2", "a100"), ("n3", "a100")):
        cluster.output("scontrol", "update", f"NodeName={node}", f"AvailableFeatures={its}", f"ActiveFeatures={its}")
    cluster.start("--constraint=[a100*1&h100*1]", nodes=2)

    cluster.break_gpu("contained-ecc")

    cluster.wait_for_event("job.awaits-repair")
