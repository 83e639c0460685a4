"""The sandbox's simulated driver, behind a guest's NVML library and nvidia-smi. The GPUs outlast a reboot."""

import asyncio
import contextlib
import json
import pickle
import socket
from pathlib import Path

from slurmrecover.sandbox.layout import HARDWARE
from slurmrecover.sandbox.plan import INSIDE, Plan
from slurmrecover.sandbox.simulated import hardware
from slurmrecover.sandbox.simulated.driver import Driver
from slurmrecover.sandbox.simulated.faults import Fault
from slurmrecover.sandbox.simulated.kernel import HostMemory
from slurmrecover.sandbox.simulated.modules import Modules
from slurmrecover.sandbox.simulated.services import Services
from slurmrecover.sandbox.simulated.smi import Smi
from slurmrecover.system.systemd import ServiceManager

SAVED = Path("/var/lib/gpus.pickle")


async def answer(verb, arguments):
    match verb:
        case "smi" | "modprobe":
            reply = await (smi.run if verb == "smi" else modules.modprobe)(arguments)
        case "inject":
            reply = 0, driver.inject(Fault(*json.loads(arguments[0])))
        case "afflict":
            reply = 0, driver.afflict(int(arguments[0]), arguments[1])
        case "swap":
            reply = 0, driver.swap(int(arguments[0]))
        case "rewind":
            return 0, driver.kernel_log.rewind() or ""
        case _:
            return await driver.answer(verb, arguments)
    (draft := SAVED.with_suffix(".new")).write_bytes(pickle.dumps(driver.gpus))
    draft.replace(SAVED)
    return reply


async def serve(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        verb, *arguments = (await reader.readline()).decode().rstrip("\n").split("\t")
        if verb == "open":
            await driver.hold_open(arguments[0], reader, writer)
        else:
            status, values = await answer(verb, arguments)
            writer.write(f"{status} {values}".encode())


async def main():
    (memory := HostMemory(folder)).clear()
    memory.listen()
    server = await asyncio.start_unix_server(serve, HARDWARE / "driver.sock", limit=1 << 28)
    ServiceManager().tell("READY=1")
    await server.serve_forever()


node = socket.gethostname()
plan, folder = Plan(nodes=int(node[1:]), gpus=2, reset_seconds=1), INSIDE / "nodes" / node / "hardware"
hardware.lay_out(folder, node, plan.gpus_of(node), amd=False)
HARDWARE.symlink_to(Path("..", folder.relative_to("/")))
driver = Driver(node, plan)
if SAVED.exists():
    driver.gpus = pickle.loads(SAVED.read_bytes())
    for gpu in driver.gpus:
        gpu.undergo("reboot")
hardware.bring_links_up(folder, driver.gpus)
hardware.show_gpus(folder, driver.gpus)
modules = Modules(folder / "sys/module", driver)
modules.boot(with_drm=False)
smi = Smi(driver, modules, Services((), driver, None, None))
asyncio.run(main())
