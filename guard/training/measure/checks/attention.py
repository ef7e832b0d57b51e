"""How large are the attention logits? They are reported under the layer that makes the queries."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import untraced
from fp8guard.hooks.protocol import Array
from fp8guard.hooks.samples import unnoticed
from fp8guard.training.measure.checks.calls import Call, EndOfRepeat
from fp8guard.training.measure.checks.logits import Attention, AttentionCalls, Scores, core_scores
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings

_QUERY_TOKENS, _KEY_TOKENS = 32, 128
_HEAD_TOKENS = 256  # for the figures of single heads, which the clip goes by
_MOST_MISSES = 2


def head_logits(scores: Scores) -> torch.Tensor:
    return scores.largest(_HEAD_TOKENS, _HEAD_TOKENS)


def repeated_scores(attention: Attention, call: Call) -> Scores | None:
    """Repeat a call of the attention's module, as far as its queries and keys."""
    found: list[Scores] = []

    def see(scores: Callable[[], Scores | None]) -> None:
        if (seen := scores()) is not None:
            found.append(seen)
            raise EndOfRepeat

    def see_core(core: Any, args: Any, kwargs: Any) -> None:
        see(lambda: core_scores(core, args, kwargs))

    def function(*args: Any, **kwargs: Any) -> None:
        with (
            AttentionCalls(see)
            if attention.core is None
            else attention.core.register_forward_pre_hook(see_core, prepend=True, with_kwargs=True)
        ):
            call.function(*args, **kwargs)

    dataclasses.replace(call, function=function).repeat()
    return found[0] if found else None


class AttentionCheck:
    def __init__(self, hooks: StepHooks, readings: Readings, warn: Callable[[str], None]) -> None:
        self._hooks, self._readings, self._warn = hooks, readings, warn
        self.first_logits: dict[str, list[float]] = {}
        """By layer, each head's largest logit when the layer was first seen."""
        self.in_fp8: dict[torch.nn.Module | None, int] = {}
        """The cores that run in FP8, each with the tensor under which its logits are reported as well."""
        self._misses: dict[Attention, int] = {}
        self._waiting: set[Attention] = set()
        self._entered: dict[int, contextlib.ExitStack] = {}  # by thread, as torch keeps its modes

    @property
    def has_been_called(self) -> bool:
        return bool(self._misses)

    def watch(self, chosen: Iterable[Attention]) -> None:
        self._waiting, tracing = set(chosen), self._hooks.tracing
        for attention in self._waiting:
            if attention.core is not None:
                self._hooks.before(attention.core, functools.partial(self._see_core, attention))
            elif self._misses.get(attention, 0) < _MOST_MISSES:  # or it computes attention in another way
                enter = untraced(functools.partial(self._enter, attention), tracing)
                self._hooks.keep(attention.module.register_forward_pre_hook(enter))
                leave = untraced(lambda *_: self.leave(), tracing)
                self._hooks.keep(attention.module.register_forward_hook(leave, always_call=True))

    def _enter(self, attention: Attention, *_: Any) -> None:
        if attention in self._waiting and torch.is_grad_enabled() and not capturing():
            self._misses[attention] = self._misses.get(attention, 0) + 1
            see = untraced(functools.partial(self._see_call, attention), self._hooks.tracing)
            entered = self._entered.setdefault(threading.get_ident(), contextlib.ExitStack())
            entered.enter_context(AttentionCalls(see))

    def leave(self) -> None:
        """Also for a pass that Ctrl-C has cut short, after which torch calls no hook."""
        if (entered := self._entered.pop(threading.get_ident(), None)) is not None:
            entered.close()

    def _see_call(self, attention: Attention, scores: Callable[[], Scores | None]) -> None:
        with unnoticed(attention.matrix.module, self._warn):
            self._misses[attention] = 0
            if attention in self._waiting:
                self.measure(attention, scores())

    def _see_core(self, attention: Attention, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._misses[attention] = 0
        if attention in self._waiting:
            self.measure(attention, core_scores(attention.core, args, kwargs))

    def measure(self, attention: Attention, scores: Scores | None) -> None:
        if scores is None:
            return
        self._waiting.discard(attention)
        tensor, layer = attention.matrix.tensor, attention.matrix.layer
        logit = scores.largest(_QUERY_TOKENS, _KEY_TOKENS).amax()
        self._readings.add_value(tensor, "layer_attention_logit", logit)
        if attention.core in self.in_fp8:
            self._readings.add_value(self.in_fp8[attention.core], "fp8_attention_logit", logit)
        if layer not in self.first_logits:
            self._readings.add(tensor, functools.partial(self._note_first, layer), heads=head_logits(scores))

    def _note_first(self, layer: str, heads: Array) -> dict[str, float]:
        if np.isfinite(heads).all():
            self.first_logits.setdefault(layer, heads.tolist())
        return {}
