# promtool test rules tests/dashboards/alerts.test.yml
# Each check lists every alert that is firing, so an alert that fires wrongly fails it too.
rule_files:
  - ../../dashboards/deploy/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - name: a run that died or was stopped alerts, unless it was restarted at once or ended long ago
    interval: 1m
    input_series:
      - {series: 'fp8guard_run_status{run="a", status="dead"}', values: 0 0 1x8}
      - {series: 'fp8guard_last_step_timestamp_seconds{run="a"}', values: 60x10}
      - {series: 'fp8guard_run_status{run="restarted", status="dead"}', values: 0 0 1 0x7}
      - {series: 'fp8guard_run_status{run="old", status="dead"}', values: 1x10}
      - {series: 'fp8guard_last_step_timestamp_seconds{run="old"}', values: -30000x10}
      - {series: 'fp8guard_run_status{run="b", status="stopped"}', values: 0x4 1x5}
      - {series: 'fp8guard_run_status{run="older", status="stopped"}', values: 1x10}
      - {series: 'fp8guard_last_step_timestamp_seconds{run="older"}', values: -30000x10}
      - {series: 'fp8guard_run_status{run="c", status="finished"}', values: 1x10}
    promql_expr_test:
      - expr: &firing count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="Fp8guardRunDead", run="a", status="dead"}', value: 1}
          - {labels: '{alertname="Fp8guardRunStopped", run="b", status="stopped"}', value: 1}

  - name: a death outlasts its daemon, until that very run is reported again
    interval: 1m
    input_series:
      - {series: 'fp8guard_run_status{instance="i", run="a", status="dead"}', values: 0 1 stale}
      - {series: 'fp8guard_run_heartbeat_timestamp_seconds{instance="i", run="a", id="1"}', values: 0 50 stale}
      - {series: 'fp8guard_run_heartbeat_timestamp_seconds{instance="j", run="a", id="other"}', values: 0+60x30}
      - {series: 'fp8guard_run_status{instance="i", run="moved", status="dead"}', values: 0 1 stale}
      - {series: 'fp8guard_run_heartbeat_timestamp_seconds{instance="i", run="moved", id="2"}', values: 0 50 stale}
      - {series: 'fp8guard_run_heartbeat_timestamp_seconds{instance="j", run="renamed", id="2"}', values: _ _ 120 180 stale}
      - {series: 'fp8guard_run_status{instance="i", run="b", status="stopped"}', values: 0 1 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: &ended
          - {labels: '{alertname="Fp8guardRunDead", instance="i", run="a", status="dead"}', value: 1}
          - {labels: '{alertname="Fp8guardRunStopped", instance="i", run="b", status="stopped"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples: *ended
      - expr: *firing
        eval_time: 7h
        exp_samples: []

  - name: a lost node alerts although another run has the same name
    interval: 1m
    input_series:
      - {series: 'fp8guard_run_status{instance="i", run="a", status="healthy"}', values: 1 1 stale}
      - {series: 'fp8guard_run_heartbeat_timestamp_seconds{instance="i", run="a", id="1"}', values: 0 60 stale}
      - {series: 'fp8guard_run_heartbeat_timestamp_seconds{instance="j", run="a", id="other"}', values: 0+60x30}
      - {series: 'fp8guard_run_readable{instance="j", run="a"}', values: 1x30}
      - {series: 'fp8guard_run_status{instance="i", run="moved", status="healthy"}', values: 1 1 stale}
      - {series: 'fp8guard_run_heartbeat_timestamp_seconds{instance="i", run="moved", id="2"}', values: 0 60 stale}
      - {series: 'fp8guard_run_heartbeat_timestamp_seconds{instance="j", run="moved", id="2"}', values: _ _ 60x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="Fp8guardRunUnwatched", instance="i", run="a"}', value: 1}

  - name: a long stall or incident alerts, and a short one does not
    interval: 1m
    input_series:
      - {series: 'fp8guard_run_status{run="a", status="stalled"}', values: 1x40}
      - {series: 'fp8guard_run_status{run="b", status="incident"}', values: 1x40}
      - {series: 'fp8guard_run_status{run="evaluating", status="stalled"}', values: 1x3 0x36}
      - {series: 'fp8guard_run_status{run="mended", status="incident"}', values: 1x9 0x30}
      - {series: 'fp8guard_run_readable{run="a"}', values: 1x70}
      - {series: 'fp8guard_run_readable{run="b"}', values: 1x70}
      - {series: 'fp8guard_run_readable{run="evaluating"}', values: 1x70}
      - {series: 'fp8guard_run_readable{run="mended"}', values: 1x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 29m
        exp_samples:
          - {labels: '{alertname="Fp8guardRunStalled", run="a", status="stalled"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="Fp8guardRunStalled", run="a", status="stalled"}', value: 1}
          - {labels: '{alertname="Fp8guardIncidentUnresolved", run="b", status="incident"}', value: 1}

  - name: a loss that stayed high alerts as that, and a cut of the rate does not alert
    interval: 1m
    input_series:
      - {series: 'fp8guard_run_status{run="a", status="incident"}', values: 1x40}
      - {series: 'fp8guard_run_readable{run="a"}', values: 1x40}
      - {series: 'fp8guard_open_incidents{run="a"}', values: 0x40}
      - {series: 'fp8guard_run_concerns{run="a", kind="loss-raised"}', values: 1x40}
      - {series: 'fp8guard_run_concerns{run="a", kind="rate-cut"}', values: 1x40}
      - {series: 'fp8guard_run_concerns{run="ended", kind="loss-raised"}', values: 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="Fp8guardRunNeedsLook", run="a", kind="loss-raised"}', value: 1}

  - name: a loss that stays NaN or Inf alerts in a live run
    interval: 1m
    input_series:
      - {series: 'fp8guard_loss{run="nan"}', values: 2 NaN NaN NaN NaN}
      - {series: 'fp8guard_loss{run="inf"}', values: 2 Inf Inf Inf Inf}
      - {series: 'fp8guard_loss{run="once"}', values: 2 2 2 NaN 2}
      - {series: 'fp8guard_loss{run="ended"}', values: NaN NaN NaN NaN NaN}
      - {series: 'fp8guard_run_status{run="nan", status="healthy"}', values: 1x70}
      - {series: 'fp8guard_run_status{run="inf", status="healthy"}', values: 1x70}
      - {series: 'fp8guard_run_status{run="once", status="healthy"}', values: 1x70}
      - {series: 'fp8guard_run_status{run="ended", status="healthy"}', values: 0x70}
      - {series: 'fp8guard_run_readable{run="nan"}', values: 1x70}
      - {series: 'fp8guard_run_readable{run="inf"}', values: 1x70}
      - {series: 'fp8guard_run_readable{run="once"}', values: 1x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="Fp8guardLossNotFinite", run="nan"}', value: 1}
          - {labels: '{alertname="Fp8guardLossNotFinite", run="inf"}', value: 1}

  - name: the third rollback alerts
    interval: 1m
    input_series:
      - {series: 'fp8guard_actions_total{run="a", action="rollback"}', values: 0x30 1x4 2x4 3x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples: []
      - expr: *firing
        eval_time: 42m
        exp_samples:
          - {labels: '{alertname="Fp8guardRepeatedRollbacks", run="a", action="rollback"}', value: 1}
      - expr: *firing
        eval_time: 75m
        exp_samples: []

  - name: skipping a tenth of the steps alerts, and a hundredth does not
    interval: 1m
    input_series:
      - {series: 'fp8guard_actions_total{run="a", action="skip"}', values: 0+10x30}
      - {series: 'fp8guard_actions_total{run="b", action="skip"}', values: 0+1x30}
      - {series: 'fp8guard_steps_total{run="a"}', values: 0+100x30}
      - {series: 'fp8guard_steps_total{run="b"}', values: 0+100x30}
      - {series: 'fp8guard_run_status{run="a", status="healthy"}', values: 1x70}
      - {series: 'fp8guard_run_status{run="b", status="healthy"}', values: 1x70}
      - {series: 'fp8guard_run_readable{run="a"}', values: 1x70}
      - {series: 'fp8guard_run_readable{run="b"}', values: 1x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="Fp8guardManySkippedSteps", run="a"}', value: 1}
    alert_rule_test:
      - alertname: Fp8guardManySkippedSteps
        eval_time: 20m
        exp_alerts:
          - exp_labels: {run: a, severity: warning}
            exp_annotations:
              summary: Run a is dropping many updates.
              description: 10% of its recent steps were skipped.
              runbook: docs/runbook.md#fp8guardmanyskippedsteps

  - name: a transient fault alerts for an hour, and other causes do not
    interval: 1m
    input_series:
      - {series: 'fp8guard_incident_start_timestamp_seconds{run="a", cause="transient"}', values: _ _ 100x70}
      - {series: 'fp8guard_incident_start_timestamp_seconds{run="b", cause="data"}', values: 100x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="Fp8guardTransientFault", run="a"}', value: 1}
      - expr: *firing
        eval_time: 63m
        exp_samples: []

  - name: many layers in BF16 and a wide precision gap alert when they last
    interval: 1m
    input_series:
      - {series: 'fp8guard_layers{run="a", precision="bf16"}', values: 4x40}
      - {series: 'fp8guard_layers{run="a", precision="fp8"}', values: 6x40}
      - {series: 'fp8guard_layers{run="b", precision="bf16"}', values: 1x40}
      - {series: 'fp8guard_layers{run="b", precision="fp8"}', values: 9x40}
      - {series: 'fp8guard_layers{run="ended", precision="bf16"}', values: 9x40}
      - {series: 'fp8guard_layers{run="ended", precision="fp8"}', values: 1x40}
      - {series: 'fp8guard_signal{run="a", signal="precision_gap"}', values: 0.001x40}
      - {series: 'fp8guard_signal{run="b", signal="precision_gap"}', values: -0.05x40}
      - {series: 'fp8guard_signal{run="ended", signal="precision_gap"}', values: 0.5x40}
      - {series: 'fp8guard_run_status{run="a", status="healthy"}', values: 1x70}
      - {series: 'fp8guard_run_status{run="b", status="healthy"}', values: 1x70}
      - {series: 'fp8guard_run_status{run="ended", status="healthy"}', values: 0x70}
      - {series: 'fp8guard_run_readable{run="a"}', values: 1x70}
      - {series: 'fp8guard_run_readable{run="b"}', values: 1x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 29m
        exp_samples: []
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="Fp8guardManyLayersInBf16", run="a"}', value: 1}
          - {labels: '{alertname="Fp8guardPrecisionGap", run="b", signal="precision_gap"}', value: 1}

  - name: a blind guard alerts in a live run
    interval: 1m
    input_series:
      - {series: 'fp8guard_signal{run="a", signal="fp8_inactive"}', values: 1x10}
      - {series: 'fp8guard_signal{run="a", signal="hooks_silent"}', values: 1 0x9}
      - {series: 'fp8guard_signal{run="a", signal="overflow"}', values: 1x10}
      - {series: 'fp8guard_signal{run="ended", signal="hooks_silent"}', values: 1x10}
      - {series: 'fp8guard_run_status{run="a", status="healthy"}', values: 1x70}
      - {series: 'fp8guard_run_status{run="ended", status="healthy"}', values: 0x70}
      - {series: 'fp8guard_run_readable{run="a"}', values: 1x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="Fp8guardBlind", run="a", signal="fp8_inactive"}', value: 1}

  - name: a run that vanishes alerts, unless it had finished or another daemon has it
    interval: 1m
    input_series:
      - {series: 'fp8guard_run_status{instance="i", run="a", status="healthy"}', values: 1 1 stale}
      - {series: 'fp8guard_run_status{instance="i", run="finished", status="healthy"}', values: 1 0 stale}
      - {series: 'fp8guard_run_status{instance="i", run="moved", status="healthy"}', values: 1 1 stale}
      - {series: 'fp8guard_run_readable{instance="i", run="a"}', values: 1 1 stale}
      - {series: 'fp8guard_run_readable{instance="i", run="finished"}', values: 1 1 stale}
      - {series: 'fp8guard_run_readable{instance="i", run="moved"}', values: 1 1 stale}
      - {series: 'fp8guard_run_readable{instance="j", run="moved"}', values: _ _ 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="Fp8guardRunUnwatched", instance="i", run="a"}', value: 1}

  - name: an unreadable run and a sink that keeps failing alert
    interval: 1m
    input_series:
      - {series: 'fp8guard_run_readable{run="a"}', values: 0x20}
      - {series: 'fp8guard_notification_failures_total{instance="i", sink="webhook"}', values: 0+1x20}
      - {series: 'fp8guard_notification_failures_total{instance="i", sink="grafana"}', values: 0 3x19}
      - {series: 'fp8guard_notifications_refused{instance="j", sink="webhook"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="Fp8guardRunUnreadable", run="a"}', value: 1}
          - {labels: '{alertname="Fp8guardNotificationsFailing", instance="i", sink="webhook"}', value: 1}
          - {labels: '{alertname="Fp8guardNotificationsFailing", instance="j", sink="webhook"}', value: 1}

  - name: GPU faults alert by their weight, and a job's own faults and corrected errors do not
    interval: 1m
    input_series:
      - {series: 'fp8guard_gpu_lost{host="h", gpu="0"}', values: 0x4 1x5}
      - {series: 'fp8guard_gpu_ecc_errors_total{host="h", gpu="1", kind="uncorrected"}', values: 0x4 1x5}
      - {series: 'fp8guard_gpu_xid_timestamp_seconds{host="h", gpu="2", xid="94", class="other"}', values: _x5 300x30}
      - {series: 'fp8guard_gpu_xid_timestamp_seconds{host="h", gpu="2", xid="48", class="fatal"}', values: _x5 300x30}
      - {series: 'fp8guard_gpu_xid_timestamp_seconds{host="h", gpu="2", xid="13", class="application"}', values: 0x30}
      - {series: 'fp8guard_gpu_recovery_action{host="h", gpu="6"}', values: 1x10}
      - {series: 'fp8guard_gpu_recovery_action{host="h", gpu="5"}', values: 0x10}
      - {series: 'fp8guard_gpu_row_remap_pending{host="h", gpu="3"}', values: 0x4 1x5}
      - {series: 'fp8guard_gpu_row_remap_failed{host="h", gpu="4"}', values: 0x4 1x5}
      - {series: 'fp8guard_gpu_ecc_errors_total{host="h", gpu="5", kind="uncorrected"}', values: 7x10}
      - {series: 'fp8guard_gpu_ecc_errors_total{host="h", gpu="7", kind="corrected"}', values: 0+1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="Fp8guardGpuLost", host="h", gpu="0"}', value: 1}
          - {labels: '{alertname="Fp8guardGpuUncorrectedEcc", host="h", gpu="1", kind="uncorrected"}', value: 1}
          - {labels: '{alertname="Fp8guardGpuXid", host="h", gpu="2", xid="94", class="other"}', value: 1}
          - {labels: '{alertname="Fp8guardGpuFatalXid", host="h", gpu="2", xid="48", class="fatal"}', value: 1}
          - {labels: '{alertname="Fp8guardGpuNeedsReset", host="h", gpu="5"}', value: 1}
          - {labels: '{alertname="Fp8guardGpuNeedsReset", host="h", gpu="6"}', value: 1}
          - {labels: '{alertname="Fp8guardGpuRowRemap", host="h", gpu="3"}', value: 1}
          - {labels: '{alertname="Fp8guardGpuRowRemap", host="h", gpu="4"}', value: 1}
      - expr: *firing
        eval_time: 25m
        exp_samples: []

  - name: throttling alerts even if it flickers, and the power cap does not
    interval: 1m
    input_series:
      - {series: 'fp8guard_gpu_throttled{host="h", gpu="0", reason="thermal"}', values: 1 0 1 0 1 0 1 0 1 0 1 0 1}
      - {series: 'fp8guard_gpu_throttled{host="h", gpu="1", reason="power_cap"}', values: 1x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="Fp8guardGpuThrottled", host="h", gpu="0", reason="thermal"}', value: 1}
