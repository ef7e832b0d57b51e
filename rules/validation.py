"""Check a document's data with pydantic, and report its errors in plain words at their places."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from fp8guard.rules.document import Document, Location
from fp8guard.rules.problems import Problem
from fp8guard.rules.spelling import suggest

MAX_STEPS = 10**12

_EXPECTED = {
    "model_type": "keys and values",
    "dict_type": "keys and values",
    "list_type": "a list",
    "string_type": "one piece of text",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number, such as 0.5 or 1e-3",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)

    @classmethod
    def keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _name_the_choices(cls, data: Any) -> Any:
        """Pydantic's error for an unknown key carries its value: put the known keys there."""
        if not isinstance(data, dict):
            return data
        known = cls.keys()
        return {key: value if key in known else known for key, value in data.items()}


def refusal(message: str) -> PydanticCustomError:
    return PydanticCustomError("refused", "{message}", {"message": message})


def _whole(value: Any) -> Any:
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value) else value


def listed(value: Any) -> Any:
    """One item may stand for a list of one."""
    return value if value is None or isinstance(value, list) else [value]


def one_of(noun: str, choices: Sequence[str]) -> BeforeValidator:
    def check(value: Any) -> str:
        if not isinstance(value, str):
            raise refusal(f"expected one {noun}. Choose from: {', '.join(choices)}.")
        word = value.strip().lower()
        if word not in choices:
            hint = " Write several as a list: [a, b]." if "," in word else suggest(word, choices)
            raise refusal(f"unknown {noun} `{value[:60]}`.{hint}")
        return word

    return BeforeValidator(check)


def or_one(schema: dict[str, Any]) -> None:
    """Tell editors what `listed` accepts."""
    many = {key: schema.pop(key) for key in ("type", "items", "minItems", "maxItems") if key in schema}
    schema["anyOf"] = [many["items"], many]


Count = Annotated[int, Field(ge=0, le=MAX_STEPS), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1, le=MAX_STEPS), BeforeValidator(_whole)]
Text = Annotated[str, Field(min_length=1)]

S = TypeVar("S", bound=Section)


def validate(
    model: type[S],
    data: Any,
    document: Document,
    at: Location,
    problems: list[Problem],
    rule: str | None = None,
) -> S | None:
    """`data`, found `at` this place, as a model; or None, with its mistakes added to `problems`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        for detail in error.errors():
            on_key = detail["type"] == "extra_forbidden" or "[key]" in detail["loc"]
            problems.append(document.problem((*at, *detail["loc"]), _describe(detail), rule=rule, key=on_key))
        return None


def _describe(detail: ErrorDetails) -> str:
    kind, value = detail["type"], detail["input"]
    key = next((part for part in reversed(detail["loc"]) if isinstance(part, str)), None)
    subject = f"`{key}`" if key else "this"
    if kind == "extra_forbidden":
        return f"unknown key {subject}.{suggest(str(key), value)}"
    if kind == "missing":
        return f"{subject} is missing."
    if kind == "refused":
        return detail["msg"]
    if value is None or kind in ("string_too_short", "too_short"):
        return f"{subject} is empty. Give it a value, or remove it."
    if kind in _EXPECTED:
        found = (
            "a list" if isinstance(value, list) else "keys" if isinstance(value, dict) else f"`{value!s:.60}`"
        )
        return f"{subject} takes {_EXPECTED[kind]}, not {found}."
    return f"{subject} {detail['msg'].partition(' ')[2]}."
