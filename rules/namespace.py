"""What each name means in the files of one rule set: a signal or a let."""

import keyword
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fp8guard.rules import lets, tree
from fp8guard.rules.catalog import SIGNALS, is_built_in
from fp8guard.rules.document import Document, Location
from fp8guard.rules.problems import Problem
from fp8guard.rules.schema import MAX_LETS
from fp8guard.rules.spelling import did_you_mean, misspelt_signal
from fp8guard.rules.syntax import FUNCTIONS, WORDS, Parsed


@dataclass(eq=False)
class RuleFile:
    document: Document
    data: dict[str, Any]
    problems: list[Problem]
    declared: set[str] = field(default_factory=set)  # by its own `signals:`, or a file that it extends


def _name_mistake(name: str, declared: Collection[str]) -> str | None:
    if not (name.isascii() and name.isidentifier()):
        return f"`{name}` cannot name a let. Use letters, digits and underscores."
    if is_built_in(name):
        return f"`{name}` is a built-in signal. Give the let another name."
    if name in FUNCTIONS:
        return f"`{name}` is a function. Give the let another name."
    if name.lower() in WORDS or keyword.iskeyword(name):
        return f"`{name}` is a reserved word. Give the let another name."
    if name in declared:
        return f"`{name}` is declared under `signals`. Give the let another name."
    return None


class Namespace:
    """A later file's let replaces an earlier one everywhere. Mistakes go to the `problems` of their file."""

    def __init__(self, files: Sequence[RuleFile], declared: Collection[str]) -> None:
        self.warnings: list[Problem] = []
        self._files, self._declared = files, declared
        self._written: dict[str, tuple[RuleFile, str]] = {}  # each let's file, and its key there
        for file in files:
            self._collect(file)
        # The rule set has one table of names, so that it can be written as one file. A let gives way to a
        # declared signal there by taking a new name.
        self._renamed: dict[str, str] = {}
        for name in [name for name in self._written if name in declared]:
            other = name
            while other in declared or other in self._written:
                other += "_"
            self._renamed[name], self._written[other] = other, self._written.pop(name)
        written = {
            name: self.spelling(file, text) if isinstance(text := file.data["let"][key], str) else ""
            for name, (file, key) in self._written.items()
        }
        self.texts = {name: " ".join(text.split()) for name, text in written.items()}
        self.lets = lets.definitions(tuple(written.items()))
        for name, parsed in lets.resolve(tuple(written.items())).items():
            if self.texts[name]:  # the schema reports a let that is not text
                file, key = self._written[name]
                errors, unknown = self.check(file, ("let", key), written[name], parsed)
                file.problems += errors + unknown
        self._warn_of_misspelt_replacements()

    def _collect(self, file: RuleFile) -> None:
        for name in file.data["let"] if isinstance(file.data.get("let"), dict) else ():
            mistake = _name_mistake(name, file.declared)
            if len(self._written) >= MAX_LETS and name not in self._written:
                message = f"there are more than {MAX_LETS} lets. Remove some."
                file.problems.append(file.document.problem(("let", name), message, key=True))
                return
            if mistake:
                file.problems.append(file.document.problem(("let", name), mistake, key=True))
            else:
                self._written.pop(name, None)  # the latest comes last, and so takes the blame for a cycle
                self._written[name] = file, name

    def _warn_of_misspelt_replacements(self) -> None:
        read = {name for file in self._files for name in lets.names_in(_values(file.data))}
        for file, key in self._written.values():
            earlier = self._files[: self._files.index(file)]
            inherited = [name for name, (source, _) in self._written.items() if source in earlier]
            if key not in read and (hint := did_you_mean(key, inherited)):
                self.warnings.append(
                    file.document.problem(("let", key), f"nothing reads `{key}`.{hint}", key=True)
                )

    def spelling(self, file: RuleFile, text: str) -> str:
        """An expression of `file`, in the names of the whole rule set."""
        return lets.rename(text, {old: new for old, new in self._renamed.items() if old not in file.declared})

    def number(self, name: str) -> float | None:
        """The value of a let that is a plain number."""
        value = self.lets[name].quantity if name in self.lets else None
        return value.value if isinstance(value, tree.Number) else None

    def check(
        self, file: RuleFile, location: Location, text: str, parsed: Parsed[Any], rule: str | None = None
    ) -> tuple[list[Problem], list[Problem]]:
        """The errors of an expression, and its names that can only be undeclared signals."""
        errors: list[Problem] = []
        unknown: list[Problem] = []
        for offset, message in parsed.mistakes:
            problem = file.document.problem(location, message, rule=rule, offset=offset)
            errors.append(self._at_replacement(file, problem, re.split(r"\W", text[offset:])[0]))
        for name, offset in parsed.signals.items():
            if is_built_in(name) or name in self._declared:
                continue
            declare = f"If you give it to guard.log, declare it with `signals: [{name}]`."
            if meant := misspelt_signal(name):
                message = f"unknown signal `{name}`. Did you mean `{meant}`? {declare}"
            else:
                hint = did_you_mean(name, [*SIGNALS, *self._declared, *self.texts])
                message = f"`{name}` is not built in.{hint} {declare}"
            problem = file.document.problem(location, message, rule=rule, offset=offset)
            (errors if meant else unknown).append(problem)
        return errors, unknown

    def _at_replacement(self, file: RuleFile, problem: Problem, name: str) -> Problem:
        """An inherited expression that a later file's let has broken is that let's mistake."""
        source, key = self._written.get(name, (file, name))
        if self._files.index(source) <= self._files.index(file):
            return problem
        message = f"`{key}` does not fit its use at {problem.file}:{problem.line}: {problem.message}"
        return replace(source.document.problem(("let", key), message), rule=problem.rule)


def _values(data: Any) -> str:
    """All the text in a document, without its keys."""
    if isinstance(data, dict | list):
        return " ".join(map(_values, data.values() if isinstance(data, dict) else data))
    return data or ""
