"""Reaches Slurm through pyslurm.

The commands still do what pyslurm lacks or would do wrongly: a requeue that spares a cancelled job, a reboot, signals
with a receipt, a user's hold (which crashes 25.11.2), the parts of arrays and heterogeneous jobs, text that is not
UTF-8, and selections for which it would load every job.
"""

import asyncio
import contextlib
import re
import sys
from importlib.util import find_spec
from typing import Any

import msgspec

from slurmrecover.config import schema
from slurmrecover.core.model.slurm import TOP_PRIORITY, JobRecord
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError, SlurmUnavailableError
from slurmrecover.slurm.hostlist import compress
from slurmrecover.slurm.programs import error_for
from slurmrecover.system.text import readable

_MAX_REPLY = 2**26
_REFUSED = object()
_ADVICE = "build it against this cluster's Slurm, 25.11 or later, or set slurm.backend to commands"


class SlurmLibrary(SlurmCommands):
    """Makes the calls that pyslurm can through a worker process."""

    def __init__(self, settings: schema.Slurm) -> None:
        super().__init__(settings)
        if find_spec("pyslurm") is None:
            raise SlurmError(f"pyslurm is not installed for {sys.executable}; {_ADVICE}.")
        self._worker: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def start(self) -> None:
        try:
            await self._call("ready")
        except SlurmUnavailableError:
            raise SlurmError(f"pyslurm does not load; {_ADVICE}.") from None

    async def stop(self) -> None:
        if (worker := self._worker) is not None:
            self._drop_worker()
            await worker.wait()

    async def _call(self, *request: object, tolerate: str | None = None) -> Any:
        try:
            value, refusal = await asyncio.wait_for(self._exchange(request), self.programs.timeout)
        except asyncio.TimeoutError:
            raise SlurmUnavailableError(f"Slurm did not answer pyslurm within {self.programs.timeout:g} s.") from None
        except (OSError, msgspec.DecodeError):
            raise SlurmUnavailableError("The pyslurm helper process has exited.") from None
        if refusal and not (tolerate and re.search(tolerate, refusal)):
            raise error_for("pyslurm", refusal)
        return _REFUSED if refusal else value

    async def _exchange(self, request: tuple[object, ...]) -> Any:
        async with self._turn:
            try:
                if self._worker is None:
                    command = (sys.executable, "-I", "-m", "slurmrecover.slurm.library_worker")
                    pipe, environment = asyncio.subprocess.PIPE, self.programs.environment
                    self._worker = await asyncio.create_subprocess_exec(
                        *command, stdin=pipe, stdout=pipe, env=environment, limit=_MAX_REPLY
                    )
                assert self._worker.stdin and self._worker.stdout
                self._worker.stdin.write(msgspec.json.encode(request) + b"\n")
                return msgspec.json.decode(await self._worker.stdout.readline())
            except BaseException:  # a request that was given up must not reach the controller later
                self._drop_worker()
                raise

    def _drop_worker(self) -> None:
        if self._worker is not None:
            with contextlib.suppress(ProcessLookupError):
                self._worker.kill()
        self._worker = None

    async def slurmd_start(self, name: str) -> float | None:
        started = await self._call("slurmd_start", name)
        return await super().slurmd_start(name) if started is None else float(started)

    async def drain(self, name: str, reason: str) -> None:
        await self._call("set_node", name, {"state": "DRAIN", "reason": reason})

    async def resume(self, name: str) -> None:
        await self._call("set_node", name, {"state": "RESUME"})

    async def set_down(self, name: str, reason: str) -> None:
        await self._call("set_node", name, {"state": "DOWN", "reason": reason})

    async def job(self, name: int | str) -> JobRecord | None:
        found = await self._call("job", int(name), tolerate="Invalid job id") if str(name).isdigit() else None
        if found is _REFUSED:
            return None
        return await super().job(name) if found is None else msgspec.convert(found, JobRecord)

    async def state_of(self, job: JobRecord) -> JobRecord | None:
        return await self.job(job.whole)

    async def tell(self, job: JobRecord, text: str) -> None:
        await self._call("order_job", job.id, "notify", text) if _is_plain(job) else await super().tell(job, text)

    async def requeue(self, job: JobRecord, only_if_running: bool) -> None:
        if only_if_running or not _is_plain(job):
            await super().requeue(job, only_if_running)
        else:
            await self._call("order_job", job.id, "requeue", tolerate="pending execution")

    async def set_admin_comment(self, job: JobRecord, text: str) -> None:
        if _is_plain(job):
            await self._call("set_job", job.id, {"admin_comment": text}, tolerate="already finished")
        else:
            await super().set_admin_comment(job, text)

    async def make_eligible(self, job: JobRecord, excluded: list[str] | None, boost: bool, admin_comment: str) -> None:
        if not _is_plain(job) or excluded == []:  # pyslurm takes an empty list for no change
            await super().make_eligible(job, excluded, boost, admin_comment)
            return
        changes: dict[str, object] = {"begin_time": "now", "admin_comment": admin_comment}
        changes |= {"excluded_nodes": compress(excluded)} if excluded else {}
        await self._call("set_job", job.id, changes | ({"priority": TOP_PRIORITY} if boost else {}))

    async def excluded(self, job: JobRecord) -> list[str]:
        return list(await self._call("excluded", job.id)) if _is_plain(job) else await super().excluded(job)

    async def reserve(self, name: str, nodes: tuple[str, ...], minutes: int, as_maintenance: bool = False) -> bool:
        if as_maintenance:
            return await super().reserve(name, nodes, minutes, as_maintenance)
        return await self._call("reserve", name, compress(nodes), minutes, tolerate="Duplicate") is not _REFUSED

    async def extend_reservation(self, name: str, minutes: int) -> None:
        await self._call("extend_reservation", name, minutes, tolerate="invalid")

    async def delete_reservation(self, name: str) -> None:
        await self._call("delete_reservation", name, tolerate="reservation is invalid")


def _is_plain(job: JobRecord) -> bool:
    return job.target.isdigit() and readable(job.admin_comment) == job.admin_comment
