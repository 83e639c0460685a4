"""The warm standby: a process on each node that has done the job's imports, and that forks the ranks of each restart.

This runs in the job's own Python, also in a container that lacks slurmrecover. So it needs only the standard library,
and `bundle` sends it along with each step. There `boot` has `proxy` ask a standby to run the task.
Failing that, it starts the user's command with `hook` as its `sitecustomize`, and `recorder` notes rank 0's imports.

In the standbys' step, `supervisor` starts the same command, whose hook goes to `server`, which does the `imports`.
Each fork of that takes on one task in `warm_start`, and returns from the hook, so Python itself runs the script.
"""
