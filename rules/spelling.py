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
    typed = name[:100].lower()
    for known in difflib.get_close_matches(typed, [*RUN_SIGNALS, *TENSOR_SIGNALS, "cause"]):
        edits = difflib.SequenceMatcher(None, typed, known).get_opcodes()
        slips = sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")
        swapped = len(known) > 3 and typed in (
            known[:i] + known[i + 1] + known[i] + known[i + 2 :] for i in range(len(known) - 1)
        )
        if swapped or slips <= (0 if len(known) <= 3 else 1 if len(known) < 9 else 2):
            return known
    return None
