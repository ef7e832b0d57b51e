"""Notice saved edits to rule files, off the step path."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fp8guard.rules.document import decode, read_bytes
from fp8guard.rules.problems import Problem, RuleError
from fp8guard.rules.ruleset import RuleSet

# Polls for which the content must stay the same. A save in progress looks like a broken file or like the
# start of the old one, so those wait longer.
SETTLED = 2
SETTLED_IF_SUSPECT = 8

Contents = dict[Path, bytes | None]  # None: unreadable


def _read(paths: Iterable[Path]) -> Contents:
    contents: Contents = {}
    for path in paths:
        try:
            contents[path] = read_bytes(path)
        except OSError:
            contents[path] = None
    return contents


class Edits:
    """The watcher's logic, without its thread: each `poll` looks at the files once."""

    def __init__(self, rules: RuleSet) -> None:
        self._root = rules.paths[0]
        self._name, self._digest = rules.name, rules.digest
        self._accepted = self._latest = _read(rules.paths)
        self._polls = 0  # that have seen `_latest`; an edit since `rules` was loaded counts too
        self._pending = True
        self._broken = False

    def poll(self) -> RuleSet | RuleError | None:
        contents = _read(self._latest)
        if contents != self._latest:
            self._latest, self._polls, self._pending = contents, 0, True
            return None
        self._polls += 1
        if not self._pending or self._polls not in (SETTLED, SETTLED_IF_SUSPECT):
            return None
        result = self._load()
        if not self._latest.keys() >= set(result.paths):  # it extends a new file, which must settle too
            self._latest, self._polls = _read({*self._latest, *result.paths}), 0
            return None
        cuts = self._cuts()
        if (cuts or isinstance(result, RuleError)) and self._polls < SETTLED_IF_SUSPECT:
            return None
        self._pending = False
        if isinstance(result, RuleSet) and (torn := [path for path, mid_line in cuts.items() if mid_line]):
            message = (
                "the file stops in the middle of a line and looks half saved. If not, end it with a newline."
            )
            result = RuleError([Problem(message, str(torn[0]))])
        if isinstance(result, RuleError):
            self._broken = True
            return result
        # A mended file is reported even if it gives the old rules, so that the alert can be cleared.
        news = self._broken or result.digest != self._digest
        self._accepted = self._latest = {path: self._latest[path] for path in result.paths}
        self._broken, self._digest = False, result.digest
        return replace(result, name=self._name) if news else None

    def _load(self) -> RuleSet | RuleError:
        from fp8guard.rules.loader import Loader

        def settled(path: Path) -> bytes:
            content = self._latest.get(path)
            return read_bytes(path) if content is None else content

        try:
            return Loader(settled).load(self._root)
        except RuleError as error:
            return error

    def _cuts(self) -> dict[Path, bool]:
        """The files that are now only the start of what they were, and whether they stop in mid-line."""
        cuts = {}
        for path, old in self._accepted.items():
            new = self._latest.get(path)
            if old and new and new != old and old.startswith(new):
                try:
                    kept, whole = decode(new), decode(old)
                    # Without a newline after the cut, this is an edit in an editor that adds none.
                    rest, newline, _ = whole[len(kept) :].partition("\n")
                    cuts[path] = bool(kept.rpartition("\n")[2].strip() and rest.strip() and newline)
                except UnicodeDecodeError:
                    cuts[path] = True
        return cuts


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
