# /etc/slurmrecover/config.yaml. Every value here is the default; docs/config.md has the other keys.

# observe: record what would be done. act: do it. paused: as observe, for a while.
mode: observe

# What the mode "act" may do.
actions:
  drain: true
  requeue: true
  reset: true
  reload: false
  reboot: false
  offline_pages: false
  partitions: []  # empty: all of them

# Nodes that may be drained at once: the larger of the two.
budgets:
  drains: 2
  drain_percent: 5

repair:
  holders: []  # such as [dcgm-exporter, nvidia-dcgm, nvidia-persistenced, "module:nvidia_drm"]
  probation: 24h

jobs:
  consent: requeue  # or "recover": only jobs submitted with --comment=recover
  restarts: 5
  max_grace: 10m
  hold_limit: 5m
