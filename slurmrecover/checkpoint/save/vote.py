"""What the ranks tell each other before each snapshot, and between snapshots. It takes one exchange."""

import enum
from typing import NamedTuple

from slurmrecover.protocol.ranks import Greatest, Least

NEVER = 2**62  # as a step


class Readiness(enum.IntEnum):
    """Whether a rank can take a snapshot now. The least ready rank decides."""

    FAILED = 0
    POISONED = 1
    BUSY = 2
    UNCONFIRMED = 3  # its daemon is silent
    READY = 4


class Write(enum.IntEnum):
    """How the write of a slot stands. One that is tried again counts as under way."""

    ENDED = 0
    FAILED = 1
    UNDER_WAY = 2


class Need(enum.IntEnum):
    """What a long kernel is to pause for. The greatest need decides."""

    NOTHING = 0
    SNAPSHOT = 1
    FILE = 2
    ANSWER = 3  # to the daemon, which waits for the file


class Vote(NamedTuple):
    """One rank's view, or what all have agreed on. Each part of a job fills in its fields by name."""

    # The slots, from the `Snapshotter`.
    readiness: Least = 0
    is_judged: Least = 0  # the newest snapshot's copy has ended, and its values have been read
    is_settled: Least = 0  # earlier runs' writes have ended
    is_protected: Least = 0  # by the node's keeper
    is_torn: Greatest = 0
    is_withheld: Greatest = 0  # a keeper has refused a step as poisoned
    first_write: Greatest = 0
    second_write: Greatest = 0
    has_outage: Greatest = 0
    is_overdue: Greatest = 0  # its outage has lasted too long
    is_hook_behind: Greatest = 0  # too many checkpoints wait for `on_durable`

    # The copies that a rank holds, from the `PeerCopies`.
    has_unconfirmed_copy: Greatest = 0
    is_copy_refused: Greatest = 0

    # The values and the losses, from the `NanGuard`.
    verdict: Greatest = 0
    has_risen: Greatest = 0
    suspect_since: Least = 0  # the first step that a series of bad losses or of rising arrays may yet condemn
    condemned_since: Least = 0
    has_good_loss: Greatest = 0  # its latest was finite
    has_bad_loss: Greatest = 0
    loss_claim: Greatest = 0  # names the rank that is to report a spike, or a loss that is not finite

    # The step that a call of `save()` or `snapshot()` has named.
    lowest_step: Least = 0
    highest_step: Greatest = 0

    # When to vote next, from the `Schedule`.
    too_early: Greatest = 0
    gap: Greatest = 0  # in steps
    gap_if_skipped: Greatest = 0
    milliseconds: Greatest = 0  # that those steps are expected to take
    milliseconds_if_skipped: Greatest = 0
    steps_to_look: Greatest = 0  # after a snapshot, until its copies have probably arrived
    persist_overdue_by: Greatest = 0  # milliseconds, and negative until then

    # What the nodes' daemons ask for, from the `DaemonClient`.
    caution: Greatest = 0
    is_asked_to_stop: Greatest = 0
    has_notice: Greatest = 0
    steps_to_poll: Least = 0

    # From a `KernelLoop`.
    has_kernel_ended: Least = 0
    kernel_need: Greatest = 0

    @property
    def writes(self) -> tuple[int, int]:
        """By slot."""
        return self.first_write, self.second_write
