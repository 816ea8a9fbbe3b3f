# Prometheus rules for `memwhy run --metrics`. Add this file to `rule_files`.
groups:
  - name: memwhy
    rules:
      - alert: MemoryWillRunOut
        expr: memwhy_seconds_to_limit < 3600 and memwhy_recording == 1
        # One verdict may be wrong. For a limit that is minutes away, use `--on-problem`.
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: At its present rate, {{ $labels.instance }} reaches a memory limit in {{ $value | humanizeDuration }}.
          description: For the line and the cure, run `memwhy report` on its recording.

      - alert: MemoryProblem
        expr: memwhy_verdict{verdict="problem"} == 1 and ignoring (verdict) memwhy_recording == 1
        # A service that is still filling its caches can look like a leak for a while.
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: memwhy has found a memory problem in {{ $labels.instance }}.
          description: For the line and the cure, run `memwhy report` on its recording.

      - alert: MemwhyIsSilent
        # A killed memwhy serves nothing, and its series go stale. So this looks at their last
        # values, for as long as Prometheus still tries to scrape it. A metrics file stays as it was.
        expr: |
          time() - last_over_time(memwhy_last_reading_timestamp_seconds[1d]) > 900
          and last_over_time(memwhy_recording[1d]) == 1
          and (memwhy_recording or up == 0)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: memwhy has given no verdict on {{ $labels.instance }} for {{ $value | humanizeDuration }}.
          description: It may have been killed with its service. `memwhy report` says whether memory ran out.
