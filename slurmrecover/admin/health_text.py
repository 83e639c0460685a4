"""A node's health and its checks, for the terminal."""

from collections.abc import Iterator, Sequence

from slurmrecover.core.health.checks import Finding
from slurmrecover.core.health.report import Report
from slurmrecover.core.health.score import Term
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.samples import GpuSample


def score_lines(report: Report) -> Iterator[str]:
    yield (
        f"Node {report.node} has a health score of {report.score:g}. 0 is best, and at {report.wary_at:g} or more the "
        "node counts as degraded (wary)."
    )
    yield from (f"  {problem}" for problem in report.problems)
    names = [term.name for term in report.terms]
    rows = [["", "SCORE", *map(str.upper, names)], ["weight", "", *(f"{term.weight:g}" for term in report.terms)]]
    rows.append(["node", f"{report.score:g}", *_cells(report.terms, names)])
    for gpu, sample in zip(report.gpus, report.sample.gpus, strict=True):
        rows.append([sample.name, f"{gpu.score:g}", *_cells(gpu.terms, names)])
    yield from ("", *table(rows))
    if report.gpus:
        heads = ["", "°C", "HEADROOM", "W", "USE %", "MHz", "CORRECTED", "PCIe"]
        yield from ("", *table([heads, *map(_gauges, report.sample.gpus)]))
    for term in (each for each in report.terms if each.reasons):
        yield from ("", f"{term.name} adds {term.points:g}:", *(f"  {_sentence(each)}" for each in term.reasons))
        yield f"  To do: {term.advice}."
    if report.measures:
        yield from ("", *report.measures)
    if any(term.points is None for term in report.terms):
        hint = " For drift, run slurmrecover golden capture on a healthy node." * (report.golden is None)
        yield from ("", f"? is unknown.{hint}")


def check_lines(findings: Sequence[Finding]) -> Iterator[str]:
    for each in findings:
        level = each.level.upper() if each.level == "failure" else each.level
        yield f"{level:<8} {each.check:<10} {_sentence(each.text)}"
        if each.fix:
            yield f"{'':<19} Fix: {each.fix}"


def table(rows: Sequence[Sequence[str]], align: str = ">") -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = (f"{cell:{align}{width}}" for cell, width in zip(others, widths[1:], strict=True))
        yield "  ".join([first.ljust(widths[0]), *cells]).rstrip()


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}." if not text.startswith(("ipmitool", "/", "mlx")) else f"{text}."


def _cells(terms: Sequence[Term], names: Sequence[str]) -> list[str]:
    points = {term.name: "?" if term.points is None else f"{term.points:g}" for term in terms}
    return [points.get(name, "") for name in names]


def _gauges(gpu: GpuSample) -> list[str]:
    reading = gpu.reading or Reading()
    values = (reading.temperature, reading.headroom, reading.power, reading.utilisation, reading.clock)
    shown = (*values, reading.corrected_errors, gpu.pcie.width and f"x{gpu.pcie.width}")
    return [gpu.name, *("?" if value is None else str(value) for value in shown)]
