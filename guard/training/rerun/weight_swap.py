"""Lend the model a snapshot's weights for one step's passes, and then give it its own back."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.compilation import Tracing, is_compiled, untraced
from fp8guard.hooks.inert import InertInCopies
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.state.host_buffers import HostBuffers
from fp8guard.training.state.memory import MemoryPlan
from fp8guard.training.state.training_state import Snapshot, TrainingState


class WeightSwap:
    """`has_room` and `begin` are collective. The optimizer's state stays, so no update may land meanwhile.

    The loop is the user's, and between two steps it may evaluate, copy, save or load the model. So the
    snapshot goes in only as the first training pass begins. Where no hook sees that, as in a compiled model,
    it goes in at once, and other hooks put the present weights back for whoever looks.
    """

    def __init__(
        self, model: torch.nn.Module, state: TrainingState, fp8: Fp8Layers, memory: MemoryPlan, ranks: Ranks
    ) -> None:
        self._model, self._state, self._fp8, self._memory, self._ranks = model, state, fp8, memory, ranks
        self._own = HostBuffers()
        self._own_amax = fp8.last_amax.copy()
        self._snapshot: Snapshot | None = None
        self._handles: list[RemovableHandle] = []
        self._training = False  # a training pass has begun on the snapshot
        self._hooks_see_passes = not is_compiled(model)
        self._active = False  # the model holds the snapshot's weights now

    def has_room(self, copies: int) -> bool:
        size = copies * sum(tensor.nbytes for tensor in self._state.weights().values())
        return all(self._ranks.all_gather_object(self._memory.fits(size)))

    def begin(self, snapshot: Snapshot) -> None:
        self.end()
        self._state.complete_update()
        self._hooks_see_passes &= not self._fp8.graphs.whole
        self._snapshot, self._training = snapshot, False
        looking, calling = InertInCopies(lambda *_: self.put_back()), untraced(self._on_call, Tracing())
        for module in self._state.modules():
            self._handles.append(module.register_state_dict_pre_hook(looking))
            self._handles.append(module.register_load_state_dict_pre_hook(looking))
        for module in self._model.modules() if self._hooks_see_passes else [self._model]:
            if module._compiled_call_impl is None:  # a hook would break its graph
                self._handles.append(module.register_forward_pre_hook(calling, prepend=True))
        if not self._hooks_see_passes:
            self._put_in(snapshot)

    def _on_call(self, *_: Any) -> None:
        if self._training or self._snapshot is None:
            return
        if not torch.is_grad_enabled():
            self.put_back()
            return
        self._training = True
        if not self._active:
            self._put_in(self._snapshot)

    def _put_in(self, snapshot: Snapshot) -> None:
        self._own.fill(self._state.weights())
        self._own_amax = self._fp8.last_amax.copy()
        self._active = True
        self._state.load_weights(snapshot.tensors)

    def put_back(self) -> None:
        if self._active:
            with self._state.integrity.restoring("The end of a trial's step", everything=False):
                self._state.load_weights(self._own.tensors)
                self._fp8.last_amax[:] = self._own_amax
                self._active = False

    def end_passes(self) -> bool:
        """Returns whether they ran on the snapshot."""
        active = self._active
        self._hooks_see_passes &= self._training
        self.end()
        return active

    def end(self) -> None:
        self.put_back()
        for handle in self._handles:
            handle.remove()
        self._snapshot, self._handles = None, []

    def release(self) -> None:
        """The trial is over, and its copy is no longer needed."""
        self.end()
        self._own = HostBuffers()
