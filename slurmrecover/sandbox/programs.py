"""Finds Slurm, munge and MariaDB, or unpacks a private copy of Debian's packages. Nothing is installed."""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurmrecover.errors import SlurmRecoverError

_PROGRAMS = (
    *("munged", "slurmctld", "slurmd", "slurmstepd"),
    *("sacct", "salloc", "sattach", "sbatch", "scancel", "scontrol", "sdiag", "sinfo", "squeue", "srun"),
)
DEBIAN_PACKAGES = (
    "munge",
    "libmunge2",
    "slurmctld",
    "slurmd",
    "slurm-client",
    "slurm-wlm-basic-plugins",
    "libslurm-dev",
)
RELEASES = {"22.05": "bookworm", "24.11": "trixie", "26.05": "forky"}  # and the Debian that packages each
_ACCOUNTING_PROGRAMS, _ACCOUNTING_PACKAGES = ("slurmdbd", "sacctmgr"), ("slurmdbd", "slurm-wlm-mysql-plugin")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_WHAT_TO_INSTALL = """\
The sandbox needs Slurm and munge, and fetches them by itself only on Debian. Install them, then run this again:
  Ubuntu:      sudo apt-get install slurmctld slurmd slurm-client munge
  RHEL family: sudo dnf install epel-release && sudo dnf install slurm slurm-slurmctld slurm-slurmd munge
  Otherwise:   put munged, slurmctld, slurmd, slurmstepd and Slurm's commands on PATH.
Their services need not be enabled or configured."""


@dataclass(frozen=True)
class Programs:
    """Where Slurm and munge are. A private copy also needs its libraries and plugins named."""

    paths: dict[str, Path]
    library_folders: tuple[Path, ...] = ()
    plugin_folder: Path | None = None


def find_programs(release: str = "", accounting: bool = False) -> Programs:
    """Without a release, this machine's Slurm, or else that of its Debian."""
    search = os.pathsep.join([*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"])
    wanted = (*_PROGRAMS, *_ACCOUNTING_PROGRAMS * accounting)
    installed = {name: Path(path) for name in wanted if (path := shutil.which(name, path=search))}
    if len(installed) == len(wanted) and not release:
        return Programs(installed)
    packages, root = (*DEBIAN_PACKAGES, *_ACCOUNTING_PACKAGES), private_root("slurm-wlm")
    if is_foreign := release and RELEASES[release] != platform.freedesktop_os_release().get("VERSION_CODENAME"):
        root = private_root(f"slurm{release}")
        unpack(packages, root, f"Slurm {release}", RELEASES[release], _bind_slurm)
    else:
        unpack(packages, root, "Slurm and munge")
    plugins = next(root.glob("usr/lib/*/slurm-wlm"))
    libraries = () if is_foreign else (plugins, plugins.parent, *root.glob("lib/*-linux-gnu"))
    return Programs({name: _program(root, name) for name in (*_PROGRAMS, *_ACCOUNTING_PROGRAMS)}, libraries, plugins)


def find_database() -> Path:
    """The folder above MariaDB's usr."""
    unpack(("mariadb-server-core", "mariadb-client-core"), root := private_root("mariadb"), "MariaDB")
    return root


def _program(root: Path, name: str) -> Path:
    """Debian's servers are named NAME-wlm until the package's install script links them."""
    return next(iter([*root.glob(f"usr/*bin/{name}"), *root.glob(f"usr/*bin/{name}-wlm")]))


def _bind_slurm(draft: Path, root: Path) -> None:
    plugins = next(draft.glob("usr/lib/*/slurm-wlm"))
    programs = [_program(draft, name) for name in (*_PROGRAMS, *_ACCOUNTING_PROGRAMS)]
    bind_to_own_libraries(draft, root, programs, [plugins, plugins.parent, *draft.glob("lib/*-linux-gnu")])
    _patchelf("--remove-rpath", *(each for each in plugins.glob("*.so") if not each.is_symlink()))


def bind_to_own_libraries(draft: Path, root: Path, programs: Sequence[Path], folders: Sequence[Path]) -> None:
    """Another Debian's programs need its C library, which must not reach the jobs through LD_LIBRARY_PATH."""
    loader = next(each for folder in folders for each in folder.glob("ld-linux*.so.*") if not each.is_symlink())
    _patchelf("--set-interpreter", root / loader.relative_to(draft), *programs)
    # Unlike a RUNPATH, a program's RPATH also holds for the libraries that it loads, unless they have their own.
    search = ":".join(str(root / folder.relative_to(draft)) for folder in folders)
    _patchelf("--force-rpath", "--set-rpath", search, *programs)


def _patchelf(*arguments: str | Path) -> None:
    unpack(("patchelf",), tool := private_root("patchelf"), "patchelf")
    _run(str(tool / "usr/bin/patchelf"), *map(str, arguments))


def private_root(of: str) -> Path:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    if release.get("ID") != "debian":
        raise SlurmRecoverError(_WHAT_TO_INSTALL)
    name = f"slurmrecover/{of}-debian{release.get('VERSION_ID', '')}"
    in_venv = Path(sys.prefix, "share", name)
    if in_venv.is_dir() or (sys.prefix != sys.base_prefix and os.access(sys.prefix, os.W_OK)):
        return in_venv
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", name)


def unpack(
    packages: Sequence[str], root: Path, what: str, suite: str = "", adapt: Callable[[Path, Path], None] | None = None
) -> None:
    """With what they need and this machine lacks, unless `root` exists. From another `suite`, with all they need."""
    if root.is_dir():
        return
    root.parent.mkdir(parents=True, exist_ok=True)
    with root.with_name(f"{root.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if root.is_dir():
            return
        print(f"Unpacking Debian's {what} into {root}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            work = Path(scratch)
            try:
                for package in _download(packages, work, suite):
                    _run("dpkg-deb", "--extract", str(package), str(work / "root"))
                if adapt:
                    adapt(work / "root", root)
            except subprocess.CalledProcessError as error:
                said = "".join(error.stderr.strip().splitlines()[-1:])
                raise SlurmRecoverError(
                    f"Could not fetch {what}, because {error.cmd[0]} failed ({said}); check that apt reaches "
                    f"its mirror, or install these packages: {' '.join(packages)}."
                ) from None
            (work / "root").rename(root)


def _download(packages: Sequence[str], work: Path, suite: str) -> list[Path]:
    """With package lists of our own, apt needs no root and leaves the system's state alone."""
    for folder in ("lists/partial", "archives/partial"):
        (work / folder).mkdir(parents=True)
    options = (f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}", "Debug::NoLocking=1")
    # apt runs the system's hooks, such as cache cleaners, unless they are cleared after its own files.
    (work / "apt.conf").write_text("#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n")
    apt: tuple[str, ...] = ("apt-get", "-qq", "-c", str(work / "apt.conf"), *(f"-o{option}" for option in options))
    if suite:
        sources = _run(*apt, "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
        if (mirror := next((each for each in sources if each.rstrip("/").endswith("/debian")), None)) is None:
            raise SlurmRecoverError("apt has no Debian mirror to fetch that release from; add one to its sources.")
        (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n")
        (work / "status").touch()
        own = (f"Etc::SourceList={work}/sources.list", "Etc::SourceParts=-", f"State::status={work}/status")
        apt += tuple(f"-oDir::{option}" for option in own)
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
    return sorted((work / "archives").glob("*.deb"))


def _run(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True).stdout
