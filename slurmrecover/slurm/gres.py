"""Works out which GPU each of Slurm's GRES indexes stands for, from gres.conf."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from slurmrecover.core.faults import Gpu
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.slurm.hostlist import expand
from slurmrecover.text import decode

_USUAL_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")
_FIX = "set slurm.conf in the config to this node's slurm.conf, or list the device minors in gpus.gres_order"
_SETTING = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|(\S+))')


def with_gres_indexes(gpus: Sequence[Gpu], minors: Sequence[int]) -> tuple[Gpu, ...]:
    return tuple(replace(gpu, index=minors.index(gpu.minor) if gpu.minor in minors else None) for gpu in gpus)


def find_gres_conf(slurm_conf: str | None) -> Path:
    named = slurm_conf or os.environ.get("SLURM_CONF")
    folders = [Path(named).parent] if named else list(map(Path, _USUAL_FOLDERS))
    for folder in folders:
        if (folder / "gres.conf").exists():
            return folder / "gres.conf"
    raise SlurmRecoverError(f"There is no gres.conf in {', '.join(map(str, folders))}; {_FIX}.")


def minors_in_gres_order(gres_conf: Path, node: str, gpus: Sequence[Gpu]) -> list[int]:
    """Slurm sorts by device file, then by each GPU's place in Links, which AutoDetect fills in PCI order."""
    lines = [line for line in _lines(gres_conf) if node in expand(line.get("nodename", node))]
    # A node's own line overrides the global one.
    detection = sorted((line for line in lines if "autodetect" in line), key=lambda line: "nodename" in line)
    detects = bool(detection) and detection[-1]["autodetect"].lower() in ("nvml", "nvidia")
    places = {
        _minor(file): _own_place(line.get("links", ""))
        for line in lines
        if line.get("name", "").lower() == "gpu"
        for file in expand(line.get("file", ""))
    }
    if detects:
        return [gpu.minor for gpu in sorted(gpus, key=lambda gpu: gpu.pci) if not places or gpu.minor in places]
    if not places:
        raise SlurmRecoverError(f"{gres_conf} gives node {node} no GPU with File= or AutoDetect=nvml; {_FIX}.")
    return sorted(places, key=lambda minor: (places[minor], minor))


def _own_place(links: str) -> float:
    return links.split(",").index("-1") if "-1" in links.split(",") else float("inf")


def _minor(file: str) -> int:
    for name in (os.path.realpath(file), file):
        if found := re.search(r"/nvidia([0-9]+)$", name):
            return int(found[1])
    raise SlurmRecoverError(f"gres.conf names {file}, which is not an NVIDIA device file; {_FIX}.")


def _lines(path: Path) -> Iterator[dict[str, str]]:
    try:
        text = decode(path.read_bytes(), errors="replace")
    except OSError as error:
        raise SlurmRecoverError(f"Cannot read {path} ({error.strerror}); {_FIX}.") from None
    for line in re.sub(r"\\\s*\n", "", re.sub(r"#[^\r\n]*", "", text)).splitlines():
        if included := re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE):
            yield from _lines(path.parent / included[1])
        else:
            yield {key.lower(): quoted or bare for key, quoted, bare in _SETTING.findall(line)}
