"""Numbers and lists as people write them."""

from collections.abc import Sequence


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def named(names: Sequence[str], most: int = 3) -> str:
    return listed([*names[:most], f"{len(names) - most:,} more"] if len(names) > most else names)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "."
