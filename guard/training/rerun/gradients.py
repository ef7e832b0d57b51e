"""Move a step's gradients to the host while other passes run, and bring them back bit for bit."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fp8guard.hooks.storage import flat, local


class _Gradient:
    """The tensor itself is refilled if someone else still holds it, as DDP does the views of its buckets."""

    def __init__(self, grad: Any) -> None:
        self._same = weakref.ref(grad)
        self._values = {name: part.to("cpu", copy=True) for name, part in flat({"": grad}).items()}
        self._form = local(grad).shape, local(grad).stride()
        self._dtype, self._device = grad.dtype, local(grad).device
        sharded = hasattr(grad, "device_mesh")
        self._sharding = (type(grad), grad._spec) if sharded else None

    def restored(self) -> torch.Tensor:
        grad: torch.Tensor | None = self._same()
        if grad is None:
            grad = torch.empty_strided(*self._form, dtype=self._dtype, device=self._device)
            if self._sharding is not None:
                # `from_local` would move a shard that FSDP has offloaded to the mesh's device.
                kind, spec = self._sharding
                grad = kind(grad, spec, requires_grad=False)
        assert grad is not None
        for name, part in flat({"": grad}).items():
            part.copy_(self._values[name])
        return grad


def _megatrons(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    grads = (getattr(p, name, None) for p in parameters for name in ("main_grad", "decoupled_grad"))
    return [grad for grad in grads if grad is not None]


def gradient_bytes(parameters: Sequence[torch.Tensor]) -> int:
    grads = (*(p.grad for p in parameters), *_megatrons(parameters))
    return sum(local(grad).nbytes for grad in grads if grad is not None and not grad.is_sparse)


@contextlib.contextmanager
def gradients_kept(
    parameters: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor] = ()
) -> Iterator[None]:
    """Inside, `parameters` have no gradient, and its device memory is free for the next.

    `buffers`, and Megatron's `main_grad`, are filled by backward passes and so stay where they are.
    """
    fixed = [*buffers, *_megatrons(parameters)]
    # What could not be made again is held here, and so stays.
    unusual = {p: p.grad for p in parameters if p.grad is not None and not _is_plain(p.grad)}
    kept = {p: _Gradient(p.grad) for p in parameters if p.grad is not None and not p.grad.is_sparse}
    kept_fixed = [_Gradient(buffer) for buffer in fixed]
    try:
        for parameter in parameters:
            parameter.grad = None
        yield
    finally:
        for parameter in parameters:
            parameter.grad = unusual.get(parameter)
        for parameter, gradient in kept.items():
            parameter.grad = gradient.restored()
        for gradient in kept_fixed:
            gradient.restored()


def _is_plain(grad: torch.Tensor) -> bool:
    return type(local(grad)) is torch.Tensor and not grad.is_sparse
