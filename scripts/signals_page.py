"""Rewrite the two tables of docs/signals.md from the catalogue."""

import re
from pathlib import Path

from fp8guard.rules.catalog import SIGNALS

PAGE = Path(__file__).parents[1] / "docs" / "signals.md"


def table(scope: str) -> str:
    rows = (
        f"| `{signal.name}`{' (sampled)' * signal.sampled} | {signal.meaning} |\n"
        for signal in SIGNALS.values()
        if signal.scope == scope
    )
    return "".join(rows)


if __name__ == "__main__":
    scopes = iter(("run", "tensor"))
    PAGE.write_text(re.sub(r"(?m)(^\| `.*\n)+", lambda _: table(next(scopes)), PAGE.read_text()))
