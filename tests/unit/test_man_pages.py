import os
import re
import subprocess
import sys

import manual
import pytest
import tools

from slurmrecover.cli.commands import GROUPS, SUMMARIES


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """Each page as groff prints it, on lines so long that nothing is wrapped."""
    folder, groff = tmp_path_factory.mktemp("man"), tools.unpacked("groff", "groff-base")
    subprocess.run([sys.executable, tools.ROOT / "packaging/man_pages.py", folder], check=True)
    data = next(groff.glob("usr/share/groff/[0-9]*"))
    where = {"GROFF_BIN_PATH": groff / "usr/bin", "GROFF_FONT_PATH": data / "font"}
    where["GROFF_TMAC_PATH"] = os.pathsep.join(map(str, (data / "tmac", groff / "etc/groff")))
    pages = {}
    for page in folder.glob("man*/*"):
        options = ("-man", "-Tutf8", "-ww", "-P-cbou", "-rLL=2000n", page)
        done = tools.run_from(groff, "groff", *options, env=where, capture_output=True)
        assert (done.returncode, done.stderr) == (0, ""), page.name
        pages[page.name] = re.sub(r"\s+", " ", done.stdout)
    return pages


def test_the_man_pages_have_every_command_option_and_key(shown):
    assert all(
        text in shown["slurmrecover.1"] for text in (*GROUPS, *(f"slurmrecover-{name}(1)" for name in SUMMARIES))
    )
    for name, command in manual.leaves().items():
        page = shown[f"slurmrecover-{name.split()[0]}.1"]
        assert f"slurmrecover {name} [OPTIONS]" in page
        assert " ".join(command.help.partition("\n\n")[0].replace("`", "").split()) in page
        assert all(spelling in page for option in manual.options(command) for spelling in option.opts)
    keys = re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \|", (tools.ROOT / "docs/config.md").read_text(), re.M)
    assert len(keys) > 50
    assert [key for key, default in keys if f"{key} (default: {default})" not in shown["slurmrecover-config.5"]] == []
