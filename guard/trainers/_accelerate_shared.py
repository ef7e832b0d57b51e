"""Judge each step of the optimizers that an Accelerator has prepared. Hugging Face's Trainer uses one too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.trainers.patches import silenced
from fp8guard.trainers.trainer_guard import TrainerGuard, attach_guard

_UPDATING_ELSEWHERE = {
    "DEEPSPEED": "DeepSpeed",
    "MEGATRON_LM": "Accelerate's Megatron-LM plugin",
    "XLA": "XLA",
}


def require_supported(accelerator: Any) -> None:
    name = _UPDATING_ELSEWHERE.get(accelerator.distributed_type.value)
    if name := name or (accelerator.has_lomo_optimizer and "LOMO"):
        raise GuardError(
            f"The guard cannot stop an update under {name}, which does not hand the gradients to "
            "optimizer.step(). Train with DDP or FSDP2 and a torch optimizer."
        )


def _plain(optimizer: Any) -> Any:
    """The loss scaler knows an optimizer by the one inside Accelerate's wrappers."""
    return _plain(optimizer.optimizer) if hasattr(optimizer, "gradient_state") else optimizer


def start(
    accelerator: Any, model: Any, optimizers: Sequence[Any], options: Mapping[str, Any]
) -> TrainerGuard:
    require_supported(accelerator)
    plain = [_plain(optimizer) for optimizer in optimizers]
    guard = attach_guard(model, plain, {**options, "scaler": accelerator.scaler})

    def unreported(clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        guard.measure()
        with silenced(accelerator, "unscale_gradients"):
            return clip(*args, **kwargs)

    def by_norm(clip: Callable[..., Any], parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        if not accelerator.sync_gradients:
            return clip(parameters, max_norm, norm_type)
        if "clip_grad_norm" in options and max_norm != float("inf"):
            raise GuardError("Both the loop and the guard clip the gradients. Leave out clip_grad_norm=.")
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        trained = sum(len(group["params"]) for optimizer in plain for group in optimizer.param_groups)
        if guard.unclipped_norm is not None or norm_type != 2 or len(parameters) < trained:
            return unreported(clip, parameters, max_norm, norm_type)
        guard.unclipped_norm = clip(parameters, max_norm, norm_type)
        return guard.unclipped_norm

    def by_value(clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return unreported(clip, *args, **kwargs) if accelerator.sync_gradients else clip(*args, **kwargs)

    guard.patches.wrap(accelerator, "clip_grad_norm_", by_norm)
    guard.patches.wrap(accelerator, "clip_grad_value_", by_value)
    return guard


def drop_update(optimizer: Any) -> None:
    """All that `step` does besides updating, such that the schedule still advances."""
    if optimizer.scaler is not None:
        optimizer.scaler.update()
    while hasattr(optimizer, "gradient_state"):
        optimizer._is_overflow, optimizer._opt_called = False, True
        optimizer = optimizer.optimizer
