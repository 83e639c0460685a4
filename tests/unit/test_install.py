import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tools

from slurmrecover.admin import hooks
from slurmrecover.admin.doctor import node_checks
from slurmrecover.config import loader, schema

UNIT = "etc/systemd/system/slurmrecover.service"


def tree(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def run(run_cli, tmp_path):
    def in_image(command, *options):
        done = run_cli(command, "--root", tmp_path, *options, umask=0o077)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return in_image


def test_an_install_is_repeatable_and_an_uninstall_leaves_the_image_as_it_was(run, tmp_path):
    write(tmp_path / "etc/slurm/slurm.conf", "ClusterName=x\n#Prolog=/old\n")
    write(tmp_path / "etc/nhc/nhc.conf", "* || check_fs_mount /\n")
    before = tree(tmp_path)
    assert "Would write" in run("install", "--dry-run") and tree(tmp_path) == before

    said = run("install")

    assert all(line in said for line in ("Prolog=/etc/slurmrecover/hook", "Epilog=/etc/slurmrecover/hook", "nhc.conf"))
    installed = tree(tmp_path)
    assert before.items() < installed.items() and "etc/nhc/scripts/slurmrecover.nhc" in installed
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in installed.keys() - before} == {0o755, 0o644}
    assert loader.load(tmp_path / "etc/slurmrecover/config.yaml") == schema.Config()
    assert "Wrote" not in run("install") and "Would remove" in run("uninstall", "--dry-run")
    assert tree(tmp_path) == installed
    run("uninstall")
    assert tree(tmp_path) == before and "not installed" in run("uninstall")


def test_nothing_that_an_admin_wrote_is_lost_but_by_a_purge(run, tmp_path):
    run("install")
    write(tmp_path / "etc/slurmrecover/config.yaml", "mode: act\npaths: {state: /srv}\n")
    write(tmp_path / UNIT, "mine")
    write(tmp_path / "srv/journal.sqlite", "")
    write(tmp_path / "srv/theirs", "")

    run("install")
    assert (tmp_path / f"{UNIT}.edited").read_text() == "mine" and "Type=notify" in (tmp_path / UNIT).read_text()
    assert f"{UNIT}.edited, which is yours" in run("uninstall")
    assert "mode: act" in (tmp_path / "etc/slurmrecover/config.yaml").read_text()
    assert (tmp_path / "srv/journal.sqlite").exists()
    run("uninstall", "--purge")
    assert {name for name, content in tree(tmp_path).items() if content is not False} == {
        f"{UNIT}.edited",
        "srv/theirs",
    }


def test_a_sites_own_hooks_stay_and_ours_remains_harmless_while_they_call_it(run, tmp_path):
    write(tmp_path / "etc/slurm/slurm.conf", "prolog=/etc/slurm/prolog.sh\nEpilog=/etc/slurm/epilog.d/*.sh # ours\n")

    said = run("install", "--python", "/gone away/python")
    assert "first command of /etc/slurm/prolog.sh" in said and said.count("slurm.conf:") == 1
    assert "slurm.conf:  TaskProlog=/etc/slurmrecover/hook" in said
    assert "ln -s /etc/slurmrecover/hook /etc/slurm/epilog.d/zz-slurmrecover.sh" in said
    assert subprocess.run([tmp_path / "etc/slurmrecover/hook"], capture_output=True).returncode == 0

    (link := tmp_path / "etc/slurm/epilog.d/zz-slurmrecover.sh").parent.mkdir()
    link.symlink_to("/etc/slurmrecover/hook")
    assert "one stays that does nothing" in run("uninstall")
    assert subprocess.check_output([tmp_path / "etc/slurmrecover/hook"], stderr=subprocess.STDOUT) == b""
    link.unlink()
    run("uninstall")
    assert not (tmp_path / "etc/slurmrecover").exists()


def test_a_link_in_an_image_does_not_lead_the_install_out_of_it(run_cli, tmp_path):
    for name in ("image", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "image/usr").symlink_to(tmp_path / "outside")

    done = run_cli("install", "--root", tmp_path / "image")

    assert "points outside" in done.stderr and tree(tmp_path).keys() == {"image", "image/usr", "outside"}


@pytest.mark.parametrize("home", ["/opt/slurmrecover", "/usr/lib/slurmrecover", sys.prefix, None])
def test_an_image_gets_a_python_that_it_has_and_never_only_this_machines(run, tmp_path, home):
    for name in ("python", Path(sys.executable).name, "slurmrecover") if home else ():
        write(Path(f"{tmp_path}{home}/bin/{name}"), "")

    said = run("install")

    assert f"\n{home or '/opt/slurmrecover'}/bin/python" in (tmp_path / "etc/slurmrecover/hook").read_text()
    assert ("The image has no slurmrecover yet" in said) == (home is None)
    naming_ours = [name for name, content in tree(tmp_path).items() if content and sys.prefix.encode() in content]
    assert bool(naming_ours) == (home == sys.prefix)


@pytest.mark.parametrize("after_pip", [False, True])
def test_beside_the_package_only_an_earlier_installs_unit_and_command_are_written(run, tmp_path, after_pip):
    if after_pip:
        run("install")

    run("install", "--python", "/usr/lib/slurmrecover/bin/python")

    naming_it = {name for name, content in tree(tmp_path).items() if content and b"/usr/lib/slurmrecover" in content}
    assert naming_it == {"etc/slurmrecover/hook", *[UNIT, "usr/local/bin/slurmrecover"] * after_pip}
    assert (tmp_path / "usr").exists() == after_pip
    run("uninstall")
    assert tree(tmp_path) == {}


def test_the_installed_command_completes_in_bash(run, tmp_path):
    run("install", "--python", sys.executable)
    script = f". {tmp_path}/usr/local/share/bash-completion/completions/slurmrecover; COMP_WORDS=(slurmrecover d)"
    script += '; COMP_CWORD=1; _slurmrecover_completion slurmrecover; echo "${COMPREPLY[@]}"'
    path = {"PATH": f"{tmp_path}/usr/local/bin:{os.defpath}"}

    assert subprocess.check_output(["bash", "-c", script], env=path, text=True).split() == [
        "daemon",
        "demo",
        "doctor",
        "drill",
    ]


def test_systemd_finds_the_unit_sound_and_hardened(run, tmp_path):
    run("install", "--python", "/bin/true")

    verified = tools.systemd_analyze("verify", "--recursive-errors=no", tmp_path / UNIT)
    judged = tools.systemd_analyze("security", "--offline=true", tmp_path / UNIT)

    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    assert float(re.search(r"exposure level for \S+ ([0-9.]+)", judged.stdout)[1]) <= 4.5, judged.stdout


def test_the_alerts_fire_for_the_sick_nodes_alone():
    for arguments in (
        ("check", "rules", "monitoring/alerts.yaml"),
        ("test", "rules", "tests/fixtures/alert-cases.yaml"),
    ):
        done = tools.promtool(*arguments, cwd=tools.ROOT)
        assert done.returncode == 0, done.stdout + done.stderr


def test_globbed_hooks_run_in_reverse_and_a_killer_counts_only_before_ours(tmp_path):
    write(tmp_path / "10-clean", "pkill -9 -U $SLURM_JOB_UID\n")
    write(tmp_path / "50-ours", "# no pkill here\nexec /etc/slurmrecover/hook\n")
    assert hooks.killer_before_us(hooks.scripts([f"{tmp_path}/*"])) is None

    write(tmp_path / "90-clean", "loginctl terminate-user $SLURM_JOB_USER\n")
    assert hooks.killer_before_us(hooks.scripts([f"{tmp_path}/*"])) == tmp_path / "90-clean"


def test_the_doctor_wants_our_check_in_nhcs_config_and_beside_its_scripts(tmp_path):
    def levels():
        return [finding.level for finding in node_checks.nhc(tmp_path)]

    assert levels() == []
    write(tmp_path / "nhc.conf", "# * || check_slurmrecover\n")
    assert levels() == ["problem"]
    write(tmp_path / "nhc.conf", "* || check_slurmrecover\n")
    assert levels() == ["problem"]
    write(tmp_path / "scripts/slurmrecover.nhc", "")
    assert levels() == ["ok"]


def test_a_missing_pyslurm_is_named_with_its_fix(run_cli, tmp_path):
    write(tmp_path / "config.yaml", f"slurm: {{backend: pyslurm, bin: {tmp_path}}}\n")
    (tmp_path / "scontrol").symlink_to("/bin/false")
    hidden = "import sys; sys.modules['pyslurm'] = None; from slurmrecover.cli import main; main()"

    done = subprocess.run(
        [sys.executable, "-c", hidden, "daemon", "--config", Path(tmp_path, "config.yaml")],
        capture_output=True,
        text=True,
    )

    assert "pyslurm is not installed" in done.stderr and "set slurm.backend to commands" in done.stderr
