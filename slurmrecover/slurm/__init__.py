"""Talking to Slurm, and reading its formats."""
