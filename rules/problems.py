"""Mistakes in a rule file, and the error that carries them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fp8guard.errors import GuardError


@dataclass(frozen=True)
class Problem:
    """One mistake. Lines and columns count from 1."""

    message: str
    file: str | None = None
    line: int | None = None
    column: int | None = None
    rule: str | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        rule = f"rule `{self.rule}`" if self.rule else ""
        return ": ".join(part for part in (place, rule, self.message) if part)


class RuleError(GuardError, ValueError):
    """Rules that cannot be used. The message has one line for each mistake."""

    def __init__(self, problems: str | Iterable[Problem], paths: Iterable[Path] = ()) -> None:
        self.problems = (Problem(problems),) if isinstance(problems, str) else tuple(problems)
        self.paths = tuple(paths)  # the user files that were read, or looked for
        super().__init__(self.problems, self.paths)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))
