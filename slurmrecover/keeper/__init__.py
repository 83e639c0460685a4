"""Holds a job's snapshots in memory beyond its ranks' lives, and writes them out."""
