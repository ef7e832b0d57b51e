"""The catalogue of built-in signals, actions and causes."""

RUN_SIGNALS: dict[str, str] = {
    "step": "Steps judged so far, from 0. A rollback never turns it back.",
    "loss": "Training loss of this step.",
    "val_loss": "Validation loss, on the steps where it is given to `guard.log`.",
    "grad_norm": "Norm of all gradients, unscaled and before clipping.",
    "lr": "Learning rate of this step.",
    "nonfinite": "1 if the loss or a gradient is NaN or Inf, else 0.",
    "corrupt_state": "1 if weights or optimizer state hold impossible values, else 0.",
    "step_seconds": "Wall time of this step.",
    "tokens": "Tokens, as counted through `guard.observe`.",
    "tokens_per_second": "Throughput of this step.",
    "mfu": "Model FLOPs utilisation, from 0 to 1.",
    "memory_bytes": "Device memory in use.",
    "guard_seconds": "Wall time that the guard itself took.",
    "overflow": "1 if any tensor's `overflow_ratio` is above 1, else 0.",
    "fp8_layers": "Layers that ran in FP8 this step.",
    "bf16_layers": "Layers that the guard keeps out of FP8.",
    "bf16_age": "Steps since the last switch to BF16, if the loss was healthy before it.",
    "snapshot_age": "Steps since the newest trusted snapshot.",
    "fp8_inactive": "1 if FP8 is expected but no layer runs in it, else 0.",
    "hooks_silent": "1 if the guard's hooks have stopped firing, else 0.",
    "recomputed_outside_fp8": "1 if a layer runs in FP8 but is recomputed outside it, else 0.",
    "scales_reset": "1 if the FP8 scales went back to their initial values, else 0.",
    "scales_stale": "1 if weights were just loaded without the FP8 scales that belong to them, else 0.",
    "scales_frozen": "1 if FP8 layers ran but their scales were not updated, else 0.",
    "stale_scale": "Given only with `cause`: 1 if a delayed scale did not fit its tensor, else 0.",
    "adam_rms": "Root mean square of gradient over the root of Adam's second moment.",
    "precision_gap": "Difference between the FP8 and the BF16 loss on one batch.",
    "gpu_temperature": "Highest core temperature of the run's GPUs, in degrees Celsius.",
    "gpu_power_fraction": "Highest power draw, as a share of the limit.",
    "gpu_memory_fraction": "Highest share of memory in use.",
    "gpu_utilization": "Lowest share of time in which a kernel ran.",
    "gpu_throttled": "1 under thermal throttling, hardware slowdown or the power brake, else 0.",
    "gpu_ecc_errors": "Uncorrected memory errors since the daemon first saw this trainer process.",
    "gpu_xid_errors": "XID errors since the daemon first saw this trainer process.",
    "gpu_remap_pending": "1 if a memory row waits for a GPU reset, else 0.",
    "gpu_remap_failed": "1 if a memory row could not be remapped, else 0.",
    "gpu_lost": "1 if a GPU has fallen off the bus, else 0.",
}

TENSOR_SIGNALS: dict[str, str] = {
    "amax": "Largest absolute value.",
    "scale": "The scale that the cast used.",
    "overflow_ratio": "amax x the scale used / the format's maximum. Above 1, the cast saturated.",
    "next_overflow_ratio": "`overflow_ratio` with the scale that the next cast will use.",
    "range_bits": "log2(amax x the scale used / the format's smallest positive value).",
    "next_range_bits": "`range_bits` with the scale that the next cast will use.",
    "overflow_fraction": "Share of the elements that saturate.",
    "underflow_fraction": "Share of the non-zero elements that round to zero.",
    "quantization_error": "Relative error that the cast adds.",
    "kurtosis": "Kurtosis of the elements. Outliers raise it.",
    "format_bits": "Bits an element: 8, or 4 under NVFP4.",
    "block_size": "Elements that share a scale; Inf if the whole tensor does.",
    "history_max": "Largest amax in the stored history; Inf if it holds one.",
    "scale_mismatch": "1 if the scale differs between ranks that must share it, else 0.",
    "nonfinite_scale": "1 if the scale is NaN or Inf, else 0.",
}

# Measured on a few layers a step, in rotation, and missing on the others.
SAMPLED_SIGNALS = frozenset(
    {"overflow_fraction", "underflow_fraction", "quantization_error", "kurtosis", "history_max"}
    | {"format_bits", "block_size"}
)

ACTIONS = ("alert", "skip", "rescale", "bf16", "fp8", "rollback", "lr", "checkpoint", "stop")
CAUSES = ("transient", "precision", "weights", "data", "unknown")
TENSOR_KINDS = ("input", "weight", "grad_output")


def is_built_in(name: str) -> bool:
    return name in RUN_SIGNALS or name in TENSOR_SIGNALS
