"""Tell the user: one line on the console, and one in the journal."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from fp8guard.record import Recorder
from fp8guard.training.console import Console
from fp8guard.training.progress import Progress


class EventLog:
    def __init__(
        self,
        console: Console,
        recorder: Recorder | None,
        progress: Progress,
        listener: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        """`recorder` is None on every rank but the first. `listener` gets each entry that it records."""
        self._console, self._recorder, self._progress = console, recorder, progress
        self._listener = listener
        self.say, self.warn = console.say, console.warn

    def note(self, kind: str, message: str, *, quiet: bool = False, **fields: Any) -> None:
        """Bookkeeping, such as a start or a rule reload."""
        self._journal(None, None, (), kind=kind, message=message, **fields)
        if not quiet:
            self._console.say(message, logging.WARNING if kind == "warning" else logging.INFO)

    def act(self, rule: str, action: str, layers: Sequence[str], message: str, **fields: Any) -> None:
        """An intervention, announced before it is carried out."""
        fields.setdefault(
            "signals", []
        )  # or a reader takes it for a line of release 0.1, and searches its text
        line = f"step {self._progress.step} [{rule}] {message}"
        self._journal(rule, action, layers, message=line, **fields)
        self._console.say(line, logging.WARNING)

    def alert(self, rule: str, message: str) -> None:
        """A problem that the guard reports whatever the rules say."""
        self.act(rule, "alert", (), f"{message} -> alert", reason=message, source="guard")

    def publish(self, **state: Any) -> None:
        """Set parts of the run's live state."""
        if self._recorder is not None:
            self._recorder.update(**state)

    def _journal(self, rule: str | None, action: str | None, layers: Sequence[str], **fields: Any) -> None:
        if self._recorder is not None:
            given = {name: value for name, value in fields.items() if value is not None}
            head = {"time": time.time(), "step": self._progress.step, "rule": rule, "action": action}
            entry: dict[str, Any] = {**head, "layers": list(layers), **given}
            self._recorder.event(**entry)
            if self._listener is not None:
                self._listener(entry)
