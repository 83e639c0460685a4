"""Finds the node or the GPU model that a file means, where it spells them otherwise than the daemons do."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable


def host_of(name: str) -> str:
    """Without its case and its domain. An address has no domain."""
    return (name if re.fullmatch(r"[\d.]+", name) else name.partition(".")[0]).casefold()


def unify(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Each name's node: one that is `known`, or else its shortest spelling. Two domains mean two machines."""
    by_host = defaultdict[str, set[str]](set)
    for name in (*names, *known):
        by_host[host_of(name)].add(name)
    found = {}
    for spellings in by_host.values():
        in_order = sorted(spellings, key=lambda each: (each not in known, len(each), each != each.casefold(), each))
        is_one = len({each.casefold() for each in spellings if "." in each}) < 2
        for name in spellings:
            alike = (each for each in in_order if is_one or each.casefold() == name.casefold())
            found[name] = name if name in known else next(alike)
    return found


def full_model(label: str, reported: Collection[str]) -> str:
    """The only reported model that has all of the label's words, as "NVIDIA H100 80GB HBM3" has those of "H100"."""
    fitting = [each for each in reported if _words(label) and _words(label) <= _words(each)]
    return fitting[0] if len(fitting) == 1 else label


def _words(model: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", model.casefold()))
