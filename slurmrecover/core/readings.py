"""What NVML says about a GPU's memory, and what follows from it."""

from msgspec import Struct


class Reading(Struct, frozen=True):
    """None is a value that this GPU does not report: unknown, which is not healthy."""

    remapped_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retirement_pending: bool | None = None
    uncorrected_errors: int | None = None


REMAP_FAILED = "its memory row could not be remapped, so the GPU must be replaced"


def describe_offlining(reading: Reading) -> str:
    if reading.remap_pending:
        return "The driver has taken the bad page offline, and its row will be remapped by a reset."
    if reading.retirement_pending:
        return "The driver has marked the bad page for retirement."
    return "The GPU reports no memory waiting to be remapped."


def flaw_after_repair(before: Reading | None, after: Reading, memory_fault: bool) -> str | None:
    """Why the GPU may not return to service, if there is a reason."""
    if after.remap_failed:
        return REMAP_FAILED
    if after.remap_pending:
        return "a row remap is still pending after the reset; reboot the node"
    if after.retirement_pending:
        return "a page retirement is still pending after the reset; reboot the node"
    if memory_fault and after.remap_pending is None and after.retirement_pending is None:
        return "the GPU does not report whether its memory was repaired; check it with nvidia-smi -q"
    if after.uncorrected_errors and not (before and after.uncorrected_errors == before.uncorrected_errors):
        return "it has new uncorrected memory errors since the reset"
    if before and (after.remapped_rows or 0) < (before.remapped_rows or 0):
        return "the reset lost a row remap instead of applying it"
    return None
