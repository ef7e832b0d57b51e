"""Every use of Transformer Engine's private interface is in this package.

Here are its global state, that of its modules, and the check that both still fit.
"""

import importlib
import importlib.metadata
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.formats import E2M1, E4M3, E5M2, Format
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.protocol import AdapterError
from fp8guard.hooks.scaling import TENSOR, Scaling

OLDEST, NEWEST = (2, 5), (2, 21)
FORWARD, BACKWARD = "scaling_fwd", "scaling_bwd"
_UPDATE = "reduce_and_update_fp8_tensors"
POSITION = "buffer_index_and_autocast_key"
_MODULE_NEEDS = ("fp8", "fp8_meta", "quantizers", "_fp8_workspaces", "_get_weight_tensors")
_FORMATS = {7: E4M3, 8: E5M2}  # by TE's DType
RECOMPUTE_POSITION = "global_fp8_buffer_pos_fwd_recompute"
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


class Buffer(NamedTuple):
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


class Delayed(NamedTuple):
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
        index = module.fp8_meta.get(RECOMPUTE_POSITION)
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
