"""What the reporting commands share."""

from pathlib import Path

import click
import msgspec

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_option = click.option(
    "--config", "config_file", type=click.Path(path_type=Path), help="The config whose rules and settings count."
)


def print_json(value: object) -> None:
    click.echo(msgspec.json.encode(value))
