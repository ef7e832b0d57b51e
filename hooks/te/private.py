"""Every use of Transformer Engine's private interface, and the check that it still fits."""

import functools
import importlib
import importlib.metadata
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.formats import E2M1, E4M3, E5M2, Format
from fp8guard.hooks.protocol import AdapterError
from fp8guard.hooks.scaling import TENSOR, Scaling

OLDEST, NEWEST = (2, 5), (2, 21)
FORWARD, BACKWARD = "scaling_fwd", "scaling_bwd"
_UPDATE = "reduce_and_update_fp8_tensors"
POSITION = "buffer_index_and_autocast_key"
_MODULE_NEEDS = ("fp8", "fp8_meta", "quantizers", "_fp8_workspaces", "_get_weight_tensors")
_FORMATS = {7: E4M3, 8: E5M2}  # by TE's DType
_GROUPED: Any = getattr(te.ops, "GroupedLinear", ())
_MODES = {FORWARD: "forward", BACKWARD: "backward"}
_OUTSIDE = "_fp8guard_outside"

_fp8 = importlib.import_module("transformer_engine.pytorch.fp8")
_distributed = importlib.import_module("transformer_engine.pytorch.distributed")
_QuantizedTensor: Any = importlib.import_module("transformer_engine.pytorch.tensor").QuantizedTensor
_manager: Any = getattr(_fp8, "FP8GlobalStateManager", None)
_ENTER = "autocast_enter" if hasattr(_manager, "autocast_enter") else "fp8_autocast_enter"


def version() -> tuple[int, ...]:
    return tuple(int(part) for part in importlib.metadata.version("transformer_engine").split(".")[:2])


def _globals() -> Any:
    return getattr(_manager, "quantization_state", _manager)  # never cached: TE's reset() replaces it


def check_fit(modules: list[Any]) -> None:
    """Fail at attach, rather than watch nothing for a whole run."""
    needs: list[tuple[Any, tuple[str, ...]]] = [
        (
            _manager,
            (_UPDATE, _ENTER, "get_buffer_info", "add_fp8_tensors_to_global_buffer", "is_fp8_enabled"),
        ),
        (_manager, ("is_first_fp8_module", "get_fp8_recipe", "get_fp8_group")),
        (_globals(), ("autocast_arguments",)),
        (_globals(), ("global_amax_buffer", "global_scale_buffer", "fp8_tensors_recompute_buffer")),
        (_distributed, ("in_fp8_activation_recompute_phase", "is_fp8_activation_recompute_enabled")),
        *((module, _MODULE_NEEDS) for module in modules),
    ]
    lacking = sorted({name for owner, names in needs for name in names if not hasattr(owner, name)})
    if not lacking:
        if _manager.get_buffer_info() != POSITION:
            lacking.append(POSITION)
        if not hasattr(_globals(), "autocast_depth") and not hasattr(_manager, "FP8_AUTOCAST_DEPTH"):
            lacking.append("autocast_depth")
        if not isinstance(inspect.getattr_static(_manager, _UPDATE), classmethod):
            lacking.append(f"{_UPDATE} as a classmethod")
    if lacking or version() < OLDEST:
        raise AdapterError(
            f"Transformer Engine {'.'.join(map(str, version()))} does not fit fp8guard: "
            + (f"it lacks {', '.join(lacking)}. " if lacking else "it is too old. ")
            + "Use a release from {}.{} to {}.{}, or upgrade fp8guard.".format(*OLDEST, *NEWEST)
        )


def intercept(
    on_enter: Callable[[], None], on_update: Callable[[bool, Callable[[], None]], None]
) -> Callable[[], None]:
    """Report each outermost autocast, and hand over each scale update. Returns the undo."""
    before = {name: inspect.getattr_static(_manager, name) for name in (_ENTER, _UPDATE)}
    real_enter, real_update = getattr(_manager, _ENTER), getattr(_manager, _UPDATE)
    live = True

    def enter(_: Any, *args: Any, **kwargs: Any) -> None:
        if live and not torch.compiler.is_compiling() and _depth() == 0:
            on_enter()
        real_enter(*args, **kwargs)

    def update(_: Any, forward: bool = True) -> None:
        if live and not torch.compiler.is_compiling():
            on_update(forward, lambda: real_update(forward))
        else:
            real_update(forward)

    ours: dict[str, Any] = {_ENTER: classmethod(enter), _UPDATE: classmethod(update)}
    for name, patch in ours.items():
        setattr(_manager, name, patch)

    def undo() -> None:
        nonlocal live
        live = False  # a patch that someone else has wrapped since cannot be removed, only silenced
        for name, patch in ours.items():
            if inspect.getattr_static(_manager, name) is patch:
                setattr(_manager, name, before[name])

    return undo


def _depth() -> int:
    state = _globals()
    return int(state.autocast_depth if hasattr(state, "autocast_depth") else _manager.FP8_AUTOCAST_DEPTH)


@dataclass(frozen=True)
class Buffer:
    """TE's lists of the newest amaxes and the scales of all modules that it updates together."""

    amaxes: list[torch.Tensor]
    scales: list[torch.Tensor]


def buffers(forward: bool | None = None) -> dict[str, Buffer]:
    state = _globals()
    return {
        key: Buffer(amaxes, state.global_scale_buffer[key])
        for key, amaxes in state.global_amax_buffer.items()
        if amaxes and forward in (None, key.startswith("forward"))
    }


@dataclass(frozen=True)
class Delayed:
    """One direction of one module's delayed-scaling state. Both tensors must be written in place."""

    scale: torch.Tensor
    history: torch.Tensor  # row 0 gathers the current amax, row -1 is the newest finished one


def delayed(module: Any, direction: str) -> Delayed | None:
    state = module.fp8_meta.get(direction)
    history = getattr(state, "amax_history", None)
    return None if history is None else Delayed(state.scale, history)


def position(module: Any, direction: str) -> tuple[str, int] | None:
    """The buffer and the place in it where a module believes its state to be."""
    entry = module.fp8_meta.get(POSITION)
    if not entry:
        return None
    index, key = entry[:2] if direction == FORWARD else entry[2:4]
    return key, index


def recipe(module: Any) -> Any:
    return module.fp8_meta.get("recipe")


def cast_format(module: Any, direction: str) -> Format:
    limits = getattr(recipe(module), "fp8_format", None)
    if limits is None:
        return E4M3
    largest = limits.value.max_fwd if direction == FORWARD else limits.value.max_bwd
    return E5M2 if largest == E5M2.largest else E4M3


def active_recipe() -> Any:
    return _manager.get_fp8_recipe()


def quantizer(module: Any, direction: str, slot: int) -> Any:
    quantizers = module.quantizers[direction]
    return quantizers[slot] if slot < len(quantizers) else None


def scaling(its: Any) -> Scaling | None:
    """How a quantizer without a stored scale makes its row-wise copy. None if we have no model of it."""
    kind = type(its).__name__
    square = getattr(its, "with_2d_quantization", False) or getattr(its, "block_scaling_dim", 1) == 2
    if kind == "NVFP4Quantizer":
        variants = ("row_scaled_nvfp4", "nvfp4_use_4over6", "disable_second_level_scale")
        if any(getattr(its, name, False) for name in variants) or int(getattr(its, "scale_dtype", 7)) != 7:
            return None
        return Scaling(E2M1, (16 if square else 1, 16), stochastic=its.stochastic_rounding)
    if kind == "MXFP8Quantizer":
        return Scaling(_FORMATS[int(its.dtype)], (32 if square else 1, 32), power_of_two=True)
    tiles = {"Float8CurrentScalingQuantizer": TENSOR, "Float8BlockQuantizer": (128 if square else 1, 128)}
    if kind not in tiles:
        return None
    return Scaling(_FORMATS[int(its.dtype)], tiles[kind], its.force_pow_2_scales, its.amax_epsilon)


def is_quantized(tensor: Any) -> bool:
    return isinstance(tensor, _QuantizedTensor)


def stateful_modules(named: Iterator[tuple[str, torch.nn.Module]]) -> dict[str, Any]:
    """Every module that may hold FP8 state, attention included."""
    return {name: module for name, module in named if isinstance(getattr(module, "fp8_meta", None), dict)}


def create_state(module: Any, gemms: int) -> None:
    """Inside an enabled autocast: build now the state that the first FP8 forward would build."""
    module.init_fp8_metadata(num_gemms=gemms)
    _manager.add_fp8_tensors_to_global_buffer(module.fp8_meta)


def weights(module: Any) -> list[torch.Tensor]:
    """One weight a GEMM. A Linear that splits its parameter gives several for its one GEMM."""
    return list(module._get_weight_tensors())


def splits(module: Any) -> bool:
    return len(getattr(module, "weight_names", ())) > 1


def has_fp8_weights(module: Any) -> bool:
    if hasattr(module, "primary_weights_in_fp8"):
        return bool(module.primary_weights_in_fp8)
    return any(is_quantized(getattr(weight, "_local_tensor", weight)) for weight in weights(module))


def ran_in_fp8(module: Any) -> bool:
    return bool(module.fp8)


def fp8_marks(module: Any) -> tuple[bool, bool]:
    """What a pass outside FP8 clears. Without them `state_dict` leaves the module's scales out."""
    return module.fp8, module.fp8_meta.get("fp8_checkpoint", False)


def set_fp8_marks(module: Any, marks: tuple[bool, bool]) -> None:
    module.__dict__["fp8"], module.fp8_meta["fp8_checkpoint"] = marks


def drop_cached_weights(module: Any) -> None:
    getattr(module, "_fp8_workspaces", {}).clear()


def swap_cached_weights(module: Any, cache: dict[str, Any]) -> dict[str, Any]:
    before: dict[str, Any] = getattr(module, "_fp8_workspaces", {})
    module.__dict__["_fp8_workspaces"] = cache
    return before


def drop_abandoned_recomputes(modules: list[Any]) -> None:
    """A checkpointed forward without its backward leaves scales queued for the wrong recompute."""
    queues = _globals().fp8_tensors_recompute_buffer
    for module in modules:
        index = module.fp8_meta.get("global_fp8_buffer_pos_fwd_recompute")
        if index is not None and index < len(queues):
            queues[index].clear()
    if not any(queues):
        getattr(_distributed.activation_recompute_forward, "_is_first_fp8_module", []).clear()


def fp8_enabled() -> bool:
    return bool(_manager.is_fp8_enabled())


def recomputing() -> bool:
    return bool(_distributed.in_fp8_activation_recompute_phase())


def in_checkpoint() -> bool:
    """Inside `te.checkpoint`, whose first pass trains although it runs without gradients."""
    return bool(
        _distributed.is_fp8_activation_recompute_enabled()
        or getattr(_distributed, "_IN_ACTIVATION_RECOMPUTE_REGION", False)
    )


def outside_fp8() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = (getattr(te, "autocast", None) or te.fp8_autocast)(enabled=False)
    return context


def _ranks(group: Any) -> tuple[int, ...]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return ()
    ranks = torch.distributed.get_process_group_ranks(group or torch.distributed.group.WORLD)
    return tuple(ranks) if len(ranks) > 1 else ()


def reducing_ranks(key: str) -> tuple[int, ...]:
    """The ranks over which one of `buffers` is reduced. Empty if it stays on this rank."""
    its_recipe, group = _globals().autocast_arguments.get(key.partition("_")[2], (None, None))
    return _ranks(group) if getattr(its_recipe, "reduce_amax", False) else ()


def gathering_ranks(module: Any) -> tuple[int, ...]:
    """The ranks with which a module exchanges FP8 bytes, under sequence parallelism."""
    group = getattr(module, "tp_group", None)
    return _ranks(group) if group is not None and getattr(module, "sequence_parallel", False) else ()


def autocast_reduces() -> bool:
    """Whether the present autocast is enabled and reduces its amaxes over several ranks."""
    if not fp8_enabled() or not getattr(_manager.get_fp8_recipe(), "reduce_amax", False):
        return False
    return bool(_ranks(_manager.get_fp8_group()))


def claim_backward_update(module: Any) -> bool:
    """Ask, as an FP8 module does, whether its backward pass is to trigger the scale update."""
    first = bool(_manager.is_first_fp8_module())
    if recomputing() and not isinstance(module, te.GroupedLinear):
        state = _globals()
        setattr(state, "IS_FIRST_FP8_MODULE" if state is _manager else "is_first_fp8_module", first)
    return first


def update_backward_scales() -> None:
    getattr(_manager, _UPDATE)(forward=False)


# The operations API, shaped so that the functions above can treat an op as a module.


def is_fusible(module: Any) -> bool:
    return isinstance(module, te.ops.FusibleOperation)


def basic_ops(module: Any) -> list[Any]:
    return list(module.basic_ops) if is_fusible(module) and module.is_fused_op else [module]


def linears(module: Any) -> list[Any]:
    return [op for op in basic_ops(module) if isinstance(op, (te.ops.BasicLinear, _GROUPED))]


class Op:
    """One linear op, with the attributes of a TE module.

    `unit` is the op itself or the `ops.Linear` around it. `caller` is the module whose call runs it: its
    `ops.Sequential`, where hooks on the op would never fire, or else `unit`.
    """

    def __init__(self, op: Any, unit: Any, caller: Any) -> None:
        self.op, self.unit, self.caller = op, unit, caller
        self.grouped = isinstance(op, _GROUPED)
        self.gemms: int = op.num_groups if self.grouped else 1
        self.tp_group = getattr(op, "tensor_parallel_group", None)
        self.sequence_parallel = getattr(op, "sequence_parallel", False)
        self.register_forward_pre_hook = caller.register_forward_pre_hook
        self._fp8_workspaces: dict[str, Any] = {}

    @property
    def fp8(self) -> bool:
        return self.op._fp8_metas is not None and _OUTSIDE not in vars(self.unit)

    @property
    def fp8_meta(self) -> dict[str, Any]:
        if not (metas := self.op._fp8_metas):
            return {}
        forward, backward = metas["forward"], metas["backward"]
        places = [*forward.get(POSITION, ()), *backward.get(POSITION, ())]
        return {**forward, **backward, POSITION: places}

    @property
    def quantizers(self) -> dict[str, list[Any]]:
        return {direction: (self.op._quantizers or {}).get(mode, []) for direction, mode in _MODES.items()}

    def _get_weight_tensors(self) -> list[Any]:
        if not self.grouped:
            return [self.op.weight]
        return [getattr(self.op, f"weight{expert}", None) for expert in range(self.gemms)]

    def init_fp8_metadata(self, num_gemms: int) -> None:
        if hasattr(self.op, "reset_recipe_state"):
            self.op.reset_recipe_state(recipe=active_recipe())
        else:
            self.op.pre_forward()

    def chain(self) -> tuple[list[Any], list[Any]]:
        """What the caller runs before this op, and after it."""
        units = [self.unit] if self.caller is self.unit else list(self.caller)
        ops = [op for unit in units for op in basic_ops(unit)]
        at = ops.index(self.op)
        return ops[:at], ops[at + 1 :]

    def cannot_switch(self) -> str | None:
        if len(linears(self.unit)) > 1:
            return "it shares a fused operation with another linear"
        if self.caller is self.unit:
            replaced = "forward" in vars(self.unit) and _OUTSIDE not in vars(self.unit)
            return "it has a forward of its own in place of TE's" if replaced else None
        others = [op for ops in self.chain() for op in ops if is_fusible(op)]
        wired = any(any(getattr(op, "_extra_input_channels", ())) for op in (self.op, *others))
        # TE 2.5, which has no `reset_recipe_state`, passes extra tensors to a single fuser only.
        old = not hasattr(self.op, "reset_recipe_state")
        if wired or (old and any(op.num_extra_inputs or op.num_extra_outputs for op in others)):
            return "its ops.Sequential passes extra tensors between ops, so it cannot be split"
        return None


@contextmanager
def _outside(op: Any) -> Iterator[None]:
    """TE erases an op's scales when it runs outside FP8, and would register new ones on its return."""
    state = op._fp8_metas, op._quantizers
    op._fp8_metas = op._quantizers = None
    try:
        with outside_fp8():
            yield
    finally:
        op._fp8_metas, op._quantizers = state


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward_outside(unit: Any, *args: Any, **kwargs: Any) -> Any:
    with _outside(linears(unit)[0]):
        return type(unit).forward(unit, *args, **kwargs)


@functools.cache
def _fuser_outside(kind: type) -> type:
    """A subclass, because a Sequential tells its fusers by their class."""

    def call(fuser: Any, *args: Any, **kwargs: Any) -> Any:
        with _outside(next(op for op in fuser._basic_ops if linears(op))):
            return kind.__call__(fuser, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": torch.compiler.disable(call)})


def _regroup(sequential: Any) -> None:
    """Give each switched op a fuser of its own, so that its neighbours stay in FP8."""
    groups = []
    for switched, units in itertools.groupby(sequential, lambda unit: _OUTSIDE in vars(unit)):
        if not switched:
            groups += sequential._make_module_groups(list(units))
            continue
        for unit in units:
            (fuser,) = sequential._make_module_groups([unit])
            fuser.__class__ = _fuser_outside(fuser.__class__)
            groups.append(fuser)
    sequential._module_groups = groups


class OpOutsideFp8:
    """Runs one op outside FP8, until `remove`."""

    def __init__(self, op: Op) -> None:
        self._op = op
        vars(op.unit)[_OUTSIDE] = True
        if op.caller is op.unit:
            op.unit.forward = types.MethodType(_forward_outside, op.unit)
        else:
            _regroup(op.caller)

    def remove(self) -> None:
        op = self._op
        del vars(op.unit)[_OUTSIDE]
        if op.caller is op.unit:
            del op.unit.forward
        else:
            _regroup(op.caller)
