"""From one rank's measurements to the plan that every rank follows."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from fp8guard.rules import Frame, Verdict
from fp8guard.training.checks import ADVICE, BLINDNESS
from fp8guard.training.council import Agreement, Report
from fp8guard.training.diagnosis import Finding
from fp8guard.training.inquiry import inquire, layers_in_fp8
from fp8guard.training.meter import Reading
from fp8guard.training.parts import Parts
from fp8guard.training.planner import DROPPING, Intervention
from fp8guard.training.reruns import Replay
from fp8guard.training.sanity import corrupt_layer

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
        origin, corruption = self.agreement.origin, self.agreement.corruption
        layer = (corruption and corrupt_layer(corruption)) or (origin and origin.layer)
        fields: dict[str, Any] = {"first_bad_layer": layer}
        if (finding := self.finding) is not None:
            fields |= {"cause": finding.cause, "evidence": finding.evidence}
            fields |= {"cause_layers": list(finding.layers) or None}
            fields |= {"batch": batch if finding.cause == "data" else None}
        return fields


class Judge:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        parts.checks.watch_loads(parts.model)
        self._judged = 0
        self._dropped_in_a_row = 0
        self._last_switch: tuple[int, tuple[str, ...]] | None = None  # made while the loss was healthy

    def judge(self, step: int, loss: Any, grad_norm: Any, replay: Replay | None) -> Judgement:
        parts, engine = self._parts, self._parts.engine
        reading = self._measure(step, loss, grad_norm)
        engine.begin_step()
        verdicts = engine.match_tensors(Frame(step, reading.run, reading.numerics.signals))
        flags = {
            "troubled": engine.troubled,
            **parts.votes(step),
            "replay": replay is not None,
            "scaler_skips": reading.scaler_skips,
        }
        report = Report(verdicts, reading.corruption, parts.control.news())
        agreement = parts.council.agree(reading, report, flags)
        if agreement.flags["replay"] < parts.ranks.size:
            replay = None
        run = self._complete(step, agreement.run, replay)
        on_the_run = engine.match(Frame(step, run), "run")
        troubled = engine.troubled or bool(
            agreement.flags["troubled"] or run["nonfinite"] or run["corrupt_state"]
        )
        verdicts = agreement.verdicts + [self._attribute(verdict, agreement) for verdict in on_the_run]
        if corruption := agreement.corruption:  # the rest are its symptoms, so the journal names it first
            verdicts.sort(key=lambda verdict: corruption not in verdict.reason)
        finding = None
        if replay is not None and verdicts:
            finding, remedies = inquire(parts, replay, run, reading.numerics.signals, verdicts)
            verdicts += remedies
        self._report_blindness(run)
        plan = self._plan(step, verdicts, replay) if verdicts else []
        dropping = any(each.action in DROPPING for each in plan)
        switched = tuple(n for each in plan if each.action == "bf16" and each.applied for n in each.layers)
        if switched:
            self._last_switch = None if troubled or self._dropped_in_a_row else (step, switched)
        self._dropped_in_a_row = self._dropped_in_a_row + 1 if dropping else 0
        parts.council.end_step(agreement)
        return Judgement(reading, agreement, plan, finding, troubled or dropping)

    def _measure(self, step: int, loss: Any, grad_norm: Any) -> Reading:
        parts = self._parts
        reading = parts.meter.read(loss, grad_norm)
        run = reading.run
        # Skipping cures a bad batch but never bad weights, so look at them once trouble has begun.
        if reading.corruption is None and (run["nonfinite"] or self._dropped_in_a_row == 1):
            reading.corruption = parts.snapshots.sanity.check(parts.state.live()[0])
        run |= {"step": step, "corrupt_state": float(reading.corruption is not None)}
        run |= parts.checks.signals(
            reading.numerics,
            all_switched=parts.watch.all_switched,
            optimizer_has_run=self._judged == 0 and any(o.state for o in parts.optimization.optimizers),
        )
        run |= parts.control.readings()
        reading.numerics.signals.update(parts.council.tensor_signals())
        return reading

    def _complete(self, step: int, run: dict[str, float], replay: Replay | None) -> dict[str, float]:
        """Add the signals that follow from the shared ones."""
        parts, options = self._parts, self._parts.options
        stays = parts.remedies.probation.stays
        run |= {"step": step, "bf16_layers": len(stays)}
        if self._last_switch is not None and self._last_switch[1][0] in stays:
            run["bf16_age"] = step - self._last_switch[0]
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
            elif (gap := parts.diagnosis.precision_gap(replay, layers_in_fp8(parts))) is not None:
                run["precision_gap"] = gap
        return run

    def _attribute(self, verdict: Verdict, agreement: Agreement) -> Verdict:
        """Add to a run rule's verdict what is known about the signals that it reads."""
        reads = next(rule.signals for rule in self._parts.engine.rules.rules if rule.name == verdict.rule)
        reason, layers = verdict.reason, verdict.layers
        if "corrupt_state" in reads and agreement.corruption:
            reason += f" ({agreement.corruption})"
        elif "nonfinite" in reads and agreement.origin:
            reason += f" ({agreement.origin.text})"
        reason += "".join(
            f": {text}" for name, text in ADVICE.items() if name in reads and agreement.run.get(name)
        )
        if "bf16_age" in reads and self._last_switch is not None:
            layers = self._last_switch[1]
        rank = agreement.rank_behind(verdict.reason)
        return dataclasses.replace(verdict, rank=rank, reason=reason, layers=layers)

    def _plan(self, step: int, verdicts: list[Verdict], replay: Replay | None) -> list[Intervention]:
        parts = self._parts
        if replay is not None and parts.enforcing:
            parts.planner.veto = functools.partial(parts.diagnosis.objection, replay)
        try:
            return parts.planner.from_rules(
                step, verdicts, parts.engine, parts.probation, applied=parts.enforcing
            )
        finally:
            parts.planner.veto = None

    def _report_blindness(self, run: dict[str, float]) -> None:
        parts = self._parts
        for name in parts.checks.unanswered(run, parts.engine.rules.signals):
            parts.announcer.alert(name.replace("_", "-"), BLINDNESS[name])
        self._judged += 1
        if self._judged == 1 and "loss" not in run:
            parts.announcer.alert("no-loss", "neither guard.step nor guard.observe was given a loss to watch")
        if self._judged in _UNSEEN_AT:
            self.report_unseen()

    def report_unseen(self) -> None:
        for message in self._parts.engine.unseen():
            self._parts.announcer.warn(message)

    def close(self) -> None:
        self.report_unseen()
        self._parts.checks.close()
