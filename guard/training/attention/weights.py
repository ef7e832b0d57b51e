"""Multiply rows of a parameter in place, together with every copy that an optimizer keeps of it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from fp8guard.hooks.products import is_plain
from fp8guard.hooks.storage import local, plain_parts
from fp8guard.training.attention.rows import CannotClip, Factors, Rows
from fp8guard.training.measure.checks.matrices import unquantized
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.state.weight_copies import WeightCopies

# Where torchao's and Megatron's offloading optimizers keep the tensor that they update for each parameter.
_OFFLOADED = ("param_d2h_map", "param_to_inner_param")
# TE's master weight, and the rounding error that Kahan summation carries.
_IN_STATE = ("master_param", "kahan_comp")
_NEAR = 0.5


class _Copy(NamedTuple):
    tensor: torch.Tensor
    start: int | None  # if it is a run of the flattened parameter
    weight: torch.Tensor  # the tensor whose state it is


class ScaledRows:
    """One parameter's rows on this rank. All ranks that hold an element multiply it alike."""

    def __init__(self, rows: Rows, optimization: Optimization, copies: WeightCopies) -> None:
        self._rows, self._optimization = rows, optimization
        parameter = rows.parameter
        if not parameter.requires_grad:
            raise CannotClip("its projections are frozen, or adapt frozen weights")
        if unquantized(parameter) is None and not hasattr(local(parameter), "quantize_"):
            raise CannotClip(f"its weights are stored as {type(local(parameter)).__name__}")
        shard = copies.master_shards.get(id(parameter))
        self._master = self._whole_master() if shard is None else shard[0]
        self._start = None if shard is None else shard[1]

    def _whole_master(self) -> torch.Tensor | None:
        parameter, optimization = self._rows.parameter, self._optimization
        if hasattr(parameter, "main_grad") and hasattr(parameter, "main_param"):  # Megatron's
            master: torch.Tensor | None = parameter.main_param
            return master
        held = optimization.held()
        if any(each is parameter for each in held) or hasattr(parameter, "main_grad"):
            return None
        # A loop that keeps its own masters has not said whose they are, but their values do.
        values = local(parameter).detach().float()
        alike = [each for each in held if is_plain(local(each)) and local(each).shape == values.shape]
        gaps = [float((local(each).detach().to(values) - values).norm()) for each in alike]
        if not min(gaps, default=math.inf) < _NEAR * float(values.norm()):
            raise CannotClip("no optimizer holds its projections, or a master weight that matches them")
        return alike[gaps.index(min(gaps))]

    def _copies(self) -> Iterator[_Copy]:
        """Looked up each time, since loading an optimizer's state replaces its tensors."""
        parameter, optimizers = self._rows.parameter, self._optimization.every_optimizer()
        held = [parameter if self._master is None else self._master]
        tables = (vars(each).get(name, {}) for each in optimizers for name in _OFFLOADED)
        held += [table[held[0]] for table in tables if held[0] in table]
        states = [
            (getattr(each, "state", {}).get(weight, {}), weight) for each in optimizers for weight in held
        ]
        found = [(state[name], weight) for state, weight in states for name in _IN_STATE if name in state]
        seen = {part.untyped_storage().data_ptr() for part in plain_parts(parameter).values()}
        for tensor, weight in (*found, *zip(held, held, strict=True)):
            plain = local(tensor) if is_plain(local(tensor)) else unquantized(tensor)
            if plain is not None and (address := plain.untyped_storage().data_ptr()) not in seen:
                seen.add(address)
                yield _Copy(plain.data, self._start, local(weight))

    def tensors(self) -> list[torch.Tensor]:
        """All that `multiply` writes."""
        return [*plain_parts(self._rows.parameter).values(), *(copy.tensor for copy in self._copies())]

    def _own(self, factors: Factors) -> torch.Tensor:
        """Those of this rank's shard, in its shape."""
        parameter, axis = self._rows.parameter, self._rows.axis
        shape, first = local(parameter).shape, 0
        if hasattr(parameter, "placements"):
            layout = parameter.shape, parameter.device_mesh, parameter.placements
            first = compute_local_shape_and_global_offset(*layout)[1][axis]
        # Under tensor parallelism the factors are those of one block of the rows, in which the shard lies.
        own = torch.from_numpy(factors).float()[(first + torch.arange(shape[axis])) % len(factors)]
        return (
            own.to(parameter.device).view([-1 if at == axis else 1 for at in range(len(shape))]).expand(shape)
        )

    @torch.no_grad()
    def multiply(self, factors: Factors) -> None:
        parameter, own = self._rows.parameter, self._own(factors)
        for copy in self._copies():
            part = own if copy.start is None else own.reshape(-1)[copy.start :][: copy.tensor.numel()]
            part = part.to(copy.tensor.device)
            if copy.tensor.dtype is torch.int16:
                _multiply_remainders(copy.tensor, copy.weight, part)
            else:
                largest = torch.finfo(copy.tensor.dtype).max  # TE stretches an FP16 master to this
                copy.tensor.copy_((copy.tensor * part).clamp_(-largest, largest))
        if (plain := unquantized(parameter)) is not None:
            plain.copy_(plain * own)
        else:
            stored: Any = local(parameter)
            stored.quantize_((stored.dequantize() * own).to(stored.dtype))


def _multiply_remainders(remainders: torch.Tensor, weight: torch.Tensor, factors: torch.Tensor) -> None:
    """TE may keep only a master's lower 16 bits, as a distance from the BF16 weight that is scaled next."""
    master = (weight.float().view(torch.int32) + remainders).view(torch.float32) * factors
    rounded = (weight * factors).bfloat16().float()
    remainders.copy_((master.view(torch.int32) - rounded.view(torch.int32)).clamp_(-(2**15), 2**15 - 1))
