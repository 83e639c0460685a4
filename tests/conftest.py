import subprocess
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def run_cli():
    def run(*arguments, **how):
        command = [sys.executable, "-m", "slurmrecover", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **how)

    return run
