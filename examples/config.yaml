# slurmrecover's settings. All values shown are the defaults. docs/config.md lists every key.
# After a change, run: slurmrecover config check && systemctl reload slurmrecover

# observe: only log what the daemon would do. act: drain, requeue and repair. paused: stop acting for now.
mode: observe

# What the daemon may do in "act" mode.
actions:
  drain: true
  requeue: true
  reset: true
  reload: false  # reload the NVIDIA driver if a GPU reset does not help
  reboot: false  # reboot the node; needs RebootProgram in slurm.conf
  offline_pages: false  # take faulty pages of host memory offline
  steer: false  # raise the Weight of an unhealthy node, so that Slurm uses it last
  partitions: []  # act only in these partitions; empty means all

# How many nodes in the cluster may be drained at once. The larger of the two limits applies.
budgets:
  drains: 2
  drain_percent: 5

repair:
  # Services to stop before a GPU reset, such as [telegraf]. slurmrecover doctor lists any that you need.
  holders: []  # DCGM, nvidia-persistenced and the other usual ones are handled automatically
  probation: 24h  # a new fault this soon after a repair leads to a stronger repair

jobs:
  consent: requeue  # or "recover": restart only jobs submitted with --recover or --comment=recover
  restarts: 5  # restarts in a row without progress, before the job is held
  max_grace: 10m  # the longest time to save that a job may request
  hold_limit: 5m  # with no spare node, how long a job's nodes stay reserved during the repair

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
