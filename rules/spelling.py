"""Suggestions for misspelt names."""

import difflib
from collections.abc import Iterable

from fp8guard.rules.catalog import RUN_SIGNALS, TENSOR_SIGNALS

# One letter from `val_loss`, but Hugging Face's own name for it.
_COMMON_USER_SIGNALS = frozenset({"eval_loss"})


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or "" if no choice is close."""
    close = difflib.get_close_matches(name[:100].lower(), list(choices), n=1, cutoff=0.65)
    return f" Did you mean `{close[0]}`?" if close else ""


def suggest(name: str, choices: Iterable[str]) -> str:
    """The closest choice, or else all of them."""
    choices = list(choices)
    return did_you_mean(name, choices) or f" Choose from: {', '.join(choices)}."


def misspelt_signal(name: str) -> str | None:
    """The built-in signal of which `name` is a slip of the fingers, if any.

    Stricter than `did_you_mean`, since a hit refuses the file: `z_loss` and `loss2` are users' own.
    """
    if name in _COMMON_USER_SIGNALS or name[-1].isdigit():
        return None
    typed = name.lower()
    for slips in (0, 1, 2):
        for known in (*RUN_SIGNALS, *TENSOR_SIGNALS, "cause"):
            allowed = 0 if len(known) <= 3 else 1 if len(known) < 9 else 2
            if slips <= allowed and _within(typed, known, slips):
                return known
    return None


def _within(a: str, b: str, slips: int) -> bool:
    """Whether at most `slips` insertions, deletions, changes or swaps turn `a` into `b`."""
    if a == b or slips == 0 or abs(len(a) - len(b)) > slips:
        return a == b
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    repairs = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_within(x, y, slips - 1) for x, y in repairs)
