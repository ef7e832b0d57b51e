"""Turn each rank's reading into one set of facts that all ranks share.

A healthy step takes one vote of fixed shape. Only a step that some rank flags exchanges more.
"""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.protocol import Array
from fp8guard.rules import Verdict
from fp8guard.training.ballot import Ballot, Columns, combine
from fp8guard.training.control import News
from fp8guard.training.layout import Layout
from fp8guard.training.meter import Reading
from fp8guard.training.optimization import Optimization
from fp8guard.training.ranks import Ranks
from fp8guard.training.roster import Roster
from fp8guard.training.shared_scales import GROUPS, SharedScales
from fp8guard.training.tracer import Origin, Sighting, Tracer, first_of

# Other ranks share the damage that these show, so the rank with the worst value need not be its source.
_SPREADING = frozenset({"nonfinite", "corrupt_state", "loss", "grad_norm", "overflow"})


@dataclass
class Report:
    """What one rank has to add on a flagged step."""

    verdicts: list[Verdict] = field(default_factory=list)
    corruption: str | None = None
    news: News | None = None
    onsets: list[tuple[float, ...]] = field(default_factory=list)  # by verdict; the least came first
    sighting: Sighting | None = None
    scales: dict[int, Array] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)


@dataclass
class Agreement:
    run: dict[str, float]
    flags: dict[str, int]  # how many ranks raised each
    by_rank: Columns | None = None  # for the record
    columns: Columns = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    news: News | None = None
    corruption: str | None = None
    origin: Origin | None = None  # of a NaN or an Inf
    suspect: int = 0  # where the step first went wrong

    def rank_behind(self, reason: str) -> int:
        """The rank to name when a run rule fires for this reason."""
        for word in re.findall(r"\w+", reason):
            if word in _SPREADING:
                break
            if word != "step" and word in self.columns and not np.isnan(self.columns[word]).all():
                return int(np.nanargmax(self.columns[word]))
        return self.suspect


class Council:
    def __init__(
        self, ranks: Ranks, roster: Roster, model: torch.nn.Module, optimization: Optimization
    ) -> None:
        self._ranks, self._roster, self._optimization = ranks, roster, optimization
        self._stage = 0
        if ranks.size > 1:
            layout = optimization.gradients.layout = Layout(model, optimization.parameters, ranks)
            self._stage = layout.stage
        self._tracer = Tracer(model, roster.own_tensors, self._stage, always=ranks.size > 1)
        self._ballot = Ballot()
        self._scales = SharedScales(ranks, roster)

    def carry(self, signals: Iterable[str]) -> None:
        """Also share these signals, which the rules read but perhaps only one rank is given."""
        self._ballot.carry(signals)

    def tensor_signals(self) -> dict[str, Array]:
        """Those that only a comparison between ranks can give."""
        return self._scales.signals()

    def agree(self, reading: Reading, report: Report, flags: Mapping[str, bool]) -> Agreement:
        shared = self._roster.shared_index
        report.onsets = [self._onset(verdict) for verdict in report.verdicts]
        report.verdicts = [
            dataclasses.replace(v, tensors=tuple(shared[index] for index in v.tensors), rank=self._ranks.rank)
            for v in report.verdicts
        ]
        flagged = bool(report.verdicts or report.corruption or reading.run["nonfinite"])
        compare = learn = False
        if self._ranks.size == 1:
            agreement = Agreement(dict(reading.run), {name: int(up) for name, up in flags.items()})
            if not flagged and not report.news:
                return agreement
        else:
            flags = {**flags, "flagged": flagged, "news": report.news is not None}
            agreement, compare, learn = self._vote(reading, flags)
            if not (compare or learn or agreement.flags["flagged"] or agreement.flags["news"]):
                return agreement
        if agreement.run["nonfinite"]:
            report.sighting = self._tracer.sighting(reading.run.get("loss", 0.0), reading.numerics.signals)
        report.scales = self._scales.disputed() if compare else {}
        report.logged = self._ballot.unknown(reading.run) if learn else {}
        reports = self._ranks.gather(report)
        if compare:
            self._scales.compare([each.scales for each in reports])
        if learn:
            agreement.columns |= (fresh := self._ballot.learn([each.logged for each in reports]))
            agreement.run |= combine(fresh)
        _merge(reports, agreement)
        return agreement

    def _onset(self, verdict: Verdict) -> tuple[float, ...]:
        """Damage travels up the layers in the forward pass, and then back down them."""
        if self._ranks.size == 1 or not verdict.tensors:
            return ()
        tensors = self._roster.own_tensors
        backward, stage, at = min(
            (1, -self._stage, -index) if tensors[index][1] == "grad_output" else (0, self._stage, index)
            for index in verdict.tensors
        )
        layer, kind, _ = tensors[abs(at)]
        excess = abs((verdict.value or 0.0) - (verdict.threshold or 0.0))
        # Every rank casts the same gathered weight, but the damage lies in one rank's shard.
        peak = self._tracer.largest_weight(layer) if kind == "weight" else 0.0
        return backward, stage, at, 0.0 if math.isnan(excess) else -excess, -peak

    def _vote(self, reading: Reading, flags: Mapping[str, bool]) -> tuple[Agreement, bool, bool]:
        """Also whether scales, and whether the names of logged signals, have to be exchanged."""
        own = {
            **flags,
            "loss_weight": reading.loss_weight,
            "has_norm": "grad_norm" in reading.run,
            "norm_is_share": self._optimization.gradients.measured_a_share,
            "fp8_layers": self._roster.recorded_layers_in_fp8(reading.numerics),
        }
        checksums = self._scales.ballot(reading.numerics.shared_scales)
        votes = self._ranks.vote([*own.values(), *checksums, *self._ballot.fill(reading.run)])
        facts = dict(zip(own, votes.T, strict=False))
        compare = self._scales.must_compare(votes[:, len(own) : len(own) + 2 * GROUPS])
        columns, learn = self._ballot.read(votes[:, len(own) + 2 * GROUPS :], reading.run)
        self._require_same_step(columns["step"].tolist())
        counts = dict(zip(flags, votes[:, : len(flags)].sum(0).astype(int).tolist(), strict=True))
        run = {name: value for name, value in reading.run.items() if name not in columns} | combine(columns)
        run["fp8_layers"] = max(run["fp8_layers"], round(facts["fp8_layers"].sum()))
        suspect = 0
        if (holders := facts["loss_weight"] > 0).any():
            losses, weights = columns["loss"][holders], facts["loss_weight"][holders]
            with np.errstate(invalid="ignore"):
                run["loss"] = float(losses @ weights / weights.sum())
            suspect = int(np.flatnonzero(holders)[losses.argmax()])
        self._settle_gradients(reading, run, columns, facts, scaler_skips=bool(counts["scaler_skips"]))
        by_rank = {name: columns[name] for name in ("loss", "grad_norm", "step_seconds")}
        by_rank["flagged"] = facts["flagged"]
        return Agreement(run, counts, by_rank, columns, suspect=suspect), compare, learn

    def _settle_gradients(
        self, reading: Reading, run: dict[str, float], columns: Columns, facts: Columns, *, scaler_skips: bool
    ) -> None:
        if (holders := facts["has_norm"] > 0).any():
            run["grad_norm"] = self._optimization.gradients.settle(
                columns["grad_norm"][holders],
                facts["norm_is_share"][holders] > 0,
                reading.run.get("grad_norm", math.nan),
            )
        if scaler_skips:  # one stage's overflow must hold back the others' updates and scales too
            self._optimization.share_overflow()
            reading.scaler_skips = True
            if not run["nonfinite"]:
                run.pop("grad_norm", None)

    def _require_same_step(self, steps: Sequence[float]) -> None:
        if min(steps) != max(steps):
            rank = next(rank for rank, step in enumerate(steps) if step != steps[0])
            raise GuardError(
                f"Rank {rank} on {self._roster.members[rank].host} is at step {steps[rank]:.0f} and rank 0 "
                f"at step {steps[0]:.0f}. Call guard.resume or guard.load_state_dict on every rank."
            )

    def end_step(self, agreement: Agreement) -> None:
        """Once the step's reruns are over."""
        self._tracer.end_step(nonfinite=bool(agreement.run["nonfinite"]))

    def close(self) -> None:
        self._tracer.close()


def _merge(reports: Sequence[Report], into: Agreement) -> None:
    """One verdict for each rule, in the words of the rank where the damage began."""
    into.news = reports[0].news
    found = [pair for report in reports for pair in zip(report.onsets, report.verdicts, strict=True)]
    alike: dict[tuple[str, tuple[str, ...]], list[Verdict]] = {(v.rule, v.actions): [] for _, v in found}
    by_onset = [verdict for _, verdict in sorted(found, key=lambda pair: pair[0])]
    for verdict in by_onset:
        alike[verdict.rule, verdict.actions].append(verdict)
    into.verdicts = [
        dataclasses.replace(
            verdicts[0],
            tensors=tuple(dict.fromkeys(tensor for each in verdicts for tensor in each.tensors)),
            layers=tuple(dict.fromkeys(layer for each in verdicts for layer in each.layers)),
        )
        for verdicts in alike.values()
    ]
    into.origin = first_of({rank: each.sighting for rank, each in enumerate(reports) if each.sighting})
    corrupt = [rank for rank, report in enumerate(reports) if report.corruption]
    into.corruption = reports[corrupt[0]].corruption if corrupt else None
    witnesses = (
        *corrupt,
        *([into.origin.rank] if into.origin else []),
        *(verdict.rank for verdict in by_onset if verdict.actions != ("alert",)),
    )
    into.suspect = next(iter(witnesses), into.suspect)
