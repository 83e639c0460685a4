"""The states of the RDMA ports, of which older kernels log no change."""

import os
from pathlib import Path

_ACTIVE = ("4:", "5:")  # ACTIVE and ACTIVE_DEFER


def port_states(sysfs: Path) -> dict[str, bool | None]:
    """Whether each port, such as mlx5_0/1, is up. It asks each adapter's firmware, so it can block."""
    states: dict[str, bool | None] = {}
    for state in sysfs.glob("class/infiniband/*/ports/*/state"):
        port = f"{state.parts[-4]}/{state.parts[-2]}"
        # A host's virtual functions come and go with their guests.
        if not os.path.exists(state.parents[2] / "device/physfn"):
            try:
                states[port] = state.read_text().startswith(_ACTIVE)
            except OSError:
                states[port] = None
    return states
