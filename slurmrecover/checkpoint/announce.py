"""What the job says of its start, its protection and its values. Every rank makes the calls, and one speaks."""

import math
import socket
import time
from functools import partial

from slurmrecover.checkpoint.runtime.collectives import Ranks
from slurmrecover.checkpoint.runtime.keeper_client import KeeperClient
from slurmrecover.checkpoint.save.nan_guard import NanGuard
from slurmrecover.checkpoint.save.vote import Vote
from slurmrecover.checkpoint.state.stateful import never_saved
from slurmrecover.monitor.losses import LOSSES_TO_DISTRUST, Losses
from slurmrecover.monitor.report import report_anomaly
from slurmrecover.protocol import client
from slurmrecover.system.text import say, warn

_FULL_PROTECTION = "snapshots survive a crash, a GPU fault and the end of the job"
_COPIES = "Each snapshot gets a copy on another node"
_NO_COPIES = "A dead node loses all work since the last checkpoint on disk"
_MAX_DIVERGENCES_TOLD = 5  # for each is a call to Slurm's controller too


class Announcer:
    """Writes the job's lines to its output, each from one rank and at most once."""

    def __init__(self, ranks: Ranks) -> None:
        self.is_protected = True
        self._ranks = ranks
        self._has_copies = False  # as far as the job has been told
        self._warnings: set[str] = set()
        self._has_diverged = self._has_told_of_rise = False
        self._divergences = 0

    def say(self, text: str) -> None:
        if self._ranks.rank == 0:
            say(text)

    def warn_once(self, text: str) -> None:
        """Warns on rank 0, once for each text. It is no collective."""
        if self._ranks.rank == 0 and text not in self._warnings:
            self._warnings.add(text)
            warn(text)

    def start(self, keeper: KeeperClient, start: str, why_no_copies: str | None) -> None:
        """The job's first line. The protection is that of the weakest rank. None is for a job without peers."""
        ranks, protection, reason = self._ranks, _FULL_PROTECTION, keeper.fallback_reason
        never_saved.clear()  # of an earlier loop's
        [alone] = ranks.total([bool(reason)])
        if alone:
            where = f" for rank {ranks.rank} on {socket.gethostname()}" if alone < ranks.size else ""
            where += f" and {alone - 1} more" if 1 < alone < ranks.size else ""
            _, why = ranks.first(reason and reason + where) or (0, "")
            protection = f"snapshots survive only a crash of this process, because {why}"
        self.is_protected, self._has_diverged, self._has_copies = not alone, False, why_no_copies == ""
        copies = f" {_NO_COPIES}: {why_no_copies}." if why_no_copies else f" {_COPIES}." * self._has_copies
        self.say(f"{start}; {protection}.{copies}")
        if keeper.no_restart:
            self.warn_once(f"this job will not be restarted after a fault, because {keeper.no_restart}; ask your admin")

    def note_copies(self, problem: str) -> None:
        """The first line went by an estimate."""
        if problem and self._has_copies:
            self.warn_once(f"{problem}. {_NO_COPIES}")
        elif not (problem or self._has_copies):
            self.say(f"there is enough memory after all. {_COPIES}.")
        self._has_copies = not problem

    def note_vote(self, guard: NanGuard, vote: Vote) -> None:
        is_protected = bool(vote.is_protected)
        if is_protected and not self.is_protected:
            self.say(f"every rank has now reached its node's daemon, so {_FULL_PROTECTION}.")
        elif self.is_protected and not is_protected:
            self.warn_once("a rank cannot reach its node's daemon, so for now snapshots survive only a crash")
        self.is_protected = is_protected
        if vote.loss_claim:
            self._report_loss(guard.losses, self._ranks.identity.read_claim(vote.loss_claim)[1])

    def note_verdict(self, guard: NanGuard, step: int, has_diverged: bool, has_risen: bool) -> None:
        if has_diverged == self._has_diverged:
            if has_risen and not has_diverged and not self._has_told_of_rise:
                self._has_told_of_rise = True
                found, _ = self._first_finding(guard.finding.text)
                self.say(
                    f"after step {step}, {found}. That looks intended, so snapshots continue; "
                    "the last finite checkpoint is kept too, unless its key is in allow_nan."
                )
            return
        self._has_diverged = has_diverged
        self._divergences += has_diverged
        if self._divergences > _MAX_DIVERGENCES_TOLD:
            return
        if not has_diverged:
            self.say(f"the run has recovered, so a restart resumes after step {step} or later.")
            return
        cause = f"the last {LOSSES_TO_DISTRUST} losses were not finite" if guard.losses.is_broken else ""
        in_values = guard.finding.has_culprits
        found, in_values = self._first_finding(guard.finding.text if in_values else cause, in_values)
        if self._ranks.rank == 0:
            fix = " If such values are expected, add its key to allow_nan" if in_values else ""
            warn(f"the run has diverged: after step {step}, {found}. A restart resumes from before that.{fix}")
            report_anomaly("loss-not-finite", f"the run diverged: {found}", step=step, rank=0)

    def note_last_verdict(self, guard: NanGuard, step: int) -> None:
        """When the job closes, and there is no vote to bring it to rank 0."""
        if guard.finding.has_culprits and not self._has_diverged:
            warn(f"the run has diverged: after step {step}, {guard.finding.text}. A restart resumes from before that")

    def _first_finding(self, text: str, in_values: bool = True) -> tuple[str, bool]:
        """That of the lowest rank that has one, and whether it was made in the state's values or in the losses."""
        rank, (text, in_values) = self._ranks.first(text and (text, in_values)) or (
            0,
            ("its values are not finite", True),
        )
        return f"{text} on rank {rank}" if self._ranks.size > 1 else text, in_values

    def _report_loss(self, losses: Losses, rank: int) -> None:
        """That rank reports it. One rank of each other node has its daemon look for a fault at that time."""
        event, losses.event = losses.event, None
        if not (event and rank == self._ranks.rank):
            if client.is_first_rank_here():
                report_anomaly("loss-spike", "", leads=False)
            return
        report = partial(report_anomaly, step=event.step, rank=rank, seconds_ago=time.monotonic() - event.at)
        text = f"the loss of rank {rank} was {event.loss:.4g} in step {event.step}"
        if math.isfinite(event.loss):
            report("loss-spike", f"{text}, up from about {event.usual:.4g}")
        else:
            warn(f"{text}; snapshots remain valid while the weights stay finite")
            report("loss-not-finite", text)
