"""Lend the model a snapshot's weights for one step's passes, and then give it its own back."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.inert import InertInCopies
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.state.host_buffers import HostBuffers
from fp8guard.training.state.memory import MemoryPlan
from fp8guard.training.state.training_state import Snapshot, TrainingState


class WeightSwap:
    """Only `has_room` communicates. The optimizer's state is not touched, so no update may land meanwhile.

    The loop is the user's, and between two steps it may evaluate or save the model. Both must see the
    present weights, so hooks put those back for a `state_dict()` and for a call without gradients.
    """

    def __init__(
        self, model: torch.nn.Module, state: TrainingState, watch: Fp8Layers, memory: MemoryPlan, ranks: Ranks
    ) -> None:
        self._model, self._state, self._watch, self._memory, self._ranks = model, state, watch, memory, ranks
        self._own = HostBuffers()
        self._own_amax = watch.last_amax.copy()
        self._snapshot: Snapshot | None = None
        self._handles: list[RemovableHandle] = []
        self._training = False  # a training pass has begun on the snapshot
        self.active = False
        """Whether the model holds the snapshot's weights now."""

    def has_room(self, copies: int) -> bool:
        size = copies * sum(tensor.nbytes for tensor in self._state.weights().values())
        return all(self._ranks.all_gather_object(self._memory.fits(size)))

    def begin(self, snapshot: Snapshot) -> None:
        self.end()
        self._snapshot, self._training = snapshot, False
        saving = InertInCopies(lambda *_: self.put_back())
        self._handles = [module.register_state_dict_pre_hook(saving) for module in self._state.modules()]
        if self._model._compiled_call_impl is None:  # a hook would break its graph
            calling = untraced(self._on_call, Tracing())
            self._handles.append(self._model.register_forward_pre_hook(calling, prepend=True))
        self._put_in(snapshot)

    def _on_call(self, *_: Any) -> None:
        if self._training or self._snapshot is None:
            return
        if not torch.is_grad_enabled():
            self.put_back()
            return
        self._training = True
        if not self.active:
            self._put_in(self._snapshot)

    def _put_in(self, snapshot: Snapshot) -> None:
        self._own.fill(self._state.weights(), steady=())
        self._own_amax = self._watch.last_amax.copy()
        self.active = True
        self._state.load_weights(snapshot.tensors)

    def put_back(self) -> None:
        if self.active:
            with self._state.integrity.restoring("The end of a trial's step", everything=False):
                self._state.load_weights(self._own.tensors)
                self._watch.last_amax[:] = self._own_amax
                self.active = False

    def end(self) -> None:
        """The step's passes are over."""
        self.put_back()
        for handle in self._handles:
            handle.remove()
        self._snapshot, self._handles = None, []

    def release(self) -> None:
        """The trial is over, and its copy is no longer needed."""
        self.end()
        self._own = HostBuffers()
