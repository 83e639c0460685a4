"""A requeued job's output: where it is, which node looks after it, and how it is kept."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from slurmrecover.config import loader
from slurmrecover.config.yaml_file import ConfigError
from slurmrecover.node import output
from slurmrecover.slurm.parsing import output_paths

HOOK = Path(__file__).parents[2] / "plugins/slurmrecover_hook.py"
NOTICE = "slurmrecover: job 7 restarts"
ROW = {
    "JobID": "17",
    "ArrayJobID": "17",
    "ArrayTaskID": "N/A",
    "UserName": "ada",
    "BatchHost": "n3",
    "Name": "train",
    "WorkDir": "/work",
    "StdOut": "",
    "StdErr": "",
}
TASK = {"ArrayJobID": "15", "ArrayTaskID": "2"}


@pytest.fixture
def log(tmp_path):
    (tmp_path / "7.out").write_text("step 1\nstep 2")
    return tmp_path / "7.out"


def do(deed, log, times=1, run=1):
    for _ in range(times):
        assert output.main(deed, str(run), NOTICE, str(log)) is None


def files(log):
    return {path.name: path.read_text() for path in log.parent.iterdir()}


@pytest.mark.parametrize("times", [1, 3])
def test_a_job_that_appends_is_left_with_one_file_and_one_notice(log, times):
    do("keep", log, times)
    with log.open("a") as appended:
        appended.write("step 3\n")
    do("settle", log, times)

    assert files(log) == {"7.out": f"step 1\nstep 2\n{NOTICE}\nstep 3\n"}


@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize("new", ["", "step 3\n" * 1000], ids=["silent", "longer than before"])
def test_a_job_that_truncates_is_told_where_its_earlier_output_is(log, times, new):
    log.chmod(0o640)
    do("keep", log, times)
    log.write_text(new)
    do("settle", log, times)

    assert files(log) == {
        "7.out": f"{new}{NOTICE}\nslurmrecover: the earlier output is in {log}.run1\n",
        "7.out.run1": f"step 1\nstep 2\n{NOTICE}\n",
    }
    assert Path(f"{log}.run1").stat().st_mode & 0o777 == 0o640


def test_a_late_repeat_of_the_keeping_does_not_replace_the_copy(log):
    do("keep", log)
    log.write_text("step 3\n")
    do("keep", log)

    assert files(log) == {"7.out": "step 3\n", "7.out.run1": f"step 1\nstep 2\n{NOTICE}\n"}


def test_a_large_file_is_renamed(log):
    os.truncate(log, 65 << 20)
    inode, kept = log.stat().st_ino, Path(f"{log}.run1")

    do("keep", log, times=2)

    assert (kept.stat().st_ino, log.exists()) == (inode, False)
    log.write_text("step 3\n")
    do("settle", log)
    assert log.read_text().endswith(f"the earlier output is in {kept}\n") and kept.exists()


def test_a_file_that_cannot_be_copied_is_renamed(log):
    Path(f"{log}.run1.partial").mkdir()

    do("keep", log)

    assert Path(f"{log}.run1").read_text() == f"step 1\nstep 2\n{NOTICE}\n"


def test_one_stream_is_kept_when_the_other_cannot_be(log):
    (too_long := log.with_name("x" * 253)).write_text("oops\n")

    assert "too long" in output.main("keep", "1", NOTICE, str(too_long), str(log))

    assert Path(f"{log}.run1").read_text() == f"step 1\nstep 2\n{NOTICE}\n"


def test_a_copy_whose_name_is_taken_gets_the_next_free_one(log):
    Path(f"{log}.run1").write_text("an earlier job's")
    Path(f"{log}.run1.2").write_text("mine")

    do("keep", log)
    do("keep", log)
    log.write_text("")
    do("settle", log)

    assert files(log) == {
        "7.out": f"{NOTICE}\nslurmrecover: the earlier output is in {log}.run1.3\n",
        "7.out.run1": "an earlier job's",
        "7.out.run1.2": "mine",
        "7.out.run1.3": f"step 1\nstep 2\n{NOTICE}\n",
    }


def test_what_is_no_plain_file_is_passed_over(tmp_path):
    os.mkfifo(tmp_path / "pipe")

    for deed in ("keep", "settle"):
        assert output.main(deed, "1", NOTICE, str(tmp_path / "pipe"), str(tmp_path / "missing"), str(tmp_path)) is None
    assert [path.name for path in tmp_path.iterdir()] == ["pipe"]


@pytest.mark.parametrize(
    ("fields", "paths"),
    [
        ({}, ["/work/slurm-17.out"]),
        (TASK | {"StdOut": "/work/slurm-17.out"}, ["/work/slurm-15_2.out"]),
        (
            {"StdOut": "logs/%x-%j.out", "StdErr": "/scratch/%u/%N.err"},
            ["/work/logs/train-17.out", "/scratch/ada/n3.err"],
        ),
        ({"StdOut": "both", "StdErr": "/work/both"}, ["/work/both"]),
        (TASK | {"StdOut": "%A_%3a.%j"}, ["/work/15_002.17"]),
        ({"StdOut": "%A_%a"}, ["/work/17_4294967294"]),
        ({"StdOut": "%s.%n.%2t"}, ["/work/batch.0.00"]),
        ({"StdOut": "%99j"}, ["/work/0000000017"]),
        ({"StdOut": "100%%j-%q-%"}, ["/work/100%j-%q-%"]),
        ({"StdOut": r"as\%j-%j"}, ["/work/as%j-%j"]),
        ({"StdOut": "%4x", "Name": "7"}, ["/work/7"]),
        ({"StdOut": "%x", "Name": r"%j \1"}, [r"/work/%j \1"]),
    ],
)
def test_sbatchs_patterns_are_filled_in(fields, paths):
    assert list(output_paths(ROW | fields)) == paths


@pytest.mark.parametrize(
    ("nodes", "first", "other"),
    [
        ("n1", "n1", "n10"),
        ("n10,n1", "n10", "n1"),
        ("gpu[07-09],login", "gpu07", "gpu08"),
        ("gpu[3,5-6]", "gpu3", "gpu5"),
        ("login,gpu[07-09]", "login", "gpu07"),
        ("r[1-2]n[03,05]-ib,r3n01-ib", "r1n03-ib", "r2n03-ib"),
    ],
)
def test_the_prolog_says_whether_it_is_on_the_jobs_first_node(tmp_path, nodes, first, other):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "0", "SLURM_JOB_NODELIST": nodes}
    hook = {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd", "SLURMRECOVER_SOCKET": f"{tmp_path}/s"}
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(hook["SLURMRECOVER_SOCKET"])
        daemon.listen()
        daemon.settimeout(30)
        for node in (first, other):
            with (
                subprocess.Popen([sys.executable, "-IS", HOOK], env=job | hook | {"SLURMD_NODENAME": node}),
                daemon.accept()[0] as caller,
            ):
                message = json.loads(caller.recv(8192))
                caller.sendall(b"{}\n")
            assert message["first"] == (node == first)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("holders: nvidia-dcgm", "write it in brackets"),
        ("holders: [--now]", "each entry must be a systemd unit, module:NAME or persistence-mode"),
        ("holders: [dcgm exporter]", "must be a systemd unit"),
        ("holders: ['module:']", "must be a systemd unit"),
        ("holders: [module: nvidia_drm]", "a systemd unit, module:NAME or persistence-mode"),
        ("check: dcgmi diag", "'dcgmi diag' is not a command that begins with an absolute path"),
        ("check: /bin/sh -c 'true", "whose quotes are closed"),
        ("check: /bin/true \\", "whose quotes are closed"),
        ("check: [/usr/bin/dcgmi, diag]", "a command that begins with an absolute path"),
    ],
)
def test_a_wrong_holder_or_check_is_explained(tmp_path, setting, words):
    (tmp_path / "config.yaml").write_text(f"repair:\n  {setting}\n")

    with pytest.raises(ConfigError) as raised:
        loader.load(tmp_path / "config.yaml")
    assert f"line 2: 'repair.{setting.partition(':')[0]}" in str(raised.value) and words in str(raised.value)
