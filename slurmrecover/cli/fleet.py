import importlib.util
import os
import sys
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import click
from msgspec.structs import replace

from slurmrecover.cli.output import json_option, print_json
from slurmrecover.config import loader, schema
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import fleet_client
from slurmrecover.slurm import hostlist
from slurmrecover.system.resources import UNITS_PYTHON, bundled
from slurmrecover.system.text import counted, printable, readable

_LIBRARIES = ("alembic", "dateutil", "jinja2", "plotly", "psycopg", "sqlalchemy", "starlette", "uvicorn")
_SERVICES_DATABASE = "/var/lib/slurmrecover-fleet/fleet.sqlite"
_FILE = click.Path(dir_okay=False, path_type=Path)
_Command = TypeVar("_Command", bound=Callable[..., Any])
_database_option = click.option(
    "--db",
    "location",
    metavar="URL",
    default=lambda: _SERVICES_DATABASE if os.access(_SERVICES_DATABASE, os.W_OK) else "fleet.sqlite",
    envvar="SLURMRECOVER_DB",
    show_default="the service's file, or else ./fleet.sqlite",
    show_envvar=True,
    help="The database: a file, sqlite:///FILE or postgresql://USER@HOST/DATABASE.",
)


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, _LIBRARIES)):
        raise SlurmRecoverError(
            f"This needs the optional 'fleet' dependencies. In a clone: {sys.executable} -m pip install '.[fleet]'"
        )


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _days_option(name: str, default: float | None, least: float, what: str) -> Callable[[_Command], _Command]:
    kind = click.FloatRange(least, 100_000)
    return click.option(f"--keep-{name}", type=kind, default=default, show_default=True, metavar="DAYS", help=what)


def _names(patterns: tuple[str, ...]) -> list[str]:
    return [name for pattern in patterns for name in hostlist.expand(readable(pattern))]


@click.group()
@click.pass_context
def fleet(context: click.Context) -> None:
    """Collect faults and health data from all nodes, and show them on a dashboard."""
    if context.invoked_subcommand not in ("status", "summary", "token"):
        require_extra()


@fleet.command()
def unit() -> None:
    """Print a systemd unit that runs the collector from this installation."""
    click.echo(
        bundled("systemd/slurmrecover-fleet.service").read_text().replace(UNITS_PYTHON, sys.executable), nl=False
    )


@fleet.command()
@_database_option
@click.option("--port", type=click.IntRange(0, 65535), default=9878, show_default=True, help="The port to listen on.")
@click.option(
    "--address",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any except loopback needs TLS, and --credentials or --munge.",
)
@click.option("--credentials", type=_FILE, help="The credentials file written by fleet token.")
@click.option(
    "--munge", is_flag=True, help="Accept MUNGE credentials. Root may report, and users may read their own jobs."
)
@click.option("--munge-socket", metavar="PATH", help="The socket of munged, if it is not MUNGE's default.")
@click.option(
    "--tls-name",
    metavar="HOST",
    help="Serve HTTPS with a self-signed certificate, HOST.crt, created at the first start.",
)
@click.option("--tls-cert", type=_FILE, help="Serve HTTPS with this PEM certificate chain.")
@click.option("--tls-key", type=_FILE, help="The certificate's private key, if it is in a separate file.")
@click.option("--allow-http", is_flag=True, help="Allow plain HTTP on a network. Others can then read the tokens.")
@click.option(
    "--slurm-interval",
    type=click.FloatRange(0, 300),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How often to ask Slurm for drained and down nodes. 0 means never.",
)
@click.option(
    "--webhook-url-file",
    metavar="FILE",
    help="A file with a webhook URL for all nodes' incidents. Or set $SLURMRECOVER_WEBHOOK_URL.",
)
@click.option("--webhook-token-file", metavar="FILE", help="A file with a bearer token for the webhook.")
@click.option(
    "--webhook-send",
    type=click.Choice(["incidents", "alerts"]),
    default="incidents",
    show_default=True,
    help="Post all incidents, or only the alerts that need a person.",
)
@click.option(
    "--webhook-format",
    type=click.Choice(["auto", "json", "slack"]),
    default="auto",
    show_default=True,
    help="Post JSON, or only text for Slack. auto chooses by the URL.",
)
@click.option(
    "--webhook-delay",
    type=click.FloatRange(0.1, 300),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="Post a message once no event has arrived for this long.",
)
@_days_option("samples", 1, 0.01, "How long to keep per-minute samples.")
@_days_option("hours", 7, 1, "How long to keep hourly totals.")
@_days_option("events", 90, 1, "How long to keep timelines.")
@_days_option("history", None, 1, "How long to keep faults, interruptions and daily totals.  [default: forever]")
def serve(location: str, port: int, address: str, credentials: Path | None, **options: Any) -> None:
    """Run the collector and its dashboard."""
    from slurmrecover.fleet import serving
    from slurmrecover.fleet.access import Access
    from slurmrecover.fleet.credentials import Credentials
    from slurmrecover.fleet.server import Duties
    from slurmrecover.fleet.store.retention import Retention

    def group(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in options.items() if name.startswith(prefix)}

    endpoint = serving.Endpoint(address, port, _certificate(**group("tls_")), options["allow_http"])
    access = Access(Credentials(credentials, _say) if credentials else None, options["munge"], options["munge_socket"])
    # The URL is a secret, so it is no option: every user can read a command line.
    webhook = schema.Webhook(os.environ.get("SLURMRECOVER_WEBHOOK_URL"), **group("webhook_"))
    duties = Duties(Retention(**group("keep_")), webhook, loader.slurm_settings(), options["slurm_interval"])
    serving.serve(location, endpoint, access, duties, _say)


def _certificate(name: str | None, cert: Path | None, key: Path | None) -> tuple[Path, Path | None] | None:
    from slurmrecover.fleet.certificate import own_certificate

    if (key and not cert) or (name and cert):
        raise click.UsageError("Give either --tls-name, or --tls-cert and optionally --tls-key.")
    if name:
        return own_certificate(name, Path(os.environ.get("STATE_DIRECTORY", ".")))
    return (cert, key) if cert else None


@fleet.command()
@click.option(
    "--credentials", type=_FILE, required=True, help="The collector's credentials file. It is created if missing."
)
@click.option(
    "--node", "nodes", multiple=True, metavar="NAMES", help="Create tokens for these nodes, such as 'gpu[001-128]'."
)
@click.option(
    "--viewer", "viewers", multiple=True, metavar="NAME", help="Create a read-only token for this person or program."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the tokens to NAME.token files in this folder.",
)
def token(credentials: Path, nodes: tuple[str, ...], viewers: tuple[str, ...], output: Path | None) -> None:
    """Create tokens for nodes or viewers. A new token replaces the old one, and is shown only once."""
    from slurmrecover.fleet.credentials import Identity, issue

    owners = [*(Identity("node", name) for name in _names(nodes)), *(Identity("viewer", name) for name in viewers)]
    if not owners or (len(owners) > 1 and not output) or (nodes and viewers):
        raise click.UsageError("Give --node or --viewer, and for more than one token -o FOLDER.")

    def hand_over(tokens: dict[Identity, str]) -> None:
        os.umask(0o077)
        for owner, secret in tokens.items():
            if output:
                output.mkdir(parents=True, exist_ok=True)
                (output / f"{owner.name}.token").write_text(f"{secret}\n")
            else:
                click.echo(secret)

    issue(credentials, owners, hand_over)
    if output:
        _say(f"Wrote {counted(len(set(owners)), 'token')} to {output}. Give each only to its owner.")


def _page_options(command: _Command) -> _Command:
    options = [
        _database_option,
        click.option(
            "--url",
            envvar="SLURMRECOVER_FLEET_URL",
            show_envvar=True,
            help="Query the collector at this URL instead of a database.",
        ),
        click.option(
            "--token-file",
            envvar="SLURMRECOVER_FLEET_TOKEN_FILE",
            show_envvar=True,
            help="A file with a viewer token. If fleet.munge is set, root needs none.",
        ),
        click.option("--ca-file", help="The CA that signed the collector's certificate.  [default: fleet.ca_file]"),
        click.option("--allow-http", is_flag=True, help="Allow sending the token without TLS."),
        click.option(
            "--rows", type=click.IntRange(1), default=20, show_default=True, help="How many rows of each table to show."
        ),
        json_option,
    ]
    return reduce(lambda decorated, option: option(decorated), reversed(options), command)


def _show(name: str, query: dict[str, str], location: str, rows: int, as_json: bool, **collector: Any) -> None:
    if collector["url"]:
        _show_remote(name, query if as_json else query | {"text": "1", "rows": str(rows)}, collector)
        return
    require_extra()
    from slurmrecover.fleet import exports, pages
    from slurmrecover.fleet.selection import Selection
    from slurmrecover.fleet.store.database import Database

    with Database(location, must_exist=True).reading() as connection:
        selection = Selection(connection, query, time.time())
        page = pages.labelled(pages.ROUTES["/" if name == "now" else f"/{name}"](selection), selection)
    if as_json:
        print_json(exports.as_plain_data(page, selection))
    else:
        click.echo("\n".join(exports.as_lines(page, rows)))


def _show_remote(name: str, query: dict[str, str], given: dict[str, Any]) -> None:
    """The config's own collector is reached as the config says. No other gets a credential that was not given."""
    settings = loader.load_leniently().fleet
    if (settings.url or "").rstrip("/") != given["url"].rstrip("/"):
        settings = schema.Fleet()
    chosen = {key: value for key, value in given.items() if value} | {"token_file": given["token_file"]}
    try:
        text = fleet_client.page(
            replace(settings, **chosen, munge=settings.munge and not given["token_file"]), name, query
        )
    except SlurmRecoverError as error:
        raise SlurmRecoverError(f"Cannot query the collector at {given['url']}: {error}") from None
    click.echo("\n".join(map(printable, text.splitlines())) if "text" in query else text)


@fleet.command()
@_page_options
def status(**options: Any) -> None:
    """Show what is broken now."""
    _show("now", {}, **options)


@fleet.command()
@_page_options
@click.option(
    "--range",
    "span",
    type=click.Choice(["24h", "7d", "30d", "90d"]),
    default="7d",
    show_default=True,
    help="The period to summarise.",
)
def summary(span: str, **options: Any) -> None:
    """Summarise the last week: faults, their cost, the affected jobs, and nodes still out of service."""
    _show("summary", {"range": span}, **options)


@fleet.command()
@_database_option
@click.argument("nodes", nargs=-1, required=True)
def retire(location: str, nodes: tuple[str, ...]) -> None:
    """Stop expecting reports from NODES. Their history is kept."""
    from slurmrecover.fleet.store import retention
    from slurmrecover.fleet.store.database import Database

    retention.retire(Database(location, must_exist=True), names := _names(nodes), time.time())
    click.echo(f"Retired {counted(len(names), 'node')}.")


@fleet.command("import")
@_database_option
@click.argument("names", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--fleet-size", type=click.IntRange(1, 10**6), help="How many nodes the files cover, including healthy ones."
)
@click.option("--gpus", type=click.IntRange(1, 64), help="GPUs per node.  [default: 8]")
@click.option("--model", help="The GPU model of those nodes.")
@click.option("--zone", help="The zone of those nodes.")
@click.option("--region", help="The region of those nodes.")
@click.option("--node", help="The node name, for a log that has no host names.")
@click.option("--start", metavar="TIME", help="The start time of a trace, or the boot time of a log without dates.")
@click.option("--dates", type=click.Choice(["dmy", "mdy"]), help="How to read an ambiguous date such as 01/02/2025.")
@click.option(
    "--timezone", metavar="NAME", help="The zone for times that have none, such as UTC.  [default: this machine's]"
)
@click.option(
    "--replace",
    "replaces",
    type=click.IntRange(1, 10**9),
    multiple=True,
    metavar="IMPORT",
    help="Replace the import with this number.",
)
@click.option("--add", is_flag=True, help="Do not replace any import, even one that these files seem to correct.")
def import_(
    location: str,
    names: tuple[str, ...],
    fleet_size: int | None,
    gpus: int | None,
    node: str | None,
    start: str | None,
    dates: str | None,
    timezone: str | None,
    replaces: tuple[int, ...],
    add: bool,
    **labels: str | None,
) -> None:
    """Import past faults from kernel logs, a CSV or a trace. A corrected import replaces the earlier one."""
    from slurmrecover.fleet.importing import dates as reading
    from slurmrecover.fleet.importing import files, past
    from slurmrecover.fleet.store.database import Database

    if add and replaces:
        raise click.UsageError("Give either --add or --replace.")
    try:
        zone = ZoneInfo(timezone) if timezone else None
    except (KeyError, ValueError, OSError):
        raise click.BadParameter("give a name such as UTC or Europe/Berlin.", param_hint="--timezone") from None
    try:
        is_day_first = dates == "dmy" if dates else reading.is_day_first({start or "": "--start"})
        began = reading.moment(start, is_day_first, zone) if start else None
    except ValueError as error:
        raise click.BadParameter(f"{error}; write it like 2025-03-31 14:07.", param_hint="--start") from None
    given = {name: printable(value, 120) for name, value in labels.items() if value is not None}
    day_first, replaced = dates == "dmy" if dates else None, replaces if add or replaces else None
    options = past.Options(given, gpus, fleet_size, node, began, day_first, zone, replaced)
    found = files.read(names, options, lambda text: _say(f"Warning: {text}"))
    paths = readable("\n".join(sorted(map(os.path.realpath, names))))
    click.echo("\n".join(past.store(Database(location), found, paths, options)))


@fleet.command()
@_database_option
@json_option
def imports(location: str, as_json: bool) -> None:
    """List the active imports."""
    from slurmrecover.admin.health_text import table
    from slurmrecover.fleet.importing import past
    from slurmrecover.fleet.store.database import Database

    found = past.listed(Database(location, must_exist=True))
    if as_json:
        print_json({"imports": found})
    elif found:
        rows = [[str(cell or "-") for cell in each.values()] for each in found]
        click.echo("\n".join(table([[key.upper() for key in found[0]], *rows], "<")))
    else:
        click.echo("Nothing has been imported.")


@fleet.command("undo-import")
@_database_option
@click.argument("number", type=click.IntRange(1, 10**9), required=False)
def undo_import(location: str, number: int | None) -> None:
    """Undo an import, by default the last one. Any import that it replaced becomes active again."""
    from slurmrecover.fleet.store.database import Database
    from slurmrecover.fleet.store.imports import undo

    with Database(location, must_exist=True).writing() as connection:
        number, restored = undo(connection, number)
    click.echo(" ".join([f"Undid import {number}.", *(f"Import {each} is active again." for each in restored)]))
