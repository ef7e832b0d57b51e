"""Rules as plain frozen data. They can be built in code, without the loader or pydantic."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import yaml

from fp8guard.rules import tree
from fp8guard.rules.catalog import ACTION_SPECS, TENSOR_SIGNALS
from fp8guard.rules.lets import LetTexts, definitions, resolve
from fp8guard.rules.problems import Problem, RuleError
from fp8guard.rules.syntax import Parsed, parse_condition, parse_quantity
from fp8guard.rules.verdict import (
    AlertOptions,
    Bf16Options,
    LrOptions,
    RecipeOptions,
    RollbackOptions,
    TensorName,
)

T = TypeVar("T")


def matches_layer(patterns: Iterable[str], name: str) -> bool:
    """Whether a shell-style pattern matches the whole module name. No patterns match every layer."""
    patterns = tuple(patterns)
    # A name is its own pattern even if it holds brackets.
    return not patterns or any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Stage:
    """After `after` firings of the stage before, within `within` steps, the rule does `to`."""

    after: int
    within: int
    to: tuple[str, ...]
    rebase: bool = False


@dataclass(frozen=True)
class Budget:
    """`action` is taken on at most `limit` of any `within` steps. Past that, `then` replaces it."""

    action: str
    limit: int
    within: int
    then: str


DEFAULT_BUDGETS = tuple(Budget(name, *spec.budget) for name, spec in ACTION_SPECS.items() if spec.budget)
_FIRST_BUDGETS = ("skip", "rescale", "bf16", "fp8", "rollback", "lr", "checkpoint")


@dataclass(frozen=True)
class Rule:
    name: str
    when: str
    actions: tuple[str, ...]
    layers: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    streak: int = 1  # `for` in a file
    cooldown: int = 0
    escalate: tuple[Stage, ...] = ()
    baseline: str = "healthy"  # "all" lets every value into the windows
    lr: LrOptions = field(default_factory=LrOptions)
    lr_ceiling: str | None = None  # an expression, which gives `lr.ceiling` at each firing
    bf16: Bf16Options = field(default_factory=Bf16Options)
    rollback: RollbackOptions = field(default_factory=RollbackOptions)
    description: str = ""
    observes: bool = False  # `mode: observe` in a file
    lets: LetTexts = ()  # those that `when` and `lr_ceiling` read, directly or through others
    alert: AlertOptions = field(default_factory=AlertOptions)
    recipe: RecipeOptions = field(default_factory=RecipeOptions)

    @cached_property
    def condition(self) -> tree.Condition:
        return self._checked(parse_condition(self.when, definitions(self.lets)))

    @cached_property
    def ceiling(self) -> tree.Quantity | None:
        if self.lr_ceiling is None:
            return None
        return self._checked(parse_quantity(self.lr_ceiling, definitions(self.lets)))

    @cached_property
    def statistics(self) -> tuple[tree.Statistic, ...]:
        return (*tree.statistics(self.condition), *(tree.statistics(self.ceiling) if self.ceiling else ()))

    @cached_property
    def windowed_signals(self) -> frozenset[str]:
        """The signals whose past the rule reads, also through a let."""
        return frozenset(name for part in self.statistics for name in tree.windowed_signals(part)) - {"step"}

    @cached_property
    def signals(self) -> frozenset[str]:
        """Every numeric signal that the rule reads."""
        ceiling = tree.all_signals(self.ceiling) if self.ceiling else set()
        return frozenset(tree.all_signals(self.condition) | ceiling)

    @cached_property
    def scope(self) -> str:
        if tree.reads_tensors(self.condition):
            return "tensor"
        return "cause" if tree.reads_cause(self.condition) else "run"

    @cached_property
    def is_mixed(self) -> bool:
        """Whether it reads both tensor signals and run signals other than `step`."""
        return self.scope == "tensor" and bool(self.signals - TENSOR_SIGNALS.keys() - {"step"})

    @cached_property
    def ladder(self) -> tuple[tuple[str, ...], ...]:
        """The actions of each stage, the rule's own first."""
        return (self.actions, *(stage.to for stage in self.escalate))

    def _checked(self, parsed: Parsed[T]) -> T:
        if not parsed.usable:
            mistakes = [*parsed.mistakes, *(m for let in resolve(self.lets).values() for m in let.mistakes)]
            raise RuleError(Problem(message, rule=self.name) for _, message in mistakes)
        return parsed.tree

    def to_data(self) -> dict[str, Any]:
        """The rule as a file would hold it, without the keys that have their defaults."""
        bare = Rule(self.name, self.when, self.actions)._fields()
        kept = {key: value for key, value in self._fields().items() if value != bare[key]}
        return {"name": self.name, "when": self.when, "action": list(self.actions), **kept}

    def _fields(self) -> dict[str, Any]:
        lr = {
            **asdict(self.lr),
            "ceiling": self.lr_ceiling or self.lr.ceiling,
            "steps": self.lr.steps or "never",
        }
        rollback = asdict(self.rollback)
        # Journals hold digests, so a key that a file does not use must not change them.
        if not self.rollback.trial:
            del rollback["trial"]
        return {
            "description": self.description,
            "layers": list(self.layers),
            "tensors": list(self.tensors),
            "for": self.streak,
            "cooldown": self.cooldown,
            "escalate": [{**asdict(stage), "to": list(stage.to)} for stage in self.escalate],
            "baseline": self.baseline,
            "lr": {key: value for key, value in lr.items() if value is not None},
            "bf16": {"steps": self.bf16.steps or "never"},
            "recipe": {"to": self.recipe.to, "steps": self.recipe.steps or "never"},
            "rollback": rollback,
            "alert": asdict(self.alert),
            "mode": "observe" if self.observes else "enforce",
        }


@dataclass(frozen=True)
class RuleSet:
    """The rules in effect, with `extends` resolved and disabled rules left out."""

    rules: tuple[Rule, ...]
    budgets: tuple[Budget, ...] = DEFAULT_BUDGETS
    declared: tuple[str, ...] = ()  # the user's own signals, from `signals:`
    name: str = field(default="rules", compare=False)  # the pack or file, as it was given
    paths: tuple[Path, ...] = field(default=(), compare=False)  # user files read, the given one first
    warnings: tuple[Problem, ...] = field(default=(), compare=False)
    lets: LetTexts = ()  # every let, also those that no rule reads

    @cached_property
    def signals(self) -> frozenset[str]:
        """Every numeric signal that a rule reads."""
        return frozenset(name for rule in self.rules for name in rule.signals)

    @cached_property
    def has_mixed_rules(self) -> bool:
        return any(rule.is_mixed for rule in self.rules)

    @cached_property
    def digest(self) -> str:
        """Changes with the rules in effect, and not with comments or layout."""
        return hashlib.sha256(json.dumps(self.to_data()).encode()).hexdigest()[:12]

    def idle_patterns(self, tensors: Iterable[TensorName]) -> list[str]:
        """One message for each rule's layer pattern that matches none of these tensors' layers."""
        layers = list(dict.fromkeys(layer for layer, _, _ in tensors))
        examples = ", ".join(f"`{layer}`" for layer in layers[:3])
        hint = (
            f"A pattern must match a whole module name, such as {examples}." if layers else "There are none."
        )
        return [
            f"rule `{rule.name}`: the pattern `{pattern}` matches no FP8 layer. {hint}"
            for rule in self.rules
            for pattern in rule.layers
            if not any(matches_layer((pattern,), layer) for layer in layers)
        ]

    @cached_property
    def numbers(self) -> dict[str, float]:
        """The lets that are plain numbers."""
        values = {name: let.quantity for name, let in definitions(self.lets).items()}
        return {name: value.value for name, value in values.items() if isinstance(value, tree.Number)}

    def to_data(self) -> dict[str, Any]:
        # Journals hold digests, which the default budget of an action added since must not change.
        listed = (b for b in self.budgets if b.action in _FIRST_BUDGETS or b not in DEFAULT_BUDGETS)
        budgets = {b.action: {"limit": b.limit, "within": b.within, "then": b.then} for b in listed}
        declared = {"signals": list(self.declared)} if self.declared else {}
        lets = dict(self.lets) | {name: text for rule in self.rules for name, text in rule.lets}
        named = {"let": {name: _plain(text) for name, text in lets.items()}} if lets else {}
        return {**declared, **named, "budgets": budgets, "rules": [rule.to_data() for rule in self.rules]}

    def dump(self) -> str:
        """A self-contained rule file."""
        data = self.to_data()
        # One let a line. The flow style, which suits the short mappings, would join them all.
        head = yaml.safe_dump({"let": data.pop("let")}, sort_keys=False, width=2000) if "let" in data else ""
        return head + yaml.safe_dump(data, sort_keys=False, default_flow_style=None, width=1000)


def _plain(text: str) -> str | float:
    """A number as a number, if it is written back the same, so that a dump does not quote it."""
    for kind in (int, float):
        with suppress(ValueError):
            if repr(number := kind(text)) == text and text.replace(".", "").isdigit():
                return number
    return text
