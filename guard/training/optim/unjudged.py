"""Notice an update that the guard has not judged."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.storage import local
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.events import EventLog
from fp8guard.training.optim.optimizers import Optimization

_GRADIENTS = ("grad", "decoupled_grad")


class UnjudgedUpdates(Callback):
    def __init__(self, optimization: Optimization, events: EventLog) -> None:
        self._events = events
        self._allowed = self._reported = False
        hook = untraced(self._on_update, Tracing())
        self._handles = [each.register_step_post_hook(hook) for each in optimization.hookable]

    def post_decision(self, step: Step) -> None:
        self._allowed = not (step.dropped or step.late)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._allowed = True
        try:
            yield
        finally:
            self._allowed = False

    def post_update(self, step: Step) -> None:
        self._allowed = False

    def _on_update(self, optimizer: Any, *_: Any) -> None:
        if self._allowed or self._reported or not _moves_weights(optimizer):
            return
        self._reported = True
        self._events.alert(
            "unjudged-update",
            f"{type(optimizer).__name__} has updated the weights without the guard's consent, so such "
            "steps are NOT guarded. Call guard.step in place of optimizer.step, or update between "
            "guard.decide and guard.finish, and only if decision.updated. Under a trainer, this means that "
            "the integration has missed its loop",
        )

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _moves_weights(optimizer: Any) -> bool:
    """Loading a checkpoint may step with no rate or with zero gradients, to have the state created."""
    groups = (group for group in optimizer.param_groups if group.get("lr") != 0)
    grads = (getattr(p, name, None) for group in groups for p in group["params"] for name in _GRADIENTS)
    return any(grad is not None and bool(local(grad).any()) for grad in grads)
