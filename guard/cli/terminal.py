"""Labelled paragraphs for a terminal."""

import shutil
import textwrap

from fp8guard.record.summary import printable


def paragraph(label: str, text: str) -> str:
    """`text` wrapped beside `label`, with names kept whole and control characters escaped."""
    width = max(60, min(110, shutil.get_terminal_size((110, 0)).columns)) - len(label)
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    return label + f"\n{' ' * len(label)}".join(lines)
