"""What a rule saw, as a sentence. The rule's own comparison stays in the journal."""

import math
from collections.abc import Sequence

from fp8guard.incidents.explanation.actions import tensors_of
from fp8guard.incidents.incident import LossLevels, by_hand
from fp8guard.incidents.words import figure, listed, named, sentence
from fp8guard.record.jsonfiles import Json, number
from fp8guard.rules.catalog import SIGNALS, TENSOR_KINDS

_KINDS = {"grad_output": "output gradient"}
_PLACES_NAMED = 2


def describe(event: Json, loss: LossLevels | None = None, *, distributed: bool = False) -> str:
    """One line's signal. `loss` is the loss around its incident."""
    if by_hand(event):
        return "An operator asked for it." if event["source"] == "operator" else "The program asked for it."
    if event.get("source") == "guard":  # the guard's own alerts are written as prose
        return sentence(str(event.get("reason") or event.get("message") or event["rule"]))
    text = _symptom(event, loss)
    if distributed and event.get("rank") is not None:
        text += f", on rank {event['rank']}" + (f" ({event['host']})" if event.get("host") else "")
    return sentence(text)


def _symptom(event: Json, loss: LossLevels | None) -> str:
    names, value, limit = event["signals"], number(event.get("value")), number(event.get("threshold"))
    if "cause" in names[:1]:
        return f"reruns of the batch found the cause: {event.get('cause') or 'unknown'}"
    if event.get("on_snapshot") and event["action"] == "skip":
        return "the loss stayed up, so the guard tried older weights on a few batches"
    if names[:1] == ["loss"] and loss is not None and loss.peak > loss.bar and not value < limit:
        return f"the loss rose from about {loss.before:.4g} to {loss.peak:.4g}"
    if finding := event.get("finding"):  # a check gives its own evidence
        layers = f" in {named(event['layers'], _PLACES_NAMED)}," if event["layers"] else ""
        return f"{layers} {finding}".strip().removesuffix(".")
    subject = event["subject"]
    signal = SIGNALS.get(subject) or next((SIGNALS[name] for name in names if name in SIGNALS), None)
    where = f" in {places}" if (places := _places(event)) else ""
    # A user's rule may watch for the harmless direction, of which the symptom would be false.
    harmless = signal is not None and (value > limit if signal.worst == "low" else value < limit)
    if signal is not None and signal.symptom and not harmless:
        opening = signal.symptom
    elif names[:1] == ["loss"] and value > limit:
        opening = "the loss was unusually high"
    else:
        read = [name for name in names if name != subject]
        opening = f"the rule {event['rule']} fired" + (f" on {listed(_labels(read))}" if read else "")
    return f"{opening}{where}{_reading(event, value, limit)}"


def _labels(names: Sequence[str]) -> list[str]:
    return [name.replace("_", " ") for name in names]


def _reading(event: Json, value: float, limit: float) -> str:
    subject, reason = event["subject"], str(event.get("reason"))
    flag = next((name for name in event["signals"] if f"{name} (" in reason and math.isnan(limit)), None)
    if flag:  # the guard has added what it knows of a flag, such as where a NaN was first seen
        return " (" + reason.partition(f"{flag} (")[2].rpartition(")")[0] + ")"
    if not event["signals"] and event.get("reason"):  # release 0.1 did not journal a user's signals
        return f" ({reason})"
    if math.isnan(value) or (math.isnan(limit) and math.isfinite(value)):
        return ""
    names = [subject] if subject and subject.isidentifier() else event["signals"] * math.isinf(value)
    label = _labels(names)[0] if len(names) == 1 else "reading"
    return (
        f" ({label} {figure(value, limit)}"
        + ("" if math.isnan(limit) else f", limit {figure(limit, value)}")
        + ")"
    )


def _places(event: Json) -> str:
    """Such as "the input of mlp.up and 3 more"."""
    places = []
    for name in tensors_of(event):
        layer, _, kind = name.rpartition("/")
        places.append(f"the {_KINDS.get(kind, kind)} of {layer}" if kind in TENSOR_KINDS else name)
    return named(places or event["layers"], _PLACES_NAMED)
