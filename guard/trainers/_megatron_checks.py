"""Megatron's own checks for NaN stay on, since they find faulty GPUs. The verdict comes before their exit."""

import contextlib
import functools
import math
import socket
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state, rerun_state_machine
from megatron.core.rerun_state_machine import RerunState, RerunStateMachine, RerunValidationStatus

from fp8guard.errors import GuardError
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training import launcher

# After so many, the next rejection on that rank is Megatron's to handle, and it exits with its own code.
_MOST_TRANSIENT = 2
_MOST_IN_A_ROW = 8  # the default rules have by then tried a snapshot's weights


class _Rejection(NamedTuple):
    rank: int
    replica: int
    host: str
    device: int
    transient: bool


def rerunning() -> bool:
    """Whether Megatron is running the step's passes for a second time."""
    machine = rerun_state_machine._GLOBAL_RERUN_STATE_MACHINE
    return machine is not None and bool(machine.state == RerunState.RERUNNING_IN_PLACE)


def _replica() -> tuple[int, int]:
    """Which copy of the model this rank works for, and of how many. Experts pass a NaN on to their peers."""
    if parallel_state.get_expert_model_parallel_world_size() > 1:
        group = parallel_state.get_expert_data_parallel_group()
    else:
        group = parallel_state.get_data_parallel_group()
    return group.rank(), group.size()


class NanChecks:
    """Loops make them through the rerun state machine, which repeats a rejected step on the same GPU."""

    def __init__(self, guard: TrainerGuard, chunks: list[Any], *, enforcing: bool) -> None:
        self._guard, self._enforcing = guard, enforcing
        self._paused = self._in_use = False
        self._own: _Rejection | None = None
        self._transient = self._in_a_row = 0
        self._last_step = -1
        guard.patches.wrap(RerunStateMachine, "validate_result", self._validate)
        if not enforcing:
            return
        guard.patches.wrap(RerunStateMachine, "_log_validation_error_to_file", self._note)
        guard.patches.wrap(RerunStateMachine, "should_run_forward_backward", self._after_pass)
        guard.patches.wrap(guard, "judge", self._judge)
        for config in (getattr(chunk, "ddp_config", None) for chunk in chunks):
            # Only Megatron FSDP's check raises by itself.
            if config is not None and config.use_megatron_fsdp and config.check_for_nan_in_grad:
                config.check_for_nan_in_grad, self._in_use = False, True
                guard.patches.on_undo(functools.partial(setattr, config, "check_for_nan_in_grad", True))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the guard's own reruns, which the state machine does not expect."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _validate(
        self,
        original: Callable[..., None],
        machine: Any,
        result: Any,
        rejection_func: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._paused:
            return
        if not self._enforcing or rejection_func not in (torch.isnan, torch.isinf):
            original(machine, result, rejection_func, *args, **kwargs)
            return
        self._in_use = True
        if not self._is_faulty(result):
            args, kwargs["fatal"] = args[:3], False  # the fourth would be `fatal`
        original(machine, result, rejection_func, *args, **kwargs)
        if machine.restart_again_requested:  # the job is back on the same GPU, and may never get another
            machine.restart_again_requested, machine.continue_requested = False, True

    def _is_faulty(self, result: torch.Tensor) -> bool:
        if not rerunning():
            return False
        if math.isfinite(result):
            return self._transient >= _MOST_TRANSIENT
        return self._in_a_row >= _MOST_IN_A_ROW and self._last_step == self._guard.steps - 1

    def _note(
        self, original: Callable[..., None], machine: Any, status: Any, result: Any, message: str
    ) -> None:
        original(machine, status, result, message)
        if rerunning() and ("NaN" in message or "Inf" in message):
            differs = status == RerunValidationStatus.FIRST_RERUN_NOT_REPRODUCIBLE
            self._own = _Rejection(
                torch.distributed.get_rank(),
                _replica()[0],
                socket.gethostname(),
                torch.cuda.current_device(),
                differs and math.isfinite(result),
            )

    def _after_pass(self, original: Callable[..., bool], machine: Any, *args: Any, **kwargs: Any) -> bool:
        if rerunning() and machine.mode == rerun_state_machine.RerunMode.VALIDATE_RESULTS:
            self._compare_ranks()
        return original(machine, *args, **kwargs)

    def _compare_ranks(self) -> None:
        """Collective. A faulty GPU harms one replica. Bad weights or scales harm all, and bad data moves."""
        own, self._own = self._own, None
        every: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(every, own)
        rejections, step = list(filter(None, every)), self._guard.steps
        transient = [each for each in rejections if each.transient]
        if len({each.replica for each in transient}) > 1:
            return
        if places := [f"rank {each.rank} ({each.host}, device {each.device})" for each in transient]:
            self._guard.warn(
                f"step {step} gave a NaN or Inf on {', '.join(places[:8])}, and Megatron's rerun did "
                f"not. That GPU may be faulty. At {_MOST_TRANSIENT + 1} on one rank, Megatron ends the job"
            )
        alone = len({each.replica for each in rejections}) == 1 < _replica()[1]
        if own is not None and own.transient:
            self._transient += 1
            # A NaN also reaches the other stages, whose nodes are not to blame.
            if self._transient > _MOST_TRANSIENT and all(each.host == own.host for each in transient):
                why = f"{self._transient} NaNs on rank {own.rank} did not recur"
                launcher.ask_fault_tolerant_launcher("ExcludeThisNode", why, self._guard.warn)
        elif own is not None and alone:
            self._in_a_row = 1 + self._in_a_row * (self._last_step == step - 1)
            self._last_step = step

    def _judge(self, original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        allowed, decision = original(*args, **kwargs), self._guard.pending
        if allowed and self._in_use and decision is not None and decision.signals.get("nonfinite"):
            raise GuardError(
                f"Step {self._guard.steps} has a NaN or Inf loss or gradient, and no rule dropped it. "
                "Enforce a rule on `nonfinite`, or turn off Megatron's checks for NaN to let it land."
            )
        return allowed
