"""The run signals that follow from what the ranks have agreed on."""

from collections.abc import Mapping

from fp8guard.training.decide.divergences import Divergences
from fp8guard.training.events import EventLog
from fp8guard.training.measure.probe import Probe
from fp8guard.training.optim.learning_rate import LearningRate
from fp8guard.training.options import Options
from fp8guard.training.rerun.runner import LossClosure
from fp8guard.training.state.fallbacks import LayerPrecisions
from fp8guard.training.state.snapshots import Snapshots


class DerivedSignals:
    def __init__(
        self,
        options: Options,
        world_size: int,
        fallbacks: LayerPrecisions,
        rate: LearningRate,
        snapshots: Snapshots,
        divergences: Divergences,
        probe: Probe,
        events: EventLog,
    ) -> None:
        self._options, self._world_size, self._fallbacks, self._rate = options, world_size, fallbacks, rate
        self._snapshots, self._divergences = snapshots, divergences
        self._probe, self._events = probe, events

    def of(self, step: int, run: Mapping[str, float], replay: LossClosure | None) -> dict[str, float]:
        options = self._options
        found: dict[str, float] = {"bf16_layers": len(self._fallbacks.real.active)}
        if (switch := self._fallbacks.last_switch) is not None:
            found["bf16_age"] = step - switch[0]
        found["lr_factor"] = self._rate.factor(step, run.get("lr", 0.0))
        found |= self._divergences.signals()
        if run.get("step_seconds") and "tokens" in run:
            found["tokens_per_second"] = speed = run["tokens"] / run["step_seconds"]
            if options.flops_per_token and options.peak_flops:
                found["mfu"] = speed * options.flops_per_token / (options.peak_flops * self._world_size)
        if self._snapshots.trusted:
            then = self._snapshots.trusted[-1].position
            found |= {"snapshot_age": step - then.step, "trusted_lr": then.peak_lr}
        if options.probe_every and step % options.probe_every == 0 and step:
            if replay is None:
                self._events.warn("probe_every has no effect until guard.step is given replay=")
            elif (gap := self._probe.run(replay)) is not None:
                found["precision_gap"] = gap
        return found
