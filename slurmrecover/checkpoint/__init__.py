"""Snapshots of a job's state in memory, and checkpoints of it on disk."""
