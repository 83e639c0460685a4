"""conda-forge's Python, cut down to what we run, with slurmrecover and its libraries installed."""

import json
import os
import platform
import re
import shutil
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from common import DOCS, GLIBC, HOME, SOURCE, BuildError, Component, files_in, run

# A keeper imports its compressor late, perhaps after an upgrade. So a change here needs a line in the changelog.
_PYTHON = "python3.12"
_EXTRAS = "compression,fleet"
# Tools for developers, and the modules that would bring Tk, ncurses, and readline with its GPL.
_UNUSED = shutil.ignore_patterns(
    *("__pycache__", "site-packages", "config-3.*", "ensurepip", "venv", "lib2to3", "pydoc_data", "idlelib"),
    *("test", "_test*", "_ctypes_test*", "xx*", "_xx*", "turtle*", "*tkinter*", "*curses*", "readline.*"),
    *("nis.*", "crypt.py", "_crypt.*"),
)
_UNUSED_OF_LIBRARIES = (
    *("bin", "share", "*.dist-info/direct_url.json", "numpy/**/tests", "zstandard/_cffi.*"),
    *("plotly/labextension", "plotly/package_data/widgetbundle.js"),  # for Jupyter
)


def lay_out(root: Path, work: Path) -> list[Component]:
    conda, home = work / "conda", root / HOME
    site_packages = home / "lib" / _PYTHON / "site-packages"
    print("Fetching Python")
    run(
        *("micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge", "--no-pyc"),
        *("--always-copy", "--prefix", conda, "--relocate-prefix", "/" / HOME),
        *(_PYTHON.replace("python", "python="), "pip", "libstdcxx"),
        env=os.environ | {"CONDA_OVERRIDE_GLIBC": "{}.{}".format(*GLIBC)},
    )
    shutil.copytree(conda / "lib" / _PYTHON, site_packages.parent, ignore=_UNUSED)
    (home / "bin").mkdir()
    shutil.copy(conda / "bin" / _PYTHON, python := home / "bin/python")
    run("strip", "--strip-unneeded", *_binaries(home))
    # $ORIGIN needs /proc, which the chroot of an image may lack.
    run("patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/../lib:/{HOME}/lib", python)

    print("Installing slurmrecover and its libraries")
    _install(conda, root / "usr/share/slurmrecover", site_packages)
    _copy_shared_libraries(conda, home)
    # By hash, since images and package managers change the files' times, and users cannot write a fresh cache.
    how = ("-q", "-f", "-j0", "--invalidation-mode=checked-hash", "-s", root, "-p", "/")
    run(python, "-IB", "-m", "compileall", *how, site_packages.parent)
    return sorted([*_conda_components(conda, root), *_pip_components(site_packages)])


def require_portable(root: Path, build_folders: Sequence[Path]) -> None:
    # A folder such as /src is also a part of harmless paths, so a match must begin where a path does.
    ours = re.compile(b"|".join(rb"(?<![\w./-])%s/" % re.escape(bytes(folder)) for folder in build_folders))
    for path in files_in(root):
        content = path.read_bytes()
        if any(bytes(folder) in content for folder in build_folders) and (found := ours.search(content)):
            raise BuildError(f"/{path.relative_to(root)} names this machine's {found[0].decode()}; build elsewhere.")
    for path in _binaries(root):
        needs = re.findall(r"Name: GLIBC_(\d+)\.(\d+)", run("readelf", "--version-info", "--wide", path))
        if any((int(major), int(minor)) > GLIBC for major, minor in needs):
            raise BuildError(f"/{path.relative_to(root)} needs too new a glibc; choose an older release of it.")


def _install(conda: Path, wheels: Path, site_packages: Path) -> None:
    """The wheel stays in the package, for users to install into their jobs' environments."""
    pip = (conda / "bin/python", "-I", "-m", "pip", "--quiet", "--disable-pip-version-check")
    run(*pip, "wheel", "--no-deps", "--wheel-dir", wheels, SOURCE)
    # Left to itself, pip would choose wheels for this machine's glibc.
    tags = ["manylinux2014", *(f"manylinux_{GLIBC[0]}_{minor}" for minor in range(17, GLIBC[1] + 1))]
    run(
        *(*pip, "install", "--no-compile", "--root-user-action=ignore", "--only-binary=:all:"),
        *(f"--platform={tag}_{platform.machine()}" for tag in reversed(tags)),
        *("--target", site_packages, f"{next(wheels.glob('*.whl'))}[{_EXTRAS}]"),
    )
    run("rm", "-r", *(path for pattern in _UNUSED_OF_LIBRARIES for path in site_packages.glob(pattern)))
    # Not those that a wheel's builder has rewritten to find their libraries, which strip can damage.
    linking = {
        path: run("readelf", "--dynamic", path) for path in _binaries(site_packages) if ".libs/" not in str(path)
    }
    run("strip", "--strip-debug", *(path for path, text in linking.items() if "$ORIGIN" not in text))


def _binaries(folder: Path) -> Iterator[Path]:
    for path in files_in(folder):
        with path.open("rb") as file:
            if file.read(4) == b"\x7fELF":
                yield path


def _copy_shared_libraries(conda: Path, home: Path) -> None:
    """Those that something links to. What conda lacks is glibc's, or is in a wheel."""
    unread = list(_binaries(home))
    while unread:
        for name in re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "--dynamic", unread.pop())):
            if (conda / "lib" / name).exists() and not (copy := home / "lib" / name).exists():
                run("strip", "--strip-unneeded", "-o", copy, conda / "lib" / name)
                unread.append(copy)


def _conda_components(conda: Path, root: Path) -> Iterator[Component]:
    """Also copies their licences. A wheel's are in its .dist-info."""
    for path in conda.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        if any((root / HOME / name).is_file() for name in record["files"] if "site-packages" not in name):
            texts = files_in(Path(record["extracted_package_dir"], "info/licenses"))
            texts += [conda / name for name in record["files"] if name.startswith("share/licenses/")]
            for text in texts:
                (folder := root / DOCS / "licenses" / record["name"]).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(text, folder / text.name)
            yield Component(record["name"], record["version"], record["license"])


def _pip_components(site_packages: Path) -> Iterator[Component]:
    for each in metadata.distributions(path=[str(site_packages)]):
        classified = [line.split(" :: ")[-1] for line in each.metadata.get_all("Classifier", []) if "License" in line]
        stated = (*each.metadata.get_all("License-Expression", []), *classified, *each.metadata.get_all("License", []))
        if each.name != "slurmrecover":
            yield Component(each.name.lower(), each.version, next(iter(stated), "unstated").partition("\n")[0])
