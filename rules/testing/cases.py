"""Read a file of rule tests."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from fp8guard.rules.catalog import RUN_SIGNALS, TENSOR_KINDS, TENSOR_SIGNALS
from fp8guard.rules.document import Document, Location, read_bytes
from fp8guard.rules.loader import Loader
from fp8guard.rules.problems import Problem, RuleError
from fp8guard.rules.ruleset import RuleSet
from fp8guard.rules.schema import Actions, Texts
from fp8guard.rules.sources import PACKS, pack_names
from fp8guard.rules.spelling import did_you_mean
from fp8guard.rules.testing.series import MAX_LENGTH, SeriesError, Value, expand
from fp8guard.rules.validation import Count, Section, Text, listed, refusal, validate
from fp8guard.rules.verdict import TensorName

MAX_VALUES = 1_000_000  # in one file


@dataclass(frozen=True)
class Firing:
    step: int
    rule: str
    actions: tuple[str, ...]
    layers: tuple[str, ...] | None = None  # None: any
    reason: str = ""


@dataclass(frozen=True)
class Case:
    name: str
    place: str  # file and line
    rules: RuleSet
    first_step: int
    run: dict[str, list[Value]]  # with `cause`
    tensors: dict[str, dict[TensorName, list[Value]]]
    expected: tuple[Firing, ...]


def _steps(value: Any) -> list[int]:
    steps: list[int] = []
    for item in listed(value) or [""]:
        found = re.fullmatch(r"([0-9]{1,12})(?:\s*\.\.\s*([0-9]{1,12}))?", str(item).strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not 0 < len(span) <= MAX_LENGTH - len(steps):
            raise refusal("`step` takes a step, a range such as 20..23, or a list of them.")
        steps += span
    return steps


class _Expectation(Section):
    step: Annotated[list[int], BeforeValidator(_steps)]
    rule: Text
    action: Actions
    layers: Texts | None = None


class _Test(Section):
    name: Text
    only: Texts = Field([])
    first_step: Count = 0
    input: dict[str, Any] = Field(min_length=1)
    expect: Annotated[list[_Expectation], BeforeValidator(listed)]


class _File(Section):
    rules: Text | None = None
    tests: list[Any] = Field(min_length=1)


def load_cases(source: str) -> list[Case]:
    """The tests in a test file, or in the one beside a rule file or pack. Raises RuleError."""
    path = PACKS / f"{source.lower()}.yaml" if source.lower() in pack_names() else Path(source)
    document = _open(path, did_you_mean(source, pack_names()))
    holds_rules = isinstance(document.data, dict) and "tests" not in document.data
    if holds_rules and not path.stem.endswith(".test"):
        path = path.with_suffix(f".test{path.suffix}")
        document = _open(path, f" Write the tests of `{source}` there, or name a file that has `tests:`.")
    return _Reader(document, path).cases()


def _open(path: Path, hint: str) -> Document:
    try:
        return Document(read_bytes(path), str(path))
    except OSError as error:
        raise RuleError(f"cannot read `{path}`: {error.strerror}.{hint}") from None


class _Reader:
    def __init__(self, document: Document, path: Path) -> None:
        self._document, self._path = document, path
        self._problems: list[Problem] = list(document.problems)
        self._values = 0

    def cases(self) -> list[Case]:
        data = self._document.data or {}
        if isinstance(data, dict):
            data = {key: value for key, value in data.items() if not key.startswith("x-")}
        file = validate(_File, data, self._document, (), self._problems)
        if file and not file.rules and not self._path.stem.endswith(".test"):
            self._refuse((), "`rules` is missing. Name the rule file or pack to test.")
        if not file or self._problems:
            raise RuleError(self._problems)
        beside = self._path.stem.removesuffix(".test") + self._path.suffix
        rules = Loader().load(file.rules or beside, self._path.parent)
        tests = [
            validate(_Test, t, self._document, ("tests", i), self._problems) for i, t in enumerate(file.tests)
        ]
        cases = [self._case(("tests", index), test, rules) for index, test in enumerate(tests) if test]
        if self._problems:
            raise RuleError(self._problems)
        return cases

    def _refuse(self, at: Location, message: str, *, key: bool = False, offset: int | None = None) -> None:
        self._problems.append(self._document.problem(at, message, key=key, offset=offset))

    def _check_rules(self, rules: RuleSet, names: Iterable[tuple[Location, str]]) -> None:
        known = [rule.name for rule in rules.rules]
        for at, name in names:
            if name not in known:
                self._refuse(at, f"there is no rule `{name}`.{did_you_mean(name, known)}")

    def _case(self, at: Location, test: _Test, rules: RuleSet) -> Case:
        self._check_rules(rules, (((*at, "only", i), name) for i, name in enumerate(test.only)))
        self._check_rules(rules, (((*at, "expect", i, "rule"), e.rule) for i, e in enumerate(test.expect)))
        known = {*RUN_SIGNALS, *rules.signals, *rules.declared, "cause"} - {"step"}
        run, tensors = {}, {}
        for signal, series in test.input.items():
            here = (*at, "input", signal)
            if signal in TENSOR_SIGNALS:
                tensors[signal] = self._tensor_series(here, series)
            elif signal in known:
                run[signal] = self._series(here, series, causes=signal == "cause")
            elif signal == "step":
                self._refuse(
                    here, "steps count up by themselves. Set where they start with `first_step`.", key=True
                )
            else:
                hint = did_you_mean(signal, sorted({*known, *TENSOR_SIGNALS}))
                self._refuse(here, f"no rule reads `{signal}`.{hint}", key=True)
        expected = tuple(
            Firing(step, e.rule, tuple(e.action), None if e.layers is None else tuple(e.layers))
            for e in test.expect
            for step in e.step
        )
        if test.only:
            rules = replace(rules, rules=tuple(rule for rule in rules.rules if rule.name in test.only))
        place = f"{self._path}:{self._document.problem(at, '').line}"
        return Case(test.name, place, rules, test.first_step, run, tensors, expected)

    def _tensor_series(self, at: Location, by_tensor: Any) -> dict[TensorName, list[Value]]:
        if not isinstance(by_tensor, dict):
            return {("layer", "input", ""): self._series(at, by_tensor)}
        series = {}
        for name, values in by_tensor.items():
            layer, kind, part = (*name.split("/", 2), "", "")[:3]
            if kind not in TENSOR_KINDS:
                kinds = "|".join(TENSOR_KINDS)
                self._refuse(
                    (*at, name), f"name a tensor as `LAYER/{kinds}`, as in `mlp.up/input`.", key=True
                )
            series[layer, kind, part] = self._series((*at, name), values)
        return series

    def _series(self, at: Location, text: Any, *, causes: bool = False) -> list[Value]:
        words = listed(text)
        if not words or not all(isinstance(word, str) for word in words):
            self._refuse(at, "expected a series of values, such as `2.5x20 9`.")
            return []
        try:
            values = expand(" ".join(words), causes=causes)
        except SeriesError as error:
            self._refuse(at, str(error), offset=error.offset)
            return []
        self._values += len(values)
        if self._values > MAX_VALUES:
            self._refuse(at, f"the series of one file hold at most {MAX_VALUES:,} values. Split the file.")
            raise RuleError(self._problems)
        return values
