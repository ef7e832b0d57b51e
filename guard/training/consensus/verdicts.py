"""Make the ranks' verdicts on their tensors into one for each rule.

When a fault has spread, every replica names the same hundreds of tensors, but gives figures of its own. So
the figures travel apart from the rest, which is then sent and read once.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from fp8guard.rules.verdict import Verdict
from fp8guard.training.distributed.comm import Ranks

Onset = tuple[float, ...]  # the least came first


class RankVerdict(NamedTuple):
    """One rank's verdict."""

    rank: int
    verdict: Verdict  # without the figures below, and so one object for many ranks
    onset: Onset
    reason: str
    value: float | None
    threshold: float | None


def gather_verdicts(ranks: Ranks, verdicts: Sequence[Verdict], onsets: Sequence[Onset]) -> list[RankVerdict]:
    """Collective. In the order of the ranks."""
    bare = [dataclasses.replace(each, reason="", value=None, threshold=None) for each in verdicts]
    figures = [(onset, v.reason, v.value, v.threshold) for onset, v in zip(onsets, verdicts, strict=True)]
    by_rank = zip(ranks.all_gather_object(bare), ranks.all_gather_object(figures), strict=True)
    return [
        RankVerdict(rank, verdict, *figure)
        for rank, (its_verdicts, its_figures) in enumerate(by_rank)
        for verdict, figure in zip(its_verdicts, its_figures, strict=True)
    ]


def by_onset(found: Sequence[RankVerdict]) -> list[RankVerdict]:
    return sorted(found, key=lambda each: each.onset)


def one_a_rule(found: Sequence[RankVerdict]) -> list[Verdict]:
    """In the words of the rank where the damage began."""
    alike: dict[object, list[RankVerdict]] = {(each.verdict.rule, each.verdict.actions): [] for each in found}
    for each in by_onset(found):
        alike[each.verdict.rule, each.verdict.actions].append(each)
    return [_joined(witnesses) for witnesses in alike.values()]


def _joined(witnesses: Sequence[RankVerdict]) -> Verdict:
    first, verdicts = witnesses[0], {id(each.verdict): each.verdict for each in witnesses}.values()
    return dataclasses.replace(
        first.verdict,
        rank=first.rank,
        reason=first.reason,
        value=first.value,
        threshold=first.threshold,
        tensors=tuple(dict.fromkeys(tensor for each in verdicts for tensor in each.tensors)),
        layers=tuple(dict.fromkeys(layer for each in verdicts for layer in each.layers)),
    )
