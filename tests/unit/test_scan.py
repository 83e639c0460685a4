"""`slurmrecover scan`, on logs as people have them."""

import bz2
import gzip
import json
import lzma
import os
import pty
import subprocess
import sys
import tarfile
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st
from node import RULES

from slurmrecover.admin.scan import files
from slurmrecover.admin.scan.replay import Replay
from slurmrecover.cli import main
from slurmrecover.config.schema import Config, Mode

ROOT = Path(__file__).parents[2]
MESSAGES = yaml.safe_load((ROOT / "tests/fixtures/messages.yaml").read_text())
HARMLESS = MESSAGES.pop("harmless")
LOG = (ROOT / "tests/fixtures/memory-fault.log").read_text()
LOST = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
DMESG = f"[1.000000] NVRM: loading\n[91234.100200] {LOST}\n"
EVENT = {"name": "watcher", "msg": "new event", "hostname": "gpu17", "detail": {"kmsg": {"text": LOST}}}
ALL = [(rule, message) for rule, messages in MESSAGES.items() for message in messages]
ALL += [("xid-79", LOST), ("sxid-20034", "nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): 20034, Fatal, Link 1 LTSSM")]
# Whether the others are listed depends on the Xids around them.
MIXABLE = [(rule, message) for rule, message in ALL if RULES.read(message).kind != "gpu-driver"]


def scan(log, *options):
    ran = CliRunner().invoke(main, ["scan", *map(str, options)], input=log, catch_exceptions=False)
    assert ran.exit_code == 0, ran.stderr
    return ran


def faults(log, *options):
    return [json.loads(line) for line in scan(log, "--json", *options).stdout.splitlines()]


def journal(message, **more):
    fields = {"_TRANSPORT": "kernel", "_HOSTNAME": "gpu17", "__REALTIME_TIMESTAMP": "1772504047000000"}
    return json.dumps(fields | {"MESSAGE": message} | more)


STAMPS = [
    *("", "[91234.100200] ", "[91234.100200][ T4242] ", "[  +0.000321] ", "[Mar 3 02:14] ", "<4>[91234.100200] "),
    *(
        "[91234.100200 <    0.000321>] ",
        "[<    0.000321>] ",
        "[Tue Mar  3 02:14:07 2026] ",
        "[二 3月  3 02:14:07 2026] ",
    ),
    *("[mar. mars  3 02:14:07 2026 <    0.000321>] ", "2026-03-03T02:14:07,100200+01:00 ", "4,812,91234100200,-;"),
    *(
        "kern  :warn  : [91234.100200] ",
        "kern  :err   : 2026-03-03T02:14:07,100200-08:00 ",
        "kernel: ",
        " kernel:[91234.100200] ",
    ),
    *("3,812,91234100200,-,caller=T9;", "kern: warning: [2026-03-03T02:14:07.100200Z]: ", "02:14:07 kernel: "),
    *("фев 12 02:14:07 kernel: ", "[2026-03-03 02:14:07] [91234.100200] ", "2026-03-03 02:14:07 [91234.100200] "),
]
SYSLOGS = [
    *("Mar  3 02:14:07 gpu17 kernel: ", "Mar 03 02:14:07.100200 gpu17 kernel: [91234.100200] "),
    *("2026-03-03T02:14:07.100200+00:00 gpu17 kernel: ", "2026-03-03T02:14:07+0000 gpu17 kernel: "),
    *(
        "Tue 2026-03-03 02:14:07 CET gpu17 kernel: ",
        "1772504047.100200 gpu17 kernel: ",
        "[91234.100200] gpu17 kernel: ",
        "[91234.100200 <    0.000321 >] gpu17 kernel: ",
    ),
    *("<4>1 2026-03-03T02:14:07.100Z gpu17 kernel - - - ", "<4>Mar  3 02:14:07 gpu17 kernel: "),
    *("Mar  3 02:14:07 gpu17 kern.warn kernel: [91234.100200] ", "Mar  3 02:14:07 <kern.warning> gpu17 kernel: "),
    *("März 03 02:14:07 gpu17 kernel: ", " 3月 03 02:14:07 gpu17 kernel: ", "févr. 03 02:14:07 gpu17 kernel: "),
    *("Thg 3 03 02:14:07 gpu17 kernel: ", "Mar  3 2026 02:14:07 gpu17 kernel: ", "03/03/2026 02:14:07 gpu17 kernel: "),
]
WRAPPERS = [
    "> ",
    ">> ",
    "    ",
    "\t",
    "gpu17: ",
    "812:",
    "812-",
    "/var/log/kern.log.1:",
    "logs/messages-20260303:44:",
    "dmesg.txt:",
    "| ",
    "  812  ",
]


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.lists(st.sampled_from(WRAPPERS), max_size=3), st.sampled_from(STAMPS + SYSLOGS), st.sampled_from(MIXABLE)
        ),
        min_size=1,
        max_size=30,
    )
)
def test_any_mix_of_prefixes_gives_the_same_faults(lines):
    def key(fault):
        return fault["line"], fault["rule"], fault["code"], fault["part"]

    # A time of its own for each line, or equal ones would be copies.
    prefixed = "".join(
        f"{''.join(wraps)}{stamp.replace('100200', f'{place:06}')}{text}\n"
        for place, (wraps, stamp, (_, text)) in enumerate(lines)
    )
    bare = "".join(f"{text}\n" for _, _, (_, text) in lines)

    found = sorted(key(fault) for fault in faults(prefixed) if fault["rule"] != "port-lost")
    assert found == sorted(key(fault) for fault in faults(bare) if fault["rule"] != "port-lost")
    assert [rule for _, rule, _, _ in found] == [rule for _, _, (rule, _) in lines]


@pytest.mark.parametrize(
    "prefix",
    [
        *SYSLOGS,
        "gpu17: ",
        "gpu17: [91234.100200] ",
        "login1: Mar  3 02:14:07 gpu17 kernel: ",
        "gpu17: Mar  3 02:14:07 localhost kernel: ",
        "Mar  3 02:14:07 gpu17/gpu17 kernel: ",
        "gpu17: [1200.2] ",
        '2026-03-03T02:14:07Z {job="journal", hostname="gpu17", transport="kernel"}   ',
        '2026-03-03T02:14:07+01:00 {filename="/var/log/dmesg", node_name="gpu17"} [91234.100200] ',
        "2026-03-03T02:14:07Z {} Mar  3 02:14:07 gpu17 kernel: ",
        "gpu17 4,812,91234100200,-;",
        "gpu17:6665: 6.1.0-18-amd64,4,812,91234100200,-,ncfrag=0/60;",
        "Mar  3 02:14:07 gpu17 6.1.0-18-amd64,4,812,91234100200,-;",
        "Mar  3 02:14:07 gpu17 [91234.100200] ",
    ],
)
def test_the_host_is_found(prefix):
    assert [(fault["host"], fault["code"]) for fault in faults(prefix + LOST)] == [("gpu17", 79)]


@pytest.mark.parametrize(
    "log",
    [
        journal(LOST),
        journal(LOST).replace('": ', '":').replace('", "', '","'),
        journal(list(LOST.encode() + b"\xff")).replace('": ', '":'),
        f'{{\n\t"_TRANSPORT" : "kernel",\n\t"MESSAGE" : "{LOST}",\n\t"_HOSTNAME" : "gpu17"\n}}',
        f"Tue 2026-03-03 02:14:07.1 UTC [s=1]\n    _HOSTNAME=gpu17\n    MESSAGE={LOST}\n    _TRANSPORT=kernel\n",
        json.dumps([json.loads(journal(LOST))], indent=2),
        f"Mar  3 02:14:07 gpu17 kernel: message repeated 9 times: [ [91234.100200] {LOST}]",
        json.dumps({"host": "gpu17", "message": f"[91234.100200] {LOST}"}),
        f'failed: [gpu17] (item=[91234.100200] {LOST}) => {{"changed": false, "item": "[91234.100200] {LOST}"}}',
        f"fatal: [gpu17]: FAILED! => {json.dumps({'cmd': 'dmesg', 'stdout': DMESG, 'lines': DMESG.splitlines()})}",
        f"6.1.0,4,812,91234100200,-;{LOST}\n rack=7\n hostname=gpu17\n",
        json.dumps({"labels": {"host": "gpu17"}, "line": LOST, "timestamp": "2026-03-03T02:14:07Z"}),
        json.dumps({"result": [{"stream": {"host": "gpu17"}, "values": [["1772504047000000000", LOST]]}]}),
        json.dumps({"host": "gpu17", "message": DMESG}),
        *(json.dumps(EVENT, indent=indent) for indent in (None, 2, 8)),
        json.dumps({"events": [{"node": "gpu17", "message": json.dumps(EVENT)}]}),
        json.dumps({"node": "gpu17", "msg": f"found: {LOST}"}, indent=2),
        f"Mar  3 02:14:07 gpu17 gpud[99]: {json.dumps({'msg': 'new event', 'raw': LOST})}",
        f"Mar  3 02:14:07 gpu17 node-problem-detector[99]: New status: &{{Reason:GpuError Message:{LOST}}}",
        f"Mar  3 02:14:07 gpu17 nhc: ERROR: Health check failed: {LOST}",
        f'time=2026-03-03T02:14:07Z level=error name="xid" node=gpu17 msg="{LOST}"',
        f"2026-03-03 02:14:07,100 ERROR gpu_watch: node=gpu17 has logged {LOST}",
        f"[2026-03-03T02:14:07.100] error: node=gpu17 failed its check: '{LOST}'",
        f"gpu17: CRITICAL - 1 error: [Tue Mar  3 02:14:07 2026] {LOST}",
        journal(f"matched {LOST}", _TRANSPORT="stdout", SYSLOG_IDENTIFIER="gpu-monitor"),
    ],
)
def test_structured_logs(log):
    assert [(fault["host"], fault["code"], fault["action"]) for fault in faults(log)] == [("gpu17", 79, "reboot")]


@pytest.mark.parametrize(
    ("form", "names"),
    [
        ("---------------\n{host} (1)\n---------------\n{line}\n", ["n1", "n2"]),
        ("{host} | CHANGED | rc=0 >>\n{line}\n", ["n1", "n2"]),
        ("==> {host}.log <==\n{line}\n\n", ["in n1.log", "in n2.log"]),
        ("{host}/dmesg.txt:{line}\n", ["in n1/dmesg.txt", "in n2/dmesg.txt"]),
        ("Mar  3 02:14:07 n1.{host} kernel: {line}\nMar  3 02:14:07 n1 kernel: {line}\n", ["n1.n1", "n1.n2"]),
    ],
)
def test_hosts_are_kept_apart(form, names):
    shown = scan("".join(form.format(host=host, line=f"[5.000000] {LOST}") for host in ("n1", "n2"))).stdout

    assert [line.removeprefix("Host ") for line in shown.splitlines() if line.startswith("Host ")] == names


@pytest.mark.parametrize(
    "before", ["E0303 02:14:07.100200    1 watch.go:9] ", "2026-03-03T02:14:07Z stdout F check name: x, "]
)
def test_a_monitors_own_words_are_no_host(before):
    assert [(fault["host"], fault["code"]) for fault in faults(before + LOST)] == [(None, 79)]


@pytest.mark.parametrize("form", ['{{"event": {{"text": {0}}}}}', "level=warn msg={0}", "3m Warning Kernel | {1}"])
def test_any_message_is_found_in_a_monitors_output(form):
    # Each on a host of its own, or the driver's complaints would repeat an Xid.
    log = "".join(f"n{place}: {form.format(json.dumps(text), text)}\n" for place, (_, text) in enumerate(ALL))

    found = {each["line"]: each["rule"] for each in faults(log) if each["rule"] != "port-lost"}

    assert found == {place: rule for place, (rule, _) in enumerate(ALL, 1)}


@pytest.mark.parametrize(
    ("line", "pci"),
    [("(0001:00): 6", "0000:01:00"), ("(0000:3b:00): 6 ", "0000:3b:00"), ("(PCI:0000:3b:00): 6,", "0000:3b:00")],
)
def test_an_old_xid_needs_nothing_after_its_code(line, pci):
    assert [(each["code"], each["pci"]) for each in faults(f"[1.000000] NVRM: Xid {line}")] == [(6, pci)]


def loki(*streams):
    result = [{"stream": {"host": host}, "values": values} for host, values in streams]
    return {"status": "success", "data": {"resultType": "streams", "result": result}}


EARLY, LATE = "2026-03-03T02:14:07+00:00", "2026-03-03T02:14:09+00:00"
NOISE = [["1772504040000000000", "usb 1-1: new device"]] * 12_000  # more than a block
DOCUMENTS = {
    "loki": loki(("n2", [["1772504049000000000", LOST]]), ("n1", [*NOISE, ["1772504047000000000", LOST]])),
    "kubernetes": {
        "items": [
            {"message": LOST, "source": {"host": host}, "lastTimestamp": time}
            for host, time in (("n1", EARLY), ("n2", LATE))
        ]
    },
    "elastic": [
        {"agent": {"hostname": "relay"}, "message": LOST, "host": {"name": host}, "@timestamp": time}
        for host, time in (("n1", EARLY), ("n2", LATE))
    ],
    "nested": {"host": "n2", "ts": 1772504049, "events": [{"node": "n1", "time": EARLY, "raw": LOST}, {"raw": LOST}]},
    "opentelemetry": [
        {
            "resource": {"attributes": [{"key": "host.name", "value": {"stringValue": host}}]},
            "logRecords": [{"timeUnixNano": f"{time}000000000", "body": {"stringValue": LOST}}],
        }
        for host, time in (("n1", 1772504047), ("n2", 1772504049))
    ],
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", DOCUMENTS)
def test_each_string_of_a_document_has_its_own_host_and_time(name, indent):
    log = f"a first line\n{json.dumps(DOCUMENTS[name], indent=indent)}\n"

    ran = scan(log, "--json")

    found = [json.loads(line) for line in ran.stdout.splitlines()]
    assert [(each["host"], each["time"], each["message"]) for each in found] == [
        ("n1", EARLY, LOST),
        ("n2", LATE, LOST),
    ]
    assert {each["line"] for each in found} == {at for at, line in enumerate(log.splitlines(), 1) if LOST in line}
    assert ran.stderr == ""


def test_a_line_counts_once_in_two_fields_and_twice_in_one():
    assert len(faults(json.dumps({"stdout": f"{LOST}\n{LOST}", "stdout_lines": [LOST, LOST]}))) == 2


@pytest.mark.parametrize("indent", [None, 2])
def test_broken_json_is_read_with_a_warning_and_blames_no_host(indent):
    ran = scan(json.dumps(DOCUMENTS["kubernetes"], indent=indent)[:-3], "--json")

    assert {(each["host"], each["message"]) for each in map(json.loads, ran.stdout.splitlines())} == {(None, LOST)}
    assert "JSON that is broken" in ran.stderr


def test_json_that_is_too_big_is_not_passed_over_in_silence():
    ran = scan(json.dumps(["x" * (files.MAX_DOCUMENT + 10**6), LOST, "x" * 10**6]) + f"\n{LOST}\n", "--json")

    assert json.loads(ran.stdout)["line"] == 2 and "line 1 was truncated" in ran.stderr and "over 32 MB" in ran.stderr


def test_netconsoles_fragments_are_joined_wherever_they_are_cut():
    log = "".join(
        f"n{cut} 4,{cut},5000000,-,ncfrag={start}/{len(LOST)};{LOST[start:end]}\n"
        for part in range(2)
        for cut in range(1, len(LOST))
        for start, end in [(cut, None) if part else (0, cut)]
    )

    assert [(each["host"], each["message"]) for each in faults(log)] == [(f"n{n}", LOST) for n in range(1, len(LOST))]


def test_a_code_that_a_lost_fragment_may_go_on_with_is_left_out():
    ran = scan(f"4,8,5000000,-,ncfrag=0/{len(LOST)};{LOST.partition('9')[0]}\n", "--json")

    assert ran.stdout == "" and "line 1 was skipped" in ran.stderr


@pytest.mark.parametrize(
    ("before", "host"),
    [
        ("10.1.2.3 [12.5] ", "10.1.2.3"),
        ("10.1.2.3:6665 [12.5] ", "10.1.2.3"),
        ("[fd00::7]: [12.5] ", "fd00::7"),
        ("2001:db8:0:1:20::5 4,8,5000000,-;", "2001:db8:0:1:20::5"),
        ("ERROR:  nhc:  Health check failed:  check_dmesg:  ", None),
        ("n1: ERROR:  nhc:  Health check failed:  ", "n1"),
        ("nhc: ", None),
        ("[1772504047] SERVICE ALERT: n1;GPU;CRITICAL;HARD;3;", "n1"),
        ("[1772504047] ", None),
        ("host=n1 peer host=n2 saw ", None),
    ],
)
def test_a_sender_is_a_host_and_a_programs_name_is_none(before, host):
    assert [(fault["host"], fault["code"]) for fault in faults(before + LOST)] == [(host, 79)]


def test_dmesgs_own_json():
    log = json.dumps(
        {"dmesg": [{"pri": 4, "time": 12.5, "msg": LOST}, {"pri": 12, "time": 13.5, "msg": LOST}]}, indent=3
    )

    assert [(each["uptime"], each["action"]) for each in faults(log)] == [(12.5, "reboot"), (13.5, "none")]


THREE_LINES = [
    "NVRM: The NVIDIA GPU 0000:3b:00.0",
    "NVRM: (PCI ID: 10de:2330) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
]


@pytest.mark.parametrize(
    ("first", "joint"),
    [
        ("[ 1843.308145] ", "\n" + " " * 15),
        ("Mar 03 02:14:07 gpu17 kernel: ", "\n" + " " * 30),
        ("Mar  3 02:14:07 gpu17 kernel: ", "#012"),
        ("Mar  3 02:14:07 gpu17 kernel: ", "\nMar  3 02:14:07 gpu17 kernel: "),
        ("4,812,1843308145,-;", "\\x0a"),
        ("n1: [ 1843.308145] ", "\nn1: " + " " * 15),
        ("", "\n"),
    ],
)
def test_the_three_line_message_is_one_incident_with_xid_79(first, joint):
    """Field report 8."""
    found = faults(f"{first}{joint.join(THREE_LINES)}\n{first}{LOST}\n")

    assert [(each["kind"], each["pci"], each["incidents"]) for each in found] == [
        ("gpu-lost", "0000:3b:00", [1]),
        ("xid", "0000:3b:00", [1]),
    ]


QUOTING = [
    "Out of memory: Killed process 4242 ({}) total-vm:900kB, anon-rss:800kB",
    "oom_reaper: reaped process 4242 ({}), now anon-rss:0kB",
    "oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),task={},pid=4242,uid=1000",
    "{} invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0",
    "{}[4242]: segfault at 0 ip 00007f3a10021000 sp 00007ffc10021000 error 4 in a.out[400000+1000]",
    "a.out[4242]: segfault at 0 ip 00007f3a10021000 sp 00007ffc10021000 error 4 in {}[400000+1000]",
    "traps: {}[4242] general protection fault ip:7f3a1002 sp:7ffc1002 error:0 in a.out[400000+1000]",
    "{}: page allocation failure: order:4, mode:0x40cc0(GFP_KERNEL)",
    "{} (4242): drop_caches: 3",
    "[   4242]  1000  4242   90000    80000   700416        0             0 {}",
    "INFO: task {}:4242 blocked for more than 120 seconds.",
    "watchdog: BUG: soft lockup - CPU#9 stuck for 26s! [{}:4242]",
    "CPU: 9 PID: 4242 Comm: {} Tainted: P           OE     6.1.0 #1",
    'audit: type=1400 audit(1772504047.100:7): apparmor="DENIED" pid=4242 comm="{}"',
    "NVRM: Xid (PCI:0000:1a:00): 13, pid=4242, name={}, Graphics Exception",
    "process '{}' started with executable stack",
]
GRAVE = [
    LOST,
    THREE_LINES[2],
    MESSAGES["memory-uncorrected"][0],
    MESSAGES["memory-killed"][1],
    MESSAGES["pcie-fatal"][0],
]
NAMES = [
    prefix + text
    for text in GRAVE
    for prefix in ("", "] ", "kernel: ", "[1.000000] ", "Mar  3 02:14:07 n1 kernel: ", "4,1,1,-;", "\\x0a", "#012")
]


@pytest.mark.parametrize(
    "stamp", ["", "[91234.100200] ", "Mar  3 02:14:07 gpu17 kernel: ", "4,812,91234100200,-;", "gpu17: "]
)
def test_a_process_named_like_a_fault_forges_nothing(stamp):
    log = "".join(f"{stamp}{line.format(name)}\n" for line in QUOTING for name in NAMES)

    assert [fault for fault in faults(log) if fault["action"] != "none" or fault["code"] == 79] == []


@given(
    st.sampled_from(ALL), st.integers(0, 20), st.sampled_from(["", " uses obsolete (PF_INET,SOCK_PACKET)", "[42]: new"])
)
def test_no_name_of_a_real_length_is_a_fault_that_acts(message, start, rest):
    assert [each for each in faults(f"[1.000000] {message[1][start : start + 15]}{rest}") if each["would"]] == []


@pytest.mark.parametrize(
    "log",
    [
        f"Mar  3 02:14:07 gpu17 sshd[99]: Invalid user {LOST}",
        f"Mar  3 02:14:07 gpu17 mallory: {LOST}",
        f"Mar  3 02:14:07 gpu17 mallory: kernel: [1.000000] {LOST}",
        f"mars 03 02:14:07 gpu17 sudo[9]: Mar  3 02:14:07 gpu17 kernel: {LOST}",
        f"<13>1 2026-03-03T02:14:07Z gpu17 mallory 99 - - {LOST}",
        f"[91234.100200] a.out[42]: segfault at 0 ip 1 sp 2 error 4 in x\n{' ' * 15}[1.000000] {LOST}",
        journal(LOST, _TRANSPORT="syslog", SYSLOG_IDENTIFIER="kernel"),
        f'2026-03-03T02:14:07Z {{host="gpu17", transport="syslog"}} {LOST}',
        f"2026-03-03T02:14:07Z {{}} Mar  3 02:14:07 gpu17 sshd[99]: Invalid user {LOST}",
        f'2026-03-03T02:14:07Z {{job="monitoring", unit="ssh.service"}} Invalid user {LOST}',
        json.dumps({"stream": {"unit": "ssh.service"}, "values": [["1772504047000000000", LOST]]}, indent=2),
        json.dumps({"host": "gpu17", "comm": LOST}),
        json.dumps({"ident": "sshd", "message": LOST}),
        json.dumps({"log": f"Mar  3 02:14:07 gpu17 sshd[99]: Invalid user {LOST}"}),
        json.dumps({"event": {"log": f"Mar  3 02:14:07 gpu17 sshd[99]: Invalid user {LOST}"}}),
        f'$ echo "{LOST}" | tee sample',
        f"    _TRANSPORT=stdout\n    MESSAGE={LOST}",
    ],
)
def test_another_programs_line_is_left_out_with_a_warning(log):
    ran = scan(log, "--json")

    assert ran.stdout == "" and "an Xid is only quoted there" in ran.stderr


@pytest.mark.parametrize(
    "log",
    [
        f"12,9,1000000,-;{LOST}",
        f"user  :warn  : [1.000000] {LOST}",
        f"<12>[1.000000] {LOST}",
        journal(LOST, SYSLOG_FACILITY="1"),
    ],
)
def test_what_a_program_wrote_into_the_kernels_log_is_shown_and_not_acted_on(log):
    assert [(each["from_user_space"], each["action"], each["would"]) for each in faults(log)] == [(True, "none", [])]
    assert "A user-space program wrote 1 fault" in scan(log).stdout


def test_a_file_name_with_a_newline_forges_no_lost_gpu():
    crash = "[91234.100200] a.out[42]: segfault at 0 ip 1 sp 2 error 4 in x"

    assert faults(f"{crash}\n{' ' * 15}{MESSAGES['gpu-lost'][0]}[400000+1000]") == []


@pytest.mark.parametrize(
    "line",
    [
        "\"a 'b `c " * 800,
        'name="a b" ' * 200,
        "ab: " * 1900,
        "{" + 'a="b"' * 1500,
        "Jan  1 00:00:00 n1 " + "kern info " * 800,
        "/" * 8000,
        "x " + ('["' * 15 + "[<aaaaaaa:00 2020]") * 160,
    ],
    ids=["nested", "strings", "labels", "loki", "levels", "slashes", "quotes"],
)
def test_a_line_that_can_be_read_in_very_many_ways_ends(line):
    assert faults(f"{line} X kernel Xid\n" * 5) == []


@pytest.mark.parametrize(
    ("first", "second", "incidents"),
    [
        ("Jan  1 10:00:00 n1 kernel: [100.000000]", "Jan  9 10:00:00 n1 kernel: [101.000000]", 2),
        ("Apr 30 23:59:59 n1 kernel:", "May  1 00:00:01 n1 kernel:", 1),
        ("дек 31 23:59:59 n1 kernel:", "янв 01 00:00:01 n1 kernel:", 1),
        ("kwi 03 10:00:00 n1 kernel:", "maj 03 10:00:01 n1 kernel:", 2),
        ("[5000.000000]", "[30.000000]", 2),
    ],
)
def test_times_part_incidents_in_any_calendar(first, second, incidents):
    assert faults(f"{first} {xid(13)}\n{second} {xid(43)}")[1]["incidents"] == [incidents]


def test_log_text_cannot_drive_the_terminal():
    drive = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x08"
    log = journal(f"nfs: server a{drive} not responding".replace(";", ""), _HOSTNAME=drive) + "\n"
    log += f"[Mar {drive}3 02:14] NVRM: Xid (PCI:0000:3b:00): 13, name={drive}\n"
    log += "4,1,1,-;nfs: server \\x1b[2J not responding"

    for ran in (scan(log), scan(log, "--json")):
        assert "shared-storage" in ran.stdout and all(line.isprintable() for line in ran.output.split("\n"))
        assert "\\u001b" not in ran.stdout


RESAVED = {
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "cr": LOG.replace("\n", "\r").encode(),
    "no last newline": LOG.rstrip().encode(),
    **{
        encoding: LOG.replace("\n", "\r\n").encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32")
    },
    "latin-1": LOG.replace("Mar ", "Mär").encode("latin-1"),
    "hard spaces": LOG.replace(" ", "\xa0").encode(),
    "doubled spaces": LOG.replace(" ", "  ").encode(),
    "tabs": LOG.replace(" ", "\t").encode(),
    "trailing spaces": LOG.replace("\n", "  \n").encode(),
    "coloured": LOG.replace("Xid", "\x1b[01;31m\x1b[KXid\x1b[m\x1b[K").replace("[91", "\x1b[32m[91").encode(),
    "after a crash": LOG.replace("\nMar", "\n" + "\0" * 700_000 + "Mar").encode(),
    "stray binary": LOG.encode().replace(b"Started", bytes(range(128, 256))),
    "binary before a line": LOG.encode().replace(b"\nMar", b"\n\xff\x01\xfe\x7fMar"),
    "gzip": gzip.compress(LOG.encode()[:300]) + gzip.compress(LOG.encode()[300:]),
    "gzipped utf-16": gzip.compress(LOG.encode("utf-16")),
    "bzip2": bz2.compress(LOG.encode()),
    "xz": lzma.compress(LOG.encode()),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_resaved_log_gives_the_same(tmp_path, how):
    (tmp_path / "log").write_bytes(RESAVED[how])

    found = [(each["line"], each["code"], each["host"], each["incidents"]) for each in faults("", tmp_path / "log")]

    assert found == [(line, code, "gpu17", [1]) for line, code in ((2, 48), (4, 63), (5, 94))]


PIECES = [
    each.encode()
    for each in (
        *STAMPS,
        *SYSLOGS,
        *WRAPPERS,
        LOST,
        journal(LOST),
        "\n",
        '{"',
        "MESSAGE=",
        "9" * 30,
        *(text for _, text in ALL),
    )
]


@settings(max_examples=150)
@given(st.lists(st.binary(max_size=12) | st.sampled_from(PIECES), max_size=30), st.booleans())
@example(
    [b"2026-13-45T99:99:99+99:99 n1 kernel: ", LOST.encode(), b"\n0000-01-01T00:00:00 n1 kernel: ", LOST.encode()],
    False,
)
@example([journal(LOST, __REALTIME_TIMESTAMP="9" * 17, _HOSTNAME=[1]).encode()], False)
@example([journal(LOST + "\ud800").encode()], True)
def test_no_bytes_crash_it(pieces, as_json):
    ran = CliRunner().invoke(main, ["scan", *["--json"] * as_json], input=b"".join(pieces), catch_exceptions=False)

    assert ran.exit_code == 0 or ran.stderr.startswith("Error: Standard input is")


@pytest.mark.parametrize("length", [8193, 3_000_000])
def test_a_long_line_is_cut_with_a_warning_and_the_next_is_read(length):
    ran = scan(f"kernel: fine\n{LOST.ljust(length, 'x')}\n{LOST.ljust(8192, 'x')}\n", "--json")

    assert [json.loads(line)["line"] for line in ran.stdout.splitlines()] == [2, 3]
    assert "line 2 was truncated to 8192 bytes" in ran.stderr


@pytest.mark.parametrize(
    "log",
    [
        "",
        "Mar  3 02:14:07 gpu17 sshd[9]: Accepted publickey\n",
        "[2026-03-03T02:14:07.100] slurmd started\n",
        "a,b\n1,2\n",
        "[12:00:01] epoch 1\n",
        "[2026-03-03 02:14:07] ok\n",
        "apt[3]: installing kernel: 6.1\n",
    ],
)
def test_a_file_without_kernel_lines_says_so(log):
    assert "No kernel lines" in scan(log).stdout and "No fault" not in scan(log).stdout
    assert scan(log, "--json").stdout == "" and "No kernel lines" in scan(log, "--json").stderr


@pytest.mark.parametrize("stamp", ["", "[1.000000] ", "Mar  3 02:14:07 gpu17 kernel: "])
def test_a_healthy_log_says_so(stamp):
    assert scan("".join(f"{stamp}{line}\n" for line in HARMLESS)).output == f"No fault in {len(HARMLESS)} lines.\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (gzip.compress((LOG * 3).encode())[:-30], "damaged or truncated"),
        (b"BZh\0", "damaged or truncated"),
        (gzip.compress(tarfile.TarInfo("messages").tobuf()), "is a tar archive"),
        (b"LPKSHHRH\0\0", "journalctl --file"),
        (b"\x28\xb5\x2f\xfd\0", "zstdcat"),
    ],
    ids=["missing", "cut", "bzip2", "tar", "journal", "zstd"],
)
def test_a_file_that_cannot_be_read_is_an_error_and_the_others_are_still_read(tmp_path, run_cli, content, words):
    (tmp_path / "good").write_text(LOST)
    if content:
        (tmp_path / "bad").write_bytes(content)

    ran = run_cli("scan", tmp_path / "bad", tmp_path / "good")

    assert ran.returncode == 1 and words in ran.stderr and "Traceback" not in ran.stderr and "Xid 79" in ran.stdout


def syslog(*entries):
    start = datetime(2026, 2, 28, 23, 59, 58)
    return "".join(
        f"{(start + timedelta(seconds=at)).isoformat()}+00:00 {host} kernel: {text}\n" for at, host, text in entries
    )


def xid(code, bus="3b"):
    return f"NVRM: Xid (PCI:0000:{bus}:00): {code}, x"


def test_incidents_by_host_and_gpu_with_what_would_have_been_done():
    hang = [(seconds, "n2", xid(119, "1a")) for seconds in range(0, 3000, 45)]
    bugs = [(seconds, "n1", xid(13, "1a")) for seconds in (9000, 19000)]
    log = syslog(*sorted([(0, "n1", xid(48)), (1, "n1", xid(63)), (5000, "n1", xid(999)), *hang, *bugs]))

    assert scan(log).stdout == (ROOT / "tests/fixtures/scan-report.txt").read_text()


@pytest.mark.parametrize(
    ("settings_text", "words", "would"),
    [
        (
            "mode: act",
            "Would have drained the node, restarted the jobs on this GPU, reset the GPU, resumed",
            ["drain", "requeue"],
        ),
        ("mode: observe", "Would not have drained the node, as the mode is observe", []),
        (
            "{mode: act, actions: {reset: false}}",
            "would not have reset the GPU, as actions.reset is off",
            ["drain", "requeue"],
        ),
        ("{mode: act, rules: {xids: {48: {action: none}, 94: {ignore: true}}}}", "reset the GPU once it was idle", []),
        ("{mode: act, rules: {xids: {48: {action: none}, 63: {action: none}, 94: {ignore: true}}}}", "only have", []),
        ("{mode: act, actions: {reset: false, reboot: true}}", "rebooted the node", ["drain", "requeue"]),
    ],
)
def test_the_given_config_decides(tmp_path, settings_text, words, would):
    (tmp_path / "config.yaml").write_text(settings_text)

    assert words in scan(LOG, "--config", tmp_path / "config.yaml").stdout
    assert faults(LOG, "--config", tmp_path / "config.yaml")[0]["would"] == would


def test_a_reboot_ends_an_incident_and_a_pcie_error_is_traced_with_the_boots_own_lines():
    boot = [
        "Linux version 6.1.0 (builder)",
        "pci 0000:3b:00.0: [10de:2330] type 00 class 0x030200",
        "pci 0000:3a:00.0: PCI bridge to [bus 3b-3c]",
    ]
    fatal = MESSAGES["pcie-fatal"][0]
    log = syslog(
        *((0, "n1", line) for line in boot),
        (9, "n1", fatal),
        (9, "n2", fatal),
        (9, "n1", LOST),
        (60, "n1", boot[0]),
        (70, "n1", LOST),
    )

    found = [(each["host"], each["gpus"], each["action"], each["incidents"]) for each in faults(log)]

    gpu = ["0000:3b:00"]
    assert found == [
        ("n1", gpu, "reboot", [1]),
        ("n2", [], "none", [1]),
        ("n1", gpu, "reboot", [1]),
        ("n1", gpu, "reboot", [2]),
    ]


@pytest.mark.parametrize(("back_after", "lost"), [(2, False), (30, True), (None, True)])
def test_a_port_that_stays_down_is_lost(back_after, lost):
    port = "mlx5_core 0000:5e:00.0 mlx5_0: Port: 1 Link "
    log = syslog((0, "n1", port + "DOWN"), *([(back_after, "n1", port + "ACTIVE")] if back_after else []))

    assert [each["action"] for each in faults(log)] == ["none", *["await-link"] * lost]


def test_a_line_without_an_address_borrows_that_of_its_cascade():
    found = faults(f"{MESSAGES['amdgpu-hang'][0]}\n{MESSAGES['amdgpu-reset'][0]}\n{MESSAGES['amdgpu-reset'][1]}")

    assert [(each["pci"], each["incidents"]) for each in found] == [("0000:c3:00", [1])] * 3


NO_ADDRESS = "NVRM: rm_init_adapter failed for device bearing minor number 0"
INIT = "NVRM: GPU 0000:{}:00.0: RmInitAdapter failed! (0x62:0x40:1860)"


@pytest.mark.parametrize(
    ("entries", "bus"),
    [
        ([(0, "n1", LOST), (200, "n1", NO_ADDRESS)], "3b"),
        ([(0, "n1", LOST), (0, "n1", "NVRM: Xid: 8, Channel 00000001")], "3b"),
        ([(0, "n1", "NVRM: GPU at PCI:0000:3b:00: GPU-1111"), (0, "n1", NO_ADDRESS)], "3b"),
        ([(0, "n1", INIT.format("1a")), (0, "n1", NO_ADDRESS), (0, "n1", INIT.format("3b"))], "1a"),
        ([(0, "n1", INIT.format("1a")), (9, "n1", NO_ADDRESS), (9, "n1", INIT.format("3b"))], "3b"),
        ([(0, "n1", INIT.format("1a")), (0, "n2", INIT.format("3b")), (0, "n1", NO_ADDRESS)], "1a"),
        ([(0, "n1", LOST), (3600, "n1", NO_ADDRESS), (7200, "n1", LOST)], None),
        ([(0, "n1", MESSAGES["amdgpu-reset"][0]), (0, "n1", NO_ADDRESS)], None),
        ([(0, "n1", LOST), (9, "n1", "Linux version 6.1.0 (builder)"), (19, "n1", NO_ADDRESS)], None),
    ],
)
def test_the_address_is_that_of_the_same_drivers_nearest_line_on_that_host(entries, bus):
    borrowed = [each["pci"] for each in faults(syslog(*entries)) if "0000:" not in each["message"]]

    assert borrowed == [bus and f"0000:{bus}:00"]


@pytest.mark.parametrize(
    ("rule", "seconds", "code", "is_listed"),
    [
        ("reset-required", 5, 62, False),
        ("gsp-stalled", -60, 119, False),
        ("uvm-fatal", 5, 79, False),
        ("reset-required", 5, 13, True),
        ("reset-required", 3600, 62, True),
        ("uvm-fatal", 5, 62, True),
    ],
)
def test_the_drivers_complaint_is_listed_unless_an_xid_nearby_calls_for_as_much(rule, seconds, code, is_listed):
    found = faults(syslog(*sorted([(100, "n1", xid(code)), (100 + seconds, "n1", MESSAGES[rule][0])])))

    assert [(each["rule"], each["pci"]) for each in found] == [
        (f"xid-{code}", "0000:3b:00"),
        *[(rule, None)] * is_listed,
    ]


@pytest.mark.parametrize("code", [48, 63, 79])
def test_a_replay_holds_few_of_many_addresses_and_tells_of_each(code):
    stories, sizes = [], set()
    replay = Replay(Config(mode=Mode.ACT), stories.append)
    for bus in range(200):
        replay.learn_gpu(pci := f"0000:{bus:02x}:00", ())
        replay.feed(RULES.xid(code, pci), "")
        sizes |= {len(replay.state.gpus), len(replay.state.incidents), len(replay.state.put_off)}
    replay.end()

    assert max(sizes) < 70 and len({story.incident.pci for story in stories}) == 200
    assert len({tuple(story.deeds) for story in stories}) == 1


def test_a_folder_is_read_oldest_first_and_copies_count_once(tmp_path):
    parts = {"kern.log.10.gz": 0, "kern.log.2": 10_000, "kern.log": 20_000}
    for name, seconds in parts.items():
        text = syslog((seconds, "n1", xid(48))).encode()
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    (tmp_path / "syslog").write_text(f"Mar  1 05:33:18 n1 kernel: {xid(48)}\n")
    (tmp_path / "journal").mkdir()
    (tmp_path / "journal/system.journal").write_bytes(b"LPKSHHRH")
    os.mkfifo(tmp_path / "pipe")

    assert [Path(each["file"]).name for each in faults("", tmp_path)] == list(parts)


def test_a_bug_report_holds_each_line_several_times():
    report = f"Scanning kernel log files:\n\n  /var/log/messages:\n{LOG}\n  /var/log/kern.log:\n{LOG}"
    report += "\ndmesg:\n" + "".join(line.partition("kernel: ")[2] + "\n" for line in LOG.splitlines())

    assert "1 incident on 1 host" in scan(report).stdout


def test_progress_is_shown_on_a_terminal_only(tmp_path, run_cli):
    (tmp_path / "big").write_text("Mar  3 02:14:07 gpu17 kernel: all is well\n" * 300_000)
    ours, terminal = pty.openpty()
    command = [sys.executable, "-m", "slurmrecover", "scan", tmp_path / "big"]

    ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"})

    assert ran.stdout == b"No fault in 300,000 lines.\n" and b"12.6 MB" in os.read(ours, 65536)
    assert run_cli("scan", tmp_path / "big").stderr == ""
