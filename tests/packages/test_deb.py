"""From the last release's pip install to the .deb, and off it. Each test builds on the last."""

import pytest
import tools
from guest import node
from guest.node import AS_ADA, MAIN_PID
from releases.conftest import LAST_RELEASE

from . import debian
from .debian import SLOW, left_behind

pytestmark = pytest.mark.timeout(1800)
HOME = "/usr/lib/slurmrecover"
KEEPER = "pgrep -u ada -f slurmrecover.keeper"


@pytest.fixture(scope="module")
def guest(tmp_path_factory, wheel_venv, deb):
    folder = tmp_path_factory.mktemp("guest")
    old = tools.installed_from(f"git+{tools.ROOT.as_uri()}@{LAST_RELEASE}", folder / "old")
    with debian.running(folder, deb, simulator=wheel_venv, slurmrecover=old) as guest:
        node.install_from_opt(guest)
        guest.run("sed -i s/observe/act/ /etc/slurmrecover/config.yaml; systemctl reload slurmrecover")
        yield guest


def install_under_the_running_job(guest):
    keeper, daemon, config = map(guest.run, (KEEPER, MAIN_PID, "cat /etc/slurmrecover/config.yaml"))

    guest.run("dpkg --install /opt/dist/*.deb", SLOW)

    assert guest.run(MAIN_PID) not in (daemon, "0")
    assert guest.run(f"readlink /proc/$({MAIN_PID})/exe") == f"{HOME}/bin/python"
    assert (guest.run(KEEPER), guest.run("cat /etc/slurmrecover/config.yaml")) == (keeper, config)
    assert guest.run("grep -rl /opt/slurmrecover /etc /usr/local/bin || true; find /etc -name '*.edited*'") == ""
    guest.wait_until(f"[ $(grep -c '^run 0' /home/ada/out) -gt {guest.run('grep -c ^run.0 /home/ada/out')} ]")
    assert "run 1" not in guest.run("cat /home/ada/out")


def test_it_replaces_a_pip_install_under_a_job_which_goes_on_and_is_recovered(guest):
    node.start_trainer(guest)
    assert guest.run(f"cut -d '' -f 1 /proc/$({KEEPER})/cmdline") == "/opt/slurmrecover/bin/python"

    install_under_the_running_job(guest)

    node.assert_a_fault_costs_the_trainer_nothing(guest)
    assert guest.run("systemctl is-enabled slurmrecover") == "enabled"
    assert "For job owners" in guest.run(f"{AS_ADA} slurmrecover --help")


def test_an_upgrade_leaves_the_keepers_of_the_package_running(guest):
    node.start_trainer(guest, f"{HOME}/bin/python")

    install_under_the_running_job(guest)

    assert guest.run(f"readlink /proc/$({KEEPER})/exe").startswith(f"{HOME}/bin/python")
    node.assert_a_fault_costs_the_trainer_nothing(guest, place=1)
    assert guest.run("dpkg --verify slurmrecover", SLOW) == ""


def test_while_slurm_has_the_hook_a_purge_leaves_one_that_drains_no_node(guest):
    assert "one stays that does nothing" in guest.run("dpkg --remove slurmrecover", SLOW)

    assert guest.attempt("systemctl is-active slurmrecover")[0] != 0
    guest.run(f"test ! -e {HOME}; test -e /var/lib/slurmrecover/journal.sqlite; grep act /etc/slurmrecover/config.yaml")
    assert "Kept /etc/slurmrecover/hook" in guest.run("dpkg --purge slurmrecover")
    guest.run(f"{AS_ADA} srun true")
    guest.wait_until("sinfo -h -o %T | grep -x idle")
    assert left_behind(guest) == ["/etc/slurmrecover", "/etc/slurmrecover/hook", "/etc/slurmrecover/installed.json"]
