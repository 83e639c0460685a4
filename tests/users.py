"""Running things as an ordinary user, whether the tests run as root or as one."""

import os
import subprocess
import sys
from pathlib import Path

IS_ROOT = os.getuid() == 0
ORDINARY_UID = 65534 if IS_ROOT else os.getuid()
AS_ORDINARY_USER = "setpriv --reuid=65534 --regid=65534 --clear-groups env HOME=/tmp" if IS_ROOT else ""


def run_with_open_checkout(script):
    """As root, the checkout or its Python may be closed to others. They are opened in a mount namespace only."""
    paths = {Path(path).resolve() for path in (Path(__file__).parents[1], sys.prefix, sys.base_prefix)}
    closed = {path: [each for each in (path, *path.parents) if not each.stat().st_mode & 1] for path in paths}
    hidden = sorted(path for path in paths if closed[path] and IS_ROOT)
    commands = [f"exec {9 - number}< {path}" for number, path in enumerate(hidden)]
    commands += [f"mount -t tmpfs -o mode=755 none {top}" for top in {closed[path][-1] for path in hidden}]
    for number, path in enumerate(hidden):
        commands.append(f"mkdir -p {path}; mount --no-canonicalize --bind /proc/self/fd/{9 - number} {path}")
    command = [*(["unshare", "--mount"] if IS_ROOT else []), "sh", "-ec", "; ".join([*commands, script])]
    return subprocess.run(command, capture_output=True, text=True, cwd="/tmp")
