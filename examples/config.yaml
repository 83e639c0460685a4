# /etc/slurmrecover/config.yaml. Every value here is the default; docs/config.md has the other keys.

# observe: record what would be done. act: do it. paused: as observe, for a while.
mode: observe

# What the mode "act" may do.
actions:
  drain: true
  requeue: true
  reset: true
  partitions: []  # empty: all of them

jobs:
  consent: requeue  # or "recover": only jobs submitted with --comment=recover
  restarts: 5
  max_grace: 10m
  hold_limit: 5m
