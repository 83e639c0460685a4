mode: act
actions: {reload: true, reboot: true, offline_pages: true, return_rebooted: true}
# A year's faults of a large cluster fall on a few GPUs here, which would soon all be quarantined.
budgets: {resets: 1000, reboots: 1000, drains: 5}
repair: {probation: 0}
faults: {suspect_users: 1000}
# Or a few faults would keep most of the nodes out.
network: {settle: 15s}
gpus: {reset_timeout: 30s, hang_timeout: 30s}
ssh: {command: /usr/local/bin/ssh}
paths:
  kernel_log: /run/hardware/kmsg
  driver_proc: /run/hardware/proc
  sysfs: /run/hardware/sys
  devices: /run/hardware/dev
  page_flags: /run/hardware/kpageflags
  proc: /run/hardware/host-proc
