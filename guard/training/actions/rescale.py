"""The `rescale` action: clear a tensor's amax history, and set its scale for its latest amax."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.training.actions.action import Action
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.state.fallbacks import LayerPrecisions


class Rescale(Action):
    def __init__(self, ranks: Ranks, topology: Topology, fp8: Fp8Layers, fallbacks: LayerPrecisions) -> None:
        self._ranks, self._topology, self._fp8, self._fallbacks = ranks, topology, fp8, fallbacks

    def plan(self, wish: Intervention, replay: LossClosure | None) -> Intervention:
        verdict, topology = wish.verdict, self._topology
        switched = self._fallbacks.of(applied=wish.applied).active
        tensors = verdict.tensors or topology.tensors_of(topology.layers_of(verdict), verdict.tensor_kinds)
        if not (amax := self._expected_amax([t for t in tensors if topology.tensors[t][0] not in switched])):
            raise NotApplicable("no tensor that matches is cast with a stored scale")
        layers = tuple(dict.fromkeys(topology.tensors[tensor][0] for tensor in amax))
        return dataclasses.replace(wish, layers=layers, target=amax)

    def after_update(self, plan: Sequence[Intervention]) -> None:
        for each in plan:
            if each.applied:
                self._set(each.target)

    def refresh(self, layers: Sequence[str]) -> None:
        self._set(self._expected_amax(self._topology.tensors_of(layers)))

    def _expected_amax(self, tensors: Sequence[int]) -> dict[int, float]:
        """The greatest recent amax over the ranks, so that scales which they share stay equal."""
        own = {
            tensor: float(self._fp8.last_amax[index])
            for tensor in tensors
            if (index := self._topology.own_index.get(tensor)) is not None and self._fp8.can_rescale(index)
        }
        expected: dict[int, float] = {}
        for each in self._ranks.distinct(own):
            for tensor, amax in each.items():
                if not math.isnan(amax):
                    expected[tensor] = max(amax, expected.get(tensor, 0.0))
        return expected

    def _set(self, amax: Mapping[int, float]) -> None:
        own = self._topology.own_index
        self._fp8.rescale({own[tensor]: value for tensor, value in amax.items() if tensor in own})
