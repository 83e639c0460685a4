"""Runs the launcher's machine: feeds it reports, signals and the step's end, and carries out its actions."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from slurmrecover.config import loader
from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.job_history import some
from slurmrecover.core.model.retry import Failure
from slurmrecover.core.model.suspicion import MAX_NODES, MAX_SECONDS_AGO, Sign, Suspicion
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.launcher import machine
from slurmrecover.launcher.agents import Agents
from slurmrecover.launcher.fallback import Fallback
from slurmrecover.launcher.srun import SrunStarter, read_step
from slurmrecover.launcher.standbys import Standbys
from slurmrecover.launcher.state import AgentStatus, Command, Limits, Phase, State
from slurmrecover.protocol import client
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.hostlist import expand
from slurmrecover.system import event_loop
from slurmrecover.system.text import say, warn

_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU)


class Process(Protocol):
    """A step that has been started."""

    bad_exit: asyncio.Future[int]  # the status of its first task to fail
    lost: asyncio.Future[None]  # Slurm could not start it, or has ended it for a dead node

    async def wait(self) -> int: ...

    def send_signal(self, number: int, /) -> None: ...

    def failure(self, status: int, /) -> Failure: ...


class Starter(Protocol):
    """How a step is started."""

    async def start(self, state: State) -> Process:
        """On the state's layout, as its command's launch."""

    async def can_start(self) -> bool | None:
        """Whether Slurm makes any new step in this job. None if that is unknown."""


def run(words: Sequence[str], limits: Limits) -> int:
    job, nodes = client.current_job(), expand(os.environ.get("SLURM_JOB_NODELIST", ""))
    if job is None or not nodes:
        raise SlurmRecoverError("This is not inside a Slurm job; run it in a batch script, or under salloc.")
    if unknown := [
        name for name in limits.preload if not (name.partition(".")[0] and find_spec(name.partition(".")[0]))
    ]:
        raise SlurmRecoverError(f"--preload names {unknown[0]!r}, which {sys.executable} cannot import.")
    step = read_step(words, len(nodes), limits.spares, os.environ)
    if step.fixes_its_rendezvous and len(step.tasks) < len(nodes):
        warn(
            "the command sets a rendezvous address, which will be wrong on a spare node; remove it, and slurmrecover "
            "run sets one"
        )

    keeps_blocks = "SLURM_JOB_SEGMENT_SIZE" in os.environ
    limits = replace(limits, keeps_blocks=keeps_blocks, outlasts_bad_exits=step.outlasts_bad_exits(os.environ))

    async def launch_all(folder: Path) -> int:
        state = State(limits, dict.fromkeys(nodes, AgentStatus()), tuple(nodes[: len(step.tasks)]), step.tasks)
        fallback = Fallback(job, client.launch_count("SLURM_RESTART_COUNT"), SlurmCommands(loader.slurm_settings()))
        starter = SrunStarter(job, step, len(nodes), folder, limits.has_standby)
        standbys = starter.standbys
        runner = Runner(
            state, Agents(step.srun, nodes, standbys.learn if standbys else None), starter, fallback, standbys
        )
        for number in (*machine.FINAL_SIGNALS, *_OTHER_SIGNALS):
            asyncio.get_running_loop().add_signal_handler(number, runner.post, number)
        return await runner.run()

    with tempfile.TemporaryDirectory(prefix="slurmrecover-") as folder:
        return event_loop.run(launch_all(Path(folder)))


class Runner:
    """One `slurmrecover run`, from its agents' start to its exit status."""

    def __init__(
        self, state: State, agents: Agents, starter: Starter, fallback: Fallback, standbys: Standbys | None = None
    ) -> None:
        self.state, self._standbys = state, standbys
        self._agents, self._starter, self._fallback = agents, starter, fallback
        self._events: list[machine.Event] = []
        self._steps: dict[Process, asyncio.Task[None]] = {}
        self._reports: list[asyncio.Task[bool]] = []
        self._told_to_end = asyncio.Event()

    def post(self, event: machine.Event) -> None:
        self._events.append(event)
        self._agents.changed.set()
        if event in machine.FINAL_SIGNALS:
            self._told_to_end.set()

    async def run(self) -> int:
        try:
            while True:
                await self._agents.changed.wait()
                self._agents.changed.clear()
                events, self._events = [self._agents.reports(), *self._events], []
                for action in [each for event in events for each in self.decide(event)]:
                    if (status := await self._carry_out(action)) is not None:
                        return status
                if self._standbys:
                    self._standbys.keep_up(self.state)
        finally:
            await event_loop.end(self._reports)
            await self._dismiss()
            for process, ended in self._steps.items():
                _signal(process, signal.SIGKILL)
                await ended

    async def _dismiss(self) -> None:
        await asyncio.gather(self._agents.dismiss(), *([self._standbys.dismiss()] if self._standbys else []))

    def decide(self, event: machine.Event) -> list[machine.Action]:
        self.state, actions = machine.step(self.state, event, asyncio.get_running_loop().time())
        return actions

    async def _carry_out(self, action: machine.Action) -> int | None:
        match action:
            case Command():
                self._agents.send(action)
            case machine.SignalStep(number, after):
                asyncio.get_running_loop().call_later(after, _signal, next(reversed(self._steps)), number)
            case machine.Replaced(nodes, launch, seconds):
                why = f"{some(nodes)} stopped responding for a while"
                suspicion = Suspicion(Sign.REPLACED, nodes[:MAX_NODES], launch, min(seconds, MAX_SECONDS_AGO), why)
                self._reports.append(asyncio.create_task(self._fallback.tell_daemon(suspicion)))
            case Note(text=text) if action.kind == "error":
                raise SlurmRecoverError(text)
            case Note(text=text):
                (warn if action.kind == "warning" else say)(text)
            case machine.Work(state):
                return await self._work(state)
        return None

    async def _work(self, state: State) -> int | None:
        """Returns the exit status, if that was the last."""
        match state.phase:
            case Phase.STARTING:
                process = await self._starter.start(state)
                self._steps[process] = asyncio.create_task(self._await_end(process, state.command.launch))
            case Phase.CHECKING_ALLOCATION:
                self.post(machine.Answer(await self._fallback.has_whole_allocation(list(state.agents))))
            case Phase.CHECKING_NODES:
                self.post(
                    machine.Answer(await self._fallback.still_has(state.silent if state.lost is None else state.layout))
                )
            case Phase.CHECKING_HOSTS:
                witness = next(node for node, agent in state.agents.items() if not agent.is_silent)
                has_spares = state.next_layout is not None
                self.post(machine.Answer(await self._fallback.may_give_up(state.silent, witness, has_spares)))
            case Phase.CHECKING_RUN:
                self.post(machine.Answer(await self._fallback.is_current()))
            case Phase.CHECKING_ROOM:
                self.post(machine.Answer(await self._fallback.would_start_at_once(state.unfit[0])))
            case Phase.CHECKING_STEPS:
                self.post(machine.Answer(await self._starter.can_start()))
            case Phase.CHECKING_JOB:
                record = await self._fallback.record()
                self.post(machine.JobChecked(next(reversed(self._steps)).failure(state.status or 1), record))
            case Phase.REQUEUEING:
                await self._dismiss()
                await self._fallback.requeue(state.is_restart_offered, state.last_words, self._told_to_end)
                return state.status or 1
            case _:
                if state.status == 128 + signal.SIGKILL and not state.final_signal:
                    await self._dismiss()
                    await self._fallback.report_kill(self._told_to_end)
                return state.status
        return None

    async def _await_end(self, process: Process, launch: int) -> None:
        process.lost.add_done_callback(lambda _: self.post(machine.StepLost(launch)))
        process.bad_exit.add_done_callback(lambda first: self.post(machine.TaskFailed(launch, first.result())))
        status = await process.wait()
        self.post(machine.StepEnded(launch, status if status >= 0 else 128 - status))


def _signal(process: Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.send_signal(number)
