"""A batch that every pass computes with the same random numbers."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from fp8guard.auditing.sketch import Sketch, sketch
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.rerun.generators import BatchRandomness

_CHANGED = 0.01  # well above what an encoder's unordered sums could do to its output


class Batch:
    def __init__(self, compute_loss: LossClosure) -> None:
        self.compute_loss, self.randomness = compute_loss, BatchRandomness()
        self.changed = False  # the last pass gave the model other inputs than the first
        self._inputs: Sketch | None = None

    @contextlib.contextmanager
    def watched(self, model: torch.nn.Module) -> Iterator[None]:
        counter = itertools.count()

        def on_call(_: Any, args: Any, kwargs: Any) -> None:
            if next(counter) == 0:
                self._note_inputs(pytree.tree_leaves((args, kwargs)))

        with self.randomness.listen(model), model.register_forward_pre_hook(on_call, with_kwargs=True):
            yield

    def _note_inputs(self, leaves: Sequence[Any]) -> None:
        inputs = sketch(leaf.detach() for leaf in leaves if type(leaf) is torch.Tensor and not leaf.is_nested)
        if self._inputs is None:
            self._inputs = inputs
        self.changed = bool(np.linalg.norm(inputs - self._inputs) > _CHANGED * np.linalg.norm(inputs))
