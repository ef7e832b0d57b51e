"""Notice saved edits to rule files, off the step path."""

import logging
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fp8guard.rules.catalog import DROPPING
from fp8guard.rules.document import read_bytes
from fp8guard.rules.engine import Engine
from fp8guard.rules.problems import Problem, RuleError
from fp8guard.rules.ruleset import RuleSet

# Polls for which the content must stay the same. A save in progress is the start of a file, which may be
# broken, may lack rules, or may be valid and mean something else. The more harm that could do, the longer.
SETTLED = 2
SETTLED_IF_SUSPECT = 8
SETTLED_IF_DRASTIC = 50

_DRASTIC = frozenset({"rollback", "stop"})
_HALF_SAVED = "the file stops in the middle of a line and looks half saved. If not, end it with a newline."

_log = logging.getLogger("fp8guard")

Contents = dict[Path, bytes | None]  # None: unreadable


def _read(paths: Iterable[Path]) -> Contents:
    contents: Contents = {}
    for path in paths:
        try:
            contents[path] = read_bytes(path)
        except OSError:
            contents[path] = None
    return contents


def _ends_a_line(content: bytes) -> bool:
    """In any encoding. A closing bracket counts too: the value before it is whole."""
    return content.rstrip(b" \t\0\x1a").endswith((b"\n", b"\r", b"]", b"}"))


def _actions_at_stake(old: RuleSet, new: RuleSet) -> set[str]:
    """The actions of the rules that an edit adds or changes. A changed budget can lead to a stop."""
    changed = set(new.rules).difference(old.rules)
    actions = {action for rule in changed if not rule.observes for stage in rule.ladder for action in stage}
    return actions | {"stop"} if new.budgets != old.budgets else actions


class Edits:
    """The watcher's logic, without its thread: each `poll` looks at the files once."""

    def __init__(self, rules: RuleSet) -> None:
        self._root, self._name = rules.paths[0], rules.name
        self._rules = rules
        self._accepted = self._latest = _read(rules.paths)
        self._polls = 0  # that have seen `_latest`; an edit since `rules` was loaded counts too
        self._due: int | None = SETTLED  # the poll at which to load `_latest`; None once it is dealt with
        self._broken = False
        self._failure = ""

    def poll(self) -> RuleSet | RuleError | None:
        try:
            return self._poll()
        except Exception as error:  # the thread must live on, or no later edit would apply
            _log.debug("the rule watcher failed", exc_info=True)
            self._due, self._broken = self._polls + SETTLED_IF_DRASTIC, True
            if self._failure == repr(error):
                return None
            self._failure = repr(error)
            message = f"reading the rules failed with {error!r}. The guard will try again."
            return RuleError([Problem(message, str(self._root))])

    def _poll(self) -> RuleSet | RuleError | None:
        contents = _read(self._latest)
        if contents != self._latest:
            self._latest, self._polls, self._due = contents, 0, SETTLED
            return None
        self._polls += 1
        if self._polls != self._due:
            return None
        result = self._load()
        if not self._latest.keys() >= set(result.paths):  # it extends a new file, which must settle too
            self._latest, self._polls, self._due = _read({*self._latest, *result.paths}), 0, SETTLED
            return None
        self._due = self._polls_to_settle(result)
        if self._polls < self._due:
            return None
        self._due, self._failure = None, ""
        if isinstance(result, RuleError):
            self._broken = True
            return result
        # A mended file is reported even if it gives the old rules, so that the alert can be cleared.
        news = self._broken or result.digest != self._rules.digest
        self._accepted = self._latest = {path: self._latest[path] for path in result.paths}
        self._broken, self._rules = False, result
        return replace(result, name=self._name) if news else None

    def _load(self) -> RuleSet | RuleError:
        from fp8guard.rules.loader import Loader

        def settled(path: Path) -> bytes:
            content = self._latest.get(path)
            return read_bytes(path) if content is None else content

        try:
            rules = Loader(settled).load(self._root)
            Engine(rules)  # whatever the step loop would raise on these rules is raised here instead
        except RuleError as error:
            return error
        # A save may stall for any length of time, so waiting is not enough where it stopped inside a value.
        can_harm = not DROPPING.isdisjoint(_actions_at_stake(self._rules, rules))
        for path in rules.paths:
            old, new = self._accepted.get(path), self._latest.get(path)
            if (
                old
                and new
                and _ends_a_line(old)
                and not _ends_a_line(new)
                and (can_harm or old.startswith(new))
            ):
                return RuleError([Problem(_HALF_SAVED, str(path))], rules.paths)
        return rules

    def _polls_to_settle(self, result: RuleSet | RuleError) -> int:
        if isinstance(result, RuleError):
            return SETTLED_IF_SUSPECT
        actions = _actions_at_stake(self._rules, result)
        if actions & _DRASTIC:
            return SETTLED_IF_DRASTIC
        lost = {rule.name for rule in self._rules.rules} - {rule.name for rule in result.rules}
        return SETTLED_IF_SUSPECT if lost or actions & DROPPING else SETTLED


class RuleWatcher:
    """Polls `rules.paths` in a daemon thread. Rules without files start no thread."""

    def __init__(self, rules: RuleSet, interval: float = 0.1) -> None:
        self._results: deque[RuleSet | RuleError] = deque()
        self._closed = threading.Event()
        self._thread = None
        if rules.paths:
            arguments = (Edits(rules), interval)
            self._thread = threading.Thread(
                target=self._watch, args=arguments, name="fp8guard-rules", daemon=True
            )
            self._thread.start()

    def _watch(self, edits: Edits, interval: float) -> None:
        while not self._closed.wait(interval):
            if (result := edits.poll()) is not None:
                self._results.append(result)

    def take(self) -> RuleSet | RuleError | None:
        """New rules, or why an edit was refused; each once. Does no I/O.

        Valid rules supersede everything before them. An error supersedes only other errors.
        """
        if not self._results:
            return None
        waiting = list(self._results)
        valid = [index for index, result in enumerate(waiting) if isinstance(result, RuleSet)]
        for _ in range(valid[-1] if valid else len(waiting) - 1):
            self._results.popleft()
        return self._results.popleft()

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(timeout=1)  # a hung file system must not hold up the trainer
