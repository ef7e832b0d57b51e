"""Run all checks on the few matrices whose turn it is."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fp8guard.hooks.compilation import compiled_functions
from fp8guard.hooks.inert import InertInCopies
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.names import named_modules
from fp8guard.hooks.protocol import ATTENTION_PARTS, Array, attention_among
from fp8guard.hooks.samples import unnoticed
from fp8guard.hooks.stopwatch import SAMPLING
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.measure.checks import setup
from fp8guard.training.measure.checks.attention import AttentionCheck
from fp8guard.training.measure.checks.backward import BackwardCheck, add_worse
from fp8guard.training.measure.checks.casts import CastCheck
from fp8guard.training.measure.checks.entries import Entries
from fp8guard.training.measure.checks.experts import ExpertCheck
from fp8guard.training.measure.checks.gradients import GradientCheck
from fp8guard.training.measure.checks.leftovers import LeftoverCheck
from fp8guard.training.measure.checks.linears import is_te
from fp8guard.training.measure.checks.logits import find_attention
from fp8guard.training.measure.checks.matrices import Matrix, find_matrices
from fp8guard.training.measure.checks.moments import check_moments
from fp8guard.training.measure.checks.outputs import OutputCheck
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings
from fp8guard.training.measure.checks.repeats import RepeatedChecks
from fp8guard.training.measure.checks.schedule import Schedule
from fp8guard.training.measure.checks.sizes import SizeCheck
from fp8guard.training.measure.checks.updates import UpdateCheck
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.optim.slots import Slot

_STEPS_BETWEEN_SEARCHES = 256  # for newly compiled modules, once the run is older than this


class LayerChecks:
    """Each step: `plan` before its passes, `repeat` and `collect` after them, `decode` after the copy."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimization: Optimization,
        fp8: Fp8Layers,
        warn: Callable[[str], None],
    ) -> None:
        self._model, self._optimization, self._warn = model, optimization, warn
        self._fp8, fp8_tensors = fp8, fp8.tensors
        self.matrices, self.plain_tensors = find_matrices(model, fp8_tensors)
        self._missing = np.full(len(self.plain_tensors), np.nan, np.float32)
        unoptimized = setup.unoptimized(model, optimization)
        self.unoptimized = list(unoptimized)
        known = set(map(id, unoptimized.values()))
        left_out = {matrix for matrix in self.matrices if id(matrix.parameter) in known}

        tensors = [*fp8_tensors, *self.plain_tensors]
        hooks = self._hooks = StepHooks(warn)
        readings = self.readings = Readings(len(tensors))
        self._schedule = Schedule(self.matrices)
        self._outputs = OutputCheck(tensors, hooks, readings)
        self._backward = BackwardCheck(self._outputs.linears, hooks, readings, optimization, warn)
        self._gradients = GradientCheck(left_out, hooks, readings)
        self.attentions = find_attention(model, self.matrices)
        self.attention = AttentionCheck(hooks, readings, warn)
        self._experts = ExpertCheck(model, self.matrices, hooks, readings)
        self._updates = UpdateCheck(optimization, left_out, readings, warn)
        self._leftovers = LeftoverCheck(self.matrices, left_out, optimization, hooks, readings, warn)
        self._sizes, self.casts = SizeCheck(self.matrices, readings), CastCheck(tensors)
        self.entries = Entries(model, warn)
        self._look_everywhere = self._warned = False
        self.repeats = RepeatedChecks(
            model, optimization, self.entries, fp8, self.matrices, tensors, self.attention, readings, warn
        )
        # TE's modules run in Python between a compiled model's graphs, where they take hooks that stay.
        self._lasting_hooks = StepHooks(warn)
        self._te_outputs = OutputCheck(tensors, self._lasting_hooks, readings)
        self._te_backward = BackwardCheck(
            self._te_outputs.linears, self._lasting_hooks, readings, optimization, warn
        )

        modules = dict(named_modules(model))
        self._cores = {
            name: (modules[name], fp8_tensors.index((name, "input", ATTENTION_PARTS[0])))
            for name in attention_among(fp8_tensors)
        }
        self._sampled_cores: set[torch.nn.Module] = set()

        self.compare_ranks: Callable[[dict[str, Array]], None] = lambda signals: None
        """Adds what the other ranks have found. It is set once they are known."""
        self._steps = 0
        self._chosen: list[Matrix] = []
        self._slots: dict[int, Slot] = {}
        self._parameters: Sequence[torch.Tensor] = ()
        self._loaded, self._just_loaded = True, False
        self._handles = [
            model.register_load_state_dict_pre_hook(InertInCopies(self._on_load)),
            *(
                optimizer.register_load_state_dict_post_hook(self._on_load)
                for optimizer in optimization.hookable
            ),
        ]

    def _on_load(self, *_: Any) -> None:
        self.forget()
        self._loaded = True

    def forget(self) -> None:
        """The weights have been replaced."""
        self._updates.forget()
        self.readings.forget()

    def forget_updates(self) -> None:
        """The guard has changed weights itself, which must not count as the optimizer's doing."""
        self._updates.forget()

    def follow_fp8_attention(self, in_fp8: Collection[str], sampled: Collection[str]) -> None:
        """Before `plan`. The logits of such attention are also measured whenever its casts are sampled."""
        self.attention.in_fp8 = dict(self._cores[name] for name in in_fp8)
        self._sampled_cores = {self._cores[name][0] for name in in_fp8 if name in sampled}

    def plan(self, step: int, pending: Iterable[int], turn: int | None, start: float) -> set[str]:
        """Returns the layers that it has chosen."""
        pending = set(pending)
        # A load checks all layers and reports a step later. No layer takes its turn before that report.
        chosen = [] if self._just_loaded else self._schedule.choose(step, pending, turn, start)
        self._chosen = [matrix for matrix in chosen if matrix.parameter is not None]
        first, hidden = self._steps == 1, self.entries.of  # the first look is at all attention
        if hidden:
            self._te_outputs.expect(self._chosen)
            self._te_backward.expect(self._chosen)
        # In a compiled model, a hook that comes and goes would cost a compile each time.
        if (self._chosen or first or self._sampled_cores) and not self._hooks.tracing.happened:
            seen = dict.fromkeys(matrix for matrix in self._chosen if matrix.module not in hidden)
            with unnoticed(self._model, self._warn):
                for check in (self._outputs, self._backward, self._gradients, self._experts):
                    check.watch(list(seen))
                chosen_attention = (
                    each
                    for each in self.attentions
                    if first or each.matrix in seen or each.core in self._sampled_cores
                )
                self.attention.watch(each for each in chosen_attention if each.module not in hidden)
        if self._chosen:
            with unnoticed(self._model, self._warn):
                self._leftovers.watch(self._chosen, hidden)
        return {matrix.layer for matrix in self._chosen}

    def plan_repeats(self, step: int, interval: int, urgent: Collection[torch.nn.Module] | None) -> None:
        """After `plan`. Entries that have just been found are all looked at."""
        if self.entries.of:
            self.repeats.plan(step, interval, self._chosen, None if self._look_everywhere else urgent)
        self._look_everywhere = False

    def _find_entries(self) -> None:
        before = self.entries.of
        self.entries.find(self.attentions)
        if self.entries.of != before:
            self._hooks.tracing.happened = False
            self.repeats.assign(self.attentions)
            self._look_everywhere = True
            self._lasting_hooks.remove()
            compiled = (each for each in self.matrices if self.entries.compiled(each.module) is not None)
            between_graphs = [each for each in compiled if is_te(type(each.module))]
            self._te_outputs.listen(between_graphs)
            self._te_backward.listen(between_graphs)

    def _mind_unseen(self) -> None:
        """A compiled function may call the model, or its parts, without passing through any entry."""
        no_logits = self.attentions and not self.attention.has_been_called and compiled_functions()
        if self._warned or self.entries.ever_caught or not (self._fp8.only_in_graphs or no_logits):
            return
        if self._fp8.only_in_graphs and not self.entries.traced.insistent:
            self.entries.traced.insist()
        elif not self.entries.of or self._steps >= 8:
            self._warned = True
            self._warn(
                "FP8 casts and attention logits cannot be watched, since a graph calls the model. "
                "Compile the model or its blocks, rather than a function that calls the model"
            )

    def repeat(self) -> None:
        """Before the FP8 layers are read, since this samples those that are compiled."""
        self._unhook()
        self.repeats.measure(self.entries.end_step())
        self._steps += 1
        if self._steps.bit_count() == 1 or self._steps % _STEPS_BETWEEN_SEARCHES == 0:  # alike on all ranks
            self._find_entries()
            if self._steps > 1 and not self.entries.never_gathered:
                self._mind_unseen()

    def collect(self, transfer: Transfer) -> None:
        if self._parameters is not (parameters := self._optimization.parameters):
            self._parameters = parameters
            self._slots = {id(slot.parameter): slot for slot in self._optimization.slots()}
        # A load is what breaks moments and masters, and the first update after it hides the evidence.
        chosen = [*self._chosen, *(self._schedule.after_load if self._loaded else ())]
        chosen = [matrix for matrix in dict.fromkeys(chosen) if matrix.parameter is not None]
        self._just_loaded, self._loaded = self._loaded, False
        with SAMPLING, torch.no_grad():
            self._backward.measure()
            self._te_backward.measure()
            self._gradients.measure(self._chosen)
            self._experts.measure()
            self._leftovers.measure(self._slots)
            if self._just_loaded:
                self._sizes.measure()
            self._updates.begin(chosen, self._slots)
            for matrix in chosen:
                held = getattr(matrix.parameter, "main_param", None)  # Megatron's master
                if slot := self._slots.get(id(matrix.parameter if held is None else held)):
                    check_moments(matrix.tensor, slot, self.readings, loaded=self._just_loaded)
            self.readings.collect(transfer)

    def widen(self, signals: Mapping[str, Array]) -> dict[str, Array]:
        """The FP8 layers' signals, as arrays over the plain layers' tensors too."""
        if not self.plain_tensors:
            return dict(signals)
        return {name: np.concatenate((values, self._missing)) for name, values in signals.items()}

    def decode(self, run: Mapping[str, float], signals: dict[str, Array]) -> None:
        """Add the checks' signals to `signals`."""
        self._updates.follow_rate(run.get("lr", 0.0))
        with SAMPLING:
            signals |= self.readings.decode()
        self._gradients.excuse(signals, run)
        self._outputs.excuse(signals)
        self.compare_ranks(signals)
        self._sizes.compare(signals)
        self.casts.decode(signals, run)
        add_worse(signals)

    def _unhook(self) -> None:
        self.attention.leave()
        self._hooks.remove()

    def close(self) -> None:
        self._unhook()
        self.entries.close()
        self._lasting_hooks.remove()
        self._backward.forget()
        self._te_backward.forget()
        self._updates.close()
        self._leftovers.close()
        for handle in self._handles:
            handle.remove()
