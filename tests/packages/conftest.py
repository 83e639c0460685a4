"""These test what `make packages` has built. `make test-packages` builds it first."""

import pytest
from tools import ROOT


def built(kind):
    found = list(ROOT.glob(f"dist/slurmrecover*.{kind}"))
    assert len(found) == 1, f"dist must hold one .{kind}; run make packages"
    return found[0]


@pytest.fixture(scope="session")
def deb():
    return built("deb")


@pytest.fixture(scope="session")
def rpm():
    return built("rpm")
