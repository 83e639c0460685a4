"""The states of the RDMA ports, of which older kernels log no change."""

import contextlib
from pathlib import Path

_ACTIVE = ("4:", "5:")  # ACTIVE and ACTIVE_DEFER


def active_ports(sysfs: Path) -> frozenset[str]:
    """Such as mlx5_0/1. It asks each adapter's firmware, so it can block."""
    active = set()
    for state in sysfs.glob("class/infiniband/*/ports/*/state"):
        # A host's virtual functions come and go with their guests.
        with contextlib.suppress(OSError):
            if not (state.parents[2] / "device/physfn").exists() and state.read_text().startswith(_ACTIVE):
                active.add(f"{state.parts[-4]}/{state.parts[-2]}")
    return frozenset(active)
