"""Turns what the kernel log and NVML report into the core's faults."""

import asyncio
import time
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from slurmrecover import wire
from slurmrecover.config import Config
from slurmrecover.core.faults import Fault, Gpu
from slurmrecover.node.kernel_log import KernelLog
from slurmrecover.node.nvml import Nvml
from slurmrecover.node.probe_messages import GpuEvent
from slurmrecover.rules import nvidia
from slurmrecover.text import printable

_log = structlog.get_logger()


class Sources:
    def __init__(self, config: Config, gpus: tuple[Gpu, ...]) -> None:
        self.nvml = Nvml(self._on_nvml_event, config.gpus.read_timeout)
        self._addresses = {gpu.uuid: gpu.pci for gpu in gpus}
        self._path = config.paths.kernel_log
        self._kernel_log: KernelLog | None = None
        self._kernel_log_problem = "starting"
        self._deliver: Callable[[Fault, int | None], None]

    def start(self, cursor: int, deliver: Callable[[Fault, int | None], None]) -> None:
        """`deliver` gets each fault, and with one from the kernel log the cursor behind it."""
        self._deliver = deliver
        nvidia.catalogue()  # now, rather than on the first fault's time
        try:
            self._kernel_log = KernelLog(self._path, cursor)
            asyncio.get_running_loop().add_reader(self._kernel_log.descriptor, self.catch_up)
        except OSError as error:
            self._lose_kernel_log(error)
        self.catch_up()

    def catch_up(self) -> None:
        """Call before any answer that depends on there having been no fault so far."""
        if (log := self._kernel_log) is None:
            return
        try:
            for record in log.read():
                if fault := nvidia.parse_message(record.text):
                    self._deliver(_stamped(fault, "kernel log", record.at), log.cursor)
        except (OSError, EOFError) as error:
            asyncio.get_running_loop().remove_reader(log.descriptor)
            self._lose_kernel_log(error)

    def status(self) -> list[wire.Source]:
        log, detail = self._kernel_log, self._kernel_log_problem
        if log:
            detail = self._path + (f", overrun {log.overruns} times" if log.overruns else "")
        return [
            wire.Source("kernel log", log is not None, detail),
            wire.Source("NVML", self.nvml.watching, self.nvml.condition),
        ]

    def _lose_kernel_log(self, error: Exception) -> None:
        self._kernel_log = None
        self._kernel_log_problem = f"{self._path} cannot be read: {getattr(error, 'strerror', error)}"
        _log.error(f"{self._kernel_log_problem}; only NVML is watched.")

    def _on_nvml_event(self, event: GpuEvent) -> None:
        self.catch_up()  # the log's line for the same fault says more
        if pci := self._addresses.get(event.uuid):
            is_xid = event.kind == "xid"
            fault = (
                nvidia.xid_fault(event.code, pci) if is_xid else nvidia.ecc_fault(event.kind == "corrected-ecc", pci)
            )
            self._deliver(_stamped(fault, "NVML", event.at), None)


def _stamped(fault: Fault, source: str, at: float) -> Fault:
    return replace(fault, line=printable(fault.line), source=source, at=at, wall=time.time() - time.monotonic() + at)
