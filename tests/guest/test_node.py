"""An admin's way from the wheel to the uninstall, on a real kernel under real systemd. Each test builds on the last."""

import json

import pytest

from . import machine, node
from .node import AS_ADA, LOG, MAIN_PID, xid

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def guest(tmp_path_factory, wheel_venv):
    with machine.running(tmp_path_factory.mktemp("guest"), slurmrecover=wheel_venv, simulator=wheel_venv) as guest:
        node.install_from_opt(guest)
        yield guest


def test_the_unit_is_ready_and_the_doctor_finds_only_that_the_root_is_in_memory(guest):
    assert guest.run("systemctl show --value -p StatusText slurmrecover") == "Mode observe"
    guest.wait_until("pgrep -f '[n]ode.gpu.probe'")

    findings = json.loads(guest.attempt("slurmrecover doctor --json")[1])["findings"]

    assert [each["check"] for each in findings if each["level"] in ("problem", "unknown")] == [], findings
    assert [each["level"] for each in findings if each["check"] == "state"] == ["advice"]


def test_a_machine_check_is_seen_and_a_forged_line_is_not(guest):
    guest.run(f"echo '<2>{xid(guest, 79)} GPU has fallen off the bus.' > /dev/kmsg")
    guest.run(
        "modprobe mce-inject; mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug;"
        "cd /sys/kernel/debug/mce-inject; echo sw > flags; echo 0x9400000000000090 > status; echo 1 > bank"
    )

    guest.wait_until(f"{LOG} | grep -i 'machine.check'")
    assert "Xid" not in guest.run(LOG)


def test_a_reload_acts_and_a_page_is_really_taken_offline(guest):
    guest.run("sed -i s/observe/act/ /etc/slurmrecover/config.yaml; systemctl reload slurmrecover")
    assert guest.run("systemctl show --value -p StatusText slurmrecover") == "Mode act"
    find_page = (
        "import ctypes, mmap, struct; page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE); page[0] = 1;"
        "table = open('/proc/self/pagemap', 'rb', 0);"
        "table.seek(ctypes.addressof(ctypes.c_char.from_buffer(page)) // 512);"
        "print(hex(struct.unpack('Q', table.read(8))[0] % 2**55), flush=True); import time; time.sleep(600)"
    )
    page = guest.run(
        f'python3 -IS -c "{find_page}" > /tmp/page & until [ -s /tmp/page ]; do sleep 1; done; cat /tmp/page'
    )

    guest.printk(f"EDAC MC0: 12 CE memory read error on DIMM_A1 (channel:0 slot:0 page:{page} offset:0x0 grain:32)")

    guest.wait_until(f"{LOG} | grep 'the kernel confirms it'")
    assert guest.run("grep HardwareCorrupted /proc/meminfo").split()[1] == "4"


def test_the_keeper_outlives_the_daemon_and_the_step_and_an_ordinary_users_job_is_recovered(guest):
    job = node.start_trainer(guest)
    keeper = guest.run("pgrep -u ada -f slurmrecover.keeper")
    step = guest.run("cut -d: -f3 /proc/$(pgrep -n -u ada -f 'python /tmp/trainer')/cgroup")
    assert f"/job_{job}/step_0" in step
    assert "slurmrecover-keeper" in guest.run(f"cat /proc/{keeper}/cgroup")
    assert guest.run(f"cat /proc/{keeper}/oom_score_adj /proc/$({MAIN_PID})/oom_score_adj").split() == ["0", "-900"]

    for blow in ("kill -KILL $daemon", "kill -STOP $daemon", "systemctl restart slurmrecover"):
        daemon = guest.run(f"daemon=$({MAIN_PID}); {blow}; echo $daemon")
        guest.wait_until(f"[ $({MAIN_PID}) != {daemon} ] && systemctl is-active slurmrecover")
    assert "Watchdog timeout" in guest.run(LOG)
    assert guest.run("pgrep -u ada -f slurmrecover.keeper") == keeper

    node.assert_a_fault_costs_the_trainer_nothing(guest)

    assert guest.run("find /home/ada -printf '%u\\n' | sort -u") == "ada"
    entries = guest.run(f"journalctl -o cat SLURMRECOVER_JOB={job}")
    assert "Flushed job" in entries and "Drained" not in entries and "Reset GPU" in guest.run(LOG)


def test_dcgm_is_stopped_for_a_reset_but_not_while_another_unit_requires_it(guest):
    units = {
        "nvidia-dcgm": "[Service]\\nExecStart=/bin/sh -c 'sleep inf < /run/hardware/dev/nvidia2 & wait'",
        "site-agent": "[Unit]\\nRequires=nvidia-dcgm.service\\n[Service]\\nExecStart=/bin/sleep inf",
    }
    for name, text in units.items():
        guest.run(f'printf "{text}\\n[Unit]\\nDefaultDependencies=no\\n" > /run/systemd/system/{name}.service')
    guest.run("systemctl daemon-reload; systemctl start site-agent")
    before = guest.run("systemctl show --value -p MainPID nvidia-dcgm")
    assert "Add nvidia-dcgm to" in guest.attempt("slurmrecover doctor")[1]

    guest.printk(f"{xid(guest, 119, place=1)} Timeout after 6s of waiting for RPC response from GPU0 GSP!")

    guest.wait_until("sinfo -R -h -o %E | grep 'held by sleep'", seconds=240)
    guest.run("systemctl is-active site-agent && systemctl stop site-agent")
    guest.wait_until("sinfo -h -o %T | grep -x idle", seconds=240)
    assert guest.run("systemctl show --value -p MainPID nvidia-dcgm") not in ("0", before)


def test_a_drill_passes_and_the_uninstall_leaves_nothing(guest):
    assert "The drill has passed" in guest.run("slurmrecover drill --user ada")

    assert "one stays that does nothing" in guest.run("slurmrecover uninstall")
    assert guest.attempt("systemctl is-active slurmrecover")[0] != 0
    guest.run(f"{AS_ADA} srun true; sed -i /slurmrecover/d /etc/slurm/slurm.conf; systemctl restart slurmctld slurmd")
    guest.wait_until("sinfo -h -o %T | grep -x idle")
    guest.run("/opt/slurmrecover/bin/python -m slurmrecover uninstall --purge")
    assert guest.run("find /etc /var/lib /usr/local/bin /usr/local/share -iname '*slurmrecover*'") == ""
