"""What the reporting commands share."""

from pathlib import Path

import click

from slurmrecover.system import json_codec

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_option = click.option(
    "--config",
    "config_file",
    type=click.Path(path_type=Path),
    help="Use the rules and settings in this config file.",
)


def print_json(value: object) -> None:
    click.echo(json_codec.encode(value))
