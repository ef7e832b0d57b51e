"""Sample and check compiled and graphed modules from outside, by repeating their calls eagerly.

The user's graphs are never changed, so a step computes the same bits whether or not it is sampled.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.names import named_modules, unwrapped
from fp8guard.hooks.protocol import TensorId
from fp8guard.hooks.samples import unnoticed
from fp8guard.training.measure.checks.attention import AttentionCheck, repeated_scores
from fp8guard.training.measure.checks.backward import BackwardCheck
from fp8guard.training.measure.checks.calls import (
    BackwardFailed,
    Call,
    EndOfRepeat,
    eager_forward,
    tensors_in,
)
from fp8guard.training.measure.checks.entries import Entries
from fp8guard.training.measure.checks.experts import ExpertCheck
from fp8guard.training.measure.checks.linears import is_te
from fp8guard.training.measure.checks.logits import Attention
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.outputs import OutputCheck
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings
from fp8guard.training.optim.optimizers import Optimization

# A round is one turn of every entry. Like the rotation of eager layers, it takes a turn for two layers.
_MOST_TURNS, _MOST_STEPS = 32, 256
# Repeats out of turn are dear, so a suspect that lasts gets so many steps of them, and then one in so many.
_SPARE_STEPS, _STEPS_FOR_A_SPARE = 32, 64
# Each holds a copy of its input and of its gradient through the passes, when memory is scarcest.
_MOST_OUT_OF_TURN = 8
# When steps are judged late, the vote on a repeat's readings first reaches the plan three steps after it.
_STEPS_TO_VOTE = 3


@dataclass
class _Contents:
    """What one entry's repeat looks at."""

    attentions: list[Attention] = field(default_factory=list)
    mixtures: list[Matrix] = field(default_factory=list)
    fp8_layers: dict[str, torch.nn.Module] = field(default_factory=dict)
    due: set[Matrix] = field(default_factory=set)  # whose turn has come since the entry's last


class _RepeatHooks(StepHooks):
    """They see a repeated call, which may run without gradients."""

    def _gated(self, hook: Callable[..., None]) -> Callable[..., None]:
        return hook


def attention_calls(
    call: Call,
    wanted: Collection[Attention],
    *,
    stop: bool,
    targets: list[Any] | None = None,
) -> dict[Attention, Call]:
    """Repeat an entry's call, and keep those that it makes of these. With `stop`, it ends at the last."""
    found = {each: call for each in wanted if each.module is unwrapped(call.module)}

    def see(attention: Attention, module: Any, args: Any, kwargs: Any) -> None:
        if attention not in found:
            found[attention] = Call.of(module, eager_forward(module), args, kwargs, whole=True)
        if stop and len(found) == len(wanted):
            raise EndOfRepeat

    if not stop or len(found) < len(wanted):
        with contextlib.ExitStack() as hooks:
            for each in wanted:
                hook = functools.partial(see, each)
                hooks.enter_context(each.module.register_forward_pre_hook(hook, with_kwargs=True))
            call.repeat(targets, sampled=not stop)
    return found


class RepeatedChecks:
    """A repeat may communicate, so on several ranks its turn follows only from what all of them know."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimization: Optimization,
        entries: Entries,
        fp8: Fp8Layers,
        matrices: Sequence[Matrix],
        tensors: Sequence[TensorId],
        attention: AttentionCheck,
        readings: Readings,
        warn: Callable[[str], None],
    ) -> None:
        self._entries, self._fp8, self._attention, self._warn = entries, fp8, attention, warn
        self._modules, self._matrices = dict(named_modules(model)), matrices
        self._hooks = _RepeatHooks(warn)
        self._outputs = OutputCheck(tensors, self._hooks, readings)
        self._backward = BackwardCheck(self._outputs.linears, self._hooks, readings, optimization, warn)
        self._experts = ExpertCheck(model, matrices, self._hooks, readings)
        self._contents: dict[torch.nn.Module, _Contents] = {}
        self._turns, self._spare = 1, float(_SPARE_STEPS)
        self._planned: list[torch.nn.Module] = []
        self._recent: collections.deque[list[torch.nn.Module]] = collections.deque(maxlen=_STEPS_TO_VOTE)
        self._queued: dict[torch.nn.Module, None] = {}  # for a repeat out of turn, in order
        self._targets: list[Any] = []  # of the backward pass of the repeat under way

    def assign(self, attentions: Iterable[Attention]) -> None:
        """Call whenever the entries have been found again."""
        entries, contents = self._entries, collections.defaultdict[torch.nn.Module, _Contents](_Contents)
        for attention in attentions:
            if attention.module in entries.of:
                contents[entries.of[attention.module]].attentions.append(attention)
        layers = set()
        for matrix in self._matrices:
            if (entry := entries.compiled(matrix.module)) is not None:
                contents[entry].mixtures += [matrix] * self._experts.reports(matrix)
            if matrix.module in entries.of:
                layers.add(matrix.layer)
        for layer in self._fp8.layers:
            module = self._modules.get(layer)
            # TE's modules are sampled and checked where they run, between the graphs.
            if module in entries.of and entries.of[module] not in entries.graphed and not is_te(type(module)):
                contents[entries.of[module]].fp8_layers[layer] = module
        self._contents, self._planned, self._queued = dict(contents), [], {}
        self._recent.clear()
        self._turns = min(max(len(layers) // 2, 1), _MOST_TURNS)
        # A backward pass may add to TE's or Megatron's gradients, and FSDP's hooks would reduce them.
        entries.with_gradients = {
            entry
            for entry, held in contents.items()
            if held.fp8_layers and entry not in entries.outer
            if not any(map(is_te, set(map(type, entry.modules()))))
            if not any(hasattr(weight, "main_grad") for weight in entry.parameters())
        }

    def holding(self, layers: Iterable[str]) -> set[torch.nn.Module]:
        """The entries in whose repeats these layers are looked at."""
        modules = filter(None, map(self._modules.get, layers))
        return {
            self._entries.of[each] for each in modules if each in self._entries.of
        } & self._contents.keys()

    @property
    def recent(self) -> set[torch.nn.Module]:
        """The entries from which the latest readings have come."""
        return {entry for planned in self._recent for entry in planned}

    def plan(
        self, step: int, interval: int, chosen: Iterable[Matrix], urgent: Collection[torch.nn.Module] | None
    ) -> None:
        """`interval` is the steps from one turn to the next. If `urgent` is None, all entries are."""
        for matrix in chosen:
            if (entry := self._entries.compiled(matrix.module)) is not None:
                self._contents[entry].due.add(matrix)
        self._spare = min(self._spare + 1 / _STEPS_FOR_A_SPARE, _SPARE_STEPS)
        urgent = () if self._spare < 1 else self._contents if urgent is None else urgent
        self._spare -= bool(urgent)
        if urgent:
            self._queued |= dict.fromkeys(entry for entry in self._contents if entry in urgent)
        out_of_turn = list(itertools.islice(self._queued, _MOST_OUT_OF_TURN))
        steps = min(self._turns * interval, max(interval, _MOST_STEPS))
        self._planned = [
            entry
            for at, entry in enumerate(self._contents)
            if step % steps == at * steps // len(self._contents) or entry in out_of_turn
        ]
        for entry in self._planned:
            self._queued.pop(entry, None)
            self._entries.catch(entry, to_sample=True)

    def measure(self, calls: Mapping[torch.nn.Module, Call]) -> None:
        planned, self._planned = self._planned, []
        self._recent.append(planned)
        for entry in planned:
            # A rank that has not called the entry, such as an idle expert, must still join the all-gather.
            with unnoticed(entry, self._warn), self._entries.gathered(entry):
                if (call := calls.get(entry)) is not None:
                    try:
                        self._repeat(call, self._contents[entry])
                    except Exception as error:
                        self._ask_less(call, error)
                    finally:
                        call.gradients.clear()

    def _ask_less(self, call: Call, error: Exception) -> None:
        """The next repeat gets the whole batch if the cut may be to blame, or else no backward pass."""
        if not isinstance(error, BackwardFailed | torch.OutOfMemoryError) and self._entries.retry_whole(call):
            return
        if call.module not in self._entries.with_gradients:
            raise error
        self._entries.with_gradients.remove(call.module)
        self._warn(f"cannot sample gradients inside compiled modules ({error.__cause__ or error})")

    def _repeat(self, call: Call, held: _Contents) -> None:
        due, held.due = [matrix for matrix in held.due if not is_te(type(matrix.module))], set()
        targets = self._targets if call.module in self._entries.with_gradients else None
        try:
            self._outputs.watch(due)
            self._backward.watch(due if call.gradients else [])  # a fixed scale suits only real gradients
            self._experts.watch(held.mixtures)
            for module in {*held.fp8_layers.values(), *(matrix.module for matrix in due)}:
                self._hooks.after(module, self._reach)
            with self._fp8.sampling(held.fp8_layers):
                stop = call.module in self._entries.graphed
                inner = attention_calls(call, held.attentions, stop=stop, targets=targets)
        finally:
            self._hooks.remove()
            self._targets.clear()
            self._backward.measure(accumulated=False)
        self._experts.measure()
        for attention, own in inner.items():
            self._attention.measure(attention, repeated_scores(attention, own))

    def _reach(self, args: Any, _: Any, output: Any) -> None:
        """Make the backward pass go through a layer."""
        ends = tensors_in((args[:1], output))
        with torch.enable_grad():
            self._targets += [get_gradient_edge(each) for each in ends if each.requires_grad]
