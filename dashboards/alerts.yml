groups:
  - name: dlock
    rules:
      - alert: DlockLockLost
        expr: sum by (backend, prefix) (increase(dlock_lost_total[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "A lock under {{ $labels.prefix }} ended before its work did."

      - alert: DlockRenewalsFailing
        expr: sum by (backend) (rate(dlock_renewal_failures_total[1m])) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Renewals on {{ $labels.backend }} keep failing."

      - alert: DlockRequestsFailing
        expr: |
          sum by (backend) (rate(dlock_acquire_duration_seconds_count{outcome="error"}[5m]))
            / sum by (backend) (rate(dlock_acquire_duration_seconds_count[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Over 5% of lock requests on {{ $labels.backend }} fail."

      - alert: DlockLongWaits
        expr: |
          histogram_quantile(0.95, sum by (le, backend, prefix) (
            rate(dlock_acquire_duration_seconds_bucket{outcome=~"acquired|busy"}[5m]))) > 2.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 5% of waits for {{ $labels.prefix }} locks pass 2.5 s."

      - alert: DlockBackendSlow
        expr: |
          histogram_quantile(0.99, sum by (le, backend) (
            rate(dlock_backend_request_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 1% of calls to {{ $labels.backend }} pass 250 ms."
