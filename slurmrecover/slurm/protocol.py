"""What slurmrecover needs from Slurm, whichever way it is reached."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from slurmrecover.core.jobs import Allocation, Capacity, JobRecord, NodeRecord
from slurmrecover.errors import SlurmRecoverError

TOP_PRIORITY = 4294967293


class SlurmError(SlurmRecoverError):
    """Slurm refused."""


class SlurmUnavailableError(SlurmError):
    """The controller did not answer, so the request may or may not have taken effect."""


class Slurm(Protocol):
    async def node(self, name: str) -> NodeRecord: ...

    async def drain(self, name: str, reason: str) -> None: ...

    async def resume(self, name: str) -> None: ...

    async def capacity(self, partition: str) -> list[Capacity]: ...

    async def job(self, name: int | str) -> JobRecord | None:
        """By id, or as ARRAY_TASK. None if the controller has forgotten it."""

    async def archived_admin_comment(self, name: str) -> str | None:
        """From accounting, where the site has it."""

    async def jobs_on(self, node: str) -> list[JobRecord]:
        """Those that hold resources there, COMPLETING ones too."""

    async def allocation(self, job: JobRecord, node: str) -> Allocation | None: ...

    async def steps(self, job: JobRecord) -> tuple[str, ...]:
        """The running steps from srun."""

    async def local_pids(self, job: JobRecord, node: str) -> list[int]: ...

    async def signal(self, job: JobRecord, name: str, batch_shell: bool) -> None: ...

    async def kill_steps(self, steps: tuple[str, ...]) -> None: ...

    async def requeue(self, job: JobRecord, only_if_running: bool) -> None:
        """With `only_if_running`, a job that has just been cancelled stays cancelled, without an error."""

    async def set_admin_comment(self, job: JobRecord, text: str) -> None:
        """Has no effect on a job that has ended: Slurm closes its record."""

    async def make_eligible(self, job: JobRecord, excluded: list[str] | None, boost: bool, admin_comment: str) -> None:
        """Lifts the two minutes' hold that Slurm puts on a requeued job."""

    async def set_excluded(self, job: JobRecord, excluded: list[str]) -> None: ...

    async def restore_priority(self, job: JobRecord, nice: int) -> None: ...

    async def create_fence(self, name: str, nodes: tuple[str, ...], minutes: int) -> bool:
        """False if one of that name exists."""

    async def extend_fence(self, name: str, minutes: int) -> None: ...

    async def delete_fence(self, name: str) -> None: ...

    def nudge(self, partition: str) -> AbstractAsyncContextManager[None]:
        """Tries to have the scheduler run as soon as the block ends."""
