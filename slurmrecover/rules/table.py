"""Lays a site's rules over the built-in ones, and checks the result."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import asdict, replace

from slurmrecover.config.schema import Rule, Rules
from slurmrecover.config.yaml_file import ConfigError
from slurmrecover.core.model.faults import Culprit, Diagnosis, Fault, Remedy, Restart, Scope, Severity
from slurmrecover.core.model.readings import ADVICE, DRAIN_P2P
from slurmrecover.rules.patterns import Pattern, compile_template
from slurmrecover.system.text import printable

IGNORED = Fault("", "", Diagnosis("a rule says to ignore this"))
_FILES = ("messages.yaml", "checks.yaml", "xids.yaml")
_NAME = re.compile(r"[\w.-]{1,40}")
_RESETS = (Remedy.RESET_GPU, Remedy.RESET_WHEN_IDLE)
_Key = TypeVar("_Key", int, str)


@dataclass(frozen=True)
class Entry:
    name: str
    rule: Rule
    diagnosis: Diagnosis
    patterns: tuple[Pattern, ...] = ()


@dataclass(frozen=True)
class Table:
    xids: dict[int, Entry]
    sxids: dict[int, Entry]
    named: dict[str, Entry]  # in the order in which they are tried


@cache
def _built_in() -> Rules:
    parts = [msgspec.yaml.decode(Path(__file__).with_name(name).read_bytes(), type=Rules) for name in _FILES]
    return replace(parts[-1], named={name: rule for part in parts for name, rule in part.named.items()})


def build(site: Rules) -> Table:
    """Raises ConfigError."""
    ours = _built_in()
    xids, sxids = _overlay(ours.xids, site.xids), _overlay(ours.sxids, site.sxids)
    named = _overlay(ours.named, site.named)
    # A site's new rules go before ours, but behind those that keep a process's name from forging a message.
    order = sorted(
        named, key=lambda name: 0 if name in ("crashed-process", "oom-invoked") else 1 + (name in ours.named)
    )
    return Table(
        {code: _coded("xid", code, rule, Scope.GPU) for code, rule in xids.items()},
        {code: _coded("sxid", code, rule, Scope.NVLINK_DOMAIN) for code, rule in sxids.items()},
        {name: _named(name, named[name], ours) for name in order},
    )


def _overlay(ours: Mapping[_Key, Rule], site: Mapping[_Key, Rule]) -> dict[_Key, Rule]:
    merged = dict(ours)
    for key, rule in site.items():
        base = merged.get(key, Rule())
        if rule.action is not None and rule.action is not base.action:
            # These were chosen for the old action.
            acts = rule.action.rank >= Remedy.RESTART_APP.rank
            base = replace(base, restart=base.restart if acts else None, severity=None, taints=base.taints and acts)
        merged[key] = replace(base, **{field: value for field, value in asdict(rule).items() if value is not None})
    return merged


def _coded(kind: str, code: int, rule: Rule, scope: Scope) -> Entry:
    where = f"rules.{kind}s.{code}"
    if rule.match or rule.kind:
        raise ConfigError(f"{where!r}: this rule is matched by its number, so remove 'match' and 'kind'.")
    if rule.action is Remedy.AWAIT_LINK or (kind == "sxid" and rule.action in _RESETS):
        raise ConfigError(f"{where!r}: the action {rule.action.value} cannot fix it; use drain or reboot.")
    return Entry(
        f"{kind}-{code}", rule, _diagnosis(rule, scope, f"an error of {'an NVSwitch' if kind == 'sxid' else 'the GPU'}")
    )


def _named(name: str, rule: Rule, ours: Rules) -> Entry:
    where = f"rules.named.{name}"
    if name not in ours.named and not rule.match:
        close = difflib.get_close_matches(name, ours.named, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "give a new rule a 'match'."
        raise ConfigError(f"{where!r}: no built-in rule has this name; {hint}")
    if not rule.ignore and not (rule.kind and rule.explanation):
        raise ConfigError(f"{where!r}: a new rule needs a 'kind', such as network, and an 'explanation'.")
    if not _NAME.fullmatch(name) or not _NAME.fullmatch(rule.kind or name):
        raise ConfigError(f"{where!r}: write its name and kind as one word each, of letters, digits and hyphens.")
    patterns = []
    for template in (rule.match,) if isinstance(rule.match, str) else rule.match or ():
        try:
            patterns.append(compile_template(template))
        except ValueError as error:
            raise ConfigError(f"{where!r}: {template!r} cannot be used, since {error}.") from None
    diagnosis = replace(_diagnosis(rule, Scope.NODE, ""), may_lapse=name == ADVICE[DRAIN_P2P])
    entry = Entry(name, rule, diagnosis, tuple(patterns))
    is_loose = any(pattern.source.startswith("(?:.*)") for pattern in patterns)
    if is_loose and (entry.diagnosis.needs_repair or entry.diagnosis.restart is not Restart.NONE):
        raise ConfigError(
            f"{where!r}: a process's name could trigger this rule; begin 'match' with the first words of the message."
        )
    if rule.action is Remedy.AWAIT_LINK and name != "port-lost":
        raise ConfigError(f"{where!r}: only port-lost has a link to wait for; use the action drain.")
    if rule.action in _RESETS and entry.diagnosis.scope is not Scope.GPU and rule.kind != "gpu-driver":
        raise ConfigError(f"{where!r}: a reset needs 'scope: gpu', and the GPU's address as {{pci}} in 'match'.")
    return entry


def _diagnosis(rule: Rule, scope: Scope, explanation: str) -> Diagnosis:
    action = rule.action or Remedy.NONE
    harmless, grave = action.rank < Remedy.RESTART_APP.rank, action.rank >= Remedy.REBOOT.rank
    return Diagnosis(
        explanation=printable(rule.explanation or explanation, 200).rstrip("."),
        severity=rule.severity or (Severity.WARNING if harmless else Severity.FATAL if grave else Severity.ERROR),
        scope=rule.scope or scope,
        culprit=rule.culprit or Culprit.EITHER,
        remedy=action,
        restart=rule.restart or (Restart.NONE if harmless or rule.early else Restart.ALL),
        taints=bool(rule.taints),
        memory=bool(rule.memory),
        symptom=bool(rule.symptom),
        collateral=bool(rule.collateral),
        early=bool(rule.early),
    )
