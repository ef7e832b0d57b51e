"""Read YAML as people save it, keeping every value's place and leaving scalars as text.

`yaml.safe_load` would turn `1e-3` into text and `010` into 8, keep the last of two keys, drop the `!` of
`! x > 4` and expand an alias bomb. This reader works on the parser's events instead.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import yaml

from fp8guard.rules.problems import Problem, RuleError
from fp8guard.text import encoding_of

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # with aliases expanded
MAX_TEXT = 2 * MAX_BYTES  # likewise

Location = tuple[str | int, ...]

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_HINTS = {
    r"[\[{]{16}": f"A file may be nested at most {MAX_DEPTH} levels deep.",
    r"^```": "Remove the Markdown fence around the rules.",
    r"^ *\t": "Indent with spaces, not tabs.",
    r"[\s\[,]\*": 'Put a pattern that starts with `*` in quotes, as in "*.mlp".',
    r":\s+!": "Write `not` in place of `!`.",
    r"^[\s-]*\w+:[^\s]": "Put a space after the colon.",
}


def read_bytes(path: Path) -> bytes:
    """At most one byte more than a document may hold."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


@dataclass(frozen=True)
class _Node:
    value: "str | list[_Node] | dict[str, _Node] | None"
    mark: Any
    key_mark: Any = None
    values: int = 1
    text: int = 0
    height: int = 0

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        return [child.plain() for child in self.value] if isinstance(self.value, list) else self.value


class Document:
    """`data` is the file's content; `problems` are mistakes that did not stop it from being read."""

    def __init__(self, content: bytes | str, name: str) -> None:
        self.name = name
        self.problems: list[Problem] = []
        self._anchors: dict[str, _Node] = {}
        self._read = 0
        text = self._text(content)
        self._lines = text.split("\n")
        try:
            self._root = self._compose(yaml.parse(text, _LOADER))
        except yaml.MarkedYAMLError as error:
            self._refuse_syntax(error)
        self.data = self._root.plain()

    def _text(self, content: bytes | str) -> str:
        if len(content) > MAX_BYTES:
            raise RuleError(
                [Problem(f"the file is larger than the limit of {MAX_BYTES // 1024} KiB.", self.name)]
            )
        if isinstance(content, str):
            text = content
        elif encoding := encoding_of(content):
            text = content.decode(encoding)
        else:
            raise RuleError([Problem("not a text file. Save it as UTF-8.", self.name)])
        # No-break spaces come with text pasted from a web page, and Ctrl-Z ends a DOS file.
        text = re.sub(r"\r\n?", "\n", text).lstrip("\ufeff").rstrip("\x1a").replace("\xa0", " ")
        text = unicodedata.normalize("NFC", text)  # names that look the same must be the same
        if found := yaml.reader.Reader.NON_PRINTABLE.search(text):
            before = text[: found.start()].split("\n")
            message = (
                f"the control character {found[0]!r} is not allowed. Remove it, or save the file as UTF-8."
            )
            raise RuleError([Problem(message, self.name, len(before), len(before[-1]) + 1)])
        return text

    def _refuse_syntax(self, error: yaml.MarkedYAMLError) -> NoReturn:
        mark = error.problem_mark or error.context_mark
        assert mark is not None
        line = self._lines[min(mark.line, len(self._lines) - 1)][:1000]
        hint = next((hint for habit, hint in _HINTS.items() if re.search(habit, line)), "")
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        self._refuse(
            mark, f"not valid YAML: {error.problem}{context}. {hint or 'Check indentation and quotes.'}"
        )

    def _note(self, mark: Any, message: str) -> None:
        self.problems.append(Problem(message, self.name, mark.line + 1, mark.column + 1))

    def _refuse(self, mark: Any, message: str) -> NoReturn:
        self._note(mark, message)
        raise RuleError(self.problems) from None

    def _compose(self, events: Iterator[Any]) -> _Node:
        root = _Node(None, next(events).start_mark)
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, events, 0)
                if root.value is None:
                    root = node
                elif node.value is not None:
                    self._refuse(node.mark, "a second YAML document starts here. Remove the `---` before it.")
        return root

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> _Node:
        mark = event.start_mark
        self._read += 1
        self._check_limits(mark, self._read, 0, depth)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(
                    mark, f'no anchor `&{event.anchor}` comes before this. Quote a pattern like "*mlp".'
                )
            return self._anchors[event.anchor]
        if event.tag is not None:
            self._note(mark, "YAML takes a leading `!` for a tag and drops it. To negate, write `not`.")
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            node = _Node(None if is_null else event.value, mark, text=len(event.value))
        else:
            children = []
            while not isinstance(child := next(events), yaml.CollectionEndEvent):
                children.append(self._node(child, events, depth + 1))
            values, text = 1 + sum(c.values for c in children), sum(c.text for c in children)
            height = 1 + max((c.height for c in children), default=0)
            self._check_limits(mark, values, text, height)
            value = self._mapping(children) if isinstance(event, yaml.MappingStartEvent) else children
            node = _Node(value, mark, None, values, text, height)
        if event.anchor is not None:
            self._anchors[event.anchor] = node
        return node

    def _check_limits(self, mark: Any, values: int, text: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            self._refuse(mark, f"the file is nested more than {MAX_DEPTH} levels deep.")
        if values > MAX_VALUES or text > MAX_TEXT:
            limit = f"{MAX_VALUES:,} values or {MAX_TEXT // 1024} KiB"
            self._refuse(mark, f"with its aliases expanded, the file is larger than the limit of {limit}.")

    def _mapping(self, children: list[_Node]) -> dict[str, _Node]:
        own: dict[str, _Node] = {}
        merged: dict[str, _Node] = {}
        for key, node in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                self._note(key.mark, "a key must be a plain word.")
            elif key.value == "<<":
                for source in node.value if isinstance(node.value, list) else [node]:
                    if isinstance(source.value, dict):
                        merged = {**source.value, **merged}
                    else:
                        self._note(key.mark, "`<<` merges a mapping, or a list of them.")
            elif key.value in own:
                first = own[key.value].key_mark.line + 1
                self._note(key.mark, f"duplicate key `{key.value}`, first on line {first}. Keep one.")
            else:
                own[key.value] = replace(node, key_mark=key.mark)
        return {**merged, **own}

    def problem(
        self,
        location: Location,
        message: str,
        *,
        rule: str | None = None,
        key: bool = False,
        offset: int | None = None,
    ) -> Problem:
        """A problem at the value that `location` leads to, at its `key`, or at an `offset` in its text."""
        node = self._root
        for part in location:
            children: dict[Any, _Node] = node.value if isinstance(node.value, dict) else {}
            if isinstance(node.value, list):
                children = dict(enumerate(node.value))
            node = children.get(part, node)
        mark = node.key_mark if node.key_mark and (key or node.value is None) else node.mark
        line, column = mark.line, mark.column
        if offset is not None and isinstance(node.value, str):
            before = node.value[: min(offset, len(node.value.rstrip()) - 1)]
            line, column = self._inside(line, column, len("".join(before.split())))
        return Problem(message, self.name, line + 1, column + 1, rule)

    def _inside(self, line: int, column: int, skipped: int) -> tuple[int, int]:
        """The place of a scalar's character. Folding changes only white space, so count the others."""
        opening = re.match(r"""([&!]\S*\s+)*([>|].*|["'])?""", self._lines[line][column:])
        start = column + (opening.end() if opening else 0)
        for number in range(line, len(self._lines)):
            for found in re.compile(r"\S").finditer(self._lines[number], start if number == line else 0):
                if not skipped:
                    return number, found.start()
                skipped -= 1
        return line, column
