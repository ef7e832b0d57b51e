"""The shape of a rule file. The JSON Schema for editors comes from these models."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from fp8guard.rules.catalog import ACTION_SPECS, ACTIONS, TENSOR_KINDS
from fp8guard.rules.validation import Count, Positive, Section, Text, listed, one_of, or_one, refusal
from fp8guard.rules.verdict import RECIPES, Bf16Options, LrOptions, RecipeOptions

MAX_RULES = 500
MAX_LETS = 200
BUDGETED = tuple(name for name, spec in ACTION_SPECS.items() if spec.budget)


def _words(choices: tuple[str, ...]) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "enum": [*choices, *(choice.upper() for choice in choices)]})


def _name(name: str) -> str:
    if len(name) > 100 or re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", name):
        raise refusal("a rule's name is one line of at most 100 characters.")
    return name


def _or_let(schema: dict[str, Any]) -> None:
    """Tell editors that the name of a let may stand for the number."""
    number = {key: schema.pop(key) for key in ("type", "minimum", "maximum")}
    schema["anyOf"] = [number, {"type": "string", "pattern": "^[A-Za-z_][A-Za-z0-9_]*$"}]


def _never(value: Any) -> Any:
    if value is None:
        raise refusal("`steps` takes a whole number or `never`.")
    return None if isinstance(value, str) and value.strip().lower() == "never" else value


Action = Annotated[str, one_of("action", ACTIONS), _words(ACTIONS)]
Actions = Annotated[list[Action], Field(min_length=1, json_schema_extra=or_one), BeforeValidator(listed)]
Kind = Annotated[str, one_of("tensor kind", TENSOR_KINDS), _words(TENSOR_KINDS)]
Texts = Annotated[list[Text], Field(json_schema_extra=or_one), BeforeValidator(listed)]
Baseline = Annotated[str, one_of("baseline", ("healthy", "all")), _words(("healthy", "all"))]
Mode = Annotated[str, one_of("mode", ("enforce", "observe")), _words(("enforce", "observe"))]
Expression = Annotated[Text, WithJsonSchema({"type": ["number", "string"]})]
StepsOrNever = Annotated[
    Positive | None,
    BeforeValidator(_never),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": "never"}]}),
]


class StageSection(Section):
    """After `after` firings of the stage before, within `within` steps, the next firing does `to`."""

    after: Positive
    within: Positive
    to: Actions
    rebase: bool = Field(
        False, description="Accept the present level: restart the windows and the escalation."
    )


class LrSection(Section):
    """Options of the `lr` action."""

    factor: float = Field(LrOptions.factor, gt=0, le=1, description="Defaults to 1 if there is a ceiling.")
    ceiling: Annotated[Text | None, WithJsonSchema({"type": ["number", "string"]})] = Field(
        None, description="Highest learning rate: a number, or an expression over run signals."
    )
    steps: StepsOrNever = Field(LrOptions.steps, description="Steps until the rate starts to return.")
    ramp: Count = Field(LrOptions.ramp, description="Steps over which the rate returns.")


class AlertSection(Section):
    """Options of the `alert` action."""

    every: Count = Field(0, description="Least steps between alerts. Firings between are only journalled.")


class Bf16Section(Section):
    """Options of the `bf16` action."""

    steps: StepsOrNever = Field(Bf16Options.steps, description="Steps until the layers try FP8 again.")


class RecipeSection(Section):
    """Options of the `recipe` action."""

    to: Annotated[str, one_of("recipe", RECIPES), _words(RECIPES)] = Field(
        RecipeOptions.to, description="`safer` is MXFP8 after NVFP4, and block after per-tensor scaling."
    )
    steps: StepsOrNever = Field(
        RecipeOptions.steps, description="Steps until the layers try their own again."
    )


class RollbackSection(Section):
    """Options of the `rollback` action."""

    min_steps_back: Count = Field(0, description="Restore a snapshot that is at least this old.")
    drop_batches: Count = Field(0, description="Batches to leave out after the rollback.")
    trial: bool | Literal["if-possible"] = Field(
        False, description="Roll back only if the snapshot beats the present weights."
    )


class RuleSection(Section):
    """A condition, and what to do when it holds."""

    name: Annotated[Text, AfterValidator(_name)] = Field(
        description="Replaces an inherited rule of this name."
    )
    description: str = ""
    enabled: bool = Field(True, description="`false` removes the rule, also an inherited one.")
    when: Text = Field("", description="The condition, such as `loss > 2 * median(loss, 64)`.")
    action: Actions = Field([], description="One action or a list.")
    layers: Texts = Field(
        [], min_length=1, description="Shell-style patterns for module names. Default: all."
    )
    tensors: Annotated[list[Kind], Field(json_schema_extra=or_one), BeforeValidator(listed)] = Field(
        [], min_length=1, description="Default: all three kinds."
    )
    streak: Positive = Field(
        1,
        alias="for",
        description="How many observations in a row it must hold on.",
        json_schema_extra=_or_let,
    )
    cooldown: Count = Field(
        0, description="Least number of steps from one firing to the next.", json_schema_extra=_or_let
    )
    escalate: Annotated[list[StageSection], Field(json_schema_extra=or_one), BeforeValidator(listed)] = Field(
        [], description="One stage or a list."
    )
    baseline: Baseline = Field("healthy", description="`all` lets faulty steps into this rule's windows.")
    mode: Mode = Field("enforce", description="`observe` only records what this rule would do.")
    alert: AlertSection = Field(default_factory=lambda: AlertSection.model_validate({}))
    lr: LrSection = Field(default_factory=lambda: LrSection.model_validate({}))
    bf16: Bf16Section = Field(default_factory=lambda: Bf16Section.model_validate({}))
    recipe: RecipeSection = Field(default_factory=lambda: RecipeSection.model_validate({}))
    rollback: RollbackSection = Field(default_factory=lambda: RollbackSection.model_validate({}))


class BudgetSection(Section):
    """The action is taken on at most `limit` of any `within` steps. Keys left out are inherited."""

    limit: Count | None = None
    within: Positive | None = None
    then: Action | None = Field(None, description="What replaces the action once the budget is spent.")


Budgeted = Annotated[str, one_of("action with a budget", BUDGETED), _words(BUDGETED)]


class FileSection(Section):
    """Rules for fp8guard."""

    extends: Texts = Field([], description="Packs, or files relative to this one, whose rules are inherited.")
    signals: Texts = Field([], description="Your own signals, which you give to guard.log.")
    let: dict[str, Expression] = Field({}, description="Names for numbers, quantities and conditions.")
    budgets: dict[Budgeted, BudgetSection] = Field({}, description="Changes to the actions' budgets.")
    rules: list[Any] = Field([], max_length=MAX_RULES)  # checked one by one, so that none hides another


def json_schema() -> dict[str, Any]:
    schema, rule = FileSection.model_json_schema(), RuleSection.model_json_schema()
    rule |= {
        "if": {"properties": {"enabled": {"const": False}}, "required": ["enabled"]},
        "else": {"required": ["when", "action"]},
    }
    definitions = {**schema.pop("$defs"), **rule.pop("$defs"), "RuleSection": rule}
    schema["properties"]["rules"]["items"] = {"$ref": "#/$defs/RuleSection"}
    schema["patternProperties"] = {"^x-": {"description": "Ignored: a place for YAML anchors."}}
    for section in (schema, *definitions.values()):
        del section["title"]
        for entry in section["properties"].values():
            entry.pop("title", None)
            if entry.get("default") in ("", [], {}, None):
                entry.pop("default", None)
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": "fp8guard rules", **schema, "$defs": definitions}
