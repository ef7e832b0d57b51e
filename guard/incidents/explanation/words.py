"""Numbers and lists as people write them."""

import math
from collections.abc import Sequence

from fp8guard.record.jsonfiles import Json


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def named(names: Sequence[str], most: int = 3) -> str:
    return listed([*names[:most], f"{len(names) - most:,} more"] if len(names) > most else names)


def recipe_name(name: str) -> str:
    return f"{name} scaling" if name in ("block", "current") else name.upper()


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def figure(value: float, beside: float = math.nan) -> str:
    """Three digits, or as many as tell it from the number `beside` it."""
    if math.isinf(value):
        return "infinite"
    digits = 3
    while value != beside and digits < 17 and f"{value:.{digits}g}" == f"{beside:.{digits}g}":
        digits += 1
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if 1000 <= abs(rounded) < 1e9 and rounded.is_integer() else f"{value:.{digits}g}"


def clip_state(clip: Json) -> str:
    return f"on since step {clip['since']:,}" if clip["on"] else f"off because {clip['ended']}"
