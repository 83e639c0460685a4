"""One node's simulated GPU driver: it suffers faults, writes the kernel log, and answers NVML."""

import asyncio
import signal
import time
from collections.abc import Sequence

from slurmrecover.sandbox import processes
from slurmrecover.sandbox.plan import INSIDE, Plan
from slurmrecover.sandbox.simulated import hardware, ranks
from slurmrecover.sandbox.simulated.fabric import Fabric
from slurmrecover.sandbox.simulated.faults import Fault, advice_of, port_state_of, readdressed, takes_link_down, xid_of
from slurmrecover.sandbox.simulated.gpu import CONTAINED, LANES, VBIOS, SimulatedGpu
from slurmrecover.sandbox.simulated.kernel import KernelRing

_SUCCESS, _INVALID, _NOT_FOUND, _NOT_LOADED, _TIMEOUT, GPU_LOST, _UNKNOWN = 0, 2, 6, 9, 10, 15, 999
_NO_INSTANCE = 0xFFFFFFFF
_SINGLE_BIT_EVENT, _DOUBLE_BIT_EVENT, _XID_EVENT = 0x1, 0x2, 0x8
_HARDWARE_HEAT = 0x8 | 0x40  # reasons for a clock
_SLOWDOWN_TEMPERATURE = 89
_USE_SECONDS = 0.5
_ARCHITECTURES = {"volta": 5, "ampere": 7, "hopper": 9, "blackwell": 10}
_DRAIN_P2P, _RESET = 3, 1


class _EventSet:
    """The events that one NVML client has registered for, by NVML index, and those that wait for it."""

    def __init__(self) -> None:
        self.wanted: dict[int, int] = {}
        self.queue: asyncio.Queue[str] = asyncio.Queue()


class Driver:
    """Holds a node's GPUs and NVML clients, applies faults to them, and answers the stand-in NVML library."""

    def __init__(self, node: str, plan: Plan) -> None:
        self.gpus = plan.gpus_of(node)
        self.loaded = False
        self.reset_seconds = plan.reset_seconds
        self.server = plan.kind
        self.fabric = Fabric(plan.kind, plan.reset_seconds)
        self.is_wedged = False
        self._fabric_blocks = "fabric" in plan.holders
        self._node = node
        self.folder = INSIDE / "nodes" / node / "hardware"
        self._clients: dict[str, _EventSet] = {}
        self._used: tuple[float, list[processes.JobProcess]] = (0.0, [])
        self._has_syslog = (self.folder / "syslog").exists()
        self.kernel_log = KernelRing(self.folder / "kmsg", plan.clock_lead(node))

    @property
    def by_nvml_index(self) -> list[SimulatedGpu]:
        return sorted(self.gpus, key=lambda gpu: gpu.nvml_index)

    def peer_of(self, gpu: SimulatedGpu) -> SimulatedGpu | None:
        return next((each for each in self.gpus if each.pair == gpu.pair and each is not gpu), None)

    def holders_of(self, gpu: SimulatedGpu) -> set[int]:
        return processes.holding(hardware.device_file(self.folder, gpu))

    def is_in_use(self, gpu: SimulatedGpu) -> bool:
        return bool(self._clients or self._users_of(gpu.gres_indexes) or self.holders_of(gpu))

    def blocks_reset(self, gpu: SimulatedGpu) -> bool:
        """The fabric's service lets go of a GPU when the driver asks it to."""
        holders = self.holders_of(gpu) - (set() if self._fabric_blocks else {self.fabric.pid})
        return bool(self._clients or self._users_of(gpu.gres_indexes) or holders)

    def reset_group(self, gpu: SimulatedGpu) -> list[SimulatedGpu]:
        """Those that can only be reset with it."""
        if gpu.generation == "volta":
            return [each for each in self.gpus if each.pair == gpu.pair]
        return self.gpus if gpu.generation == "ampere" and self.server and not self.fabric.pid else []

    def end_all_work(self) -> None:
        processes.kill(self._users_of([index for gpu in self.gpus for index in gpu.gres_indexes]))

    async def take_lock(self) -> None:
        while self.is_wedged:
            await asyncio.sleep(0.1)

    def swap(self, gres_index: int) -> None:
        old = self._gpu_at(gres_index)
        old.hung, old.lost = False, True  # for the calls that still wait for it
        self.gpus[old.place] = old.replacement()

    def inject(self, fault: Fault) -> float:
        """Returns the time of the first line. The processes that it hits die `linger` seconds after it."""
        gpu = self._gpu_at(fault.gpu)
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
                hardware.set_port_state(self.folder, state)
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
        if any(map(takes_link_down, fault.messages)):
            gpu.lose_link(fault.cure)
        elif any(map(xid_of, fault.messages)):
            gpu.need(fault.cure)
        if gpu.lost:
            hardware.show_presence(self.folder, gpu)
        if (self.server or fault.hangs) and number == signal.SIGKILL:
            asyncio.get_running_loop().call_later(fault.linger, ranks.hit, victims, gpu.gres_indexes, fault.hangs)
        else:
            asyncio.get_running_loop().call_later(fault.linger, processes.kill, victims, number)
        return began

    def afflict(self, gres_index: int, ailment: str) -> None:
        gpu = self._gpu_at(gres_index)
        gpu.overheated |= ailment == "overheating"
        gpu.out_of_rows |= ailment == "spare-rows-out"
        gpu.vbios = "96.00.30.00.01" if ailment == "firmware-drift" else gpu.vbios
        gpu.lanes = LANES // 4 if ailment == "narrow-pcie" else gpu.lanes
        gpu.has_corrupt_inforom |= ailment == "corrupt-inforom"
        gpu.will_not_register |= ailment == "stuck-fabric"
        if ailment == "wedged-driver":
            self.is_wedged = True
            hardware.wedge_pages(self.folder)
        if ailment == "mended":
            gpu.has_corrupt_inforom = gpu.will_not_register = gpu.is_unregistered = False
            gpu.overheated, gpu.vbios, gpu.lanes = False, VBIOS, LANES
        if ailment in ("lost-rail", "mended"):
            state = hardware.PORT_ACTIVE if ailment == "mended" else hardware.PORT_DOWN
            hardware.set_port_state(self.folder, state, gpu.pair)
        hardware.show_lanes(self.folder, gpu)

    def _process_count(self, gpu: SimulatedGpu) -> int:
        if time.monotonic() - self._used[0] > _USE_SECONDS:
            self._used = time.monotonic(), list(processes.job_processes(self._node))
        return sum(not process.working_gpus.isdisjoint(gpu.gres_indexes) for process in self._used[1])

    def _gpu_at(self, gres_index: int) -> SimulatedGpu:
        return next(gpu for gpu in self.gpus if gres_index in gpu.gres_indexes)

    def _users_of(self, indexes: Sequence[int]) -> list[processes.JobProcess]:
        return [process for process in processes.job_processes(self._node) if not process.gpus.isdisjoint(indexes)]

    def _log(self, message: str) -> None:
        if not self._has_syslog:
            self.kernel_log.log(message)
            return
        with (self.folder / "syslog").open("a") as syslog:
            syslog.write(f"{time.strftime('%b %e %H:%M:%S')} {self._node} kernel: {message.replace(chr(10), '#012')}\n")

    def _raise_events(self, gpu: SimulatedGpu, xid: int, instance: int | None) -> None:
        ecc_events = {48: [(_DOUBLE_BIT_EVENT, 0)], 92: [(_SINGLE_BIT_EVENT, 0)]}
        for kind, data in [(_XID_EVENT, xid), *ecc_events.get(xid, [])]:
            for events in self._clients.values():
                if events.wanted.get(gpu.nvml_index, 0) & kind:
                    events.queue.put_nowait(f"{gpu.nvml_index} {kind} {data} {instance or _NO_INSTANCE}")

    async def hold_open(self, pid: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """From nvmlInit until nvmlShutdown or its exit, a process is a client, and blocks resets."""
        await self.take_lock()
        if not self.loaded:
            writer.write(str(_NOT_LOADED).encode())
            return
        events = self._clients[pid] = _EventSet()
        try:
            writer.write(b"0")
            await reader.read()
        finally:
            if self._clients.get(pid) is events:
                del self._clients[pid]

    async def answer(self, verb: str, arguments: list[str]) -> tuple[int, str]:
        match verb, arguments:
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
                return await self._read(verb, self.by_nvml_index[int(index)])
        return _INVALID, ""

    async def _read(self, what: str, gpu: SimulatedGpu) -> tuple[int, str]:
        gpu.stuck_calls += gpu.hung
        await self.take_lock()
        while gpu.hung:
            await asyncio.sleep(0.1)
        if gpu.lost:
            return _UNKNOWN if self.server else GPU_LOST, ""
        if what == "advice" and gpu.recovery_action == _DRAIN_P2P and not self._users_of(gpu.gres_indexes):
            gpu.recovery_action = 0 if gpu.cure == "reset" and not gpu.remap_pending else _RESET
        peer = self.peer_of(gpu)
        far_end = (
            {"pcie": hardware.SWITCH}.get(self.server.switches, "ffff:ff:ff") if self.server else peer and peer.pci
        )
        users = self._process_count(gpu) if what in ("power", "use", "memory", "processes") else 0
        values = {
            "present": "",
            "name": gpu.model,
            "architecture": _ARCHITECTURES[gpu.generation],
            "serial": gpu.serial,
            "vbios": gpu.vbios,
            "part": "692-2G520-0200-000",
            "uuid": gpu.uuid,
            "minor": gpu.minor,
            "index": gpu.nvml_index,
            "clock": 345 if gpu.overheated else 1755,
            "default": 1755,
            "top": 1980,
            "heat": _SLOWDOWN_TEMPERATURE + 3 if gpu.overheated else 50 + gpu.place,
            "limit": _SLOWDOWN_TEMPERATURE,
            "reasons": _HARDWARE_HEAT * gpu.overheated,
            "power": 610_000 if users else 72_000,
            "use": 97 * bool(users),
            "memory": 20_000 * users,
            "processes": users,
            "banks": f"{gpu.out_of_rows:d}",
            "replays": 0,
            "sram": f"{gpu.sram_worn_out:d}",
            "advice": gpu.recovery_action,
            "peer": far_end or "",
            "fabric": self.fabric.state(gpu),
            "link": f"{not gpu.link_down:d}",
            "rows": f"0 {gpu.remapped_rows} {gpu.remap_pending:d} {gpu.remap_failed:d}",
            "ecc": f"{gpu.corrected_errors} {gpu.uncorrected_errors}",
        }
        return (_SUCCESS, str(values[what])) if what in values else (_INVALID, "")
