"""Every metric that the daemon exports. Names and labels are public: add to them, never change them.

A reading that does not exist is absent, never zero. Counters start at 0, except where a label comes from the
user. "Peak" is the worst over the last `PEAK_SECONDS` of steps, so that one bad step shows at any scrape.
"""

from dataclasses import dataclass

from fp8guard.incidents.concerns import KINDS
from fp8guard.rules.catalog import LARGE_OVERFLOW, SIGNALS, Signal

PEAK_SECONDS = 60.0
THROTTLE_REASONS = ("power_cap", "hardware_slowdown", "thermal", "power_brake")

# These describe the format, or are worked out from the others for the rules' sake.
_NOT_CHARTED = {
    *("next_overflow_ratio", "range_bits", "next_range_bits", "history_max"),
    *("format_bits", "block_size", "scale_mismatch", "nonfinite_scale", "fp8_attention_logit"),
}
LAYER_SIGNALS = tuple(
    name for name, signal in SIGNALS.items() if signal.scope == "tensor" and name not in _NOT_CHARTED
)
"""The tensor signals that metrics, trackers and dashboards show. A new row of the catalogue is among them."""

RUN = ("run",)
# `index` is the layer's place in the model, padded with zeros so that it sorts as text.
LAYER = (*RUN, "index", "layer")
# `tensor` is input, weight or grad_output. A layer's parts (fc1 and fc2, or experts) show as their worst.
TENSOR = (*LAYER, "tensor")
RANK = (*RUN, "rank", "host")
GPU = ("host", "gpu", "uuid")
INCIDENT = (*RUN, "incident", "step", "rule", "layer", "reason", "actions", "cause", "outcome")


@dataclass(frozen=True)
class Metric:
    name: str
    labels: tuple[str, ...]
    help: str

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


def _metrics(labels: tuple[str, ...], **helps: str) -> list[Metric]:
    return [Metric(f"fp8guard_{name}", labels, text) for name, text in helps.items()]


def _tensor_help(signal: Signal) -> str:
    if signal.name == "scale":
        return "Latest scale."
    kind = "Peak" if signal.worst == "high" else "Lowest recent"
    return f"{kind} reading{', or the latest sample' * signal.sampled}. {signal.meaning}"


_ALL = [
    *_metrics(
        (*RUN, "mode", "rules", "recipe", "host"), run_info="Always 1. Describes the run's latest process."
    ),
    *_metrics(
        (*RUN, "id"),
        run_heartbeat_timestamp_seconds="The trainer's last sign of life. A run keeps its id when it moves.",
    ),
    *_metrics(
        (*RUN, "status"),
        run_status="1 for one of healthy, incident, stalled, dead, finished and stopped; 0 for the rest.",
    ),
    *_metrics(
        RUN,
        run_readable="0 if the run directory is of a newer format or cannot be read, else 1.",
        run_needs_look="1 unless all is well, whatever the status. `fp8guard status` says why.",
        run_start_timestamp_seconds="When the run began. Its directory may hold an earlier one.",
        open_incidents="Incidents that are still going on.",
        run_problems="Damaged files and gaps in the record. `fp8guard status` names them.",
        step="The latest step.",
        last_step_timestamp_seconds="When the latest step ended.",
        loss="Training loss at the latest step.",
        loss_peak="Peak training loss. +Inf if one was not finite.",
        grad_norm="Gradient norm before clipping, at the latest step.",
        grad_norm_peak="Peak gradient norm. +Inf if one was not finite.",
        learning_rate="Learning rate that the latest step applied, after any cut by the guard.",
        scheduled_learning_rate="Learning rate that the schedule gave for that step.",
        step_duration_seconds="Mean duration of recent steps.",
        step_duration_peak_seconds="Peak duration of a step.",
        tokens_per_second="Mean throughput of recent steps.",
        mfu_ratio="Mean model FLOPs utilization of recent steps. Needs the model's FLOPs.",
        memory_bytes="Peak memory that the trainer reported.",
        overflow_step_ratio=f"Share of recent steps with an overflow ratio above {LARGE_OVERFLOW}.",
        guard_overhead_ratio="Share of recent step time spent in the guard.",
        snapshot_age_steps="Steps since the snapshot that a rollback would restore.",
        checkpoint_step="Step of the newest checkpoint that is not bad.",
        good_checkpoint_step="Step of the newest good checkpoint, the trainer's or the guard's.",
        good_checkpoint_timestamp_seconds="When that one was saved.",
        world_size="Number of ranks.",
        omitted_layers="Layers that have no series of their own, because worse ones fill the cap.",
        judges_late="1 if a healthy step is judged while the next one runs, and 0 if the guard waits for it.",
        attention_clip_on="1 while the guard clips attention heads, else 0.",
        clipped_heads_total="Attention heads scaled down, each as often as it was.",
        steps_total="Steps taken, restarts included.",
        overflow_steps_total=f"Steps in which any tensor had an overflow ratio above {LARGE_OVERFLOW}.",
        nonfinite_steps_total="Steps with a loss or gradient that was not finite.",
        loss_spikes_total="Times that the loss was raised, and six sigmas above its level.",
        tokens_total="Tokens trained on.",
        step_seconds_total="Time spent in steps.",
        guard_seconds_total="Time spent in the guard.",
        incidents_total="Incidents.",
        steps_lost_total="Steps undone by rollbacks.",
        tokens_lost_total="Tokens undone by rollbacks.",
    ),
    *_metrics((*RUN, "kind"), run_concerns=f"What still stands against the run: {', '.join(KINDS)}."),
    *_metrics(
        (*RUN, "step", "writer", "verdict", "reason"),
        checkpoint_timestamp_seconds="When each of the newest few checkpoints was saved.",
    ),
    *_metrics((*RUN, "recipe"), moved_layers="Layers in FP8 that the guard has moved to this recipe."),
    *_metrics((*RUN, "precision"), layers="Guarded layers in each precision: fp8 or bf16."),
    *_metrics(
        (*RUN, "signal"),
        signal="Latest value of a run signal without a metric of its own, such as val_loss or fp8_inactive.",
    ),
    *_metrics(
        (*RUN, "action"),
        actions_total="Actions taken, by rules and by hand.",
        observed_actions_total="Actions that observe mode would have taken.",
    ),
    *_metrics(
        (*RUN, "rule", "action"), rule_actions_total="Actions that each rule asked for, in either mode."
    ),
    *_metrics(
        INCIDENT,
        incident_start_timestamp_seconds="When each of the latest 20 incidents began.",
    ),
    *_metrics(
        (*RUN, "incident"),
        incident_end_timestamp_seconds="When the guard last acted in each of the latest 20 incidents.",
        incident_lost_steps="Steps undone in each of the latest 20 incidents.",
    ),
    *_metrics(
        LAYER,
        layer_fp8="1 while the layer runs in FP8, 0 while it runs in BF16.",
        layer_incidents_total="Incidents that named the layer.",
    ),
    *_metrics(TENSOR, **{name: _tensor_help(SIGNALS[name]) for name in LAYER_SIGNALS}),
    *_metrics(
        RANK,
        rank_loss="Latest loss of each of the 16 ranks that stand out most.",
        rank_grad_norm="Latest gradient norm of those ranks.",
        rank_step_duration_seconds="Latest step duration of those ranks.",
        rank_faulty="1 if its results have been wrong where its replicas' were right, since the job began.",
        rank_flagged="1 if a rule matched on that rank at the latest step.",
    ),
    *_metrics((*GPU, "model"), gpu_info="Always 1."),
    *_metrics((*GPU, "run", "rank"), gpu_rank_info="Always 1. Says which rank of a live run uses this GPU."),
    *_metrics(
        GPU,
        gpu_lost="1 if the GPU has fallen off the bus, or fails until it is reset.",
        gpu_recovery_action="NVML's code for what the driver asks for, such as a reset. 0 is nothing.",
        gpu_memory_used_bytes="Memory in use.",
        gpu_memory_capacity_bytes="Memory installed.",
        gpu_utilization_ratio="Share of time in which a kernel ran.",
        gpu_temperature_celsius="Core temperature.",
        gpu_power_watts="Power draw.",
        gpu_power_limit_watts="Enforced power limit.",
        gpu_energy_joules_total="Energy used since the driver was loaded.",
        gpu_row_remap_pending="1 if a memory row waits for a GPU reset to be remapped.",
        gpu_row_remap_failed="1 if a memory row could not be remapped.",
        gpu_xid_errors_total="XID errors since the daemon started.",
        gpu_last_xid="Code of the latest XID error of the most serious class so far.",
    ),
    *_metrics((*GPU, "class"), gpu_xids_total="The same errors by class: application, fatal or other."),
    *_metrics((*GPU, "xid", "class"), gpu_xid_timestamp_seconds="When each XID code was last reported."),
    *_metrics(
        (*GPU, "reason"),
        gpu_throttled=f"1 while clocks are held down for this reason: {', '.join(THROTTLE_REASONS)}.",
    ),
    *_metrics(
        (*GPU, "kind"),
        gpu_ecc_errors_total="Memory errors since the driver was loaded: corrected or uncorrected.",
        gpu_remapped_rows="Memory rows remapped, by the kind of error: corrected or uncorrected.",
    ),
    *_metrics(
        ("sink",),
        notifications_total="Messages delivered to each sink: webhook or grafana.",
        notification_failures_total="Attempts to deliver that failed.",
        notifications_refused="1 while the sink refuses messages for a reason that will not pass by itself.",
    ),
    *_metrics(("version",), daemon_info="Always 1."),
]
METRICS = {metric.name: metric for metric in _ALL}
