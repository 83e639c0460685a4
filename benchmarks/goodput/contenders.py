"""The four ways to keep the job running, each in a sandbox of its own."""

import contextlib
import sys
import tempfile
from pathlib import Path

from slurmrecover.sandbox.plan import Plan

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from cluster import NEWEST, Cluster, wait_for

TRAIN = Path(__file__).resolve().with_name("train.py")
ADDRESS = "export MASTER_ADDR=$(scontrol show hostnames | head -n 1) MASTER_PORT=$((20000 + ${SLURM_RESTART_COUNT:-0}))"
MANY_FAULTS = {"repair": {"probation": 0}, "budgets": {"resets": 1000}}
TUNED = (
    "AuthInfo=socket=/run/munge/socket,cred_expire=5",
    "SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0",
    *("SlurmdTimeout=10", "MessageTimeout=3", "KillWait=1", "KillOnBadExit=1"),
)
WARM_UP_STEPS = 5


class Requeue:
    """slurmrecover's, on Slurm's default timers."""

    slurm_conf, has_daemons = (), True

    def __init__(self, sandbox):
        self.sandbox = sandbox

    def start(self, how):
        self.job = self.sandbox.submit(f"{ADDRESS}; srun {sys.executable} {TRAIN} {how}", "--nodes=2")

    def break_gpu(self, node, gpu):
        self.sandbox.break_gpu("contained-ecc", node, gpu)

    def kill_host(self, node):
        self.sandbox.freeze(node)

    def notes(self, kind):
        rows = (line.split() for line in self.sandbox.read("steps").split("\n")[:-1])
        return [(float(at), float(value)) for at, what, value in rows if what == kind]


class InPlace(Requeue):
    def start(self, how):
        script = f"exec slurmrecover run --spares 1 -- srun {sys.executable} {TRAIN} {how}"
        self.job = self.sandbox.submit(script, "--nodes=3", "--ntasks-per-node=1", "--no-kill")
        self.sandbox.wait_for_output(self.job, "standby is ready", 120)


class TunedSlurm(Requeue):
    """Something requeues the job right at a GPU's fault, and the GPU is taken to be well again."""

    slurm_conf, has_daemons = TUNED, False

    def start(self, how):
        script = f"{ADDRESS}; srun {sys.executable} {TRAIN} {how} || scontrol requeue $SLURM_JOB_ID"
        self.job = self.sandbox.submit(script, "--nodes=2")

    def break_gpu(self, node, gpu):
        super().break_gpu(node, gpu)
        self.sandbox.run("scontrol", "requeue", self.job, node="n5")


class Torchrun(Requeue):
    """Each agent is a job of its own, so no batch host can die, and another is started as soon as a host dies.

    The rendezvous is on a node that never fails, and the GPU is taken to be well again.
    """

    slurm_conf, has_daemons = TUNED, False

    def start(self, how):
        store = "import time, torch.distributed as d; s = d.TCPStore('n5', 29400, is_master=True); time.sleep(1e6)"
        self.sandbox.submit(f'{sys.executable} -c "{store}"', "--nodelist=n5")
        timers = "is_host=0,keep_alive_interval=1,keep_alive_max_attempt=3,last_call_timeout=1,join_timeout=3600"
        options = f"--nnodes=2 --max-restarts=1000 --monitor-interval=0.1 --rdzv-backend=c10d --rdzv-conf={timers}"
        agent = f"{sys.executable} -m torch.distributed.run {options} --rdzv-endpoint=n5:29400 --rdzv-id=job"
        # A shared store would outlive a restart, with the last workers' addresses in it.
        self._script = f"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 srun {agent} {TRAIN} {how}"
        for node in ("n1", "n2"):
            self._start_agent(node)

    def kill_host(self, node):
        super().kill_host(node)
        self._start_agent("n3")

    def _start_agent(self, node):
        self.sandbox.submit(self._script, f"--nodelist={node}", "--no-requeue")


WAYS = {"in-place": InPlace, "requeue": Requeue, "tuned-slurm": TunedSlurm, "torchrun": Torchrun}


@contextlib.contextmanager
def training(kind, how, logs=None):
    plan = Plan(5, settings=MANY_FAULTS, slurm_conf=kind.slurm_conf, slurm_release=NEWEST)
    with (
        tempfile.TemporaryDirectory(prefix="slurmrecover-goodput-") as folder,
        Cluster(logs or Path(folder)).running(plan) as sandbox,
    ):
        for node in () if kind.has_daemons else plan.node_names:
            sandbox.stop_daemon(node)
        (contender := kind(sandbox)).start(how)
        wait_for(lambda: len(contender.notes("step")) > WARM_UP_STEPS)
        yield contender
