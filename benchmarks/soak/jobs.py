"""The kinds of job that keep the cluster busy, and the results that they must reach."""

from typing import NamedTuple

TASK = "/opt/slurmrecover/bin/python /opt/soak/task.py"
ADDRESS = "export MASTER_ADDR=$(scontrol show hostnames | head -n 1) MASTER_PORT=$((20000 + SLURM_JOB_ID))"
PRIME, SNAPSHOT_EVERY = 1_000_003, 4


class Kind(NamedTuple):
    """`how` it saves: by a Checkpointer, alone or under gloo; on a signal or the stop notice; or only now and then."""

    how: str
    options: tuple[str, ...] = ()
    recover: str = ""
    nodes: int = 1
    spares: int = 0
    members: int = 1  # of an array
    srun: str = "srun"

    @property
    def ranks(self):
        return self.nodes - self.spares

    @property
    def takes_snapshots(self):
        return self.how in ("checkpointer", "gloo")

    @property
    def retries(self):
        return "retry" in self.recover

    def submission(self, name, steps):
        # Faults are so dense here that a job with the default limit on restarts would rightly be held.
        recover = ",".join(filter(None, ["restarts=20", self.recover]))
        start = f"exec slurmrecover run --spares {self.spares} --restarts 20 --" if self.spares else f"{ADDRESS};"
        return [
            *("sbatch", "--requeue", "--open-mode=append", "--output=%x.%j.out", f"--comment=recover={recover}"),
            *(f"--job-name={name}", f"--nodes={self.nodes}", "--ntasks-per-node=1", "--gres=gpu:1", *self.options),
            f"--wrap={start} {self.srun} {TASK} {self.how} {name} {steps}",
        ]


KINDS = {
    "checkpointer": Kind("checkpointer", recover="retry=20"),
    "two-nodes": Kind("gloo", nodes=2),
    "two-nodes-retry": Kind("gloo", recover="retry=20", nodes=2),
    "in-place": Kind("gloo", ("--no-kill",), nodes=3, spares=1),
    "in-place-retry": Kind("gloo", ("--no-kill",), "retry=20", nodes=3, spares=1),
    "whole-node": Kind("checkpointer", ("--exclusive", "--gres=gpu:2")),
    "array": Kind("checkpointer", ("--array=0-1",), members=2),
    "signal": Kind("signal", recover="signal=USR1,grace=5"),
    "notice": Kind("notice"),
    "blind": Kind("blind"),
    "no-requeue": Kind("checkpointer", ("--no-requeue",)),
    # For a cluster without daemons. It tries srun again, as the launcher does.
    "patient": Kind("blind", ("--nodes=2",), srun="until srun true; do sleep 5; done; srun --nodes=1 --ntasks=1"),
}
WITHOUT_DAEMONS = ("blind", "patient")
WITH_DAEMONS = sorted(KINDS.keys() - {"patient"})


def next_value(total, step, rank):
    """From the sum of all ranks' values."""
    return (total * 31 + step + rank) % PRIME


def expected(steps, ranks=1):
    values = [0] * ranks
    for step in range(steps):
        values = [next_value(sum(values), step, rank) for rank in range(ranks)]
    return values
