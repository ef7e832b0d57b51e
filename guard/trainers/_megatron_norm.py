"""The norm of every gradient that reaches Megatron's update. Its own norm leaves some out."""

from collections.abc import Callable
from typing import Any

import torch

from fp8guard.hooks.storage import local
from fp8guard.trainers.patches import Patches


class WholeNorm:
    """Megatron clips some groups, such as detached prediction heads, by norms of their own. These are added.

    It also leaves out this rank's replicas of weights that another rank counts. Those need only be finite.
    """

    def __init__(self, patches: Patches, optimizer: Any, wrappers: list[Any]) -> None:
        self._optimizer, self._wrappers = optimizer, wrappers
        self._main: Any = None
        self._uncounted: list[torch.Tensor] | None = None
        for name in ("get_grad_norm", "clip_grad_norm"):
            patches.wrap(optimizer, name, self._note)

    def _note(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._main = original(*args, **kwargs)
        return self._main

    def forget(self) -> None:
        self._main = None

    def anew(self) -> Any:
        """Of other gradients than the step's, whose own figures stay as they are."""
        kept = vars(self._optimizer).get("grad_norms_by_group")
        self.forget()
        try:
            if kept is not None:
                self._optimizer.grad_norms_by_group = {}
            return self()
        finally:
            if kept is not None:
                self._optimizer.grad_norms_by_group = kept

    @torch.no_grad()
    def __call__(self) -> Any:
        """Collective, once the step's gradients are ready."""
        optimizer = self._optimizer
        norm = optimizer.get_grad_norm() if self._main is None else self._main  # clipping may be off
        if hasattr(optimizer, "_compute_grad_norms_by_group"):
            groups = (
                getattr(optimizer, "grad_norms_by_group", None) or optimizer._compute_grad_norms_by_group()
            )
            for other in groups.values():
                norm = (norm * norm + other * other) ** 0.5
        if rest := [grad for grad in map(_gradient, self._find_uncounted()) if grad is not None]:
            norm = norm + 0 * torch.nn.utils.get_total_norm(rest).float()
        return norm

    def _find_uncounted(self) -> list[torch.Tensor]:
        if self._uncounted is None:
            self._uncounted = []
            for wrapper in self._wrappers:
                select = (
                    getattr(wrapper, "get_grads_for_grad_norm", None) or wrapper.get_main_grads_for_grad_norm
                )
                groups = getattr(self._optimizer, "grad_norms_by_group", ())
                counted = {id(local(grad)) for grads in (select(), *map(select, groups)) for grad in grads}
                self._uncounted += [p for p in wrapper.get_parameters() if id(_gradient(p)) not in counted]
        return self._uncounted


def _gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    grad = getattr(parameter, "decoupled_grad", None)
    grad = parameter.grad if grad is None else grad
    return None if grad is None else local(grad)
