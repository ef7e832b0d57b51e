"""A batch that every pass computes with the same random numbers."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from fp8guard.auditing.sketch import Sketch, sketch
from fp8guard.training.rerun.runner import LossClosure
from fp8guard.training.state import rng

_CHANGED = 0.01  # well above what an encoder's unordered sums could do to its output


def _copies(states: dict[str, Any]) -> dict[str, Any]:
    return {
        n: each.clone_state() if isinstance(each, torch.Generator) else each for n, each in states.items()
    }


def _saved_generators() -> Callable[[], None]:
    """Returns what puts them back. Megatron's dropout draws from generators of its own."""
    megatron = sys.modules.get("megatron.core.tensor_parallel.random")
    tracker: Any = getattr(megatron, "_CUDA_RNG_STATE_TRACKER", None)
    state, tracked = rng.full_state(), _copies(tracker.get_states()) if tracker else {}

    def restore() -> None:
        rng.restore(state)
        if tracked:
            tracker.set_states(_copies(tracked))

    return restore


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    restore = _saved_generators()
    try:
        yield
    finally:
        restore()


class Batch:
    def __init__(self, compute_loss: LossClosure) -> None:
        self.compute_loss = compute_loss
        self.changed = False  # the last pass gave the model other inputs than the first
        self._rewind = _saved_generators()
        self._calls: list[dict[str, Any]] = []
        self._inputs: Sketch | None = None

    @contextlib.contextmanager
    def repeated(self, model: torch.nn.Module) -> Iterator[None]:
        counter = itertools.count()

        def on_call(_: Any, args: Any, kwargs: Any) -> None:
            # Stochastic rounding draws numbers too, which would change a later micro-batch's dropout.
            if (call := next(counter)) < len(self._calls):
                rng.restore(self._calls[call])
            else:
                self._calls.append(rng.torch_state())
            if call == 0:
                self._note_inputs(pytree.tree_leaves((args, kwargs)))

        self._rewind()
        with model.register_forward_pre_hook(on_call, with_kwargs=True):
            yield

    def _note_inputs(self, leaves: Sequence[Any]) -> None:
        inputs = sketch(leaf.detach() for leaf in leaves if type(leaf) is torch.Tensor and not leaf.is_nested)
        if self._inputs is None:
            self._inputs = inputs
        self.changed = bool(np.linalg.norm(inputs - self._inputs) > _CHANGED * np.linalg.norm(inputs))
