"""Every use of Transformer Engine's private interface, and the check that it still fits."""

import functools
import importlib
import importlib.metadata
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.formats import E2M1, E4M3, E5M2, Format
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import AdapterError
from fp8guard.hooks.scaling import TENSOR, Scaling
from fp8guard.hooks.wrapping import own_forward, wrap_forward

OLDEST, NEWEST = (2, 5), (2, 21)
FORWARD, BACKWARD = "scaling_fwd", "scaling_bwd"
_UPDATE = "reduce_and_update_fp8_tensors"
POSITION = "buffer_index_and_autocast_key"
_MODULE_NEEDS = ("fp8", "fp8_meta", "quantizers", "_fp8_workspaces", "_get_weight_tensors")
_FORMATS = {7: E4M3, 8: E5M2}  # by TE's DType
_GROUPED: Any = getattr(te.ops, "GroupedLinear", ())
_MODES = {FORWARD: "forward", BACKWARD: "backward"}
_DIVERTED = "_fp8guard_diverted"
_RECOMPUTE_POSITION = "global_fp8_buffer_pos_fwd_recompute"
_SUPPORT = {"current": "fp8", "block": "fp8_block_scaling", "mxfp8": "mxfp8"}

_fp8 = importlib.import_module("transformer_engine.pytorch.fp8")
_base = importlib.import_module("transformer_engine.pytorch.module.base")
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


def stored_scales(module: Any, direction: str) -> Delayed | None:
    state = module.fp8_meta.get(direction)
    history = getattr(state, "amax_history", None)
    return None if history is None else Delayed(state.scale, history)


def delayed(module: Any, direction: str) -> Delayed | None:
    """Only if every cast has a stored scale. Under current scaling, attention stores those of its softmax."""
    state = stored_scales(module, direction)
    if state is not None and is_attention(module) and len(state.scale) < len(module.quantizers[direction]):
        return None
    return state


def is_attention(module: Any) -> bool:
    return isinstance(module, te.DotProductAttention)


def position(module: Any, direction: str) -> tuple[str, int] | None:
    """The buffer and the place in it where a module believes its state to be."""
    entry = module.fp8_meta.get(POSITION)
    if not entry:
        return None
    index, key = entry[:2] if direction == FORWARD else entry[2:4]
    return key, index


def recipe(module: Any) -> Any:
    return module.fp8_meta.get("recipe")


def note_recipe(module: Any) -> None:
    """Inside an enabled autocast: a module that has only run outside FP8 knows of no recipe."""
    module.fp8_meta.setdefault("recipe", active_recipe())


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


def gemms(module: Any) -> int:
    if is_attention(module):
        return 3
    return 2 if hasattr(module, "fc2_weight") else getattr(module, "num_gemms", 1)


def weights(module: Any) -> list[torch.Tensor]:
    """One weight a GEMM. A Linear that splits its parameter gives several for its one GEMM."""
    return [] if is_attention(module) else list(module._get_weight_tensors())


def splits(module: Any) -> bool:
    return len(getattr(module, "weight_names", ())) > 1


def has_fp8_weights(module: Any) -> bool:
    if hasattr(module, "primary_weights_in_fp8"):
        return bool(module.primary_weights_in_fp8)
    return any(is_quantized(getattr(weight, "_local_tensor", weight)) for weight in weights(module))


def delays_wgrad(module: Any) -> bool:
    store = getattr(module, "wgrad_store", None)
    return store is not None and bool(store.delay_wgrad_compute())


def lends_main_grad(weight: torch.Tensor) -> bool:
    """Whether TE asks the weight for its gradient buffer in the backward pass, as under Megatron's FSDP."""
    return hasattr(weight, "__fsdp_param__") or hasattr(weight, "grad_buffer")


def ran_in_fp8(module: Any) -> bool:
    return bool(module.fp8 and (not is_attention(module) or getattr(recipe(module), "fp8_dpa", False)))


def fp8_marks(module: Any) -> tuple[bool, bool]:
    """What a pass outside FP8 clears. Without them `state_dict` leaves the module's scales out."""
    return module.fp8, module.fp8_meta.get("fp8_checkpoint", False)


def set_fp8_marks(module: Any, marks: tuple[bool, bool]) -> None:
    module.__dict__["fp8"], module.fp8_meta["fp8_checkpoint"] = marks


def cached_weights(module: Any) -> dict[str, Any]:
    """The live cache, by the name of each weight."""
    cache: dict[str, Any] = getattr(module, "_fp8_workspaces", {})
    return cache


@torch.no_grad()
def recast(module: Any, key: str, cached: Any) -> bool:
    """Cast a weight into its cached copy, and record no amax. False if the weight is not here whole."""
    if hasattr(cached, "logical_shape"):  # all experts of a grouped linear in one tensor
        source, its = module.weight.rowwise_data, cached.quantizer
        if not is_plain(source) or source.numel() != math.prod(cached.logical_shape):
            return False
        with shadowed(its, {"columnwise_usage": cached.columnwise_data is not None}):
            _base.tex.group_quantize(
                source.view(cached.logical_shape), its, gemms(module), None, output=cached
            )
        return True
    pieces = weights(module) if key == "weight" else [getattr(module, key)]
    if not all(map(is_plain, pieces)) or sum(piece.numel() for piece in pieces) != math.prod(cached.size()):
        return False
    its, parts = cached._quantizer, vars(cached)
    # A cast frees the copy for either direction if its quantizer's last use had no need of it.
    settings: dict[str, Any] = {
        "rowwise_usage": any(parts.get(name) is not None for name in ("_data", "_rowwise_data")),
        "columnwise_usage": any(parts.get(name) is not None for name in ("_transpose", "_columnwise_data")),
    }
    if torch.is_tensor(amax := vars(its).get("amax")):
        settings["amax"] = torch.zeros_like(amax)
    with shadowed(its, settings):
        cached.quantize_(pieces[0] if len(pieces) == 1 else torch.cat(pieces))
    return True


def drop_abandoned_recomputes(modules: list[Any]) -> None:
    """A checkpointed forward without its backward leaves scales queued for the wrong recompute."""
    queues = _globals().fp8_tensors_recompute_buffer
    for module in modules:
        index = module.fp8_meta.get(_RECOMPUTE_POSITION)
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


def unsupported(recipe_name: str) -> str | None:
    """TE's reason why this device cannot run a recipe. Else None."""
    works, why = getattr(_manager, f"is_{_SUPPORT[recipe_name]}_available")()
    return None if works else str(why).rstrip(".")


def _first_module() -> tuple[Any, str]:
    state = _globals()
    return state, "IS_FIRST_FP8_MODULE" if state is _manager else "is_first_fp8_module"


@contextmanager
def autocast(its_recipe: Any, group: Any = None) -> Iterator[None]:
    """Within the user's autocast: another recipe, or high precision if it is None."""
    options: dict[str, Any] = {"enabled": its_recipe is not None}
    if its_recipe is not None:
        names = ("recipe", "amax_reduction_group") if hasattr(te, "autocast") else ("fp8_recipe", "fp8_group")
        options |= dict(zip(names, (its_recipe, group or _manager.get_fp8_group()), strict=True))
    nested = fp8_enabled()
    with (getattr(te, "autocast", None) or te.fp8_autocast)(**options):
        yield
        unclaimed = getattr(*_first_module())
    if nested:  # TE forgets that a layer in here will trigger the backward update, so a second one would
        setattr(*_first_module(), unclaimed)


@contextmanager
def alone(its_recipe: Any, group: Any) -> Iterator[None]:
    """An autocast in which neither pass of a layer sets off an update of all the scales."""
    with autocast(None):  # only the outermost autocast updates
        _manager.is_first_fp8_module()  # and only the first module to ask does so in its backward pass
        with autocast(its_recipe, group):
            yield


@contextmanager
def plain_gradients(module: Any) -> Iterator[None]:
    """Have a module or op return its weight gradient, rather than add it to `main_grad` or put it off."""
    flags = dict.fromkeys(
        {"fuse_wgrad_accumulation", "_accumulate_into_main_grad"} & vars(module).keys(), False
    )
    store = getattr(module, "wgrad_store", None)
    with shadowed(module, flags), nullcontext() if store is None else shadowed(store, {"enabled": False}):
        yield


@contextmanager
def shadowed(module: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Give a module other attributes or parameters for a while."""
    own = vars(module)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)  # FSDP may have set a parameter meanwhile
        own.update(before)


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
        state = (FORWARD, BACKWARD, POSITION, _RECOMPUTE_POSITION)
        casts.fp8_meta = {key: value for key, value in module.fp8_meta.items() if key not in state}
        casts.fp8_meta["recipe"] = active_recipe()
    casts.fp8 = fp8_enabled()
    marks = dict.fromkeys(("fp8_initialized", "fp8_meta_tensors_initialized"), built)
    state_of_ours = {"fp8": built and casts.fp8, "fp8_meta": casts.fp8_meta, "quantizers": casts.quantizers}
    with shadowed(module, marks | state_of_ours | {"_fp8_workspaces": cached_weights(casts)}):
        yield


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


def scattering_ranks(module: Any) -> int:
    """How many ranks share the rows of a module's output, under sequence parallelism. Else 0."""
    return len(gathering_ranks(module)) if getattr(module, "parallel_mode", None) == "row" else 0


def autocast_reduces() -> bool:
    """Whether the present autocast is enabled and reduces its amaxes over several ranks."""
    if not fp8_enabled() or not getattr(_manager.get_fp8_recipe(), "reduce_amax", False):
        return False
    return bool(_ranks(_manager.get_fp8_group()))


def claim_backward_update(module: Any) -> bool:
    """Ask, as an FP8 module does, whether its backward pass is to trigger the scale update."""
    first = bool(_manager.is_first_fp8_module())
    if recomputing() and not isinstance(module, te.GroupedLinear):
        setattr(*_first_module(), first)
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
        self.is_old = not hasattr(op, "reset_recipe_state")  # as in TE 2.5
        self.gemms: int = op.num_groups if self.grouped else 1
        self.tp_group = getattr(op, "tensor_parallel_group", None)
        self.sequence_parallel = getattr(op, "sequence_parallel", False)
        self.parallel_mode = getattr(op, "tensor_parallel_mode", None)
        self._fp8_workspaces: dict[str, Any] = {}

    @property
    def fp8(self) -> bool:
        return self.op._fp8_metas is not None and _DIVERTED not in vars(self.unit)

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
        if self.is_old:
            self.op.pre_forward()
        else:
            self.op.reset_recipe_state(recipe=active_recipe())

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
            return "it has a forward of its own in place of TE's" if own_forward(self.unit) else None
        others = [op for ops in self.chain() for op in ops if is_fusible(op)]
        wired = any(any(getattr(op, "_extra_input_channels", ())) for op in (self.op, *others))
        # TE 2.5 passes extra tensors to a single fuser only.
        if wired or (self.is_old and any(op.num_extra_inputs or op.num_extra_outputs for op in others)):
            return "its ops.Sequential passes extra tensors between ops, so it cannot be split"
        return None


class _Diversion:
    """The context in which an op runs. In a copy of the model it does nothing."""

    def __init__(
        self, around: Callable[[tuple[Any, ...]], AbstractContextManager[None]] | None = None
    ) -> None:
        self.around = around or (lambda _: nullcontext())
        self.hook: Callable[[Any, Any, Any], Any] = lambda _args, _kwargs, result: result

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.around(args or (kwargs["input"],)):
            return self.hook(args, kwargs, forward(*args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Diversion, ()


@functools.cache
def _diverted_fuser(kind: type) -> type:
    """A subclass, because a Sequential tells its fusers by their class."""

    def call(fuser: Any, *args: Any, **kwargs: Any) -> Any:
        return vars(fuser)[_DIVERTED](functools.partial(kind.__call__, fuser), *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": torch.compiler.disable(call)})


def _regroup(sequential: Any) -> None:
    """Give each diverted op a fuser of its own, so that its neighbours keep their recipe."""
    groups = []
    for diverted, units in itertools.groupby(sequential, lambda unit: _DIVERTED in vars(unit)):
        if not diverted:
            groups += sequential._make_module_groups(list(units))
            continue
        for unit in units:
            (fuser,) = sequential._make_module_groups([unit])
            fuser.__class__ = _diverted_fuser(fuser.__class__)
            vars(fuser)[_DIVERTED] = vars(unit)[_DIVERTED]
            groups.append(fuser)
    sequential._module_groups = groups


def hook_diverted(op: Op, hook: Callable[[Any, Any, Any], Any]) -> None:
    """While the diversion lasts, `hook(args, kwargs, result)` gives the result of each call."""
    vars(op.unit)[_DIVERTED].hook = hook


def divert(op: Op, around: Callable[[tuple[Any, ...]], AbstractContextManager[None]]) -> Callable[[], None]:
    """Run each call of one op inside `around(args)`. Returns the undo."""
    diversion = vars(op.unit)[_DIVERTED] = _Diversion(around)
    if op.caller is op.unit:
        finish = wrap_forward(op.unit, diversion)
    else:
        finish = functools.partial(_regroup, op.caller)
        finish()

    def undo() -> None:
        del vars(op.unit)[_DIVERTED]
        finish()

    return undo
