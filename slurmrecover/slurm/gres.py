"""Works out which GPU each of Slurm's GRES indexes stands for, from gres.conf."""

import os
import re
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from slurmrecover.core.model.faults import Gpu
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError
from slurmrecover.slurm.hostlist import expand
from slurmrecover.system.text import decode

USUAL_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")
_FIX = "set slurm.conf in the config to this node's slurm.conf, or list the device minors in gpus.gres_order"
_SETTING = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|(\S+))')


# A GPU's device minor, and for a MIG instance the minor of its file in /dev/nvidia-caps.
Device = tuple[int, int | None]
_FULL_FROM = (26, 5)
_MIG_SORTED_FROM = (23, 2, 7)  # before, their order depended on the one in which they were made


def devices_of(gpus: Sequence[Gpu], minors: Sequence[int]) -> list[Device]:
    instances: dict[int, list[int | None]] = {gpu.minor: [each.minor for each in gpu.instances] for gpu in gpus}
    return [(minor, cap) for minor in minors for cap in instances.get(minor) or [None]]


def with_gres_indexes(gpus: Sequence[Gpu], order: Sequence[Device]) -> tuple[Gpu, ...]:
    indexes = {device: index for index, device in enumerate(order)}
    return tuple(
        replace(
            gpu,
            index=indexes.get((gpu.minor, None)),
            instances=tuple(replace(each, index=indexes.get((gpu.minor, each.minor))) for each in gpu.instances),
        )
        for gpu in gpus
    )


def find_gres_conf(slurm_conf: str | None, release: tuple[int, ...]) -> Path:
    named = slurm_conf or os.environ.get("SLURM_CONF")
    folders = [Path(named).parent] if named else list(map(Path, USUAL_FOLDERS))
    for folder in folders:
        if (folder / "gres.conf").exists():
            return folder / "gres.conf"
    if release >= _FULL_FROM:  # a dynamic node needs none
        return Path(os.devnull)
    raise SlurmRecoverError(f"There is no gres.conf in {', '.join(map(str, folders))}; {_FIX}.")


async def find_order(slurm: SlurmCommands, slurm_conf: str | None, node: str, gpus: Sequence[Gpu]) -> list[Device]:
    try:
        release = await slurm.release()
    except SlurmError:
        if any(gpu.instances for gpu in gpus):
            raise
        release = ()  # a daemon that can still watch must not stop for that
    return gres_order(find_gres_conf(slurm_conf, release), node, gpus, release, _has_nvml_plugin(slurm.programs.folder))


def _has_nvml_plugin(programs: Path) -> bool:
    prefix = (programs / "scontrol").resolve().parents[1]
    return any(found for folder in ("lib*", "lib/*-gnu") for found in prefix.glob(f"{folder}/slurm*/gpu_nvml.so"))


def gres_order(
    gres_conf: Path, node: str, gpus: Sequence[Gpu], release: tuple[int, ...], has_nvml: bool = True
) -> list[Device]:
    """Slurm sorts by device file, then by each GPU's place in Links, which AutoDetect=nvml fills in PCI order."""
    lines = [line for line in _lines(gres_conf) if node in expand(line.get("nodename", node))]
    # A node's own line overrides the global one.
    detection = sorted((line for line in lines if "autodetect" in line), key=lambda line: "nodename" in line)
    finders = ("rsmi", "amdsmi") if any(gpu.amd for gpu in gpus) else ("nvml", "nvidia")
    finder = detection[-1]["autodetect"].lower() if detection else ""
    places = {
        device: _own_place(line.get("links", ""))
        for line in lines
        if line.get("name", "").lower() == "gpu"
        for device in _devices(line)
    }
    # That is the default of a dynamic node, and no other has GPUs without a line.
    if finder == "full" or (not (finder or places) and release >= _FULL_FROM):
        finder = finders[0] if has_nvml else finders[1]
    if finder in finders:
        minors = [gpu.minor for gpu in sorted(gpus, key=attrgetter("minor" if finder == "nvidia" else "pci"))]
        found = [device for device in devices_of(gpus, minors) if not places or device in places]
        if release < _MIG_SORTED_FROM and any(cap is not None for _, cap in found):
            raise SlurmRecoverError(
                "Before 23.02.7, Slurm's AutoDetect numbers MIG instances in an order that cannot be determined; "
                f"upgrade Slurm, or switch AutoDetect off and list them with MultipleFiles= in {gres_conf}."
            )
        return sorted(found, key=lambda each: () if each[1] is None else each)  # instances have no Links
    if not places:
        raise SlurmRecoverError(f"{gres_conf} gives node {node} no GPU with File= or AutoDetect={finders[0]}; {_FIX}.")
    return sorted(places, key=lambda device: (places[device], device[0], device[1] or 0))


def _devices(line: dict[str, str]) -> list[Device]:
    if not (files := expand(line.get("multiplefiles", ""))):
        return [(_minor(file), None) for file in expand(line.get("file", ""))]
    caps = [int(found[1]) for file in files if (found := re.search(r"/nvidia-cap([0-9]+)$", file))]
    card = next((file for file in files if re.search(r"/nvidia[0-9]+$", file)), files[0])
    return [(_minor(card), max(caps, default=None))]


def _own_place(links: str) -> float:
    return links.split(",").index("-1") if "-1" in links.split(",") else float("inf")


def _minor(file: str) -> int:
    for name in (os.path.realpath(file), file):
        if found := re.search(r"/(?:nvidia|renderD)([0-9]+)$", name):
            return int(found[1])
    raise SlurmRecoverError(f"gres.conf names {file}, which is not a GPU's device file; {_FIX}.")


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
