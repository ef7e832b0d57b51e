"""Turn each rank's metrics into one set of facts that all ranks share.

A healthy step exchanges one short row. Only a step that some rank flags exchanges more.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.protocol import Array
from fp8guard.rules import Verdict
from fp8guard.rules.catalog import SIGNALS
from fp8guard.training.consensus.nan_origin import NanLocation, NanTracer, Origin, first_of
from fp8guard.training.consensus.replica_mismatch import Mismatch, ReplicaMismatch
from fp8guard.training.consensus.scale_mismatch import GROUPS, ScaleMismatch
from fp8guard.training.consensus.signal_row import Columns, SignalRow, combine
from fp8guard.training.consensus.verdicts import Witness, by_onset, gather_verdicts, one_a_rule
from fp8guard.training.control import ControlMessages
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.metrics.collector import LocalMetrics
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.state.corruption import Corruption


@dataclass(frozen=True)
class RankReport:
    """What one rank has to add on a flagged step. It is equal on all that have nothing to add."""

    verdicts: bool  # whether it has any
    corruption: Corruption | None
    messages: ControlMessages | None
    location: NanLocation | None


@dataclass(frozen=True)
class SharedMetrics:
    run: Mapping[str, float]
    flags: Mapping[str, int]  # how many ranks raised each
    size: int = 1  # of how many
    by_rank: Columns | None = None  # for the record
    columns: Columns = field(default_factory=dict)
    verdicts: Sequence[Verdict] = ()
    messages: ControlMessages | None = None
    corruption: Corruption | None = None
    origin: Origin | None = None  # of a NaN or an Inf
    mismatch: Mismatch | None = None
    suspect: int = 0  # where the step first went wrong

    def rank_behind(self, signals: Sequence[str]) -> int:
        """The rank to name when these signals have set off a run rule."""
        if self.mismatch and "replica_mismatch" in signals:
            return self.mismatch.rank
        for name in signals:
            if name in SIGNALS and SIGNALS[name].spreads:
                break
            if name != "step" and name in self.columns and not np.isnan(self.columns[name]).all():
                return int(np.nanargmax(self.columns[name]))
        return self.suspect


class Consensus:
    def __init__(
        self,
        ranks: Ranks,
        topology: Topology,
        model: torch.nn.Module,
        optimization: Optimization,
        gradients: Gradients,
        read_by_rules: Iterable[str],
    ) -> None:
        self._ranks, self._topology = ranks, topology
        self._optimization, self._gradients = optimization, gradients
        self._stage = 0 if gradients.replicas is None else gradients.replicas.stage
        self._tracer = NanTracer(model, topology.own_fp8_tensors, self._stage, always=ranks.size > 1)
        self._row = SignalRow()
        self._scales = ScaleMismatch(ranks, topology)
        self._replicas = ReplicaMismatch(ranks, 0 if gradients.replicas is None else gradients.replicas.kind)
        self.carry(read_by_rules)

    def carry(self, signals: Iterable[str]) -> None:
        """Also share these signals, which the rules read but perhaps only one rank is given."""
        self._row.carry(signals)

    def tensor_signals(self) -> dict[str, Array]:
        """Those that only a comparison between ranks can give."""
        return self._scales.signals()

    def reduce(
        self,
        local: LocalMetrics,
        verdicts: Sequence[Verdict],
        messages: ControlMessages | None,
        flags: Mapping[str, bool],
    ) -> SharedMetrics:
        """`verdicts` are those on this rank's tensors."""
        flagged = bool(verdicts or local.corruption or local.run["nonfinite"])
        flags = {**flags, "scaler_skips": local.scaler_skips, "flagged": flagged, "messages": bool(messages)}
        if self._ranks.size == 1:
            shared = SharedMetrics(local.run, {name: int(up) for name, up in flags.items()})
            compare = learn = False
        else:
            shared, compare, learn = self._exchange(local, flags)
        if compare:
            self._scales.compare(self._ranks.distinct(self._scales.disputed()))
        if learn:
            fresh = self._row.learn(self._ranks.all_gather_object(self._row.unknown(local.run)))
            run = {**shared.run, **combine(fresh)}
            shared = dataclasses.replace(shared, run=run, columns=shared.columns | fresh)
        if not (shared.flags["flagged"] or shared.flags["messages"]):
            return shared
        loss = local.run.get("loss", 0.0)
        location = self._tracer.location(loss, local.numerics.signals) if shared.run["nonfinite"] else None
        reports = self._ranks.all_gather_object(
            RankReport(bool(verdicts), local.corruption, messages, location)
        )
        found = self._gather(verdicts) if any(each.verdicts for each in reports) else []
        return _merged(shared, reports, found)

    def share(self, verdicts: Sequence[Verdict], *, troubled: bool) -> tuple[list[Verdict], bool]:
        """A second exchange, for verdicts on this rank's tensors that needed the shared run signals."""
        any_verdict, any_trouble = map(bool, self._ranks.all_gather([bool(verdicts), troubled]).sum(0))
        return one_a_rule(self._gather(verdicts)) if any_verdict else [], any_trouble

    def _gather(self, verdicts: Sequence[Verdict]) -> list[Witness]:
        """Collective. With their tensors numbered as all ranks number them."""
        index = self._topology.shared_index
        numbered = [dataclasses.replace(v, tensors=tuple(index[own] for own in v.tensors)) for v in verdicts]
        return gather_verdicts(self._ranks, numbered, [self._onset(each) for each in verdicts])

    def _onset(self, verdict: Verdict) -> tuple[float, ...]:
        """Damage travels up the layers in the forward pass, and then back down them."""
        if self._ranks.size == 1 or not verdict.tensors:
            return ()
        tensors = self._topology.own_tensors
        backward, stage, at = min(
            (1, -self._stage, -index) if tensors[index][1] == "grad_output" else (0, self._stage, index)
            for index in verdict.tensors
        )
        layer, kind, _ = tensors[abs(at)]
        excess = abs((verdict.value or 0.0) - (verdict.threshold or 0.0))
        # Every rank casts the same gathered weight, but the damage lies in one rank's shard.
        peak = self._tracer.largest_weight(layer) if kind == "weight" else 0.0
        return backward, stage, at, 0.0 if math.isnan(excess) else -excess, -peak

    def _exchange(self, local: LocalMetrics, flags: Mapping[str, bool]) -> tuple[SharedMetrics, bool, bool]:
        """Also whether scales, and whether the names of logged signals, have to be exchanged."""
        bits = {**flags, "has_norm": "grad_norm" in local.run, "is_share": self._gradients.measured_a_share}
        own = {
            "bits": sum(bool(up) << at for at, up in enumerate(bits.values())),
            "loss_weight": local.loss_weight,
            "fp8_layers": self._topology.recorded_layers_in_fp8(local.numerics),
            **self._replicas.own(local.checksum),
        }
        checksums = self._scales.checksums(local.numerics.shared_scales)
        table = self._ranks.all_gather([*own.values(), *checksums, *self._row.fill(local.run)]).T
        facts = dict(zip(own, table, strict=False))
        packed = facts["bits"].astype(np.int32)
        raised = dict(
            zip(bits, (packed & (1 << np.arange(len(bits), dtype=np.int32))[:, None]) > 0, strict=True)
        )
        compare = self._scales.must_compare(table[len(own) : len(own) + 2 * GROUPS])
        columns, learn = self._row.read(table[len(own) + 2 * GROUPS :], local.run)
        self._require_same_step(columns["step"])
        counts = {name: int(np.count_nonzero(raised[name])) for name in flags}
        run = {name: value for name, value in local.run.items() if name not in columns} | combine(columns)
        run["fp8_layers"] = max(run["fp8_layers"], round(facts["fp8_layers"].sum()))
        suspect = 0
        if (holders := facts["loss_weight"] > 0).any():
            losses, weights = columns["loss"][holders], facts["loss_weight"][holders]
            with np.errstate(invalid="ignore", over="ignore"):
                run["loss"] = float((losses * weights).sum() / weights.sum())  # BLAS differs by processor
            suspect = int(np.flatnonzero(holders)[losses.argmax()])
        if (holders := raised["has_norm"]).any():
            run["grad_norm"] = self._gradients.settle(
                columns["grad_norm"][holders],
                raised["is_share"][holders],
                local.run.get("grad_norm", math.nan),
            )
        if counts["scaler_skips"]:  # one stage's overflow must hold back the others' updates and scales too
            self._optimization.share_overflow()
            if not run["nonfinite"]:
                run.pop("grad_norm", None)
        by_rank = {name: columns[name] for name in ("loss", "grad_norm", "step_seconds")}
        by_rank["flagged"] = raised["flagged"].astype(np.float64)
        agreement, mismatch = self._replicas.compare(facts["replica_kind"], facts["checksum"], local.checksum)
        shared = SharedMetrics(
            run | agreement, counts, self._ranks.size, by_rank, columns, mismatch=mismatch, suspect=suspect
        )
        return shared, compare, learn

    def _require_same_step(self, steps: npt.NDArray[np.float64]) -> None:
        if rank := int((steps != steps[0]).argmax()):
            raise GuardError(
                f"Rank {rank} on {self._topology.ranks[rank].host} is at step {steps[rank]:.0f} and rank 0 "
                f"at step {steps[0]:.0f}. Call guard.resume or guard.load_state_dict on every rank."
            )

    def end_step(self, shared: SharedMetrics) -> None:
        """Once the step's reruns are over."""
        self._tracer.end_step(nonfinite=bool(shared.run["nonfinite"]))

    def close(self) -> None:
        self._tracer.close()


def _merged(shared: SharedMetrics, reports: Sequence[RankReport], found: Sequence[Witness]) -> SharedMetrics:
    origin = first_of({rank: each.location for rank, each in enumerate(reports) if each.location})
    corrupt = [rank for rank, report in enumerate(reports) if report.corruption]
    witnesses = (
        *corrupt,
        *([origin.rank] if origin else []),
        *(each.rank for each in by_onset(found) if each.verdict.actions != ("alert",)),
    )
    return dataclasses.replace(
        shared,
        verdicts=one_a_rule(found),
        messages=reports[0].messages,
        corruption=reports[corrupt[0]].corruption if corrupt else None,
        origin=origin,
        suspect=next(iter(witnesses), shared.suspect),
    )
