"""Packs one tree as a .deb and as an .rpm, with the same three scripts."""

import hashlib
import platform
import re
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common import DOCS, GLIBC, HOME, SOURCE, BuildError, Component, files_in, run, write

_SUMMARY = "Recovers Slurm jobs and nodes from GPU faults"
_DESCRIPTION = """\
A daemon that drains a node at a GPU fault, saves and restarts its jobs,
and repairs the GPU. With its commands, the fleet's collector, and a Python
of its own. No service is enabled, and a fresh install only observes."""
_GLIBC = "{}.{}".format(*GLIBC)
_DEBIAN_MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}
_XZ_LEVEL = 3


class Contents(NamedTuple):
    root: Path
    version: str
    release: str
    components: Sequence[Component]


def deb(contents: Contents, work: Path, output: Path) -> Path:
    """With ar and tar, since a build host of the RHEL family has no dpkg-deb."""
    root, version, control = contents.root, f"{contents.version}-{contents.release}", work / "control"
    if not (machine := _DEBIAN_MACHINES.get(platform.machine())):
        raise BuildError(f"{platform.machine()} is not supported; build on {' or '.join(_DEBIAN_MACHINES)}.")
    _trust(root, "/etc/ssl/certs/ca-certificates.crt")
    files = files_in(root)
    fields = {
        "Package": "slurmrecover",
        "Version": version,
        "Architecture": machine,
        "Maintainer": "The slurmrecover authors",
        "Installed-Size": sum(-(-path.stat().st_size // 1024) for path in files),
        "Depends": f"libc6 (>= {_GLIBC})",
        "Recommends": "ca-certificates",
        "Section": "admin",
        "Priority": "optional",
        "Description": f"{_SUMMARY}\n{textwrap.indent(_DESCRIPTION, ' ')}",
    }
    write(control / "control", "".join(f"{name}: {value}\n" for name, value in fields.items()))
    sums = (
        f"{hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()}  {path.relative_to(root)}\n"
        for path in files
    )
    write(control / "md5sums", "".join(sums))
    for name, (when, script) in {
        "postinst": ("configure", "after-install"),
        "prerm": ("remove", "before-removal"),
        "postrm": ("purge", "after-purge"),
    }.items():
        write(control / name, f"#!/bin/sh\n{_script(script, when)}", 0o755)
    write(work / "debian-binary", "2.0\n")
    for name, folder in {"control.tar.xz": control, "data.tar.xz": root}.items():
        how = ("--owner=root:0", "--group=root:0", "--sort=name", f"--use-compress-program=xz -T0 -{_XZ_LEVEL}")
        run("tar", "--create", "--file", work / name, *how, "--directory", folder, ".")
    name = f"slurmrecover_{version}_{machine}.deb"
    run("ar", "rcD", name, "debian-binary", "control.tar.xz", "data.tar.xz", cwd=work)
    return Path(shutil.move(work / name, output / name))


def rpm(contents: Contents, work: Path, output: Path) -> Path:
    root = contents.root
    _trust(root, "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem")
    own_folders = (HOME, DOCS, Path("usr/share/slurmrecover"))  # the others are the system's
    paths = (path.relative_to(root) for path in sorted(root.rglob("*")) if not path.is_dir())
    loose = [path for path in paths if not any(map(path.is_relative_to, own_folders))]
    lines = [
        "Name: slurmrecover",
        f"Version: {contents.version}",
        f"Release: {contents.release}",
        f"Summary: {_SUMMARY}",
        "License: MIT AND LicenseRef-Bundled",
        # Else it would offer its private libraries to other packages, and ask the system for a Python.
        "AutoReqProv: no",
        f"Requires: glibc >= {_GLIBC}, coreutils, grep, util-linux",
        "Recommends: ca-certificates",
        *(
            f"Provides: bundled({each.name}) = {re.sub(r'[^0-9A-Za-z.]', '.', each.version)}"
            for each in contents.components
        ),
        f"%description\n{_DESCRIPTION}",
        f'%install\ncp -al "{root}/." "%{{buildroot}}"',
        # The first argument counts the versions that remain installed.
        f"%post\n{_script('after-install')}",
        f"%preun\n{_script('before-removal', '0')}",
        "%files\n%defattr(-,root,root,-)",
        *(f"/{path}" for path in (*own_folders, *loose)),
    ]
    write(spec := work / "slurmrecover.spec", "\n".join(lines) + "\n")
    macros = {
        "_topdir": work / "rpm",
        "_dbpath": work / "rpm/database",
        "_tmppath": work,
        "_buildhost": "localhost",
        "_binary_payload": f"w{_XZ_LEVEL}T0.xzdio",
        # The files are final: nothing is to strip, compile or index them again.
        "__os_install_post": "%{nil}",
        "__spec_install_post": "%{nil}",
        "debug_package": "%{nil}",
        "_build_id_links": "none",
    }
    run("rpmbuild", "-bb", "--quiet", *(f"--define={name} {value}" for name, value in macros.items()), spec)
    [package] = work.glob("rpm/RPMS/*/*.rpm")
    return Path(shutil.move(package, output / package.name))


def _script(name: str, when: str = "") -> str:
    """`when` is the first argument on which it is to run."""
    guard = f'[ "$1" = {when} ] || exit 0\n' if when else ""
    return f"set -e\n{guard}{(SOURCE / f'packaging/scripts/{name}.sh').read_text()}"


def _trust(root: Path, bundle: str) -> None:
    """Has our OpenSSL use the system's authorities, which hold a site's own and get its updates."""
    (folder := root / HOME / "ssl").mkdir(exist_ok=True)
    for name, target in {"cert.pem": bundle, "certs": "/etc/ssl/certs"}.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(target)
