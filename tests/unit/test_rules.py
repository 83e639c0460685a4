"""What each message means, and how a site changes that."""

import csv
import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from node import RULES

from slurmrecover.config import loader
from slurmrecover.config.yaml_file import ConfigError
from slurmrecover.core.model.faults import Remedy, Restart, Scope
from slurmrecover.rules.book import Rulebook
from slurmrecover.rules.table import IGNORED

ROOT = Path(__file__).parents[2]
CATALOGUE = ROOT.parent / "shared/facts/xid-actions.csv"
MESSAGES = yaml.safe_load((ROOT / "tests/fixtures/messages.yaml").read_text())
HARMLESS = MESSAGES.pop("harmless")
XID, SXID = "NVRM: Xid (PCI:0000:3b:00): ", "nvidia-nvswitch2: SXid (PCI:0000:c1:00.0): "
LINK = "XC0 i0 Link 04 (0x1 0x0)"


@pytest.mark.parametrize("rule", MESSAGES)
def test_each_rule_finds_its_messages_and_scan_its_keywords(rule):
    assert [(fault := RULES.read(message)) and fault.name for message in MESSAGES[rule]] == [rule] * len(MESSAGES[rule])
    assert all(any(keyword in message for keyword in RULES.keywords) for message in MESSAGES[rule])


def test_every_rule_has_a_message_here_and_a_row_in_the_manual():
    named = {name: entry for name, entry in RULES.table.named.items() if not entry.rule.ignore}
    manual = (ROOT / "docs/faults.md").read_text()

    assert {name for name, entry in named.items() if entry.patterns} == set(MESSAGES)
    assert [name for name in named if f"`{name}`" not in manual] == []


def test_look_alikes_are_no_faults():
    assert [message for message in HARMLESS if RULES.read(message) not in (None, IGNORED)] == []


@pytest.mark.parametrize(
    ("message", "pci", "remedy", "scope"),
    [
        ("NVRM: Xid (0000:03:00): 48, An uncorrectable double bit error", "0000:03:00", "reset-gpu", "gpu"),
        ("NVRM: Xid (0004:00): 13, 0000 0101", "0000:04:00", "none", "process"),
        ("NVRM: Xid (PCI:000F:2D:00): 119, pid=1, name=a b, Timeout", "000f:2d:00", "reset-gpu", "gpu"),
        ("NVRM: Xid (PCI:<hidden>): 79, GPU has fallen off the bus.", None, "reboot", "gpu"),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, SM. RST: No, D-RST: No", ..., "restart-app", "mig-instance"),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, SM. RST: Yes, D-RST: No", ..., "reset-gpu", "gpu"),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 95, FBHUB. RST: Yes, D-RST: No", ..., "reset-gpu", "gpu"),
        (f"{XID}94, Contained: SM (0x1). RST: No, D-RST: Yes", ..., "reset-gpu", "process"),
        (f"{XID}94, pid=1, name= RST: Yes, D-RST: Yes, x. RST: No, D-RST: No", ..., "restart-app", "process"),
        (f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)", ..., "reboot", "gpu"),
        (f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x3 (P2P)", ..., "reset-gpu", "nvlink-domain"),
        (f"{XID}154, GPU recovery action changed from 0x1 (Reset) to 0x0 (None)", ..., "none", "gpu"),
        (f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x63 (New)", ..., "none", "gpu"),
        (f"{XID}45, pid=2, name=x, Ch 00000001 caused by previous Xid 95", ..., "none", "process"),
        (f"{XID}145, RLW_SRC_TRACK Fatal {LINK}", ..., "reset-gpu", "nvlink-domain"),
        (f"{XID}145, RLW_SRC_TRACK Nonfatal {LINK}", ..., "none", "nvlink-domain"),
        (f"{XID}145, pid=1, name= Fatal XC0 i0 , RLW Nonfatal {LINK}", ..., "none", "nvlink-domain"),
        (f"{XID}999, something new. RST: Yes, D-RST: Yes", ..., "none", "gpu"),
        (f"{SXID}24007, Fatal, Link 3 sourcetrack timeout error", "0000:c1:00", "reboot", "nvlink-domain"),
        (f"{SXID}12028, Non-fatal, Link 3 egress non-posted PRIV error", "0000:c1:00", "none", "nvlink-domain"),
        (f"{SXID}23001, Non-fatal, Link 3", "0000:c1:00", "none", "nvlink-domain"),
        (f"{SXID}23001, Severity 1 Engine instance 03", "0000:c1:00", "none", "nvlink-domain"),
        (f"{SXID}10006, TSENSE OVERT Threshold reached. Shutting Down", "0000:c1:00", "reboot", "nvlink-domain"),
    ],
)
def test_a_lines_flags_and_the_drivers_advice_count(message, pci, remedy, scope):
    fault = RULES.read(message)

    assert fault.pci == ("0000:3b:00" if pci is ... else pci)
    assert (fault.diagnosis.remedy, fault.diagnosis.scope) == (Remedy(remedy), Scope(scope))


def test_every_xid_of_the_catalogue_has_its_action():
    rows = list(csv.DictReader(CATALOGUE.read_text().splitlines())) if CATALOGUE.exists() else []
    actions = {"ignore": {"none"}, "reset GPU": {"reset-gpu"}, "reboot": {"reboot"}, "RMA workflow": {"drain"}}
    for row in rows:
        diagnosis = RULES.table.xids[int(row["code"])].diagnosis
        restart = {"none"} if row["likely_cause"] == "app" else {"restart-app"}
        expected = {"reset-when-idle"} if row["code"] == "63" else actions.get(row["action_bucket"], restart)
        assert diagnosis.remedy.value in expected, row
        assert diagnosis.culprit.value == row["likely_cause"].replace("app", "user"), row
    assert len(RULES.table.xids) == 113 and len(rows) in (0, 113)


@pytest.mark.parametrize(
    ("before", "name"),
    [
        (["event severity: recoverable", "Error 0, type: recoverable", "fru_text: B2"], "uncorrected"),
        (["event severity: recoverable", "Error 0, type: corrected"], "corrected"),
        (["event severity: fatal", "event severity: corrected", "Error 0, type: recoverable"], "corrected"),
        ([], "reported"),
    ],
)
def test_a_ghes_section_acts_only_if_neither_it_nor_its_record_says_corrected(before, name):
    earlier = [f"{{1}}[Hardware Error]:  {text}" for text in reversed(before)]

    assert RULES.read("{1}[Hardware Error]:   section_type: memory error", earlier).name == f"memory-{name}"


@pytest.mark.parametrize(("section", "kind"), [("memory error", "host-memory"), ("general processor error", "mce")])
def test_what_firmware_tells_of_the_previous_boot_is_only_recorded(section, kind):
    fault = RULES.read(f"[Hardware Error]:   section_type: {section}", ["[Hardware Error]: event severity: fatal"])

    assert (fault.kind, fault.diagnosis.remedy) == (kind, Remedy.NONE)


def test_only_the_kernels_own_word_on_a_killed_process_gives_a_pid():
    killed = "Memory failure: 0x1: Sending SIGBUS to a:1 due to :77 due to hardware memory corruption"

    assert RULES.read(killed).pid == 77
    assert RULES.read(f"{XID}94, pid=77, name=a, SM. RST: No, D-RST: No").pid is None
    assert RULES.read(MESSAGES["oom-node"][0]).pid is None


def test_a_link_that_is_down_at_boot_is_no_fault():
    assert [RULES.read(MESSAGES["link-down"][0], uptime=seconds) is IGNORED for seconds in (20, 2000)] == [True, False]


def test_no_file_system_and_no_lack_of_memory_takes_a_node_out_or_touches_a_job():
    calm = ("shared-storage", "file-system-error", "file-system-stopped", "oom-job", "oom-node", "hung-task")
    diagnoses = [RULES.table.named[name].diagnosis for name in calm]

    assert {(each.remedy, each.restart) for each in diagnoses} == {(Remedy.NONE, Restart.NONE)}


@given(st.text(), st.lists(st.text(), max_size=3), st.sampled_from(["", XID, SXID, "EDAC MC0: ", "NVRM: Xid ("]))
def test_no_text_crashes_the_rules(text, earlier, start):
    fault = RULES.read(start + text, earlier)

    assert fault is None or fault is IGNORED or fault.line == start + text


@given(st.text() | st.sampled_from([each[6:] for each in MESSAGES["reset-required"] + MESSAGES["uvm-fatal"]]))
def test_a_process_name_cannot_change_an_applications_xid(name):
    fault = RULES.read(f"{XID}13, pid=1, name={name}, Graphics Exception")

    assert (fault.code, fault.diagnosis.is_urgent) == (13, False)


def site_rules(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    return Rulebook(loader.load(tmp_path / "config.yaml").rules)


def test_a_site_overrides_and_extends(tmp_path):
    rules = site_rules(
        tmp_path,
        """
rules:
  xids:
    109: {action: none}
    63: {action: reset-gpu, restart: failed}
    13: {ignore: true}
    200: {explanation: new silicon, action: reboot}
  sxids:
    12028: {ignore: true}
  named:
    hard-lockup: {action: none}
    scratch:
      {kind: storage, explanation: scratch is gone, match: "EXT4-fs error (device {part}): x", action: drain}
""",
    )

    def effect(message):
        diagnosis = rules.read(message).diagnosis
        return diagnosis.remedy.value, diagnosis.restart.value, diagnosis.severity.value

    assert effect(f"{XID}109, x") == effect(MESSAGES["hard-lockup"][0]) == ("none", "none", "warning")
    assert effect(f"{XID}63, x") == ("reset-gpu", "failed", "error")
    assert effect(f"{XID}200, x") == ("reboot", "all", "fatal")
    assert effect("EXT4-fs error (device md0): x")[0] == "drain" != effect("EXT4-fs error (device md0): y")[0]
    assert rules.read(f"{XID}13, x") is rules.read(f"{SXID}12028, Fatal, x") is IGNORED
    assert RULES.read(f"{XID}109, x").diagnosis.remedy is Remedy.RESET_GPU


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        (
            "xids: {13: {action: explode}}",
            "line 1: 'rules.xids.13.action': 'explode' is not one of none, reset-when-idle",
        ),
        ("xids: {13: {acton: none}}", "did you mean 'action'?"),
        ("xids: {thirteen: {}}", "'thirteen' is not a whole number"),
        ("xids: {13: {}, 13: {}}", "'rules.xids.13' is given twice"),
        ("xids: [13]", "must hold lines of"),
        ("xids: {13: none}", "must hold lines of"),
        ("xids: {13: {match: abcdef}}", "remove 'match' and 'kind'"),
        ("named: {hard-lokup: {action: none}}", "did you mean 'hard-lockup'?"),
        ("named: {mine: {match: some text}}", "needs a 'kind'"),
        ("named: {mine: {kind: x, explanation: y, match: 'some {thing}'}}", "at least 5 characters"),
        ("named: {mine: {kind: x, explanation: y, match: 'some text {thing}'}}", "{thing} is not a placeholder"),
        ("named: {mine: {kind: x, explanation: y, match: 'some text {pci}{pci}'}}", "at most one placeholder each"),
        ("named: {mine: {kind: x, explanation: y, match: some text, action: reset-gpu}}", "needs 'scope: gpu'"),
        ("named: {mine: {kind: x, explanation: y, match: 'some text {word'}}", "brace is not closed"),
        ("named: {mine: {kind: x, explanation: y, match: 'some text.*'}}", "not a regular expression"),
        ("named: {mine: {kind: x, explanation: y, match: '{...}some text', action: drain}}", "a process's name"),
        ("named: {nvme-dead: {action: await-link}}", "only port-lost"),
    ],
)
def test_a_wrong_rule(tmp_path, rules, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        site_rules(tmp_path, f"rules: {{{rules}}}")


def test_xid_explains_a_code(run_cli, tmp_path):
    (tmp_path / "config.yaml").write_text("rules: {xids: {94: {action: reboot}}}")

    assert re.search(r"(?s)^Xid 94: a memory error.*hardware.*restart-app.*RST: Yes", run_cli("xid", 94).stdout)
    assert "never acts on it" in run_cli("xid", 999).stdout
    assert "depends on its log line" in run_cli("xid", 20034).stdout
    assert json.loads(run_cli("xid", 94, "--json", "--config", tmp_path / "config.yaml").stdout)["action"] == "reboot"
