from pathlib import Path

import click
from rich import filesize

from slurmrecover.checkpoint.adapters import WEIGHTS_FILE
from slurmrecover.checkpoint.folder import DIVERGED, Condition
from slurmrecover.checkpoint.load import inspect
from slurmrecover.checkpoint.load.export import AdapterExport, SafetensorsExport, choose_key
from slurmrecover.checkpoint.load.export_dcp import DcpExport, is_replaceable
from slurmrecover.checkpoint.load.inspect import ListedStep, open_folder, survey, verified
from slurmrecover.checkpoint.load.saved_step import SavedStep
from slurmrecover.checkpoint.runtime.lock import describe_pins
from slurmrecover.cli.output import json_option, print_json
from slurmrecover.cli.progress import progress_bar
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.layout import DamagedError
from slurmrecover.system.text import local_time, warn

_directory = click.argument("directory", type=click.Path(path_type=Path))
_step = click.argument("step", type=click.IntRange(0))
_attempt = click.option(
    "--attempt",
    type=click.IntRange(1),
    help="Which run's step to use, if several saved it. By default, the current run's.",
)


@click.group()
def checkpoint() -> None:
    """List, verify, export, pin or roll back checkpoints."""


@checkpoint.command("list")
@_directory
@json_option
def list_steps(directory: Path, as_json: bool) -> None:
    """List the saved steps, newest first, without reading their shards."""
    _show(directory, survey(open_folder(directory)), as_json, "complete")


@checkpoint.command()
@_directory
@click.option("--step", type=click.IntRange(0), help="Verify only this step.")
@json_option
def verify(directory: Path, step: int | None, as_json: bool) -> None:
    """Verify all checksums. Exits with 1 if a step is damaged, or if none is usable."""
    folder = open_folder(directory)
    listed, known = survey(folder, step), set[Path]()
    with progress_bar("Verifying", sum(each.size for each in listed if each.condition.is_whole)) as advance:
        listed = [verified(folder, each, advance, known) for each in listed]
    if listed or as_json:
        _show(directory, listed, as_json, "verified")
    inspect.newest_usable(directory, listed, step)
    if damaged := [each.step for each in listed if each.condition is Condition.DAMAGED]:
        raise CheckpointError(f"Step {damaged[0]} is damaged; a restore skips it, and later saves remove it.")


@checkpoint.command()
@_directory
@click.argument("name", metavar="OUT")
@click.option(
    "--format",
    "kind",
    type=click.Choice(["safetensors", "peft", "dcp"]),
    help="By default, peft for a PeftModel (unless OUT names a .safetensors file), and otherwise safetensors.",
)
@click.option(
    "--key", help="The key of the state to export. By default, 'model' or the only module; for dcp, all keys."
)
@click.option("--step", type=click.IntRange(0), help="The step to export. By default, the newest.")
@_attempt
@click.option(
    "--rank", type=click.IntRange(0), help="Export only this rank's values, for state that differs between ranks."
)
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
def export(
    directory: Path,
    name: str,
    kind: str | None,
    key: str | None,
    step: int | None,
    attempt: int | None,
    rank: int | None,
    force: bool,
) -> None:
    """Export a checkpoint as one safetensors file, a PEFT adapter or a DCP folder. OUT may be a model's folder."""
    folder = open_folder(directory)
    listed = [each for each in survey(folder, step) if attempt in (None, each.attempt)]
    try:
        chosen = inspect.choose(folder, listed, step)
        plan, out = _plan_export(SavedStep(folder, chosen.snapshot, chosen.ranks, rank), name, kind, key, force)
        with progress_bar("Exporting", plan.size) as advance:
            plan.write(out, advance)
    except DamagedError as error:
        raise CheckpointError(f"That step is damaged: {error}; choose an earlier step with --step.") from None
    how = " as safetensors" * (isinstance(plan, SafetensorsExport) and out.suffix != ".safetensors")
    click.echo(f"Wrote {plan.what} of step {chosen.step} to {out}{how}, {filesize.decimal(plan.size)}.")
    for left_out, why in plan.left_out.items() if isinstance(plan, DcpExport) else ():
        warn(f"{left_out!r} is left out, as {why}")
    if chosen.condition is Condition.DIVERGED:
        warn(f"in that step {DIVERGED}")
    elif newer_steps := [
        each.step
        for each in listed
        if each.snapshot > chosen.snapshot and each.condition.is_whole and not each.abandoned
    ]:
        warn(f"step {newer_steps[0]} is newer, but {DIVERGED}")


@checkpoint.command()
@_directory
@_step
@_attempt
def pin(directory: Path, step: int, attempt: int | None) -> None:
    """Protect a step from deletion. This is safe while the job runs."""
    (folder := open_folder(directory)).run_io(inspect.pin, folder, step, attempt)
    click.echo(f"Step {step} is pinned.")


@checkpoint.command()
@_directory
@_step
@_attempt
def unpin(directory: Path, step: int, attempt: int | None) -> None:
    """Allow a pinned step to be deleted. The job's next checkpoint deletes it, unless another rule keeps it."""
    (folder := open_folder(directory)).run_io(inspect.unpin, folder, step, attempt)
    click.echo(f"Step {step} is no longer pinned.")


@checkpoint.command()
@_directory
@_step
@_attempt
def rollback(directory: Path, step: int, attempt: int | None) -> None:
    """Make the next run resume after STEP. Nothing is deleted: the later steps are pinned."""
    later = (folder := open_folder(directory)).run_io(inspect.roll_back, folder, step, attempt)
    click.echo(f"The next run resumes after step {step}" + (f", and {describe_pins(later)}" if later else "."))


def _plan_export(
    saved: SavedStep, name: str, kind: str | None, key: str | None, force: bool
) -> tuple[SafetensorsExport | AdapterExport | DcpExport, Path]:
    out = Path(name)
    if kind == "dcp":
        if not (out.is_dir() and not any(out.iterdir())):
            _check_free(out, force, is_replaceable(out))
        return DcpExport(saved, key), out.resolve()
    key, is_folder = choose_key(saved, key), name.endswith("/") or out.is_dir()
    suits_adapter = is_folder or out.name == WEIGHTS_FILE or out.suffix != ".safetensors"
    if kind == "peft" or (not kind and suits_adapter and any(each.key == key for each in saved.notes.adapters)):
        adapter, out = AdapterExport(saved, key), out.parent if out.name == WEIGHTS_FILE else out
        for file in adapter.files_in(out):
            _check_free(file, force, file.is_file())
        return adapter, out
    file = out / "model.safetensors" if is_folder else out
    _check_free(file, force, file.is_file())
    return SafetensorsExport(saved, key), file


def _check_free(path: Path, force: bool, may_replace: bool) -> None:
    if path.exists() and not (force and may_replace):
        raise CheckpointError(f"{path} exists; choose another name{', or add --force' if may_replace else ''}.")


def _show(directory: Path, listed: list[ListedStep], as_json: bool, word_for_whole: str) -> None:
    if as_json:
        print_json({"checkpoints": listed})
        return
    if not listed:
        click.echo(f"{directory} has no checkpoint.")
        return
    resumed = next((each for each in listed if each.is_usable), None)
    click.echo(f"{'STEP':>9} {'ATTEMPT':>7} {'RANKS':>5} {'SIZE':>10}  {'WRITTEN':<19}  CONDITION")
    for each in listed:
        written = local_time(each.written_at) if each.written_at else "-"
        condition = f"{each.condition.value}: {each.problem}" if each.problem else word_for_whole
        condition += ", newest" if each is resumed else ""
        condition += ", pinned" * each.pinned + ", flushed" * (each.condition.is_whole and not each.planned)
        condition += "" if each.metric is None else f", metric {each.metric:g}" + " (best)" * each.best
        condition += "; abandoned, since a later run resumed from an earlier step" * each.abandoned
        size = filesize.decimal(each.size)
        click.echo(f"{each.step:>9} {each.attempt:>7} {each.ranks or '-':>5} {size:>10}  {written:<19}  {condition}")
