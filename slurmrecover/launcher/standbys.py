"""Keeps a standby on each fit node for the next launch, and says why a task starts cold.

They run in steps of their own, with the user's options, so they have the tasks' container, CPUs and access to GPUs.
A warm task's process stays in that step. The same standbys serve launch after launch, until a task starts cold or
the imports change, so that a restart does not make every node read its packages again.
"""

import asyncio
import contextlib
import itertools
import json
import os
import secrets
import subprocess
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from slurmrecover.launcher.caches import CacheCopier
from slurmrecover.launcher.import_plan import ImportPlan
from slurmrecover.launcher.state import Phase, State
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.hostlist import compress
from slurmrecover.slurm.task_exits import is_lost_step
from slurmrecover.standby import bundle, process
from slurmrecover.system import event_loop, json_codec, subprocesses
from slurmrecover.system.text import printable, say

_READY, _WARMING = "ready", "warming"
_LEAVING_SECONDS, _FIRST_COPY_SECONDS, _RETRY_SECONDS = 1.0, 15.0, 15.0
_RESTORING_SECONDS = 5.0
_CHECKPOINTER = "slurmrecover.checkpoint.checkpointer"
_COMPILERS = {"torch._inductor", "triton"}
_MAX_SAID = 5  # lines of each kind, in a launch


@dataclass
class _Round:
    """Standbys that have been started from the same plan."""

    name: str = field(default_factory=lambda: secrets.token_hex(8))
    nodes: set[str] = field(default_factory=set)
    steps: list[asyncio.subprocess.Process] = field(default_factory=list)
    # By node, and by task and program: ready, warming, or why there is none.
    states: dict[str, dict[object, str]] = field(default_factory=lambda: defaultdict(dict))
    unheard: dict[asyncio.Task[None], list[str]] = field(default_factory=dict)  # steps that have not begun
    step_of: dict[str, object] = field(default_factory=dict)  # from which each node was last heard
    said: set[str] = field(default_factory=set)
    is_announced: bool = False
    has_tasks: bool = False
    failures: int = 0

    def state_of(self, node: str) -> str:
        states = set(self.states[node].values()) or {_WARMING}
        return min(states - {_READY, _WARMING} or states - {_READY} or states)

    def send(self, message: object, steps: Sequence[asyncio.subprocess.Process] = ()) -> None:
        line = bundle.as_line(message)
        for step in steps or self.steps:
            if step.stdin and not step.stdin.is_closing():
                step.stdin.write(line)

    def say_once(self, text: str) -> None:
        if text not in self.said and len(self.said) < _MAX_SAID:
            self.said.add(text)
            say(printable(text))


class Standbys:
    def __init__(self, srun: Callable[[Sequence[str], int], list[str]], why_unknown: str) -> None:
        """`srun` gives the front of a command for some nodes, with so many tasks on each. `why_unknown` is
        what to say of a restart before the imports are known.
        """
        self.plan = ImportPlan()
        self.on_lost_tasks: Callable[[], None] = lambda: None  # the launch's warm ones
        self._srun, self._why_unknown = srun, why_unknown
        self._copying: asyncio.Task[None] | None = None
        self._next, self._used = _Round(), _Round()
        self._launch, self._learned_from, self._kept_up_with, self._first_node = 0, -1, -1, ""
        self._unused: list[str] = []  # nodes
        self._causes: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def take(self, state: State) -> dict[str, str]:
        """Returns the variables with which a new launch finds its standbys."""
        self._stop_copying()
        if self._used is not self._next:
            self._spawn(_end(self._used.steps, after=_LEAVING_SECONDS))  # which would slow the new tasks
        self._used, self._launch = self._next, state.command.launch
        self._used.said.clear()
        used, cold = self._used, defaultdict(list)
        for node in state.layout if state.launches > 1 and (self._why_unknown or self.plan.programs) else ():
            cold[used.state_of(node) if self.plan.programs else self._why_unknown].append(node)
        used.has_tasks, self._unused = _READY in cold, sorted(used.nodes.difference(cold.get(_READY, ())))
        if cold.keys() != {_READY}:
            self._renew()
        if not used.has_tasks:
            self._spawn(_end(used.steps))
        for why, nodes in cold.items():
            if why != _READY:
                why = "the standby is still importing" if why == _WARMING else why
                used.say_once(f"the tasks on {compress(nodes)} start cold: {why}.")
        return bundle.for_tasks() | {process.STANDBY: used.name if used.has_tasks else ""}

    def learn(self, launch: int, records: list[str]) -> None:
        if launch == self._launch:
            self.plan.learn(records)
            self._learned_from = launch if self.plan.programs else -1
            if self.plan.is_from_cold_start or self.plan.has_outgrown_standbys:
                self._renew()
            if self._next.steps and self.plan.has_outgrown_standbys:
                self._send_plan(self._next.steps)

    def keep_up(self, state: State) -> None:
        """Only once the launch is past its own imports, and a warm one past its restore."""
        if state.phase is not Phase.RUNNING or self._learned_from != self._launch:
            return
        due, is_training = self._next, any(each.has_progressed for each in state.statuses)
        is_new_launch = self._kept_up_with != self._launch
        if (
            is_new_launch
            and self._used.has_tasks
            and not (is_training or state.now - state.began >= _RESTORING_SECONDS)
        ):
            return
        self._kept_up_with = self._launch
        fit = {n for n, agent in state.agents.items() if state.is_fit(n) and (n in due.nodes or not agent.is_late)}
        if not due.nodes and due is not self._used:
            self._first_node = state.layout[0]
            self._used.send({"leave": self._unused})
        # srun passes on no input until it has reached all its nodes.
        for task in [task for task, nodes in due.unheard.items() if not fit.issuperset(nodes)]:
            due.nodes -= set(due.unheard.pop(task))
            task.cancel()
        if new := [node for node in state.agents if node in fit and node not in due.nodes]:
            due.unheard[self._spawn(self._run_step(due, new, state.tasks[0]))] = new
        if fit != due.nodes or is_new_launch:
            due.is_announced &= not (new or is_new_launch)
            self._stop_copying()
            self._copying = self._spawn(self._copy_caches(due, state.layout[0], sorted(fit.difference(state.layout))))
        due.nodes = fit  # a node that comes back may have been rebooted
        if fit and not due.is_announced and all(due.state_of(node) == _READY for node in fit):
            due.is_announced = True
            say(f"a standby is ready on {compress(sorted(fit))}.")

    async def dismiss(self) -> None:
        # What happens to a step after its own time to leave is our doing.
        asyncio.get_running_loop().call_later(_LEAVING_SECONDS / 2, setattr, self._used, "has_tasks", False)
        await _end([*{*self._used.steps, *self._next.steps}])
        await event_loop.end(self._tasks)

    def _renew(self) -> None:
        """Standbys that have ranks cannot be replaced in their own step."""
        if self._next is self._used:
            self._next = _Round()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _stop_copying(self) -> None:
        if self._copying:
            self._copying.cancel()

    async def _copy_caches(self, due: _Round, source: str, spares: list[str]) -> None:
        """Most is compiled soon after a start."""
        copier = CacheCopier(lambda nodes: self._srun(nodes, 1), self.plan.programs[0]["python"])
        problem = ""
        for doublings in itertools.count() if spares else ():
            await asyncio.sleep(_FIRST_COPY_SECONDS * 2**doublings)
            if _COMPILERS.isdisjoint(self.plan.modules):
                continue
            last, problem = problem, await copier.copy(source, spares, self.plan.environment)
            if last and problem:  # the first may be the job's end
                due.say_once(f"a spare node may have to recompile: {problem}.")

    def _send_plan(self, steps: Sequence[asyncio.subprocess.Process]) -> None:
        self.plan.note_sent()
        plan: dict[str, object] = {
            "standby": self._next.name,
            "first": self._first_node,
            "programs": self.plan.programs,
        }
        if _CHECKPOINTER in self.plan.modules and (job := client.current_job()):
            plan["keeper"] = [str(wire.socket_path()), json_codec.encode(wire.AskKeeper(job)).decode()]
        self._next.send(plan, steps)

    async def _run_step(self, due: _Round, nodes: list[str], tasks: int) -> None:
        command = [*self._srun(nodes, tasks), self.plan.programs[0]["python"], *bundle.BOOT_OPTIONS]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        heard, last_words = set[str](), ""
        try:
            step = await asyncio.create_subprocess_exec(
                *command, env=os.environ | bundle.for_standbys(), start_new_session=True, **pipes
            )
        except OSError as error:
            last_words = str(error)
        else:
            due.steps.append(step)
            try:
                last_words = await self._listen(due, step, heard)
            finally:
                await _end([step])
                due.steps.remove(step)
            heard = {node for node in heard if due.step_of[node] is step}
            nodes = [node for node in nodes if due.step_of.get(node, step) is step]
        if due is self._used and due.has_tasks and last_words:
            say(f"the job step of the warm tasks has failed: {printable(last_words)}")
        for node in (gone := set(nodes) if last_words else heard):
            due.states[node] = {None: f"the standbys' job step has ended ({last_words or 'on SIGTERM'})"}
        if gone and due is self._next:
            due.failures += 1
            await asyncio.sleep(_RETRY_SECONDS * 2**due.failures)
            due.nodes -= gone

    async def _listen(self, due: _Round, step: asyncio.subprocess.Process, heard: set[str]) -> str:
        """Returns its last words, if it has failed."""
        assert step.stdout
        if due is self._next:
            self._send_plan([step])
        last_words, is_lost = "", False
        async for line in step.stdout:
            try:
                self._hear(due, news := json.loads(line[max(0, line.find(b'{"node"')) :]))
                heard.add(news["node"])
                due.step_of[news["node"]] = step
                due.unheard.pop(cast("asyncio.Task[None]", asyncio.current_task()), None)
            except (ValueError, LookupError, TypeError):
                last_words = last_words or line.decode(errors="replace").strip()
                is_lost |= is_lost_step(line)
        if is_lost and due is self._used and due.has_tasks:
            self.on_lost_tasks()
        return (last_words or "it was killed") if await step.wait() else ""

    def _hear(self, due: _Round, news: dict[str, Any]) -> None:
        if state := news.get("state") or news.get("cold"):
            due.states[news["node"]].pop(None, None)
            due.states[news["node"]][news["task"], news["program"]] = state
            due.is_announced &= state == _READY
        if due is self._used and not news.keys().isdisjoint(("cold", "refused", "left")):
            self._renew()
        if "cold" in news and due is self._next:
            due.say_once(f"a restart would now be cold: {news['cold']}.")
        if "refused" in news:
            due.say_once(f"tasks start cold: {news['refused']}.")
        if "late" in news and due is self._next:
            late = self.plan.programs[news["program"]]["late"]
            late += [each for each in news["late"] if each not in late]
        if (cause := news.get("cause")) and cause not in self._causes and len(self._causes) < _MAX_SAID:
            self._causes.add(cause)
            say(f"{printable(cause)}, so the standby does not preload it or anything that imports it.")


async def _end(steps: list[asyncio.subprocess.Process], after: float = 0.0) -> None:
    """They end with their input and their ranks, but srun would wait for a dead node."""

    async def end(step: asyncio.subprocess.Process) -> None:
        assert step.stdin
        step.stdin.close()
        await subprocesses.let_end(step, _LEAVING_SECONDS)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(step.wait(), _LEAVING_SECONDS)

    await asyncio.sleep(after)
    await asyncio.gather(*map(end, steps))
