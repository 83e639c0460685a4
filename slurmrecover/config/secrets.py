"""Finds secrets that users could read: in the config, which they need, or in the files that it names."""

import contextlib
import re
import shlex
import stat
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from slurmrecover.config.schema import Config

# Chat services put the secret into the path, and others into the query.
_SECRET_IN_URL = re.compile(
    r"(?=[\w-]*[0-9])[\w-]{20,}|[A-Za-z]{24,}|^/services/T\w+/B\w+/|[?&][\w-]*(token|key|sig|secret|pass|auth|code)[\w-]*=",
    re.IGNORECASE,
)


def leaks(config: Config, path: Path) -> Iterator[str]:
    """In sentences that do not repeat the secret."""
    ipmi = shlex.split(config.health.ipmitool or "")
    if _is_open(path):
        url = urlsplit(config.webhook.url or "")
        if _SECRET_IN_URL.search(f"{url.path}?{url.query}"):
            yield (
                f"Users can read {path}, and webhook.url there holds a secret. "
                "Move it to a file that only root can read, and name that as webhook.url_file."
            )
        if any(word.startswith(("-P", "-k", "-y")) for word in ipmi):
            yield (
                f"Users can read {path}, and health.ipmitool there holds a password. "
                "Move it to a file that only root can read, and give that with -f."
            )
    files = {
        "webhook.url_file": config.webhook.url_file,
        "webhook.token_file": config.webhook.token_file,
        "fleet.token_file": config.fleet.token_file,
        "the password of health.ipmitool": dict(pairwise(ipmi)).get("-f"),
    }
    for key, name in files.items():
        if name and _is_open(Path(name)):
            yield f"Users can read {name}, which is {key}. Protect it with: chmod 600 {shlex.quote(name)}"


def _is_open(path: Path) -> bool:
    """To everyone. A group is the admin's own choice."""
    with contextlib.suppress(OSError):
        path = path.resolve()
        return bool(path.stat().st_mode & stat.S_IROTH) and all(it.stat().st_mode & stat.S_IXOTH for it in path.parents)
    return False
