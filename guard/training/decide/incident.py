"""Gather from all ranks what a diagnosis needs to know about an incident."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fp8guard.hooks.protocol import Array
from fp8guard.rules.verdict import Verdict
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.control import Control
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.rerun.step_reruns import Outcome, is_misscaled, is_out_of_range
from fp8guard.training.state.fallbacks import LayerPrecisions
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.training_state import Snapshot

_GPU_ERRORS = ("gpu_xid_errors", "gpu_ecc_errors", "gpu_remap_pending", "gpu_remap_failed", "gpu_lost")


@dataclass(frozen=True)
class RerunRequest:
    replay: LossClosure
    seen: Outcome
    corrupt: bool
    misscaled: bool  # a delayed scale did not fit its tensor, on any rank
    has_tensors: bool  # on any rank
    own_tensors: Sequence[int]
    suspect_layers: Sequence[str]
    fp8_layers: Sequence[str]
    snapshot: Snapshot | None


class IncidentFacts:
    """Every method but `fp8_layers` is collective."""

    def __init__(
        self,
        ranks: Ranks,
        topology: Topology,
        fallbacks: LayerPrecisions,
        snapshots: Snapshots,
        control: Control,
    ) -> None:
        self._ranks, self._topology, self._fallbacks = ranks, topology, fallbacks
        self._snapshots, self._control = snapshots, control

    def fp8_layers(self) -> list[str]:
        return [layer for layer in self._topology.layers if layer not in self._fallbacks.real.active]

    def request(
        self,
        replay: LossClosure,
        run: Mapping[str, float],
        signals: Mapping[str, Array],
        verdicts: Sequence[Verdict],
    ) -> RerunRequest:
        step, own_index = int(run["step"]), self._topology.own_index
        shared = list(dict.fromkeys(tensor for verdict in verdicts for tensor in verdict.tensors))
        cast = len(self._topology.own_fp8_tensors)
        own = [own_index[tensor] for tensor in shared if own_index.get(tensor, cast) < cast]
        here = is_out_of_range(signals, own), is_misscaled(signals, slice(None))
        out_of_range, misscaled = map(any, zip(*self._ranks.all_gather_object(here), strict=True))
        return RerunRequest(
            replay,
            Outcome(run.get("loss", 0.0), run.get("grad_norm", 0.0), out_of_range),
            corrupt=bool(run["corrupt_state"]),
            misscaled=misscaled,
            has_tensors=bool(shared),
            own_tensors=own,
            suspect_layers=list(dict.fromkeys(layer for verdict in verdicts for layer in verdict.layers)),
            fp8_layers=self.fp8_layers(),
            snapshot=self._snapshots.choose(step),
        )

    def hardware(self, rank: int) -> str:
        readings = self._ranks.all_gather_object(self._control.readings())[0]
        errors = ", ".join(f"{name} {readings[name]:g}" for name in _GPU_ERRORS if readings.get(name))
        gpus = errors or ("no GPU errors" if readings else "no GPU readings")
        return f"rank {rank} on {self._topology.ranks[rank].host}; {gpus}"
