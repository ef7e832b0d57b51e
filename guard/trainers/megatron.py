"""Guard a Megatron Core training loop."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.pipeline_parallel import schedules

from fp8guard.errors import GuardError
from fp8guard.hooks import capture
from fp8guard.trainers import settings
from fp8guard.trainers._megatron_norm import WholeNorm
from fp8guard.trainers._megatron_passes import Passes
from fp8guard.trainers._megatron_weights import QkClipping, master_shards, weight_copies
from fp8guard.trainers.trainer_guard import TrainerGuard, attach_guard
from fp8guard.training.distributed.wrappers import without_megatron_wrappers
from fp8guard.training.options import OptionError, listed


def attach(model: Any, optimizer: Any, *, scheduler: Any = None, **options: Any) -> TrainerGuard:
    """Guard every `optimizer.step()`, on every rank. It reports failure for a step that the guard drops.

    `model` is the chunk or the list of chunks that the optimizer was made for, and `scheduler` the
    `OptimizerParamScheduler`. The options are those of `fp8guard.attach`.
    """
    return attach_to(model, optimizer, scheduler, options, [])


def attach_to(
    model: Any, optimizer: Any, scheduler: Any, options: dict[str, Any], switches: list[tuple[Any, str]]
) -> TrainerGuard:
    """`switches` are the attributes, each with its owner, that turn on the loop's own checks for NaN."""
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
    chunks, wrappers = listed(model), list(_wrappers(optimizer))
    if not wrappers:
        raise GuardError("This rank's optimizer holds no parameters. Every rank must train some.")
    schedule = None if scheduler is None else _Schedule(scheduler)
    scalers = [each.grad_scaler for each in wrappers if getattr(each, "grad_scaler", None)]
    options = settings.clipped_once(options, optimizer.config.clip_grad, "clip_grad")
    options |= {"scheduler": schedule, "scaler": _Scalers(scalers) if scalers else None}
    copies = options["gather_weights"] = weight_copies(chunks, wrappers, options.get("gather_weights"))
    copies.master_shards = master_shards(wrappers)
    if any(getattr(getattr(chunk, "config", None), "cuda_graph_impl", "none") != "none" for chunk in chunks):
        options["cuda_graphs"] = True
    # The inner optimizers hold the FP32 masters, so a rollback restores those with the model's weights.
    guard = attach_guard(_named_stages(chunks), [each.optimizer for each in wrappers], options)
    _Steps(guard, chunks, optimizer, schedule, _Losses(guard, chunks), Passes(guard, chunks, copies))
    copies.follow(guard.patches)
    switches = [*switches, *((getattr(c, "ddp_config", None), "check_for_nan_in_grad") for c in chunks)]
    if options.get("mode") != "observe":
        _take_over_nan_checks(guard, [each for each in switches if getattr(*each, False)])
    return guard


def _take_over_nan_checks(guard: TrainerGuard, switches: list[tuple[Any, str]]) -> None:
    """Megatron's own checks end the job before the verdict. This one comes after it."""
    if not switches:
        return
    names = " and ".join(dict.fromkeys(name for _, name in switches))

    def judge(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        allowed = original(*args, **kwargs)
        if allowed and guard.pending is not None and guard.pending.signals.get("nonfinite"):
            raise GuardError(
                f"Step {guard.steps} has a NaN or Inf loss or gradient, and no rule dropped it. Enforce a "
                f"rule on `nonfinite`, or turn off {names} to let it land."
            )
        return allowed

    for owner, name in switches:
        setattr(owner, name, False)
        guard.patches.on_undo(functools.partial(setattr, owner, name, True))
    guard.patches.wrap(guard, "judge", judge)
    guard.warn(f"the guard takes over {names}, so that a step with a NaN is dropped and the job goes on")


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


class _Losses:
    """The schedules call the loss function on the last stage only. The vote takes it to the others."""

    def __init__(self, guard: TrainerGuard, chunks: list[Any]) -> None:
        self._guard, self._models = guard, [without_megatron_wrappers(chunk) for chunk in chunks]
        self._copies = parallel_state.get_tensor_model_parallel_world_size()
        self._captured: list[tuple[Any, ...]] = []
        self._replayed = False
        if hasattr(schedules, "forward_step_calc_loss"):
            self._signature = inspect.signature(schedules.forward_step_calc_loss)
            guard.patches.wrap(schedules, "forward_step_calc_loss", self._calc_loss)

    def _calc_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = self._signature.bind(*args, **kwargs)
        loss_func, given = call.arguments["loss_func"], call.arguments
        training = (
            torch.is_grad_enabled()
            and given["model"].training
            and without_megatron_wrappers(given["model"]) in self._models
        )

        def observed(output: Any) -> Any:
            outputs = loss_func(output)
            if len(outputs) == 3:  # a sum over tokens, and their number
                self._note(outputs[0].detach() / outputs[1].clamp(min=1), outputs[1] / self._copies)
            else:
                self._note(outputs[0].detach().clone())
            return outputs

        if training and loss_func is not None and not given["collect_non_loss_data"]:
            given["loss_func"] = observed
        return original(*call.args, **call.kwargs)

    def _note(self, *values: Any) -> None:
        if capture.capturing():
            if self._replayed:  # a new capture replaces the graph
                self._captured, self._replayed = [], False
            self._captured.append(values)
        else:
            self._guard.observe(*values)

    def observe_replayed(self) -> None:
        """A full-iteration graph calls no loss function, but a replay refills its capture's tensors."""
        self._replayed = True
        for values in self._captured:
            self._guard.observe(*values)


class _Steps:
    """`step` copies `main_grad` to the masters, unscales, clips and then calls `step_with_ready_grads`."""

    def __init__(
        self,
        guard: TrainerGuard,
        chunks: list[Any],
        optimizer: Any,
        schedule: "_Schedule | None",
        losses: _Losses,
        passes: Passes,
    ) -> None:
        self._guard, self._schedule, self._losses, self._passes = guard, schedule, losses, passes
        self._allowed = True
        self._clipping = QkClipping(guard, chunks, guard.settle)
        self._wrappers = list(_wrappers(optimizer))
        self._norm = WholeNorm(guard.patches, optimizer, self._wrappers)
        guard.patches.wrap(optimizer, "step_with_ready_grads", self._update)
        guard.patches.wrap(optimizer, "step", self._step)
        guard.patches.wrap(optimizer, "zero_grad", self._zero_grad)
        if schedule is not None:
            guard.patches.wrap(schedule.scheduler, "step", schedule.note_increment)

    def _update(self, original: Callable[[], bool]) -> bool:
        self._guard.unclipped_norm = self._norm()
        self._allowed = self._guard.judge()
        return self._allowed and original()

    def _step(self, original: Callable[[], Any]) -> Any:
        guard = self._guard
        self._passes.end()
        guard.settle()
        self._norm.forget()
        self._losses.observe_replayed()
        result = original()
        if guard.pending is None:
            # Megatron has left the update out: for a norm above its threshold, or else for an overflow.
            guard.unclipped_norm = math.inf if result[1] is None else self._norm()
            self._allowed = guard.judge()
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
