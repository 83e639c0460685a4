"""A cluster on a clock of its own: the real core, executor and actions, against models of Slurm and the GPUs."""
