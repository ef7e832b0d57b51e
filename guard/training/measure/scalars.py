"""A step's run signals as the loop gave them: some known to the host, and some still on the device."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.transfer import Transfer, upload
from fp8guard.training.measure.losses import StepLoss, step_loss, without_empty_parts
from fp8guard.training.options import OptionError

Scalar = float | torch.Tensor
ON_DEVICE = frozenset({"loss", "tokens", "grad_norm", "nonfinite"})
# What a trainer logs for a step of several micro-batches, of which some may have no label.
LOSS_WITHOUT_NANS = "loss without NaNs"


def scalar(name: str, value: Any) -> Scalar:
    if type(value) is float:
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        # A copy, because loops go on to divide or accumulate their loss in place.
        return (value.to_local() if hasattr(value, "to_local") else value).detach().clone()
    if isinstance(value, numbers.Real) or (isinstance(value, np.ndarray | np.bool_) and value.size == 1):
        return float(value.item() if isinstance(value, np.ndarray) else value)
    what = f"a tensor of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
    raise OptionError(f"{name} must be one number, not {what}.")


class Scalars:
    def __init__(
        self, values: Mapping[str, Scalar], micro: Sequence[tuple[Scalar, Scalar | None]], transfer: Transfer
    ) -> None:
        """`micro` has each micro-batch's loss and tokens."""
        counts = [math.nan if tokens is None else tokens for _, tokens in micro]
        self._names, self._micro, self._transfer = list(values), len(micro), transfer
        self._counted = any(tokens is not None for _, tokens in micro)
        given = *values.values(), *(loss for loss, _ in micro), *(counts if self._counted else ())
        self._values = [each.float() if isinstance(each, torch.Tensor) else each for each in given]
        self._tickets = [transfer.add(v) if isinstance(v, torch.Tensor) else None for v in self._values]
        self.known = {name: value for name, value in values.items() if not isinstance(value, torch.Tensor)}

    def _loss(self, xp: Any, named: dict[str, Any], rest: Any) -> StepLoss:
        """It takes `LOSS_WITHOUT_NANS` out of `named`."""
        losses = rest[: self._micro] if self._micro else None
        tokens = rest[self._micro :] if self._counted else None
        found = step_loss(xp, named.get("loss"), named.get("tokens"), losses, tokens)
        if (others := named.pop(LOSS_WITHOUT_NANS, None)) is None or found.loss is None:
            return found
        return without_empty_parts(xp, found, others, named.get("grad_norm", 0.0))

    def on_host(self) -> tuple[dict[str, float], float]:
        """Once the transfer has run: the signals, and the weight of this rank's loss among the ranks'."""
        pairs = zip(self._values, self._tickets, strict=True)
        values = [float(value if ticket is None else self._transfer[ticket][0]) for value, ticket in pairs]
        run = dict(zip(self._names, values, strict=False))
        with np.errstate(all="ignore"):
            found = self._loss(np, run, np.array(values[len(run) :]))
        run |= {"loss": float(found.loss or 0.0), "tokens": float(found.tokens)}
        run["nonfinite"] = float(found.spoilt)
        if not found.weight:
            del run["loss"]
        if math.isnan(run["tokens"]):  # as from a trainer that can tell only whether there are any
            del run["tokens"]
        return run, float(found.weight)

    def on_device(self, device: torch.device) -> tuple[dict[str, Any], Any]:
        """The same for those `ON_DEVICE`, as tensors. A loss is there even if it has no weight."""
        wanted = [at for at, name in enumerate(self._names) if name in ON_DEVICE or name == LOSS_WITHOUT_NANS]
        values = [*(self._values[at] for at in wanted), *self._values[len(self._names) :]]
        if not values:
            return {"nonfinite": 0.0}, 0.0
        stacked = _stacked(values, device)
        run: dict[str, Any] = {self._names[at]: value for at, value in zip(wanted, stacked, strict=False)}
        found = self._loss(torch, run, stacked[len(run) :])
        checked = [run["grad_norm"]] if "grad_norm" in run else []
        if found.loss is not None:
            run["loss"] = found.loss
            always = isinstance(found.weight, float)
            checked.append(found.loss if always else torch.where(found.weight > 0, found.loss, 0.0))
        if isinstance(found.tokens, torch.Tensor):
            run["tokens"] = found.tokens
        bad = ~torch.stack(checked).isfinite().all() if checked else False
        run["nonfinite"] = (bad if found.spoilt is False else bad | found.spoilt) * 1.0
        return run, found.weight


def _stacked(values: Sequence[Scalar], device: torch.device) -> torch.Tensor:
    """In the host's precision, so that both reach the same result."""
    there = [v.reshape(()) if isinstance(v, torch.Tensor) and v.device == device else None for v in values]
    if all(each is not None for each in there):
        return torch.stack(there).double()  # type: ignore[arg-type]
    here = [float(value) if tensor is None else 0.0 for value, tensor in zip(values, there, strict=True)]
    stacked = upload(np.array(here), device)
    if at := [index for index, tensor in enumerate(there) if tensor is not None]:
        tensors = torch.stack([tensor for tensor in there if tensor is not None]).double()
        stacked.index_copy_(0, upload(np.array(at), device), tensors)
    return stacked
