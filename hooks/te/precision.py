"""Run single TE layers outside FP8, or in another recipe than the autocast's."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from fp8guard.hooks.storage import dequantized
from fp8guard.hooks.te import attention, private, stored_weights
from fp8guard.hooks.te.layers import Layer
from fp8guard.hooks.te.private.ops import Op, divert
from fp8guard.hooks.te.private.overrides import has_plain_userbuffers, swapped, without_overlap
from fp8guard.hooks.te.recipes import SaferRecipe, name_of
from fp8guard.hooks.wrapping import wrap_forward


def _overlap(module: Any, recipe: Any) -> AbstractContextManager[None]:
    """Userbuffers are made for one format. All tensor-parallel peers give them up on the same step."""
    if recipe is None and has_plain_userbuffers():
        return contextlib.nullcontext()
    return without_overlap(module)


class Switch:
    """Until `remove`, a layer runs in the `safer` recipe, or outside FP8 if that is None.

    Its own scales wait unchanged meanwhile.
    """

    def __init__(self, layer: Layer, safer: SaferRecipe | None) -> None:
        module = layer.module
        self._module, self._safer, self._is_attention = module, safer, layer.is_attention
        self._undo: list[Callable[[], None]] = []
        if isinstance(module, Op):
            self._undo.append(divert(module, self._around_op))
            return
        self._undo.append(wrap_forward(module, self._around))
        self._undo += [wrap_forward(each, attention.without_handovers) for each in layer.neighbours]
        if safer is None:
            marks = private.fp8_marks(module)
            private.set_fp8_marks(module, (False, marks[1]))  # if it comes back, the switch was missed
            self._undo.append(lambda: private.set_fp8_marks(module, marks))

    @property
    def missed(self) -> bool:
        """Whether the layer has kept its recipe all the same."""
        if isinstance(self._module, Op):
            return False
        if (safer := self._safer) is None:
            return private.ran_in_fp8(self._module)
        return safer.casts.fp8 and name_of(safer.casts) != safer.name

    @contextlib.contextmanager
    def _around_op(self, args: tuple[Any, ...]) -> Iterator[None]:
        safer = self._safer
        recipe = None if safer is None else safer.for_call(args, {})
        with (
            swapped(self._module, safer.casts if safer else None),
            private.autocast(recipe),
            _overlap(self._module, recipe),
        ):
            yield

    def _around(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module, safer = self._module, self._safer
        recipe = None if safer is None else safer.for_call(args, kwargs)
        if private.fp8_enabled() and not self._is_attention:  # which may derive a recipe of its own
            private.note_recipe(module)
        # Where ranks reduce their amaxes together, the module still plays its part in that: the other ranks
        # may hold other layers, which keep their recipe and would wait for it for ever.
        reduces, updates = private.autocast_reduces(), False
        if (reduces or recipe is not None) and private.position(module, private.FORWARD) is None:
            private.create_state(module, private.gemms(module))  # or the ranks' buffers differ in length
        if reduces and recipe is None and torch.is_grad_enabled() and not self._is_attention:
            trains = any(operand.requires_grad for operand in (*args[:1], *module.parameters()))
            updates = trains and private.claim_backward_update(module)
        contexts: list[AbstractContextManager[Any]] = [private.autocast(recipe), _overlap(module, recipe)]
        if safer is not None:
            contexts.append(swapped(module, safer.casts))
        if recipe is None:  # it could not read the FP8 output of another module
            args, kwargs = (
                tuple(map(dequantized, args)),
                {name: dequantized(each) for name, each in kwargs.items()},
            )
            contexts.append(private.shadowed(module, stored_weights.dequantized(module)))
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            output = forward(*args, **kwargs)
        result = output[0] if isinstance(output, tuple) else output
        if updates and result is not None and result.grad_fn is not None:
            result.grad_fn.register_hook(lambda *_: private.update_backward_scales())
        return output

    def remove(self) -> None:
        for undo in self._undo:
            undo()
