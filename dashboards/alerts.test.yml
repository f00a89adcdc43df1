rule_files:
  - alerts.yml

tests:
  # Everything is wrong.
  - interval: 1m
    input_series:
      - series: 'dlock_lost_total{backend="redis",prefix="order"}'
        values: 0x18 1x5
      - series: 'dlock_renewal_failures_total{backend="redis",prefix="order"}'
        values: 0+2x25
      - series: 'dlock_acquire_duration_seconds_count{backend="redis",prefix="order",outcome="acquired"}'
        values: 0+100x25
      - series: 'dlock_acquire_duration_seconds_count{backend="redis",prefix="order",outcome="error"}'
        values: 0+10x25
      - series: 'dlock_acquire_duration_seconds_bucket{backend="redis",prefix="order",outcome="acquired",le="2.5"}'
        values: 0+80x25
      - series: 'dlock_acquire_duration_seconds_bucket{backend="redis",prefix="order",outcome="acquired",le="5"}'
        values: 0+100x25
      - series: 'dlock_acquire_duration_seconds_bucket{backend="redis",prefix="order",outcome="acquired",le="+Inf"}'
        values: 0+100x25
      - series: 'dlock_backend_request_duration_seconds_bucket{backend="redis",operation="enter",le="0.25"}'
        values: 0+80x25
      - series: 'dlock_backend_request_duration_seconds_bucket{backend="redis",operation="enter",le="1"}'
        values: 0+100x25
      - series: 'dlock_backend_request_duration_seconds_bucket{backend="redis",operation="enter",le="+Inf"}'
        values: 0+100x25
    alert_rule_test:
      - eval_time: 20m
        alertname: DlockLockLost
        exp_alerts:
          - exp_labels: {severity: critical, backend: redis, prefix: order}
            exp_annotations: {summary: "A lock under order ended before its work did."}
      - eval_time: 20m
        alertname: DlockRenewalsFailing
        exp_alerts:
          - exp_labels: {severity: warning, backend: redis}
            exp_annotations: {summary: "Renewals on redis keep failing."}
      - eval_time: 20m
        alertname: DlockRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, backend: redis}
            exp_annotations: {summary: "Over 5% of lock requests on redis fail."}
      - eval_time: 20m
        alertname: DlockLongWaits
        exp_alerts:
          - exp_labels: {severity: warning, backend: redis, prefix: order}
            exp_annotations: {summary: "Over 5% of waits for order locks pass 2.5 s."}
      - eval_time: 20m
        alertname: DlockBackendSlow
        exp_alerts:
          - exp_labels: {severity: warning, backend: redis}
            exp_annotations: {summary: "Over 1% of calls to redis pass 250 ms."}

  # An old loss, one failed renewal and a few errors.
  - interval: 1m
    input_series:
      - series: 'dlock_lost_total{backend="redis",prefix="order"}'
        values: 3x25
      - series: 'dlock_renewal_failures_total{backend="redis",prefix="order"}'
        values: 0x18 1x6
      - series: 'dlock_acquire_duration_seconds_count{backend="redis",prefix="order",outcome="acquired"}'
        values: 0+100x25
      - series: 'dlock_acquire_duration_seconds_count{backend="redis",prefix="order",outcome="error"}'
        values: 0+1x25
      - series: 'dlock_acquire_duration_seconds_bucket{backend="redis",prefix="order",outcome="acquired",le="2.5"}'
        values: 0+100x25
      - series: 'dlock_acquire_duration_seconds_bucket{backend="redis",prefix="order",outcome="acquired",le="5"}'
        values: 0+100x25
      - series: 'dlock_acquire_duration_seconds_bucket{backend="redis",prefix="order",outcome="acquired",le="+Inf"}'
        values: 0+100x25
      - series: 'dlock_backend_request_duration_seconds_bucket{backend="redis",operation="enter",le="0.25"}'
        values: 0+100x25
      - series: 'dlock_backend_request_duration_seconds_bucket{backend="redis",operation="enter",le="1"}'
        values: 0+100x25
      - series: 'dlock_backend_request_duration_seconds_bucket{backend="redis",operation="enter",le="+Inf"}'
        values: 0+100x25
    alert_rule_test:
      - {eval_time: 20m, alertname: DlockLockLost}
      - {eval_time: 20m, alertname: DlockRenewalsFailing}
      - {eval_time: 20m, alertname: DlockRequestsFailing}
      - {eval_time: 20m, alertname: DlockLongWaits}
      - {eval_time: 20m, alertname: DlockBackendSlow}
