"""Puts the unit, the hook and the config on a node, and takes them off again. Slurm's own files are only read."""

import asyncio
import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from slurmrecover.admin import hooks, plugin
from slurmrecover.admin.installed_files import File, InstalledFiles
from slurmrecover.config import loader, schema
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.errors import SlurmError
from slurmrecover.slurm.gres import USUAL_FOLDERS
from slurmrecover.slurm.programs import SlurmPrograms
from slurmrecover.system.resources import UNITS_PYTHON, bundled

UNIT = Path("/etc/systemd/system/slurmrecover.service")
_PACKAGE_PYTHON = Path("/usr/lib/slurmrecover/bin/python")  # of the .deb and the .rpm
_PACKAGE_UNIT = Path("/usr/lib/systemd/system") / UNIT.name
NHC_CHECK = Path("/etc/nhc/scripts/slurmrecover.nhc")
_ENABLING_LINK = UNIT.parent / "multi-user.target.wants" / UNIT.name
_COMMAND = Path("/usr/local/bin/slurmrecover")
_COMPLETIONS = {
    "bash": Path("/usr/local/share/bash-completion/completions/slurmrecover"),
    "zsh": Path("/usr/local/share/zsh/site-functions/_slurmrecover"),
    "fish": Path("/usr/local/share/fish/vendor_completions.d/slurmrecover.fish"),
}
_ASKING_SECONDS = 3.0
_HOOK = """\
#!/bin/sh
# Slurm's prologs and epilog. It succeeds even without its Python, since a failure would drain the node.
{as_task_prolog}
{python} -IS {hook}.py
exit 0
"""
_IDLE_HOOK = "#!/bin/sh\n# slurmrecover is uninstalled. Once Slurm no longer runs this file, delete it.\n"


class Installer:
    def __init__(self, root: Path, dry_run: bool, say: Callable[[str], None]) -> None:
        self._root, self._dry_run, self._say = root.resolve(), dry_run, say
        self._is_live = self._root == Path("/")
        self._files = InstalledFiles(self._root, dry_run, say)

    def install(self, python: Path | None, completions: Mapping[str, str]) -> None:
        program = str(python or self._nodes_python())
        if not re.fullmatch(r"/[^\n\"'\\$%]*", program):
            raise SlurmRecoverError(f"systemd cannot run {program!r}; use an absolute path without quotes, $ or %.")
        word = shlex.quote(program)
        files = {
            hooks.HOOK.with_suffix(".py"): _shipped("plugins/slurmrecover_hook.py"),
            hooks.HOOK: File(
                _HOOK.format(python=word, hook=hooks.HOOK, as_task_prolog=hooks.AS_TASK_PROLOG), is_program=True
            ),
            loader.DEFAULT_PATH: _shipped("examples/config.yaml")._replace(is_the_sites=True),
            loader.DEFAULT_PATH.with_name("alerts.yaml"): _shipped("monitoring/alerts.yaml"),
        }
        in_package = {
            UNIT: File(_shipped("systemd/slurmrecover.service").text.replace(UNITS_PYTHON, word)),
            **{path: File(f"{completions[shell]}\n") for shell, path in _COMPLETIONS.items()},
        }
        if Path(program).parent != _COMMAND.parent:  # there, pip has put one already
            in_package[_COMMAND] = File(f'#!/bin/sh\nexec {word} -I -m slurmrecover "$@"\n', is_program=True)
        # An earlier install's copies hide the package's. They are rewritten, since running scripts know their paths.
        files |= {
            path: file for path, file in in_package.items() if Path(program) != _PACKAGE_PYTHON or self._files.has(path)
        }
        if has_nhc := self._files.at(NHC_CHECK.parents[1]).is_dir():
            files[NHC_CHECK] = _shipped("plugins/slurmrecover.nhc")
        self._files.put(files)
        steps = ["systemctl daemon-reload && systemctl enable slurmrecover && systemctl restart slurmrecover"]
        site = self._site_hooks() or {}
        steps += [
            f"For the {kind.lower().replace('task', 'task ')}, {hooks.how_to_add(kind, site.get(kind, []))}"
            for kind in hooks.KINDS
            if not any(map(hooks.leads_to_us, self._scripts(site, kind)))
        ]
        if not all(map(site.get, hooks.KINDS)):  # so a line is added to slurm.conf
            steps.append("Once every node has the hook:  scontrol reconfigure")
        steps += ["Add to nhc.conf:  * || check_slurmrecover"] if has_nhc else []
        self._say("\n".join(["\nNext:", *(f"  {step}" for step in (*steps, "slurmrecover doctor"))]))

    def uninstall(self, purge: bool, force: bool) -> None:
        if self._files.is_empty and not purge:
            self._say("slurmrecover is not installed there.")
            return
        state = self._state_folder()
        if self._is_live and not force:
            _require_idle()
        has_unit = UNIT.exists() or _PACKAGE_UNIT.exists()
        has_systemd = self._is_live and Path("/run/systemd/system").is_dir() and has_unit
        if has_systemd:
            self._systemctl("disable", "--now", UNIT.name)
        site = self._site_hooks()
        callers = [
            kind for kind in hooks.KINDS if site is None or any(map(hooks.leads_to_us, self._scripts(site, kind)))
        ]
        leftovers = [self._files.at(_ENABLING_LINK)] if not has_systemd else []
        leftovers += [self._files.at(state)] if purge else []
        for path in filter(os.path.lexists, leftovers):
            self._say(f"{'Would remove' if self._dry_run else 'Removed'} {path}")
            if not self._dry_run:
                _delete(path)
        keeps = {hooks.HOOK: File(_IDLE_HOOK, is_program=True)} if callers else {}
        if "check_slurmrecover" in hooks.code_of(self._files.at(NHC_CHECK.parents[1] / "nhc.conf")):
            keeps[NHC_CHECK] = File("function check_slurmrecover() { return 0; }\n")
            self._say("nhc.conf still uses check_slurmrecover; remove it, and run this again.")
        self._files.remove(keeps, with_edited=purge)
        if has_systemd:
            self._systemctl("daemon-reload")
        if callers:
            whether = "does not answer, and may still run" if site is None else "still runs"
            self._say(
                f"Slurm {whether} {hooks.HOOK}, and a missing hook would drain the node, so one stays that does "
                f"nothing. Remove it from the {' and '.join(callers)}, run scontrol reconfigure, and run this again."
            )
        if not purge and self._files.at(state).exists():
            self._say(f"Kept the journal in {self._files.at(state)}; --purge removes it.")
        if self._files.at(plugin.DEFAULT_PATH).exists():
            self._say(f"Remove {plugin.DEFAULT_PATH} from plugstack.conf and delete it, once no script uses --recover.")

    def _nodes_python(self) -> Path:
        """An image's nodes have only what is in the image, so this machine's Python counts only if it is there too."""
        own, usual = Path(sys.executable), Path(UNITS_PYTHON)
        if own.is_relative_to(self._root):
            return "/" / own.relative_to(self._root)
        for python in (_PACKAGE_PYTHON, own, usual):
            if all(os.path.lexists(f"{self._root}{each}") for each in (python, python.with_name("slurmrecover"))):
                return python
        self._say(f"The image has no slurmrecover yet. Install it into {usual.parents[1]} there, or give --python.")
        return usual

    def _state_folder(self) -> Path:
        with contextlib.suppress(SlurmRecoverError):
            return Path(loader.load(self._files.at(loader.DEFAULT_PATH)).paths.state)
        return Path(schema.Paths().state)

    def _site_hooks(self) -> dict[str, list[str]] | None:
        """None if Slurm is here but does not say."""
        if not self._is_live:
            files = (self._root / folder.lstrip("/") / "slurm.conf" for folder in USUAL_FOLDERS)
            return next((hooks.configured_in(file) for file in files if file.exists()), {})
        try:
            slurm = SlurmPrograms(loader.slurm_settings())
        except SlurmError:
            return None if Path("/var/spool/slurmd").exists() else {}
        slurm.timeout = _ASKING_SECONDS
        with contextlib.suppress(SlurmError):
            return asyncio.run(slurm.site_config())
        return None

    def _scripts(self, site: Mapping[str, list[str]], kind: str) -> list[Path]:
        return hooks.scripts([str(self._root / value.lstrip("/")) for value in site.get(kind, [])])

    def _systemctl(self, *words: str) -> None:
        self._say(f"{'Would run' if self._dry_run else 'Running'} systemctl {' '.join(words)}")
        if not self._dry_run and subprocess.run(["systemctl", "--quiet", "--no-ask-password", *words]).returncode:
            raise SlurmRecoverError("systemctl failed; run as root, or fix what it says and try again.")


def _shipped(name: str) -> File:
    return File(bundled(name).read_text())


def _delete(path: Path) -> None:
    """Of a folder only the journal, since paths.state may name one that holds more."""
    try:
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            return
        for file in path.glob("journal.sqlite*"):
            file.unlink()
        if not any(path.iterdir()):
            path.rmdir()
    except OSError as error:
        raise SlurmRecoverError(f"Cannot remove {path} ({error.strerror}); run as root.") from None


def _require_idle() -> None:
    with contextlib.suppress(client.NoDaemonError):
        status = client.ask(wire.AskStatus(), wire.Status, timeout=5)
        work = [f"recovering job {each.job}" for each in status.recoveries]
        work += [f"dealing with {each.summary}" for each in status.incidents if each.phase != "withheld"]
        if work:
            raise SlurmRecoverError(
                f"The daemon is {work[0]}. If it is uninstalled now, nothing will finish that or resume the node; "
                "wait, or use --force."
            )
