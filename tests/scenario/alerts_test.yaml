# For `promtool test rules`: a node that is well, and one with every trouble.
rule_files: [../../docs/guide/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="ovd", instance="well"}', values: 1x30}
      - {series: 'ovd_device_healthy{instance="well", device="a"}', values: 1x30}
      - {series: 'ovd_start_time_seconds{instance="well"}', values: 5x10 9x19}
      - {series: 'ovd_problems{instance="well"}', values: 0x27 1x2}
      - {series: 'ovd_policy_error{instance="well"}', values: 0x30}
      - {series: 'ovd_denials_by_override_total{override="a", instance="well", reason="slower"}', values: 0+1x30}
      - {series: 'ovd_audit_mismatches_total{instance="well"}', values: 0x30}
      - {series: 'ovd_fault_reports{instance="well"}', values: 0x30}
      - {series: 'ovd_calls_total{instance="well", op="a", route="reference"}', values: 0+1x30}
      - {series: 'ovd_calls_total{instance="well", op="a", route="leased"}', values: 0+9x30}
      - {series: 'ovd_policy_info{instance="well", hash="new"}', values: 1x30}
      - {series: 'ovd_policy_info{instance="also well", hash="new"}', values: 1x30}
      - {series: 'ovd_policy_info{instance="ill", hash="old"}', values: 1x30}
      - {series: 'up{job="ovd", instance="ill"}', values: 0x30}
      - {series: 'ovd_device_healthy{instance="ill", device="a"}', values: 0x30}
      - {series: 'ovd_start_time_seconds{instance="ill"}', values: 0+1x30}
      - {series: 'ovd_problems{instance="ill"}', values: 1x30}
      - {series: 'ovd_policy_error{instance="ill"}', values: 1x30}
      - {series: 'ovd_denials_by_override_total{override="a", instance="ill", reason="stray_write"}', values: 0x25 1x4}
      - {series: 'ovd_audit_mismatches_total{instance="ill"}', values: 0x25 1x4}
      - {series: 'ovd_fault_reports{instance="ill"}', values: 1x30}
      - {series: 'ovd_calls_total{instance="ill", op="a", route="reference"}', values: 0+9x30}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{instance="ill"}', value: 10}]
