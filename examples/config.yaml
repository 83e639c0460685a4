# slurmrecover's settings. Every value here is the default; docs/config.md has the other keys.
# After a change: slurmrecover config check FILE, then systemctl reload slurmrecover

# observe: record what would be done. act: do it. paused: as observe, for a while.
mode: observe

# What the mode "act" may do.
actions:
  drain: true
  requeue: true
  reset: true
  reload: false  # the driver, when a reset is no cure
  reboot: false  # through Slurm's RebootProgram
  offline_pages: false
  steer: false  # raise the Weight of a node with a poor health score
  partitions: []  # empty: all of them

# Nodes that may be drained at once: the larger of the two.
budgets:
  drains: 2
  drain_percent: 5

repair:
  # What keeps the GPUs open, and may be stopped for a reset. slurmrecover doctor names yours.
  holders: []  # beside DCGM, the persistence daemon and the other usual ones, such as [telegraf]
  probation: 24h

jobs:
  consent: requeue  # or "recover": only jobs submitted with --recover or --comment=recover
  restarts: 5
  max_grace: 10m
  hold_limit: 5m

slurm:
  # bin: /opt/slurm/bin  # if Slurm's commands are not on systemd's PATH
  # conf: /opt/slurm/etc/slurm.conf
  # node: gpu17  # if the NodeName is not the short host name

metrics:
  # textfile: /var/lib/prometheus/node-exporter/slurmrecover.prom
  # port: 9877

fleet:
  # url: https://collector.example.org:9878
  # ca_file: /etc/slurmrecover/collector.example.org.crt
  # munge: true
  # zone: hall-1

webhook:
  # url_file: /etc/slurmrecover/webhook-url
