from pathlib import Path

import click
import msgspec

from slurmrecover.cli.output import config_option, json_option, print_json
from slurmrecover.config import loader
from slurmrecover.rules import table, wording

_FIRST_SXID = 10_000


@click.command()
@click.argument("code", type=int)
@config_option
@json_option
def xid(code: int, config_file: Path | None, as_json: bool) -> None:
    """Explain an Xid error, and how the daemon responds to it. A five-digit code is an NVSwitch SXid."""
    rules = table.build((loader.load(config_file) if config_file else loader.load_if_readable()).rules)
    is_switch = code >= _FIRST_SXID
    label, entry = f"{'SXid' if is_switch else 'Xid'} {code}", (rules.sxids if is_switch else rules.xids).get(code)
    if as_json:
        facts = msgspec.structs.asdict(entry.diagnosis) if entry else {"explanation": None, "remedy": "none"}
        shown = {key: facts.get(key) for key in ("explanation", "severity", "scope", "culprit", "restart")}
        kind = "sxid" if is_switch else "xid"
        print_json({"kind": kind, "code": code, "known": bool(entry), "action": facts["remedy"], **shown})
    elif entry:
        click.echo("\n".join(wording.explain(label, entry)))
    elif is_switch:
        click.echo(
            f"{label} has no rule of its own, so the response depends on its log line. A non-fatal one is only "
            "recorded."
        )
        click.echo("\n".join(wording.explain("If it says Fatal", rules.named["sxid-fatal"])))
    else:
        click.echo(
            f"{label} is unknown. The daemon records it and never acts on it, unless rules.xids in the config says how."
        )
