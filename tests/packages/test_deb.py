"""From the last release's pip install to the .deb, off it, and back by Ansible. Each test builds on the last."""

import re
import shutil
import subprocess

import pytest
import tools
from guest import machine, node
from guest.node import AS_ADA, MAIN_PID
from releases.conftest import LAST_RELEASE

pytestmark = pytest.mark.timeout(1500)
HOME = "/usr/lib/slurmrecover"
KEEPER = "pgrep -u ada -f slurmrecover.keeper"
SLOW = 600  # seconds, for unpacking under emulation
PLAYBOOK = (
    "cd /tmp/ansible; LC_ALL=C.UTF-8 /opt/ansible/bin/python -m ansible playbook -i inventory.ini slurmrecover.yml"
)


@pytest.fixture(scope="module")
def guest(tmp_path_factory, wheel_venv, deb):
    folder = tmp_path_factory.mktemp("guest")
    shares = {
        "slurmrecover": tools.installed_from(f"git+{tools.ROOT.as_uri()}@{LAST_RELEASE}", folder / "old"),
        "ansible": tools.installed_from("ansible-core", folder / "ansible"),
        "example": shutil.copytree(tools.ROOT / "examples/ansible", folder / "example"),
    }
    # The guest runs on this machine's /usr, and so has its C library.
    (shares["example"] / "status").write_bytes(subprocess.check_output(["dpkg-query", "--status", "libc6"]))
    with machine.running(folder, simulator=wheel_venv, dist=deb.parent, **shares) as guest:
        guest.run(
            "mkdir -p /var/lib/dpkg/{info,updates} /var/lib/apt/lists/partial /var/cache/apt/archives/partial "
            "/etc/apt/{apt.conf,sources.list,preferences}.d; touch /var/lib/dpkg/info/libc6:amd64.list;"
            "echo 1 > /var/lib/dpkg/info/format; grep -v '^Depends:' /opt/example/status > /var/lib/dpkg/status"
        )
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


def left_behind(guest):
    """All that is written under /usr lands in the upper layers."""
    return sorted(guest.run("find /etc /var/lib /layers/upper* -ipath '*slurmrecover*'").split())


def test_the_playbook_installs_and_configures_once_and_refuses_a_wrong_config(guest):
    node.take_the_hook_out_of_slurm(guest)
    guest.run("cp -r /opt/example /tmp/ansible")
    host = "n1 ansible_connection=local ansible_python_interpreter=/usr/bin/python3 ansible_pipelining=true"
    guest.run(
        f"printf '[other_nodes]\\n[gpu_nodes]\\n{host} slurmrecover_packages=/opt/dist' > /tmp/ansible/inventory.ini"
    )

    def play(*options):
        output = guest.attempt(" ".join((PLAYBOOK, *options)), SLOW)[1]
        counts = re.search(r"changed=(\d+).*failed=(\d+)", output)
        assert counts, output
        return int(counts[1]), int(counts[2]), output

    assert (done := play("--check"))[:2] == (1, 0), done[2]
    assert (done := play())[:2] == (4, 0), done[2]
    assert guest.run("systemctl show --value -p StatusText -p FragmentPath slurmrecover").splitlines() in (
        ["Mode observe", f"{folder}/systemd/system/slurmrecover.service"] for folder in ("/lib", "/usr/lib")
    )
    assert (done := play())[:2] == (0, 0), done[2]
    assert (done := play("""-e '{"slurmrecover_config": {"mode": "akt"}}'"""))[:2] == (0, 1), done[2]
    assert guest.run("cat /etc/slurmrecover/config.yaml") == "mode: observe"


def test_once_slurm_has_no_hook_a_purge_leaves_nothing(guest):
    guest.run("dpkg --purge slurmrecover", SLOW)

    assert left_behind(guest) == [] and guest.attempt("pgrep -f '[-]m slurmrecover'")[0] == 1
