"""What the actions work with."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from slurmrecover.config.loader import Settings
from slurmrecover.config.schema import Config, Mode
from slurmrecover.core.model.actions import Result
from slurmrecover.core.model.faults import Gpu, Rung
from slurmrecover.core.model.job_history import Interruption, with_entry
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.slurm import JobRecord, OutputFiles
from slurmrecover.core.model.state import NodeState
from slurmrecover.daemon.gate import Gate
from slurmrecover.daemon.waiting import Notifier
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.task_exits import BadExit


class Host(Protocol):
    """The node itself. What fails raises GpuError or SlurmRecoverError."""

    async def read(self, gpu: Gpu) -> Reading:
        """Also checks that the driver still has this GPU in its place."""

    async def peek(self, gpu: Gpu) -> Reading | None:
        """Leaves the comparison with the next poll alone."""

    async def is_dead(self, gpu: Gpu, is_uncontained: bool) -> bool:
        """Whether the driver itself says that no job can use it, or confirms the uncontained error in the log."""

    def jobs_with_steps(self) -> set[int]: ...

    def childless_step_daemons(self, job: int) -> dict[int, str]: ...

    def kill_step_daemon(self, job: int, pid: int) -> bool: ...

    def last_reading(self, gpu: Gpu) -> Reading | None:
        """Without asking the driver, and with the most NVLinks that it was ever seen to have."""

    def reset_peers(self, gpu: Gpu) -> tuple[str, ...]: ...

    def undisturbed(self) -> AbstractAsyncContextManager[None]:
        """One repair at a time, with our own hold on the GPUs released."""

    async def reset(self, gpus: Sequence[Gpu], receipt: Path) -> bool:
        """False if the receipt shows it done. Raises GpuHeldError rather than act under a live process."""

    async def reload_driver(self, gpus: Sequence[Gpu], receipt: Path) -> bool:
        """As `reset`."""

    async def obstacles(self, rung: Rung, gpus: Sequence[Gpu]) -> frozenset[int]:
        """The processes that would block it."""

    async def restore_holders(self) -> None: ...

    async def diagnose(self, gpus: Sequence[Gpu]) -> str:
        """What DCGM says, where it is the check. Raises GpuError for a GPU that fails it."""

    async def run_check(self, gpus: Sequence[Gpu]) -> None: ...

    async def failed_check(self, gpus: Sequence[Gpu], of_node: bool) -> str:
        """The first failure on the checklist, of these GPUs and perhaps of the rest of the node."""

    async def await_links(self, ports: Sequence[str]) -> None: ...

    async def take_offline(self, page: int) -> bool: ...

    async def poison(self, job: int, since: float) -> Result: ...

    async def flush(self, job: int, poisoned_since: float | None) -> None: ...

    async def bad_exits(self, files: OutputFiles, node: str) -> list[BadExit]:
        """What srun has lately written there about that node's tasks."""

    async def last_output(self, files: OutputFiles) -> bytes:
        """The end of what the latest run has written."""

    async def handle_output(
        self, deed: Literal["keep", "settle"], files: OutputFiles, run: int, notice: str
    ) -> None: ...


@dataclass(frozen=True)
class Context:
    """The node, Slurm and the core's current state, for every action."""

    node: str
    settings: Settings
    slurm: SlurmCommands
    host: Host
    gate: Gate
    changed: Notifier
    state: Callable[[], NodeState]
    make_durable: Callable[[], bool]  # whether the journal would now survive a power cut

    @property
    def config(self) -> Config:
        return self.settings.now

    def may_finish(self, is_asked: bool) -> bool:
        """What a recovery has begun, which a pause does not forbid."""
        return (is_asked or self.config.mode is not Mode.OBSERVE) and self.config.actions.requeue

    async def write_history(self, job: JobRecord, entry: Interruption) -> None:
        """The comment is rewritten whole, so `job` must be from a fresh look."""
        await self.slurm.set_admin_comment(job, with_entry(job.admin_comment, entry))

    def receipt(self, name: str) -> Path:
        return Path(self.config.paths.run, "receipts", name)
