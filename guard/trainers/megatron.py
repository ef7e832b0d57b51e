"""Guard a Megatron Core training loop."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import MegatronOptimizer

from fp8guard.errors import GuardError
from fp8guard.trainers import settings
from fp8guard.trainers._megatron_checks import NanChecks
from fp8guard.trainers._megatron_losses import Losses
from fp8guard.trainers._megatron_norm import WholeNorm
from fp8guard.trainers._megatron_passes import Passes
from fp8guard.trainers._megatron_reruns import Reruns
from fp8guard.trainers._megatron_weights import QkClipping, master_shards, weight_copies
from fp8guard.trainers.trainer_guard import TrainerGuard, attach_guard
from fp8guard.training.distributed.wrappers import without_megatron_wrappers
from fp8guard.training.options import OptionError, listed
from fp8guard.training.waiting import TRAINER


def attach(
    model: Any, optimizer: Any, *, scheduler: Any = None, replay: bool = True, **options: Any
) -> TrainerGuard:
    """Guard every `optimizer.step()`, on every rank. It reports failure for a step that the guard drops.

    `model` is the chunk or the list of chunks that the optimizer was made for, and `scheduler` the
    `OptimizerParamScheduler`. `replay=False` keeps the guard from running a step's passes again to find an
    incident's cause. The options are those of `fp8guard.attach`.
    """
    return attach_to(model, optimizer, scheduler, options, replay=replay)


def attach_to(
    model: Any,
    optimizer: Any,
    scheduler: Any,
    options: dict[str, Any],
    *,
    replay: bool,
    counters: Sequence[Any] = (),
) -> TrainerGuard:
    """`counters` are the loop's own objects that a pass adds to, and that a rerun must leave as they were."""
    settings.check_replay(replay)
    if not isinstance(optimizer, MegatronOptimizer):
        raise OptionError(
            f"attach takes what get_megatron_optimizer returns, not a {type(optimizer).__name__}. "
            "For a torch optimizer, use fp8guard.attach."
        )
    options = settings.checked(options, supplied=("scaler",))
    if getattr(optimizer.config, "optimizer_cuda_graph", False):
        raise GuardError(
            "The optimizer's step runs from a CUDA graph, where the guard cannot drop an update. "
            "Leave out --optimizer-cuda-graph."
        )
    if not parallel_state.is_initialized():
        raise GuardError(
            "The guard finds the stages in megatron.core.parallel_state, which is not initialized. "
            "Under Megatron-Bridge, set dist.use_decentralized_pg=False."
        )
    chunks, wrappers = listed(model), list(_wrappers(optimizer))
    if not wrappers:
        raise GuardError("This rank's optimizer holds no parameters. Every rank must train some.")
    schedule = None if scheduler is None else _Schedule(scheduler)
    scalers = [each.grad_scaler for each in wrappers if getattr(each, "grad_scaler", None)]
    options = settings.clipped_once(options, optimizer.config.clip_grad, "clip_grad")
    options |= {"scheduler": schedule, "scaler": _Scalers(scalers) if scalers else None}
    copies = options["gather_weights"] = weight_copies(chunks, wrappers, options.get("gather_weights"))
    copies.master_shards = master_shards(wrappers)
    if uses_graphs(chunks):
        options["cuda_graphs"] = True
    # The inner optimizers hold the FP32 masters, so a rollback restores those with the model's weights.
    guard = attach_guard(_named_stages(chunks), [each.optimizer for each in wrappers], options, waits=TRAINER)
    checks = NanChecks(guard, chunks, enforcing=options.get("mode") != "observe")
    losses, norm, reruns = Losses(guard, chunks), WholeNorm(guard.patches, optimizer, wrappers), None
    # A loss scaler has moved on by the time of the verdict, and FSDP's gradients cannot be set aside.
    if replay and not scalers and not options.get("cuda_graphs") and hasattr(chunks[0], "bucket_groups"):
        parts = {"optimizer": optimizer, "norm": norm, "losses": losses, "checks": checks, "copies": copies}
        reruns = Reruns(guard, chunks, counters=counters, **parts)
    _Steps(guard, chunks, optimizer, schedule, losses, Passes(guard, chunks, copies), norm, reruns)
    copies.follow(guard.patches)
    return guard


def uses_graphs(chunks: list[Any]) -> bool:
    return any(
        getattr(getattr(chunk, "config", None), "cuda_graph_impl", "none") != "none" for chunk in chunks
    )


def _wrappers(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for each in optimizer.chained_optimizers:
            yield from _wrappers(each)
    elif optimizer.optimizer is not None:  # or it is a stub
        yield optimizer


def _named_stages(chunks: list[Any]) -> Any:
    """Every pipeline stage numbers its layers from 0, and the guard takes equal names for replicas."""
    rank = parallel_state.get_pipeline_model_parallel_rank()
    size = parallel_state.get_pipeline_model_parallel_world_size()
    if size * len(chunks) <= 1 or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        return [without_megatron_wrappers(chunk) for chunk in chunks]
    return torch.nn.ModuleDict(
        {f"stage{i * size + rank}": without_megatron_wrappers(chunk) for i, chunk in enumerate(chunks)}
    )


class _Steps:
    """`step` copies `main_grad` to the masters, unscales, clips and then calls `step_with_ready_grads`."""

    def __init__(
        self,
        guard: TrainerGuard,
        chunks: list[Any],
        optimizer: Any,
        schedule: "_Schedule | None",
        losses: Losses,
        passes: Passes,
        norm: WholeNorm,
        reruns: Reruns | None,
    ) -> None:
        self._guard, self._schedule, self._losses, self._passes = guard, schedule, losses, passes
        self._allowed = True
        self._clipping = QkClipping(guard, chunks, guard.settle)
        self._wrappers = list(_wrappers(optimizer))
        self._norm, self._reruns = norm, reruns
        guard.patches.wrap(optimizer, "step_with_ready_grads", self._update)
        guard.patches.wrap(optimizer, "step", self._step)
        guard.patches.wrap(optimizer, "zero_grad", self._zero_grad)
        if schedule is not None:
            guard.patches.wrap(schedule.scheduler, "step", schedule.note_increment)

    def _update(self, original: Callable[[], bool]) -> bool:
        self._judge(self._norm())
        return self._allowed and original()

    def _judge(self, norm: Any) -> None:
        reruns, self._guard.unclipped_norm = self._reruns, norm
        self._allowed = self._guard.judge(replay=reruns if reruns is not None and reruns.possible else None)
        if reruns is not None:
            reruns.forget()

    def _step(self, original: Callable[[], Any]) -> Any:
        guard = self._guard
        self._passes.end()
        guard.settle()
        self._norm.forget()
        self._losses.observe_replayed()
        result = original()
        if guard.pending is None:
            # Megatron has left the update out: for a norm above its threshold, or else for an overflow.
            self._judge(math.inf if result[1] is None else self._norm())
        for wrapper in self._wrappers:
            _give_back_gradients(wrapper)
        if not self._clipping.follows(dropped=not self._allowed):
            guard.settle()
        if not self._allowed and self._schedule is not None:
            self._schedule.step()
        return result

    def _zero_grad(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._guard.settle()  # the loop did not clip after all
        original(*args, **kwargs)


def _give_back_gradients(wrapper: Any) -> None:
    """FSDP version 2 casts its gradients, and only an update undoes that. A stub's update does no more."""
    if getattr(wrapper, "_casted_grads", None):
        wrapper.is_stub_optimizer = True
        try:
            type(wrapper).step_with_ready_grads(wrapper)
        finally:
            wrapper.is_stub_optimizer = False


class _Schedule:
    """Megatron holds its schedule on a failed step. The guard's follows the data."""

    def __init__(self, scheduler: Any) -> None:
        if not hasattr(scheduler, "num_steps"):
            raise OptionError(
                f"scheduler must be an OptimizerParamScheduler, not a {type(scheduler).__name__}."
            )
        self.scheduler, self._increment = scheduler, 0

    def note_increment(self, original: Callable[[int], None], increment: int) -> None:
        self._increment = increment
        original(increment)

    def step(self) -> None:
        self.scheduler.step(self._increment)

    def state_dict(self) -> dict[str, int]:
        return {"num_steps": self.scheduler.num_steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.scheduler.num_steps = state["num_steps"]  # its own load adds to the count


class _Scalers:
    """Megatron's loss scalers in the shape of torch's. They have unscaled and agreed already."""

    def __init__(self, scalers: list[Any]) -> None:
        self._scalers = scalers

    def is_enabled(self) -> bool:
        return True

    def unscale_(self, _optimizer: Any) -> None:
        return None

    def _found_inf_per_device(self, _optimizer: Any) -> dict[Any, torch.Tensor]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"scalers": copy.deepcopy([scaler.state_dict() for scaler in self._scalers])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for scaler, saved in zip(self._scalers, state["scalers"], strict=False):
            scaler.load_state_dict(copy.deepcopy(saved))
