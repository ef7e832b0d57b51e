"""The high-precision weight of a torchtitan linear under FSDP, which quantizes it as soon as it is gathered.

That moment is the only one at which the weight can be sampled. A switched layer keeps a copy, whose memory
comes and goes with that of the quantized weight, so that switching all layers does not unshard the model.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.torchao.sampler import PATCH, WEIGHT, CastSampler


def is_only_quantized(weight: Any) -> bool:
    return type(weight).__name__ == "_UnshardedFSDPTensor"


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


def with_values(weight: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
    """`values`, whose gradient goes to `weight`."""
    joined: torch.Tensor = _WithValues.apply(weight, values)  # type: ignore[no-untyped-call]
    return joined


class Copies:
    def __init__(self) -> None:
        # Autograd saves a copy in the forward pass, so the gather before the backward pass refills it.
        self._of_this_step: dict[CastSampler, torch.Tensor] = {}
        # Each with a tensor that FSDP frees when it reshards.
        self._filled: dict[CastSampler, torch.Tensor] = {}
        self._probes: Any = WeakIdKeyDictionary()  # by shard
        self._probes_from: object = None

    def on_gather(self, shard: torch.Tensor, whole: torch.Tensor, operands: Any) -> None:
        self._free_resharded()
        if (probe := self._probe_of(shard)) is None:
            return
        if probe.switched or probe in self._of_this_step:
            self._fill(probe, whole)
            self._filled[probe] = getattr(operands, dataclasses.fields(operands)[0].name)
        else:
            self._filled.pop(probe, None)
            probe.gathered = None
        if probe.look is not None and not probe.switched and not capturing():
            probe.look(WEIGHT, whole, None)

    def _probe_of(self, shard: torch.Tensor) -> CastSampler | None:
        if self._probes_from is not PATCH.probes:
            self._probes, self._probes_from = WeakIdKeyDictionary(), PATCH.probes
        if shard not in self._probes:  # loading a checkpoint can replace the shards
            self._probes[shard] = None
            for module, probe in PATCH.probes.items():
                if (local := getattr(getattr(module, "weight", None), "_local_tensor", None)) is not None:
                    self._probes[local] = probe
        found: CastSampler | None = self._probes[shard]
        return found

    def _fill(self, probe: CastSampler, whole: torch.Tensor) -> None:
        if probe not in self._of_this_step:
            with torch.inference_mode(False):
                self._of_this_step[probe] = torch.empty_like(whole, memory_format=torch.contiguous_format)
        copy = probe.gathered = self._of_this_step[probe]
        if not copy.untyped_storage().size():
            copy.untyped_storage().resize_(copy.nbytes)
        copy.data.copy_(whole)  # through `data`, or autograd would take the refill for a change

    def _free_resharded(self) -> None:
        for probe in [probe for probe, sign in self._filled.items() if not sign.untyped_storage().size()]:
            del self._filled[probe]
            if probe.gathered is not None:
                probe.gathered.untyped_storage().resize_(0)
            probe.gathered = None

    def end_step(self, probes: Iterable[CastSampler]) -> None:
        self._free_resharded()
        for probe in probes if self._of_this_step else ():
            if probe not in self._filled:
                self._of_this_step.pop(probe, None)

    def forget(self, probes: Iterable[CastSampler]) -> None:
        for probe in probes:
            self._filled.pop(probe, None)
            self._of_this_step.pop(probe, None)
        self._probes_from = None


COPIES = Copies()


def watch_gathers(build_operands: Any) -> Any:
    def build(self: Any, logical_tensor: torch.Tensor, out: Any = None) -> Any:
        operands = build_operands(self, logical_tensor, out=out)
        if not torch.compiler.is_compiling():
            COPIES.on_gather(self, logical_tensor, operands)
        return operands

    return build


def gather_afresh(module: Any, probe: CastSampler, ancestors: Iterable[Any]) -> None:
    """An evaluation leaves some weights gathered, and the next pass would find no copy of them."""
    if probe.gathered is None and is_only_quantized(getattr(module, "weight", None)):
        owner = next((each for each in ancestors if hasattr(each, "_get_fsdp_state")), None)
        if owner is not None and owner._get_fsdp_state()._training_state.name == "IDLE":
            owner.reshard()
