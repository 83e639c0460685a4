"""The drill's own job. It leaves a file when it has snapshots to lose, and another if it gets them back whole."""

import os
import sys
import time
from pathlib import Path

import slurmrecover

READY, RESUMED = "ready", "resumed"
_READY_STEP, _STEPS, _STEP_SECONDS = 10, 6000, 0.05


def main() -> None:
    import numpy

    is_restart = bool(int(os.environ.get("SLURM_RESTART_COUNT", "0")))
    total = numpy.zeros(1024, "int64")
    with slurmrecover.Checkpointer("ckpt", {"total": total}, snapshot_every=1, persist_every="1h") as ckpt:
        for step in ckpt.steps(_STEPS):
            if is_restart and (step == 0 or (total != step * (step - 1) // 2).any()):
                sys.exit(f"The restarted job began at step {step}, without the state that it had before.")
            if is_restart or step == _READY_STEP:
                Path(RESUMED if is_restart else READY).touch()
            total += step
            time.sleep(_STEP_SECONDS)


if __name__ == "__main__":
    main()
