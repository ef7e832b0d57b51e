"""Turn one entry under `rules:` into a Rule, reporting everything that is wrong with it."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from fp8guard.rules import lets, tree
from fp8guard.rules.document import Location
from fp8guard.rules.namespace import Namespace, RuleFile
from fp8guard.rules.problems import Problem
from fp8guard.rules.ruleset import Rule, Stage
from fp8guard.rules.schema import RuleSection
from fp8guard.rules.syntax import Parsed, parse_condition, parse_quantity
from fp8guard.rules.validation import validate
from fp8guard.rules.verdict import AlertOptions, Bf16Options, LrOptions, RecipeOptions, RollbackOptions

_OFF = ("false", "no", "off", "0", "n", "f")  # as pydantic reads them


class RuleEntry:
    """`rule` is None if the entry has `problems` or is disabled."""

    def __init__(self, file: RuleFile, index: int, data: Any, names: Namespace) -> None:
        self.problems: list[Problem] = []
        self.warnings: list[Problem] = []
        self._usable = True  # a faulty let is reported at its own line, and not among `problems`
        self._file, self._at, self._names = file, ("rules", index), names
        if isinstance(data, dict):
            data = self._with_lets(data)
        keys = data if isinstance(data, dict) else {}
        self.name = keys["name"].strip() if isinstance(keys.get("name"), str) else None
        self.disabled = str(keys.get("enabled")).lower() in _OFF
        self.has_condition = "when" in keys
        section = validate(RuleSection, data, file.document, self._at, self.problems, self.name)
        # Expressions are checked from the raw data, so that a mistake in another key does not hide theirs.
        if isinstance(keys.get("when"), str) and keys["when"].strip():
            self._check_condition(keys["when"])
        if isinstance(keys.get("lr"), dict) and isinstance(keys["lr"].get("ceiling"), str):
            self._check_ceiling(keys["lr"]["ceiling"])
        for key in ("when", "action"):
            if keys and key not in keys and not self.disabled:
                remedy = "A rule needs `when` and `action`, also one that replaces an inherited rule."
                self.problems.append(self.problem((), f"`{key}` is missing. {remedy}"))
        self.rule = None
        if section and self._usable and not self.problems and not self.disabled:
            self.rule = _build(section, names.texts)
            self._check_sense(self.rule, keys)

    def problem(self, location: Location, message: str) -> Problem:
        return self._file.document.problem((*self._at, *location), message, rule=self.name)

    def _with_lets(self, data: dict[str, Any]) -> dict[str, Any]:
        """The entry in the names of the whole rule set, and with numbers for the lets that count steps."""
        data, names = dict(data), self._names
        if isinstance(data.get("when"), str):
            data["when"] = names.spelling(self._file, data["when"])
        if isinstance(data.get("lr"), dict) and isinstance(data["lr"].get("ceiling"), str):
            data["lr"] = {**data["lr"], "ceiling": names.spelling(self._file, data["lr"]["ceiling"])}
        for key in ("for", "cooldown"):
            if isinstance(data.get(key), str):
                number = names.number(names.spelling(self._file, data[key]))
                data[key] = data[key] if number is None else number
        return data

    def _check_expression(self, location: Location, text: str, parsed: Parsed[Any]) -> bool:
        errors, unknown = self._names.check(self._file, (*self._at, *location), text, parsed, self.name)
        self.problems += errors
        self.warnings += unknown
        self._usable &= parsed.usable
        return parsed.usable

    def _check_condition(self, text: str) -> None:
        parsed = parse_condition(text, self._names.lets)
        if not self._check_expression(("when",), text, parsed):
            return
        if tree.reads_cause(parsed.tree) and tree.reads_tensors(parsed.tree):
            message = "a rule that reads `cause` cannot read tensor signals. Split it in two."
            self.problems.append(self.problem(("when",), message))
        elif not tree.all_signals(parsed.tree) and not tree.reads_cause(parsed.tree):
            message = "the condition reads no signal. For every step, write `step >= 0`."
            self.problems.append(self.problem(("when",), message))

    def _check_ceiling(self, text: str) -> None:
        parsed, location = parse_quantity(text, self._names.lets), ("lr", "ceiling")
        if not self._check_expression(location, text, parsed):
            return
        if tree.reads_tensors(parsed.tree):
            self.problems.append(self.problem(location, "the ceiling can read only run signals."))
        elif isinstance(parsed.tree, tree.Number) and not 0 < parsed.tree.value < math.inf:
            self.problems.append(self.problem(location, "the ceiling must be a finite number above 0."))

    def _check_sense(self, rule: Rule, keys: Collection[str]) -> None:
        """Warn of parts that are valid but can have no effect."""
        actions = {action for stage in rule.ladder for action in stage}
        for key in ("lr", "recipe"):
            if key in keys and key not in actions:
                message = f"the rule has `{key}` options but no `{key}` action."
                self.warnings.append(self.problem((key,), message))
        for index, stage in enumerate(rule.escalate):
            if (needed := stage.after * max(rule.cooldown, 1)) > stage.within:
                message = f"this stage is never reached. Raise `within` to at least {needed}."
                self.warnings.append(self.problem(("escalate", index, "within"), message))


def _build(section: RuleSection, let_texts: Mapping[str, str]) -> Rule:
    lr = section.lr
    factor = 1.0 if lr.ceiling and "factor" not in lr.model_fields_set else lr.factor
    return Rule(
        name=section.name,
        when=" ".join(section.when.split()),
        actions=tuple(dict.fromkeys(section.action)),
        layers=tuple(section.layers),
        tensors=tuple(section.tensors),
        streak=section.streak,
        cooldown=section.cooldown,
        escalate=tuple(
            Stage(s.after, s.within, tuple(dict.fromkeys(s.to)), s.rebase) for s in section.escalate
        ),
        baseline=section.baseline,
        lr=LrOptions(factor, None, lr.steps, lr.ramp),
        lr_ceiling=lr.ceiling and " ".join(lr.ceiling.split()),
        alert=AlertOptions(section.alert.every),
        bf16=Bf16Options(section.bf16.steps),
        recipe=RecipeOptions(section.recipe.to, section.recipe.steps),
        rollback=RollbackOptions(**section.rollback.model_dump()),
        description=section.description,
        observes=section.mode == "observe",
        lets=lets.reached((section.when, lr.ceiling or ""), let_texts),
    )
