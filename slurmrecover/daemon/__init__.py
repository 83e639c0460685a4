"""Connects the core to the node, to Slurm and to the jobs."""
