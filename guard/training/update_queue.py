"""Queue a step's update before the host has seen the step. The device holds it back if a rule drops it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fp8guard.hooks.transfer import upload
from fp8guard.rules.gate import Device, Gate
from fp8guard.training.consensus.reduce import Consensus, Sent
from fp8guard.training.decision import Decision
from fp8guard.training.flags import Flags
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
            run, held = self.consensus.on_device(sent, own, held)
            by_run = gate.holds(on_run, step, run)
            answer = as_tensor(by_run if held is False else held | by_run)
            ticket = measurement.transfer.add(answer)
        measurement.transfer.start()
        return QueuedStep(step, measurement, sent, answer, ticket)

    def run_update(self, launch: QueuedStep) -> None:
        with self.unjudged.allowed():
            self.update.launch(launch.step, launch.measurement.known.get("lr"), launch.held)

    def preview(self, launch: QueuedStep) -> Decision:
        """What is known of a step before its rules have run. It changes nothing, and needs no other rank."""
        held, measurement = launch.wait(), launch.measurement
        if self.alone:
            run = {**measurement.known, **measurement.scalars.on_host()[0]}
        else:
            run = dict(self.consensus.preview(launch.sent).run)
        return Decision(launch.step, not held, ("skip",) * held, ("skip",) * held, None, run)
