"""The checklist. A failure is a node that should get no job; advice is one that could be better."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from slurmrecover.core.health import golden as goldens
from slurmrecover.core.health.golden import Golden
from slurmrecover.core.health.precursors import LASTING_SLOWDOWN
from slurmrecover.core.health.trends import Trends
from slurmrecover.core.model.anomalies import Slowdown
from slurmrecover.core.model.marks import Mark
from slurmrecover.core.model.readings import FABRIC_FIX, Reading, fabric_flaw, lasting_flaw
from slurmrecover.core.model.samples import GpuSample, Place, Sample

Level = Literal["ok", "unknown", "advice", "failure"]
FLAPS_A_DAY = 5
NO_FABRIC_MANAGER = "the Fabric Manager is not running"
_FULL_DISK = 80  # percent
_LOADED = 50
_IDLE_MEMORY = 1024  # MiB: older drivers count what they reserve as used
_REASONS = {
    "heat": "heat",
    "hardware-heat": "heat (hardware slowdown)",
    "power-brake": "the power brake",
    "hardware": "its hardware",
}


class Situation(NamedTuple):
    """All that the checks and the score go by."""

    sample: Sample
    trends: Trends
    golden: Golden | None = None
    places: tuple[Place, ...] = ()
    precursors: dict[str, frozenset[str]] = {}  # noqa: RUF012
    marks: tuple[Mark, ...] = ()
    slowdowns: dict[str, Slowdown] = {}  # noqa: RUF012

    @property
    def readings(self) -> list[tuple[GpuSample, Reading]]:
        return [(gpu, gpu.reading) for gpu in self.sample.gpus if gpu.reading]


class Finding(Struct, frozen=True):
    """One line of the checklist."""

    level: Level
    text: str
    fix: str = ""
    gpu: str = ""  # its UUID
    check: str = ""


def run(situation: Situation) -> list[Finding]:
    """Each check gives its problems, or else one finding that is ok or unknown."""
    findings = []
    for name, check in CHECKS.items():
        found = list(check(situation))
        shown = [each for each in found if each.level != "ok"] or found
        findings += [Finding(each.level, each.text, each.fix, each.gpu, name) for each in shown]
    return findings


def _verdict(is_known: object, passed: str, unknown: str) -> Finding:
    return Finding("ok", passed) if is_known else Finding("unknown", unknown)


def _gpus(situation: Situation) -> Iterator[Finding]:
    gpus, wanted = situation.sample.gpus, situation.golden and situation.golden.gpus
    if wanted and len(gpus) < wanted:
        yield Finding("failure", f"the driver lists {len(gpus)} of {wanted} GPUs", "look for them in lspci, and reboot")
    for gpu in gpus:
        if gpu.is_lost:
            yield Finding("failure", f"{gpu.name} has fallen off the bus", "reboot the node", gpu.uuid)
        elif gpu.reading is None:
            yield Finding("unknown", f"{gpu.name} cannot be read", gpu=gpu.uuid)
    yield Finding("ok", f"{len(gpus)} answer" if gpus else "the node has none")


def _memory(situation: Situation) -> Iterator[Finding]:
    for gpu, reading in situation.readings:
        if flaw := lasting_flaw(reading):
            yield Finding("failure", f"on {gpu.name}, {flaw}", "see slurmrecover report", gpu.uuid)
        elif reading.uncorrected_errors:
            text = f"{gpu.name} has had an uncorrectable ECC error since its last reset"
            yield Finding("failure", text, "reset it", gpu.uuid)
        elif reading.banks_out_of_rows:
            yield Finding("failure", f"{gpu.name} has a memory bank without a spare row", "replace it", gpu.uuid)
        elif reading.remap_pending or reading.retirement_pending:
            yield Finding(
                "advice",
                f"{gpu.name} has a row remap or page retirement pending, which needs a reset",
                "reset it",
                gpu.uuid,
            )
    is_known = any(reading.uncorrected_errors is not None for _, reading in situation.readings)
    yield _verdict(is_known, "no uncorrectable ECC error, and no failed row remap", "no GPU reports its ECC counts")


def held_back_by(reading: Reading) -> str:
    return next((words for reason, words in _REASONS.items() if reason in (reading.throttling or ())), "its hardware")


def _clocks(situation: Situation) -> Iterator[Finding]:
    for gpu, reading in situation.readings:
        if reading.is_held_back:
            lasts = LASTING_SLOWDOWN in situation.precursors.get(gpu.uuid, ())
            text = f"{gpu.name} is throttled by {held_back_by(reading)}"
            yield Finding("failure" if lasts else "advice", text, "check its cooling and the power supplies", gpu.uuid)
        if reading.set_clock and reading.default_clock and reading.set_clock != reading.default_clock:
            text = f"{gpu.name}'s clock is set to {reading.set_clock} MHz, not the default {reading.default_clock}"
            yield Finding("advice", text, "nvidia-smi --reset-applications-clocks", gpu.uuid)
    is_known = any(reading.throttling is not None for _, reading in situation.readings)
    yield _verdict(is_known, "no throttling, and default clocks", "no GPU reports its throttle reasons")


def _leftovers(situation: Situation) -> Iterator[Finding]:
    for gpu, reading in situation.readings:
        if gpu.is_allocated is False and (reading.processes or (reading.memory_used or 0) > _IDLE_MEMORY):
            processes = f"{reading.processes or 0} process{'es' * (reading.processes != 1)}"
            text = f"no job is using {gpu.name}, but it has {processes} and {reading.memory_used or 0} MiB in use"
            yield Finding("advice", text, "find them with nvidia-smi, and end them", gpu.uuid)
    is_known = any(gpu.is_allocated is not None and each.processes is not None for gpu, each in situation.readings)
    yield _verdict(
        is_known, "no leftover processes on idle GPUs", "it is unknown which GPUs are idle, or what runs on them"
    )


def missing_nvlinks(situation: Situation, gpu: GpuSample) -> int:
    """A link without a bridge is down too, so it takes a reference. Behind NVSwitches, all GPUs are alike."""
    if gpu.reading is None or gpu.reading.links_up is None:
        return 0
    alike = situation.sample.gpus if situation.sample.host.has_nvswitch else (gpu,)
    seen = (trend.most_links for each in alike if (trend := situation.trends.gpus.get(each.uuid)))
    return max(0, max([*seen, (situation.golden and situation.golden.nvlinks) or 0]) - gpu.reading.links_up)


def _nvlink(situation: Situation) -> Iterator[Finding]:
    host = situation.sample.host
    for gpu in situation.sample.gpus:
        if missing := missing_nvlinks(situation, gpu):
            yield Finding("failure", f"{gpu.name} has lost {missing} of its NVLinks", "reset or reseat it", gpu.uuid)
        if gpu.reading and (flaw := fabric_flaw(gpu.reading)):
            yield Finding("failure", f"{gpu.name} is unusable: {flaw}", FABRIC_FIX, gpu.uuid)
    if host.has_nvswitch and host.has_fabric_manager is False:
        yield Finding("failure", NO_FABRIC_MANAGER, "systemctl start nvidia-fabricmanager")
    links = sum(reading.links_up or 0 for _, reading in situation.readings)
    passed = f"{links} links are up" + ", and the Fabric Manager runs" * bool(host.has_fabric_manager)
    yield _verdict(situation.readings or not situation.sample.gpus, passed if links else "none", "no GPU answers")


def narrowness(situation: Situation, gpu: GpuSample) -> str:
    full = max(gpu.pcie.full_width or 0, (situation.golden and situation.golden.pcie_width) or 0)
    is_narrow = gpu.pcie.width and gpu.pcie.width < full
    return f"{gpu.name}'s PCIe link has {gpu.pcie.width} of {full} lanes" if is_narrow else ""


def _pcie(situation: Situation) -> Iterator[Finding]:
    for gpu in situation.sample.gpus:
        speed, full = gpu.pcie.speed, gpu.pcie.full_speed
        if text := narrowness(situation, gpu):
            yield Finding("failure", text, "reboot the node, and reseat the GPU if that does not help", gpu.uuid)
        elif speed and full and speed < full and gpu.reading and (gpu.reading.utilisation or 0) >= _LOADED:
            text = f"{gpu.name}'s PCIe link runs at {speed:g} of {full:g} GT/s under load"
            yield Finding("advice", text, "check the BIOS's PCIe settings, and reseat the GPU", gpu.uuid)
    is_known = any(gpu.pcie.width for gpu in situation.sample.gpus)
    yield _verdict(is_known, "all links are at full width", "no GPU's link can be read")


def lost_rails(situation: Situation) -> list[str]:
    """A port that has never been up is taken to have no cable, unless the golden config misses it."""
    if (ports := situation.sample.ports) is None:
        return []
    maybe_up = {port.name for port in ports if port.is_active is not False}
    lost = [name for name, trend in situation.trends.ports.items() if trend.was_active and name not in maybe_up]
    wanted = (situation.golden and situation.golden.ports) or 0
    if lost or len(maybe_up) >= wanted:
        return [f"the port {name} is down" for name in sorted(lost)]
    return [f"{len(maybe_up)} of {wanted} ports are active"]


def slow_ports(situation: Situation) -> list[str]:
    active = [port for port in situation.sample.ports or () if port.is_active]
    if lost_rails(situation) or not all(port.rate for port in active):
        return []
    if wanted := situation.golden and situation.golden.port_rate:
        total = sum(port.rate or 0 for port in active)
        is_whole = all(port.is_active is not None for port in situation.sample.ports or ())
        return [f"the ports run at {total:g} of {wanted:g} Gb/s together"] if is_whole and 0 < total < wanted else []
    best = {port.board: max(each.rate or 0 for each in active if each.board == port.board) for port in active}
    slow = (port for port in active if port.board and (port.rate or 0) < best[port.board])
    return [
        f"the port {port.name} runs at {port.rate:g} Gb/s, but others on the same adapter model run at "
        f"{best[port.board]:g}"
        for port in slow
    ]


def _network(situation: Situation) -> Iterator[Finding]:
    sample, trends, cable = situation.sample, situation.trends, "check its cable and the switch's port"
    if sample.ports is None:
        yield Finding("unknown", "the ports cannot be read")
        return
    yield from (Finding("failure", text, cable) for text in lost_rails(situation))
    level: Level = "failure" if situation.golden and situation.golden.port_rate else "advice"
    yield from (Finding(level, text, cable) for text in slow_ports(situation))
    for name, trend in trends.ports.items():
        if (flaps := trend.flaps_today(trends.clock)) >= FLAPS_A_DAY:
            yield Finding("failure", f"the port {name} has gone down {flaps} times in the last day", cable)
    yield from (
        Finding("unknown", f"the port {each.name} cannot be read") for each in sample.ports if each.is_active is None
    )
    active = sum(bool(port.is_active) for port in sample.ports)
    maybe_active = sum(port.is_active is not False for port in sample.ports)
    if active and 2 * maybe_active < len(sample.gpus) and not lost_rails(situation):
        text = f"{len(sample.gpus)} GPUs share {active} port{'s' * (active > 1)}"
        yield Finding("advice", text, "multi-node jobs run faster with a port for every two GPUs")
    if active and sample.gpus and sample.host.has_gpudirect is False:
        yield Finding("advice", "no GPUDirect RDMA module is loaded", "modprobe nvidia_peermem, unless you use DMA-BUF")
    yield Finding("ok", f"{active} active, at full rate" if active else "the node has no active port")


def _affinity(situation: Situation) -> Iterator[Finding]:
    places = [place for place in situation.places if place.cores]
    if apart := [
        each for each in places if None not in (each.socket, each.nic_socket) and each.socket != each.nic_socket
    ]:
        text = f"no NIC is on the socket of GPU {', '.join(str(each.index) for each in apart)}"
        yield Finding("advice", text, "see slurmrecover topology")
    if bare := [each for each in places if each.memory == 0]:
        text = f"the NUMA node of GPU {', '.join(str(each.index) for each in bare)} has no memory"
        yield Finding("advice", text, "check its memory modules")
    if any(place.has_interrupts_everywhere for place in places):
        fix = "pin them to a few, in /proc/irq/*/smp_affinity_list"
        yield Finding("advice", "interrupts are handled on most CPU cores", fix)
    yield _verdict(places, "each GPU has cores, memory and any NIC on its socket", "the GPUs' NUMA nodes are unknown")


def _governor(situation: Situation) -> Iterator[Finding]:
    governors = situation.sample.host.governors
    if others := [each for each in governors if each != "performance"]:
        yield Finding("advice", f"it is {' and '.join(others)}", "cpupower frequency-set -g performance")
    yield _verdict(governors, "performance", "this CPU has no frequency scaling")


def _bmc(situation: Situation) -> Iterator[Finding]:
    bmc = situation.sample.bmc
    for sensor in bmc.sensors or ():
        if sensor.state != "ok":
            level: Level = "advice" if sensor.state == "nc" else "failure"
            yield Finding(level, f"the sensor {sensor.name} reads {sensor.value}", "see ipmitool sdr elist")
    if errors := situation.trends.new_bmc_errors():
        text = f"new in the BMC's log: {errors[-1]}" + (f", and {len(errors) - 1} more" if errors[1:] else "")
        yield Finding("advice", text, "see ipmitool sel elist")
    yield _verdict(not bmc.problem and bmc.sensors, "no sensor in alarm, and no new error", bmc.problem or "no sensor")


def _disks(situation: Situation) -> Iterator[Finding]:
    host = situation.sample.host
    for mount, percent in host.disks.items():
        if percent >= _FULL_DISK:
            yield Finding("failure" if percent >= 100 else "advice", f"{mount} is {percent}% full", "free some space")
    for array in host.degraded_arrays or ():
        yield Finding("advice", f"the array {array} is degraded", f"see mdadm --detail /dev/{array}")
    yield _verdict(host.disks, f"under {_FULL_DISK}% full, and no array is degraded", "no local disk can be read")


def _firmware(situation: Situation) -> Iterator[Finding]:
    if (golden := situation.golden) is None:
        yield Finding(
            "unknown", "no golden config matches this node", "run slurmrecover golden capture on a healthy node"
        )
        return
    for each in goldens.drift(golden, situation.sample):
        yield Finding("advice", goldens.in_words(golden, each), "update it, or the golden config", each.uuid)
    yield Finding("ok", "everything that can be read matches the golden config")


CHECKS: dict[str, Callable[[Situation], Iterator[Finding]]] = {
    "gpus": _gpus,
    "memory": _memory,
    "clocks": _clocks,
    "leftovers": _leftovers,
    "nvlink": _nvlink,
    "pcie": _pcie,
    "network": _network,
    "affinity": _affinity,
    "governor": _governor,
    "bmc": _bmc,
    "disks": _disks,
    "firmware": _firmware,
}
