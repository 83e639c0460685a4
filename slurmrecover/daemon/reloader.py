"""Reads the config, and again on request. A config that is wrong changes nothing."""

from pathlib import Path

from msgspec.structs import replace

from slurmrecover.config import loader, schema, secrets
from slurmrecover.config.yaml_file import ConfigError
from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.events import Reconfigured
from slurmrecover.core.model.state import RepairPhase
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.sources.combined import Sources
from slurmrecover.protocol import daemon as wire
from slurmrecover.rules.book import Rulebook
from slurmrecover.system.text import printable

_FIXED_AT_START = ("gpus", "network", "slurm", "metrics", "paths")


class Reloader:
    def __init__(self, path: Path | None) -> None:
        found = loader.load(path) if path else loader.load_default()
        self.settings = loader.Settings(found, (path or loader.DEFAULT_PATH).absolute())

    def report_leaks(self, executor: Executor) -> None:
        """A daemon that refused to run would not close them."""
        for leak in secrets.leaks(self.settings.now, self.settings.path):
            executor.dispatch(Note("alert.secret-exposed", leak))

    def reload(self, executor: Executor, sources: Sources) -> wire.Reloaded:
        old = self.settings.now
        try:
            new = loader.load(self.settings.path)
            rules = Rulebook(new.rules)
        except ConfigError as error:
            cause = printable(" ".join(str(error).split()))
            executor.dispatch(Note("alert.config-refused", f"The old config stays in effect. {cause}"))
            raise ConfigError(f"{error}\nThe old config stays in effect.") from None
        fixed = {name: getattr(old, name) for name in _FIXED_AT_START if getattr(old, name) != getattr(new, name)}
        self.settings.now = replace(new, **fixed)
        sources.use(rules)
        may_do_more = new.mode is schema.Mode.ACT and (old.mode, old.actions) != (new.mode, new.actions)
        withheld = [each for each in executor.state.incidents.values() if each.phase is RepairPhase.WITHHELD]
        executor.dispatch(Reconfigured(new.policy, may_do_more))
        self.report_leaks(executor)
        if fixed:
            executor.dispatch(Note("daemon.needs-restart", f"The changes under {', '.join(fixed)} need a restart."))
        return wire.Reloaded(list(fixed), [each.summary for each in withheld if may_do_more])
