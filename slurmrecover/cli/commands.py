"""Every command, under who uses it. The help and completion read this table, so they import no command.

A summary is the first sentence of the command's docstring, and a test keeps the two equal.
"""

GROUPS = {
    "For job owners": {
        "run": "In a job: run a job step, and restart it without a requeue after a fault.",
        "notice": "In a job: check whether it must save and stop.",
        "bind": "Start a rank on the CPU cores near its GPU, avoiding those that handle interrupts.",
        "explain": "Show why JOB was interrupted, and how it was recovered.",
        "checkpoint": "List, verify, export, pin or roll back checkpoints.",
    },
    "For admins, day to day": {
        "nodes": "List drained and down nodes, with the reason and the next action.",
        "status": "Show the state of each GPU, and any repairs and recoveries in progress.",
        "events": "Show the log of faults and the daemon's actions, oldest first.",
        "health": "Show the health scores of this node and its GPUs, their causes, and what to do.",
        "check": "Run the health checklist on this node.",
        "topology": "Show the CPU cores, memory and NIC that are nearest to each GPU.",
        "report": "Write a fault report for a technician or an RMA.",
        "evacuate": "Drain nodes for maintenance, and move their jobs without losing a step.",
        "release": "Test and resume nodes after a repair or maintenance.",
        "verify": "Test the GPUs of idle nodes, and drain the nodes that fail.",
        "fault": "Raise a fault from your own health check, to be handled like an Xid.",
        "pause": "Stop this node's daemon from starting drains, requeues and repairs.",
        "resume": "End a pause, and handle the faults that occurred during it.",
        "fleet": "Collect faults and health data from all nodes, and show them on a dashboard.",
    },
    "For admins, setting up": {
        "install": "Install the systemd unit, the prolog and epilog, and a config.",
        "doctor": "Check this node's setup, and suggest a fix for each problem.",
        "drill": "Test a recovery with a fake fault.",
        "config": "Validate or reload the daemon's config file.",
        "golden": "Record the expected hardware and firmware for each node type.",
        "build-plugin": "Build the SPANK plugin that adds --recover to sbatch.",
        "completion": "Print the completion script for a shell.",
        "daemon": "Run the daemon, which monitors this node's GPUs and recovers from faults.",
        "relay": "Forward requests to this node's daemon; other commands run this over ssh.",
        "uninstall": "Stop the daemon, and remove the files that `install` wrote.",
    },
    "For anyone, with no cluster": {
        "demo": "Break a simulated GPU under a real Slurm job, and watch the recovery.",
        "sandbox": "Run a private, real Slurm cluster with simulated GPUs.",
        "scan": "Find faults in saved kernel logs, and show what the daemon would have done.",
        "xid": "Explain an Xid error, and how the daemon responds to it.",
        "simulate": "Estimate the training time that a large job loses to faults, with and without slurmrecover.",
    },
}
SUMMARIES = dict(sorted(row for group in GROUPS.values() for row in group.items()))
# A command is in the module of its name, but for these.
MODULES = {"bind": "topology", "check": "health", "resume": "pause", "uninstall": "install"}
