import asyncio
import dataclasses
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from codes import known
from hypothesis import given
from hypothesis import strategies as some
from msgspec.structs import replace
from node import RECORD, Node, phase_of
from tables import breaches

from slurmrecover.core.model.actions import Note, Outcome
from slurmrecover.core.model.events import LauncherSeen
from slurmrecover.core.model.job_history import Interruption, with_entry
from slurmrecover.core.model.launch import LauncherState, NodeStatus
from slurmrecover.core.model.retry import Failure
from slurmrecover.core.model.state import RecoveryPhase, RepairPhase
from slurmrecover.core.recovery import in_place
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.launcher import machine
from slurmrecover.launcher.agents import Agents
from slurmrecover.launcher.srun import read_step, rendezvous
from slurmrecover.launcher.state import AgentStatus, Command, Limits, Phase, State
from slurmrecover.sandbox.programs import find_programs

BENCHMARK = Path(__file__).parents[2] / "benchmarks/recovery"


@pytest.fixture
def read(tmp_path):
    """With the real srun, which needs no controller to read its options."""
    programs, srun = find_programs(), tmp_path / "srun"
    plugins = f"PluginDir={programs.plugin_folder}\n" if programs.plugin_folder else ""
    (tmp_path / "slurm.conf").write_text(f"ClusterName=none\nSlurmctldHost=localhost\n{plugins}")
    settings = f"SLURM_CONF={tmp_path}/slurm.conf LD_LIBRARY_PATH={':'.join(map(str, programs.library_folders))}"
    srun.write_text(f'#!/bin/sh\n{settings} exec {programs.paths["srun"]} "$@"\n')
    srun.chmod(0o755)
    return lambda words, spares=1, **job: read_step([str(srun), *words.split()], 4, spares, job)


@pytest.mark.parametrize(
    ("words", "job", "tasks", "options"),
    [
        ("train -n 9", {}, (1, 1, 1), ""),
        ("-lK1 -c4 --exclusive train", {"SLURM_NTASKS": "8"}, (2, 2, 2), "-l -K1 -c 4 --exclusive"),
        ("--container x --cpu-bind none -- train", {}, (1, 1, 1), "--container=x --cpu-bind=none"),
        ("--open-mode append --accel-bind g train", {}, (1, 1, 1), "--open-mode=append --accel-bind=g"),
        ("--tasks-per-node 2 -N2-2 train", {}, (2, 2), "--tasks-per-node=2"),
        ("-G3 --ntasks-per-gpu=1 train", {"SLURM_GPUS_ON_NODE": "4"}, (1, 1, 1), "-G 3 --gpu-bind=single:1"),
        ("--ntasks-per-gpu=1 train", {"SLURM_GPUS": "8", "SLURM_GPUS_ON_NODE": "4"}, (2, 2, 2), "--gpu-bind=single:1"),
        ("--network x --ntasks-per-n 2 train", {}, (2, 2, 2), "--network=x --ntasks-per-node=2"),
        ("--ntasks-per-gpu 2 train", {"SLURM_GPUS_ON_NODE": "4"}, (8, 8, 8), "--gpu-bind=single:2"),
        ("--gres=gpu:a:2 train", {"SLURM_NTASKS_PER_GPU": "1"}, (2, 2, 2), "--gres=gpu:a:2 --gpu-bind=single:1"),
        ("-N 2 --ntasks-per-node 4 train", {"SLURM_NTASKS_PER_NODE": "8"}, (4, 4), "--ntasks-per-node=4"),
        ("-un7 -m block:cyclic train", {}, (3, 2, 2), "-u"),
        ("-n1 train", {}, (1,), ""),
    ],
)
def test_the_step_is_laid_out_without_the_spares(read, words, job, tasks, options):
    step = read(words, **job)
    assert (step.tasks, " ".join(step.options), step.program[0]) == (tasks, options, "train")


def test_pyxis_gets_a_name_under_which_to_keep_its_container(read):
    first, second, named = (
        read(f"--container-image={words} train").options for words in ("a", "b", "a --container-name=c")
    )

    assert first[1].startswith("--container-name=") and first[1] != second[1]
    assert named == ("--container-image=a", "--container-name=c")


@pytest.mark.parametrize(("keeps_blocks", "bad", "layout"), [(True, "b", "ad"), (True, "a", None), (False, "a", "cb")])
def test_a_spare_comes_from_the_same_block_and_in_a_job_of_segments_only_from_there(keeps_blocks, bad, layout):
    blocks = {"a": "one", "b": "two", "c": "three", "d": "two"}
    agents = {node: AgentStatus(block=block, node=NodeStatus(is_usable=node != bad)) for node, block in blocks.items()}

    state = State(Limits(2, 1, 1, keeps_blocks=keeps_blocks), agents, ("a", "b"), (1, 1))

    assert state.next_layout == (layout and tuple(layout))
    assert (state.seconds_to_repair is None) == (layout is None)


@pytest.mark.parametrize(
    ("words", "job", "message"),
    [
        ("-w n1 train", {}, "give --nodelist to sbatch"),
        ("-N4 train", {}, "need 5 nodes, but the job has 4"),
        ("one : other", {}, "heterogeneous"),
        ("-N 2-3 train", {}, "not a positive number"),
        ("-m cyclic train", {}, "leave out --distribution"),
        ("--multi-prog file", {}, "cannot restart in place"),
        ("-c 4", {}, "no program"),
        ("train", {"SLURM_NTASKS": "6"}, "use --ntasks-per-node"),
        ("train", {"SLURM_HET_SIZE": "2"}, "heterogeneous"),
    ],
)
def test_what_cannot_be_kept_is_refused(read, words, job, message):
    with pytest.raises(SlurmRecoverError, match=message):
        read(words, **job)


@pytest.mark.parametrize("tasks", [3, 6, 7, 8])
def test_each_task_learns_its_nodes_rank_and_words_stay_text(read, tasks):
    step = read(f"-n{tasks} printenv NODE_RANK LOCAL_WORLD_SIZE WORDS")
    command = step.command({"WORDS": "'$(false)\" ;"}, is_restart=False)
    for rank, node in enumerate(step.host_file("012").split()):
        environment = os.environ | {"SLURM_PROCID": str(rank)}
        said = subprocess.check_output(command[command.index("/bin/sh") :], env=environment, text=True)
        assert said == f"{node}\n{step.tasks[int(node)]}\n'$(false)\" ;\n"


def test_jax_and_torch_dial_rank_0_on_ports_of_their_own_which_are_new_at_each_launch_unless_the_user_sets_them():
    first, second = (rendezvous("n3", turn, {"JAX_COORDINATOR_ADDRESS": "n1:5"}) for turn in (1, 2))
    addresses = [each[name] for each in (first, second) for name in ("JAX_COORDINATOR_ADDRESS", "PET_RDZV_ENDPOINT")]
    chosen = rendezvous("n3", 1, {"MASTER_PORT": "7", "JAX_COORDINATOR_PORT": "8"})

    assert len(set(addresses)) == 4 and all(each.startswith("n3:") for each in addresses)
    assert (chosen["MASTER_ADDR"], chosen["MASTER_PORT"], chosen["JAX_COORDINATOR_ADDRESS"]) == ("n3", "7", "n3:8")


@pytest.mark.parametrize(("address", "is_fixed"), [("n1", True), ("$MASTER_ADDR", False), ('"${MASTER_ADDR}"', False)])
def test_a_rendezvous_address_is_fixed_unless_each_tasks_shell_fills_it_in(read, address, is_fixed):
    step = dataclasses.replace(read("true"), program=("sh", "-c", f"accelerate launch --main_process_ip {address} x"))
    assert step.fixes_its_rendezvous is is_fixed


@given(some.permutations("abcdef"), some.integers(1, 6), some.sets(some.sampled_from("abcdef")))
def test_a_fit_node_keeps_its_place(nodes, count, unfit):
    agents = {node: AgentStatus(is_silent=node in unfit) for node in sorted(nodes)}
    layout = State(Limits(6 - count, 5, 300), agents, tuple(nodes[:count]), (1,) * count).next_layout
    assert (layout is None) == (6 - len(unfit) < count)
    if layout:
        assert len(set(layout) - unfit) == count
        assert all(old in unfit or old == new for old, new in zip(nodes, layout, strict=False))


WELL = NodeStatus()
HIT = Interruption(0, "a", "GPU 0", ("Xid 48",), "a memory error", 0.0)


class Launcher:
    """The machine alone, on nodes a and b with the spare c. Its agents obey at once, unless told otherwise."""

    def __init__(self, restarts=5, wait=300, nodes="abc", **more):
        self.state = State(Limits(1, restarts, wait, **more), dict.fromkeys(nodes, AgentStatus()), ("a", "b"), (1, 1))
        self.now, self.actions, self.nodes, self.silent, self.lost = 0.0, [], dict.fromkeys(nodes, WELL), set(), None
        self.tasks, self.is_stalled = 1, None

    def feed(self, event):
        before, (self.state, actions) = self.state, machine.step(self.state, event, self.now)
        assert not list(breaches(before, self.state, actions))
        self.actions += actions

    def settle(self, *events, seconds=0.0):
        self.now += seconds
        for event in events:
            self.feed(event)
        serial, tasks = None, {"tasks": self.tasks, "is_stalled": self.is_stalled}
        while serial != (command := self.state.command).serial:
            serial = command.serial
            agents = {
                node: AgentStatus(node, serial, replace(status, launch=command.launch), True, **tasks)
                for node, status in self.nodes.items()
            }
            agents |= {node: replace(self.state.agents[node], is_silent=True) for node in self.silent}
            self.feed(machine.Reported(agents, self.lost))
            if self.said("job.hit"):
                self.nodes = {node: replace(status, hit=None) for node, status in self.nodes.items()}
        return self.state.phase

    def said(self, code):
        return any(isinstance(each, Note) and each.code == known(code) for each in self.actions)

    def layouts(self):
        work = (each.state for each in self.actions if isinstance(each, machine.Work))
        return ["".join(state.layout) for state in work if state.phase is Phase.STARTING]

    def fault(self, **status):
        self.actions = [each for each in self.actions if not isinstance(each, Note)]
        self.nodes["a"] = NodeStatus(hit=HIT, **status)
        return self.settle()


def running(**limits):
    launcher = Launcher(**limits)
    assert launcher.settle() is Phase.RUNNING
    return launcher


@pytest.mark.parametrize("status", [0, 3])
def test_a_step_that_ends_without_a_fault_ends_the_launcher_with_its_status(status):
    launcher = running()
    assert launcher.settle(machine.StepEnded(1, status)) is Phase.EXITING
    assert (launcher.state.status, launcher.layouts()) == (status, ["ab"])


def test_the_tasks_that_outlast_a_failed_one_are_ended_with_its_status_unless_the_user_says_no():
    launcher, patient = running(), running(outlasts_bad_exits=True)

    assert launcher.settle(machine.TaskFailed(1, 3), seconds=1) is Phase.DECIDING
    assert (launcher.settle(seconds=4), launcher.state.status) == (Phase.EXITING, 3)
    patient.settle(machine.TaskFailed(1, 3))
    assert patient.settle(seconds=100) is Phase.RUNNING


@pytest.mark.parametrize(("launch", "phase"), [(1, Phase.RUNNING), (0, Phase.EXITING)])
def test_a_step_that_slurm_has_lost_is_started_again(launch, phase):
    launcher = running()
    launcher.settle(machine.StepLost(launch))

    reached = launcher.settle(machine.StepEnded(1, 137))

    assert (launcher.settle(machine.Answer.YES) if reached is Phase.CHECKING_RUN else reached) is phase


def test_the_tasks_that_outlast_one_that_died_of_a_fault_get_their_grace():
    launcher = running()
    launcher.settle(machine.TaskFailed(1, 134))

    assert launcher.fault(grace=30.0) is launcher.settle(seconds=29) is Phase.SAVING
    assert launcher.settle(seconds=2) is launcher.settle(seconds=60) is Phase.RUNNING


def test_a_spare_takes_the_place_of_a_bad_node_and_the_old_steps_end_is_not_the_new_ones():
    launcher = running()
    assert launcher.fault(is_usable=False) is Phase.RUNNING
    assert launcher.settle(machine.StepEnded(1, 137)) is Phase.RUNNING and launcher.layouts() == ["ab", "cb"]


@pytest.mark.parametrize(("has_progressed", "launches"), [(False, 3), (True, 6)])
def test_only_restarts_without_progress_count(has_progressed, launches):
    launcher = running(restarts=2)
    for _ in range(5):
        launcher.fault(has_progressed=has_progressed)
    assert len(launcher.layouts()) == launches
    assert launcher.state.phase is (Phase.RUNNING if has_progressed else Phase.REQUEUEING)


def test_without_a_spare_it_waits_for_the_repair_until_a_requeue_would_be_sooner():
    launcher = running(nodes="ab")
    assert launcher.fault(is_usable=False, seconds_to_repair=5.0) is Phase.AWAITING_REPAIR
    assert launcher.settle(seconds=14) is Phase.AWAITING_REPAIR
    assert launcher.settle(seconds=2) is Phase.CHECKING_ROOM
    assert launcher.settle(machine.Answer.NO, seconds=5) is Phase.AWAITING_REPAIR  # however slow the answer was
    assert launcher.settle(seconds=3) is Phase.CHECKING_ROOM
    assert launcher.settle(machine.Answer.YES) is Phase.REQUEUEING and launcher.said("job.requeue-sooner")


@pytest.mark.parametrize("cause", ["wait", "signal", "agents"])
def test_the_wait_for_a_repair_ends(cause):
    launcher = running(nodes="ab", wait=8)
    launcher.fault(is_usable=False, seconds_to_repair=5.0)
    launcher.lost = "killed" if cause == "agents" else None
    phase = launcher.settle(*[signal.SIGTERM] * (cause == "signal"), seconds=9 * (cause == "wait"))
    assert (phase, launcher.state.status) == ((Phase.EXITING, 143) if cause == "signal" else (Phase.REQUEUEING, 1))


@pytest.mark.parametrize(
    ("answer", "phase"), [(machine.Answer.NO, Phase.REQUEUEING), (machine.Answer.YES, Phase.EXITING)]
)
def test_a_restart_that_fails_at_once_is_requeued_only_if_slurm_makes_no_step(answer, phase):
    launcher = running()
    launcher.fault()
    launcher.settle()
    assert launcher.settle(machine.StepEnded(2, 1)) is Phase.CHECKING_STEPS
    assert launcher.settle(answer) is phase


@pytest.mark.parametrize(
    ("answer", "layouts"), [(machine.Answer.YES, ["ab"]), (machine.Answer.NO, ["ab", "ac"])], ids=["kept", "taken"]
)
def test_status_0_beside_a_silent_node_is_believed_only_if_the_job_still_has_it(answer, layouts):
    launcher = running()
    launcher.silent.add("b")
    assert launcher.settle(machine.StepEnded(1, 0)) is Phase.CHECKING_NODES
    if launcher.settle(answer) is Phase.CHECKING_RUN:
        launcher.settle(machine.Answer.YES)
    assert launcher.layouts() == layouts


def test_tasks_that_count_no_steps_wait_30_s_for_a_silent_node_and_then_for_as_long_as_its_slurmd_answers():
    launcher = running()
    launcher.silent = {"b"}
    assert launcher.settle(seconds=2) is launcher.settle(seconds=24) is Phase.RUNNING
    assert launcher.settle(seconds=2) is Phase.CHECKING_HOSTS
    assert launcher.settle(machine.Answer.NO) is Phase.RUNNING
    assert launcher.settle(seconds=11) is Phase.CHECKING_HOSTS
    launcher.settle(machine.Answer.YES)
    assert launcher.settle(machine.Answer.YES) is Phase.RUNNING and launcher.layouts() == ["ab", "ac"]


def test_a_silent_node_is_not_replaced_while_the_job_makes_steps():
    launcher = running()
    launcher.silent, launcher.is_stalled = {"b"}, False
    assert {launcher.settle(seconds=2) for _ in range(100)} == {Phase.RUNNING} and launcher.layouts() == ["ab"]


@pytest.mark.parametrize(
    ("answer", "layouts"),
    [(machine.Answer.YES, ["ab", "ac"]), (machine.Answer.UNKNOWN, ["ab", "ac"]), (machine.Answer.NO, ["ab"])],
)
def test_a_silent_node_is_replaced_once_the_steps_stop_unless_the_job_has_gone_on_without_us(answer, layouts):
    launcher = running()
    launcher.silent, launcher.is_stalled = {"b"}, True
    assert launcher.settle(seconds=2) is Phase.CHECKING_RUN
    launcher.is_stalled = False
    launcher.settle(answer)
    assert launcher.layouts() == layouts
    assert (machine.Replaced(("b",), 1, 5.0) in launcher.actions) == (len(layouts) == 2)


def test_without_a_spare_the_allocation_is_given_up_only_for_a_node_whose_slurmd_is_silent_too():
    launcher = running(nodes="ab")
    launcher.silent, launcher.is_stalled = {"b"}, True
    assert launcher.settle(seconds=2) is Phase.CHECKING_HOSTS
    assert launcher.settle(machine.Answer.NO) is launcher.settle(seconds=9) is Phase.RUNNING
    assert launcher.settle(seconds=2) is Phase.CHECKING_HOSTS
    assert launcher.settle(machine.Answer.YES) is Phase.CHECKING_RUN
    assert launcher.settle(machine.Answer.YES) is Phase.REQUEUEING


@pytest.mark.parametrize(
    ("answer", "code"), [(machine.Answer.NO, "job.node-lost"), (machine.Answer.UNKNOWN, "error.no-agents")]
)
def test_agents_that_do_not_start_mean_a_lost_node_or_a_bad_install(answer, code):
    launcher = Launcher()
    launcher.feed(machine.Reported(launcher.state.agents, "no such file"))
    launcher.feed(answer)
    assert launcher.said(code) and not launcher.layouts()


def test_after_a_final_signal_no_fault_restarts_the_step_and_a_second_goes_to_srun():
    launcher = running()
    assert launcher.settle(signal.SIGINT) is launcher.fault() is Phase.CALLED_OFF
    assert not any(isinstance(each, machine.SignalStep) for each in launcher.actions)
    launcher.feed(signal.SIGINT)
    assert launcher.actions[-1] == machine.SignalStep(signal.SIGTERM)
    assert launcher.settle(machine.StepEnded(1, 130)) is Phase.EXITING and launcher.state.status == 130


def test_a_step_keeps_its_grace_and_its_restart_if_the_daemon_that_asked_for_it_dies():
    launcher = running()
    assert launcher.fault(grace=30.0) is Phase.SAVING
    launcher.nodes["a"] = WELL
    assert launcher.settle(seconds=29) is Phase.SAVING
    assert launcher.settle(seconds=2) is Phase.RUNNING and launcher.layouts() == ["ab", "ab"]


def test_a_node_that_falls_silent_after_a_final_signal_is_named():
    launcher = running()
    launcher.settle(signal.SIGTERM)
    launcher.silent.add("b")
    assert launcher.settle() is Phase.CALLED_OFF and launcher.said("job.node-silent")


def fail(launcher, step=None, record=RECORD):
    assert launcher.settle(machine.StepEnded(launcher.state.command.launch, 3)) is Phase.CHECKING_JOB or (
        launcher.settle(machine.Answer.YES) is Phase.CHECKING_JOB  # that Slurm still makes steps
    )
    return launcher.settle(machine.JobChecked(Failure(3, step=step), record))


@pytest.mark.parametrize(("steps", "launches"), [([5, 5, 5], 3), ([None] * 3, 3), ([5, 9, 20, 30, 40], 5)])
def test_a_failed_step_is_retried_on_its_nodes_and_ends_with_its_own_status(steps, launches):
    launcher = running(retries=4)

    assert [fail(launcher, step) for step in steps] == [Phase.RUNNING] * (launches - 1) + [Phase.EXITING]
    assert (launcher.state.status, launcher.layouts()) == (3, ["ab"] * launches)
    reported = [each.failure.step for each in launcher.actions if isinstance(each, Command) and each.failure]
    assert reported == steps


def test_the_jobs_own_retries_count_unless_the_launcher_is_given_some_and_those_of_earlier_runs_are_spent():
    willing, unwilling = running(), running(retries=0)
    for launcher in (willing, unwilling):
        launcher.nodes["a"] = NodeStatus(retries=2)
    earlier = with_entry("", replace(HIT, launch=1, failure=Failure(1, step=1, retries=1)))

    assert unwilling.settle(machine.StepEnded(1, 3)) is Phase.EXITING
    assert fail(willing, 10, replace(RECORD, admin_comment=earlier)) is Phase.RUNNING
    assert fail(willing, 20) is Phase.EXITING


@pytest.mark.parametrize("change", [{"state": "COMPLETING"}, {"requeueable": False}], ids=str)
def test_the_step_of_a_job_that_is_ending_or_forbids_it_is_not_retried(change):
    launcher = running(retries=4)
    assert (fail(launcher, record=replace(RECORD, **change)), launcher.state.status) == (Phase.EXITING, 3)


def test_a_step_that_a_signal_or_a_requeue_has_ended_is_not_retried_and_waits_for_no_daemon():
    requeued, signalled = running(retries=4), running(retries=4)
    requeued.nodes["a"], signalled.nodes["a"] = NodeStatus(is_requeueing=True), NodeStatus(is_deciding=True)

    assert requeued.settle(machine.StepEnded(1, 137)) is Phase.EXITING
    assert signalled.settle(machine.StepEnded(1, 137)) is Phase.DECIDING
    assert signalled.settle(signal.SIGTERM) is Phase.EXITING


def hit_node():
    node = Node()
    node.feed(LauncherSeen(7, 1, LauncherState.WORKING))
    node.fault(48, 95)
    while waiting := [key for key, action in node.under_way.items() if not is_a_wait(action)]:
        node.finish(waiting[0])
    return node


def is_a_wait(action):
    return phase_of(action) in (RecoveryPhase.RELAUNCHING, RepairPhase.AWAITING_IDLE)


def test_no_launch_begins_on_a_gpu_under_repair_whatever_the_launcher_says():
    node = hit_node()
    assert in_place.node_status(node.state, node.state.jobs[7], False).hit.suspect_since

    for launcher_state in (LauncherState.WORKING, LauncherState.WORKING, LauncherState.FAILED):
        node.feed(LauncherSeen(7, 2, launcher_state))
        assert node.state.jobs[7].is_idle
    node.run()
    node.feed(LauncherSeen(7, 3, LauncherState.WORKING))
    node.feed(LauncherSeen(7, 3, LauncherState.FAILED))  # of its own bug, which the old fault must not excuse
    node.run()

    assert node.state.jobs[7].suspect_since is None and not node.state.jobs[7].is_idle
    assert node.phases().count(RecoveryPhase.CONSULTING) == 1 and not node.requeued()


def test_a_launcher_that_gives_up_hands_the_job_to_the_requeue():
    node = hit_node()
    node.restart()
    node.run(outcomes={RecoveryPhase.RELAUNCHING: Outcome.GONE})
    assert node.requeued() == {7}


def test_among_2048_agents_one_that_stops_reading_is_replaced_and_each_is_sent_little():
    script = "import json, launcher; print(json.dumps(launcher.measure(2048, deaf=1)[1:]))"

    done = subprocess.run([sys.executable, "-c", script], cwd=BENCHMARK, capture_output=True, text=True)

    layout, sent = json.loads(done.stdout)
    assert [int(node[-4:]) for node in layout] == [0, 1, 2, 2040, 2041, *range(5, 2040)]
    assert sent < 1024 and not done.stderr


@pytest.mark.extended
def test_the_agents_are_started_again_without_a_node_that_would_block_sruns_input(tmp_path):
    (srun := tmp_path / "srun").write_text(
        f'#!/bin/sh\necho "$@" >> {tmp_path}/steps; exec {sys.executable} {BENCHMARK}/many_agents.py {tmp_path} "$@"\n'
    )
    srun.chmod(0o755)
    (tmp_path / "trouble").write_text("n0 n5")

    async def command_until_renewed():
        agents = Agents(str(srun), [f"n{number}" for number in range(6)])
        for serial in itertools.count(1):
            await asyncio.sleep(0.01)
            agents.send(Command(signal=0, serial=serial))
            if (tmp_path / "steps").exists() and len(steps := (tmp_path / "steps").read_text().splitlines()) == 2:
                break
        await agents.dismiss()
        return steps

    first, second = asyncio.run(asyncio.wait_for(command_until_renewed(), 60))

    assert "--nodelist=n[0-5] " in first and "--nodelist=n[0-4] " in second
