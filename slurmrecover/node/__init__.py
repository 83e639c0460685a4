"""This machine: its kernel log, its GPUs and its processes."""
