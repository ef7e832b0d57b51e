"""Check the inside of compiled and graphed modules from outside, by repeating their calls eagerly.

The user's graphs are never changed, so a step computes the same bits whether or not it is sampled.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from fp8guard.hooks.names import unwrapped
from fp8guard.hooks.protocol import TensorId
from fp8guard.hooks.samples import unnoticed
from fp8guard.training.measure.checks.attention import AttentionCheck, repeated_scores
from fp8guard.training.measure.checks.calls import Call, EndOfRepeat, eager_forward
from fp8guard.training.measure.checks.entries import Entries
from fp8guard.training.measure.checks.experts import ExpertCheck
from fp8guard.training.measure.checks.logits import Attention
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.outputs import OutputCheck, is_te
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings


def _round(step: int) -> int:
    """Each entry has one turn in so many steps: 8 at first, 16 from step 32, 32 from 128, up to 256."""
    return 8 << min(max((step.bit_length() - 4) // 2, 0), 5)


class _RepeatHooks(StepHooks):
    """They see a repeated call, which runs without gradients."""

    def _careful(self, hook: Callable[..., None]) -> Callable[..., None]:
        def call(module: torch.nn.Module, *rest: Any) -> None:
            with unnoticed(module, self._warn):
                hook(*rest)

        return call


def attention_calls(
    entries: Entries, call: Call, wanted: Collection[Attention], *, stop: bool
) -> dict[Attention, Call]:
    """Repeat an entry's call, and keep those that it makes of these. With `stop`, it ends at the last."""
    found = {each: call for each in wanted if each.module is unwrapped(call.module)}

    def see(attention: Attention, module: Any, args: Any, kwargs: Any) -> None:
        if attention not in found:
            found[attention] = entries.call(module, eager_forward(module), args, kwargs)
        if stop and len(found) == len(wanted):
            raise EndOfRepeat

    if not stop or len(found) < len(wanted):
        with contextlib.ExitStack() as hooks:
            for each in wanted:
                hook = functools.partial(see, each)
                hooks.enter_context(each.module.register_forward_pre_hook(hook, with_kwargs=True))
            call.repeat()
    return found


class RepeatedChecks:
    """A repeat may communicate, so on several ranks its turn follows from the step's number alone."""

    def __init__(
        self,
        model: torch.nn.Module,
        entries: Entries,
        matrices: Sequence[Matrix],
        tensors: Sequence[TensorId],
        attention: AttentionCheck,
        readings: Readings,
        warn: Callable[[str], None],
    ) -> None:
        self._entries, self._attention, self._warn = entries, attention, warn
        self._hooks = _RepeatHooks(warn)
        self._outputs = OutputCheck(tensors, self._hooks, readings)
        self._experts = ExpertCheck(model, matrices, self._hooks, readings)
        self._held: dict[torch.nn.Module, tuple[list[Attention], list[Matrix]]] = {}
        self._due: dict[torch.nn.Module, set[Matrix]] = {}  # whose turn has come since the entry's last
        self._planned: list[torch.nn.Module] = []

    def assign(self, attentions: Iterable[Attention], matrices: Iterable[Matrix]) -> None:
        """Call whenever the entries have been found again."""
        self._held, entry_of = {}, self._entries.of
        for attention in attentions:
            if attention.module in entry_of:
                self._held.setdefault(entry_of[attention.module], ([], []))[0].append(attention)
        for matrix in matrices:
            if (entry := self._entries.compiled(matrix.module)) is not None:
                mixtures = self._held.setdefault(entry, ([], []))[1]
                mixtures += [matrix] * self._experts.reports(matrix)

    def plan(self, step: int, chosen: Iterable[Matrix], suspects: Iterable[Matrix], *, first: bool) -> None:
        for matrix in chosen:
            if (entry := self._entries.compiled(matrix.module)) is not None:
                self._due.setdefault(entry, set()).add(matrix)
        alone = not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1
        urgent = {self._entries.of.get(matrix.module) for matrix in suspects} if alone else set()
        steps = _round(step)
        for at, (entry, (attentions, _)) in enumerate(self._held.items()):
            in_turn = step % steps == at * steps // len(self._held)
            if in_turn or entry in urgent or (first and attentions):
                self._entries.catch(entry)
                self._planned.append(entry)

    def measure(self) -> None:
        planned, self._planned = dict.fromkeys(self._planned), []
        for call in filter(None, map(self._entries.calls.get, planned)):
            with unnoticed(call.module, self._warn), self._entries.gathered(call.module):
                try:
                    self._repeat(call)
                except Exception:
                    if not self._entries.retry_whole(call):
                        raise

    def _repeat(self, call: Call) -> None:
        attentions, mixtures = self._held[call.module]
        # TE's modules are checked where they run, since a repeat leaves out their casts.
        due = [matrix for matrix in self._due.pop(call.module, ()) if not is_te(type(matrix.module))]
        try:
            self._outputs.watch(due)
            self._experts.watch(mixtures)
            stop = call.module in self._entries.graphed
            inner = attention_calls(self._entries, call, attentions, stop=stop)
        finally:
            self._hooks.remove()
        self._experts.measure()
        for attention, own in inner.items():
            self._attention.measure(attention, repeated_scores(attention, own))
