"""The guard's own state, as data that `torch.load(weights_only=True)` accepts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fp8guard.errors import GuardError
from fp8guard.training import plain_data
from fp8guard.training.state import Progress

if TYPE_CHECKING:
    from fp8guard.training.parts import Parts

VERSION = 1
_KEYS = frozenset(
    (
        "world_size",
        "lineage",
        "progress",
        "engine",
        "probation",
        "lr",
        "baseline",
        "rotation",
        "sampled",
        "amax",
        "data",
    )
)


def save(parts: "Parts", *, with_fp8: bool) -> dict[str, Any]:
    baseline, feed, watch = parts.diagnosis.baseline, parts.feed, parts.watch

    def left_out(what: str) -> None:
        parts.announcer.warn(f"the loader's saved state leaves out {what}, since only pickle could hold it")

    state = {
        "version": VERSION,
        "world_size": parts.ranks.size,
        "lineage": parts.checkpoints.shelf.lineage,
        "progress": dataclasses.asdict(parts.rollbacks.progress),
        "engine": parts.engine.state_dict(),
        "probation": parts.remedies.probation.state_dict(),
        "lr": parts.rate.state_dict(),
        "baseline": {"losses": list(baseline.losses), "norms": list(baseline.norms)},
        "rotation": watch.rotation.position,
        "sampled": sorted(watch.sampled),
        "amax": dict(zip(map("/".join, watch.tensors), watch.last_amax.tolist(), strict=True)),
        "data": plain_data.encode(feed.state_dict(), left_out),
    }
    if with_fp8:
        state["fp8"] = {name: tensor.to("cpu", copy=True) for name, tensor in watch.state().items()}
    return state


def amended(parts: "Parts", older: Mapping[str, Any]) -> dict[str, Any]:
    """An older state's books, with the batches that have been left out since."""
    return {**older, "data": {**older["data"], "left_out": list(parts.feed.left_out)}}


def check(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int):
        raise GuardError("This is not a guard's state. Pass what guard.state_dict() returned.")
    if version > VERSION:
        raise GuardError(
            f"This guard state has version {version}, from a newer fp8guard. Upgrade to load it."
        )
    if missing := sorted(_KEYS - state.keys()):
        raise GuardError(f"This guard state lacks {missing[0]!r}. Pass all that guard.state_dict() returned.")


def load(parts: "Parts", state: Mapping[str, Any]) -> None:
    remedies, watch, baseline = parts.remedies, parts.watch, parts.diagnosis.baseline
    progress = Progress(**state["progress"])
    parts.checkpoints.continue_from(state["lineage"], progress.step)
    before = list(remedies.probation.stays)
    known = set(parts.roster.layers)
    remedies.probation.load_state_dict({n: stay for n, stay in state["probation"].items() if n in known})
    remedies.imagined.load_state_dict(remedies.probation.state_dict())
    remedies.switch(before, fp8=True)
    remedies.switch(list(remedies.probation.stays), fp8=False)
    parts.engine.load_state_dict(state["engine"])
    parts.rate.load_state_dict(state["lr"])
    for name, values in (("losses", baseline.losses), ("norms", baseline.norms)):
        values.clear()
        values.extend(state["baseline"][name])
    parts.rollbacks.progress = progress
    parts.rollbacks.suspects.rolled_back()
    parts.announcer.step = progress.step
    parts.snapshots.clear()
    parts.meter.forget()
    parts.feed.load_state_dict(
        plain_data.decode(state["data"]), same_ranks=state["world_size"] == parts.ranks.size
    )
    watch.continue_from(state["rotation"], state["sampled"])
    watch.last_amax[:] = [state["amax"].get("/".join(tensor), math.nan) for tensor in watch.tensors]
    if "fp8" in state:
        watch.restore(state["fp8"])
        parts.checks.fp8_state_loaded()
