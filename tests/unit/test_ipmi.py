"""The BMC, through the real ipmitool and OpenIPMI's simulator on loopback."""

import asyncio
import socket
import subprocess
import time

import pytest
import tools
from cluster import wait_for
from hypothesis import given
from hypothesis import strategies as st

from slurmrecover.config.schema import Config, Health, Paths
from slurmrecover.core.health import checks
from slurmrecover.core.health.trends import Tracker, Trends
from slurmrecover.core.model.samples import Sample, Sensor
from slurmrecover.node import ipmi

LAN = """name "bmc"
set_working_mc 0x20
startlan 1
addr 127.0.0.1 {port}
priv_limit admin
allowed_auths_user md5
allowed_auths_operator md5
allowed_auths_admin md5
guid 0123456789abcdef0123456789abcdef
endlan
user 2 true "tester" "secret" admin 10 md5
"""
FAN, SUPPLY = 1, 2


def record(kind, body, name):
    body = [*body, 0xC0 | len(name), *name.encode()]
    return "main_sdr_add 0x20 " + " ".join(map(hex, [0, 0, 0x51, kind, len(body), *body]))


def machine(folder):
    """A fan in steps of 100 RPM, with thresholds at 2,000 and 1,000, and a power supply."""
    # On Debian 13 the simulator gives no reading until it has polled one. It does that once here.
    (folder / "fan").write_text("60")
    (folder / "supply").write_text("1")
    fan = [0x20, 0, FAN, 29, 1, 0x67, 0x44, 4, 1, 0x05, 0x30, 0x05, 0, 3, 3, 0, 18, 0, 0, 100, 0, 0, 0, 0, 0]
    fan += [0, 0, 0, 0, 255, 0, 0, 0, 0, 0, 10, 20, 0, 0, 0, 0, 0]
    supply = [0x20, 0, SUPPLY, 10, 1, 0x67, 0x40, 8, 0x6F, 15, 0, 15, 0, 15, 0, 0xC0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    return f"""mc_setbmc 0x20
mc_add 0x20 0 no-device-sdrs 0x23 3 0x41 0x9f 0x1291 0xf02
sel_enable 0x20 1000 0x0a
sel_add 0x20 0x02 0 0 0 0 0x20 0 0x04 0x08 {SUPPLY} 0x6f 0x03 0xff 0xff
sensor_add 0x20 0 {FAN} 4 1 poll 3600000 file "{folder}/fan"
sensor_set_threshold 0x20 0 {FAN} settable 000011 0 0 0 0 10 20
sensor_set_event_support 0x20 0 {FAN} enable scanning per-state {" ".join(["000000000000101"] * 4)}
sensor_set_value 0x20 0 {FAN} 60 0
sensor_add 0x20 0 {SUPPLY} 8 0x6f poll 3600000 file "{folder}/supply"
sensor_set_event_support 0x20 0 {SUPPLY} enable scanning per-state {" ".join(["000000000001111"] * 4)}
sensor_set_bit 0x20 0 {SUPPLY} 0 1 0
{record(1, fan, "Fan 1")}
{record(2, supply, "PSU 1")}
mc_enable 0x20
"""


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def read(tool, timeout=20, **paths):
    return asyncio.run(ipmi.read(Config(health=Health(ipmitool=tool, ipmi_timeout=timeout), paths=Paths(**paths))))


@pytest.fixture
def bmc(tmp_path):
    root = tools.unpacked("ipmi", "openipmi", "ipmitool")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "lan.conf").write_text(LAN.format(port=port))
    (tmp_path / "machine").write_text(machine(tmp_path))
    options = ["-c", tmp_path / "lan.conf", "-f", tmp_path / "machine", "-s", tmp_path, "-p"]
    libraries = tools.run_from(root, "ipmitool", runner=lambda _, env, **__: env["LD_LIBRARY_PATH"])
    tool = program(tmp_path / "ipmitool", f'LD_LIBRARY_PATH={libraries} exec {root}/usr/bin/ipmitool "$@"')
    with tools.run_from(root, "ipmi_sim", *options, runner=subprocess.Popen, stdin=subprocess.PIPE) as simulator:
        try:
            yield f"{tool} -I lan -H 127.0.0.1 -p {port} -U tester -P secret", simulator.stdin
        finally:
            simulator.kill()


def findings(tracker, found):
    tracker.see(sample := Sample(0, bmc=found), 60)
    shown = checks.run(checks.Situation(sample, tracker.trends))
    return [(each.level, each.text) for each in shown if each.check == "bmc"]


@pytest.mark.extended
def test_a_failing_fan_and_supply_show_but_old_events_do_not(bmc):
    (tool, console), tracker = bmc, Tracker(Trends(), "boot")

    def after(command):
        before = read(tool)
        print(command, file=console, flush=True)
        return findings(tracker, wait_for(lambda: (found := read(tool)).events != before.events and found))

    well = wait_for(lambda: (found := read(tool)).version and found)
    assert (well.version, well.problem) == ("3.41", "")
    assert well.sensors == (Sensor("Fan 1", "ok", "6000 RPM"), Sensor("PSU 1", "ok", "Presence detected"))
    assert [(each.text, each.is_error) for each in well.events] == [
        ("Power Supply PSU 1: Power Supply AC lost", True),
        ("Power Supply PSU 1: Presence detected", False),
    ]
    assert findings(tracker, well) == [("ok", "no sensor in alarm, and no new error")]

    assert after(f"sensor_set_value 0x20 0 {FAN} 15 1") == [("advice", "the sensor Fan 1 reads 1500 RPM")]
    assert after(f"sensor_set_value 0x20 0 {FAN} 5 1") == [
        ("failure", "the sensor Fan 1 reads 500 RPM"),
        ("advice", "new in the BMC's log: Fan Fan 1: Lower Critical going low"),
    ]
    broken = after(f"sensor_set_bit 0x20 0 {SUPPLY} 1 1 1")
    assert ("failure", "the sensor PSU 1 reads Presence detected, Failure detected") in broken
    assert read(tool.replace("secret", "wrong")).problem.startswith("ipmitool mc info failed")


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("trap '' TERM; exec sleep 100", "did not finish within 0.5 s"),
        ("echo 'Could not open device' >&2; exit 1", "Could not open device"),
        ("head -c 100000 /dev/zero | tr '\\0' '\\377'", "no sensor"),
        (None, "cannot be run"),
    ],
)
def test_a_tool_that_hangs_fails_babbles_or_is_missing_leaves_the_bmc_unknown(tmp_path, script, problem):
    tool, began = program(tmp_path / "tool", script) if script else "/nowhere/ipmitool", time.monotonic()

    [(level, text)] = findings(Tracker(Trends(), "boot"), read(tool, 0.5 if script and "sleep" in script else 20))

    assert level == "unknown" and problem in text
    assert time.monotonic() - began < 90


def test_without_a_device_the_tool_is_not_run(tmp_path):
    assert read(None, devices=str(tmp_path)).problem == "the node has no IPMI device"


@given(st.lists(st.lists(st.sampled_from(["ok", "cr", "1a", "", "Asserted", "\x1b[2J"]) | st.text()).map("|".join)))
def test_any_output_gives_printable_text(lines):
    output = "\n".join(lines)
    texts = [each.text for each in ipmi.parse_events(output)] + [each.name for each in ipmi.parse_sensors(output)]
    assert all(text.isprintable() for text in texts)
