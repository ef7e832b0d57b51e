"""The operations API, shaped so that the rest of the package can treat an op as a module."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.te.private import (
    BACKWARD,
    FORWARD,
    POSITION,
    active_recipe,
)
from fp8guard.hooks.wrapping import own_forward, wrap_forward

_GROUPED: Any = getattr(te.ops, "GroupedLinear", ())
_MODES = {FORWARD: "forward", BACKWARD: "backward"}
_DIVERTED = "_fp8guard_diverted"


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
