"""Obey operator commands and rule edits, at the step boundary that all ranks have agreed on."""

from fp8guard.record import Command
from fp8guard.rules import Bf16Options, Verdict, parse_rules
from fp8guard.training.control import News
from fp8guard.training.parts import Parts
from fp8guard.training.planner import Intervention, Unworkable


def follow_news(parts: Parts, news: News, step: int) -> list[Intervention]:
    """Returns the interventions that were carried out."""
    if news.rules_error is not None:
        parts.announcer.alert(
            "rules-invalid", f"the edited rules are wrong, so the old ones stay: {news.rules_error}"
        )
    if news.rules is not None and (rules := parse_rules(news.rules)).digest != parts.engine.rules.digest:
        parts.engine.reload(rules)
        message = f"step {step}: reloaded the rules ({len(rules.rules)} in effect)"
        parts.announcer.note("rules", message, rules_digest=rules.digest, rules_text=news.rules)
        parts.rules_changed()
    return [done for command in news.commands if (done := _obey(parts, command, step))]


def _obey(parts: Parts, command: Command, step: int) -> Intervention | None:
    if command.name in ("arm", "disarm"):
        enforcing = command.name == "arm"
        message = f"step {step}: {'armed' if enforcing else 'disarmed, so rules only record'}"
        parts.announcer.note("mode", message, mode="enforce" if enforcing else "observe", source="operator")
        if enforcing != parts.enforcing:
            parts.set_mode(enforcing=enforcing)
        parts.control.acknowledge(command, step, ok=True, message=message)
        return None
    # An operator's switch has no probation, and is obeyed even while the rules only observe.
    verdict = Verdict(
        "operator", (command.name,), reason="commanded", layer_patterns=command.layers, bf16=Bf16Options(None)
    )
    try:
        intervention = parts.planner.from_operator(verdict, parts.remedies.probation)
    except Unworkable as why:
        message = f"cannot {command.name}: {why}"
        parts.announcer.note("warning", f"step {step} [operator] {message}", source="operator")
        parts.control.acknowledge(command, step, ok=False, message=message)
        return None
    message = parts.remedies.announce(intervention)
    parts.remedies.after_update([intervention], step)
    parts.control.acknowledge(command, step, ok=True, message=message)
    return intervention
