import os
import re
import subprocess
import sys

import pytest

from slurmrecover.cli import main
from slurmrecover.cli.commands import GROUPS, SUMMARIES


def output_and_imports(*arguments, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "slurmrecover", *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return done.stdout, set(re.findall(r"\| +(slurmrecover\S*)", done.stderr))


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_summary_is_the_first_sentence_of_the_commands_own_help(name):
    text = " ".join(main.get_command(None, name).help.split())

    assert SUMMARIES[name] == re.split(r"(?<=\.) ", text)[0], "copy the docstring's into cli/commands.py"


def test_the_help_groups_the_commands_and_imports_none():
    output, imports = output_and_imports("--help")

    sections = dict(re.findall(r"^(For .*):\n((?:  .*\n)+)", output, re.M))
    assert {title: re.findall(r"^  (\S+)", rows, re.M) for title, rows in sections.items()} == {
        title: list(group) for title, group in GROUPS.items()
    }
    assert sum(map(len, GROUPS.values())) == len(SUMMARIES)
    assert imports == output_and_imports("--version")[1]


@pytest.mark.parametrize(("typed", "offered"), [("do", ["doctor"]), ("--v", ["--version"]), ("", list(SUMMARIES))])
def test_completing_a_commands_name_imports_none(typed, offered):
    asked = {"_SLURMRECOVER_COMPLETE": "bash_complete", "COMP_WORDS": f"slurmrecover {typed}", "COMP_CWORD": "1"}

    output, imports = output_and_imports(**asked)

    assert re.findall(r"plain,(.*)", output) == offered
    assert imports == output_and_imports("--version")[1]
