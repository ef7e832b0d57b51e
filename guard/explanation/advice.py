"""What to change after an incident. It goes by cause and signal, since users rename and write rules."""

import re

from fp8guard.explanation.deeds import decisive, tensors_of
from fp8guard.record import Incident
from fp8guard.record.jsonfiles import Json

_BY_CAUSE = {
    "transient": "Nothing, if it happens once. If the same rank shows up again, check its GPU for XID and "
    "ECC errors and take the node out of the job.",
    "data": "Inspect that batch for corrupt, empty or repetitive samples, and filter them out.",
    "weights": "If it returns at the same point, lower the learning rate or clip gradients harder. If one "
    "value jumped for no reason, suspect the GPU's memory.",
}
_OUTLIER = (
    "An outlier and the other values do not fit one scale. Keep the layer in BF16, or use a recipe with "
    "block scales, such as MXFP8."
)
_POISONED = (
    "One extreme batch set the scale for the steps after it. Run evaluation and warm-up passes inside "
    "guard.bf16(), shorten amax_history_len, or use current scaling."
)
_STUCK = (
    "The scale has stopped following the amax. Look for an Inf in the amax history, an enabled autocast "
    "inside a disabled one, or a deep copy of a module that had already run."
)
_DAMAGED = (
    "Check the GPU for XID and ECC errors, and any code that writes to the weights or the optimizer state."
)
_CLIPPED = (
    "The values outgrew a scale set by earlier steps. If this repeats, raise the recipe's margin, use "
    'amax_compute_algo="max" with a longer history, or use current scaling.'
)
_LOSS = "Compare the learning rate and the batches at this step with those before it."
# The first of these found in the reason decides, so the more telling ones come first.
_BY_SIGNAL = {
    "fp8_inactive": "Run the forward pass inside the FP8 autocast, or pass expect_fp8=False.",
    "hooks_silent": "Attach to the model that trains, and call its modules. A CUDA graph runs no hooks.",
    "scales_reset": "Save and load the layers' _extra_state with the weights, or use guard.resume().",
    "scales_stale": "Load the layers' _extra_state together with the weights, or use guard.resume().",
    "bf16_age": "The model has come to rely on FP8's clipping. Leave these layers out of the bf16 rules.",
    "scale_mismatch": "Give the autocast one amax reduction group for all ranks that share these layers, "
    "and load the same FP8 state on each.",
    "corrupt_state": _DAMAGED,
    "scales_frozen": _STUCK,
    "next_overflow_ratio": _STUCK,
    "nonfinite_scale": _STUCK,
    "history_max": _STUCK,
    "next_range_bits": _POISONED,
    "range_bits": _POISONED,
    "overflow_ratio": _CLIPPED,
    "overflow_fraction": _CLIPPED,
    "underflow_fraction": _OUTLIER,
    "quantization_error": _OUTLIER,
    "kurtosis": "Outliers are growing in this layer. Consider block scales or BF16 for it before they "
    "crowd out its other values.",
    "amax": "Find what makes this tensor grow. Normalising the layer's input or more weight decay can "
    "hold it.",
    "adam_rms": "Adam's second moment lags the gradients. Lower beta2, or clip the updates.",
    "precision_gap": "Use fp8guard compare against a BF16 run to see whether the gap lasts.",
    "lr": "Check the learning-rate schedule, and that a resume restored it.",
    "nonfinite": "Look for an empty or fully masked batch, and for a log, root or division near zero.",
    "grad_norm": _LOSS,
    "loss": _LOSS,
}
_DIAGNOSED = {"skip", "rescale", "bf16", "rollback"}


def advise(incident: Incident) -> str:
    """Empty if nothing is known beyond what the incident's own message says."""
    event = decisive(incident)
    if event.get("source") == "guard":
        return ""
    advice = [_BY_CAUSE.get(incident.cause or "") or _by_signal(event)]
    if incident.cause == "precision" and advice[0] not in (_CLIPPED, _POISONED, _STUCK):
        advice = [_OUTLIER]
    if incident.outcome == "stopped":
        advice.append("Mend the cause before resuming from the last checkpoint.")
    if not incident.applied and set(incident.actions) != {"alert"}:
        advice.append('To let the guard act, attach with mode="enforce".')
    elif incident.cause is None and not incident.layers and _DIAGNOSED.intersection(incident.actions):
        advice.append("Pass replay= to guard.step to have the cause found.")
    return " ".join(filter(None, advice))


def _by_signal(event: Json) -> str:
    words = set(re.findall(r"\w+", str(event.get("reason"))))
    signal = next((name for name in _BY_SIGNAL if name in words), "")
    if signal == "amax" and "isinf" in words:
        return (
            "An Inf reached this layer, and a cast can hide it. Find the operation before it that overflows."
        )
    if signal == "amax" and any(name.endswith("/weight") for name in tensors_of(event)):
        return _DAMAGED
    return _BY_SIGNAL.get(signal, "")
