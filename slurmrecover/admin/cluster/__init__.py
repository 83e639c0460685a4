"""Runs the cluster from any of its nodes. Slurm's records are changed from here, and daemons are asked over ssh."""
