"""Numbers and lists as people write them."""

import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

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


def share(value: float) -> str:
    """Two digits however small it is, and never an exponent."""
    return (
        np.format_float_positional(100 * value, 2 if value < 0.995 else 3, fractional=False, trim="-") + "%"
    )


def for_run(text: str, run_dir: Path) -> str:
    """With the run's directory in each command, so that it can be pasted."""
    path = shlex.quote(str(run_dir.absolute()))
    return re.sub(r"(?<=`fp8guard )([a-z]+) DIR\b", lambda found: f"{found[1]} {path}", text)
