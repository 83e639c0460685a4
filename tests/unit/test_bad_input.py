"""Each mistake gets a sentence that names its cause and its fix."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from cluster import wait_for
from hypothesis import given
from hypothesis import strategies as st

from slurmrecover.cli import main
from slurmrecover.config import loader, schema
from slurmrecover.config.yaml_file import ConfigError, all_keys

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mode: act\nmoed: act", "line 2: unknown key 'moed'; did you mean 'mode'?"),
        ("jobs:\n\n  max-grace: 5", "line 3: unknown key 'jobs.max-grace'; did you mean 'max_grace'?"),
        ("hold_limit: 5", "line 1: unknown key 'hold_limit'; did you mean 'hold_limit', indented under 'jobs'?"),
        ("zzz: 1", "the keys here are mode, actions"),
        ("mode: active", "line 1: 'mode': 'active' is not one of observe, act, paused"),
        ("mode: act\nmode: observe", "line 2: 'mode' is given twice"),
        ("actions:\n  reset: nope", "line 2: 'actions.reset': 'nope' is not true or false"),
        ("actions:\n  partitions: gpu", "write it in brackets"),
        ("jobs:\n  max_grace: 1:30", "line 2: 'jobs.max_grace': '1:30' is not a duration"),
        ("jobs:\n  flush_timeout: 0", "'jobs.flush_timeout': expected float > 0"),
        ("jobs:\n  restarts: -1", "is not a whole number"),
        ("gpus:\n  gres_order: [0, 1, 1]", "line 2: 'gpus.gres_order': it lists 1 twice"),
        ("paths:\n  state: here", "'here' is not an absolute path"),
        ("jobs:\n\trestarts: 1", "line 2: this is not YAML (indent with spaces, not tabs)"),
        ("mode=act", "must hold lines of 'key: value'"),
        ("repair:\n  check: /bin/dcgmi diag | tee log", "without a shell, so '|' would be a plain argument"),
        ("repair:\n  check: /bin/a && /bin/b", "'&&' would be a plain argument"),
        ("repair:\n  check: /bin/a 2>/dev/null", "'2>/dev/null' would be a plain argument"),
        ("repair:\n  check: /bin/a -n $HOSTNAME", "'$HOSTNAME' would be a plain argument"),
        ("repair:\n  check: /bin/dcgmi diag -i {gpu}", "line 2: 'repair.check': {gpu} is not a placeholder"),
        ("repair:\n  check: /bin/sh -c 'a {{ gpus }}'", "{{ gpus }} is not a placeholder"),
        ('actions:\n  partitions: ["pilot,debug"]', "is not one partition; write [pilot, debug]"),
        ("actions:\n  partitions: [gpu*]", "is not one partition; write [gpu]"),
        (
            'network:\n  ports: ["mlx5_0:1"]',
            "'mlx5_0:1' matches no port; write each as sysfs names it, as in [mlx5_0/1]",
        ),
        ("mode: " + "[" * 9000, "nested more than 16 levels deep"),
        ("mode: &a [*a]", "over 10,000 values"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "over 10,000 values"),
        ("".join(f"key{n}: 1\n" for n in range(4000)), "There are more errors"),
        ("mode: " + "x" * 100_000, "is not one of observe"),
        ("mode: !!python/object/apply:os.system [id]", "line 1: 'mode'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrong_config(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)

    with pytest.raises(ConfigError) as raised:
        loader.load(tmp_path / "config.yaml")
    assert str(raised.value).startswith(f"{tmp_path}/config.yaml, line ")
    assert message in str(raised.value) and len(str(raised.value)) < 10_000


@pytest.mark.parametrize(
    "line",
    [
        "/bin/sh -c 'a {gpus} | b > ${TMP}/log'",
        "/bin/a --list=x,y -i {gpus}",
        '/bin/a --grep "x|y" a\\;',
        "/bin/a http://h/?x=1&y=2",
    ],
)
def test_a_check_that_can_work_is_taken(tmp_path, line):
    (tmp_path / "config.yaml").write_text(f"repair:\n  check: >-\n    {line}")

    assert loader.load(tmp_path / "config.yaml").repair.check == line


def test_a_collector_that_no_report_would_reach_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("fleet: {url: 'http://collector.example.org', munge: true}")

    assert "use https://" in CliRunner().invoke(main, ["config", "check", f"{tmp_path}/config.yaml"]).output


def test_a_file_without_an_end_is_refused():
    with pytest.raises(ConfigError, match="is larger than 256 KiB"):
        loader.load(Path("/dev/zero"))


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("webhook: {url: 'https://chat.example.org/services/T01/B02/hush'}", "webhook.url_file"),
        ("webhook: {url: 'https://example.org/in?api_key=hush'}", "webhook.url_file"),
        ("webhook: {url: 'https://example.org/hooks/hush4f9a1c07b2e6d8a35f10'}", "webhook.url_file"),
        ("health: {ipmitool: /bin/ipmitool -U admin -P hush}", "with -f"),
        ("health: {ipmitool: /bin/ipmitool -f FILE}", "chmod 600"),
        ("fleet: {token_file: FILE}", "chmod 600"),
        ("webhook: {url: 'https://alerts.example.org/slurmrecover/incidents'}", None),
    ],
)
def test_a_secret_that_users_can_read_is_refused(text, fix):
    with tempfile.NamedTemporaryFile("w", dir="/tmp") as file:  # pytest's own folders are closed to others
        (path := Path(file.name)).write_text(text.replace("FILE", file.name))
        assert CliRunner().invoke(main, ["config", "check", file.name]).exit_code == 0

        path.chmod(0o644)
        checked = CliRunner().invoke(main, ["config", "check", file.name])

    assert (checked.exit_code, fix is None or fix in checked.output) == (bool(fix), True)
    assert "hush" not in checked.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["status", "--", "-oProxyCommand=id"], "is not a list of nodes"),
        (["status", "n1;id"], "is not a list of nodes"),
        (["release", "n[1-"], "is not a list of nodes"),
        (["release", ""], "is not a list of nodes"),
        (["report", "n[9-1]"], "runs backwards"),
        (["events", "r[1-9999]n[1-9999]"], "more than 65,536 nodes"),
        (["events", "--since", "noon"], "is not a time"),
        (["events", "--job", "train"], "has no job"),
        (["evacuate", "n1", "--reason", " "], "1 to 200 characters"),
        (["fault", "0", "--action", "drain"], "--reason or a COMMAND"),
    ],
)
def test_a_wrong_list_of_nodes_or_option(words, message):
    done = CliRunner().invoke(main, words)

    assert (done.exit_code, message in done.output) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_as_editors_save_it(tmp_path, encoding, newline):
    text = "# größe\nmode:\xa0act  \nslurm:\njobs:\n    max_grace: 2m\n    poison_margin: 50 ms\n    restarts: '5'\n"
    (tmp_path / "config.yaml").write_bytes(text.replace("\n", newline).encode(encoding))

    expected = schema.Config(schema.Mode.ACT, jobs=schema.Jobs(max_grace=120, poison_margin=0.05))
    assert loader.load(tmp_path / "config.yaml") == expected


PIECES = [
    *all_keys(schema.Config),
    "jobs",
    "restarts",
    ":",
    ": ",
    "\n",
    "\n  ",
    "[",
    "]",
    "{",
    "}",
    "&a ",
    "*a",
    "1",
    "- ",
    "\0",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode) | st.binary())
def test_no_config_gives_a_traceback(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_bytes(data)
    try:
        assert isinstance(loader.load(path), schema.Config)
    except ConfigError as error:
        assert str(path) in str(error)


def test_the_packaged_config_is_the_default_and_the_manual_lists_every_key():
    assert loader.load(ROOT / "examples/config.yaml") == schema.Config()
    assert schema.Config().mode is schema.Mode.OBSERVE
    assert re.findall(r"^\| `([a-z_.]+)` \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE) == all_keys(
        schema.Config
    )


def assert_one_sentence(ran, words):
    assert ran.returncode == 1
    assert words in ran.stderr and len(ran.stderr.splitlines()) == 1


@pytest.fixture
def node(tmp_path):
    """Just enough of a node for the daemon to start, so that each test can take one thing away."""
    (tmp_path / "scontrol").touch(0o755)
    (tmp_path / "gpus/0000:01:00.0").mkdir(parents=True)
    (tmp_path / "gpus/0000:01:00.0/information").write_text("Model: m\nGPU UUID: u\nDevice Minor: 0\n")
    (tmp_path / "gres.conf").write_text("AutoDetect=nvml")
    (tmp_path / "config.yaml").write_text(
        f"slurm: {{bin: {tmp_path}, conf: {tmp_path}/slurm.conf}}\n"
        f"paths: {{state: {tmp_path}/state, run: {tmp_path}/run, driver_proc: {tmp_path}, kernel_log: {tmp_path}/kmsg}}"
    )
    return tmp_path


@pytest.mark.parametrize(
    ("removed", "words"),
    [
        ("scontrol", "install Slurm"),
        ("gpus/0000:01:00.0/information", "load the driver"),
        ("gres.conf", "There is no gres.conf"),
        ("config.yaml", "Cannot read the config"),
    ],
)
def test_a_daemon_without_something(node, run_cli, removed, words):
    (node / removed).unlink()

    assert_one_sentence(run_cli("daemon", "--config", node / "config.yaml"), words)


@pytest.mark.parametrize(("blocked", "words"), [("state", "set paths.state"), ("run", "set paths.run")])
def test_a_daemon_that_cannot_write(node, run_cli, blocked, words):
    (node / blocked).parent.mkdir(exist_ok=True)
    (node / blocked).write_text("in the way" * 100)

    assert_one_sentence(run_cli("daemon", "--config", node / "config.yaml"), words)


def test_a_daemon_that_cannot_see_says_so_and_a_second_one_is_refused(node, run_cli):
    command = [sys.executable, "-m", "slurmrecover", "daemon", "--config", node / "config.yaml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("kmsg cannot be read" in line for line in daemon.stderr)
            status = run_cli("status", env=os.environ | {"SLURMRECOVER_SOCKET": f"{node}/run/control.sock"})
            assert "kernel log  NOT WATCHING" in status.stdout
            assert_one_sentence(run_cli("daemon", "--config", node / "config.yaml"), "Another slurmrecover daemon")
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


def test_a_daemon_whose_log_is_closed_goes_on(node, run_cli):
    command = [sys.executable, "-m", "slurmrecover", "daemon", "--config", node / "config.yaml"]
    environment = os.environ | {"SLURMRECOVER_SOCKET": f"{node}/run/control.sock"}
    with subprocess.Popen(command, stderr=subprocess.PIPE) as daemon:
        try:
            daemon.stderr.close()
            wait_for(lambda: daemon.poll() is not None or "is not watched" in run_cli("events", env=environment).stdout)
            assert run_cli("pause", env=environment).returncode == 0
        finally:
            daemon.terminate()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["status"], "No slurmrecover daemon answers"),
        (["events"], "No slurmrecover daemon answers"),
        (["pause"], "No slurmrecover daemon answers"),
        (["explain", "7"], "install Slurm"),
        (["explain", "7;id"], "is not a job id"),
        (["config", "check", "missing.yaml"], "Cannot read the config missing.yaml"),
        (["sandbox", "down", "nowhere"], "No sandbox of yours"),
        (["sandbox", "up", "/proc/nowhere"], "/proc/nowhere"),
    ],
)
def test_commands_without_what_they_need(tmp_path, run_cli, arguments, words):
    environment = os.environ | {"SLURMRECOVER_SOCKET": f"{tmp_path}/none", "PATH": str(tmp_path)}

    assert_one_sentence(run_cli(*arguments, env=environment, cwd=tmp_path), words)


@pytest.mark.parametrize("variables", [{}, {"SLURM_JOB_ID": "1", "SLURM_JOB_UID": "0", "SLURM_SCRIPT_CONTEXT": "x"}])
def test_the_hook_never_fails(tmp_path, variables):
    command = [sys.executable, "-IS", ROOT / "plugins/slurmrecover_hook.py"]
    ran = subprocess.run(command, env=variables | {"SLURMRECOVER_SOCKET": f"{tmp_path}/none"}, capture_output=True)

    assert ran.returncode == 0 and b"going on without the daemon" in ran.stderr
