"""Turn each rank's metrics into one set of facts that all ranks share.

A healthy step exchanges one short row. Only a step that some rank flags exchanges more.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from fp8guard.errors import GuardError
from fp8guard.hooks.protocol import Array
from fp8guard.hooks.transfer import Transfer
from fp8guard.rules.catalog import SIGNALS
from fp8guard.rules.verdict import Verdict
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.consensus.late_row import Backlog, device_columns
from fp8guard.training.consensus.nan_origin import NanLocation, NanTracer, first_of
from fp8guard.training.consensus.replica_mismatch import Mismatch, ReplicaMismatch
from fp8guard.training.consensus.scale_mismatch import ScaleMismatch
from fp8guard.training.consensus.signal_row import (
    BITS,
    FACT,
    HELD,
    LOSS_WEIGHT,
    Column,
    Columns,
    RankValues,
    Sent,
    SignalRow,
)
from fp8guard.training.consensus.verdicts import RankVerdict, by_onset, gather_verdicts, one_a_rule
from fp8guard.training.control import ControlMessages
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.flags import Flag, Flags, Votes
from fp8guard.training.measure.collector import LocalMetrics, Measurement
from fp8guard.training.measure.losses import is_empty
from fp8guard.training.optim.grad_norm import Gradients, RankNorms
from fp8guard.training.state.corruption import Corruption

_FP8_LAYERS = f"{FACT}recorded FP8 layers"
# What differs between the ranks of most jobs.
_DIFFERING = (
    *("loss", "grad_norm", "overflow", "large_overflow", "adam_rms", "step_seconds", "guard_seconds"),
    *("memory_bytes", "tokens", "nonfinite", "corrupt_state", BITS, LOSS_WEIGHT, _FP8_LAYERS, HELD),
)


@dataclass(frozen=True)
class RankReport:
    """What one rank has to add on a flagged step. It is equal on all that have nothing to add."""

    verdicts: bool  # whether it has any
    corruption: Corruption | None
    messages: ControlMessages | None
    location: NanLocation | None


@dataclass(frozen=True)
class Evidence:
    """What is known about why a run signal is up."""

    text: str
    layers: tuple[str, ...] = ()  # to act on


@dataclass(frozen=True)
class SharedMetrics:
    run: Mapping[str, float]
    votes: Votes
    by_rank: Columns | None = None  # for the record
    tally: RankValues | None = None
    norms: RankNorms | None = None
    verdicts: Sequence[Verdict] = ()
    messages: ControlMessages | None = None
    evidence: Mapping[str, Evidence] = dataclasses.field(default_factory=dict)  # by signal
    first_bad_layer: str | None = None
    mismatch: Mismatch | None = None
    suspect: int = 0  # where the step first went wrong

    def rank_behind(self, signals: Sequence[str]) -> int:
        """The rank to name when these signals have set off a run rule."""
        if self.mismatch and "replica_mismatch" in signals:
            return self.mismatch.rank
        for name in signals:
            if name in SIGNALS and SIGNALS[name].spreads:
                break
            if name != "step" and self.tally and not np.isnan(values := self.tally.column(name)).all():
                return int(np.nanargmax(values))
        return self.suspect


class Consensus(Callback):
    def __init__(
        self,
        ranks: Ranks,
        topology: Topology,
        model: torch.nn.Module,
        gradients: Gradients,
        read_by_rules: Iterable[str],
    ) -> None:
        self._ranks, self._topology = ranks, topology
        self._gradients = gradients
        self._stage = 0 if gradients.replicas is None else gradients.replicas.stage
        self._tracer = NanTracer(model, topology.own_fp8_tensors, self._stage, always=ranks.size > 1)
        self._row = SignalRow(ranks, [*_DIFFERING, *ReplicaMismatch.FACTS])
        self._scales = ScaleMismatch(ranks, topology)
        self._replicas = ReplicaMismatch(ranks, 0 if gradients.replicas is None else gradients.replicas.kind)
        self._backlog = Backlog()
        self.carry(read_by_rules)

    def carry(self, signals: Iterable[str]) -> None:
        """Also share these signals, which the rules read but perhaps only one rank is given."""
        self._row.carry(signals)

    def tensor_signals(self) -> dict[str, Array]:
        """Those that only a comparison between ranks can give."""
        return self._scales.signals()

    @property
    def unshared_verdicts(self) -> Sequence[Verdict]:
        return self._backlog.verdicts

    def collect(self, transfer: Transfer) -> None:
        self._tracer.collect(transfer)

    def send(self, local: LocalMetrics, verdicts: Sequence[Verdict], flags: Flags, *, troubled: bool) -> Sent:
        """Collective. `verdicts` and `troubled` are about this rank's tensors."""
        if self._ranks.size == 1:
            return Sent(local.run, flags, None)
        run = self._backlog.with_read(local.run)
        found = bool(verdicts or local.corruption or run["nonfinite"])
        flags = {**flags, Flag.SCALER_SKIPS: local.scaler_skips, Flag.HAS_FINDINGS: found}
        return self._send(run, {LOSS_WEIGHT: local.loss_weight}, {**flags, Flag.TROUBLED: troubled}, local)

    def send_unread(
        self, measurement: Measurement, own: Mapping[str, Any], weight: Any, held: Any, flags: Flags
    ) -> Sent:
        """Collective, and without a wait. `own` are this rank's signals on the device."""
        if self._ranks.size == 1:
            return Sent(measurement.known, flags, None)
        run = self._backlog.with_unread(measurement.known)
        flags = {**flags, Flag.HAS_FINDINGS: measurement.corruption is not None, Flag.TROUBLED: False}
        return self._send(run, device_columns(own, weight, held), flags, self._backlog.last)

    def _send(
        self, run: Mapping[str, float], more: Mapping[str, Any], flags: Flags, of: LocalMetrics
    ) -> Sent:
        bits = {
            **flags,
            Flag.HAS_FINDINGS: flags[Flag.HAS_FINDINGS] or bool(self._backlog.verdicts),
            Flag.TROUBLED: flags[Flag.TROUBLED] or self._backlog.troubled,
            Flag.HAS_NORM: "grad_norm" in run or "grad_norm" in more,
            Flag.NORM_IS_SHARE: self._gradients.measured_a_share,
        }
        row = self._row.send(
            {
                **run,
                **more,
                BITS: sum(1 << flag for flag, up in bits.items() if up),
                _FP8_LAYERS: self._topology.recorded_layers_in_fp8(of.numerics),
                **self._replicas.own(of.checksum),
                **self._scales.own(of.numerics.shared_scales),
            }
        )
        return Sent(run, bits, row, of.checksum)

    def preview(self, sent: Sent) -> SharedMetrics:
        """With several ranks: what the row alone tells. It changes nothing, and needs no other rank."""
        assert sent.row is not None
        return self._combined(sent.run, sent.row.read())

    def receive(
        self,
        sent: Sent,
        local: LocalMetrics,
        verdicts: Sequence[Verdict],
        messages: ControlMessages | None,
        *,
        troubled: bool,
        held: bool | None,
    ) -> SharedMetrics:
        """Collective. `held` is None unless the step is judged late."""
        if sent.row is None:
            flags = {Flag.SCALER_SKIPS: local.scaler_skips, Flag.TROUBLED: troubled}
            flags[Flag.HAS_FINDINGS] = bool(verdicts or local.corruption or local.run["nonfinite"])
            shared = SharedMetrics(_with_empty(local.run), Votes({**sent.flags, **flags}))
        else:
            shared = self._compared(sent, self._row.receive(sent.row))
        flagged = held or shared.run["nonfinite"]
        flagged = flagged or shared.votes.any(Flag.HAS_FINDINGS) or shared.votes.any(Flag.HAS_MESSAGES)
        if sent.row is not None:
            verdicts = [*self._backlog.verdicts, *verdicts]
            if held is None:
                self._backlog = Backlog(dataclasses.replace(local, checksum=None))
            else:
                unsent = {name: local.run[name] for name in local.read_late}
                self._backlog = Backlog(local, unsent, () if flagged else verdicts, troubled and not held)
        if not flagged:
            return shared
        location = None
        if shared.run["nonfinite"]:
            loss = local.run.get("loss", 0.0)
            location = self._tracer.location(loss, local.numerics.signals, gradients=held is None)
        reports = self._ranks.all_gather_object(
            RankReport(bool(verdicts), local.corruption, messages, location)
        )
        found = self._gather(verdicts) if any(each.verdicts for each in reports) else []
        return _merged(shared, reports, found)

    def share(self, verdicts: Sequence[Verdict], *, troubled: bool) -> tuple[list[Verdict], bool]:
        """A second exchange, for verdicts on this rank's tensors that needed the shared run signals."""
        any_verdict, any_trouble = map(bool, self._ranks.all_gather([bool(verdicts), troubled]).sum(0))
        return one_a_rule(self._gather(verdicts)) if any_verdict else [], any_trouble

    def _gather(self, verdicts: Sequence[Verdict]) -> list[RankVerdict]:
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

    def _compared(self, sent: Sent, tally: RankValues) -> SharedMetrics:
        """Collective."""
        if tally.common("step") is None:
            self._refuse_steps(tally.column("step"))
        shared = self._combined(sent.run, tally)
        self._scales.compare(tally)
        agreement, mismatch = self._replicas.compare(tally, sent.checksum)
        evidence = {"replica_mismatch": Evidence(mismatch.text, (mismatch.layer,))} if mismatch else {}
        return dataclasses.replace(
            shared, run={**shared.run, **agreement}, evidence=evidence, mismatch=mismatch
        )

    def _combined(self, known: Mapping[str, float], tally: RankValues) -> SharedMetrics:
        raised, counts = _unpacked(tally)
        run = {**known, **tally.signals()}
        run["fp8_layers"] = max(run["fp8_layers"], round(tally.column(_FP8_LAYERS).sum()))
        by_rank = {name: tally.column(name) for name in ("loss", "grad_norm", "step_seconds")}
        suspect, weights = 0, tally.column(LOSS_WEIGHT)
        if len(holders := (weights > 0).nonzero()[0]):
            losses, weights = by_rank["loss"][holders], weights[holders]
            with np.errstate(invalid="ignore", over="ignore"):
                run["loss"] = float((losses * weights).sum() / weights.sum())  # BLAS differs by processor
            suspect = int(holders[losses.argmax()])
        norms = None
        if counts[Flag.HAS_NORM]:
            own = raised[Flag.HAS_NORM]
            norms = RankNorms(by_rank["grad_norm"][own], raised[Flag.NORM_IS_SHARE][own])
            run["grad_norm"] = self._gradients.agreed_norm(norms)
        if counts[Flag.SCALER_SKIPS] and not run["nonfinite"]:
            run.pop("grad_norm", None)
        flagged = raised[Flag.HAS_FINDINGS] | (tally.column(HELD) > 0) | (tally.column("nonfinite") > 0)
        by_rank["flagged"] = flagged.astype(np.float64)
        return SharedMetrics(
            _with_empty(run), Votes(counts, tally.size), by_rank, tally, norms, suspect=suspect
        )

    def _refuse_steps(self, steps: Column) -> None:
        rank = int((steps != steps[0]).argmax())
        raise GuardError(
            f"Rank {rank} on {self._topology.ranks[rank].host} is at step {steps[rank]:.0f} and rank 0 "
            f"at step {steps[0]:.0f}. Call guard.resume or guard.load_state_dict on every rank."
        )

    def post_update(self, step: Step) -> None:
        self._tracer.end_step(nonfinite=bool(step.run["nonfinite"]))

    def close(self) -> None:
        self._tracer.close()


def _with_empty(run: Mapping[str, float]) -> Mapping[str, float]:
    return {**run, "loss": math.nan, "nonfinite": 1.0} if is_empty(run) else run


def _unpacked(tally: RankValues) -> tuple[dict[Flag, npt.NDArray[np.bool_]], dict[Flag, int]]:
    """Which ranks have raised each flag, and how many."""
    if (common := tally.common(BITS)) is not None:
        either = np.zeros(tally.size, np.bool_), np.ones(tally.size, np.bool_)
        bits = {flag: int(common) >> flag & 1 for flag in Flag}
        return {name: either[up] for name, up in bits.items()}, {n: tally.size * up for n, up in bits.items()}
    masks = 1 << np.array(list(Flag), np.int32)[:, None]
    raised = dict(zip(Flag, tally.column(BITS).astype(np.int32) & masks > 0, strict=True))
    return raised, {name: int(np.count_nonzero(each)) for name, each in raised.items()}


def _merged(
    shared: SharedMetrics, reports: Sequence[RankReport], found: Sequence[RankVerdict]
) -> SharedMetrics:
    origin = first_of({rank: each.location for rank, each in enumerate(reports) if each.location})
    corrupt = [rank for rank, report in enumerate(reports) if report.corruption]
    witnesses = (
        *corrupt,
        *([origin.rank] if origin else []),
        *(each.rank for each in by_onset(found) if each.verdict.actions != ("alert",)),
    )
    corruption = reports[corrupt[0]].corruption if corrupt else None
    located = {name: each for name, each in (("corrupt_state", corruption), ("nonfinite", origin)) if each}
    return dataclasses.replace(
        shared,
        run={**shared.run, "corrupt_state": float(bool(corrupt))},
        verdicts=one_a_rule(found),
        messages=reports[0].messages,
        evidence={**shared.evidence, **{name: Evidence(each.text) for name, each in located.items()}},
        first_bad_layer=next((each.layer for each in located.values() if each.layer), None),
        suspect=next(iter(witnesses), shared.suspect),
    )
