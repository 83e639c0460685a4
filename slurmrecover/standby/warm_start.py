"""Makes a fork of the standby into the task that a proxy was started as.

The packages are kept out of `sys.modules` until the script imports them. Only then is it known whether the script
has set what it set in the recorded run, and only then does it see what their imports print and change.
"""

import atexit
import ctypes
import fcntl
import gc
import os
import signal
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from . import process
from .imports import frameworks, modules, side_effects
from .imports.environment import PER_TASK
from .imports.preloaded import Imports, Package

PADDING = "SLURMRECOVER_PADDING"  # room in /proc/PID/environ for a task's own variables
_START_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1


def become(task: dict[str, Any], title: bytes) -> None:
    die_with_parent()
    os.sched_setaffinity(0, task["cpus"])
    if os.sched_getaffinity(0) != task["cpus"]:
        raise OSError("Slurm has given its job step different CPUs")
    if task["leads_session"]:
        os.setsid()
    process.change_environment(process.changes(dict(os.environ), task["environment"]))
    _show_environment()
    process.overwrite(process.ARGUMENTS, title)
    with open("/proc/self/comm", "wb") as name:
        name.write(task["name"])


def take_files(files: dict[int, int], kept: set[int]) -> None:
    """Gives each the number that it has in the proxy, and closes the standby's own."""
    moved = {number: fcntl.fcntl(file, fcntl.F_DUPFD, max(files) + 1) for number, file in files.items()}
    for file in process.open_files().keys() - moved.values() - kept:
        os.close(file)
    for number, file in moved.items():
        os.dup2(file, number)
        os.close(file)
    output: Any = sys.stdout
    output.reconfigure(line_buffering=output.isatty() and not output.write_through)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class WarmStart:
    """The finder and loader of the hidden packages."""

    def __init__(self, imports: Imports, task: dict[str, Any]) -> None:
        self._imports, self._task, self._hidden = imports, task, dict(imports.packages)
        self._deadline, self._pid = time.monotonic() + _START_SECONDS, os.getpid()
        self._folder = os.getcwd()

    def begin(self) -> None:
        self._first, self._files = dict(os.environ), process.open_files()
        sys.meta_path.insert(0, self)
        atexit.register(setattr, self, "_deadline", 0.0)
        atexit.register(gc.unfreeze)
        self._reveal({""})
        signal.pthread_sigmask(signal.SIG_SETMASK, self._task["blocked"])

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._hidden or not process.is_import():
            return None
        package, needed = self._hidden[name], modules.reachable({name}, self._imports.uses) & self._hidden.keys()
        differing, moved = self._differing(package), [each for each in sorted(needed) if self._has_moved(each)]
        changes = [
            f"sets {each} to a different value than rank 0 did in the first launch" for each in sorted(differing)
        ]
        changes += [f"now imports {each} from a different path" for each in moved]
        changes += ["binds itself to a different number of CPUs"] * (len(os.sched_getaffinity(0)) != package.cpus)
        if changes and self._may_start_again():
            self._start_again(f"the script {changes[0]}")
        if name in moved or (differing & self._imports.reads[name] and not package.is_native):
            del self._hidden[name]  # nothing that the script has got uses it, so it can be imported anew
            return None
        if changes and any(self._hidden[each].is_native for each in needed):
            _say(
                f"WARNING: the script {changes[0]}, but {name} was preloaded by the standby; pass --no-standby if "
                "that matters"
            )
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        """Python takes the module that is in `sys.modules` afterwards."""
        self._reveal(modules.reachable({module.__name__}, self._imports.uses) & self._hidden.keys())

    def invalidate_caches(self) -> None:
        pass

    def _reveal(self, names: set[str]) -> None:
        for name in names - {""}:
            sys.modules.update(self._hidden.pop(name).modules)
        side_effects.reseed(names)
        for name, effect in self._imports.effects:
            if name in names:
                effect()
        if "torch" in names:
            frameworks.dial_without_delay()

    def _differing(self, package: Package) -> set[str]:
        now, then = process.changes(self._first, dict(os.environ)), package.variables
        names = {name for name in now.keys() | then.keys() if now.get(name, ...) != then.get(name, ...)}
        names -= {name for name, value in self._imports.set_by_libraries.items() if now.get(name) in (None, value)}
        return {name for name in names - package.unsure if not PER_TASK(name)}

    def _has_moved(self, name: str) -> bool:
        found, file = PathFinder.find_spec(name), modules.contents(self._hidden[name].modules[name]).get("__file__")
        return bool(found and found.origin and file and found.origin != file)

    def _may_start_again(self) -> bool:
        """While no other rank can have met this one."""
        has_met = any(link.startswith("socket:") for _, link in process.open_files().items() - self._files.items())
        return not has_met and os.getpid() == self._pid and time.monotonic() < self._deadline

    def _start_again(self, why: str) -> None:
        _say(f"restarting this task without the standby (cold): {why}")
        os.chdir(self._folder)
        os.execve(sys.executable, sys.orig_argv, process.without_hook(self._task["environment"]))


def _say(text: str) -> None:
    os.write(2, f"slurmrecover: {text}.\n".encode(errors="replace"))


def _show_environment() -> None:
    """The agent, and people, know a task by it. Equal variables stay where they are, since libraries point to them."""
    wanted, shown = {b"%s=%s" % each for each in os.environb.items()}, process.read("/proc/self/environ").split(b"\0")
    padding = next(each for each in shown if each.startswith(PADDING.encode()))
    if len(new := b"\0".join(wanted.difference(shown))) > len(padding):
        raise OSError("its environment is much larger than the standby's")
    parts = ((each if each in wanted else new if each is padding else b"").ljust(len(each), b"\0") for each in shown)
    process.overwrite(process.ENVIRONMENT, b"\0".join(parts))
