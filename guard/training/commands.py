"""Obey operator commands and rule edits, at the step boundary that all ranks have agreed on."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Protocol

from fp8guard.record.inbox import Command
from fp8guard.rules.engine import Engine
from fp8guard.rules.intervention import Intervention, NotApplicable
from fp8guard.rules.loss_threshold import LossThreshold
from fp8guard.rules.ruleset import RuleSet
from fp8guard.rules.verdict import Bf16Options, RecipeOptions, Verdict
from fp8guard.training.actions.clip_attention import ClipAttention
from fp8guard.training.actions.executor import Executor
from fp8guard.training.actions.learning_rate import LowerRate
from fp8guard.training.callbacks import LossClosure
from fp8guard.training.consensus.reduce import Consensus
from fp8guard.training.control import Control, ControlMessages
from fp8guard.training.decide.loss_level import LossLevel
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.events import EventLog
from fp8guard.training.mode import Mode
from fp8guard.training.progress import Progress
from fp8guard.training.state.fallbacks import LayerPrecisions
from fp8guard.training.state.memory import MemoryPlan


class Audits(Protocol):
    def run_commands(self, commands: Sequence[Command], replay: LossClosure | None) -> None: ...

    def answer(self, command: Command) -> str: ...


class Commands:
    def __init__(
        self,
        control: Control,
        progress: Progress,
        mode: Mode,
        engine: Engine,
        consensus: Consensus,
        executor: Executor,
        fallbacks: LayerPrecisions,
        memory: MemoryPlan,
        level: LossLevel,
        rate: LowerRate,
        clip: ClipAttention,
        topology: Topology,
        events: EventLog,
        audits: Audits,
    ) -> None:
        self._control, self._progress, self._mode, self._engine = control, progress, mode, engine
        self._consensus, self._executor, self._audits = consensus, executor, audits
        self._fallbacks, self._memory, self._topology, self._events = fallbacks, memory, topology, events
        self._level = level
        # The commands that are no action. Each returns its answer.
        self._settings: dict[str, Callable[[Command], str]] = {
            "arm": self._set_mode,
            "disarm": self._set_mode,
            "expect-change": lambda command: self.expect_change(command.steps, command.reason, "operator"),
            "restore-lr": lambda _: rate.undo(),
            "stop-clipping": lambda _: clip.stop(),
            "audit": audits.answer,
        }

    def messages(self) -> ControlMessages | None:
        return self._control.messages()

    def before_update(self, messages: ControlMessages | None, replay: LossClosure | None) -> None:
        """An audit needs `replay` to repeat the step. Its answer waits for `apply`."""
        if messages is not None:
            self._audits.run_commands(messages.commands, replay)

    def apply(self, messages: ControlMessages) -> list[Intervention]:
        """Returns the interventions that were carried out."""
        if messages.rules_error is not None:
            self._events.alert(
                "rules-invalid", f"the edited rules are wrong, so the old ones stay: {messages.rules_error}"
            )
        if messages.rules is not None and messages.rules.digest != self._engine.rules.digest:
            self._reload(messages.rules)
        elif messages.rules is not None:
            self._events.note(
                "rules", f"step {self._progress.step}: the rules file is sound again, and unchanged"
            )
        return [done for command in messages.commands if (done := self._obey(command))]

    def _reload(self, rules: RuleSet) -> None:
        self._engine.reload(rules)
        self._consensus.carry(rules.signals)
        message = f"step {self._progress.step}: reloaded the rules ({len(rules.rules)} in effect)"
        self._events.note("rules", message, rules_digest=rules.digest, rules_text=rules.dump())
        introduce_rules(rules, self._topology, self._events)

    def _obey(self, command: Command) -> Intervention | None:
        step, done = self._progress.step, None
        try:
            if command.name in self._settings:
                answer = self._settings[command.name](command)
            else:
                # An operator's switch has no probation, and is obeyed even while the rules only observe.
                verdict = Verdict(
                    "operator",
                    (command.name,),
                    reason="commanded",
                    layer_patterns=command.layers,
                    bf16=Bf16Options(None),
                    recipe=RecipeOptions(command.to, None),
                )
                done = self._executor.by_hand(Intervention(verdict, command.name, "operator", applied=True))
                answer = self._executor.describe(done)
        except NotApplicable as why:
            answer = f"cannot {command.name}: {why}"
            self._events.note("warning", f"step {step} [operator] {answer}", source="operator")
            self._control.acknowledge(command, step, ok=False, message=answer)
            return None
        self._control.acknowledge(command, step, ok=True, message=answer)
        return done

    def expect_change(self, steps: int, reason: str, source: str) -> str:
        self._level.expect_change(steps)
        when = f"within the next {steps} steps" if steps else "at the next step"
        message = f"step {self._progress.step}: expecting the loss to change {when}"
        message += f" ({reason})" if reason else ""
        self._events.note("expect-change", message, source=source, within=steps, reason=reason or None)
        return message

    def _set_mode(self, command: Command) -> str:
        wanted = Mode(enforcing=command.name == "arm")
        what = "armed" if wanted.enforcing else "disarmed, so rules only record"
        message = f"step {self._progress.step}: {what}"
        self._events.note("mode", message, mode=wanted.name, source="operator")
        if wanted != self._mode:
            self._mode.enforcing = wanted.enforcing
            # What was only observed must not count against the real budgets, nor the other way round.
            self._engine.forget_actions()
            self._fallbacks.restart_dry_run()
            self._events.publish(mode=wanted.name)
            if wanted.enforcing:
                self._memory.on_arm()
        return message


def introduce_rules(rules: RuleSet, topology: Topology, events: EventLog) -> None:
    events.publish(loss_threshold=asdict(LossThreshold.of(rules)))
    idle = (
        rules.idle_patterns(t for t in topology.tensors if t[0] in known)
        if (known := set(topology.possible_layers))
        else []
    )
    for warning in (*rules.warnings, *idle):
        events.note("warning", f"warning: {warning}")
