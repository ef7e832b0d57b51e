"""Which modules multiply their input by a matrix, and which way round they store it."""

import importlib
import math
from typing import Any

import torch

from fp8guard.hooks.backward import LinearCall
from fp8guard.hooks.custom.declarations import declaration
from fp8guard.hooks.custom.detection import is_linear_shaped, looks_like_fp8
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.wrapping import has_library_forward, own_forward
from fp8guard.training.measure.checks.matrices import Matrix, unquantized

MATCHES = 0.2  # an output's error under which it is the product


def is_te(kind: type) -> bool:
    return any(base.__module__.startswith("transformer_engine.") for base in kind.__mro__)


def is_alone() -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1


def main_tensors(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> tuple[Any, Any, Any]:
    """A call's input, a grouped linear's splits, and the output. The input is None if either is no tensor."""
    output = output[0] if isinstance(output, tuple) else output
    x = args[0] if args else next(filter(torch.is_tensor, kwargs.values()), None)
    usable = torch.is_tensor(x) and torch.is_tensor(output)
    return x if usable else None, (*args[1:], kwargs.get("m_splits"))[0], output


def plain_values(weight: Any) -> torch.Tensor | None:
    """torchao and torchtitan wrap the weight. A DTensor's shard would give only a part of the product."""
    found = None if hasattr(weight, "placements") else unquantized(weight)
    if found is None or not is_plain(found) or found.dim() != 2:
        return None
    return found if found.element_size() > 1 else None  # FP8 codes mean nothing without the layer's scales


def _is_known(module: torch.nn.Module) -> bool:
    return has_library_forward(module) or declaration(module) is not None


def may_bend_gradients(module: torch.nn.Module) -> bool:
    """A `forward` of its own that casts nothing may mask, reverse or scale a gradient on purpose."""
    return not _is_known(module) and not looks_like_fp8(module)


def _is_megatrons(module: torch.nn.Module) -> bool:
    return type(module).forward.__module__.startswith("megatron.core.") and own_forward(module) is None


def is_stated_linear(module: torch.nn.Module) -> bool:
    """A library or a declaration says that it is the bare product, so it drops no gradient on purpose."""
    declared = declaration(module)
    return declared.linear if declared else has_library_forward(module) or _is_megatrons(module)


def _is_megatron_row(module: Any) -> bool:
    """Its `forward` only calls TE's. No first output can show that, since each is a sum over ranks."""
    return _is_megatrons(module) and getattr(module, "parallel_mode", None) == "row" and module.tp_size > 1


def _stated_flip(module: torch.nn.Module) -> bool | None:
    if (declared := declaration(module)) is not None:
        return declared.transposed
    if isinstance(module, torch.nn.Linear) or is_te(type(module)):
        return False
    return True if type(module).__name__ == "Conv1D" else None  # the GPT-2 family's linear


def _is_whole(module: Any, weight: torch.Tensor) -> bool:
    """A tensor-parallel layer adds the other ranks' parts to the gradient of its input."""
    size = getattr(module, "in_features", 0) * getattr(module, "out_features", 0)
    return is_alone() or size == weight.numel() or (not size and _is_known(module))


class Linears:
    """A class with a `forward` of its own may rightly compute something else. Its first output tells."""

    def __init__(self) -> None:
        self._flips: dict[Matrix, bool | None] = {}  # None for what turned out to be no product
        self.doubted: set[Matrix] = set()
        """Hand-written FP8 layers whose first output did not match. The next is searched for a bad scale."""
        self.unexplained: set[Matrix] = set()
        """Hand-written FP8 layers whose output is not their product, for no reason that has been found."""

    def may_be_a_product(self, matrix: Matrix) -> bool:
        """An adapter such as LoRA adds to the product. It has weights of its own, or freezes this one."""
        module = matrix.module
        if self._flips.get(matrix, False) is None:
            return False
        # Pruning and the older weight norms compute `weight` from a parameter of another name.
        named = _stated_flip(module) is not None and (matrix.key == "weight" or is_te(type(module)))
        if _is_known(module):
            return named or (declaration(module) is not None and is_linear_shaped(module))
        extra = any(p.dim() > 1 and p is not matrix.parameter for p in module.parameters())
        shaped = (named and (not extra or bool(matrix.part))) or is_linear_shaped(module)
        trains = matrix.parameter.requires_grad or looks_like_fp8(module)
        return shaped and trains

    def flips(self, matrix: Matrix, x: torch.Tensor, output: torch.Tensor) -> list[bool]:
        """The ways round that fit this call of a module that is not TE's. True means inputs first."""
        if not (is_plain(x) and is_plain(output) and x.is_floating_point() and x.dim() == output.dim() > 0):
            return []
        settled, shape = self._flips.get(matrix, _stated_flip(matrix.module)), tuple(matrix.parameter.shape)
        sides = (output.shape[-1], x.shape[-1]) if x.shape[:-1] == output.shape[:-1] else ()
        ways = (False, True) if settled is None else (settled,)
        return [flip for flip in ways if shape == (sides[::-1] if flip else sides)]

    def note_output(
        self,
        matrix: Matrix,
        flip: bool,
        flips: list[bool],
        error: float,
        *,
        does_more: bool,
        miscast: bool | None,
    ) -> None:
        """`flips` are the ways round that fit. `miscast` is None unless a bad scale was searched for."""
        if does_more and error >= MATCHES and len(flips) == 1:
            self.revise(matrix, None)
        elif math.isfinite(error) and not self.is_a_product(matrix, flip):
            # Fixed scales that do not suit a hand-written cast spoil even its first output.
            own_cast = len(flips) == 1 and looks_like_fp8(matrix.module) and not is_te(type(matrix.module))
            if own_cast and error >= MATCHES and miscast is None:
                self.doubted.add(matrix)  # the search for such a scale is too dear to make for every layer
                return
            self.doubted.discard(matrix)
            matches = error < MATCHES or miscast
            if matches or flip == flips[-1]:
                self._flips.setdefault(matrix, flip if matches else None)
            if miscast is not None and not matches:
                self.unexplained.add(matrix)

    def revise(self, matrix: Matrix, flip: bool | None) -> None:
        """On better evidence than its first output. None says that it is no product."""
        self._flips[matrix] = flip
        self.unexplained.discard(matrix)

    def has_matched(self, matrix: Matrix) -> bool:
        return self._flips.get(matrix) is not None

    def is_a_product(self, matrix: Matrix, flip: bool) -> bool:
        if matrix in self._flips:
            return self._flips[matrix] is flip
        return _is_known(matrix.module) or _is_megatron_row(matrix.module)

    def call(self, matrix: Matrix, x: torch.Tensor, splits: Any, output: torch.Tensor) -> LinearCall | None:
        module, weight = matrix.module, matrix.parameter
        if is_te(type(module)):
            te = importlib.import_module("fp8guard.hooks.te.backward")
            found: LinearCall | None = te.call_of(module, matrix.key, x, splits, output)
            return found
        if not (flips := self.flips(matrix, x, output)) or hasattr(weight, "placements"):
            return None
        call = LinearCall(
            x.reshape(-1, x.shape[-1]), lambda: plain_values(weight), output.shape[-1], flip=flips[0]
        )
        call.checks_input = _is_whole(module, weight)
        return call
