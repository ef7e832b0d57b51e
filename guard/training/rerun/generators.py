"""Give a batch the same random numbers each time that it is run."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.training.callbacks import Callback, Restore, Step
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.state import rng

_MOST_CALLS = 256


def _megatron_tracker() -> Any:
    """Megatron's dropout draws from generators of its own."""
    return getattr(sys.modules.get("megatron.core.tensor_parallel.random"), "_CUDA_RNG_STATE_TRACKER", None)


def _copies(states: dict[str, Any]) -> dict[str, Any]:
    return {name: s.clone_state() if isinstance(s, torch.Generator) else s for name, s in states.items()}


def capture() -> dict[str, Any]:
    """The generators that a pass draws from. Python's and NumPy's are too slow to copy on every step."""
    tracker = _megatron_tracker()
    return rng.torch_state() | ({"megatron": _copies(tracker.get_states())} if tracker else {})


def restore(state: dict[str, Any]) -> None:
    rng.restore(state)
    if state.get("megatron"):
        _megatron_tracker().set_states(_copies(state["megatron"]))


@contextlib.contextmanager
def kept() -> Iterator[None]:
    state = rng.full_state() | capture()
    try:
        yield
    finally:
        restore(state)


class BatchRandomness:
    """The generators as one batch found them: at its start, and at each call of the model.

    A loader may draw numbers before the model does, and stochastic rounding draws some between the calls.
    """

    def __init__(self) -> None:
        self.restart()
        self.drew_unrecorded = False
        """The last replay drew from Python's or NumPy's generator."""

    def restart(self) -> None:
        self._start, self._calls = capture(), list[dict[str, Any]]()
        self._next: int | None = None

    def listen(self, model: torch.nn.Module) -> RemovableHandle:
        return model.register_forward_pre_hook(untraced(self._on_call, Tracing()), prepend=True)

    def _on_call(self, *_: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if self._next is not None and self._next < len(self._calls):
            restore(self._calls[self._next])
        elif len(self._calls) < _MOST_CALLS:
            self._calls.append(capture())
        if self._next is not None:
            self._next += 1

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """The generators run on afterwards. All replays at least draw the same numbers as the first."""
        self._start = start = rng.full_state() | self._start
        restore(start)
        self._next = 0
        try:
            yield
        finally:
            self._next, after = None, rng.full_state()
            self.drew_unrecorded = any(after[source] != start[source] for source in ("python", "numpy"))


class StepRandomness(BatchRandomness, Callback):
    """That of the step under way. The model gets a hook only once the loop has passed `replay`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._model = model
        self._handle: RemovableHandle | None = None

    def on_rollback(self, restore: Restore | None) -> None:
        self.restart()

    def post_launch(self, flags: Flags) -> None:
        self.restart()

    def on_step_end(self, step: Step) -> None:
        if step.late:
            return
        self.restart()
        # A hook would break the graph of a model that is compiled in place.
        if (
            self._handle is None
            and step.votes.any(Flag.HAS_REPLAY)
            and self._model._compiled_call_impl is None
        ):
            self._handle = self.listen(self._model)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.remove()
