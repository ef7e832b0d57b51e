"""The private interface of TE's operations API, shaped so that `private` can treat an op as a module."""

import contextlib
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.te import private

_GROUPED: Any = getattr(te.ops, "GroupedLinear", ())
_MODES = {private.FORWARD: "forward", private.BACKWARD: "backward"}
_OUTSIDE = "_fp8guard_outside"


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
        places = [*forward.get(private.POSITION, ()), *backward.get(private.POSITION, ())]
        return {**forward, **backward, private.POSITION: places}

    @property
    def quantizers(self) -> dict[str, list[Any]]:
        return {direction: (self.op._quantizers or {}).get(mode, []) for direction, mode in _MODES.items()}

    def _get_weight_tensors(self) -> list[Any]:
        if not self.grouped:
            return [self.op.weight]
        return [getattr(self.op, f"weight{expert}", None) for expert in range(self.gemms)]

    def init_fp8_metadata(self, num_gemms: int) -> None:
        if hasattr(self.op, "reset_recipe_state"):
            self.op.reset_recipe_state(recipe=private.active_recipe())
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


@contextlib.contextmanager
def _outside(op: Any) -> Iterator[None]:
    """TE erases an op's scales when it runs outside FP8, and would register new ones on its return."""
    state = op._fp8_metas, op._quantizers
    op._fp8_metas = op._quantizers = None
    try:
        with private.outside_fp8():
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
