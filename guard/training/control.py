"""What reaches a run from outside: rule edits, operator commands and GPU readings.

Threads on the first rank poll the files. The step only picks up what they have found.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fp8guard.record.inbox import Command, Inbox
from fp8guard.rules import RuleError
from fp8guard.rules.ruleset import RuleSet
from fp8guard.rules.watcher import RuleWatcher


@dataclass(frozen=True)
class ControlMessages:
    commands: tuple[Command, ...]
    rules: RuleSet | None  # sent whole, since other ranks may not see the file
    rules_error: str | None


class Control:
    def __init__(self, run_dir: Path, rules: RuleSet, warn: Callable[[str], None], *, is_rank0: bool) -> None:
        self._inbox = Inbox(run_dir, warn) if is_rank0 else None
        self._watcher = RuleWatcher(rules) if is_rank0 and rules.paths else None

    def messages(self) -> ControlMessages | None:
        commands = tuple(self._inbox.take()) if self._inbox else ()
        edit = self._watcher.take() if self._watcher else None
        if edit is None:
            return ControlMessages(commands, None, None) if commands else None
        if isinstance(edit, RuleError):
            return ControlMessages(commands, None, str(edit))
        return ControlMessages(commands, edit, None)

    def readings(self) -> dict[str, float]:
        return dict(self._inbox.readings()) if self._inbox else {}

    def acknowledge(self, command: Command, step: int, *, ok: bool, message: str) -> None:
        if self._inbox:
            self._inbox.acknowledge(command, step, ok, message)

    def close(self) -> None:
        for thread in (self._inbox, self._watcher):
            if thread:
                thread.close()
