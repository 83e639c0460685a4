"""The command, the units, completion and documentation. `slurmrecover install` writes what goes under /etc."""

import gzip
import shutil
from collections.abc import Sequence
from pathlib import Path

from common import DOCS, HOME, SOURCE, Component, files_in, run, write

_COMMAND = """\
#!/bin/sh
# Isolated, so that a user's PYTHONPATH and packages do not reach it.
self=$(readlink -f "$0")
exec "${self%/*}/python" -I -m slurmrecover "$@"
"""
_COMPLETIONS = {
    "bash": ("bash-completion/completions/slurmrecover",),
    "zsh": ("zsh/vendor-completions/_slurmrecover", "zsh/site-functions/_slurmrecover"),  # Debian's, and RHEL's
    "fish": ("fish/vendor_completions.d/slurmrecover.fish",),
}
_LICENSES = f"""
The packages also hold the following, each under its own licence. The texts are in /{DOCS}/licenses,
and in the .dist-info folders under /{HOME}.

"""


def lay_out(root: Path, components: Sequence[Component]) -> None:
    write(command := root / HOME / "bin/slurmrecover", _COMMAND, 0o755)
    (root / "usr/bin").mkdir()
    (root / "usr/bin/slurmrecover").symlink_to(".." / command.relative_to(root / "usr"))
    for unit in SOURCE.glob("systemd/*.service"):
        write(root / "usr/lib/systemd/system" / unit.name, unit.read_text().replace("/opt/slurmrecover", f"/{HOME}"))
    for shell, names in _COMPLETIONS.items():
        for name in names:
            write(root / "usr/share" / name, run(command, "completion", shell))

    run(command.with_name("python"), "-I", SOURCE / "packaging/man_pages.py", root / "usr/share/man")
    for page in files_in(root / "usr/share/man"):
        page.with_name(f"{page.name}.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
        page.unlink()
    shutil.copytree(SOURCE / "docs", root / DOCS / "docs", copy_function=shutil.copyfile)
    for name in ("README.md", "CHANGELOG.md"):
        shutil.copyfile(SOURCE / name, root / DOCS / name)
    listed = "".join(f"{each.name} {each.version}: {each.license}\n" for each in components)
    write(root / DOCS / "copyright", (SOURCE / "LICENSE").read_text() + _LICENSES + listed)
    run("chmod", "-R", "u+w,go-w,a+rX", root)  # copies keep the modes of the builder's umask
