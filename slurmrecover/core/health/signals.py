"""How strongly the evidence speaks for each term of the score, from 0 to 1."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurmrecover.core.health import checks, golden
from slurmrecover.core.health.checks import Situation
from slurmrecover.core.health.precursors import LASTING_SLOWDOWN
from slurmrecover.core.health.trends import DAY, THROTTLING_HALF_LIFE, GpuTrend
from slurmrecover.core.model.marks import Kind, Mark
from slurmrecover.core.model.readings import Reading, lasting_flaw
from slurmrecover.core.model.samples import GpuSample

FAULT_HALF_LIFE = 7 * DAY  # from its start; benchmarks/prediction finds none better
_FAULT_WEIGHT = 1.2
_WEEK = 7 * DAY
_THIN_HEADROOM = 5  # degrees
_CLOCK_NOISE, _WORST_SLOWDOWN = 0.05, 0.3
_UNLUCKY_USERS = 2


class Signal(NamedTuple):
    """One of strength 0 says only that the term is known."""

    term: str
    strength: float = 0.0
    reason: str = ""


def of_gpu(situation: Situation, gpu: GpuSample, half_life: float) -> Iterator[Signal]:
    trend, wall = situation.trends.gpus.get(gpu.uuid) or GpuTrend(), situation.sample.at
    marks = [each for each in situation.marks if each.part == gpu.uuid]
    if gpu.reading:
        yield from _ecc(situation, trend, gpu.reading)
        yield from _thermal(situation, gpu, trend, gpu.reading)
    if uncorrected := sum(each.weight(wall, _WEEK) for each in marks if each.is_of_memory):
        yield Signal("ecc", 0.7 * uncorrected, "it has had an uncorrectable error")
    if situation.golden:
        yield Signal("drift")
        for each in golden.drift(situation.golden, situation.sample):
            if each.uuid == gpu.uuid:
                yield Signal("drift", 1.0, golden.in_words(situation.golden, each))
    yield from _retries(marks, wall)
    yield from _slowdown(situation, gpu, trend)
    yield _history(marks, wall, half_life)
    yield from _gpu_links(situation, gpu, trend)


def of_node(situation: Situation, half_life: float) -> Iterator[Signal]:
    """Beyond those of its GPUs. The faults of a GPU that has been swapped have gone with it."""
    parts, wall = {"", *(gpu.uuid for gpu in situation.sample.gpus)}, situation.sample.at
    marks = [each for each in situation.marks if each.part in parts]
    if situation.golden:
        yield Signal("drift")
        for each in golden.drift(situation.golden, situation.sample):
            if not each.uuid:
                yield Signal("drift", 1.0, golden.in_words(situation.golden, each))
    yield from _retries([each for each in marks if each.kind == "retry"], wall)
    yield _history(marks, wall, half_life)
    yield from _ports(situation)
    yield from _host(situation, marks)


def _by_decades(count: float, start: float, decades: float) -> float:
    return math.log10(1 + count / start) / decades


def _faded(marks: Sequence[Mark], kind: Kind, wall: float, half_life: float) -> float:
    return sum(each.weight(wall, half_life) for each in marks if each.kind == kind)


def _ecc(situation: Situation, trend: GpuTrend, reading: Reading) -> Iterator[Signal]:
    if reading.corrected_errors is not None:
        count = trend.corrected_errors.now(situation.trends.clock, DAY)
        yield Signal("ecc", _by_decades(count, 100, 3), f"about {float(f'{count:.2g}'):,.0f} recent corrected errors")
    if flaw := lasting_flaw(reading):
        yield Signal("ecc", 1.0, flaw)
    elif reading.banks_out_of_rows:
        yield Signal("ecc", 1.0, "a memory bank has no spare row left")
    elif reading.banks_low_on_rows:
        yield Signal("ecc", 0.7, "a memory bank is down to its last spare row")


def _thermal(situation: Situation, gpu: GpuSample, trend: GpuTrend, reading: Reading) -> Iterator[Signal]:
    if reading.throttling is not None:
        minutes = trend.seconds_held_back.now(situation.trends.clock, THROTTLING_HALF_LIFE) / 60
        yield Signal("thermal", minutes / 120, f"recently throttled for {minutes:.0f} min")
    heat = "" if reading.temperature is None else f", at {reading.temperature} °C"
    if reading.is_held_back:
        lasts = LASTING_SLOWDOWN in situation.precursors.get(gpu.uuid, ())
        strength = 1.0 if lasts else 0.5 if reading.slowed_by_hardware else 0.25
        yield Signal("thermal", strength, f"throttled by {checks.held_back_by(reading)}{heat}")
    elif reading.headroom is not None:
        strength = 0.25 * min(1.0, max(0, _THIN_HEADROOM - reading.headroom) / _THIN_HEADROOM)
        yield Signal("thermal", strength, f"{reading.headroom} degrees below the slowdown temperature{heat}")


def _retries(marks: Sequence[Mark], wall: float) -> Iterator[Signal]:
    retries = _faded(marks, "retry", wall, DAY)
    yield Signal("retries", retries / 4, f"jobs were recently restarted {max(1, round(retries))}x")
    if (users := _faded(marks, "failure", wall, DAY)) > _UNLUCKY_USERS:
        reason = (
            f"jobs of the last {sum(each.kind == 'failure' for each in marks)} users all failed right after starting"
        )
        yield Signal("retries", (users - _UNLUCKY_USERS) / 3, reason)


def _slowdown(situation: Situation, gpu: GpuSample, trend: GpuTrend) -> Iterator[Signal]:
    if (loss := trend.clock_loss(situation.trends.clock)) is not None:
        strength = (loss - _CLOCK_NOISE) / (_WORST_SLOWDOWN - _CLOCK_NOISE)
        yield Signal("slowdown", strength, f"its clock under load is {loss:.0%} lower than usual")
    if named := situation.slowdowns.get(gpu.uuid):
        # Any user can say so, so by itself it stays short of the whole weight.
        strength = 0.75 * min(1.0, (named.factor - 1) / _WORST_SLOWDOWN)
        strength *= Mark("straggler", named.wall).weight(situation.sample.at, DAY)
        yield Signal("slowdown", strength, f"a job found it {named.factor - 1:.0%} slower than it should be")


def _history(marks: Sequence[Mark], wall: float, half_life: float) -> Signal:
    faults = [each for each in marks if each.kind == "fault"]
    weight = _faded(faults, "fault", wall, half_life)
    days = max(0.0, wall - max((each.wall for each in faults), default=wall)) / DAY
    last = "within a day" if days < 1 else f"{days:.0f} day{'s' * (round(days) > 1)} ago"
    reason = f"a fault {last}" if len(faults) == 1 else f"{len(faults)} faults, the last {last}"
    return Signal("history", -math.expm1(-_FAULT_WEIGHT * weight), reason)


def _gpu_links(situation: Situation, gpu: GpuSample, trend: GpuTrend) -> Iterator[Signal]:
    if gpu.pcie.width:
        narrow = checks.narrowness(situation, gpu)
        yield Signal("links", bool(narrow), narrow)
    if gpu.is_lost:
        yield Signal("links", 1.0, "it has fallen off the bus")
    if missing := checks.missing_nvlinks(situation, gpu):
        yield Signal("links", 1.0, f"it has lost {missing} of its NVLinks")
    if errors := trend.link_errors.now(situation.trends.clock, DAY):
        yield Signal("links", min(0.5, _by_decades(errors, 1000, 6)), f"{errors:,.0f} recent NVLink and PCIe errors")


def _ports(situation: Situation) -> Iterator[Signal]:
    clock = situation.trends.clock
    yield from (Signal("links", 1.0, text) for text in checks.lost_rails(situation))
    yield from (Signal("links", 0.5, text) for text in checks.slow_ports(situation))
    for name, trend in situation.trends.ports.items():
        flaps, errors = trend.flaps_today(clock), trend.errors.now(clock, DAY)
        yield Signal("links", (flaps / checks.FLAPS_A_DAY) ** 2, f"the port {name} has gone down {flaps}x in a day")
        yield Signal("links", min(0.5, _by_decades(errors, 1000, 6)), f"{errors:,.0f} recent errors on {name}")


def _host(situation: Situation, marks: Sequence[Mark]) -> Iterator[Signal]:
    wall = situation.sample.at
    yield Signal("host", 0.7 * _faded(marks, "unclean-boot", wall, _WEEK), "it went down without a clean shutdown")
    yield Signal("host", 0.7 * _faded(marks, "crash", wall, _WEEK), "its kernel has crashed or locked up")
    yield Signal("host", min(0.3, 0.1 * _faded(marks, "oom", wall, DAY)), "it has run out of memory")
    for sensor in situation.sample.bmc.sensors or ():
        if sensor.state != "ok":
            yield Signal("host", 0.3 if sensor.state == "nc" else 1.0, f"the sensor {sensor.name} reads {sensor.value}")
    if errors := situation.trends.new_bmc_errors():
        yield Signal("host", 0.3 * len(errors), f"new in the BMC's log: {errors[-1]}")
