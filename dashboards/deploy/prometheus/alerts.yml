# critical: training has halted or is wasting its GPUs now. warning: it can wait for the morning.
# An incident that the guard mends by itself raises no alert.
#
# A daemon keeps exporting a run that has ended, with its last readings. So rules on readings also ask
# for a run that is taking steps, and a run's end stops alerting six hours after its last step.
#
# The daemon that attach() starts is gone soon after its trainer, so three rules ask for the last status seen.
# Their final clause leaves out a daemon that has gone if another one reports that run, or has had later news.
groups:
  - name: fp8guard-runs
    rules:
      - alert: Fp8guardRunDead
        expr: |
          last_over_time(fp8guard_run_status{status="dead"}[6h]) == 1
          unless on (job, instance, run)
            time() - last_over_time(fp8guard_last_step_timestamp_seconds[6h]) > 6 * 3600
          unless on (job, instance, run) (
            (
              topk by (job, instance, run) (1, last_over_time(fp8guard_run_heartbeat_timestamp_seconds[6h]))
              unless fp8guard_run_heartbeat_timestamp_seconds
            ) < on (id) group_left max by (id) (
              fp8guard_run_heartbeat_timestamp_seconds + 1
              or last_over_time(fp8guard_run_heartbeat_timestamp_seconds[6h])
            )
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} has died.
          description: The trainer crashed or was killed, and has not been restarted.
          runbook: docs/runbook.md#fp8guardrundead

      - alert: Fp8guardRunStopped
        expr: |
          last_over_time(fp8guard_run_status{status="stopped"}[6h]) == 1
          unless on (job, instance, run)
            time() - last_over_time(fp8guard_last_step_timestamp_seconds[6h]) > 6 * 3600
          unless on (job, instance, run) (
            (
              topk by (job, instance, run) (1, last_over_time(fp8guard_run_heartbeat_timestamp_seconds[6h]))
              unless fp8guard_run_heartbeat_timestamp_seconds
            ) < on (id) group_left max by (id) (
              fp8guard_run_heartbeat_timestamp_seconds + 1
              or last_over_time(fp8guard_run_heartbeat_timestamp_seconds[6h])
            )
          )
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} was stopped.
          description: A rule ran out of remedies, an operator asked for it, or SIGTERM ended it.
          runbook: docs/runbook.md#fp8guardrunstopped

      - alert: Fp8guardRunStalled
        expr: fp8guard_run_status{status="stalled"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} has stalled.
          description: The trainer is alive but has taken no step for over five minutes.
          runbook: docs/runbook.md#fp8guardrunstalled

      - alert: Fp8guardLossNotFinite
        # Only NaN and Inf leave something when taken from themselves.
        expr: |
          fp8guard_loss - fp8guard_loss != 0
          and on (job, instance, run) fp8guard_run_status{status=~"healthy|incident"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The loss of run {{ $labels.run }} is not finite.
          description: It has been NaN or Inf for two minutes, and nothing has mended it.
          runbook: docs/runbook.md#fp8guardlossnotfinite

      - alert: Fp8guardIncidentUnresolved
        expr: fp8guard_run_status{status="incident"} == 1 unless on (job, instance, run) fp8guard_open_incidents == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has been in an incident for 30 minutes.
          description: Rules keep firing.
          runbook: docs/runbook.md#fp8guardincidentunresolved

      - alert: Fp8guardRunNeedsLook
        # The other kinds have alerts of their own, and a cut of the rate is a remedy.
        expr: |
          fp8guard_run_concerns{kind=~"loss-raised|alert|gpu|rules-invalid"} > 0
          and on (job, instance, run) fp8guard_run_status{status=~"healthy|incident"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} needs a look ({{ $labels.kind }}).
          description: Something stands that the guard has not mended. `fp8guard status` says what.
          runbook: docs/runbook.md#fp8guardrunneedslook

      - alert: Fp8guardRepeatedRollbacks
        # increase() extrapolates, so it returns no whole numbers.
        expr: increase(fp8guard_actions_total{action="rollback"}[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} keeps rolling back.
          description: It has rolled back three times or more in 30 minutes.
          runbook: docs/runbook.md#fp8guardrepeatedrollbacks

      - alert: Fp8guardManySkippedSteps
        expr: |
          rate(fp8guard_actions_total{action="skip"}[15m])
          / ignoring (action) rate(fp8guard_steps_total[15m]) > 0.05
          and on (job, instance, run) fp8guard_run_status{status=~"healthy|incident"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} is dropping many updates.
          description: "{{ $value | humanizePercentage }} of its recent steps were skipped."
          runbook: docs/runbook.md#fp8guardmanyskippedsteps

      - alert: Fp8guardTransientFault
        expr: |
          max by (job, instance, run) (fp8guard_incident_start_timestamp_seconds{cause="transient"})
          > time() - 3600
        labels: {severity: warning}
        annotations:
          summary: A step of run {{ $labels.run }} failed, then came out healthy when rerun.
          description: The same computation gave two results, which points to the hardware.
          runbook: docs/runbook.md#fp8guardtransientfault

      - alert: Fp8guardManyLayersInBf16
        expr: |
          fp8guard_layers{precision="bf16"}
          / ignoring (precision) sum without (precision) (fp8guard_layers) > 0.25
          and on (job, instance, run) fp8guard_run_status{status=~"healthy|incident"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Much of run {{ $labels.run }} has left FP8.
          description: "{{ $value | humanizePercentage }} of its layers run in BF16."
          runbook: docs/runbook.md#fp8guardmanylayersinbf16

      - alert: Fp8guardPrecisionGap
        expr: |
          abs(fp8guard_signal{signal="precision_gap"}) > 0.02
          and on (job, instance, run) fp8guard_run_status{status=~"healthy|incident"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: FP8 and BF16 disagree in run {{ $labels.run }}.
          description: One batch's loss differs between them by {{ $value | humanizePercentage }}.
          runbook: docs/runbook.md#fp8guardprecisiongap

  - name: fp8guard-monitoring
    rules:
      - alert: Fp8guardBlind
        expr: |
          fp8guard_signal{signal=~"fp8_inactive|hooks_silent|recomputed_outside_fp8|scales_frozen"} == 1
          and on (job, instance, run) fp8guard_run_status{status=~"healthy|incident"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The guard cannot see FP8 at work in run {{ $labels.run }}.
          description: The check {{ $labels.signal }} has failed for five minutes.
          runbook: docs/runbook.md#fp8guardblind

      - alert: Fp8guardRunUnwatched
        # Not `up == 0`: a daemon that attach() started rightly ends with its run.
        # A daemon that cannot read a run knows its name, but not its id.
        expr: |
          max by (job, instance, run) (
            last_over_time(fp8guard_run_status{status=~"healthy|incident|stalled"}[6h])
          ) == 1
          unless on (job, instance, run) fp8guard_run_readable
          unless on (run) (
            fp8guard_run_readable unless on (job, instance, run) fp8guard_run_heartbeat_timestamp_seconds
          )
          unless on (job, instance, run) (
            (
              topk by (job, instance, run) (1, last_over_time(fp8guard_run_heartbeat_timestamp_seconds[6h]))
              unless fp8guard_run_heartbeat_timestamp_seconds
            ) < on (id) group_left max by (id) (
              fp8guard_run_heartbeat_timestamp_seconds + 1
              or last_over_time(fp8guard_run_heartbeat_timestamp_seconds[6h])
            )
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} was live, and is no longer reported.
          description: The daemon at {{ $labels.instance }} or its node is down, or the run directory is gone.
          runbook: docs/runbook.md#fp8guardrununwatched

      - alert: Fp8guardRunUnreadable
        expr: fp8guard_run_readable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon cannot read run {{ $labels.run }}.
          description: Its directory is damaged or of a newer format, so no other alert can fire for it.
          runbook: docs/runbook.md#fp8guardrununreadable

      - alert: Fp8guardNotificationsFailing
        expr: increase(fp8guard_notification_failures_total[5m]) > 0 or fp8guard_notifications_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The daemon at {{ $labels.instance }} cannot deliver to {{ $labels.sink }}.
          description: It keeps the messages. Its log has the reason.
          runbook: docs/runbook.md#fp8guardnotificationsfailing

  - name: fp8guard-gpus
    rules:
      - alert: Fp8guardGpuLost
        expr: fp8guard_gpu_lost == 1
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} has failed, or fallen off the bus.
          description: Any job that uses it will hang or crash.
          runbook: docs/runbook.md#fp8guardgpulost

      - alert: Fp8guardGpuUncorrectedEcc
        expr: increase(fp8guard_gpu_ecc_errors_total{kind="uncorrected"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} had an uncorrected memory error.
          description: Data in its memory was lost.
          runbook: docs/runbook.md#fp8guardgpuuncorrectedecc

      - alert: Fp8guardGpuFatalXid
        expr: time() - fp8guard_gpu_xid_timestamp_seconds{class="fatal"} < 15 * 60
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} reported the fatal XID {{ $labels.xid }}.
          description: Its memory, a link or its firmware has failed. Move the job off the node.
          runbook: docs/runbook.md#fp8guardgpufatalxid

      - alert: Fp8guardGpuXid
        # A job's own faults, such as a bad pointer, say nothing of the GPU.
        expr: time() - fp8guard_gpu_xid_timestamp_seconds{class="other"} < 15 * 60
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} reported XID {{ $labels.xid }}.
          description: Look the code up in NVIDIA's XID catalogue.
          runbook: docs/runbook.md#fp8guardgpuxid

      - alert: Fp8guardGpuNeedsReset
        # The count of memory errors lasts until a reset, so it also shows those from before the daemon started.
        expr: |
          max by (job, instance, host, gpu, uuid) (
            fp8guard_gpu_recovery_action or fp8guard_gpu_ecc_errors_total{kind="uncorrected"}
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} needs a reset.
          description: The driver asks for it, or the GPU has had an uncorrected memory error since the last one.
          runbook: docs/runbook.md#fp8guardgpuneedsreset

      - alert: Fp8guardGpuRowRemap
        expr: fp8guard_gpu_row_remap_pending == 1 or fp8guard_gpu_row_remap_failed == 1
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} has a bad memory row.
          description: Its remapping waits for a reset, or has failed.
          runbook: docs/runbook.md#fp8guardgpurowremap

      - alert: Fp8guardGpuThrottled
        # Throttling flickers. Running at the power cap is how a busy GPU is meant to run.
        expr: avg_over_time(fp8guard_gpu_throttled{reason!="power_cap"}[5m]) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} is throttled ({{ $labels.reason }}).
          description: The slowest GPU sets the pace of its whole job.
          runbook: docs/runbook.md#fp8guardgputhrottled
