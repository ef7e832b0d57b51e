"""Step through JSON one element at a time.

The standard decoder reads the elements. It cannot read the whole file, and neither can ijson: logs break off
while they are written, hold NaN, and have damaged rows, which must not cost the rest.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

CHUNK = 1 << 20
REMARK = re.compile(r"(\s*(//|#|```).*\n?)*")  # comments, and the fence of a pasted block
DAMAGED = object()
_TOKEN = re.compile(r"[^\s,:]")
_MARGIN = 1024  # longer than any number
_BARE = re.compile(r"([:,\[]\s*)(?:[-+]?(nan)|(-?)\+?inf(?:inity)?|(None))(?=\s*[,\]}])", re.IGNORECASE)
_OPENING = re.compile(r'\{\s*("[^"\n]*")')
decode = json.JSONDecoder(strict=False).raw_decode


def respelt(text: str) -> str:
    """With `nan`, `inf` and `None`, as an f-string prints them, in the decoder's spelling."""
    lowered = text.lower()
    if not ("nan" in lowered or "inf" in lowered or "none" in lowered):  # far quicker than the pattern
        return text
    return _BARE.sub(lambda m: m[1] + ("NaN" if m[2] else "null" if m[4] else f"{m[3]}Infinity"), text)


class Scanner:
    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._at = chunks, "", 0
        self._first_keys: set[str] = set()
        self.damaged: list[str] = []  # how each element that was passed over begins

    def _refill(self) -> bool:
        more = "".join(itertools.islice(self._chunks, 1 + (len(self._text) - self._at) // CHUNK))
        if more:
            self._text, self._at = respelt(self._text[self._at :] + more), 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a separator; empty at the end."""
        while True:
            found = _TOKEN.search(self._text, self._at)
            if found is None:
                if not self._refill():
                    return ""
            elif found[0] in "/#`" and (remark := REMARK.match(self._text, found.start())) and remark[0]:
                self._at = remark.end()
            else:
                self._at = found.start()
                return found[0]

    def members(self, closing: str) -> Iterator[None]:
        """Enter a container, and yield before each of its members."""
        self._at += 1
        while self.peek() != closing:
            yield
        self._at += 1

    def value(self) -> Any:
        """The value that `peek` has found."""
        if len(self._text) - self._at < _MARGIN:  # a number must not be cut in two
            self._refill()
        while True:
            try:
                value, self._at = decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                cut = len(self._text) - error.pos < _MARGIN or error.msg.startswith("Unterminated")
                if not (cut and self._refill()):
                    raise

    def element(self) -> Any:
        """Like `value`, but gives DAMAGED and moves on if another element follows a malformed one."""
        opening = _OPENING.match(self._text, self._at)
        try:
            value = self.value()
        except json.JSONDecodeError:
            self._refill()
            text, at = self._text, self._at
            if text.startswith("{", at):
                # The next record begins as the others did, and a nested object does not.
                keys = self._first_keys or {opening[1] if opening else ""}
                resume = next((m for m in _OPENING.finditer(text, at + 1) if m[1] in keys), None)
            else:
                resume = re.compile(r"\[" if text.startswith("[", at) else r"[,\]}]").search(text, at + 1)
            if resume is None:
                raise
            self.damaged.append(" ".join(text[at : min(at + 60, resume.start())].split()))
            self._at = resume.start()
            return DAMAGED
        if opening:
            self._first_keys.add(opening[1])
        return value
