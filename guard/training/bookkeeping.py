"""The guard's own state, as data that `torch.load(weights_only=True)` accepts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fp8guard.errors import GuardError
from fp8guard.training.parts import Parts
from fp8guard.training.state import Progress

VERSION = 1


def save(parts: Parts, *, with_fp8: bool) -> dict[str, Any]:
    baseline = parts.diagnosis.baseline
    state = {
        "version": VERSION,
        "progress": dataclasses.asdict(parts.rollbacks.progress),
        "engine": parts.engine.state_dict(),
        "probation": parts.remedies.probation.state_dict(),
        "lr": parts.rate.state_dict(),
        "baseline": {"losses": list(baseline.losses), "norms": list(baseline.norms)},
        "rotation": parts.watch.rotation.position,
        "sampled": sorted(parts.watch.sampled),
    }
    if with_fp8:
        state["fp8"] = {name: tensor.to("cpu", copy=True) for name, tensor in parts.watch.state().items()}
    return state


def load(parts: Parts, state: Mapping[str, Any]) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int):
        raise GuardError("This is not a guard's state. Pass what guard.state_dict() returned.")
    if version > VERSION:
        raise GuardError(
            f"This guard state has version {version}, from a newer fp8guard. Upgrade to load it."
        )
    remedies = parts.remedies
    before = list(remedies.probation.stays)
    known = set(parts.roster.layers)
    remedies.probation.load_state_dict({n: stay for n, stay in state["probation"].items() if n in known})
    remedies.imagined.load_state_dict(remedies.probation.state_dict())
    remedies.switch(before, fp8=True)
    remedies.switch(list(remedies.probation.stays), fp8=False)
    parts.engine.load_state_dict(state["engine"])
    parts.rate.load_state_dict(state["lr"])
    for name, values in (
        ("losses", parts.diagnosis.baseline.losses),
        ("norms", parts.diagnosis.baseline.norms),
    ):
        values.clear()
        values.extend(state["baseline"][name])
    parts.rollbacks.progress = Progress(**state["progress"])
    parts.announcer.step = parts.rollbacks.progress.step
    parts.snapshots.clear()
    parts.watch.continue_from(state["rotation"], state["sampled"])
    if "fp8" in state:
        parts.watch.restore(state["fp8"])
