"""Put an incident to the diagnosis on all ranks, and let the rules act on its cause."""

import dataclasses
from collections.abc import Mapping, Sequence

from fp8guard.hooks.protocol import Array
from fp8guard.rules import Frame, Verdict
from fp8guard.training.diagnosis import Finding, Incident
from fp8guard.training.parts import Parts
from fp8guard.training.reruns import Outcome, Replay, is_misscaled, is_strained

_DIAGNOSED = frozenset({"skip", "rescale", "bf16", "rollback"})
_GPU_ERRORS = ("gpu_xid_errors", "gpu_ecc_errors", "gpu_remap_pending", "gpu_remap_failed", "gpu_lost")


def layers_in_fp8(parts: Parts) -> list[str]:
    return [layer for layer in parts.roster.layers if layer not in parts.remedies.probation.stays]


def inquire(
    parts: Parts,
    replay: Replay,
    run: Mapping[str, float],
    signals: Mapping[str, Array],
    verdicts: Sequence[Verdict],
) -> tuple[Finding | None, list[Verdict]]:
    """The cause, if any verdict calls for one, and the verdicts of the rules that read it."""
    # A rule that keeps asking for a switch already made is no incident.
    switched = parts.probation.stays
    acting = [
        verdict
        for verdict in verdicts
        if _DIAGNOSED.intersection(verdict.actions)
        - ({"bf16"} if switched and not verdict.tensors else set())
    ]
    if not acting:
        return None, []
    step, rank = int(run["step"]), acting[0].rank
    shared = list(dict.fromkeys(tensor for verdict in acting for tensor in verdict.tensors))
    own = [parts.roster.own_index[tensor] for tensor in shared if tensor in parts.roster.own_index]
    by_rank = parts.ranks.gather((is_strained(signals, own), is_misscaled(signals, slice(None))))
    strained, misscaled = (any(column) for column in zip(*by_rank, strict=True))
    incident = Incident(
        step,
        replay,
        Outcome(run.get("loss", 0.0), run.get("grad_norm", 0.0), strained),
        corrupt=bool(run["corrupt_state"]),
        has_tensors=bool(shared),
        own_tensors=own,
        suspect_layers=list(dict.fromkeys(layer for verdict in acting for layer in verdict.layers)),
        fp8_layers=layers_in_fp8(parts),
        snapshot=parts.snapshots.choose(step),
    )
    finding = parts.diagnosis.find_cause(incident)
    if finding.cause == "transient":
        finding = dataclasses.replace(finding, evidence=f"{finding.evidence}; {_hardware(parts, rank)}")
    stale = misscaled or any("rescale" in verdict.actions for verdict in verdicts)
    remedies = parts.engine.match(Frame(step, {**run, "stale_scale": stale}, cause=finding.cause), "cause")
    return finding, [dataclasses.replace(v, layers=finding.layers, rank=rank) for v in remedies]


def _hardware(parts: Parts, rank: int) -> str:
    readings = parts.ranks.gather(parts.control.readings())[0]
    errors = ", ".join(f"{name} {readings[name]:g}" for name in _GPU_ERRORS if readings.get(name))
    gpus = errors or ("no GPU errors" if readings else "no GPU readings")
    return f"rank {rank} on {parts.roster.members[rank].host}; {gpus}"
