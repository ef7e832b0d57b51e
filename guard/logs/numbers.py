"""Numbers as programs, people and spreadsheets write them."""

import re
import unicodedata

_BLANKS = frozenset({"", "-", "--", "–", "—", "n/a", "na", "#n/a", "none", "null", "no log"})  # noqa: RUF001
_TIDY = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u221e": "inf"} | dict.fromkeys(" \xa0\u202f\u2009'\u2019\"=", "")
)
_WRAPPED = re.compile(r"(?:tensor\(|np\.float\d+\(|\[)+([^,\])]+).*")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{2,3}})*\{mark}\d{{3}}") for mark in ",."}
_COUNT = re.compile(r"[\s\[(]*(\d[\d.,]*) ?([kKM]?)(?: *(?:/|of) *\d[\d.,]*[kKM]?)?[\s\])]*")
MULTIPLES = {"k": 1e3, "m": 1e6}


def is_blank(text: str) -> bool:
    return text.strip().lower() in _BLANKS


def parse_number(text: str, decimal: str = ".") -> float | None:
    """None if `text` is no number. `decimal` settles only what could be either: 1,234 and 1.234."""
    if decimal == "." or "." not in text:
        try:
            return float(text)
        except ValueError:
            pass
    text = unicodedata.normalize("NFKC", text).strip().translate(_TIDY)
    if wrapped := _WRAPPED.fullmatch(text):
        text, decimal = wrapped[1], "."
    if "," in text and "." in text:
        text = text.replace(min(",.", key=text.rfind), "")
    elif _GROUPED[group := "," if decimal == "." else "."].fullmatch(text):
        text = text.replace(group, "")
    try:
        return float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def parse_count(text: str, decimal: str = ".") -> float | None:
    """A step or an epoch, which may also be written `5/150` or `1.2k`."""
    number = parse_number(text, decimal)
    if number is None and (count := _COUNT.fullmatch(text)):
        number = parse_number(count[1], decimal)
        return number and number * MULTIPLES.get(count[2].lower(), 1.0)
    return number


def decimal_mark(losses: list[str]) -> str:
    """Losses have fractions, so the last mark in most of them is the decimal one."""
    commas = sum(text.rfind(",") > text.rfind(".") and "(" not in text for text in losses)
    return "," if commas > sum("." in text for text in losses if "," not in text) else "."
