# Prometheus alert rules for slurmrecover. List this file under rule_files.
groups:
  - name: slurmrecover
    rules:
      - alert: SlurmrecoverSilent
        # The first half is for a textfile that has gone stale, and the second for a port that no longer answers.
        expr: >-
          time() - slurmrecover_heartbeat_timestamp_seconds > 300
          or (max_over_time(slurmrecover_heartbeat_timestamp_seconds[1h]) unless slurmrecover_heartbeat_timestamp_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "slurmrecover on {{ $labels.instance }} is silent. See systemctl status slurmrecover."
      - alert: SlurmrecoverRestarting
        expr: changes(slurmrecover_start_timestamp_seconds[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "slurmrecover on {{ $labels.instance }} keeps restarting. See journalctl -u slurmrecover."
      - alert: SlurmrecoverSourceBlind
        expr: slurmrecover_source_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "slurmrecover on {{ $labels.instance }} cannot read {{ $labels.source }}. Run slurmrecover doctor."
      - alert: SlurmrecoverProblem
        expr: slurmrecover_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "slurmrecover on {{ $labels.instance }} has trouble of its own. See slurmrecover status."
      - alert: SlurmrecoverNodeNeedsPerson
        expr: slurmrecover_node_state{state="needs-person"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} stays out of service until it is repaired. See slurmrecover report."
      - alert: SlurmrecoverOverBudget
        expr: slurmrecover_node_state{state="over-budget"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is faulty but still takes jobs, because the drain budget is used up."
      - alert: SlurmrecoverRecoveryStuck
        expr: sum without (phase) (slurmrecover_recoveries{phase!="shunning"}) > 0
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: "A job's recovery on {{ $labels.instance }} does not end. See slurmrecover events."
      - alert: SlurmrecoverPaused
        expr: slurmrecover_mode{mode="paused"} == 1
        for: 12h
        labels: {severity: info}
        annotations:
          summary: "slurmrecover on {{ $labels.instance }} has been paused for 12 hours."
