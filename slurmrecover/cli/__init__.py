"""The `slurmrecover` command. Each subcommand is a thin module, imported only when it runs."""

import io
import sys
from importlib import import_module
from typing import Any

import click
from click.shell_completion import CompletionItem

from slurmrecover.cli.commands import GROUPS, MODULES, SUMMARIES
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.version import VERSION


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUMMARIES:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(import_module(f"{__name__}.{MODULES.get(name, name)}"), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, SUMMARIES))
        for title, group in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in group.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [CompletionItem(name, help=text) for name, text in SUMMARIES.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SlurmRecoverError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION, prog_name="slurmrecover")
def main() -> None:
    """Recover Slurm jobs and nodes from GPU faults."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path is printed as its own bytes, in any locale
        sys.stdout.reconfigure(errors="surrogateescape")
