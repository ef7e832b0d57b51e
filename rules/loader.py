"""Load a rule file and those that it extends, collecting every mistake before giving up."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fp8guard.rules.catalog import is_built_in
from fp8guard.rules.document import Document, read_bytes
from fp8guard.rules.namespace import Namespace, RuleFile
from fp8guard.rules.problems import Problem, RuleError
from fp8guard.rules.rule_builder import RuleEntry
from fp8guard.rules.ruleset import DEFAULT_BUDGETS, Rule, RuleSet
from fp8guard.rules.schema import MAX_RULES, FileSection
from fp8guard.rules.sources import PACKS, pack_names
from fp8guard.rules.spelling import did_you_mean
from fp8guard.rules.validation import listed, validate

MAX_FILES = 16


def _texts(value: Any) -> list[tuple[int, str]]:
    """The usable items of a key that may also hold mistakes."""
    return [(i, item.strip()) for i, item in enumerate(listed(value) or ()) if isinstance(item, str) and item]


class Loader:
    """For one use. Files apply in order, each after those that it extends.

    Rules are checked last, since a later file may replace a let that they read.
    """

    def __init__(self, read: Callable[[Path], bytes] = read_bytes) -> None:
        self._read = read
        self._rules: dict[str, Rule | None] = {}  # None: disabled, or faulty
        self._warnings: dict[str, list[Problem]] = {}
        self._budgets = {budget.action: budget for budget in DEFAULT_BUDGETS}
        self._signals: dict[str, None] = {}
        self._paths: list[Path] = []
        self._files: list[RuleFile] = []
        # By real path: the signals that a file declares or inherits, or None while it is being read.
        self._declared: dict[str, set[str] | None] = {}
        self._problems: list[Problem] = []
        self._complete = True  # false once a file could not be read, so what it defines is unknown

    def load(self, source: str | os.PathLike[str], folder: Path = Path()) -> RuleSet:
        if not isinstance(source, str | os.PathLike):
            raise RuleError(f"rules must be a file path or a pack name, not {type(source).__name__}.")
        self._include(source, folder, Problem)
        return self._result(os.fspath(source))

    def parse(self, text: str) -> RuleSet:
        self._apply(Document(text, "<rules>"), Path())
        return self._result("<rules>")

    def _result(self, name: str) -> RuleSet:
        names = Namespace(self._files, self._signals)
        for file in self._files:
            if isinstance(file.data.get("rules"), list):
                self._add_rules(file, names)
            self._problems += sorted(
                file.problems, key=lambda problem: (problem.line or 0, problem.column or 0)
            )
        rules = tuple(rule for rule in self._rules.values() if rule)
        if len(rules) > MAX_RULES:
            self._problems.append(Problem(f"there are more than {MAX_RULES} rules.", name))
        if self._problems:
            raise RuleError(self._problems, self._paths)
        warnings = (*names.warnings, *(warning for rule in rules for warning in self._warnings[rule.name]))
        budgets, lets = tuple(self._budgets.values()), tuple(names.texts.items())
        return RuleSet(rules, budgets, tuple(self._signals), name, tuple(self._paths), warnings, lets)

    def _include(
        self, source: str | os.PathLike[str], folder: Path, blame: Callable[[str], Problem]
    ) -> set[str]:
        """Returns the signals that the file declares or inherits."""
        is_pack = isinstance(source, str) and source.lower() in pack_names()
        path = PACKS / f"{str(source).lower()}.yaml" if is_pack else folder / os.path.expanduser(source)
        try:
            if "\0" in str(path) or "\n" in str(path):
                raise RuleError([blame("expected a file path or a pack name, not several lines of text.")])
            identity = os.path.realpath(path)
            if (declared := self._declared.get(identity)) is not None:
                return declared
            if identity in self._declared:
                raise RuleError([blame(f"`{source}` extends itself. Break the cycle.")])
            if len(self._declared) >= MAX_FILES:
                raise RuleError([blame(f"`extends` reaches more than {MAX_FILES} files.")])
            if not is_pack:
                self._paths.append(path.absolute())
            document = Document(read_bytes(path) if is_pack else self._read(path.absolute()), str(path))
        except RuleError as error:
            self._problems += error.problems
        except FileNotFoundError:
            hint = did_you_mean(path.stem, pack_names()) or f" The packs are: {', '.join(pack_names())}."
            self._problems.append(blame(f"there is no rule file or pack `{path}`.{hint}"))
        except OSError as error:
            self._problems.append(blame(f"cannot read the rule file `{path}`: {error.strerror}."))
        else:
            self._declared[identity] = None
            self._declared[identity] = declared = self._apply(document, path.parent)
            return declared
        self._complete = False
        return set()

    def _apply(self, document: Document, folder: Path) -> set[str]:
        problems = list(document.problems)
        data = document.data
        if isinstance(data, dict):
            data = {key: value for key, value in data.items() if not key.startswith("x-")}
        if not data or not isinstance(data, dict):
            found = "does not start with a key" if data else "is empty"
            remedy = "It needs `rules:` with a list of rules, or `extends: default`."
            self._problems += [*problems, document.problem((), f"the file {found}. {remedy}")]
            self._complete = False
            return set()
        if "extends" in data and data.get("rules", ()) is None:  # every rule is commented out
            del data["rules"]
        section = validate(FileSection, data, document, (), problems)
        if section and "rules" not in data and not section.extends:
            problems.append(
                document.problem((), "the file has no rules. Add `rules:` or `extends: default`.")
            )
        file = RuleFile(document, data, problems)
        for index, source in _texts(data.get("extends")):
            file.declared |= self._include(source, folder, partial(document.problem, ("extends", index)))
        self._declare(file)
        if section:
            self._set_budgets(document, section, problems)
        self._files.append(file)
        return file.declared

    def _declare(self, file: RuleFile) -> None:
        for index, name in _texts(file.data.get("signals")):
            if not (name.isascii() and name.isidentifier()):
                message = f"`{name}` cannot name a signal. Use letters, digits and underscores."
                file.problems.append(file.document.problem(("signals", index), message))
            elif not is_built_in(name):
                self._signals[name] = None
                file.declared.add(name)

    def _set_budgets(self, document: Document, section: FileSection, problems: list[Problem]) -> None:
        for action, change in section.budgets.items():
            self._budgets[action] = replace(self._budgets[action], **change.model_dump(exclude_none=True))
        for action in section.budgets:
            chain = [action, self._budgets[action].then]
            while chain[-1] in self._budgets and chain[-1] not in chain[:-1]:
                chain.append(self._budgets[chain[-1]].then)
            if chain[-1] == action:
                message = f"the budgets go in a circle: {' > '.join(chain)}. End with `alert` or `stop`."
                problems.append(document.problem(("budgets", action, "then"), message))

    def _add_rules(self, file: RuleFile, names: Namespace) -> None:
        inherited, problems = list(self._rules), file.problems
        lines: dict[str, int | None] = {}
        for index, data in enumerate(file.data["rules"][:MAX_RULES]):
            entry = RuleEntry(file, index, data, names)
            problems += entry.problems
            if not entry.name:
                continue
            if entry.name in lines:
                message = f"line {lines[entry.name]} already has a rule of this name. Rename one."
                problems.append(entry.problem(("name",), message))
            elif (
                entry.disabled and not entry.has_condition and entry.name not in inherited and self._complete
            ):
                hint = did_you_mean(entry.name, inherited) if inherited else " Is `extends` missing?"
                problems.append(entry.problem(("name",), f"there is no inherited rule to disable.{hint}"))
            lines.setdefault(entry.name, entry.problem((), "").line)
            self._rules[entry.name], self._warnings[entry.name] = entry.rule, entry.warnings
