"""Each kind of fault acts, on the jobs that it hits and on no others."""

import signal

import pytest
from cluster import wait_for

QUICK_LINKS = {"flap": 3, "settle": 1}


def restarts(cluster, *jobs):
    return [int(cluster.field(job, "RestartCnt")) for job in jobs]


def test_a_job_that_fails_of_a_lost_port_moves_and_the_node_returns_with_the_link(make_cluster):
    cluster = make_cluster(network=QUICK_LINKS)
    spanning, local = cluster.start(nodes=2), cluster.start("--nodelist=n1")
    wait_for(lambda: any(source.name == "ports" for source in cluster.status().sources))

    cluster.break_gpu("ib-port-down", logged=False)  # older kernels log nothing
    cluster.wait_for_event("job.watched", job=spanning)
    cluster.output("scancel", "--signal=KILL", f"{spanning}.0")

    assert cluster.wait_for_run(spanning, 1, nodes=2) == ["n2", "n3"]
    assert cluster.drain_reason().startswith("slurmrecover: port-lost on the network (mlx5_0/1)")
    assert "the network (mlx5_0/1) on node n1 failed" in cluster.output("slurmrecover", "explain", spanning)
    assert cluster.status().sources[-1].detail == "mlx5_0/1 (down), mlx5_1/1"
    cluster.signal_daemon("n1", signal.SIGKILL)
    cluster.break_gpu("ib-port-up")
    wait_for(lambda: cluster.drain_reason() == "")
    assert (restarts(cluster, spanning, local), cluster.resets()) == ([1, 0], [0, 0, 0, 0])
    cluster.assert_nothing_left_behind()


@pytest.mark.extended
@pytest.mark.parametrize("linger", [0, 3], ids=["the process is gone", "it is still there"])
def test_sigbus_from_poisoned_memory_restarts_that_job_alone(cluster, linger):
    bystander, hit = cluster.start("--exclude=n3"), cluster.start("--exclude=n3")
    cluster.signal_daemon("n1", signal.SIGSTOP)

    cluster.break_gpu("host-memory-sigbus", gpu=1, linger=linger)
    if not linger:
        cluster.wait_for_output(hit, "Bus error")
    cluster.signal_daemon("n1", signal.SIGCONT)

    assert cluster.wait_for_run(hit, 1) == ["n2"]
    cluster.wait_until_settled()
    assert restarts(cluster, bystander, hit) == [0, 1]
    assert "host memory" in cluster.drain_reason() and "reboot" in cluster.drain_reason()
    assert {event.incident for event in cluster.events()} == {1}


def test_a_nonfatal_nvlink_error_does_nothing_and_a_fatal_one_hits_its_whole_domain(make_cluster):
    """Field report 4."""
    cluster = make_cluster(nodes=2)
    jobs = [cluster.start("--exclude=n2") for _ in range(4)]

    cluster.break_gpu("nvlink-nonfatal", gpu=2)
    cluster.wait_for_event("fault.seen", saying="not marked as fatal")
    cluster.break_gpu("nvlink-fatal", gpu=1)

    cluster.wait_for_event("node.resumed")
    cluster.wait_until_settled()
    assert (restarts(cluster, *jobs), cluster.resets()) == ([1, 1, 0, 0], [0, 1, 0, 0])


@pytest.mark.extended
def test_the_peers_of_a_failed_blackwell_gpu_are_not_reset(make_cluster):
    cluster = make_cluster(nodes=1)
    xid = "NVRM: Xid (PCI:0000:00:00): "
    clean_up = xid + "45, pid=9, name=python3, Ch 00000001 caused by previous Xid "
    advice = xid + "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"

    for peer in (0, 2, 3):
        cluster.fault("n1", peer, [xid + "145, RLW_SRC_TRACK Nonfatal XC0 i0 Link 04", clean_up + "145"])
    cluster.fault("n1", 1, [xid + "149, NETIR Fatal XC0 i0 Link -1", clean_up + "149", advice])

    cluster.wait_for_event("node.resumed")
    assert (cluster.resets(), cluster.drain_reason()) == ([0, 1, 0, 0], "")


@pytest.mark.extended
def test_a_node_that_is_out_for_an_unnamed_gpu_returns_once_an_xid_has_named_it(make_cluster):
    cluster = make_cluster(nodes=1)

    cluster.fault("n1", 2, ["NVRM: GPU2 kgmmuCheckMemSubsysError_IMPL: Memory Subsystem Error detected."])
    wait_for(lambda: "the log does not say which GPU" in cluster.drain_reason())
    cluster.fault("n1", 2, ["NVRM: Xid (PCI:0000:00:00): 175, Memory subsystem error"])

    cluster.wait_for_event("node.resumed")
    assert (cluster.resets(), cluster.drain_reason()) == ([0, 0, 1, 0], "")
    cluster.assert_nothing_left_behind()


@pytest.mark.extended
@pytest.mark.parametrize(("name", "hit"), [("pcie-fatal", [0, 0, 1, 1]), ("nvswitch-fatal", [1, 1, 1, 1])])
def test_a_fault_of_a_port_or_a_switch_hits_the_gpus_behind_it(make_cluster, name, hit):
    cluster = make_cluster(nodes=2)
    jobs = [cluster.start() for _ in range(4)]

    cluster.break_gpu(name, gpu=3)

    wait_for(lambda: restarts(cluster, *jobs) == hit)
    cluster.wait_until_settled()
    assert restarts(cluster, *jobs) == hit
    assert "reboot" in cluster.drain_reason()


@pytest.mark.extended
def test_of_the_jobs_that_share_a_gpu_a_contained_error_restarts_one_and_a_reset_all(make_cluster):
    cluster = make_cluster(nodes=2, shards=2)
    on_n1 = ("--gres=shard:1", "--nodelist=n1")
    jobs = [cluster.start(*on_n1), cluster.start(*on_n1), cluster.start("--gres=shard:2", "--nodelist=n1")]
    assert [each.jobs for each in cluster.status().gpus[:2]] == [[1, 2], [3]]

    cluster.break_gpu("contained-only")
    cluster.wait_for_run(jobs[0], 1)
    cluster.wait_until_settled()
    assert (restarts(cluster, *jobs), cluster.drain_reason()) == ([1, 0, 0], "")

    sharers = cluster.status().gpus[0].jobs
    cluster.break_gpu("gsp-timeout")
    wait_for(lambda: cluster.resets() == [1, 0, 0, 0])
    assert restarts(cluster, *jobs) == [1 + (1 in sharers), 1, 0]


@pytest.mark.extended
def test_a_fault_of_a_mig_instance_hits_its_job_and_one_of_the_gpu_all_of_its_instances(make_cluster):
    cluster = make_cluster(nodes=2, mig=2)
    jobs = [cluster.start() for _ in range(4)]

    cluster.break_gpu("contained-ecc", gpu=3, linger=60)
    cluster.wait_for_run(jobs[3], 1)
    cluster.wait_until_settled()
    assert restarts(cluster, *jobs) == [0, 0, 0, 1]
    assert "MIG instance 8 of GPU" in cluster.output("slurmrecover", "explain", jobs[3])
    assert "would remove its MIG instances" in cluster.drain_reason()

    cluster.break_gpu("off-the-bus", gpu=0, linger=60)
    wait_for(lambda: restarts(cluster, *jobs) == [1, 1, 0, 1])
    assert cluster.resets() == [0, 0, 0, 0]


def test_a_doubtful_fault_restarts_a_job_only_if_it_dies(make_cluster):
    cluster = make_cluster(nodes=2)
    survivor, victim = cluster.start(), cluster.start("--nodelist=n1")

    cluster.break_gpu("channel-timeout", gpu=0, linger=600)
    cluster.break_gpu("channel-timeout", gpu=1)

    cluster.wait_for_run(victim, 1)
    cluster.wait_until_settled()
    assert (restarts(cluster, survivor, victim), cluster.drain_reason()) == ([0, 1], "")
    assert "the hardware, or your code" in cluster.output("slurmrecover", "explain", victim)


@pytest.mark.extended
def test_a_sites_rule_acts_in_the_daemon(make_cluster):
    rule = {"kind": "thermal", "match": "pump {part}: no flow", "explanation": "no coolant", "action": "drain"}
    cluster = make_cluster(nodes=1, rules={"named": {"coolant": rule}, "xids": {119: {"action": "none"}}})

    cluster.fault("n1", 0, ["NVRM: Xid (PCI:0000:00:00): 119, Timeout", "pump p2: no flow"])

    wait_for(lambda: "it needs manual inspection" in cluster.drain_reason())
    assert cluster.drain_reason().startswith("slurmrecover: coolant on the host (p2): no coolant")
    assert cluster.resets() == [0, 0, 0, 0]


@pytest.mark.extended
def test_an_amd_gpus_job_is_restarted_and_a_lost_one_keeps_the_node_out(make_cluster):
    cluster = make_cluster(nodes=2, amd=True)
    jobs = [cluster.start() for _ in range(3)]

    cluster.break_gpu("amdgpu-uncorrected", gpu=1)
    cluster.wait_for_run(jobs[1], 1)
    assert (restarts(cluster, *jobs), cluster.drain_reason()) == ([0, 1, 0], "")

    cluster.fault("n1", 2, ["amdgpu 0000:00:00.0: amdgpu: GPU reset(1) failed"])
    assert cluster.wait_for_run(jobs[2], 1) == ["n2"]
    assert cluster.drain_reason().startswith("slurmrecover: amdgpu-lost on GPU 2")
    assert "NVML" not in [source.name for source in cluster.status().sources]
