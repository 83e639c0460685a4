"""Tells systemd that the daemon is ready, alive or stopping. Without systemd it does nothing."""

import asyncio
import contextlib
import os
import socket

_FEEDS_A_PERIOD = 4


class ServiceManager:
    def __init__(self) -> None:
        # Taken out of the environment, so that no program of ours or the site's speaks in our name.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._period = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6

    def tell(self, *news: str) -> None:
        if self._address:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, contextlib.suppress(OSError):
                manager.sendto("\n".join(news).encode(), socket.MSG_DONTWAIT, self._address)

    async def feed_watchdog(self) -> None:
        """From the event loop, since that is what must be alive."""
        while self._period:
            self.tell("WATCHDOG=1")
            await asyncio.sleep(self._period / _FEEDS_A_PERIOD)
        await asyncio.Event().wait()
