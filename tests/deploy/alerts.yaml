# For `promtool test rules`. Each alert is quiet at first, and then fires for the server "bad" alone.
rule_files: [../../deploy/helm/lossd/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: the last server goes away
    interval: 1m
    input_series:
      - series: lossd_build_info{job="lossd", instance="bad"}
        values: 1+0x5 stale
    promql_expr_test:
      - expr: &LossdNoServer count by (job) (ALERTS{alertname="LossdNoServer", alertstate="firing"})
        eval_time: 9m
      - expr: *LossdNoServer
        eval_time: 12m
        exp_samples: [{labels: '{job="lossd"}', value: 1}]

  - name: one server stops answering
    interval: 1m
    input_series:
      - series: up{job="lossd", instance="bad"}
        values: 1 0+0x30
      - series: up{job="lossd", instance="good"}
        values: 1 0 0 1+0x30
    promql_expr_test:
      - expr: &LossdServerDown count by (instance) (ALERTS{alertname="LossdServerDown", alertstate="firing"})
        eval_time: 4m
      - expr: *LossdServerDown
        eval_time: 7m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: calls fail, which mistakes of the callers do not count as
    interval: 1m
    input_series:
      - series: lossd_calls_total{job="lossd", instance="bad", loss="jsd", status="OK"}
        values: 0+90x30
      - series: lossd_calls_total{job="lossd", instance="bad", loss="jsd", status="INTERNAL"}
        values: 0+10x30
      - series: lossd_calls_total{job="lossd", instance="good", loss="jsd", status="OK"}
        values: 0+90x30
      - series: lossd_calls_total{job="lossd", instance="good", loss="jsd", status="INTERNAL"}
        values: 0+1x30
      - series: lossd_calls_total{job="lossd", instance="good", loss="jsd", status="INVALID_ARGUMENT"}
        values: 0+50x30
    promql_expr_test:
      - expr: &LossdCallsFail count by (instance) (ALERTS{alertname="LossdCallsFail", alertstate="firing"})
        eval_time: 8m
      - expr: *LossdCallsFail
        eval_time: 15m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: refusals go on, and are not one burst
    interval: 1m
    input_series:
      - series: lossd_calls_total{job="lossd", instance="bad", loss="jsd", status="RESOURCE_EXHAUSTED"}
        values: 0+1x30
      - series: lossd_calls_total{job="lossd", instance="good", loss="jsd", status="RESOURCE_EXHAUSTED"}
        values: 0 500+0x30
    promql_expr_test:
      - expr: &LossdCallsRefused count by (instance) (ALERTS{alertname="LossdCallsRefused", alertstate="firing"})
        eval_time: 10m
      - expr: *LossdCallsRefused
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: a fifth of the calls wait
    interval: 1m
    input_series:
      - series: lossd_queue_seconds_bucket{job="lossd", instance="bad", le="1"}
        values: 0+80x30
      - series: lossd_queue_seconds_bucket{job="lossd", instance="bad", le="10"}
        values: 0+100x30
      - series: lossd_queue_seconds_bucket{job="lossd", instance="bad", le="+Inf"}
        values: 0+100x30
      - series: lossd_queue_seconds_bucket{job="lossd", instance="good", le="1"}
        values: 0+95x30
      - series: lossd_queue_seconds_bucket{job="lossd", instance="good", le="10"}
        values: 0+100x30
      - series: lossd_queue_seconds_bucket{job="lossd", instance="good", le="+Inf"}
        values: 0+100x30
    promql_expr_test:
      - expr: &LossdCallsQueue count by (instance) (ALERTS{alertname="LossdCallsQueue", alertstate="firing"})
        eval_time: 10m
      - expr: *LossdCallsQueue
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: heads fill their memory, as the workspace always does
    interval: 1m
    input_series:
      - series: lossd_memory_bytes{job="lossd", instance="bad", use="resident"}
        values: 95+0x30
      - series: lossd_memory_limit_bytes{job="lossd", instance="bad", use="resident"}
        values: 100+0x30
      - series: lossd_memory_bytes{job="lossd", instance="good", use="workspace"}
        values: 100+0x30
      - series: lossd_memory_limit_bytes{job="lossd", instance="good", use="workspace"}
        values: 100+0x30
    promql_expr_test:
      - expr: &LossdResidentMemoryLow count by (instance) (ALERTS{alertname="LossdResidentMemoryLow", alertstate="firing"})
        eval_time: 10m
      - expr: *LossdResidentMemoryLow
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: one loss is NaN
    interval: 1m
    input_series:
      - series: lossd_non_finite_results_total{job="lossd", instance="bad", loss="jsd"}
        values: 0+0x5 1+0x20
      - series: lossd_non_finite_results_total{job="lossd", instance="good", loss="jsd"}
        values: 3+0x30
    promql_expr_test:
      - expr: &LossdNonFiniteLoss count by (instance) (ALERTS{alertname="LossdNonFiniteLoss", alertstate="firing"})
        eval_time: 4m
      - expr: *LossdNonFiniteLoss
        eval_time: 7m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: a teacher has no worker, and is wanted
    interval: 1m
    input_series:
      - series: lossd_teacher_workers{job="lossd", instance="bad", teacher="t"}
        values: 1+0x5 0+0x5
      - series: lossd_teacher_queued_tokens{job="lossd", instance="bad", teacher="t"}
        values: 9+0x10
      - series: lossd_teacher_workers{job="lossd", instance="good", teacher="t"}
        values: 0+0x10
      - series: lossd_teacher_queued_tokens{job="lossd", instance="good", teacher="t"}
        values: 0+0x10
    promql_expr_test:
      - expr: &LossdTeacherHasNoWorker count by (instance) (ALERTS{alertname="LossdTeacherHasNoWorker", alertstate="firing"})
        eval_time: 5m
      - expr: *LossdTeacherHasNoWorker
        eval_time: 8m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: a fifth of the waits for a teacher are long
    interval: 1m
    input_series:
      - series: lossd_teacher_wait_seconds_bucket{job="lossd", instance="bad", le="2.5"}
        values: 0+80x30
      - series: lossd_teacher_wait_seconds_bucket{job="lossd", instance="bad", le="10"}
        values: 0+100x30
      - series: lossd_teacher_wait_seconds_bucket{job="lossd", instance="bad", le="+Inf"}
        values: 0+100x30
      - series: lossd_teacher_wait_seconds_bucket{job="lossd", instance="good", le="2.5"}
        values: 0+95x30
      - series: lossd_teacher_wait_seconds_bucket{job="lossd", instance="good", le="10"}
        values: 0+100x30
      - series: lossd_teacher_wait_seconds_bucket{job="lossd", instance="good", le="+Inf"}
        values: 0+100x30
    promql_expr_test:
      - expr: &LossdTeachersSlow count by (instance) (ALERTS{alertname="LossdTeachersSlow", alertstate="firing"})
        eval_time: 10m
      - expr: *LossdTeachersSlow
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: wrong tokens go on, and are not one slip
    interval: 1m
    input_series:
      - series: lossd_unauthenticated_total{job="lossd", instance="bad"}
        values: 0+1x30
      - series: lossd_unauthenticated_total{job="lossd", instance="good"}
        values: 0 5+0x30
    promql_expr_test:
      - expr: &LossdUnauthenticatedCalls count by (instance) (ALERTS{alertname="LossdUnauthenticatedCalls", alertstate="firing"})
        eval_time: 8m
      - expr: *LossdUnauthenticatedCalls
        eval_time: 15m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
