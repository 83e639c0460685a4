"""Every kind of job, and what its owner gets to see."""

import getpass
import re

import pytest
from cluster import SLEEPER, wait_for
from intercept import Interceptor

from slurmrecover.slurm.hostlist import expand

pytestmark = pytest.mark.extended

TOP_PRIORITY = "4294967293"


def excluded(cluster, job):
    listed = re.search(r"ExcNodeList=(\S+)", cluster.output("scontrol", "show", "job", job))[1]
    return set() if listed == "(null)" else set(expand(listed))


def node_of_component(cluster, job, component):
    rows = cluster.output("squeue", "--noheader", f"--jobs={job}", "--format=%i %N").splitlines()
    return dict(map(str.split, rows))[f"{job}+{component}"]


def test_a_heterogeneous_job_restarts_whole_whichever_component_is_hit(make_cluster):
    # Only the backfill scheduler starts such a job.
    cluster = make_cluster(slurm_conf=["SchedulerParameters=batch_sched_delay=0,bf_interval=1"])
    task = "echo $SLURMD_NODENAME >> ran-$LEADER-$RUN; exec sleep 1000"
    script = f"export LEADER=$SLURM_JOB_ID RUN=${{SLURM_RESTART_COUNT:-0}}; srun --het-group=0,1 sh -c '{task}'"
    job = cluster.submit(script, "--comment=recover=5", "--gres=gpu:4", ":", "--gres=gpu:4")
    cluster.wait_for_run(job, 0, nodes=2)

    for run, component in enumerate((0, 1), start=1):
        bad = node_of_component(cluster, job, component)
        cluster.break_gpu("contained-ecc", node=bad, gpu=component)

        cluster.wait_for_run(job, run, nodes=2)
        cluster.wait_until_settled(bad)
        assert node_of_component(cluster, job, component) != bad
        assert cluster.field(job, "RestartCnt").split() == [str(run)] * 2
        assert (cluster.resets(bad)[component], cluster.drain_reason(bad)) == (1, "")
        cluster.assert_nothing_left_behind()
    assert "Faults hit it 2 times" in cluster.output("slurmrecover", "explain", job)
    wait_for(lambda: cluster.read(f"{job}.out").count("was requeued") == 2)


def test_dependents_go_by_the_restarted_run_and_not_by_the_fault(make_cluster):
    cluster = make_cluster(nodes=2)
    job = cluster.start(script=SLEEPER.replace("exec sleep 1000", "until [ -e finish ]; do sleep 0.1 || exit; done"))
    on_success = cluster.submit("true", f"--dependency=afterok:{job}")
    on_failure = cluster.submit("true", f"--dependency=afternotok:{job}")

    cluster.break_gpu("contained-ecc")

    cluster.wait_for_run(job, 1)
    cluster.wait_until_settled()
    assert [cluster.field(each, "Reason") for each in (on_success, on_failure)] == ["Dependency"] * 2
    (cluster.folder / "finish").touch()
    cluster.wait_for_state(on_success, "COMPLETED")
    wait_for(lambda: cluster.field(on_failure, "Reason") == "DependencyNeverSatisfied")
    cluster.assert_nothing_left_behind()


def test_a_job_that_names_its_node_waits_for_the_repair_although_another_is_free(make_cluster):
    cluster = make_cluster(nodes=2)
    daemons = Interceptor(cluster)
    job = cluster.start("--nodelist=n1")
    daemons.stall("before", "reset")

    cluster.break_gpu("contained-ecc")

    with daemons.stalled():
        cluster.wait_for_event("job.awaits-repair")
        assert (cluster.field(job, "State"), excluded(cluster, job)) == ("PENDING", set())
    assert cluster.wait_for_run(job, 1) == ["n1"]
    cluster.wait_until_settled()
    assert cluster.resets() == [1, 0, 0, 0]
    assert "asked for n1 by name" in cluster.output("slurmrecover", "explain", job)
    cluster.assert_nothing_left_behind()


def test_our_exclusion_is_lifted_when_the_spare_has_gone_and_the_node_is_well(cluster):
    daemons = Interceptor(cluster)
    job = cluster.start("--exclude=n3")
    daemons.stall("before", "make-eligible")

    cluster.break_gpu("contained-ecc")

    with daemons.stalled():
        cluster.start("--nodelist=n2", gpus=4)
    wait_for(lambda: excluded(cluster, job) == {"n1", "n3"})
    assert cluster.wait_for_run(job, 1) == ["n1"]
    cluster.wait_until_settled()
    assert (excluded(cluster, job), cluster.resets()) == ({"n3"}, [1, 0, 0, 0])
    cluster.assert_nothing_left_behind()


def test_our_exclusion_is_lifted_when_someone_else_requeues_the_restarted_run(cluster):
    job = cluster.start("--exclude=n3")
    cluster.break_gpu("contained-ecc")
    assert cluster.wait_for_run(job, 1) == ["n2"]
    cluster.wait_until_settled()
    assert excluded(cluster, job) == {"n1", "n3"}

    cluster.output("scontrol", "requeue", job)

    wait_for(lambda: excluded(cluster, job) == {"n3"})
    cluster.assert_nothing_left_behind()


def test_a_job_in_a_reservation_takes_a_spare_only_inside_it(cluster):
    reservation = ("Reservation=course", "Nodes=n1,n3", "StartTime=now", "Duration=60", f"Users={getpass.getuser()}")
    cluster.output("scontrol", "create", *reservation)
    job = cluster.start("--reservation=course", "--comment=recover=5")

    cluster.break_gpu("contained-ecc")
    assert cluster.wait_for_run(job, 1) == ["n3"]
    cluster.wait_until_settled()

    cluster.start("--reservation=course", "--nodelist=n1", gpus=4)
    cluster.break_gpu("contained-ecc", node="n3")
    assert cluster.wait_for_run(job, 2) == ["n3"]
    cluster.wait_until_settled("n3")
    assert not cluster.events_of("job.spare-found", "n3")
    assert (cluster.resets("n3"), excluded(cluster, job)) == ([1, 0, 0, 0], set())
    left = cluster.output("scontrol", "--oneliner", "show", "reservations")
    assert re.findall(r"ReservationName=(\S+) .* Nodes=(\S+)", left) == [("course", "n[1,3]")]
    assert cluster.field(job, "PriorityLong") != TOP_PRIORITY


def test_jobs_that_cannot_be_requeued_are_told_and_never_killed(make_cluster):
    cluster = make_cluster(nodes=2)
    (cluster.folder / "work.sh").write_text(SLEEPER)
    cluster.output("sh", "-c", "salloc --gres=gpu:1 sh work.sh > terminal 2>&1 &")
    session = wait_for(lambda: re.search(r"Granted job allocation (\d+)", cluster.read("terminal")))[1]
    assert cluster.wait_for_run(session, 0) == ["n1"]
    batch = cluster.start("--no-requeue", "--nodelist=n1")

    cluster.break_gpu("contained-ecc", gpu=0, linger=1000)
    cluster.break_gpu("contained-ecc", gpu=1, linger=1000)

    wait_for(lambda: re.search(r"slurmrecover: GPU 0 .* n1 failed: .*only jobs from sbatch", cluster.read("terminal")))
    cluster.wait_for_output(batch, r"slurmrecover: GPU 1 .* n1 failed: .*--no-requeue")
    wait_for(lambda: not cluster.status().recoveries)
    assert [cluster.field(job, "State") for job in (session, batch)] == ["RUNNING"] * 2
    assert (len(cluster.processes("1000")), cluster.resets()) == (2, [0, 0, 0, 0])
    cluster.output("scancel", session, batch)
    cluster.wait_until_settled()
    assert (cluster.resets(), cluster.drain_reason()) == ([1, 1, 0, 0], "")
    cluster.assert_nothing_left_behind()


def test_a_job_that_spans_a_node_without_a_daemon_restarts_and_keeps_that_node(cluster):
    cluster.stop_daemon("n2")
    job = cluster.start(nodes=2, gpus=4)
    rival = cluster.submit("sleep 1000", "--nodelist=n2")

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(job, 1, nodes=2) == ["n2", "n3"]
    cluster.wait_until_settled()
    assert (cluster.field(job, "RestartCnt"), cluster.field(rival, "State")) == ("1", "PENDING")
    assert (cluster.drain_reason("n1"), cluster.drain_reason("n2")) == ("", "")
    assert cluster.read(f"{job}.out").count("was requeued") == 1
    cluster.assert_nothing_left_behind()


def test_the_first_runs_output_survives_and_the_next_says_why_it_restarted(make_cluster):
    """Field report 19."""
    cluster = make_cluster(nodes=2)
    run = "${SLURM_RESTART_COUNT:-0}"
    later = "(until [ -e go-on ]; do sleep 0.1; done; echo later) &"
    script = f"echo out of {run}; echo err of {run} >&2; [ {run} = 0 ] || {later} {SLEEPER}"

    def start(*options):
        job = cluster.output("sbatch", "--parsable", "--gres=gpu:1", *options, "--wrap", script)
        assert cluster.wait_for_run(job, 0) == ["n1"]
        return job

    jobs = [start(), start("--open-mode=append", "--output=appended"), start("-oout-%j", "-eerr-%j")]
    jobs.append(start("--array=7"))
    emptied = {f"slurm-{jobs[0]}.out": "out", f"out-{jobs[2]}": "out", f"err-{jobs[2]}": "err"}
    emptied[f"slurm-{jobs[3]}_7.out"] = "out"

    for gpu in range(4):
        cluster.break_gpu("contained-ecc", gpu=gpu)

    for job in jobs:
        cluster.wait_for_run(job, 1)
    cluster.wait_until_settled()
    wait_for(
        lambda: all(f"the earlier output is in {cluster.folder / name}.run1" in cluster.read(name) for name in emptied)
    )
    wait_for(lambda: not list(cluster.folder.glob("appended.*")))
    (cluster.folder / "go-on").touch()
    wait_for(lambda: all("later" in cluster.read(name) for name in ("appended", *emptied) if "err" not in name))
    notice = r"slurmrecover: after run 1, job \S+ was requeued; GPU \d .* on node n1 failed: .*memory error"
    for name, stream in emptied.items():
        first, second = cluster.read(f"{name}.run1"), cluster.read(name)
        assert f"{stream} of 0\n" in first and f"{stream} of 1" not in first
        assert f"{stream} of 1\n" in second and f"{stream} of 0" not in second
        assert len(re.findall(notice, second)) == 1
    assert re.findall(f"out of .|{notice[:25]}", cluster.read("appended")) == ["out of 0", notice[:25], "out of 1"]
    assert sorted(path.name for path in cluster.folder.glob("*.run*")) == sorted(f"{name}.run1" for name in emptied)
    cluster.assert_nothing_left_behind()


def test_a_job_without_progress_is_held_across_nodes_until_its_owner_releases_it(make_cluster):
    """Field report 12."""
    cluster = make_cluster()
    job = cluster.start()
    cluster.break_gpu("contained-ecc", node="n1")
    assert cluster.wait_for_run(job, 1) == ["n2"]
    cluster.wait_until_settled("n1")

    cluster.break_gpu("contained-ecc", node="n2")

    cluster.wait_for_event("job.held", node="n2")
    cluster.wait_until_settled("n2")
    assert (cluster.field(job, "State"), cluster.field(job, "Reason")) == ("PENDING", "JobHeldUser")
    assert f"is held after 2 runs in a row without progress (scontrol release {job})" in cluster.read(f"{job}.out")
    assert f"scontrol release {job}" in cluster.output("slurmrecover", "explain", job, node="n3")
    assert excluded(cluster, job) == set()  # both nodes are well again
    cluster.assert_nothing_left_behind()

    cluster.output("scontrol", "release", job)
    cluster.output("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would wait two minutes
    [node] = cluster.wait_for_run(job, 2)
    cluster.break_gpu("nvlink-fatal", node=node)
    assert cluster.wait_for_run(job, 3) != [node]
    cluster.wait_until_settled(node)
    cluster.assert_nothing_left_behind()


def test_without_the_boost_the_priority_is_never_raised(make_cluster):
    cluster = make_cluster(nodes=2, jobs={"boost": False})
    daemons = Interceptor(cluster)
    job = cluster.start("--nice=50")
    daemons.stall("after", "make-eligible")

    cluster.break_gpu("contained-ecc")

    with daemons.stalled():
        assert (cluster.field(job, "Nice"), cluster.field(job, "PriorityLong") == TOP_PRIORITY) == ("50", False)
    assert cluster.wait_for_run(job, 1) == ["n2"]
    cluster.wait_until_settled()
    assert TOP_PRIORITY not in cluster.controller_log()
    cluster.assert_nothing_left_behind()


def test_an_expedited_job_keeps_its_output_and_its_limit_and_an_imitation_changes_nothing(make_cluster):
    cluster = make_cluster(slurm_conf=("SlurmctldParameters=enable_expedited_requeue",))
    is_real = cluster.output("sinfo", "--version").split()[-1] >= "25.11"
    option = "--requeue=expedite" if is_real else "--comment=\n   ExpeditedRequeue=Yes\n"
    job = cluster.start(option, "--open-mode=truncate", nodes=2, script=f"echo run $SLURM_RESTART_COUNT.; {SLEEPER}")

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(job, 1, nodes=2) == ["n2", "n3"]
    cluster.wait_until_settled()
    assert bool(cluster.events_of("job.expedited")) == is_real
    wait_for(lambda: "run ." in cluster.read(f"{job}.out.run1"))
    cluster.assert_nothing_left_behind()

    cluster.break_gpu("contained-ecc", node="n2")

    cluster.wait_for_event("job.held", node="n2")
    assert (cluster.field(job, "Reason"), cluster.nodes_of_run(job, 2)) == ("JobHeldUser", [])
