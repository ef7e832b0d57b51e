"""Measure every head's largest logit, and scale heads to the levels that they should have."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8guard.hooks.transfer import Transfer
from fp8guard.training.attention.rows import CannotClip, Factors, Rows, find_rows, row_factors
from fp8guard.training.attention.weights import ScaledRows
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.replicas import digest, sampled_digest
from fp8guard.training.measure.checks.attention import head_logits, repeated_scores
from fp8guard.training.measure.checks.calls import Call
from fp8guard.training.measure.checks.layer_checks import LayerChecks
from fp8guard.training.measure.checks.logits import Attention
from fp8guard.training.measure.checks.repeats import attention_calls
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.state.training_state import TrainingState

LIMIT = 50.0
_SLACK = 1.05
# A head's largest logit varies this much from batch to batch, so one that began large gets that much room.
_ABOVE_FIRST = 1.5
# Rounding to FP8 moves a logit by a few percent. A layer's first clip must be large enough to stand out.
_TOLERANCE, _FIRST_CLIP = 0.15, 2 / 3
_NO_EFFECT = "its logits do not follow its projections, as when queries and keys are normalised"


class _Shard(NamedTuple):
    """The heads that some ranks hold of a layer. Tensor parallelism gives a layer several shards."""

    layer: str
    label: int


@dataclass
class Clip:
    """What one clip did, on all ranks together."""

    seen: bool = False
    heads: int = 0
    least: float = 1.0  # of their factors
    refused: dict[str, str] = field(default_factory=dict)  # why, for the layers that have just been given up


class Heads:
    """`watch` before a step's passes, and `clip` or `undo` after its update. Those two are collective."""

    def __init__(
        self, checks: LayerChecks, optimization: Optimization, state: TrainingState, ranks: Ranks
    ) -> None:
        self._checks, self._entries = checks, checks.entries
        self._optimization, self._state, self._ranks = optimization, state, ranks
        self.refused: dict[str, str] = {}
        self._attentions = {each.matrix.layer: each for each in checks.attentions}
        self._labels: dict[str, int] = {}
        self._rows: dict[str, tuple[list[Rows], list[ScaledRows]]] = {}
        self._confirmed: set[str] = set()
        self._calls: dict[str, Call] = {}
        self._seen: dict[str, Factors] = {}  # on this rank's batch
        self._unclipped: dict[_Shard, tuple[Factors, Factors]] = {}  # the logits, and all factors since

    def why_not(self) -> str | None:
        """Collective."""
        configs = [getattr(each.module, "config", None) for each in self._attentions.values()]
        own = (
            bool(configs),
            any(getattr(each, "qk_clip", False) for each in configs),
            self._entries.never_gathered,
        )
        found, clipped, never_gathered = map(any, zip(*self._ranks.distinct(own), strict=True))
        if clipped:
            return "Megatron's own QK clip is on"
        if never_gathered:
            return "Megatron's FSDP gathers the weights only inside its own passes"
        return None if found else "no attention module was found in the model"

    def state_dict(self) -> dict[str, Any]:
        first = dict(self._checks.attention.first_logits)
        return {"refused": dict(self.refused), "first_logits": first, "place": self._place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Another rank may hold other heads. Its first logits serve only if none was large."""
        self.refused, first = dict(state["refused"]), state["first_logits"]
        if state["place"] != self._place:
            small = all(_ABOVE_FIRST * max(each) <= LIMIT for each in first.values())
            first = {layer: [0.0] for layer in first if small}
        self._checks.attention.first_logits |= first

    @property
    def _place(self) -> list[int]:
        return [self._ranks.rank, self._ranks.size]

    def _by_entry(self, left_out: Iterable[str] = ()) -> dict[torch.nn.Module, list[Attention]]:
        found: dict[torch.nn.Module, list[Attention]] = {}
        skipped = {*self.refused, *left_out}
        for layer, attention in self._attentions.items():
            if layer not in skipped:
                found.setdefault(self._entries.of.get(attention.module, attention.module), []).append(
                    attention
                )
        return found

    def watch(self) -> None:
        for entry in self._by_entry():
            self._entries.catch(entry)

    def clip(self) -> Clip:
        def factors(shard: _Shard, logits: Factors, first: Factors) -> Factors:
            limits = np.maximum(LIMIT, _ABOVE_FIRST * first)
            return np.where(logits > _SLACK * limits, limits / np.maximum(logits, limits), 1)

        return self._scale(factors)

    def undo(self) -> Clip:
        """Take each head back to the logit that it had before its first clip, unless it has grown back."""

        def factors(shard: _Shard, logits: Factors, _: Factors) -> Factors:
            before, applied = self._unclipped.get(shard, (logits, np.ones_like(logits)))
            return np.clip(before / np.maximum(logits, 1e-6), 1, np.maximum(1 / applied, 1))

        return self._scale(factors)

    def forget_clips(self) -> None:
        """`undo` leaves those so far as they are."""
        self._unclipped = {}

    def _scale(self, choose: Callable[[_Shard, Factors, Factors], Factors]) -> Clip:
        self._state.complete_update()
        result = Clip()
        measured = self._measure(result)
        factors = {shard: choose(shard, *figures) for shard, figures in measured.items()}
        due = {
            shard.layer
            for shard, each in factors.items()
            if (each != 1).any() and (shard.layer in self._confirmed or each.min() < _FIRST_CLIP)
        }
        result.seen = bool(measured)
        if due:
            own = {s.layer: each for s, each in factors.items() if self._labels.get(s.layer) == s.label}
            self._apply(due, {layer: own[layer] for layer in self._attentions if layer in due}, result)
        for shard, each in factors.items():
            if shard.layer in due and shard.layer not in self.refused:
                result.heads += int((each != 1).sum())
                result.least = min(result.least, float(each.min()))
                before, applied = self._unclipped.get(shard, (measured[shard][0], np.ones_like(each)))
                self._unclipped[shard] = np.where(applied < 1, before, measured[shard][0]), applied * each
        self._calls = {}
        return result

    def _measure(self, result: Clip) -> dict[_Shard, tuple[Factors, Factors]]:
        """Each head's largest logit now and at first, over all the ranks that hold it."""
        held = self._by_entry()
        idle = [
            each.matrix.layer for entry in held if entry not in self._entries.calls for each in held[entry]
        ]
        transfer, tickets, problems = Transfer(), dict[str, int](), dict[str, str]()
        # FSDP gathers a layer on all ranks or none, so one that a rank did not run is left out on all.
        for entry, attentions in self._by_entry(itertools.chain(*self._ranks.distinct(idle))).items():
            with self._entries.gathered(entry):
                tickets |= self._repeat(self._entries.calls[entry], attentions, transfer, problems)
        transfer.run()
        self._seen = {layer: transfer[ticket].astype(np.float64) for layer, ticket in tickets.items()}
        own = {}
        for layer, logits in self._seen.items():
            if np.isfinite(logits).all():
                first = self._checks.attention.first_logits.setdefault(layer, logits.tolist())
                first = first if len(first) == len(logits) else [max(first)] * len(logits)
                own[_Shard(layer, self._labels[layer])] = np.array([logits, first])
        unseen = [each.matrix.layer for entry in held for each in held[entry]]
        unseen = [layer for layer in unseen if _Shard(layer, self._labels.get(layer, 0)) not in own]
        figures: dict[_Shard, Any] = {}
        left_out: set[str] = set()
        for theirs, missed, failed in self._ranks.distinct((own, unseen, problems)):
            figures |= {shard: np.maximum(each, figures.get(shard, 0)) for shard, each in theirs.items()}
            left_out.update(missed)
            result.refused = failed | result.refused
        self.refused |= result.refused
        return {shard: (each[0], each[1]) for shard, each in figures.items() if shard.layer not in left_out}

    def _repeat(
        self, call: Call, attentions: list[Attention], transfer: Transfer, problems: dict[str, str]
    ) -> dict[str, int]:
        tickets = {}
        try:
            for attention, own in attention_calls(call, attentions, stop=True).items():
                layer = attention.matrix.layer
                if (scores := repeated_scores(attention, own)) is not None:
                    with torch.no_grad():
                        tickets[layer], self._calls[layer] = transfer.add(head_logits(scores)), own
                    if layer not in self._labels:  # ranks hold the same heads if they hold the same weights
                        weights = attention.module.parameters() if self._ranks.size > 1 else ()
                        self._labels[layer] = digest([sampled_digest(each) for each in weights])
        except Exception as error:
            if not self._entries.retry_whole(call):
                why = f"it cannot be run by itself ({type(error).__name__}: {error})"
                problems |= {each.matrix.layer: why for each in attentions}
        return tickets

    def _apply(self, due: set[str], factors: dict[str, Factors], result: Clip) -> None:
        """A layer's first clip is confirmed. Every rank takes each step, also with no layer of its own."""
        untried, problems = due - self._confirmed, dict[str, str]()
        for layer in (each for each in factors if each in untried):
            with _noting(problems, layer):
                self._find_rows(layer)
        if untried:
            self._refuse(problems, result)
        saved: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for layer in (each for each in factors if each not in self.refused):
            found, weights = self._rows[layer]
            with _noting(problems, layer):
                if layer in untried:
                    parts = (part for each in weights for part in each.tensors())
                    saved[layer] = [(part, part.to("cpu", copy=True)) for part in parts]
                for weight, own in zip(weights, row_factors(found, factors[layer]), strict=True):
                    weight.multiply(own)
        self._state.weights_changed()
        for layer in saved:
            with _noting(problems, layer):
                self._confirm(layer, factors[layer])
        self._refuse(problems, result)
        if untried & self.refused.keys():
            for layer in saved.keys() & self.refused.keys():
                for part, before in saved[layer]:
                    part.copy_(before)
            self._state.weights_changed()
        self._confirmed |= untried - self.refused.keys()
        self._checks.forget_updates()

    def _refuse(self, problems: dict[str, str], result: Clip) -> None:
        for theirs in self._ranks.distinct(problems):
            result.refused = theirs | result.refused
        self.refused |= result.refused

    def _find_rows(self, layer: str) -> None:
        attention = self._attentions[layer]
        with self._entries.gathered(attention.module):
            found = find_rows(attention, self._calls[layer])
        self._rows[layer] = (
            found,
            [ScaledRows(each, self._optimization, self._state.copies) for each in found],
        )

    def _confirm(self, layer: str, factors: Factors) -> None:
        attention = self._attentions[layer]
        with self._entries.gathered(attention.module), torch.no_grad():
            scores = repeated_scores(attention, self._calls[layer])
            now = np.inf if scores is None else head_logits(scores).cpu().numpy()
        predicted = self._seen[layer] * factors
        if not (np.abs(now - predicted) <= _TOLERANCE * np.maximum(predicted, 1)).all():
            raise CannotClip(_NO_EFFECT)


@contextlib.contextmanager
def _noting(problems: dict[str, str], layer: str) -> Iterator[None]:
    try:
        yield
    except CannotClip as error:
        problems.setdefault(layer, str(error))
    except Exception as error:  # a remedy is never worth the run
        problems.setdefault(layer, f"{_NO_EFFECT} ({type(error).__name__}: {error})")
