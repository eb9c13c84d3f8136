# Example alerts for Prometheus. They expect the daemons to be scraped by a job named ovd.
groups:
  - name: ovd
    rules:
      - alert: OvdDown
        expr: up{job="ovd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "ovd does not answer. Leases still work, and new shapes do not."}
      - alert: OvdDeviceUnhealthy
        expr: ovd_device_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "A device has failed or stalled. See ovctl health."}
      - alert: OvdRestarting
        expr: changes(ovd_start_time_seconds[30m]) > 2
        labels: {severity: warning}
        annotations: {summary: "ovd keeps starting again. See ovctl events."}
      - alert: OvdDegraded
        expr: ovd_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "ovd serves, but lacks disk space or a compiler, say. See ovctl status."}
      - alert: OvdPolicyNotInForce
        expr: ovd_policy_error == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "An edit is invalid, so the old policy runs. See ovctl status."}
      - alert: OvdPolicyLags
        expr: ovd_policy_info unless on (hash) topk(1, count by (hash) (ovd_policy_info))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "This node's policy is not that of most others. See ovctl policy show."}
      - alert: OvdKernelMisbehaved
        expr: >-
          increase(ovd_denials_by_override_total{
            reason=~"wrong_result|stray_write|nondeterministic|launch_fault|launch_timeout"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.override }} was denied. See ovctl deny list --newer-than 1h."}
      - alert: OvdWrongAnswerInService
        expr: increase(ovd_audit_mismatches_total[15m]) > 0
        labels: {severity: critical}
        annotations: {summary: "An audit caught an override that has served calls unchecked."}
      - alert: OvdLeaseFault
        expr: ovd_fault_reports > 0
        labels: {severity: warning}
        annotations: {summary: "A job failed while it held a lease. See ovctl fault list."}
      - alert: OvdMostlyUnused
        expr: >-
          sum without (route) (rate(ovd_calls_total{route=~"reference|declined"}[10m]))
            > 0.5 * sum without (route) (rate(ovd_calls_total[10m]))
        for: 15m
        labels: {severity: info}
        annotations: {summary: "No override serves most of an op's calls. See ovctl top."}
