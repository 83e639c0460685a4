"""Why a kernel cannot be interrupted, in the same words for every language."""

from slurmrecover.errors import KernelError


def grid_wide(kernel: str, what: str) -> KernelError:
    return KernelError(
        f"{kernel} uses {what}, which needs other blocks to run at the same time, and after a stop they do not; "
        "split it into two kernels where it synchronises, or if it only needs an index, use the block's."
    )


def waiting(kernel: str, where: str) -> KernelError:
    return KernelError(
        f"{kernel} loops on an atomic or volatile read in {where}, so it may wait for a block that was skipped after "
        "a stop; split it into two kernels there. If it waits only for blocks that have begun, pass "
        "allow_locks=True "
        "to InterruptibleKernel(), and for CUDA C to make_interruptible() too."
    )


def unguarded(kernel: str, fix: str) -> KernelError:
    return KernelError(f"{kernel} does not begin with the guard, so a relaunch would repeat its work; {fix}.")
