import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmrecover.core.model.faults import Gpu, Instance
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.slurm import parsing
from slurmrecover.slurm.errors import SlurmUnavailableError
from slurmrecover.slurm.gres import find_gres_conf, gres_order, with_gres_indexes
from slurmrecover.slurm.hostlist import compress, expand
from slurmrecover.slurm.programs import error_for

# In PCI order, which is not the order of the minors.
GPUS = [Gpu(f"0000:0{place}:00", f"GPU-{place}", minor, "", None) for place, minor in enumerate([2, 3, 0, 1])]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", []),
        ("a,b1", ["a", "b1"]),
        ("g[08-10,3],x", ["g08", "g09", "g10", "g3", "x"]),
        ("r[1-2]n[7]", ["r1n7", "r2n7"]),
    ],
)
def test_hostlists(text, names):
    assert expand(text) == names


@given(st.lists(st.from_regex(r"[a-c][a-c0-9-]{0,2}[0-9]{0,12}", fullmatch=True)))
def test_a_compressed_hostlist_has_the_same_names_in_their_order(names):
    assert expand(compress(names)) == names


def test_a_large_jobs_hostlist_fits_into_one_argument():
    names = [f"a-rather-long-name-{number:06}" for number in range(16_000) if number % 7]

    assert len(compress(names)) < 128 * 1024 < len(",".join(names))


@pytest.mark.parametrize(
    ("conf", "minors"),
    [
        ("Name=gpu Type=h100 File=/dev/nvidia[0-3]", [0, 1, 2, 3]),
        ("name=gpu file=/dev/nvidia3 # last\r\nNAME=gpu \\\n FILE=/dev/nvidia1\nName=mps File=/dev/nvidia0", [1, 3]),
        ("AutoDetect=nvml", [2, 3, 0, 1]),
        ("AutoDetect=nvidia", [0, 1, 2, 3]),
        ("AutoDetect=full", [2, 3, 0, 1]),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0,3]", [3, 0]),
        ("NodeName=n[1-2] AutoDetect=off Name=gpu File=/dev/nvidia[0,3]\nAutoDetect=nvml", [0, 3]),
        ("NodeName=n2 Name=gpu File=/dev/nvidia0\nNodeName=n1 Name=gpu File=/dev/nvidia[10,2]", [2, 10]),
        ("Name=gpu File=/dev/nvidia0 Links=2,-1\nName=gpu File=/dev/nvidia1 Links=-1,2", [1, 0]),
        ("Include more.conf", [1]),
    ],
)
def test_gres_order(tmp_path, conf, minors):
    (tmp_path / "gres.conf").write_text(conf)
    (tmp_path / "more.conf").write_text("Name=gpu File=/dev/nvidia1")

    assert gres_order(tmp_path / "gres.conf", "n1", GPUS, ()) == [(minor, None) for minor in minors]


@pytest.mark.parametrize(("has_nvml", "minors"), [(True, [2, 3, 0, 1]), (False, [0, 1, 2, 3])])
def test_a_dynamic_node_without_a_gres_conf_detects_with_what_its_slurm_has(tmp_path, has_nvml, minors):
    conf = find_gres_conf(str(tmp_path / "slurm.conf"), (26, 5, 3))

    assert gres_order(conf, "n1", GPUS, (26, 5, 3), has_nvml) == [(minor, None) for minor in minors]


@pytest.mark.parametrize("conf", ["NodeName=other Name=gpu File=/dev/nvidia0", "Name=gpu File=/dev/dri/card0"])
def test_an_order_that_cannot_be_known_is_not_guessed(tmp_path, conf):
    (tmp_path / "gres.conf").write_text(conf)

    with pytest.raises(SlurmRecoverError, match=r"gpus\.gres_order"):
        gres_order(tmp_path / "gres.conf", "n1", GPUS, ())


@given(st.lists(st.text().filter(lambda text: text != "(null)"), max_size=4))
def test_no_comment_can_shift_a_tables_columns(comments):
    table = parsing.Table(("JobID", "Comment"))
    separator = table.option.partition("JobID:0")[2].partition(",")[0]
    output = "".join(f"{number}{separator}{text}{separator}\n" for number, text in enumerate(comments))

    assert table.rows(output) == [{"JobID": str(number), "Comment": text} for number, text in enumerate(comments)]


def node(state="idle", reason="none", gres="", used=""):
    return parsing.node_record(
        [dict(zip(parsing.NODE_FIELDS, ("gpu", state, reason, "1", gres, used, "", "", ""), strict=True))]
    )


@pytest.mark.parametrize(
    ("gres", "used", "counts"),
    [
        ("gpu:4", "gpu:(null):1(IDX:2)", (4, 1, 0)),
        ("gpu:4", "gpu:2", (4, 2, 0)),
        ("gpu:h100:8(S:0,1),shard:16", "gpu:h100:3(IDX:0,2-3),shard:h100:2(0/2,2/2)", (8, 3, 2)),
        ("gpu:a:2,gpu:3090:2", "gpu:a:2(IDX:0-1),gpu:3090:0(IDX:N/A),shard:0", (4, 2, 0)),
        ("", "", (0, 0, 0)),
    ],
)
def test_gpus_in_use(gres, used, counts):
    found = node(gres=gres, used=used)

    assert (found.gpus, found.gpus_in_use, found.shares_in_use) == counts


@pytest.mark.parametrize(
    ("state", "out", "ours"),
    [("idle", False, False), ("mixed+drain", True, True), ("down*", True, True), ("idle+powered_down", False, False)],
)
def test_a_stale_reason_on_a_node_in_service_is_not_our_drain(state, out, ours):
    found = node(state, "slurmrecover: Xid 48")

    assert (found.out_of_service, found.ours, found.reason) == (out, ours, "slurmrecover: Xid 48")


JOB = JobRecord(7, "7", "x", "RUNNING", "None", 0, 0, "gpu", "n1", True, True, False, 1, 0, 0.0, "", "")
SHOWN = """JobId=7 JobName=x
   Priority=9 Nice=0 Account=a QOS=high
   JobState=PENDING Reason=BeginTime Dependency=(null)
   Requeue=1 Restarts=1 BatchFlag=1
   RunTime=00:00:03 TimeLimit=1-02:00:00 TimeMin=N/A
   Partition=a,b AllocNode:Sid=x:1
   NodeList=
   NumNodes=2 NumCPUs=16
   {tres}
   MinCPUsNode=1 MinMemoryNode=100M
   Features=ib&h100 DelayBoot=00:00:00
   {sharing} Contiguous=0
   Command=(null)
   {asked}
"""


@pytest.mark.parametrize(
    ("tres", "sharing", "asked", "options"),
    [
        ("TRES=cpu=16", "OverSubscribe=OK", "TresPerNode=gres:gpu:2", "--gres=gpu:2 --cpus-per-task=8"),
        ("TRES=cpu=16", "OverSubscribe=NO", "TresPerJob=gres:gpu:a:8", "--gres=gpu:a:4 --cpus-per-task=1 --exclusive"),
        (
            "ReqTRES=cpu=4",
            "OverSubscribe=NO Exclusive=NO",
            "TresPerNode=gres/shard:3",
            "--gres=shard:3 --cpus-per-task=2",
        ),
        ("ReqTRES=cpu=4", "OverSubscribe=NO Exclusive=NODE", "", "--gres=gpu:4 --cpus-per-task=2 --exclusive"),
    ],
)
def test_what_a_job_asks_of_a_node(tres, sharing, asked, options):
    shown = SHOWN.format(tres=tres, sharing=sharing, asked=asked)

    demands = parsing.allocation(shown, JOB, ("n1", "n2"), frozenset(range(4))).demands

    assert set(demands.options) == {*options.split(), "--mem=100M", "--qos=high"}
    assert (demands.constraint, demands.nodes, demands.time_limit) == ("ib&h100", 2, 26 * 3600)


def test_a_state_that_a_users_text_imitates_is_not_believed():
    job = parsing.with_state(JOB, SHOWN)

    assert (job.state, job.restarts, job.priority, job.node_list) == ("PENDING", 1, 9, "")
    assert parsing.with_state(JOB, f"{SHOWN}   Comment=x\n   JobState=FAILED Reason=None\n") is None


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("y", "afterok:7(unfulfilled),afterany:3_*(unfulfilled)", "afterok:7,afterany:3"),
        ("y", "afterok:70(unfulfilled)", None),
        ("x", "singleton(unfulfilled)", "singleton"),
        ("y", "singleton(unfulfilled)", None),
    ],
)
def test_who_waits_for_a_job(name, given, kept):
    found = parsing.dependent(dict(zip(parsing.DEPENDENT_FIELDS, ("9", "0", name, given, "N/A"), strict=True)), JOB)

    assert (found and found.dependency) == kept


MIXED = [
    Gpu("0000:01:00", "a", 1, "", None, (Instance(3, 166), Instance(5, 184))),
    Gpu("0000:02:00", "b", 2, "", None),
    Gpu("0000:03:00", "c", 0, "", None, (Instance(1, 13),)),
]
CAPS = "/dev/nvidia-caps/nvidia-cap"
BY_HAND = (
    f"Name=gpu MultipleFiles=/dev/nvidia1,{CAPS}183,{CAPS}184\nName=gpu File=/dev/nvidia2\n"
    f"Name=gpu MultipleFiles=/dev/nvidia1,{CAPS}[165-166]\n"
)


@pytest.mark.parametrize(
    ("conf", "indexes"), [("AutoDetect=nvml", [{2, 3}, {0}, {1}]), (BY_HAND, [{0, 1}, {2}, set()])]
)
def test_each_mig_instance_gets_its_gres_index(tmp_path, conf, indexes):
    (tmp_path / "gres.conf").write_text(conf)

    gpus = with_gres_indexes(MIXED, gres_order(tmp_path / "gres.conf", "n1", MIXED, (24, 11, 5)))

    assert [gpu.indexes() for gpu in gpus] == indexes
    assert gpus[0].indexes(5) == {max(indexes[0])}


def test_an_old_slurms_order_of_mig_instances_is_not_guessed(tmp_path):
    (tmp_path / "gres.conf").write_text("AutoDetect=nvml")

    with pytest.raises(SlurmRecoverError, match="MultipleFiles"):
        gres_order(tmp_path / "gres.conf", "n1", MIXED, (23, 2, 6))


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("shard:3(IDX:1)", {1}),
        ("shard:a100:5(0/4,4/4,0/4,1/4)", {1, 3}),
        ("shard:10(0/16,10/16)", {1}),
        ("mps:50(IDX:2)", {2}),
        ("nic:1(IDX:0),gpu:2(IDX:1-2)", {1, 2}),
    ],
)
def test_a_share_of_a_gpu_holds_that_gpu(gres, gpus):
    assert parsing.placement(f"     Nodes=n1 CPU_IDs=0 Mem=0 GRES={gres}\n", JOB, "n1") == (("n1",), gpus)


@pytest.mark.parametrize(
    ("said", "is_tried_again"),
    [
        ("slurm_load_jobs error: Connection reset by peer", True),
        ("slurm_load_node error: Broken pipe", True),
        ("slurm_load_node error: Unexpected missing socket error", True),
        ("slurm_update error: Unable to contact slurm controller (connect failure)", True),
        ("slurm_update error: Invalid node state specified", False),
    ],
)
def test_a_controller_that_goes_away_in_mid_call_has_not_refused(said, is_tried_again):
    assert isinstance(error_for("scontrol", said), SlurmUnavailableError) == is_tried_again


@pytest.mark.parametrize(
    ("reason", "state"),
    [
        ("Node unexpectedly rebooted", "down+completing"),
        ("Not responding", "down+completing"),
        ("none", "mixed+completing"),
    ],
)
def test_a_node_that_is_down_with_cpus_allocated_is_not_taken_for_mixed(reason, state):
    assert parsing.with_true_state({"StateComplete": "mixed+completing", "Reason": reason})["StateComplete"] == state
