"""The norm of the whole model's gradient, and clipping by it, however the model is spread over ranks.

Where ranks hold different gradients, each measures its share, and the step's one exchange adds them up.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype

from fp8guard.training.distributed.replicas import Replicas

_EPSILON = 1e-6  # as in clip_grad_norm_
_CLEAR_OF_LIMIT = 0.98  # leaves room for the rounding of a BF16 norm


def _local(grad: Any) -> torch.Tensor:
    local: torch.Tensor = (
        grad if type(grad) is torch.Tensor or not hasattr(grad, "to_local") else grad.to_local()
    )
    return local


def _dense(grad: torch.Tensor) -> torch.Tensor:
    return grad.coalesce().values() if grad.is_sparse else grad


def _meshes(parameters: Iterable[torch.Tensor]) -> set[Any]:
    """None stands for plain tensors."""
    return {getattr(parameter, "device_mesh", None) for parameter in parameters}


def _summed(grad: Any) -> Any:
    """Add up a gradient that ranks hold as partial sums, as sequence parallelism leaves a norm's."""
    if not any(way.is_partial() for way in getattr(grad, "placements", ())):
        return grad
    from torch.distributed.tensor import Replicate

    return grad.redistribute(placements=[Replicate() if w.is_partial() else w for w in grad.placements])


def _norms(grads: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    return list(torch._foreach_norm(grads, 2, torch.promote_types(dtype, torch.float32)))


def _total_norm(grads: list[Any]) -> torch.Tensor:
    """`get_total_norm` of the local parts, to the bit. That makes several Python calls for each tensor."""
    if {*map(type, grads)} == {torch.Tensor} and not any(map(operator.attrgetter("is_sparse"), grads)):
        groups: dict[Any, Any] = _group_tensors_by_device_and_dtype([grads])
        if len({device for device, _ in groups}) == 1:
            norms = [norm for (alike,), _ in groups.values() for norm in torch._foreach_norm(alike, 2.0)]
            total: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms))
            return total
    return torch.nn.utils.get_total_norm([_dense(_local(grad)) for grad in grads])


def _torch_norm(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    norm = torch.nn.utils.get_total_norm([_dense(g) for p in parameters if (g := p.grad) is not None])
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm


class RankNorms(NamedTuple):
    """The figures of the ranks that have gradients."""

    values: npt.NDArray[np.float64]
    shares: npt.NDArray[np.bool_]  # which of them cover only a part of the model


class Gradients:
    def __init__(self, max_norm: float | None, replicas: Replicas | None) -> None:
        """`replicas` is None with one rank."""
        self.replicas = replicas
        self._max_norm = max_norm
        self._parameters: Sequence[torch.Tensor] = ()
        self._meshes: set[Any] = set()
        self._norm: torch.Tensor | None = None  # the whole norm, if this rank could compute it alone
        self._share: torch.Tensor | None = None
        self._agreed: float | None = None
        self._whole_per_share: float | None = None
        self.clips_by_exchange = self.clipping and self.split and not (replicas and replicas.one_mesh)
        """Whether no rank can clip by a norm of its own. The same on every rank."""

    @property
    def clipping(self) -> bool:
        return self._max_norm is not None

    @property
    def split(self) -> bool:
        """Whether `own_norm` is only this rank's share."""
        return self.replicas is not None and not self.replicas.replicated

    @property
    def measured_a_share(self) -> bool:
        return self._share is not None

    @torch.no_grad()
    def own_norm(self, parameters: Sequence[torch.Tensor], *, exact: bool = False) -> torch.Tensor | None:
        """For `whole_norm`. Only `exact` may communicate, and only about partial sums."""
        if not self.split:
            grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
            return _total_norm(grads) if grads else None
        assert self.replicas is not None
        kinds: dict[tuple[int, torch.device, torch.dtype], list[torch.Tensor]] = {}
        for parameter in parameters:
            if (grad := parameter.grad) is None:
                continue
            grad = _dense(_local(_summed(grad) if exact else grad))
            kinds.setdefault((self.replicas.copies(parameter), grad.device, grad.dtype), []).append(grad)
        if not kinds:
            return None
        norms = [
            torch.linalg.vector_norm(torch.stack(_norms(alike, dtype))) / math.sqrt(copies)
            for (copies, _, dtype), alike in kinds.items()
        ]
        share: torch.Tensor = torch.linalg.vector_norm(torch.stack([n.to(norms[0]) for n in norms]))
        return share

    def _are_twins(self, norms: npt.NDArray[np.float64]) -> bool:
        """Weights that differed at attach have been broadcast since: their gradients are equal."""
        assert self.replicas is not None
        return (
            not self.replicas.sharded and len(norms) == self.replicas.size and bool((norms == norms[0]).all())
        )

    def whole_norm(self, own_norms: npt.ArrayLike) -> float:
        """From every rank's `own_norm`. NaN if any is."""
        norms = np.asarray(own_norms, np.float64)
        if not self.split or self._are_twins(norms):
            return float(norms.max())
        return math.sqrt(np.square(norms).sum())  # how BLAS rounds a product depends on the processor

    def _meshes_in_use(self) -> set[Any]:
        if len(self._meshes) == 1:
            return self._meshes
        return _meshes(parameter for parameter in self._parameters if parameter.grad is not None)

    def _on_one_mesh(self) -> bool:
        meshes = self._meshes_in_use()
        return len(meshes) == 1 and None not in meshes and any(p.grad is not None for p in self._parameters)

    def measure(
        self, parameters: Sequence[torch.Tensor], given: float | torch.Tensor | None
    ) -> float | torch.Tensor | None:
        """This rank's figure for the exchange."""
        if parameters is not self._parameters:
            self._parameters, self._meshes = parameters, _meshes(parameters)
        self._norm = self._share = self._agreed = None
        if given is not None:
            self._norm = torch.as_tensor(given)
            return given
        if self.clipping and (self.replicas is None or self.replicas.one_mesh) and self._on_one_mesh():
            # The very reduction that clip_grad_norm_ makes, so that the update is the same to the bit.
            self._norm = _torch_norm(parameters)
            return self._norm
        norm = self.own_norm(parameters, exact=self.clipping)
        if self.split:
            self._share = norm
        else:
            self._norm = norm
        return norm

    def agreed_norm(self, ranks: RankNorms) -> float:
        """The norm that all ranks clip by."""
        norms, shares = ranks
        return float(np.max(norms[~shares], initial=self.whole_norm(norms[shares]) if shares.any() else 0))

    def adopt(self, ranks: RankNorms, own: float) -> None:
        """Clip by the agreed norm, where this rank's `own` would not do."""
        norms, whole = ranks.values, self.agreed_norm(ranks)
        if self._share is not None and self._max_norm is not None and self._are_twins(norms):
            self._norm = _torch_norm(self._parameters)
        elif self._share is not None or whole != own:  # a factor of its own would let a replica drift
            self._agreed = whole
        if math.isfinite(whole):
            self.clips_by_exchange = self.clipping and bool(ranks.shares.any() or (norms != whole).any())
        if 0 < own < math.inf and math.isfinite(whole):
            self._whole_per_share = whole / own

    def clip_factor(self, own: float) -> float:
        """From what `measure` gave. The exchange is yet to come, so for a share it is an estimate."""
        if self._share is not None and self.replicas is not None:
            own *= self._whole_per_share or math.sqrt(self.replicas.size)
        return 1.0 if self._max_norm is None else min(self._max_norm / (abs(own) + _EPSILON), 1.0)

    def clip(self, on_host: float | None = None) -> None:
        """`on_host` is the whole norm, if it has been read already."""
        if self._max_norm is None or (self._norm is None and self._share is None):
            return
        if on_host is not None and on_host + _EPSILON < _CLEAR_OF_LIMIT * self._max_norm:
            return  # clip_grad_norm_ would multiply every gradient by one
        self._scale_down(self._max_norm)

    @torch.no_grad()
    def _scale_down(self, max_norm: float) -> None:
        norm = self._agreed
        if norm is None and self._norm is not None:
            if len(self._meshes_in_use()) == 1:
                torch.nn.utils.clip_grads_with_norm_(self._parameters, max_norm, self._norm)
                return
            norm = float(self._norm)
        assert norm is not None
        grads = [_local(grad) for parameter in self._parameters if (grad := parameter.grad) is not None]
        if grads and not (factor := max_norm / (norm + _EPSILON)) >= 1:
            torch._foreach_mul_(grads, factor)
