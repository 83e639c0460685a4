import re
from pathlib import Path

import click
from msgspec.structs import replace

from slurmrecover.admin.health import ask
from slurmrecover.cli.output import config_option
from slurmrecover.config import golden as golden_file
from slurmrecover.core.health import golden as goldens
from slurmrecover.errors import SlurmRecoverError


@click.group()
def golden() -> None:
    """Record the expected hardware and firmware for each node type."""


@golden.command()
@click.option("--kind", metavar="NAME", help="A name for this node type.  [default: derived from its GPUs]")
@click.option(
    "--nodes",
    multiple=True,
    metavar="PATTERN",
    help="Apply it only to nodes that match this pattern, such as 'a100-*'.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="The file to write, or - for standard output.",
)
@click.option("--force", is_flag=True, help="Record this node even if it fails the checklist, or a GPU cannot be read.")
@config_option
def capture(
    kind: str | None, nodes: tuple[str, ...], output: Path | None, force: bool, config_file: Path | None
) -> None:
    """Record this node as the reference for its node type. Other types in the file are kept."""
    if ranged := [each for each in nodes if re.search(r",|\[[^]]*([0-9]{2}-|-[0-9]{2})", each)]:
        raise click.UsageError(
            f"{ranged[0]!r} is a Slurm hostlist, not a pattern; give --nodes once for each pattern, such as 'gpu0*'."
        )
    report = ask(config_file, afresh=True)
    flaws = [each.text for each in report.findings if each.level == "failure" or (each.level == "unknown" and each.gpu)]
    if len((found := replace(goldens.capture(report.sample), nodes=nodes)).vbios) > 1:
        flaws.append(f"its GPUs have different VBIOS versions ({', '.join(found.vbios)})")
    if flaws and not force:
        raise SlurmRecoverError(f"This node is not a good reference: {flaws[0]}. Choose another, or give --force.")
    path = output or Path(report.golden_file)
    kinds = {} if path == Path("-") else golden_file.load(path)
    alike = (name for name, each in kinds.items() if (each.product, each.model) == (found.product, found.model))
    if kind is None:
        kind = next((name for name in alike if kinds[name].nodes == nodes), None) or _new_name(found, kinds)
    kinds[kind] = found
    if path == Path("-"):
        click.echo(golden_file.as_text(kinds), nl=False)
        return
    old = golden_file.save(path, kinds)
    click.echo(
        f"Wrote the node type {kind!r} to {path}" + (f"; the previous version is kept as {old.name}." if old else ".")
    )
    if unknown := [words for key, words in goldens.FIRMWARE.items() if key != "nic" and not getattr(found, key)]:
        click.echo(f"These could not be read, and will not be compared: {', '.join(unknown)}.")
    click.echo("Copy it to the other nodes, unless they share it. Each daemon reads it at its next sample.")


def _new_name(found: goldens.Golden, kinds: dict[str, goldens.Golden]) -> str:
    words = f"{found.gpus}x {' '.join(found.model)}" if found.gpus else " ".join(found.product) or "node"
    name = re.sub(r"\W+", "-", words.lower()).strip("-")
    return next(each for each in (name, *(f"{name}-{number + 2}" for number in range(len(kinds)))) if each not in kinds)
