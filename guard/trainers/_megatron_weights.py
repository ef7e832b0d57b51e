"""What writes Megatron's weights after `optimizer.step()`: an overlapped gather, and QK clipping."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fp8guard.trainers.trainer_guard import TrainerGuard


def gatherer(chunks: list[Any], wrappers: list[Any]) -> Callable[[], None] | None:
    """With `overlap_param_gather`, the other ranks' shards of an update arrive only in the next pass."""
    overlapped = [c for c in chunks if hasattr(c, "bucket_groups") and c.ddp_config.overlap_param_gather]
    groups = [group for c in overlapped for group in (*c.bucket_groups, *c.expert_parallel_bucket_groups)]
    if not groups:
        return None

    def finish(group: Any) -> None:
        # The forward hook's own path, which also casts and transposes FP8 weights. The next pass gathers
        # again, as it would have without the guard.
        group.param_gather_dispatched = group.param_gather_handle is not None
        group.finish_param_sync(skip_next_bucket_dispatch=True)
        group.param_gather_dispatched = False

    @torch.no_grad()
    def gather() -> None:
        for group in groups:
            if group.param_gather_handle is not None:
                finish(group)
        if overlapped[0].ddp_config.reuse_grad_buf_for_mxfp8_param_ag:  # then the source holds gradients
            for wrapper in wrappers:
                if hasattr(wrapper, "_copy_main_params_to_param_buffer"):
                    wrapper._copy_main_params_to_param_buffer()
        for group in groups:
            finish(group)

    return gather


class QkClipping:
    """It belongs to the update: a snapshot must come after it, and a dropped step's logits must not count."""

    def __init__(self, guard: TrainerGuard, chunks: list[Any], settle: Callable[[], None]) -> None:
        self._guard, self._settle = guard, settle
        self._layers = [
            module
            for chunk in chunks
            for module in chunk.modules()
            if hasattr(module, "clip_qk") and getattr(getattr(module, "config", None), "qk_clip", False)
        ]
        self._waiting: set[int] = set()
        self._dropped = False
        for layer in self._layers:
            guard.patches.wrap(layer, "clip_qk", functools.partial(self._clip, layer))

    def follows(self, *, dropped: bool) -> bool:
        """Whether clipping is yet to come after this update, and will settle the step."""
        self._waiting, self._dropped = set(map(id, self._layers)), dropped
        return bool(self._layers)

    def _clip(self, layer: Any, original: Callable[[], None]) -> None:
        if self._dropped:  # they may be infinite, or a trial's
            layer.core_attention.current_max_attn_logits = None
        else:
            original()
        self._waiting.discard(id(layer))
        if not self._waiting:
            self._settle()
