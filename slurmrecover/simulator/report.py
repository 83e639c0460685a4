"""A forecast in words and a table."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from slurmrecover.config.schema import Config
from slurmrecover.rules.fault_trace import Trace
from slurmrecover.simulator.assumptions import DAY, HOUR, Assumptions
from slurmrecover.simulator.forecast import Forecast
from slurmrecover.simulator.job import Loss, Way
from slurmrecover.system.text import counted

WAYS = {Way.STOCK: "Stock Slurm", Way.REQUEUE: "Requeue", Way.IN_PLACE: "In place"}
LOSSES = {
    Loss.CHECKPOINTS: "stalls for checkpoints",
    Loss.REDONE: "work that is redone",
    Loss.NOTICE: "detecting a fault",
    Loss.FLUSH: "flushing snapshots",
    Loss.RESTART: "restarting the tasks",
    Loss.NO_SPARE: "waiting for a node",
    Loss.IMPORTS: "the job's imports",
    Loss.START_UP: "the rest of its start-up",
    Loss.LOAD: "loading the state",
}
_COUNTS = {
    "interruptions": "Interruptions",
    "resets": "Resets and reloads",
    "reboots": "Reboots",
    "for_a_person": "Manual repairs",
    "over_budget": "Drains over the budget",
}
_OFTEN = 0.1  # of the faults


class Setting(NamedTuple):
    name: str
    unit: str
    description: str
    default: Any

    @property
    def option(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def show(self, value: Any) -> str:
        if value is None:
            return "auto"
        if self.unit in ("time", "span", "long"):
            return duration(value)
        return f"{value:g}" if self.unit == "share" else str(value)


def settings() -> Iterator[Setting]:
    for field in msgspec.structs.fields(Assumptions):
        [about] = field.type.__metadata__
        yield Setting(field.name, about.extra["unit"], about.description, None if field.required else field.default)


def duration(seconds: float) -> str:
    """As an option takes it."""
    size, unit = (HOUR, "h") if seconds >= 2 * HOUR else (60, "m") if seconds >= 600 else (1, "s")
    return f"{seconds / size:.{0 if seconds / size >= 100 else 2}f}".removesuffix(".00") + unit


def lines(forecast: Forecast, way: Way, config: Config, is_even: bool, trace: Trace | None) -> Iterator[str]:
    given, ways, chosen = forecast.assumptions, forecast.ways.values(), forecast.ways[way]

    def row(title: str, cells: Any) -> str:
        return f"{title:<28}" + "".join(f"{each:>14}" for each in cells)

    source = "in the trace" if trace else "evenly" if is_even else "on average"
    yield (
        f"{counted(given.gpus, 'GPU')} on {counted(given.nodes, 'node')}, with a fault every "
        f"{duration(given.mtbf)} {source}: {counted(chosen.counts['faults'], 'fault')} in "
        f"{forecast.seconds / DAY:,.1f} days\n"
    )
    yield f"{'':<48}{' With slurmrecover ':-^22}"
    yield row("", WAYS.values())
    yield row("Effective training time", (f"{each.effective_time:.1%}" for each in ways))
    for loss, title in LOSSES.items():
        yield row(f"  {title}", (f"{each.lost[loss.value]:.2%}" for each in ways))
    yield row("GPU-hours lost in 30 days", (f"{each.gpu_hours_lost:,.0f}" for each in ways))
    yield row("Spare nodes needed", (f"{each.spares_needed:,}" for each in ways))
    yield row(
        "A snapshot every",
        ("" if key is Way.STOCK else duration(each.snapshot_every) for key, each in forecast.ways.items()),
    )
    yield row("A checkpoint every", (duration(each.persist_every) for each in ways))
    for name, title in _COUNTS.items():
        yield row(title, (f"{each.counts[name]:,}" for each in ways))
    dearest = max(Loss, key=lambda loss: chosen.lost[loss.value])
    yield f"\n{WAYS[way]}: the largest loss is {LOSSES[dearest]}."
    if dearest is Loss.NO_SPARE:
        yield "Raise --spares, or omit it to learn how many are needed."
    if chosen.counts["over_budget"] > _OFTEN * chosen.counts["faults"]:
        yield "The drain budget is often full, so repairs wait and more spares are needed; see budgets.drains."
    if forecast.is_short:
        more = "a longer trace" if trace and forecast.seconds >= trace.days * DAY else "more --days"
        yield f"This run is short, so its figures are rough and its spares may be too few; give {more}."
    yield "\nAssumptions"
    for setting in settings():
        yield f"  {setting.option:<20}{setting.show(getattr(given, setting.name)):>8}  {setting.description}"
    if trace:
        yield f"  The trace, of days 0 to {trace.days:,.1f}, replaces --gpu-mtbf, --hangs and --incurable."
        yield "  --repair counts only for its faults that never end."
        yield "  Its fault types are not used, and each fault keeps its node down for the recorded time."
    rungs = ", ".join(rung.value for rung in config.policy.rungs) or "nothing"
    yield f"  The other faults are Llama 3's mix of Xid 79, 48, 95 and 119 and lost ports. The config allows: {rungs}."
    yield "  Stock Slurm drains a bad node at once, has each repaired by hand, and saves at Young's interval."
    yield "  The spares that are needed cover 99.9% of the time. Their own GPU-hours are not counted."
