"""The process that watches one rank for a hang. It is part of the job, so Slurm suspends it with the rank."""

import contextlib
import json
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

from slurmrecover.monitor import last_step
from slurmrecover.monitor.hang_quorum import Answer, Diagnosis, HangQuorum, diagnose, report
from slurmrecover.monitor.hang_timeout import TICK_SECONDS, HangTimeout
from slurmrecover.monitor.observer import RankEndedError, RankObserver
from slurmrecover.system.text import say

_ANSWER_SECONDS = 2.0
_CONFIRMING_SECONDS = 5.0
_LOOKS_A_SECOND = 1000  # at the folder, by all of a stalled job's ranks together
_TIMEOUT_FACTOR_AFTER_A_HANG = 4.0
_ROLL_CALL_SECONDS = 30.0  # of a stall, after which a dead node is looked for, however long the timeout is
_NEARLY = 0.8  # of a deadline, since the ranks do not all stall at the same moment


class Watcher:
    """Ticks its rank's timeout, asks the other watchers once that has run out, and reports a hang."""

    def __init__(self, config: dict[str, Any]) -> None:
        (self._rank, self._size), self._restarts = config["identity"], config["restart"]
        self._observer = RankObserver(config["pid"], config["proc"], config["page"], config["dump"])
        self._timeout = HangTimeout(config["least_seconds"])
        self._quorum = HangQuorum(Path(config["folder"]), config["run"])
        self._look_seconds = max(TICK_SECONDS, self._size / _LOOKS_A_SECOND)
        self._ticked_at = time.monotonic()
        self._answered = 0
        self._start_stall()

    def _start_stall(self) -> None:
        """These times are on the timeout's idle clock."""
        self._observer.forget()
        self._look_at = self._call_at = self._roll_call_at = 0.0
        self._timeout_factor: float | None = None
        self._has_answered = self._has_reported = False

    def run(self) -> None:
        try:
            while True:
                if not self._tick():
                    with contextlib.suppress(OSError):  # the Checkpointer reports a folder that fails
                        self._take_part()
        except RankEndedError:
            if self._observer.tells_death:
                last_step.tell((self._rank, self._size), self._observer.counters().step, has_died=True)
            if self._answered:
                self._quorum.tidy()

    def _tick(self) -> bool:
        """Whether the rank has gone on."""
        self._observer.sleep(TICK_SECONDS)
        is_moving = self._timeout.is_late and self._observer.is_moving()
        last, self._ticked_at = self._ticked_at, time.monotonic()
        self._timeout.tick(self._ticked_at - last, self._observer.counters(), is_moving)
        self._observer.show_stall(self._timeout.is_stalled)
        if self._timeout.idle:
            return False
        if self._has_reported:
            say(
                "the job is making progress again, so that was not a hang. Wrap slow sections in slow() to give them "
                "more time."
            )
        self._start_stall()
        return True

    def _is_overdue(self, share: float = 1.0) -> bool:
        """Longer at a step that was restarted for a hang before, or a long pause there could never be passed."""
        if not self._timeout.is_overdue(share):
            return False
        if self._timeout_factor is None:
            hangs = self._quorum.reports_near(self._timeout.counters.step) if self._restarts else 0
            self._timeout_factor = _TIMEOUT_FACTOR_AFTER_A_HANG ** min(hangs, 10)
        return self._timeout.is_overdue(share * self._timeout_factor)

    def _take_part(self) -> None:
        timeout = self._timeout
        if not timeout.is_late or timeout.idle < self._look_at:
            return
        self._look_at = timeout.idle + self._look_seconds
        if (call := self._quorum.latest()) > self._answered:
            self._answer(call)
        elif timeout.idle >= self._call_at and self._is_overdue():
            if self._has_answered and self._quorum.is_closed(call):
                self._call_at = float("inf")
            elif self._quorum.open(call + 1):
                self._answer(call + 1)
                self._diagnose(call + 1)
        elif self._is_roll_call_due() and self._quorum.open(call + 1):
            self._answer(call + 1)
            self._look_for_dead_nodes(call + 1)

    def _is_roll_call_due(self) -> bool:
        timeout = self._timeout
        is_due = self._size > 1 and timeout.still >= _ROLL_CALL_SECONDS and timeout.idle >= self._roll_call_at
        return is_due and not self._is_overdue()

    def _answer(self, call: int) -> None:
        observer, is_overdue = self._observer, self._is_overdue(_NEARLY)
        inside, is_stopped = observer.inside or {}, observer.is_stopped()
        holds_gil = is_overdue and not inside and not is_stopped
        stack = observer.forced_stack() if holds_gil else inside.get("stack", [])
        place = (self._rank, socket.gethostname(), self._timeout.counters.step, is_overdue, is_stopped, holds_gil)
        self._answered, self._has_answered = call, True
        self._call_at = self._timeout.idle * 1.1 + self._seconds_for_answers() + 1
        self._roll_call_at = self._call_at + _ROLL_CALL_SECONDS
        details = (inside.get("in_vote", False), inside.get("collectives", {}), stack, inside.get("threads", {}))
        self._quorum.answer(call, Answer(*place, *details))

    def _seconds_for_answers(self) -> float:
        """Ranks that need each other only for a snapshot go on until the next, and only then look for calls."""
        timeout, inside = self._timeout, self._observer.inside or {}
        is_in_lockstep = sum(inside.get("collectives", {}).values()) >= timeout.counters.steps_done
        run_on = 0 if is_in_lockstep or inside.get("in_vote") else timeout.counters.steps_to_vote
        return _ANSWER_SECONDS + 2 * self._look_seconds + 2 * (1 + run_on) * timeout.usual_step

    def _await_answers(self, call: int, answers: dict[int, Answer], seconds: float, if_overdue: bool = True) -> bool:
        """False as soon as this rank goes on or, with `if_overdue`, another answers that it is not overdue."""
        deadline = self._timeout.idle + seconds
        while True:
            self._quorum.collect(call, answers)
            if if_overdue and not all(each.is_overdue for each in answers.values()):
                return False
            if len(answers) == self._size or self._timeout.idle >= deadline:
                return True
            if self._tick():
                return False

    def _look_for_dead_nodes(self, call: int) -> None:
        """A silent rank is only a reason for the daemon to probe the job's nodes."""
        answers: dict[int, Answer] = {}
        seconds = self._seconds_for_answers() + _CONFIRMING_SECONDS
        if self._await_answers(call, answers, seconds, if_overdue=False) and len(answers) < self._size:
            from slurmrecover.monitor.report import suspect_dead_node

            if suspect_dead_node().is_requeued:
                say(f"{diagnose(list(answers.values()), self._size).finding}. The job is requeued.")

    def _diagnose(self, call: int) -> None:
        answers: dict[int, Answer] = {}
        if not self._await_answers(call, answers, self._seconds_for_answers()):
            self._call_at = self._timeout.idle * 1.1 + 4 * self._look_seconds
            return
        self._quorum.close(call)
        diagnosis = diagnose(list(answers.values()), self._size)
        path = self._quorum.keep_report(diagnosis.step, report(diagnosis, list(answers.values())))
        say(f"HANG: no step for {self._timeout.idle:.0f} s: {diagnosis.finding}. All stacks are in {path}")
        self._has_reported, self._call_at = True, float("inf")
        # An answer that a busy file system has held up could still show that a rank is at work.
        restarts = self._restarts and self._await_answers(call, answers, _CONFIRMING_SECONDS)
        self._report_to_daemon(diagnosis, restarts)

    def _report_to_daemon(self, diagnosis: Diagnosis, restarts: bool) -> None:
        from slurmrecover.monitor.report import report_anomaly  # which would double an idle watcher's memory

        rank = diagnosis.ranks[0] if diagnosis.ranks else None
        reply = report_anomaly("hang", diagnosis.finding, step=diagnosis.step, rank=rank, restart=restarts, waits=True)
        if reply.is_requeued:
            say("the job is requeued.")
        elif not self._restarts:
            say('the job is left running. With on_hang="restart" it would be restarted.')
        elif restarts and reply.no_restart:
            say(f"the job is not restarted: {reply.no_restart.rstrip('.')}.")


if __name__ == "__main__":
    # It gets the signals that are meant for its rank, and ends when that does.
    for name in ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "XCPU"):
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
    Watcher(json.loads(sys.argv[1])).run()
