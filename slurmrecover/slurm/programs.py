"""Runs one of Slurm's commands under a deadline, and tells a refusal from a controller that is away."""

import asyncio
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from slurmrecover.config import schema
from slurmrecover.slurm.errors import SlurmError, SlurmUnavailableError
from slurmrecover.system import subprocesses
from slurmrecover.system.text import printable

_UNAVAILABLE = re.compile(
    r"unable to contact|timed out|zero bytes|communication|standby|try again|munge|message (?:send|receive) fail"
    r"|connection (?:refused|reset|abort)|broken pipe|missing socket|transport endpoint|no route to|network is"
    r"|temporarily unavail|unexpected message",
    re.IGNORECASE,
)
# A caller's own defaults for these commands would change what they select and print.
_USER_DEFAULTS = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SACCT_", "SALLOC_", "SBATCH_", "SLURM_CLUSTERS")
# With memory by the CPU, as under DefMemPerCPU, even --overlap is refused while another step has the job's memory.
SHARES_MEMORY = "--mem=0"


def error_for(who: str, said: str) -> SlurmError:
    kind = SlurmUnavailableError if _UNAVAILABLE.search(said) else SlurmError
    return kind(f"{who} said: {printable(' '.join(said.split()), 300).rstrip('.')}.")


class SlurmPrograms:
    def __init__(self, settings: schema.Slurm) -> None:
        if not (scontrol := shutil.which("scontrol", path=settings.bin)):
            where = f"in {settings.bin}" if settings.bin else "on PATH"
            raise SlurmError(f"Slurm's scontrol is not {where}; install Slurm, or set slurm.bin in the config.")
        self.folder = Path(scontrol).parent
        self.timeout = settings.timeout
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith(_USER_DEFAULTS)}
        self.environment |= {"SLURM_TIME_FORMAT": "%s"} | ({"SLURM_CONF": settings.conf} if settings.conf else {})

    async def run(
        self,
        program: str,
        *arguments: str,
        tolerate: str | None = None,
        receipt: Path | None = None,
        through: Sequence[str] = (),
    ) -> subprocesses.Completed:
        path = str(self.folder / program)
        try:
            done = await subprocesses.run([*through, path, *arguments], self.timeout, self.environment, receipt)
        except asyncio.TimeoutError:
            raise SlurmUnavailableError(f"Slurm did not answer {program} within {self.timeout:g} s.") from None
        except OSError as error:
            raise SlurmError(f"{error.filename or path} cannot be run: {error.strerror}.") from None
        said = " ".join((done.errors or done.output).split()) if done.status else ""
        if done.status == 0 or (tolerate and re.search(tolerate, said[:300])):
            return done
        # Standard output can hold users' words.
        raise error_for(program, done.errors) if done.errors else SlurmError(str(error_for(program, said)))

    async def site_config(self) -> dict[str, list[str]]:
        """As the controller has it. From 24.11 a key such as Prolog can have several values."""
        found: dict[str, list[str]] = {}
        for key, value in re.findall(
            r"^(\w+)(?:\[\d+\])? *= *(.*)$", (await self.run("scontrol", "show", "config")).output, re.MULTILINE
        ):
            found.setdefault(key, []).extend({value.strip()} - {"", "(null)"})
        return found
