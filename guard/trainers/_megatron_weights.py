"""What writes Megatron's weights besides the inner optimizers: gathers, FSDP's casts, and QK clipping."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fp8guard.trainers.patches import Patches
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training.distributed.wrappers import without_megatron_wrappers
from fp8guard.training.state.weight_copies import WeightCopies

_FILL = "_copy_main_params_to_param_buffer"


class MegatronCopies(WeightCopies):
    """This one serves where the passes read the model's own parameters, which a restore writes."""

    def follow(self, patches: Patches) -> None:
        """Wrap the calls that tell what the copies hold."""

    def note_end_of_pass(self) -> None:
        """From now on a buffer that the gradients share holds those."""

    def before_rerun(self, chunks: list[Any]) -> None:
        """What the loop does to the buffers before a pass."""
        for chunk in chunks:
            chunk.zero_grad_buffer()


def bucket_groups(chunks: list[Any]) -> list[Any]:
    return [
        group for chunk in chunks for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups)
    ]


def master_shards(wrappers: list[Any]) -> dict[int, tuple[torch.Tensor, int]]:
    """The distributed optimizer holds runs of the flattened parameters."""
    found = {}
    for wrapper in wrappers:
        for parameter, (group, at) in getattr(wrapper, "model_param_group_index_map", {}).items():
            held = getattr(parameter, "main_param", None)
            held = wrapper.optimizer.param_groups[group]["params"][at] if held is None else held
            found[id(parameter)] = held, wrapper._get_model_param_range_map(parameter)["param"].start
    return found


def weight_copies(chunks: list[Any], wrappers: list[Any], gather: Any) -> MegatronCopies:
    config: Any = getattr(chunks[0], "ddp_config", None)
    if hasattr(chunks[0], "param_and_grad_buffer"):
        return _FsdpBuffers([chunk.module for chunk in chunks])
    if getattr(config, "megatron_fsdp_version", 1) == 2 and config.use_megatron_fsdp:
        return _Fsdp2Buffers(wrappers)
    if hasattr(chunks[0], "bucket_groups") and config.overlap_param_gather:
        return _OverlappedGather(chunks, wrappers)
    return MegatronCopies(gather)


class _OverlappedGather(MegatronCopies):
    """With `overlap_param_gather`, the other ranks' shards of an update arrive only in the next pass.

    MXFP8 weights are gathered in the gradients' buffer, which the loop fills from the masters before a pass.
    """

    def __init__(self, chunks: list[Any], wrappers: list[Any]) -> None:
        self._groups = bucket_groups(chunks)
        self._chunks = chunks
        shared = chunks[0].ddp_config.reuse_grad_buf_for_mxfp8_param_ag
        self._fillers = [each for each in wrappers if shared and hasattr(each, _FILL)]
        self._filled = False  # the loop has filled the buffer for a pass that has not ended

    def follow(self, patches: Patches) -> None:
        for wrapper in self._fillers:
            patches.wrap(wrapper, _FILL, functools.partial(self._note, True))
        for chunk in self._chunks if self._fillers else ():
            patches.wrap(chunk, "zero_grad_buffer", functools.partial(self._note, False))

    def note_end_of_pass(self) -> None:
        self._filled = False

    def before_rerun(self, chunks: list[Any]) -> None:
        super().before_rerun(chunks)
        # With no hook to gather the buffer, its weights would pass for gradients.
        if chunks[0].remove_forward_pre_hook_handles:
            self._fill()

    def _note(self, filled: bool, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._filled = filled
        return original(*args, **kwargs)

    @torch.no_grad()
    def __call__(self) -> None:
        filled = self._filled
        for group in self._in_flight():
            _finish_gather(group)
        self._fill()
        for group in self._groups:
            _finish_gather(group)
        self._filled = filled
        if filled:  # our gather has zeroed the buffer, from which the pass will gather again
            self._fill()

    def wait(self) -> None:
        if self._in_flight():
            self()

    @torch.no_grad()
    def refresh(self) -> None:
        """The next pass gathers anyway. A gather now could overwrite gradients that are yet to be judged."""
        self.wait()
        if self._filled:
            self._fill()

    def _in_flight(self) -> list[Any]:
        return [group for group in self._groups if group.param_gather_handle is not None]

    def _fill(self) -> None:
        for wrapper in self._fillers:
            getattr(wrapper, _FILL)()


def _finish_gather(group: Any) -> None:
    """The forward hook's own path, which also casts and transposes FP8 weights. The next pass repeats it."""
    group.param_gather_dispatched = group.param_gather_handle is not None
    group.finish_param_sync(skip_next_bucket_dispatch=True)
    group.param_gather_dispatched = False


class _FsdpBuffers(MegatronCopies):
    """Megatron FSDP's parameters are shards of the masters. Its passes gather from a cast of those."""

    def __init__(self, models: list[Any]) -> None:
        self._models = models

    def __call__(self) -> None:
        """An update has written the masters by the time it returns."""

    def reshard(self) -> None:
        for model in self._models:
            model._replace_param_with_distributed_if_needed()

    def refresh(self) -> None:
        for model in self._models:
            pipeline = model.all_gather_pipeline
            for bucket, backward in list(pipeline.param_gather_event_map):  # or Megatron warns of them
                pipeline.wait_bucket_ready(bucket, backward)
            model.synchronize_param_gather()
            model.install_optimized_model_weights()
            if not model.ddp_config.overlap_param_gather:
                model.start_param_sync()


class _Fsdp2Buffers(MegatronCopies):
    """Version 2 of Megatron FSDP also keeps a cast, but gathers only inside a pass."""

    def __init__(self, wrappers: list[Any]) -> None:
        self._wrappers = wrappers

    def __call__(self) -> None:
        """An update has written the masters by the time it returns."""

    def refresh(self) -> None:
        for wrapper in self._wrappers:
            wrapper._copy_main_params_to_model_params()


class QkClipping:
    """It belongs to the update: a snapshot must come after it, and a dropped step's logits must not count."""

    def __init__(self, guard: TrainerGuard, chunks: list[Any], settle: Callable[[], None]) -> None:
        self._guard, self._settle = guard, settle
        self._layers = [
            module
            for chunk in chunks
            for name, module in without_megatron_wrappers(chunk).named_modules()
            if name.startswith("decoder.layers.")  # Megatron never clips the others, such as prediction heads
            and hasattr(module, "clip_qk")
            and getattr(getattr(module, "config", None), "qk_clip", False)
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
