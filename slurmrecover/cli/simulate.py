import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from slurmrecover.cli.output import config_option, json_option, print_json
from slurmrecover.cli.progress import progress_bar
from slurmrecover.config import loader, schema
from slurmrecover.core.model.options import parse_duration
from slurmrecover.rules.fault_trace import read_trace
from slurmrecover.simulator import plots, report
from slurmrecover.simulator.assumptions import DAY, Assumptions
from slurmrecover.simulator.forecast import forecast
from slurmrecover.simulator.job import Way
from slurmrecover.system.text import decode


def _at_least_a_millisecond(seconds: float) -> float:
    if seconds < 0.001:
        raise ValueError("it must be at least 1ms")
    return seconds


def _span(text: str) -> float:
    return _at_least_a_millisecond(parse_duration(text))


def _long_span(text: str) -> float:
    """Seconds are seldom what a bare number means here."""
    try:
        seconds = parse_duration(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a duration; write a number with one of the units s, m, h and d") from None
    if seconds and text.strip()[-1].isdigit():
        raise ValueError(f"{text!r} needs a unit, as in {text.strip()}h")
    return _at_least_a_millisecond(seconds)


def _days(text: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+d?", text) and 0.001 <= (days := float(text.removesuffix("d"))) <= 1e7):
        raise ValueError(f"{text!r} is not a number of days from 0.001 to 10,000,000")
    return days


def _whole(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"-?[0-9]+|[0-9]{1,3}(,[0-9]{3})+", text):
        raise ValueError(f"{text!r} is not a whole number; write it out, as in 16384")
    if not least <= (number := int(text.replace(",", ""))) <= 10_000_000:
        raise ValueError(f"{text} is not in the range from {least} to 10,000,000")
    return number


def _count(text: str) -> int:
    return _whole(text, least=1)


def _page(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the plots are written as HTML, but {text} is not an HTML file name; end the name in .html")
    return Path(text)


def _share(text: str) -> float:
    if not 0 <= (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
        raise ValueError(f"{text} is not a fraction from 0 to 1; for a tenth, write 0.1 or 10%")
    return share


_TYPES: dict[str, tuple[Any, str]] = {
    "count": (_count, "N"),
    "amount": (_whole, "N"),
    "share": (_share, "SHARE"),
    "time": (parse_duration, "TIME"),
    "span": (_span, "TIME"),
    "long": (_long_span, "TIME"),
}


def _assumptions(command: Callable[..., None]) -> Callable[..., None]:
    for each in reversed(list(report.settings())):
        (kind, metavar), shown = _TYPES[each.unit], "" if each.default is None else f" [{each.show(each.default)}]"
        text, is_required = each.description + shown, each.name == "gpus"
        command = click.option(each.option, type=kind, metavar=metavar, required=is_required, help=text)(command)
    return command


@click.command()
@_assumptions
@click.option(
    "--fault-every",
    type=_long_span,
    metavar="TIME",
    help="The mean time between faults for the whole job, instead of --gpu-mtbf.",
)
@click.option("--evenly", is_flag=True, help="Space the faults evenly instead of randomly.")
@click.option("--trace", type=click.File("rb"), help="Take fault and repair times from this JSON trace.")
@click.option(
    "--trace-nodes", type=_count, metavar="N", help="How many nodes the trace covers, including healthy ones."
)
@click.option(
    "--restart",
    type=click.Choice([way.value for way in Way]),
    default="in-place",
    help="The restart method for the main results.",
)
@click.option(
    "--days",
    type=_days,
    metavar="N",
    help="How long to simulate. By default, long enough for at least about 1,000 faults.",
)
@click.option("--seed", default=0, help="The random seed for the faults.")
@click.option("--plot", type=_page, metavar="FILE", help="Also write plots to this HTML file.")
@config_option
@json_option
def simulate(
    fault_every: float | None,
    evenly: bool,
    trace: Any,
    trace_nodes: int | None,
    restart: str,
    days: float | None,
    seed: int,
    plot: Path | None,
    config_file: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Estimate the training time that a large job loses to faults, with and without slurmrecover."""
    if sum(map(bool, (fault_every, given["gpu_mtbf"], trace))) > 1 or (evenly and trace):
        raise click.UsageError(
            "Set the faults with only one of --gpu-mtbf, --fault-every and --trace; --evenly does not apply to a trace."
        )
    if bool(trace) != bool(trace_nodes):
        raise click.UsageError("--trace and --trace-nodes go together, since a trace names only the nodes that failed.")
    if trace and (given["hangs"], given["incurable"]) != (None, None):
        raise click.UsageError(
            "A trace says how long each fault kept its node out of service; leave out --hangs and --incurable."
        )
    if plot:
        plots.require_plotly()
    if fault_every:
        given["gpu_mtbf"] = fault_every * given["gpus"]
    assumptions = Assumptions(**{name: value for name, value in given.items() if value is not None})
    settings, way = loader.load(config_file) if config_file else schema.Config(), Way(restart)
    past = (read_trace(trace.name, decode(trace.read(), errors="replace")), trace_nodes) if trace_nodes else None
    with progress_bar("Simulating") as advance:
        result = forecast(assumptions, settings, days and days * DAY, seed, evenly, past, advance)
    if as_json:
        summary = {"restart": way, "days": result.seconds / DAY, "ways": result.ways, "assumptions": result.assumptions}
        print_json(msgspec.structs.asdict(result.ways[way]) | summary)
    else:
        click.echo("\n".join(report.lines(result, way, settings, evenly, past[0] if past else None)))
    if plot:
        plots.write(result, plot)
