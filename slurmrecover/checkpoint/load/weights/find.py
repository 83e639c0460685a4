"""Tells what kind of checkpoint a path holds."""

import re
from pathlib import Path
from typing import NamedTuple

from slurmrecover.checkpoint.adapters import WEIGHTS_FILE
from slurmrecover.checkpoint.folder import Folder
from slurmrecover.checkpoint.load.weights import dcp, run, safetensors
from slurmrecover.checkpoint.load.weights.source import Source
from slurmrecover.errors import CheckpointError
from slurmrecover.protocol.ranks import RankId
from slurmrecover.storage.layout import numbers_in

_RUN, _DCP, _SAFETENSORS = "run", "dcp", "safetensors"
_USUAL_FILES = (f"model{safetensors.INDEX_ENDING}", "model.safetensors", WEIGHTS_FILE)


class Location(NamedTuple):
    """One checkpoint. Rank 0 finds it for all, since the newest of a run may change meanwhile."""

    kind: str
    path: str

    def open(self, timeout: float, identity: RankId, with_optimizers: bool) -> Source:
        path = Path(self.path)
        if self.kind == _RUN:
            return run.open_source(path, timeout, identity, with_optimizers)
        return (dcp.open_source if self.kind == _DCP else safetensors.open_source)(Folder(path, timeout), path)


def locate(path: Path, timeout: float) -> Location:
    folder = Folder(path, timeout)
    if folder.run_io(path.is_file):
        return Location(_DCP, str(path.parent)) if path.name == dcp.METADATA_FILE else Location(_SAFETENSORS, str(path))
    if not folder.run_io(path.is_dir):
        raise CheckpointError(
            f"init_from names {path}, which does not exist; name a file or a folder, and download a model first."
        )
    names = folder.run_io(folder.names, path)
    if any(re.match(r"rank-[0-9]{5}\.", name) for name in names):
        run.check_step(step := folder.run_io(path.resolve), timeout)
        return Location(_RUN, str(step))
    if found := folder.run_io(_find_foreign, path, names):
        return found
    if numbers_in(names, "attempt"):
        return Location(_RUN, str(run.newest_step(folder)))
    raise CheckpointError(
        f"init_from names {path}, which holds no DCP checkpoint, no safetensors and no slurmrecover run; "
        "pass the folder that does, or load it yourself when restore() returns None."
    )


def _find_foreign(path: Path, names: list[str]) -> Location | None:
    steps = [path / f"step-{number}" for number in numbers_in(names, "step")]  # as torchtitan keeps them
    if found := next((each for each in (path, *steps) if (each / dcp.METADATA_FILE).exists()), None):
        return Location(_DCP, str(found))
    usual = [name for name in _USUAL_FILES if name in names][:1]
    indexes, plain = (
        [name for name in names if name.endswith(end)] for end in (safetensors.INDEX_ENDING, ".safetensors")
    )
    if len(files := sorted(usual or indexes or plain)) > 1:
        raise CheckpointError(
            f"init_from names {path}, which holds {files[0]}, {files[1]} and no index; name one file."
        )
    return Location(_SAFETENSORS, str(path / files[0])) if files else None
