"""From one rank's measurements to the plan that every rank follows."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fp8guard.rules import Frame, Verdict
from fp8guard.training.checks import BLINDNESS
from fp8guard.training.council import Agreement, Report
from fp8guard.training.diagnosis import Finding, Incident
from fp8guard.training.meter import Reading
from fp8guard.training.parts import Parts
from fp8guard.training.planner import DROPPING, Intervention
from fp8guard.training.reruns import Outcome, Replay, is_misscaled, is_strained

_DIAGNOSED = frozenset({"skip", "rescale", "bf16", "rollback"})
# By then a signal that is only logged after each evaluation should have been seen.
_UNSEEN_AT = (200, 10_000)


@dataclass
class Judgement:
    reading: Reading
    agreement: Agreement
    plan: list[Intervention]
    finding: Finding | None
    troubled: bool

    def journal_fields(self, batch: int) -> dict[str, Any]:
        if self.finding is None:
            return {}
        cause, evidence, layers = dataclasses.astuple(self.finding)
        fields = {"cause": cause, "evidence": evidence, "cause_layers": list(layers) or None}
        return fields | ({"batch": batch} if cause == "data" else {})


class Judge:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._judged = 0
        self._dropped_before = 0

    def judge(self, step: int, loss: Any, grad_norm: Any, replay: Replay | None) -> Judgement:
        parts, engine = self._parts, self._parts.engine
        reading = self._measure(step, loss, grad_norm)
        verdicts = engine.match(Frame(step, reading.run, reading.numerics.signals), "tensor")
        flags = {
            "troubled": engine.troubled,
            "snapshot": parts.snapshots.wanted(step),
            "replay": replay is not None,
            "scaler_skips": reading.scaler_skips,
        }
        agreement = parts.council.agree(
            reading, Report(verdicts, reading.corruption, parts.control.news()), flags
        )
        if agreement.flags["replay"] < parts.ranks.size:
            replay = None
        run = self._complete(step, agreement.run, replay)
        on_the_run = engine.match(Frame(step, run), "run")
        troubled = bool(engine.troubled or agreement.flags["troubled"] or run["nonfinite"])
        verdicts = agreement.verdicts + [self._attribute(verdict, agreement) for verdict in on_the_run]
        finding = None
        if replay is not None and any(_DIAGNOSED.intersection(verdict.actions) for verdict in verdicts):
            finding, remedies = self._diagnose(step, replay, reading, agreement, verdicts)
            verdicts += remedies
        self._report_blindness(run)
        plan: list[Intervention] = []
        if verdicts:
            vetted = replay is not None and parts.enforcing
            parts.planner.veto = (
                functools.partial(parts.diagnosis.objection, replay) if replay and vetted else None
            )
            plan = parts.planner.from_rules(step, verdicts, engine, parts.probation, applied=parts.enforcing)
            parts.planner.veto = None
        dropping = any(each.action in DROPPING for each in plan)
        self._dropped_before = self._dropped_before + 1 if dropping else 0
        return Judgement(
            reading, agreement, plan, finding, troubled or dropping or bool(run["corrupt_state"])
        )

    def _measure(self, step: int, loss: Any, grad_norm: Any) -> Reading:
        parts = self._parts
        reading = parts.meter.read(loss, grad_norm)
        run = reading.run
        # Skipping cures a bad batch but never bad weights, so look at them once trouble has begun.
        if reading.corruption is None and (run["nonfinite"] or self._dropped_before == 1):
            reading.corruption = parts.snapshots.sanity.check(parts.state.live()[0])
        run |= {"step": step, "corrupt_state": float(reading.corruption is not None)}
        run |= parts.checks.signals(
            reading.numerics,
            all_switched=parts.watch.all_switched,
            optimizer_has_run=self._judged == 0 and any(o.state for o in parts.optimization.optimizers),
        )
        run |= parts.control.readings()
        return reading

    def _complete(self, step: int, run: dict[str, float], replay: Replay | None) -> dict[str, float]:
        """Add the signals that follow from the shared ones."""
        parts, options = self._parts, self._parts.options
        run |= {"step": step, "bf16_layers": len(parts.remedies.probation.stays)}
        if run.get("step_seconds") and "tokens" in run:
            run["tokens_per_second"] = run["tokens"] / run["step_seconds"]
            if options.flops_per_token and options.peak_flops:
                peak = options.peak_flops * parts.ranks.size
                run["mfu"] = run["tokens_per_second"] * options.flops_per_token / peak
        if parts.snapshots.trusted:
            run["snapshot_age"] = step - parts.snapshots.trusted[-1].progress.step
        if options.probe_every and step % options.probe_every == 0 and step:
            if replay is None:
                parts.announcer.warn("probe_every has no effect until guard.step is given replay=")
            elif (gap := parts.diagnosis.precision_gap(replay, self._fp8_layers())) is not None:
                run["precision_gap"] = gap
        return run

    def _fp8_layers(self) -> list[str]:
        return [
            layer for layer in self._parts.roster.layers if layer not in self._parts.remedies.probation.stays
        ]

    def _attribute(self, verdict: Verdict, agreement: Agreement) -> Verdict:
        detail = (
            f" ({agreement.corruption})" if agreement.corruption and "corrupt_state" in verdict.reason else ""
        )
        detail += "".join(f": {advice}" for name, advice in BLINDNESS.items() if name in verdict.reason)
        return dataclasses.replace(verdict, rank=agreement.suspect, reason=verdict.reason + detail)

    def _diagnose(
        self, step: int, replay: Replay, reading: Reading, agreement: Agreement, verdicts: Sequence[Verdict]
    ) -> tuple[Finding, list[Verdict]]:
        parts, run, signals = self._parts, agreement.run, reading.numerics.signals
        acting = [verdict for verdict in verdicts if _DIAGNOSED.intersection(verdict.actions)]
        shared = list(dict.fromkeys(tensor for verdict in acting for tensor in verdict.tensors))
        own = [parts.roster.own_index[tensor] for tensor in shared if tensor in parts.roster.own_index]
        by_rank = parts.ranks.gather((is_strained(signals, own), is_misscaled(signals, slice(None))))
        strained, misscaled = (any(column) for column in zip(*by_rank, strict=True))
        layers = list(dict.fromkeys(layer for verdict in acting for layer in verdict.layers))
        finding = parts.diagnosis.find_cause(
            Incident(
                step,
                replay,
                Outcome(run.get("loss", 0.0), run.get("grad_norm", 0.0), strained),
                corrupt=bool(run["corrupt_state"]),
                has_tensors=bool(shared),
                own_tensors=own,
                suspect_layers=layers,
                fp8_layers=self._fp8_layers(),
                snapshot=parts.snapshots.choose(step),
            )
        )
        if finding.cause == "transient":
            finding = self._with_hardware(finding, acting[0].rank)
        stale = misscaled or any("rescale" in verdict.actions for verdict in verdicts)
        remedies = parts.engine.match(
            Frame(step, {**run, "stale_scale": stale}, cause=finding.cause), "cause"
        )
        return finding, [dataclasses.replace(v, layers=finding.layers, rank=acting[0].rank) for v in remedies]

    def _with_hardware(self, finding: Finding, rank: int) -> Finding:
        readings = self._parts.ranks.gather(self._parts.control.readings())[0]
        errors = [
            f"{n} {v:g}" for n, v in readings.items() if v and any(k in n for k in ("xid", "ecc", "remap"))
        ]
        gpu = (
            f"GPU errors: {', '.join(errors)}"
            if errors
            else "no GPU errors"
            if readings
            else "no GPU readings"
        )
        host = self._parts.roster.members[rank].host
        return dataclasses.replace(finding, evidence=f"{finding.evidence}; rank {rank} on {host}; {gpu}")

    def _report_blindness(self, run: dict[str, float]) -> None:
        parts = self._parts
        for name in parts.checks.unanswered(run, parts.engine.rules.signals):
            parts.announcer.alert(name.replace("_", "-"), BLINDNESS[name])
        self._judged += 1
        if self._judged == 1 and "loss" not in run:
            parts.announcer.alert(
                "no-loss", "no loss was given to guard.step or guard.observe, so none is watched"
            )
        if self._judged in _UNSEEN_AT:
            self.report_unseen()

    def report_unseen(self) -> None:
        for message in self._parts.engine.unseen():
            self._parts.announcer.warn(message)
