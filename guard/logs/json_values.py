"""JSON values as training scripts write them: one after another, and the last perhaps cut short."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pydantic_core

_BARE = re.compile(r"([:,\[]\s*)(?:[-+]?(nan)|(-?)\+?inf(?:inity)?|(None))(?=\s*[,\]}])", re.IGNORECASE)
_VALUE = re.compile(r"[^\s,]")
_decode = json.JSONDecoder(strict=False).raw_decode


def respelt(text: str) -> str:
    """With `nan`, `inf` and `None`, as an f-string prints them, in JSON's spelling."""
    lowered = text.lower()
    if not ("nan" in lowered or "inf" in lowered or "none" in lowered):  # far quicker than the pattern
        return text
    return _BARE.sub(lambda m: m[1] + ("NaN" if m[2] else "null" if m[4] else f"{m[3]}Infinity"), text)


def values(text: str) -> Iterator[Any]:
    """Raises CutShort where the text stops in the middle of a value, and otherwise JSONDecodeError."""
    text, at = respelt(text), 0
    while start := _VALUE.search(text, at):
        try:
            value, at = _decode(text, start.start())
        except json.JSONDecodeError as error:
            if re.search(r"[\]}]|\n.*\n", text[error.pos :]) or start[0] not in "{[":
                raise
            raise CutShort(text[start.start() :]) from None
        if not isinstance(value, dict | list):
            raise json.JSONDecodeError("Expecting an object or an array", text, start.start())
        yield value


class CutShort(ValueError):
    def __init__(self, text: str) -> None:
        self._text = text

    def whole_part(self) -> Any:
        """Without the last record or number, which may lack digits."""
        text = self._text
        in_a_record = text.rfind("{") > max(text.rfind("["), text.rfind("}"))
        end = (
            text.rfind("{") if in_a_record else max(text.rfind(","), text.rfind("]") + 1, text.rfind("}") + 1)
        )
        return pydantic_core.from_json(text[:end] or "[]", allow_partial=True)
