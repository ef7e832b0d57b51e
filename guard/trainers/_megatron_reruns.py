"""Keep the micro-batches that Megatron's schedule draws, so that the guard can run the step again."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import wrapt
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules
from torch.utils import _pytree as pytree

from fp8guard.errors import GuardError
from fp8guard.trainers._megatron_checks import NanChecks
from fp8guard.trainers._megatron_losses import Losses
from fp8guard.trainers._megatron_norm import WholeNorm
from fp8guard.trainers._megatron_weights import MegatronCopies, bucket_groups
from fp8guard.trainers.side_effects import fresh, undone
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.options import listed
from fp8guard.training.rerun import generators
from fp8guard.training.rerun.step_reruns import MeasuringReplay

_SCHEDULES = ("no_pipelining", "pipelining_with_interleaving", "pipelining_without_interleaving")
# Where passes add up figures for the log: a module, and a path of attributes in it.
_LOGGED = (
    ("megatron.core.transformer.moe.moe_logging", "_MOE_METRICS_TRACKER"),
    ("megatron.core.transformer.moe.moe_utils", "_MOE_LAYER_WISE_LOGGING_TRACKER"),
    ("megatron.core.transformer.multi_token_prediction", "MTPLossLoggingHelper.tracker"),
    ("megatron.core.transformer.experimental_attention_variant.dsa", "DSAIndexerLossLoggingHelper.tracker"),
    ("megatron.training.training", "_seqlen_stats_in_iteration"),
)


class _Batches(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """The loop's data iterator in all else. Tensors are not copied, since a mask may take megabytes."""

    def __init__(self, iterator: Any) -> None:
        super().__init__(iterator)
        self._self_kept: list[Any] = []
        self._self_versions: list[tuple[torch.Tensor, int]] = []
        self._self_again: Iterator[Any] | None = None

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        if self._self_again is not None:
            return fresh(next(self._self_again))
        batch = next(self.__wrapped__)
        self._self_kept.append(copy.copy(batch))
        tensors = (each for each in pytree.tree_leaves(batch) if torch.is_tensor(each))
        self._self_versions += [(each, each._version) for each in tensors if not each.is_inference()]
        return batch

    def start_again(self) -> None:
        if any(tensor._version != version for tensor, version in self._self_versions):
            raise GuardError("the step changes its batch in place")
        self._self_again = iter(self._self_kept)


class _Call(NamedTuple):
    schedule: Callable[..., Any]
    arguments: dict[str, Any]
    batches: list[_Batches]
    randomness: dict[str, Any]


class Reruns(MeasuringReplay):
    """A `replay` for the step under way. A loop that looked up its schedule before attach has none."""

    def __init__(
        self,
        guard: TrainerGuard,
        chunks: list[Any],
        *,
        optimizer: Any,
        norm: WholeNorm,
        losses: Losses,
        checks: NanChecks,
        copies: MegatronCopies,
        counters: Sequence[Any],
    ) -> None:
        """`counters` are the loop's own objects that a pass adds to."""
        self._chunks, self._optimizer, self._counters = chunks, optimizer, counters
        self._norm, self._losses, self._checks, self._copies = norm, losses, checks, copies
        self._calls: list[_Call] = []
        for name in _SCHEDULES:
            guard.patches.wrap(schedules, f"forward_backward_{name}", self._keep)
        guard.patches.wrap(optimizer, "zero_grad", self._zero_grad)
        guard.patches.on_undo(self.forget)

    def _keep(self, schedule: Callable[..., Any], **arguments: Any) -> Any:
        ours = listed(arguments["model"])[0] in self._chunks
        if ours and not arguments.get("forward_only"):
            given = arguments["data_iterator"]
            every = given if isinstance(given, list) else [given]
            every = [_Batches(each) if hasattr(each, "__next__") else each for each in every]
            if batches := [each for each in every if isinstance(each, _Batches)]:
                arguments["data_iterator"] = every if isinstance(given, list) else every[0]
            self._calls.append(_Call(schedule, arguments, batches, generators.capture()))
        return schedule(**arguments)

    def _zero_grad(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.forget()
        original(*args, **kwargs)

    def forget(self) -> None:
        self._calls = []

    @property
    def possible(self) -> bool:
        """A step that takes its data from elsewhere than the schedule's iterator would get other data."""
        reads = (
            parallel_state.is_pipeline_first_stage() and not parallel_state.get_tensor_model_parallel_rank()
        )
        drew = all(any(each._self_kept for each in call.batches) for call in self._calls)
        return bool(self._calls) and (drew or not reads)

    def __call__(self) -> torch.Tensor | None:
        with self._unnoticed(), self._checks.paused(), self._losses.diverted() as losses:
            self._copies.before_rerun(self._chunks)
            for call in self._calls:
                for batches in call.batches:
                    batches.start_again()
                generators.restore(call.randomness)
                call.schedule(**call.arguments)
            self._optimizer.prepare_grads()
            self.grad_norm = self._norm.anew()
        if not losses:
            return None
        means = torch.stack([each[0].float().reshape(()) for each in losses])
        weights = means.new_tensor([float(each[1]) if len(each) > 1 else 1.0 for each in losses])
        return (means * weights).sum() / weights.sum().clamp(min=1e-9)

    @contextlib.contextmanager
    def _unnoticed(self) -> Iterator[None]:
        modules = [module for chunk in self._chunks for module in chunk.modules()]
        attention = [module for module in modules if hasattr(module, "current_max_attn_logits")]
        with contextlib.ExitStack() as stack:
            for owner in (*self._counters, *_logged()):
                stack.enter_context(undone(owner))
            for module in attention:  # QK clipping is yet to read the step's
                stack.callback(setattr, module, "current_max_attn_logits", module.current_max_attn_logits)
                module.current_max_attn_logits = None
            for config in (chunk.config for chunk in self._chunks):  # a failure would leave them running
                stack.callback(setattr, config, "timers", config.timers)
                config.timers = None
            stack.callback(self._finish_communication)
            yield

    def _finish_communication(self) -> None:
        """A pass that failed half-way has left some under way, and Megatron's next one would not start."""
        for group in bucket_groups(self._chunks):
            for name in ("param_gather_handle", "grad_reduce_handle"):
                if (handle := getattr(group, name)) is not None:
                    handle.wait()
                    setattr(group, name, None)
            group.param_gather_dispatched = False
        self._copies.note_end_of_pass()


def _logged() -> Iterator[Any]:
    for module, path in _LOGGED:
        found: Any = sys.modules.get(module)
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is not None:
            yield found
