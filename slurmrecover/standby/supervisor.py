"""A task of the standbys' step. Of a node's tasks with the same placement, the first keeps a standby for them all.

Each line of its input is a plan, or names the nodes that are to leave. Its output is news for the launcher.
It lasts as long as its standbys' ranks, since Slurm ends them with it.
"""

import binascii
import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import zlib
from typing import Any

from . import process
from .boot import with_hook
from .imports.environment import PER_TASK, VISIBLE_GPUS, stand_in
from .proxy import FORWARDED
from .warm_start import PADDING

_MAX_ATTEMPTS, _SECONDS_AFTER_DEATH = 8, 60.0
_NAMES_A_LINE = 6  # srun may put another node's output into a line of more than 1,024 bytes
_NODE = os.environ.get("SLURMD_NODENAME", "")


def main(archive: int, environment: dict[bytes, bytes]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)  # a job's signals reach this step too
    plans: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()

    def read() -> None:
        with contextlib.suppress(ValueError, zlib.error):  # the launcher has died in mid-line
            for message in (json.loads(zlib.decompress(binascii.a2b_base64(line))) for line in sys.stdin):
                if _NODE in message.get("leave", ()):
                    break
                if "programs" in message:
                    plans.put(message)
        plans.put(None)

    def await_term() -> None:
        signal.sigwait([signal.SIGTERM])
        plans.put(None)

    for each in (read, await_term):
        threading.Thread(target=each, daemon=True).start()
    places, standbys = list[socket.socket](), list[_Standby]()
    while plan := plans.get():
        if "keeper" in plan and os.environ["SLURM_LOCALID"] == "0":
            _start_keeper(*plan["keeper"])
        if not (places := places or _bind(plan["standby"], ["supervisor"], only_own=True)):
            break
        _dismiss(standbys)
        standbys = [_Standby(plan, number, archive, environment) for number in range(len(plan["programs"]))]
    _dismiss(standbys)
    os._exit(0)


def _start_keeper(daemon: str, request: str) -> None:
    """A spare has none yet, and its first restore would wait for it."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(daemon)
        connection.sendall(f"{request}\n".encode())
        connection.recv(1)


def _dismiss(standbys: list["_Standby"]) -> None:
    for each in standbys:
        each.dismiss()
    for each in standbys:
        each.thread.join()


def _bind(standby: str, arguments: list[str], only_own: bool = False) -> list[socket.socket]:
    """At those of its addresses that are free."""
    bound = []
    for address in process.addresses(standby, arguments)[: 1 if only_own else 2]:
        with contextlib.suppress(OSError):
            (listener := socket.socket(socket.AF_UNIX)).bind(address)
            bound.append(listener)
    return bound


class _Standby:
    """For one program: the task itself, or torchrun's workers."""

    def __init__(self, plan: dict[str, Any], number: int, archive: int, environment: dict[bytes, bytes]) -> None:
        self._plan, self._program, self._number = plan, plan["programs"][number], number
        self._worker = self._program["arguments"] if number else []
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
        given = {name: value for name, value in (given | self._program["variables"]).items() if value is not None}
        # A task is known by these in /proc, so the standby gets them only later.
        own = {name: value for name, value in given.items() if PER_TASK(name)}
        per_task = self._program["per_task"] | {name: stand_in(name) for name in (*own, *VISIBLE_GPUS)}
        self._program |= {"per_task": per_task, "slurm": own}
        room = 2 * sum(len(name) + len(value) for name, value in own.items()) + 32768
        shared = {name: value for name, value in given.items() if name not in own} | {PADDING: " " * min(room, 130_000)}
        self._environment = with_hook({os.fsencode(name): os.fsencode(each) for name, each in shared.items()}, archive)
        self._lock, self._dismissed = threading.Lock(), threading.Event()
        self._end: Any = None
        self._tell(state="warming")
        self.thread = threading.Thread(target=self._run)
        self.thread.start()

    def dismiss(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._dismissed.set()
            if self._end:
                self._end()

    def _run(self) -> None:
        try:
            # Without the hook, the command would be the user's script itself.
            probe = [self._program["python"], "-c", "raise SystemExit(1)"]
            subprocess.run(probe, env=self._environment | {process.ROLE.encode(): b"probe"}, check=True)
            if not any(self._attempt() for _ in range(_MAX_ATTEMPTS)):
                self._tell(cold=f"the standby failed to start in {_MAX_ATTEMPTS} attempts")
        except (OSError, subprocess.CalledProcessError) as error:
            self._tell(cold=f"the standby does not start: {error}")

    def _attempt(self) -> bool:
        """Returns whether that was the last."""
        ours, theirs = socket.socketpair()
        with self._lock, contextlib.ExitStack() as passed:
            if self._dismissed.is_set():
                return True
            sockets = map(passed.enter_context, (theirs, *_bind(self._plan["standby"], self._worker)))
            files = [each.fileno() for each in sockets]
            standby = subprocess.Popen(
                self._program["arguments"],
                executable=self._program["python"],
                env=self._environment | {process.ROLE.encode(): " ".join(map(str, files)).encode()},
                stdin=subprocess.PIPE,
                pass_fds=files,
            )
            self._end = standby.kill
        with ours, standby, ours.makefile("rb") as stream:
            assert standby.stdin
            standby.stdin.close()
            news: dict[str, Any] = {}
            with contextlib.suppress(ConnectionError):
                ours.sendall(json.dumps(self._program).encode() + b"\n")
                for news in map(json.loads, stream):
                    self._hear(news, ours)
        if (stack := news.get("importing")) and standby.returncode != -signal.SIGKILL:
            late, cause = sorted({*self._program["late"], *stack}), f"{stack[-1]} exits the process on import"
            self._hear(news := {"late": late, "causes": [cause]}, ours)
        elif standby.returncode and "cold" not in news and not self._dismissed.is_set():
            how = f"signal {-standby.returncode}" if standby.returncode < 0 else f"status {standby.returncode}"
            self._tell(cold=f"the standby has died, with {how}")
            return self._dismissed.wait(_SECONDS_AFTER_DEATH)
        return "late" not in news

    def _hear(self, news: dict[str, Any], standby: socket.socket) -> None:
        if "late" in news:
            self._program["late"] = late = news["late"]
            if self._plan["first"] == _NODE:
                for start in range(0, len(late), _NAMES_A_LINE):
                    self._tell(late=late[start : start + _NAMES_A_LINE])
                for cause in news["causes"]:
                    self._tell(cause=cause)
        elif "ready" in news:
            with self._lock:  # from now on it may have ranks, and must not be killed
                self._end = lambda: standby.shutdown(socket.SHUT_WR)
                standby.sendall(b"\n")
            self._tell(state="ready")
        elif "importing" not in news:
            self._tell(**news)

    def _tell(self, **news: Any) -> None:
        news = {key: value[:300] if isinstance(value, str) else value for key, value in news.items()}
        whose = {"node": _NODE, "task": os.environ.get("SLURM_LOCALID", ""), "program": self._number}
        with contextlib.suppress(OSError):
            os.write(1, json.dumps(whose | news).encode() + b"\n")
