"""Tell the user: one line on the console, and one in the journal."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from fp8guard.record import Recorder

_NAMES_SHOWN = 3


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


class Announcer:
    def __init__(self, *, lead: bool) -> None:
        self.recorder: Recorder | None = None
        self.step = 0
        self._lead = lead
        self._warned: set[str] = set()

    @staticmethod
    def _print(line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed or full stream must not end the run
            sys.stderr.write(f"fp8guard: {' '.join(line.splitlines())}\n")
            sys.stderr.flush()

    def say(self, line: str) -> None:
        if self._lead:
            self._print(line)

    def warn(self, message: str) -> None:
        """On whichever rank it happens, and once."""
        key = message.partition(" (")[0]  # the detail in brackets may differ from call to call
        if key not in self._warned:
            self._warned.add(key)
            self._print(f"warning: {message}")

    def note(self, kind: str, message: str, *, quiet: bool = False, **fields: Any) -> None:
        """Bookkeeping, such as a start or a rule reload."""
        self._journal(None, None, (), kind=kind, message=message, **fields)
        if not quiet:
            self.say(message)

    def act(self, rule: str, action: str, layers: Sequence[str], message: str, **fields: Any) -> None:
        """An intervention, announced before it is carried out."""
        line = f"step {self.step} [{rule}] {message}"
        self._journal(rule, action, layers, message=line, **fields)
        self.say(line)

    def alert(self, rule: str, message: str) -> None:
        """A problem that the guard reports whatever the rules say."""
        self.act(rule, "alert", (), f"{message} -> alert", reason=message, source="guard")

    def _journal(self, rule: str | None, action: str | None, layers: Sequence[str], **fields: Any) -> None:
        if self._lead and self.recorder is not None:
            given = {name: value for name, value in fields.items() if value is not None}
            self.recorder.event(self.step, rule, action, list(layers), **given)
