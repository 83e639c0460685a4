"""Every command, under who uses it. The help and completion read this table, so they import no command.

A summary is the first sentence of the command's docstring, and a test keeps the two equal.
"""

GROUPS = {
    "For job owners": {
        "run": "In a job: run a step, and restart it inside the allocation after a fault.",
        "notice": "In a job: exit with 0 if it must save and stop, and with 1 if not.",
        "bind": "Start one rank on the cores beside its GPU, and off those that serve interrupts.",
        "explain": "Say which faults hit JOB, and how it was recovered.",
        "checkpoint": "Look into a Checkpointer's folder, pin its steps, or roll it back.",
    },
    "For admins, day to day": {
        "nodes": "List the nodes that are out of service, why, and what comes next.",
        "status": "Show nodes' GPUs, and what is being done about them.",
        "events": "Show what nodes' daemons saw and decided, oldest first.",
        "health": "Show this node's and each GPU's health score, what adds to it, and what to do.",
        "check": "Go through the checklist of a GPU node.",
        "topology": "Show which cores, memory and NIC belong with each GPU.",
        "report": "Write what a technician or a vendor needs to know about a node's fault.",
        "evacuate": "Drain nodes for maintenance, and move their jobs without losing a step.",
        "release": "Verify nodes after their repair or maintenance, and return them to service.",
        "verify": "Run the checklist and the site's GPU test on idle nodes, and drain those that fail.",
        "fault": "Raise a fault from a check of your own, which is then treated as an Xid is.",
        "pause": "Have this node's daemon start no drain, requeue or repair.",
        "resume": "End a pause, and take up the faults that came during it.",
        "fleet": "Collect all nodes' faults and health, and show them on a dashboard.",
    },
    "For admins, setting up": {
        "install": "Lay out the unit, the hook and a config, and say what to add to slurm.conf.",
        "doctor": "Check each link of a recovery on this node, and say how to fix it.",
        "drill": "Rehearse a recovery with a marked fault.",
        "config": "Work with the daemon's config file.",
        "golden": "Keep what a good node of each kind looks like.",
        "build-plugin": "Build the SPANK plugin that adds --recover to sbatch.",
        "completion": "Print the completion script for a shell.",
        "daemon": "Watch this node's GPUs, and recover from their faults.",
        "relay": "Pass requests on to this node's daemon, for a command that has come over ssh.",
        "uninstall": "Stop the daemon, and remove what `install` has laid out.",
    },
    "For anyone, with no cluster": {
        "demo": "Break a GPU under a real Slurm job, and watch the recovery.",
        "sandbox": "Run a private, real Slurm cluster with simulated GPUs.",
        "scan": "Find the faults in saved kernel logs, and tell what the daemon would have done.",
        "xid": "Explain an Xid, or with five digits an SXid, and what the daemon does about it.",
        "simulate": "Estimate the training time that faults cost a large job, with slurmrecover and without.",
    },
}
SUMMARIES = dict(sorted(row for group in GROUPS.values() for row in group.items()))
# A command is in the module of its name, but for these.
MODULES = {"bind": "topology", "check": "health", "resume": "pause", "uninstall": "install"}
