"""Turn each rank's reading into one set of facts that all ranks share.

A healthy step takes one vote of fixed shape. Only a step that some rank flags exchanges more.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from fp8guard.rules import TENSOR_SIGNALS, Verdict
from fp8guard.training.control import News
from fp8guard.training.meter import Reading
from fp8guard.training.ranks import Ranks
from fp8guard.training.roster import Roster

_WORST = (
    *("nonfinite", "corrupt_state", "grad_norm", "lr", "step_seconds", "memory_bytes", "adam_rms"),
    *("overflow", "fp8_layers", "fp8_inactive", "hooks_silent", "scales_frozen", "scales_reset"),
)
_SHARED = ("loss", "tokens", *_WORST)


@dataclass
class Report:
    """What one rank has to add on a flagged step."""

    verdicts: list[Verdict] = field(default_factory=list)
    corruption: str | None = None
    news: News | None = None


@dataclass
class Agreement:
    run: dict[str, float]
    flags: dict[str, int]  # how many ranks raised each
    by_rank: Mapping[str, npt.NDArray[np.float64]] | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    news: News | None = None
    corruption: str | None = None
    suspect: int = 0  # the rank to name when a run rule fires


class Council:
    def __init__(self, ranks: Ranks, roster: Roster) -> None:
        self._ranks, self._roster = ranks, roster
        self._names: tuple[str, ...] = _SHARED

    def carry(self, signals: Iterable[str]) -> None:
        """Also share these signals, which the rules read but perhaps only one rank is given."""
        self._names = (*_SHARED, *sorted(set(signals) - set(_SHARED) - TENSOR_SIGNALS.keys() - {"cause"}))

    def agree(self, reading: Reading, report: Report, flags: Mapping[str, bool]) -> Agreement:
        shared = self._roster.shared_index
        report.verdicts = [
            dataclasses.replace(v, tensors=tuple(shared[index] for index in v.tensors), rank=self._ranks.rank)
            for v in report.verdicts
        ]
        flagged = bool(report.verdicts or report.corruption or report.news)
        if self._ranks.size == 1:
            agreement = Agreement(dict(reading.run), {name: int(up) for name, up in flags.items()})
        else:
            agreement = self._vote(reading, {**flags, "flagged": flagged})
            flagged = bool(agreement.flags["flagged"])
        if flagged:
            self._merge(self._ranks.gather(report), agreement)
        return agreement

    def _vote(self, reading: Reading, flags: Mapping[str, bool]) -> Agreement:
        own = [reading.run.get(name, math.nan) for name in self._names]
        votes = self._ranks.vote([*own, reading.loss_weight, *flags.values()])
        column = dict(zip((*self._names, "weight", *flags), votes.T, strict=True))
        run = {name: value for name, value in reading.run.items() if name not in self._names}
        for name, worst in zip(self._names, np.fmax.reduce(votes).tolist(), strict=False):
            if not math.isnan(worst):
                averaged = name not in _WORST and not name.startswith("gpu_")
                run[name] = float(np.nanmean(column[name])) if averaged else worst
        if "tokens" in run:
            run["tokens"] = float(np.nansum(column["tokens"]))
        if (holders := column["weight"] > 0).any():
            with np.errstate(invalid="ignore"):
                run["loss"] = float(np.average(column["loss"][holders], weights=column["weight"][holders]))
        by_rank = {name: column[name] for name in ("loss", "grad_norm", "step_seconds", "flagged")}
        counts = {name: int(column[name].sum()) for name in flags}
        return Agreement(run, counts, by_rank, suspect=_suspect(column, holders))

    @staticmethod
    def _merge(reports: Sequence[Report], into: Agreement) -> None:
        into.news = reports[0].news
        merged: dict[tuple[str, tuple[str, ...]], Verdict] = {}
        for rank, report in enumerate(reports):
            if report.corruption and into.corruption is None:
                into.corruption, into.suspect = report.corruption, rank
            for verdict in report.verdicts:
                first = merged.setdefault((verdict.rule, verdict.actions), verdict)
                merged[verdict.rule, verdict.actions] = dataclasses.replace(
                    first,
                    tensors=tuple(dict.fromkeys(first.tensors + verdict.tensors)),
                    layers=tuple(dict.fromkeys(first.layers + verdict.layers)),
                )
        into.verdicts = list(merged.values())


def _suspect(column: Mapping[str, Any], holders: npt.NDArray[np.bool_]) -> int:
    """Gradients are shared between ranks, so a rank's own loss is the better witness."""
    for bad in (holders & ~np.isfinite(column["loss"]), column["nonfinite"] > 0):
        if bad.any():
            return int(bad.argmax())
    return int(np.where(holders, column["loss"], -np.inf).argmax())
