# Prometheus rules for a scrape job named lossd. The chart fills in its own job and namespace.
groups:
  - name: lossd
    rules:
      - alert: LossdNoServer
        expr: absent(lossd_build_info{job="lossd"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No server of {{ $labels.job }} answers Prometheus.
          description: Look at the pods' events and last logs, and at networkPolicy.scrapers.
      - alert: LossdServerDown
        expr: up{job="lossd"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The server at {{ $labels.instance }} does not answer Prometheus.
          description: Read its last log. A fatal CUDA error ends the process, and if that repeats, suspect the GPU.
      - alert: LossdCallsFail
        expr: >-
          sum without (loss, status)
          (rate(lossd_calls_total{job="lossd", status=~"INTERNAL|UNKNOWN|DATA_LOSS|DEADLINE_EXCEEDED"}[5m]))
          / sum without (loss, status) (rate(lossd_calls_total{job="lossd"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the calls to {{ $labels.instance }} time out or fail inside it.
          description: Read its log, which gives each failed call's id and cause.
      - alert: LossdCallsRefused
        expr: sum without (loss) (rate(lossd_calls_total{job="lossd", status="RESOURCE_EXHAUSTED"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The server at {{ $labels.instance }} keeps refusing calls for lack of room.
          description: Its log names the budget or quota. Raise that, or add servers.
      - alert: LossdCallsQueue
        expr: histogram_quantile(0.9, rate(lossd_queue_seconds_bucket{job="lossd"}[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the calls to {{ $labels.instance }} wait over a second to be admitted.
          description: Add servers if the GEMM rate is at the card's limit, and otherwise raise --call_memory.
      - alert: LossdResidentMemoryLow
        expr: >-
          lossd_memory_bytes{job="lossd", use="resident"}
          / lossd_memory_limit_bytes{job="lossd", use="resident"} > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Heads and accumulators fill over 90% of their memory on {{ $labels.instance }}.
          description: List the heads with lossd heads. Drop old ones, shorten --lease, or set quotas.
      - alert: LossdNonFiniteLoss
        expr: increase(lossd_non_finite_results_total{job="lossd"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.loss }} loss on {{ $labels.instance }} was NaN or inf.
          description: Look at the trainer, which has probably diverged.
      - alert: LossdTeacherHasNoWorker
        expr: lossd_teacher_workers{job="lossd"} == 0 and lossd_teacher_queued_tokens{job="lossd"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Work waits on {{ $labels.instance }} for {{ $labels.teacher }}, which has no worker.
          description: Read the workers' logs. The teacher's calls fail after --teacher_timeout.
      - alert: LossdTeachersSlow
        expr: histogram_quantile(0.9, rate(lossd_teacher_wait_seconds_bucket{job="lossd"}[5m])) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the waits for a teacher on {{ $labels.instance }} take over 2.5 seconds.
          description: Look at the queued tokens. Add workers, or have trainers call the teacher earlier.
      - alert: LossdUnauthenticatedCalls
        expr: rate(lossd_unauthenticated_total{job="lossd"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The server at {{ $labels.instance }} keeps getting missing or wrong tokens.
          description: Look for a rotation that is half done, or for a stranger.
