"""The example's playbook, run by ansible-core on a fresh guest. Each test builds on the last."""

import json
import re

import pytest
import tools
import yaml
from guest import node

from . import debian

pytestmark = pytest.mark.timeout(1800)
INVENTORY = """\
[other_nodes]
[gpu_nodes]
n1 ansible_connection=local ansible_python_interpreter=/usr/bin/python3 ansible_pipelining=true
"""


@pytest.fixture(scope="module")
def guest(tmp_path_factory, wheel_venv, deb):
    folder = tmp_path_factory.mktemp("guest")
    shares = {"ansible": tools.installed_from("ansible-core", folder / "ansible"), "examples": tools.ROOT / "examples"}
    with debian.running(folder, deb, simulator=wheel_venv, **shares) as guest:
        variables = {"slurmrecover_packages": "/opt/dist", "slurmrecover_config": yaml.safe_load(node.CONFIG)}
        guest.run(f"echo '{INVENTORY}' > /tmp/inventory.ini; echo '{json.dumps(variables)}' > /tmp/variables.json")
        yield guest


def play(guest, options="", *, changes, fails=False):
    playbook = "-i /tmp/inventory.ini /opt/examples/ansible/slurmrecover.yml -e @/tmp/variables.json"
    command = f"LC_ALL=C.UTF-8 /opt/ansible/bin/python -m ansible playbook {playbook} {options}"
    status, output = guest.attempt(command, debian.SLOW)
    assert (re.findall(r"changed=(\d+)", output), bool(status)) == ([str(changes)], fails), output + guest.run(node.LOG)
    return output


def test_a_check_changes_nothing(guest):
    play(guest, "--check", changes=1)

    assert debian.left_behind(guest) == []


def test_it_installs_configures_and_starts_the_daemon(guest):
    play(guest, changes=4)

    assert guest.run("systemctl show --value -p StatusText slurmrecover") == "Mode observe"
    assert guest.run("readlink -f /etc/systemd/system/*.wants/slurmrecover.service").startswith("/usr/lib/")


def test_a_second_run_changes_nothing_and_a_wrong_config_is_refused(guest):
    play(guest, changes=0)

    assert "akt" in play(guest, """-e '{"slurmrecover_config": {"mode": "akt"}}'""", changes=0, fails=True)
    assert yaml.safe_load(guest.run("cat /etc/slurmrecover/config.yaml")) == yaml.safe_load(node.CONFIG)


def test_where_slurm_has_no_hook_a_purge_leaves_nothing(guest):
    guest.run("dpkg --purge slurmrecover", debian.SLOW)

    assert debian.left_behind(guest) == [] and guest.attempt("pgrep -f '[-]m slurmrecover'")[0] == 1
