"""Where Megatron's training passes begin and end. A trial lends the model a snapshot only in between."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.pipeline_parallel import schedules

from fp8guard.hooks import capture
from fp8guard.trainers._megatron_weights import MegatronCopies
from fp8guard.trainers.patches import Patches
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.options import listed

# These call a model's layers themselves, to overlap the experts' communication.
_COMBINED = ("combined_1f1b_schedule_for_no_pipelining", "combined_1f1b_schedule_for_interleaved_pipelining")


class Passes:
    """One run of a schedule is one pass, with all its micro-batches and virtual stages.

    A loop may have looked up its schedule before the guard came, so that cannot be wrapped. Instead a pass
    begins with the first call of a chunk, and ends once the gradients are finalized, or else at the next
    evaluation or update. Only data-parallel peers communicate at either end, so stages may begin at any time.
    """

    def __init__(self, guard: TrainerGuard, chunks: list[Any], copies: MegatronCopies) -> None:
        self._guard, self._chunks, self._copies = guard, chunks, copies
        self._open: contextlib.ExitStack | None = None
        with guard.training_pass():  # from now on the guard watches no module's calls itself
            pass
        for chunk in chunks:
            guard.patches.wrap(chunk, "forward", functools.partial(self._forward, chunk))
        for name in (name for name in _COMBINED if hasattr(schedules, name)):
            guard.patches.wrap(schedules, name, self._combined)
        guard.patches.wrap(FullCudaGraphWrapper, "__call__", self._full_graph)
        guard.patches.on_undo(self.end)

    def _forward(self, chunk: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if chunk.training and torch.is_grad_enabled():
            self._begin()
        elif self._open is not None and not capture.capturing():
            self.end()
        return original(*args, **kwargs)

    def _combined(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin()
        return original(*args, **kwargs)

    def _full_graph(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A replay calls no module, and a capture must not record the exchange of weights."""
        if kwargs["forward_only"] or listed(kwargs["model"])[0] not in self._chunks:
            return original(*args, **kwargs)
        self._begin(until_finalized=False)
        try:
            return original(*args, **kwargs)
        finally:
            self.end()

    def _begin(self, *, until_finalized: bool = True) -> None:
        if self._open is not None or capture.capturing():
            return
        self._open = contextlib.ExitStack()
        self._open.enter_context(self._guard.training_pass())
        config = getattr(self._chunks[0], "config", None)
        if until_finalized and getattr(config, "finalize_model_grads_func", None):
            self._open.callback((patches := Patches()).undo)  # the loop may set another between passes
            patches.wrap(config, "finalize_model_grads_func", self._finalize)

    def _finalize(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self.end()
        return result

    def end(self) -> None:
        self._copies.note_end_of_pass()
        stack, self._open = self._open, None
        if stack is not None:
            stack.close()
