"""The README and the pages under docs/, for the tests that run what they show."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import click

from slurmrecover.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```\n", re.MULTILINE | re.DOTALL)


def blocks(language, page=None):
    texts = (each.read_text() for each in ([ROOT / page] if page else PAGES))
    return [textwrap.dedent(body) for text in texts for kind, body in FENCE.findall(text) if kind == language]


def block(language, page, words):
    [found] = [each for each in blocks(language, page) if words in each]
    return found


def options(command):
    return [each for each in command.params if isinstance(each, click.Option) and not each.hidden]


def leaves(command=main, path=()):
    if not isinstance(command, click.Group):
        return {" ".join(path): command}
    below = (leaves(command.get_command(None, name), (*path, name)) for name in command.list_commands(None))
    return {name: leaf for each in below for name, leaf in each.items()}


def run_shell(script, folder):
    """With `.venv` as whichever environment runs the tests."""
    (folder / ".venv").symlink_to(sys.prefix)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TMPDIR": str(folder)}
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()
