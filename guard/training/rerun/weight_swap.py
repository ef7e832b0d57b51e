"""Lend the model a snapshot's weights for a training pass. At all other times it holds its own."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.autograd import Variable
from torch.nn import Module
from torch.utils import _pytree as pytree

from fp8guard.hooks.inert import InertInCopies
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.state.disk_buffers import DiskBuffers
from fp8guard.training.state.host_buffers import HostBuffers
from fp8guard.training.state.memory import MemoryPlan
from fp8guard.training.state.training_state import FP8, Snapshot, TrainingState


class WeightSwap(Callback):
    """The optimizer's state stays, so a step whose passes ran on the snapshot must not update the weights.

    Between two passes a loop may evaluate, average, save or load the model. So an armed snapshot goes in only
    for the length of a pass, and the model's weights are set aside anew each time:

    - A trainer integration encloses each pass, forward and backward, in `guard.training_pass()`. Once it has,
      nothing else is watched. Every rank must enter and leave the block together.
    - In any other loop, a pass is one outermost call of a module with gradients enabled and in the mode that
      it trains in, or the backward pass through such a call's result. If no call is seen, as inside a
      compiled function or a CUDA graph, the snapshot never goes in.
    """

    def __init__(
        self,
        model: Module,
        state: TrainingState,
        fp8: Fp8Layers,
        memory: MemoryPlan,
        ranks: Ranks,
        run_dir: Path,
    ) -> None:
        self._model, self._state, self._fp8, self._memory, self._ranks = model, state, fp8, memory, ranks
        self._run_dir = run_dir
        self._own, self._own_amax = HostBuffers(), fp8.last_amax.copy()
        self._armed: Snapshot | None = None
        self._scales: dict[str, torch.Tensor] = {}
        self._hooks = contextlib.ExitStack()
        self._lent = self._declared = False
        self.used = False
        """Whether the last step's passes ran on the snapshot."""

    @property
    def size(self) -> int:
        """Bytes of host memory that the model's own weights take meanwhile."""
        return sum(tensor.nbytes for tensor in self._state.weights().values())

    def has_room(self, copies: int) -> bool:
        """Collective. The disk will do for the weights."""
        room = self._memory.fits(copies * self.size)
        with contextlib.suppress(OSError):
            room = room or shutil.disk_usage(self._run_dir).free > self.size * self._ranks.size
        return all(self._ranks.all_gather_object(room))

    def set_aside(self) -> None:
        """Copy the model's weights to the host. It does not communicate."""
        if not self._own.tensors and not self._memory.fits(self.size):
            self._own = DiskBuffers(self._run_dir)
        self._own.fill(self._state.weights())

    @contextlib.contextmanager
    def lent(self, snapshot: Snapshot) -> Iterator[None]:
        """Collective, and after `set_aside`."""
        try:
            self._put_in(snapshot)
            yield
        finally:
            self.put_back()

    def _put_in(self, snapshot: Snapshot) -> None:
        self._lent = True
        self._write(snapshot.tensors)

    def put_back(self) -> None:
        if self._lent:
            with self._state.integrity.restoring("The return from a snapshot's weights", everything=False):
                self._write(self._own.tensors)
            self._lent = False

    @torch.no_grad()
    def _write(self, saved: Mapping[str, torch.Tensor]) -> None:
        """Not by `load_weights`, which would drop what a backward pass has yet to use."""
        self._state.restore_weights(saved, self._state.parameters())
        for name, tensor in self._fp8.state().items():
            if (source := saved.get(FP8 + name)) is not None and source.shape == tensor.shape:
                tensor.copy_(source)
        self._state.weights_changed()
        torch.clear_autocast_cache()  # an enclosing autocast would go on using its casts of the others

    def arm(self, snapshot: Snapshot) -> None:
        """Collective, between steps. The next step's passes are to run on this snapshot."""
        self.disarm()
        self._state.complete_update()
        self._armed, self._own_amax, self.used = snapshot, self._fp8.last_amax.copy(), False
        # A backward pass that raises never reaches its end, and the loop may then save or load.
        net = InertInCopies(lambda *_: self.put_back())
        for module in self._state.modules():
            self._hooks.enter_context(module.register_state_dict_pre_hook(net))
            self._hooks.enter_context(module.register_load_state_dict_pre_hook(net))
        if not self._declared:
            for module, training in list(_callable_from_python(self._model)):
                self._hooks.enter_context(_intercepted(module, _Interceptor(module, training, self)))

    @contextlib.contextmanager
    def training_pass(self) -> Iterator[None]:
        self._declared = True
        began = self.begin_pass()
        try:
            yield
        finally:
            if began:
                self.end_pass(None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin_pass(self) -> bool:
        """False if there is nothing to do, since no snapshot is armed or a pass is under way."""
        if self._armed is None or self._lent:
            return False
        if not self.used:
            self.used, self._scales = True, {name: t.clone() for name, t in self._fp8.state().items()}
        self.set_aside()
        self._put_in(self._armed)
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def end_pass(self, result: Any) -> Any:
        self.put_back()
        return pytree.tree_map_only(torch.Tensor, self._with_backward, result)

    def _with_backward(self, output: torch.Tensor) -> torch.Tensor:
        """Recomputation must meet the weights that the forward pass did. A clone's hook precedes FSDP's."""
        if output.requires_grad:
            output = output.clone()
            output.register_hook(self._on_backward)
        return output

    def _on_backward(self, _: torch.Tensor) -> None:
        if self.begin_pass():
            # DDP and FSDP queue callbacks of their own later, and those must come first.
            queue = Variable._execution_engine.queue_callback
            queue(lambda: queue(self.put_back))

    def disarm(self) -> None:
        self.put_back()
        self._hooks.close()
        self._armed = None

    def release(self) -> None:
        """The copy of the weights is no longer needed."""
        self.disarm()
        self._own = HostBuffers()

    def pre_step(self) -> None:
        self.used &= self._armed is not None
        self.disarm()

    def flags(self) -> Flags:
        return {Flag.ON_SNAPSHOT: self.used}

    def post_decision(self, step: Step) -> None:
        if self.used:  # the autocast updates the scales as it ends, which is outside any call of the model
            self._fp8.restore(self._scales)
            self._fp8.last_amax[:] = self._own_amax


def _callable_from_python(
    module: Module, training: Sequence[Module] = ()
) -> Iterator[tuple[Module, Sequence[Module]]]:
    """Every module that is not inside a compiled one, and those on its path that are in training mode."""
    training = [*training, module] if module.training else training
    yield module, training
    if module._compiled_call_impl is None and "_orig_mod" not in module._modules:
        for child in module.children():
            yield from _callable_from_python(child, training)


class _Interceptor:
    def __init__(self, module: Module, training: Sequence[Module], swap: WeightSwap) -> None:
        self._training, self._swap = training, swap
        self._call = module._compiled_call_impl or module._call_impl

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._begins_pass():
            return self._call(*args, **kwargs)
        try:
            result = self._call(*args, **kwargs)
        except BaseException:
            self._swap.end_pass(None)
            raise
        return self._swap.end_pass(result)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begins_pass(self) -> bool:
        training = torch.is_grad_enabled() and all(module.training for module in self._training)
        # A reentrant recomputation has had its forward pass, and so its loss, without gradients.
        late = torch._C._current_graph_task_id() != -1 and not self._swap.used
        return training and not late and self._swap.begin_pass()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has None in its place."""
        return type(None), ()


# Under a compiled wrapper it then runs as plain Python, and the graph beneath it stays as it is.
torch._dynamo.eval_frame.skip_code(_Interceptor.__call__.__code__)


@contextlib.contextmanager
def _intercepted(module: Module, ours: _Interceptor) -> Iterator[None]:
    """Unlike a hook, this encloses the module's hooks and its compiled graph, and Megatron allows it."""
    before, module._compiled_call_impl = module._compiled_call_impl, ours
    try:
        yield
    finally:
        if module._compiled_call_impl is ours:
            module._compiled_call_impl = before
