"""The live state, `state.json`, as readers see it."""

import math
from pathlib import Path
from typing import Any

from fp8guard.record.jsonfiles import Json, number, read_json
from fp8guard.rules.loss_threshold import LossThreshold

_NUMBERS = (
    *("started", "run_started", "heartbeat", "step_time", "slowest_step_seconds", "idle_seconds"),
    *("usual_step_seconds", "loss_level"),
)


def read_state(path: Path) -> Json:
    """The state with its numbers restored and without fields of the wrong type; empty if it is unreadable."""
    state = read_json(path) or {}
    for name in ("run", "totals", "unrecorded", "loss_threshold"):
        if name in state:
            state[name] = {key: number(value) for key, value in _of(dict, state[name]).items()}
    for name in ("layers", "bf16_layers"):
        if name in state:
            state[name] = [str(layer) for layer in _of(list, state[name])]
    if "recipes" in state:
        state["recipes"] = {layer: str(name) for layer, name in _of(dict, state["recipes"]).items()}
    if "attention_clip" in state:
        clip = _of(dict, state["attention_clip"])
        kinds = {"on": bool, "since": int, "ended": str, "heads": int, "refused": list}
        state["attention_clip"] = {key: _of(kind, clip.get(key)) for key, kind in kinds.items()}
    if "ranks" in state:
        ranks = _of(dict, state["ranks"])
        state["ranks"] = {key: [number(value) for value in _of(list, ranks[key])] for key in ranks}
    for name in ("step", "first_step", "sigterm_step"):
        if type(state.get(name)) is not int:
            state.pop(name, None)
    for name in _NUMBERS:
        if isinstance(state.get(name), str) or not math.isfinite(number(state.get(name))):
            state.pop(name, None)
    return state


def run_started(state: Json) -> float | None:
    """When the process that took step 0 started, if that is known. Release 0.1 knew it only of itself."""
    started = state.get("started") if state.get("first_step") == 0 else state.get("run_started")
    return started if isinstance(started, int | float) else None


def loss_threshold(state: Json) -> LossThreshold:
    """That of the run's rules. A run that has not recorded one had the default."""
    given = state.get("loss_threshold", {})
    return LossThreshold(
        **{name: given[name] for name in LossThreshold.__dataclass_fields__ if name in given}
    )


def _of(kind: type, value: Any) -> Any:
    return value if isinstance(value, kind) else kind()
