"""Run a module or op with other FP8 state, or without one of its fusions, for a while."""

import importlib
import importlib.metadata
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from fp8guard.hooks.te.private import (
    BACKWARD,
    FORWARD,
    POSITION,
    RECOMPUTE_POSITION,
    active_recipe,
    cached_weights,
    fp8_enabled,
    shadowed,
)
from fp8guard.hooks.te.private.ops import Op

_base = importlib.import_module("transformer_engine.pytorch.module.base")


@contextmanager
def plain_gradients(module: Any) -> Iterator[None]:
    """Have a module or op return its weight gradient, rather than add it to `main_grad` or put it off."""
    flags = dict.fromkeys(
        {"fuse_wgrad_accumulation", "_accumulate_into_main_grad"} & vars(module).keys(), False
    )
    store = getattr(module, "wgrad_store", None)
    with shadowed(module, flags), nullcontext() if store is None else shadowed(store, {"enabled": False}):
        yield


def has_plain_userbuffers() -> bool:
    """Whether communication can overlap outside FP8. Megatron sets up an FP8 job's buffers for FP8 alone."""
    return any(isinstance(key, tuple) and key[1].name == "NONE" for key in _base._ub_communicators or ())


def without_overlap(module: Any) -> AbstractContextManager[None]:
    """The module gathers and scatters by ordinary collectives, and not through userbuffers."""
    if isinstance(module, Op):
        return shadowed(module.op, {"_userbuffers_options": None})
    options = [name for name in vars(module) if name.startswith(("ub_overlap_", "ub_bulk_"))]
    return shadowed(module, dict.fromkeys(options, False))


@dataclass
class Casts:
    """How a layer cast its tensors on its last call. The functions here take one in place of a module."""

    fp8: bool = False
    fp8_meta: dict[str, Any] = field(default_factory=dict)
    quantizers: dict[str, list[Any]] = field(default_factory=lambda: {FORWARD: [], BACKWARD: []})
    op_state: tuple[Any, Any] = (None, None)
    _fp8_workspaces: dict[str, Any] = field(default_factory=dict)


@contextmanager
def swapped(module: Any, casts: Casts | None) -> Iterator[None]:
    """Let a layer build and use the state in `casts`, or an op none, in place of its own.

    TE drops the state of a module whose recipe changes, and of an op that runs outside FP8. The scales
    that it builds on their return are never updated.
    """
    if isinstance(module, Op):
        op, own = module.op, (module.op._fp8_metas, module.op._quantizers)
        op._fp8_metas, op._quantizers = casts.op_state if casts else (None, None)
        try:
            yield
        finally:
            if casts is not None:
                casts.op_state, casts.quantizers = (op._fp8_metas, op._quantizers), module.quantizers
                casts.fp8, casts.fp8_meta = op._fp8_metas is not None, module.fp8_meta
            op._fp8_metas, op._quantizers = own
        return
    assert casts is not None
    built = FORWARD in casts.fp8_meta
    if not built:
        state = (FORWARD, BACKWARD, POSITION, RECOMPUTE_POSITION)
        casts.fp8_meta = {key: value for key, value in module.fp8_meta.items() if key not in state}
        casts.fp8_meta["recipe"] = active_recipe()
    casts.fp8 = fp8_enabled()
    marks = dict.fromkeys(("fp8_initialized", "fp8_meta_tensors_initialized"), built)
    state_of_ours = {"fp8": built and casts.fp8, "fp8_meta": casts.fp8_meta, "quantizers": casts.quantizers}
    with shadowed(module, marks | state_of_ours | {"_fp8_workspaces": cached_weights(casts)}):
        yield
