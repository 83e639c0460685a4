"""The .rpm in a root that has RHEL 8's C library, BusyBox and nothing else: no Python, no systemd, no network."""

import os
import shutil
import ssl
import subprocess

import pytest
import tools

from slurmrecover.version import VERSION

pytestmark = pytest.mark.timeout(600)
HOME = "/usr/lib/slurmrecover"
TOOLS = tools.ROOT / ".build/tools/bin"
APART = ("unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork")
IMPORT_EVERY_EXTENSION = """\
import importlib, pathlib, sys
names = [
    ".".join(path.relative_to(folder).parts).partition(".cpython")[0].partition(".abi3")[0]
    for folder in map(pathlib.Path, sys.path) if folder.name in ("lib-dynload", "site-packages")
    for path in folder.rglob("*.so") if ".cpython" in path.name or ".abi3" in path.name
]
import psycopg
print(len([importlib.import_module(name) for name in names if "_tests" not in name]))
"""
TRAINER = """\
import numpy, slurmrecover
count = numpy.zeros(1)
with slurmrecover.Checkpointer("/tmp/ckpt", {"count": count}, compression="zstd") as ckpt:
    for step in ckpt.steps(5):
        count += 1
    ckpt.wait()
"""


@pytest.fixture(scope="module")
def glibc(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("glibc") / "conda"
    create = ("micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge")
    subprocess.run([*create, "--prefix", prefix, "sysroot_linux-64=2.28"], check=True)
    return next(prefix.glob("*/sysroot/lib64"))


def clean_root(root, glibc):
    for name in ("usr/bin", "lib64", "etc", "tmp", "proc", "dev", "var/lib"):
        (root / name).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    for name in ("ld-linux-x86-64", "libc", "libdl", "libm", "libpthread", "libresolv", "librt", "libutil"):
        shutil.copy(next(glibc.glob(f"{name}.so.[0-9]")), root / "lib64")
    busybox = shutil.copy(next(tools.unpacked("busybox", "busybox-static").glob("**/bin/busybox")), root / "usr/bin")
    for name in ("sh", "readlink", "grep", "rm"):
        (root / "usr/bin" / name).symlink_to(os.path.basename(busybox))
    return root


def with_kernels_files(root, *command, **how):
    mounts = 'mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && exec "$@"'
    environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    words = [*APART, "sh", "-c", mounts, root, *command]
    done = subprocess.run(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **how)
    assert done.returncode == 0, done.stdout
    return done.stdout


def inside(root, *command, **how):
    return with_kernels_files(root, "chroot", root, *command, **how)


def paths(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def root(tmp_path_factory, glibc, rpm):
    root = clean_root(tmp_path_factory.mktemp("root"), glibc)
    assert not list(root.rglob("*python*"))
    with rpm.open("rb") as package:
        archive = subprocess.check_output([TOOLS / "rpm2archive", "--nocompression", "-"], stdin=package)
    subprocess.run(["tar", "--extract", "--preserve-permissions", "--directory", root], input=archive, check=True)
    return root


def test_the_commands_run_and_find_their_bytecode_ready(root):
    before = paths(root / "usr")
    log = (tools.ROOT / "tests/fixtures/memory-fault.log").read_text()

    assert (
        inside(root, f"{HOME}/bin/python", "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))")
        == "glibc 2.28\n"
    )
    assert VERSION in inside(root, "slurmrecover", "--version")
    assert "Xid 48: an uncorrectable memory error" in inside(root, "slurmrecover", "scan", "-", input=log)
    assert "Effective training time" in inside(root, "slurmrecover", "simulate", "--gpus=64", "--plot=/tmp/plot.html")
    assert f"ExecStart={HOME}/bin/python" in inside(root, "slurmrecover", "fleet", "unit")
    assert "Wrote /etc/slurmrecover/hook" in inside(root, "slurmrecover", "install")
    assert "is valid" in inside(root, "slurmrecover", "config", "check")
    assert "going on without the daemon" in inside(root, "/etc/slurmrecover/hook")

    verbose = inside(root, f"{HOME}/bin/python", "-Iv", "-c", "import slurmrecover.daemon.main")
    assert "daemon/__pycache__/main" in verbose and "# created" not in verbose
    assert paths(root / "usr") == before


def test_every_compiled_module_loads_even_without_proc(root):
    python = ("unshare", "--map-root-user", f"--root={root}", f"{HOME}/bin/python", "-IW", "ignore")

    assert int(subprocess.check_output([*python, "-c", IMPORT_EVERY_EXTENSION])) > 60


def test_a_keeper_writes_a_compressed_checkpoint(root):
    inside(root, f"{HOME}/bin/python", "-c", TRAINER)

    assert "verified" in inside(root, "slurmrecover", "checkpoint", "verify", "/tmp/ckpt")


def test_tls_trusts_the_systems_authorities_and_no_others(root):
    count = "import ssl; print(len(ssl.create_default_context().get_ca_certs()))"
    assert inside(root, f"{HOME}/bin/python", "-c", count) == "0\n"

    (bundle := root / "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem").parent.mkdir(parents=True)
    bundle.write_text(ssl.DER_cert_to_PEM_cert(ssl.create_default_context().get_ca_certs(binary_form=True)[0]))

    assert inside(root, f"{HOME}/bin/python", "-c", count) == "1\n"


def test_users_can_read_it_all_and_find_the_wheel_the_man_pages_and_the_licences(root):
    shipped = [path for path in (root / "usr").rglob("*") if not path.is_symlink()]

    assert {path.stat().st_mode & 0o7777 for path in shipped} == {0o644, 0o755}
    assert {
        f"slurmrecover/slurmrecover-{VERSION}-py3-none-any.whl",
        *("man/man1/slurmrecover-run.1.gz", "man/man5/slurmrecover-config.5.gz"),
        *("doc/slurmrecover/licenses/python/LICENSE", "bash-completion/completions/slurmrecover"),
    } < paths(root / "usr/share")
    listed = (root / "usr/share/doc/slurmrecover/copyright").read_text()
    assert all(f"\n{name} " in listed for name in ("python", "openssl", "numpy")) and "readline" not in listed


def test_rpm_installs_it_into_an_image_upgrades_it_and_erases_it(tmp_path, glibc, rpm):
    before = paths(image := clean_root(tmp_path, glibc))

    def run_rpm(*arguments):
        """The image has no database that would list its glibc."""
        return with_kernels_files(image, TOOLS / "rpm", "--root", image, "--dbpath=/tmp", "--nodeps", *arguments)

    assert "Prolog=/etc/slurmrecover/hook" in run_rpm("--install", rpm)
    assert f"\n{HOME}/bin/python" in (image / "etc/slurmrecover/hook").read_text()
    assert not (image / "etc/systemd").exists()
    (image / "etc/slurmrecover/config.yaml").write_text("mode: act\n")
    assert "Kept your /etc/slurmrecover/config.yaml" in run_rpm("--reinstall", rpm)
    assert (image / "etc/slurmrecover/hook").exists() and run_rpm(
        "--verify", "--nouser", "--nogroup", "slurmrecover"
    ) == ""

    run_rpm("--erase", "slurmrecover")

    left = {name for name in paths(image) - before if not name.startswith("tmp/")}
    assert left == {"etc/slurmrecover/config.yaml", "etc/slurmrecover/installed.json"}
    assert not (image / HOME.lstrip("/")).exists()
