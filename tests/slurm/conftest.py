import contextlib
import time

import pytest
from cluster import BACKEND, RELEASE, Cluster

from slurmrecover.sandbox.plan import Plan
from slurmrecover.sandbox.simulated.servers import SERVERS


@pytest.fixture
def make_cluster(tmp_path, request):
    backend = "commands" if "Interceptor" in request.function.__code__.co_names else BACKEND  # it wraps the commands
    with contextlib.ExitStack() as running:
        made = []

        def make(nodes=3, reset_seconds=0.2, slurm_conf=(), **more):
            """`more` holds fields of the sandbox's plan, and sections of the daemons' config."""
            made.append(Cluster(tmp_path / f"sandbox{len(made)}"))
            # Only to save time: the tests of the default timers are those of DDP and of the demo.
            quick = ("SchedulerParameters=batch_sched_delay=0",) if slurm_conf == () else tuple(slurm_conf or ())
            plan = {"slurm_release": RELEASE} | {
                key: more.pop(key) for key in {*Plan.__struct_fields__} - {"gpus"} if key in more
            }
            more["slurm"] = {"backend": backend} | more.get("slurm", {})
            gpus = SERVERS[plan["server"]].gpus if "server" in plan else 4
            running.enter_context(made[-1].running(Plan(nodes, gpus, reset_seconds, quick, more, **plan)))
            time.sleep(-time.time() % 1)  # a drain in the second of the controller's start counts as from before it
            return made[-1]

        yield make
    for cluster in made:
        for log in sorted([*cluster.folder.glob("log/slurmrecover-*.out"), *cluster.folder.glob("*.out")]):
            print(f"--- {log.name}\n{log.read_text()[-6000:]}")
        for log in cluster.folder.glob("log/slurmrecover-*.out"):
            assert "Traceback" not in log.read_text()


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()
