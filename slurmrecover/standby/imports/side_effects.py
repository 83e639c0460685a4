"""What an import must leave alone, since a fork would lose it, or the script may have come first."""

import _signal  # type: ignore[import-not-found]
import ctypes
import logging
import os
import re
import sys
from typing import Any

from .. import process
from ..proxy import NAMED_SIGNALS
from . import modules

FIRST_LIBRARY_FILE = 64  # the numbers below are kept for what a task inherits
_SHAREABLE = re.compile(r"/dev/(null|u?random)|(time|time_for_children|pid|user|net|uts|ipc):\[[0-9]+\]").fullmatch
_FORKS_SAFELY = (b"jemalloc_bg_thd\n",)


def look() -> dict[str, object]:
    """Each key is what a module does that changes it. A value of None may become anything."""
    context = _global("multiprocessing.context", "_default_context")
    numpy, torch = _numpy_generator(), _torch_generator()
    return {
        "keeps a file or a socket open": [each for each in library_files().values() if not _SHAREABLE(each)],
        "starts a thread": _threads(),
        "installs a signal handler": list(map(_signal.getsignal, NAMED_SIGNALS)),
        "changes the working directory": os.getcwd(),
        "sets the CPU affinity": os.sched_getaffinity(0),
        "replaces the standard streams": (id(sys.stdin), id(sys.stdout), id(sys.stderr)),
        "sets the start method of multiprocessing": [getattr(context, "_actual_context", None)],
        "sets up logging": (logging.root.level, logging.root.handlers[:]),
        "uses NumPy's random number generator": numpy and ((state := numpy.get_state())[2], state[1][0]),
        "seeds PyTorch's random number generator": torch and torch.initial_seed(),
    }


def library_files() -> dict[int, str]:
    return process.open_files(FIRST_LIBRARY_FILE)


def reseed(packages: set[str]) -> None:
    """As their import does in each process. Python's own generator is seeded at a fork."""
    for name, generator in (("numpy", _numpy_generator()), ("torch", _torch_generator())):
        if name in packages and generator:
            generator.seed()


def _global(module: str, name: str) -> object:
    return modules.contents(sys.modules.get(module)).get(name)


def _numpy_generator() -> Any:
    return _global("numpy.random.mtrand", "_rand")


def _torch_generator() -> Any:
    return _global("torch", "default_generator")


def _threads() -> int:
    """Of those that outlast a fork. OpenBLAS ends its own then, and starts them again when it needs them."""

    def count() -> int:
        tasks = os.listdir("/proc/self/task")
        return sum(process.read(f"/proc/self/task/{each}/comm") not in _FORKS_SAFELY for each in tasks[1:])

    if count():
        os.waitpid(ctypes.PyDLL(None).fork() or os._exit(0), 0)  # without Python's own handlers
        return count()
    return 0
