"""Judge each step of the optimizers that an Accelerator has prepared. Hugging Face's Trainer uses one too."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.trainers.patches import Patches, silenced
from fp8guard.trainers.trainer_guard import TrainerGuard, attach_guard

Clipped = tuple[TrainerGuard, Sequence[Any], Mapping[str, Any]]  # with its optimizers and its options
_SAVES_ALONE = "one of Accelerate's processes may save alone, and a rollback has to come first"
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


def parameters(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def weights(optimizers: Iterable[Any]) -> set[int]:
    return set(map(id, parameters(optimizers)))


def start(
    accelerator: Any, model: Any, optimizers: Sequence[Any], options: Mapping[str, Any], *, waits: str | None
) -> TrainerGuard:
    require_supported(accelerator)
    plain = [_plain(optimizer) for optimizer in optimizers]
    options = {**options, "scaler": accelerator.scaler}
    to_act = _SAVES_ALONE if accelerator.num_processes > 1 else None
    return attach_guard(model, plain, options, waits=waits, waits_to_act=to_act)


def follow_clipping(
    patches: Patches, accelerator: Any, guards_of: Callable[[list[torch.Tensor]], Sequence[Clipped]]
) -> None:
    """Let the guards of the clipped parameters know the norm from before."""

    def clip(by_norm: bool, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        clipped = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not accelerator.sync_gradients or not (guards := guards_of(clipped)):
            return original(clipped, *args, **kwargs)
        given = dict(zip(("max_norm", "norm_type"), args, strict=False)) | kwargs
        (guard, optimizers, options), *others = guards
        if by_norm and options.get("clip_grad_norm") and given.get("max_norm") != float("inf"):
            raise GuardError("Both the loop and the guard clip the gradients. Leave out clip_grad_norm=.")
        whole = not others and guard.unclipped_norm is None and len(clipped) >= len(weights(optimizers))
        if by_norm and whole and given.get("norm_type", 2) == 2:
            guard.unclipped_norm = original(clipped, *args, **kwargs)
            return guard.unclipped_norm
        for each, _, _ in guards:
            each.measure()
        with silenced(accelerator, "unscale_gradients"):
            return original(clipped, *args, **kwargs)

    patches.wrap(accelerator, "clip_grad_norm_", functools.partial(clip, True))
    patches.wrap(accelerator, "clip_grad_value_", functools.partial(clip, False))


def drop_update(optimizer: Any) -> None:
    """All that `step` does besides updating, such that the schedule still advances."""
    if optimizer.scaler is not None:
        optimizer.scaler.update()
    while hasattr(optimizer, "gradient_state"):
        optimizer._is_overflow, optimizer._opt_called = False, True
        optimizer = optimizer.optimizer
