"""One run's snapshots. The rule: never overwrite the newest clean step that all ranks have."""

import threading
import time
from collections.abc import Callable, Sequence

from slurmrecover.checkpoint.folder import Folder, Snapshot
from slurmrecover.checkpoint.image import ImageWriter
from slurmrecover.checkpoint.link import KeeperLink
from slurmrecover.checkpoint.ranks import Ranks
from slurmrecover.checkpoint.restore import from_first_rank, say, together
from slurmrecover.checkpoint.slots import Slot
from slurmrecover.errors import CheckpointError
from slurmrecover.keeper.files import opened_folder

_POISONED, _BUSY, _READY = range(3)


class Attempt:
    def __init__(self, folder: Folder, parent: Snapshot | None, ranks: Ranks, link: KeeperLink, keep: int) -> None:
        self.poisoned = False
        self.last_step: int | None = None
        self._folder, self._ranks, self._link, self._keep = folder, ranks, link, keep
        self._slots = (Slot(), Slot())
        self._newest = 1
        self._unpruned = False
        self._newest_is_durable = False
        self._pruner = threading.Thread()
        number, _ = from_first_rank(ranks, folder, lambda: (folder.begin_attempt(parent), 0))
        together(ranks, folder, lambda: self._attach(number))

    def _attach(self, number: int) -> None:
        with opened_folder(str(self._folder.attempt_path(number))) as folder:
            self._link.attach(self._ranks.rank, self._ranks.size, [folder, *(slot.descriptor for slot in self._slots)])

    def agree(self, wait: bool, proposals: Sequence[int] = ()) -> tuple[bool, list[int]]:
        """Whether every rank may give up its older slot, and the largest of each proposal.

        A rank gets here only after its last copy, so agreeing also shows that all have the newer slot.
        """
        votes = [self._readiness(wait), not self._link.writing, *(-value for value in proposals)]
        readiness, all_written, *agreed = self._ranks.minimum(votes)
        if readiness == _POISONED and not self.poisoned:
            self.poisoned = True
            if self._ranks.rank == 0:
                say("WARNING: a GPU fault has made this job's state suspect, so no more snapshots are taken.")
        if all_written and readiness != _POISONED:
            self._prune()
        return readiness == _READY, [-value for value in agreed]

    def _readiness(self, wait: bool) -> int:
        older = 1 - self._newest
        whole = self._link.collect(wait=wait and older in self._link.writing)
        if wait:
            time.sleep(max(0.0, self._seconds_until_trusted()))
        ready = self._seconds_until_trusted() <= 0 and older not in self._link.writing
        if self.poisoned or not whole or self._link.is_poisoned():
            return _POISONED
        return _READY if ready else _BUSY

    def _seconds_until_trusted(self) -> float:
        """Until it is older than the margin, a fault could still taint the newer slot."""
        newest, older = self._slots[self._newest].stamp, self._slots[1 - self._newest].stamp
        return newest.taken_at + self._link.poison_margin - time.monotonic() if newest and older else 0.0

    def copy(self, step: int, make_image: Callable[[], ImageWriter]) -> None:
        """Only after `agree` has said yes."""
        self._slots[1 - self._newest].fill(step, make_image())
        self._newest, self.last_step, self._newest_is_durable = 1 - self._newest, step, False

    def persist(self) -> None:
        self._link.start_write(self._newest)
        self._unpruned = True

    def wait(self) -> None:
        wrote_newest = self._newest in self._link.writing
        whole = together(self._ranks, self._folder, lambda: self._link.collect(wait=True))
        if not self._ranks.minimum([whole])[0]:
            self.poisoned = True
            raise suspect_state_error()
        self._newest_is_durable |= wrote_newest
        self._prune()

    def _prune(self) -> None:
        if self._unpruned and self._ranks.rank == 0 and not self._pruner.is_alive():
            self._unpruned = False
            self._pruner = threading.Thread(target=self._folder.prune, args=(self._keep,))
            self._pruner.start()

    def close(self) -> None:
        """Needs no other rank, since they may be dead."""
        try:
            if self._newest_is_durable:
                time.sleep(max(0.0, self._seconds_until_trusted()))
                if not self._link.is_poisoned():
                    self._slots[1 - self._newest].invalidate()  # not worth writing any more
            self._link.flush()
        finally:
            for slot in self._slots:
                slot.close()
            if self._pruner.is_alive():
                self._pruner.join()


def suspect_state_error() -> CheckpointError:
    return CheckpointError(
        "A GPU fault has made this job's state suspect, so it is not saved; run the job again to resume from before."
    )
