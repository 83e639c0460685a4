"""A webhook's message, as a daemon posts it for its node, or a collector for all of them."""

import hashlib
import html
import re
from collections import Counter
from collections.abc import Sequence
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from slurmrecover.config import schema
from slurmrecover.core.facts import RunFacts
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.protocol.fleet import Event
from slurmrecover.slurm import hostlist
from slurmrecover.system import http as web
from slurmrecover.system.text import counted, printable

_MAX_TEXT = 3900  # Slack asks for 4,000 characters at most, and may split or cut a longer text
_MAX_LINE, _MAX_NAMES = 600, 120  # before escaping, which makes a text five times as long at worst
_SLACK = ("hooks.slack.com", "hooks.slack-gov.com")
_NEVER_ACCEPTED = (400, 413, 422)


class RefusedError(SlurmRecoverError):
    """Of this message, however often it is sent."""


class Entry(wire.JournalEvent, kw_only=True):
    node: str
    fault: str | None = None  # such as Xid 79
    user: str | None = None
    account: str | None = None
    job_name: str | None = None
    array_id: str | None = None  # such as 1234_7


def entry_of(node: str, event: Event) -> Entry:
    told, fault = (event.id, event.at, event.kind, event.text, event.incident, event.job), event.facts.fault
    return with_job(
        Entry(*told, code=event.facts.code, node=node, fault=fault.label if fault else None), event.facts.run
    )


def with_job(entry: Entry, run: RunFacts | None) -> Entry:
    if run is None:
        return entry
    owner = {"user": run.user or None, "account": run.account or None}
    return replace(entry, **owner, job_name=run.name, array_id=run.target if "_" in run.target else None)


def is_wanted(entry: Entry, settings: schema.Webhook, was_acted_on: bool) -> bool:
    """Most faults call for nothing, such as users' own bugs."""
    if entry.kind == "alert" or settings.send == "alerts":
        return entry.kind == "alert"
    return was_acted_on if entry.kind == "fault" else entry.kind in ("node", "job", "source")


def url_of(settings: schema.Webhook) -> str:
    return web.read_secret(settings.url_file) if settings.url_file else settings.url or ""


def fingerprint(url: str) -> str:
    """By which a daemon and a collector see that they have the same webhook, without telling its URL."""
    return hashlib.sha256(url.encode(errors="replace")).hexdigest()[:16]


def post(settings: schema.Webhook, entries: Sequence[Entry]) -> None:
    url = url_of(settings)
    status, _ = web.request(
        url, body(entries, format_for(settings, url)), web.bearer(settings.token_file), by_proxy=True
    )
    if not 200 <= status < 300:
        raise (RefusedError if status in _NEVER_ACCEPTED else SlurmRecoverError)(f"the server answered {status}.")


def format_for(settings: schema.Webhook, url: str) -> str:
    if settings.format != "auto":
        return settings.format
    try:
        return "slack" if urlsplit(url).hostname in _SLACK else "json"
    except ValueError:  # which the request will name
        return "json"


def body(entries: Sequence[Entry], form: str) -> bytes:
    text = _text(entries)
    if form == "slack":
        return msgspec.json.encode({"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False})
    return msgspec.json.encode({"version": 1, "node": _nodes(entries), "text": text, "events": entries})


def _nodes(entries: Sequence[Entry]) -> str:
    return hostlist.compress(sorted({each.node for each in entries}, key=lambda name: (len(name), name)))


def _text(entries: Sequence[Entry]) -> str:
    """If it is too long, what needs a person stays."""
    groups, jobs = _alike(entries), {each.job: each for each in entries if each.job_name is not None}
    lines = [(group[0].kind != "alert", _escaped(_line(group))) for group in groups]
    lines += [(False, _escaped(_owner(each))) for each in jobs.values()]
    kept, room = list[int](), _MAX_TEXT
    for place in sorted(range(len(lines)), key=lambda place: lines[place][0]):
        if (room := room - len(lines[place][1]) - 1) < 0:
            break
        kept.append(place)
    rest = [f"... and {counted(len(lines) - len(kept), 'more line')}."] * (len(kept) < len(lines))
    return "\n".join([*(lines[place][1] for place in sorted(kept)), *rest])


def _alike(entries: Sequence[Entry]) -> list[list[Entry]]:
    """The same event on several nodes is one group. Twice on one node, it is two."""
    groups, times = dict[object, list[Entry]](), Counter[object]()
    for each in entries:
        what = (each.code or each.text, each.job, each.fault)
        times[what, each.node] += 1
        groups.setdefault((what, times[what, each.node]), []).append(each)
    return list(groups.values())


def _line(group: Sequence[Entry]) -> str:
    first, names = group[0], _nodes(group)
    if len(group) == 1:
        return f"{names}: {first.text}"
    names = names if len(names) <= _MAX_NAMES else f"{names[:_MAX_NAMES]}..."
    example = "" if all(each.text == first.text for each in group) else f", as on {first.node}"
    return f"{names} ({len(group):,} nodes{example}): {first.text}"


def _owner(entry: Entry) -> str:
    facts = {"user": entry.user, "account": entry.account, "array task": entry.array_id, "name": entry.job_name}
    return f"Job {entry.job}: " + ", ".join(f"{title} {value}" for title, value in facts.items() if value)


def _escaped(line: str) -> str:
    """In Slack, <!channel> notifies all. Other chat services do so for a bare @channel, which a word joiner breaks."""
    return re.sub(r"@(?=\w)", "@\u2060", html.escape(printable(line, _MAX_LINE), quote=False))
