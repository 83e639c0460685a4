"""An event loop that jumps to its next timer instead of waiting for it."""

import asyncio


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 1000.0
        self._selector = self
        self._clock_resolution = 1e-6

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "everything waits, and nothing is due"
        self._now += timeout or self._clock_resolution  # a turn of a real loop takes time too
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
