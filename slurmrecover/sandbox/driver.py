"""One node's simulated GPU driver: it writes the kernel log, and answers NVML and nvidia-smi.

A request is one line of tab-separated words. The reply is a status, a space and the values.
"""

import asyncio
import contextlib
import signal
import time
from collections.abc import Sequence

from slurmrecover.sandbox import processes
from slurmrecover.sandbox.faults import advice_of, port_state_of, readdressed, xid_of
from slurmrecover.sandbox.gpu import CONTAINED, MODEL, SimulatedGpu
from slurmrecover.sandbox.kernel_ring import KernelRing
from slurmrecover.sandbox.layout import INSIDE, PORT_STATE, Plan
from slurmrecover.sandbox.requests import Inject

_SUCCESS, _INVALID, _NOT_FOUND, _TIMEOUT, _GPU_LOST = 0, 2, 6, 10, 15
_NO_INSTANCE = 0xFFFFFFFF
_SINGLE_BIT_EVENT, _DOUBLE_BIT_EVENT, _XID_EVENT = 0x1, 0x2, 0x8
_SMI_USAGE = "The simulated nvidia-smi knows: no arguments, -L, and --gpu-reset [-i GPU]."


class _EventSet:
    def __init__(self) -> None:
        self.wanted: dict[int, int] = {}
        self.queue: asyncio.Queue[str] = asyncio.Queue()


class Driver:
    def __init__(self, node: str, plan: Plan) -> None:
        self.gpus = plan.gpus_of(node)
        self._node = node
        self._hardware = INSIDE / "nodes" / node / "hardware"
        self._reset_seconds = plan.reset_seconds
        self._by_nvml_index = sorted(self.gpus, key=lambda gpu: gpu.nvml_index)
        self._clients: dict[str, _EventSet] = {}
        self._has_syslog = (self._hardware / "syslog").exists()
        self.kernel_log = KernelRing(self._hardware / "kmsg", plan.clock_lead(node))

    async def listen(self) -> None:
        self._server = await asyncio.start_unix_server(self._serve, self._hardware / "driver.sock")
        (self._hardware / "driver.sock").chmod(0o666)

    def inject(self, fault: Inject) -> float:
        """Returns the time of the first line. The processes that it hits die `linger` seconds after it."""
        gpu = next(gpu for gpu in self.gpus if fault.gpu in gpu.gres_indexes)
        on_gpu, on_instance = self._users_of(gpu.gres_indexes), self._users_of([fault.gpu])
        # Of the jobs that share a GPU, an error that is contained hits the oldest.
        oldest = min((each.job for each in on_instance), key=int, default=None)
        first_job = [each for each in on_instance if each.job == oldest]
        began, victims, number = time.time(), set(), signal.SIGKILL
        for message in fault.messages:
            xid = xid_of(message)
            instance = gpu.instance_id(fault.gpu) if xid in CONTAINED else None
            if "{pid}" in message:
                victims, number = set(first_job[:1]), signal.SIGBUS
                message = message.replace("{pid}", str(first_job[0].pid if first_job else 1))
            if state := port_state_of(message):
                (self._hardware / PORT_STATE).with_suffix(".new").write_text(state)
                (self._hardware / PORT_STATE).with_suffix(".new").replace(self._hardware / PORT_STATE)
            if fault.logged:
                self._log(readdressed(message, gpu, instance))
            if "GPU reset begin" in message:
                victims.update(on_gpu)
            if xid is None:
                continue
            if gpu.suffer(xid):
                victims.update(on_gpu if xid not in CONTAINED else on_instance if xid == 48 else first_job)
            gpu.recovery_action = advice_of(message, gpu.recovery_action)
            if fault.announced:
                self._raise_events(gpu, xid, instance)
        asyncio.get_running_loop().call_later(fault.linger, processes.kill, victims, number)
        return began

    def _users_of(self, indexes: Sequence[int]) -> list[processes.JobProcess]:
        return [process for process in processes.job_processes(self._node) if not process.gpus.isdisjoint(indexes)]

    def _log(self, message: str) -> None:
        if not self._has_syslog:
            self.kernel_log.log(message)
            return
        with (self._hardware / "syslog").open("a") as syslog:
            syslog.write(f"{time.strftime('%b %e %H:%M:%S')} {self._node} kernel: {message.replace(chr(10), '#012')}\n")

    def _raise_events(self, gpu: SimulatedGpu, xid: int, instance: int | None) -> None:
        ecc_events = {48: [(_DOUBLE_BIT_EVENT, 0)], 92: [(_SINGLE_BIT_EVENT, 0)]}
        for kind, data in [(_XID_EVENT, xid), *ecc_events.get(xid, [])]:
            for events in self._clients.values():
                if events.wanted.get(gpu.nvml_index, 0) & kind:
                    events.queue.put_nowait(f"{gpu.nvml_index} {kind} {data} {instance or _NO_INSTANCE}")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            verb, *arguments = (await reader.readline()).decode().rstrip("\n").split("\t")
            if verb == "open":
                await self._hold_open(arguments[0], reader, writer)
            else:
                status, values = await self._answer(verb, arguments)
                writer.write(f"{status} {values}".encode())
                await writer.drain()

    async def _hold_open(self, pid: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """From nvmlInit until nvmlShutdown or its exit, a process is a client, and blocks resets."""
        events = self._clients[pid] = _EventSet()
        try:
            writer.write(b"0")
            await reader.read()
        finally:
            if self._clients.get(pid) is events:
                del self._clients[pid]

    async def _answer(self, verb: str, arguments: list[str]) -> tuple[int, str]:
        match verb, arguments:
            case "smi", _:
                return await self._smi(arguments)
            case "end-job", [job]:
                processes.kill(each for each in processes.job_processes(self._node) if each.job == job)
                return _SUCCESS, ""
            case "count", []:
                return _SUCCESS, str(len(self.gpus))
            case "find", [uuid]:
                gpu = next((gpu for gpu in self.gpus if gpu.uuid == uuid), None)
                return await self._read("index", gpu) if gpu else (_NOT_FOUND, "")
            case "register", [pid, index, kinds] if pid in self._clients:
                self._clients[pid].wanted[int(index)] = int(kinds)
                return _SUCCESS, ""
            case "wait", [pid, milliseconds] if pid in self._clients:
                try:
                    return _SUCCESS, await asyncio.wait_for(self._clients[pid].queue.get(), int(milliseconds) / 1000)
                except asyncio.TimeoutError:
                    return _TIMEOUT, ""
            case _, [index] if index.isdigit() and int(index) < len(self.gpus):
                return await self._read(verb, self._by_nvml_index[int(index)])
        return _INVALID, ""

    async def _read(self, what: str, gpu: SimulatedGpu) -> tuple[int, str]:
        gpu.stuck_calls += gpu.hung
        while gpu.hung:
            await asyncio.sleep(0.1)
        if gpu.lost:
            return _GPU_LOST, ""
        values = {
            "present": "",
            "name": MODEL,
            "uuid": gpu.uuid,
            "minor": gpu.minor,
            "index": gpu.nvml_index,
            "sram": f"{gpu.sram_worn_out:d}",
            "advice": gpu.recovery_action,
            "peer": next((each.pci for each in self.gpus if each.pair == gpu.pair and each is not gpu), ""),
            "rows": f"0 {gpu.remapped_rows} {gpu.remap_pending:d} {gpu.remap_failed:d}",
            "ecc": f"{gpu.corrected_errors} {gpu.uncorrected_errors}",
        }
        return (_SUCCESS, str(values[what])) if what in values else (_INVALID, "")

    async def _smi(self, arguments: list[str]) -> tuple[int, str]:
        match arguments:
            case [] | ["-L"]:
                listed = [gpu for gpu in self._by_nvml_index if not gpu.lost]
                return 0, "".join(f"GPU {gpu.nvml_index}: {MODEL} (UUID: {gpu.uuid})\n" for gpu in listed)
            case ["--gpu-reset" | "-r"]:
                return await self._reset(self.gpus)
            case ["--gpu-reset" | "-r", "-i", name] | ["-i", name, "--gpu-reset" | "-r"]:
                named = [gpu for gpu in self.gpus if name in (gpu.uuid, str(gpu.nvml_index), f"{gpu.pci}.0")]
                return await self._reset(named) if named else (6, "No devices were found\n")
        return 2, _SMI_USAGE + "\n"

    async def _reset(self, gpus: list[SimulatedGpu]) -> tuple[int, str]:
        for gpu in gpus:
            if gpu.lost:
                return 15, f"Unable to determine the device handle for GPU {gpu.pci}.0: GPU is lost.\n"
            if self._clients or self._users_of(gpu.gres_indexes):
                return 255, f"GPU {gpu.pci}.0: In use by another client\n"
        await asyncio.sleep(self._reset_seconds)
        for gpu in gpus:
            gpu.reset()
        return 0, "".join(f"GPU {gpu.pci}.0 was successfully reset.\n" for gpu in gpus)
