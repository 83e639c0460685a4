"""Asks the BMC, through ipmitool, for its version, its sensors and the end of its event log."""

import asyncio
import os
import re
import shlex
from collections.abc import Sequence

from slurmrecover.config.schema import Config
from slurmrecover.core.model.samples import Bmc, BmcEvent, Sensor
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.system import subprocesses
from slurmrecover.system.text import printable

_DEVICES = ("ipmi0", "ipmi/0", "ipmidev/0")
_EVENTS = 50
_MAX_SENSORS = 512
_STATES = {"ok": "ok", "nc": "nc", "lnc": "nc", "unc": "nc", "cr": "cr", "lcr": "cr", "ucr": "cr"}
_STATES |= dict.fromkeys(("nr", "lnr", "unr"), "nr")
# ipmitool calls every discrete sensor ok, and names the states that it is in.
_BROKEN = re.compile(r"(?<!Predictive )Failure detected|AC lost|Redundancy Lost|Drive Fault|Thermal Trip|IERR")
_ERROR = re.compile(
    r"fail|fault|error|(?<!non-)critical|non-recoverable|uncorrectable|\blost\b|thermal trip|ierr|overheat",
    re.IGNORECASE,
)


async def read(config: Config) -> Bmc:
    """Never raises. The first command that fails ends the look."""
    if not config.health.ipmitool and not any(os.path.exists(f"{config.paths.devices}/{name}") for name in _DEVICES):
        return Bmc(problem="the node has no IPMI device")
    tool, timeout = shlex.split(config.health.ipmitool or "ipmitool"), config.health.ipmi_timeout
    version = sensors = None
    try:
        version = _parse_version(await _run(tool, "mc info", timeout))
        sensors = parse_sensors(await _run(tool, "sdr elist", timeout))
        return Bmc(version, sensors, parse_events(await _run(tool, f"sel elist last {_EVENTS}", timeout)))
    except SlurmRecoverError as error:
        return Bmc(version, sensors, problem=str(error))


async def _run(tool: Sequence[str], words: str, timeout: float) -> str:
    try:
        done = await subprocesses.run([*tool, *words.split()], timeout, os.environ | {"LC_ALL": "C"})
    except asyncio.TimeoutError:
        raise SlurmRecoverError(f"ipmitool {words} did not finish within {timeout:g} s") from None
    except OSError as error:
        raise SlurmRecoverError(f"ipmitool cannot be run ({error.strerror}); install it") from None
    if done.status != 0:
        raise SlurmRecoverError(
            f"ipmitool {words} failed: {printable(done.errors.strip().rpartition(chr(10))[2], 200)}"
        )
    return done.output


def _rows(output: str) -> list[list[str]]:
    return [[printable(cell.strip(), 120) for cell in line.split("|")] for line in output.split("\n")]


def _parse_version(output: str) -> str | None:
    found = re.search(r"^Firmware Revision *: *(\S+)", output, re.MULTILINE)
    return printable(found[1], 40) if found else None


def parse_sensors(output: str) -> tuple[Sensor, ...]:
    """Those without a reading are left out."""
    rows = (row for row in _rows(output) if len(row) == 5 and row[2] in _STATES)
    sensors = (
        Sensor(name, "cr" if _BROKEN.search(value) else _STATES[state], value) for name, _, state, _, value in rows
    )
    return tuple(sensors)[:_MAX_SENSORS]


def parse_events(output: str) -> tuple[BmcEvent, ...]:
    events = []
    for number, day, time, *rest in (row for row in _rows(output) if len(row) >= 5):
        if re.fullmatch(r"[0-9a-f]{1,4}", number):
            is_error = "Asserted" in rest and bool(_ERROR.search(rest[1]))
            text = f"{rest[0]}: {rest[1]}" + " (over)" * ("Deasserted" in rest)
            events.append(BmcEvent(number, f"{day} {time}", text, is_error))
    return tuple(events[-_EVENTS:])
