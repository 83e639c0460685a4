"""The health score: each term's weight times its strongest signal, added up. 0 is a node without a flaw."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from slurmrecover.core.health import signals
from slurmrecover.core.health.checks import Situation
from slurmrecover.core.health.signals import FAULT_HALF_LIFE, Signal

ADVICE = {
    "ecc": "reset the GPU when it is idle, unless it has been reset already, and replace it if the errors return",
    "thermal": "check the fans, the heat sink, the inlet air and the power supplies",
    "drift": "update it, or allow this version in the golden config",
    "retries": "see slurmrecover events for what ended those jobs",
    "slowdown": "benchmark it against another GPU",
    "history": "nothing, since this score decays; until then, prefer other nodes for long jobs",
    "links": "reseat the card or the cable",
    "host": "see ipmitool sel elist, and the last boot's kernel log",
}
_NOTABLE = 0.05  # points
_CALM_SHARE = 0.75  # of the threshold, so that a score that hovers about it changes nothing


class Term(Struct, frozen=True):
    """One kind of evidence, and the points that it adds to a score."""

    name: str
    weight: float
    points: float | None  # None if nothing that it needs can be read
    reasons: tuple[str, ...] = ()  # the strongest first
    advice: str = ""


class Score(Struct, frozen=True):
    score: float
    terms: tuple[Term, ...]


def assess(
    situation: Situation, weights: Mapping[str, float], half_life: float = FAULT_HALF_LIFE
) -> tuple[Score, dict[str, Score]]:
    """The node's, which has each term at its worst, and each GPU's by its UUID."""
    by_gpu, of_node = {}, list(signals.of_node(situation, half_life))
    for gpu in situation.sample.gpus:
        found = list(signals.of_gpu(situation, gpu, half_life))
        by_gpu[gpu.uuid] = _add_up(found, {name: weight for name, weight in weights.items() if name != "host"})
        for each in found:
            if each.term != "history":
                is_named = not each.strength or each.reason.startswith(gpu.name)
                of_node.append(each if is_named else each._replace(reason=f"{gpu.name}: {each.reason}"))
    return _add_up(of_node, weights), by_gpu


def is_degraded(score: float, threshold: float, was_degraded: bool) -> bool:
    return score >= threshold * (_CALM_SHARE if was_degraded else 1.0)


def _add_up(found: Iterable[Signal], weights: Mapping[str, float]) -> Score:
    by_term: dict[str, list[Signal]] = {}
    for each in found:
        by_term.setdefault(each.term, []).append(each)
    terms = tuple(_term(name, weight, by_term.get(name, [])) for name, weight in weights.items())
    return Score(sum(term.points or 0.0 for term in terms), terms)


def _term(name: str, weight: float, found: list[Signal]) -> Term:
    if not found:
        return Term(name, weight, None)
    ranked = sorted(found, key=lambda each: -each.strength)
    reasons = tuple(dict.fromkeys(each.reason for each in ranked if each.strength * weight >= _NOTABLE))
    return Term(name, weight, weight * min(1.0, max(0.0, ranked[0].strength)), reasons, ADVICE[name] * bool(reasons))
