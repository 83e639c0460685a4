"""When a standby is not used, what it holds, and what passes between a task and its proxy."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from cluster import wait_for
from standby_node import family

from slurmrecover.launcher import agent

SCRIPT = """
import os, signal, sys
import a, own
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"USR1\\n"))
signal.signal(signal.SIGUSR2, lambda *_: os.write(1, b"USR2\\n"))
os.write(1, f"{os.getpid()} {'warm' if a.PID != os.getpid() else 'cold'} {own.X} {a.X}\\n".encode())
input()
"""
FILES = {"train.py": SCRIPT, "own.py": "X = 1", "lib/a.py": "import os; PID, X = os.getpid(), os.getenv('X')"}
LEAVE_A_CHILD = "if a.PID != os.getpid(): os.system('env -i setsid sleep 100 >/dev/null 2>&1 &')"
PROGRAM = (sys.executable, "train.py")


@pytest.fixture
def ready(node):
    node.write(FILES)
    node.learn(*PROGRAM)
    assert node.stand_by() == "ready"
    return node


def started(node, **how):
    """The proxy, and the pid that runs the script."""
    task = node.start(*PROGRAM, **how)
    pid, kind, *_ = task.stdout.readline().split()
    assert kind == "warm"
    return task, int(pid)


def standby_of(node):
    (pid,) = family(node.supervisor.pid) - {node.supervisor.pid}
    return pid


def test_an_edited_file_is_seen_whether_the_edit_comes_before_the_standby_or_after(ready):
    ready.write({"own.py": "X = 22"})

    assert ready.run(*PROGRAM).output.split()[1:3] == ["cold", "22"]
    ready.dismiss()
    assert ready.told("refused") == [f"{ready.folder}/own.py has changed"]
    assert ready.stand_by() == f"{ready.folder}/own.py has changed"
    ready.learn(*PROGRAM)
    assert ready.stand_by() == "ready" and ready.run(*PROGRAM).output.split()[1:3] == ["warm", "22"]


def test_one_standby_serves_launch_after_launch_until_a_file_changes(ready):
    standby = standby_of(ready)
    assert [ready.run(*PROGRAM, launch=each).output.split()[1] for each in (2, 3)] == ["warm", "warm"]
    assert standby_of(ready) == standby

    started(ready, launch=4)  # as a rank that cannot die
    ready.write({"own.py": "X = 22"})

    assert ready.run(*PROGRAM, launch=5).output.split()[1:3] == ["cold", "22"]


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_what_the_ranks_leave_behind_ends_with_the_last_of_them(node, ending):
    node.write(FILES | {"train.py": SCRIPT.replace("os.write(1, f", f"{LEAVE_A_CHILD}\nos.write(1, f")})
    node.learn(*PROGRAM)
    node.stand_by()
    standby = standby_of(node)
    (first, _), (second, pid) = started(node), started(node, rank=1)

    first.communicate("\n")
    assert len(family(standby) - {standby, pid}) == 2
    second.kill() if ending == "kill" else second.communicate("\n")

    wait_for(lambda: family(standby) == {standby})


def test_a_large_checkout_whose_functions_call_each_other_starts_warm(node):
    chain = "".join(f"def f{number}():\n    return f{number + 1}()\n" for number in range(500))
    node.write(FILES | {"own.py": f"{chain}X, start = 1, f0"})
    node.learn(*PROGRAM)

    assert node.stand_by() == "ready" and node.run(*PROGRAM).output.split()[1] == "warm"


def test_an_edit_is_seen_in_a_file_that_a_library_reads_on_import(node):
    node.write(FILES | {"lib/a.py": "import os; PID, X = os.getpid(), open('settings').read()", "settings": "old"})
    node.learn(*PROGRAM)
    assert node.stand_by() == "ready"
    node.write({"settings": "newer"})

    assert node.run(*PROGRAM).output.split()[1:] == ["cold", "1", "newer"]


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"variables": {"X": "other"}}, "a task's X differs"),
        ({"umask": 0o707}, "a task's umask differs"),
        ({"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}, "a task's CPU binding"),
    ],
)
def test_a_task_that_differs_starts_cold_and_the_reason_is_told(ready, how, why):
    assert ready.run(*PROGRAM, **how).output.split()[1] == "cold"
    ready.dismiss()
    assert ready.told("refused")[0].startswith(why)


def test_a_task_keeps_its_own_cpu_and_inherited_files(node):
    first, last = (partial(os.sched_setaffinity, 0, [pick(os.sched_getaffinity(0))]) for pick in (min, max))
    node.write(FILES)
    node.learn(*PROGRAM)
    assert node.stand_by(preexec_fn=first) == "ready"

    with open(os.devnull) as file:
        _, pid = started(node, preexec_fn=last, pass_fds=[file.fileno()], rank=1)
        assert set(os.listdir(f"/proc/{pid}/fd")) == {"0", "1", "2", str(file.fileno())}
    assert os.sched_getaffinity(pid) == {max(os.sched_getaffinity(0))}


def test_short_memory_and_a_dead_standby_mean_a_cold_start(ready):
    os.kill(standby_of(ready), signal.SIGKILL)
    assert "died, with signal 9" in ready.supervisor.stdout.readline()
    assert ready.run(*PROGRAM).output.split()[1] == "cold"

    assert ready.stand_by({"SLURM_MEM_PER_NODE": "100"}).startswith("not enough memory")


def test_a_script_that_sets_something_new_before_an_import_starts_again_cold(node):
    node.write(FILES | {"train.py": "import os\nif os.environ['RANK'] == '1': os.environ[chr(88)] = 'one'" + SCRIPT})
    node.learn(*PROGRAM)
    node.stand_by()

    ended = node.run(*PROGRAM, rank=1)

    assert (
        ended.output.split()[1:] == ["cold", "1", "one"]
        and "(cold): the script sets X to a different value" in ended.errors
    )


def test_a_waiting_standby_sleeps_is_no_rank_and_each_rank_is_found_once(node, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", job := str(os.getpid()))
    node.environment |= {"SLURM_JOB_ID": job, "SLURMD_NODENAME": agent._NODE}
    node.write(FILES)
    node.learn(*PROGRAM)
    node.stand_by()
    standby = Path(f"/proc/{standby_of(node)}")

    assert b"RANK=" not in (standby / "environ").read_bytes() and b"train" not in (standby / "cmdline").read_bytes()
    assert (standby / "oom_score_adj").read_text() == "1000\n"
    pids = {started(node, rank=rank)[1] for rank in range(3)}
    wait_for(lambda: agent._processes_of(2) == pids)


def test_a_signal_comes_once_whether_it_is_for_the_step_or_for_the_whole_job(ready):
    task, _ = started(ready)

    task.send_signal(signal.SIGUSR1)
    assert task.stdout.readline() == "USR1\n"
    os.killpg(ready.supervisor.pid, signal.SIGUSR1)
    assert task.stdout.readline() == "USR1\n"
    task.send_signal(signal.SIGUSR1)
    task.send_signal(signal.SIGUSR2)
    assert task.stdout.readline() == "USR2\n"
    task.terminate()
    assert task.wait() == -signal.SIGTERM and not task.stdout.read()


def test_a_task_and_its_proxy_end_together_and_a_dismissed_standby_stays_for_its_ranks(ready):
    (first, pid), (second, _) = started(ready), started(ready, rank=1)
    ready.supervisor.stdin.close()

    first.kill()
    wait_for(lambda: not agent.is_alive(pid))
    assert second.poll() is None and ready.supervisor.poll() is None
    assert '"left"' in ready.supervisor.stdout.readline() and ready.run(*PROGRAM).output.split()[1] == "cold"
    ready.supervisor.kill()
    assert second.wait() == -signal.SIGKILL and not second.stdout.read()


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("open('rank0.log', 'w').close()", "changes {}/rank0.log"),
        ("import os; open(f'rank{os.environ[\"RANK\"]}.log', 'a').write('begins')", "reads RANK"),
        ("import os; open('new', 'w').close(); os.replace('new', 'rank0.log')", "changes {}/rank0.log"),
        ("import os; os.system('echo begins > rank0.log')", "runs echo begins > rank0.log"),
    ],
)
def test_a_standby_leaves_the_running_jobs_files_alone(node, library, cause):
    node.write({"lib/a.py": library, "train.py": "import a; input()"})
    node.learn(*PROGRAM)
    node.write({"rank0.log": "live"})

    assert node.stand_by() == "ready"

    assert (node.folder / "rank0.log").read_text() == "live"
    assert node.told("cause") == [f"a {cause.format(node.folder)} on import"]


def test_a_library_that_asks_a_program_with_a_copy_of_the_environment_is_imported_early(node):
    """As py-cpuinfo does, and so DeepSpeed."""
    node.write({"lib/a.py": "import platform; platform.architecture()", "train.py": "import a; input()"})
    node.learn(*PROGRAM)

    assert node.stand_by() == "ready" and node.told("cause") == []


def test_each_rank_has_temporary_folders_of_its_own(node):
    (temporary := node.folder / "temporary").mkdir()
    node.environment["TMPDIR"] = str(temporary)
    node.write({"lib/a.py": "import tempfile; FOLDER = tempfile.TemporaryDirectory()"})
    node.write({"lib/b.py": "import atexit, os, tempfile; atexit.register(os.rmdir, FOLDER := tempfile.mkdtemp())"})
    node.write({"train.py": "import a, b; print(a.FOLDER.name, b.FOLDER, flush=True); input()"})
    node.learn(*PROGRAM)
    assert node.stand_by() == "ready" and node.told("cause") == ["b makes a temporary folder on import"]

    first = node.start(*PROGRAM)
    folders = first.stdout.readline().split()
    node.run(*PROGRAM, rank=1)

    assert list(map(os.path.isdir, folders)) == [True, True]
    first.communicate("\n")
    node.dismiss()
    assert not list(temporary.iterdir())


def test_each_rank_draws_its_own_random_numbers(node):
    node.write({"train.py": "import random, numpy.random as n; print(random.random(), n.rand(), flush=True); input()"})
    node.learn(*PROGRAM)
    assert node.stand_by() == "ready" and not node.told("late")

    tasks = [node.start(*PROGRAM, rank=rank) for rank in range(2)]

    assert len({each for task in tasks for each in task.stdout.readline().split()}) == 4
    assert len(family(node.supervisor.pid)) == 4
