"""Has the kernel move a page's contents elsewhere and never use it again, which harms no process."""

import os
import time
from pathlib import Path

from slurmrecover.errors import SlurmRecoverError

_POISONED = 1 << 19  # KPF_HWPOISON, which a soft offline sets too
_CONFIRM_SECONDS = 2.0


def take_offline(page: int, sysfs: Path, page_flags: Path) -> bool:
    """False if it was offline already. Blocks while the page is moved."""
    try:
        if _is_offline(page, page_flags):
            return False
        switch = os.open(sysfs / "devices/system/memory/soft_offline_page", os.O_WRONLY)
        try:
            os.write(switch, f"{page * os.sysconf('SC_PAGE_SIZE'):#x}\n".encode())
        finally:
            os.close(switch)
        deadline = time.monotonic() + _CONFIRM_SECONDS
        while not _is_offline(page, page_flags):
            if time.monotonic() > deadline:
                raise SlurmRecoverError(
                    f"the kernel accepted the request for page {page:#x}, but still shows it in use."
                )
            time.sleep(0.05)
    except OSError as error:
        raise SlurmRecoverError(f"for page {page:#x}, the kernel said: {error.strerror}.") from None
    return True


def _is_offline(page: int, page_flags: Path) -> bool:
    with page_flags.open("rb", buffering=0) as flags:
        return bool(int.from_bytes(os.pread(flags.fileno(), 8, page * 8), "little") & _POISONED)
