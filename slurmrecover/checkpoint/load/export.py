"""Writes one key of a checkpoint as a safetensors file, or as a PEFT adapter. It needs no PyTorch."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from slurmrecover.checkpoint.adapters import CONFIG_FILE, WEIGHTS_FILE
from slurmrecover.checkpoint.load import blocks
from slurmrecover.checkpoint.load.saved_step import Entry, SavedArray, SavedStep
from slurmrecover.checkpoint.load.saved_tree import label_of
from slurmrecover.checkpoint.sharding.metadata import kind_of
from slurmrecover.checkpoint.state import arrays
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.shard_format import HEADER_LENGTH, encode_header, lay_out

Advance = Callable[[int], object]  # hears of the bytes that are written


class SafetensorsExport:
    """The arrays under one key, each of them whole."""

    def __init__(self, step: SavedStep, key: str) -> None:
        self._step = step
        self._arrays = {label_of(keys or (key,)): each for keys, each in whole_entry(step, key).arrays.items()}
        if not self._arrays:
            raise CheckpointError(f"{key!r} holds no arrays; choose another with --key.")
        self.what, self.size = repr(key), sum(each.meta.size for each in self._arrays.values())

    def write(self, path: Path, advance: Advance) -> None:
        with replacing(path) as draft:
            _write_safetensors(self._step, self._arrays, draft, advance)


class AdapterExport:
    """The adapters of a PEFT model, as its `save_pretrained()` lays them out."""

    def __init__(self, step: SavedStep, key: str) -> None:
        self._step, self._adapters = step, [each for each in step.notes.adapters if each.key == key]
        if not self._adapters:
            raise CheckpointError(f"{key!r} was not saved as a PeftModel; export it with --format safetensors.")
        if failed := next((each for each in self._adapters if each.problem), None):
            raise CheckpointError(
                f"The adapter {failed.name!r} cannot be exported, as {failed.problem}; "
                "restore() it in a script, and call the model's save_pretrained()."
            )
        self._arrays = {each.name: each for each in whole_entry(step, key).arrays.values()}
        self.what = f"the adapter{'s' * (len(self._adapters) > 1)} of {key!r}"
        self.size = sum(self._arrays[name].meta.size for each in self._adapters for name in each.weights.values())

    def files_in(self, folder: Path) -> list[Path]:
        return [folder / ("" if each.name == "default" else each.name) / WEIGHTS_FILE for each in self._adapters]

    def write(self, folder: Path, advance: Advance) -> None:
        """No file gets its name before all are written."""
        with contextlib.ExitStack() as drafts:
            for adapter, path in zip(self._adapters, self.files_in(folder), strict=True):
                drafts.enter_context(replacing(path.with_name(CONFIG_FILE))).write_text(adapter.config)
                chosen = {label: self._arrays[name] for label, name in adapter.weights.items()}
                _write_safetensors(self._step, chosen, drafts.enter_context(replacing(path)), advance)


def choose_key(step: SavedStep, key: str | None) -> str:
    if key is not None and key not in step.trees:
        raise CheckpointError(f"The checkpoint has no {key!r}; choose one of {list(step.trees)} with --key.")
    modules = [name for name, saved in step.trees.items() if kind_of(saved)[0] == "module"]
    for candidates in ({key} & set(step.trees), {"model"} & set(step.trees), modules, step.trees):
        if len(candidates) == 1:
            return str(next(iter(candidates)))
    raise CheckpointError(f"The checkpoint holds {list(step.trees)}; choose one with --key.")


def whole_entry(step: SavedStep, key: str) -> Entry:
    if name := (entry := step.entries([key])[key]).different_array:
        raise CheckpointError(f"{describe_difference(name)}; export one with --rank.")
    return entry


def describe_difference(name: str) -> str:
    return f"{name} is stored per rank, without sharding information to merge it"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the name for a draft, so that the file or folder appears whole or not at all."""
    draft = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for each in (draft, *draft.glob("*")) if draft.is_dir() else (draft,):
            os.fsync(descriptor := os.open(each, os.O_RDONLY))
            os.close(descriptor)
        if path.is_dir():  # a rename cannot replace a folder that holds files
            path.rename(old := draft.with_suffix(".old"))
            draft.rename(path)
            shutil.rmtree(old)
        else:
            draft.replace(path)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror}; choose another place.") from None
    finally:
        if os.path.exists(draft):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def _write_safetensors(step: SavedStep, saved: dict[str, SavedArray], path: Path, advance: Advance) -> None:
    parts = list(lay_out({label: each.meta for label, each in saved.items()}))
    text = encode_header({"format": "pt"}, parts)
    text += b" " * (-len(text) % 8)
    with open(path, "xb") as file:
        file.write(HEADER_LENGTH.pack(len(text)) + text)
        wanted = (block for part in parts for block in blocks.cut(part.name, part.meta))
        for _, array in blocks.read_in_batches(wanted, partial(step.read, saved)):
            advance(file.write(arrays.flat_bytes(array)))
