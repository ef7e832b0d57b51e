"""What to change after an incident. It goes by cause and signal, since users rename and write rules."""

import math

from fp8guard.incidents.explanation.actions import decisive, is_replayed, tensors_of
from fp8guard.incidents.incident import Incident, was_applied
from fp8guard.incidents.levels import acceptance
from fp8guard.record.jsonfiles import Json, number
from fp8guard.rules.catalog import CLIPPED, DAMAGED, DIAGNOSED, OUTLIER, POISONED, SIGNALS, STUCK

_BY_CAUSE = {
    "transient": "Nothing, if it happens once. If it returns, first see that replay recomputes the same "
    "batch. If it does and the same rank shows up, check its GPU for XID and ECC errors and take the node "
    "out of the job.",
    "data": "Inspect that batch for corrupt, empty or repetitive samples, and filter them out.",
    "weights": "If it returns at the same point, lower the learning rate or clip gradients harder. If one "
    "value jumped for no reason, suspect the GPU's memory.",
}
_CLIPPING = (
    "Nothing, while the clip holds the logits down. In a new run, normalise the queries and keys, or lower "
    "the learning rate."
)
_CHANGE = "Look for a change in the data or the objective at this step. If it was meant, say so "
_ACCEPTED = _CHANGE + "with `fp8guard ctl DIR expect-change`, or beforehand with guard.expect_change()."
_UNDO_CUT = "While the run trains, `fp8guard ctl DIR restore-lr` undoes the cut."
# `fp8guard ctl` reaches only a live run.
_AFTER_THE_END = {
    _ACCEPTED: _CHANGE + "next time with guard.expect_change().",
    _UNDO_CUT: "A resume keeps the cut, and a new run does not.",
    SIGNALS["layer_attention_logit"].advice: "Resume with a rule whose action is `clip-attention`, or with a "
    "lower learning rate. In a new run, normalise the queries and keys.",
}


def advise(incident: Incident, *, live: bool) -> str:
    """Empty if nothing is known beyond what the incident's own message says."""
    return " ".join(each if live else _AFTER_THE_END.get(each, each) for each in _advice(incident) if each)


def _advice(incident: Incident) -> list[str]:
    event = decisive(incident)
    if event.get("source") == "guard" or incident.outcome == "commanded":
        return []
    if incident.outcome == "raised" and acceptance(incident):
        return [_ACCEPTED]
    advice = [_BY_CAUSE.get(incident.cause or "") or _by_signal(event)]
    if incident.cause == "precision" and advice[0] not in (CLIPPED, POISONED, STUCK):
        advice = [OUTLIER]
    if event["action"] == "clip-attention" and was_applied(event):
        advice = [_CLIPPING]
    if any(line.get("lasting_cut") for line in incident.events):
        advice = [SIGNALS["divergences"].advice, _UNDO_CUT]
    if incident.outcome == "stopped":
        advice.append("Mend the cause, and resume from a checkpoint from before the trouble began.")
    if is_replayed(incident):
        return advice
    if not incident.applied and set(incident.actions) != {"alert"}:
        advice.append('To let the guard act, attach with mode="enforce".')
    elif incident.cause is None and not incident.layers and DIAGNOSED.intersection(incident.actions):
        advice.append("Pass replay= to guard.step to have the cause found.")
    return advice


def _by_signal(event: Json) -> str:
    signal = next((name for name in event["signals"] if name in SIGNALS and SIGNALS[name].advice), None)
    if signal == "amax" and math.isinf(number(event.get("value"))):
        return (
            "An Inf reached this layer, and a cast can hide it. Find the operation before it that overflows."
        )
    if signal == "amax" and any(name.endswith("/weight") for name in tensors_of(event)):
        return DAMAGED
    return SIGNALS[signal].advice if signal else ""
