"""What an admin and a user do on the guest's one node."""

import re

CONFIG = """\
mode: observe
actions: {offline_pages: true}
paths: {driver_proc: /run/hardware/proc, devices: /run/hardware/dev}
gpus: {read_timeout: 60s}
"""
TRAINER = """\
import os, time, numpy
from slurmrecover import Checkpointer
count = numpy.zeros(1)
with Checkpointer("ckpt", {"count": count}, snapshot_every=1, persist_every="1h") as ckpt:
    for step in ckpt.steps(10**6):
        print("run", os.environ.get("SLURM_RESTART_COUNT", 0), "step", step, "has", int(count[0]), flush=True)
        if "SLURM_RESTART_COUNT" in os.environ:
            break
        count += 1
        time.sleep(2)
"""
AS_ADA = "cd /home/ada; setpriv --reuid=ada --regid=ada --init-groups"
MAIN_PID = "systemctl show --value -p MainPID slurmrecover"
LOG = "journalctl -u slurmrecover -o cat"


def install_from_opt(guest):
    """As docs/install.md and the command's own advice have it, for a virtual environment in /opt/slurmrecover."""
    said = guest.run("/opt/slurmrecover/bin/python -m slurmrecover install")
    hooks = "\n".join(re.findall(r"slurm\.conf: +(\S+)", said))
    guest.run(f"echo '{hooks}' >> /etc/slurm/slurm.conf; echo '{CONFIG}' > /etc/slurmrecover/config.yaml")
    guest.wait_until("test -S /run/hardware/driver.sock")
    guest.run(re.search(r"systemctl daemon-reload.*", said)[0])
    guest.run("systemctl restart slurmctld; systemctl start slurmd")
    guest.wait_until("sinfo -h -o %T | grep -x idle")


def start_trainer(guest, python="/opt/slurmrecover/bin/python"):
    guest.run(f"rm -rf /home/ada/ckpt /home/ada/out; cat > /tmp/trainer.py <<'END'\n{TRAINER}END")
    submit = (
        f"sbatch --parsable --requeue --gres=gpu:2 --open-mode=append -o out --wrap 'srun {python} /tmp/trainer.py'"
    )
    job = guest.run(f"{AS_ADA} {submit}")
    guest.wait_until("grep 'step 2' /home/ada/out", seconds=240)
    return job


def assert_a_fault_costs_the_trainer_nothing(guest, place=0):
    """It has written no file, so its state can only come from its keeper."""
    assert guest.run("find /home/ada/ckpt -name '*.receipt.json'") == ""
    returns = int(guest.attempt(f"{LOG} | grep -c 'back in service'")[1])

    guest.printk(f"{xid(guest, 48, place)} An uncorrectable double bit error (DBE) has been detected on GPU.")

    resumed = guest.wait_until("grep '^run 1' /home/ada/out", seconds=240).split()
    last = guest.run("grep 'run 0' /home/ada/out | tail -n 1").split()
    assert resumed[3] == resumed[5] and int(resumed[3]) >= int(last[3]) > 2, guest.run(f"cat /home/ada/out; {LOG}")
    guest.wait_until(f"[ $({LOG} | grep -c 'back in service') -gt {returns} ] && [ -z \"$(squeue -h)\" ]")


def xid(guest, code, place=0):
    address = guest.run("ls /run/hardware/proc/gpus").split()[place][:10]
    return f"NVRM: Xid (PCI:{address}): {code}, pid=1, name=python,"
