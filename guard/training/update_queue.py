"""Queue a step's update before the host has seen the step. The device holds it back if a rule drops it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8guard.hooks.transfer import upload
from fp8guard.rules.gate import Device, Gate, GateRule
from fp8guard.training.consensus.late_row import any_holds, any_raised, run_on_device
from fp8guard.training.consensus.reduce import Consensus
from fp8guard.training.consensus.signal_row import Sent
from fp8guard.training.decide.loss_level import OF_THE_DATA
from fp8guard.training.decision import Decision
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.measure.collector import Collector, Measurement
from fp8guard.training.mode import Mode
from fp8guard.training.optim.unjudged import UnjudgedUpdates
from fp8guard.training.optim.update import Update


def gate_device(place: Callable[[], Any], fp8_tensors: int) -> Device:
    """`place` gives the device. Only the FP8 layers' tensors, which come first, have signals there."""
    return Device(
        torch,
        constant=lambda value: torch.full((), value, dtype=torch.float64, device=place()),
        upload=lambda values: upload(values[:fp8_tensors], place()),
    )


@dataclass(frozen=True)
class QueuedStep:
    step: int
    measurement: Measurement
    sent: Sent
    held: torch.Tensor | None  # None if no rule could drop the update
    ticket: int | None

    def wait(self) -> bool:
        """For the step's readings. Returns whether its update was held back."""
        self.measurement.transfer.run()
        return self.ticket is not None and bool(self.measurement.transfer[self.ticket][0])


@dataclass(frozen=True)
class UpdateQueue:
    collector: Collector
    consensus: Consensus
    gate: Gate
    update: Update
    unjudged: UnjudgedUpdates
    mode: Mode
    alone: bool

    @torch.no_grad()
    def send(self, step: int, measurement: Measurement, flags: Flags, device: torch.device) -> QueuedStep:
        """Collective."""

        def as_tensor(value: Any) -> torch.Tensor:
            if isinstance(value, torch.Tensor):
                return value.float()
            return torch.full((), float(value), dtype=torch.float32, device=device)

        gate = self.gate
        on_tensors, on_run = gate.armed(step) if self.mode.enforcing else ([], [])
        armed = bool(on_tensors or on_run)
        own, weight = measurement.scalars.on_device(device) if armed or not self.alone else ({}, 0.0)
        signals = self.collector.signals_on_device(
            measurement, {name for rule in on_tensors for name in rule.present}
        )
        held = gate.holds(
            on_tensors, step, {**own, **signals, "corrupt_state": measurement.known["corrupt_state"]}
        )
        held = held if self.alone else as_tensor(held)
        sent = self.consensus.send_unread(measurement, own, weight, held, flags)
        answer = ticket = None
        if self.mode.enforcing and (armed or not self.alone):
            by_run = self._run_rules_hold(on_run, step, run_on_device(sent, own, weight), sent)
            held = any_holds(sent, held)
            answer = as_tensor(by_run if held is False else held | by_run)
            ticket = measurement.transfer.add(answer)
        measurement.transfer.start()
        return QueuedStep(step, measurement, sent, answer, ticket)

    def _run_rules_hold(
        self, rules: Sequence[GateRule], step: int, run: Mapping[str, Any], sent: Sent
    ) -> Any:
        """If any rank expects a change, the host will empty the loss's windows before it judges."""
        held = self.gate.holds(rules, step, run)
        windowed = any(rule.evaluator.run_windows for rule in rules)
        if not windowed or (expected := any_raised(sent, Flag.CHANGE_EXPECTED)) is False:
            return held
        afresh = self.gate.holds(rules, step, run, emptied=OF_THE_DATA)
        return afresh if expected is True else torch.where(expected, afresh, held)

    @contextlib.contextmanager
    def updating(self, queued: QueuedStep) -> Iterator[bool]:
        """Encloses the step's update, and says whether it may run."""
        rate = queued.measurement.known.get("lr")
        with self.unjudged.allowed(), self.update.unjudged(queued.step, rate, queued.held) as allowed:
            yield allowed

    def preview(self, queued: QueuedStep) -> Decision:
        """What is known of a step before its rules have run. It changes nothing, and needs no other rank."""
        held, measurement = queued.wait(), queued.measurement
        if self.alone:
            run = {**measurement.known, **measurement.scalars.on_host()[0]}
        else:
            run = dict(self.consensus.preview(queued.sent).run)
        return Decision(queued.step, not held, ("skip",) * held, ("skip",) * held, None, run)
