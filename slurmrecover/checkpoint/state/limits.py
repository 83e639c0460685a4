"""How deep and how large a state may be. What is within these limits at a save can be restored."""

import contextlib
import gc
import sys
from collections.abc import Iterator

MAX_DEPTH = 200
MAX_OBJECTS = 2_000_000  # containers and arrays
MAX_JSON_BYTES = 256 << 20
_EXTRA_FRAMES = 4000  # a level takes up to eight


TOO_MANY_OBJECTS = (
    f"The state has more than {MAX_OBJECTS:,} containers and arrays, so it cannot be saved; "
    "stack the many small ones into a few arrays."
)


TOO_MUCH_JSON = (
    f"The state's plain values take more than {MAX_JSON_BYTES >> 20} MiB, so it cannot be saved; "
    "store long lists of numbers, and bytes, as arrays."
)


@contextlib.contextmanager
def walking_state() -> Iterator[None]:
    """Makes room on the stack, and pauses the collector: a full collection takes as long as a snapshot's copy."""
    was_on, frames = gc.isenabled(), sys.getrecursionlimit()
    gc.disable()
    sys.setrecursionlimit(frames + _EXTRA_FRAMES)
    try:
        yield
    finally:
        sys.setrecursionlimit(frames)
        if was_on:
            gc.enable()
