import os
import subprocess
import sys

import pytest
import tools
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """An ordinary user is spared the tests that play a second user or mount a disk. In CI they always run."""
    if os.getuid() != 0 and not os.environ.get("CI"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("needs_root")])
        items[:] = [item for item in items if not item.get_closest_marker("needs_root")]


@pytest.fixture
def run_cli():
    def run(*arguments, **how):
        command = [sys.executable, "-m", "slurmrecover", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **how)

    return run


@pytest.fixture(scope="session")
def wheel_venv(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    return tools.installed_wheel(base if worker_id == "master" else base.parent)
