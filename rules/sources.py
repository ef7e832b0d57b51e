"""Where rules come from: a pack, a file or text."""

import os
from pathlib import Path

from fp8guard.rules.ruleset import RuleSet

PACKS = Path(__file__).parent / "packs"


def pack_names() -> list[str]:
    return sorted(path.stem for path in PACKS.glob("*.yaml") if "." not in path.stem)


def load_rules(source: str | os.PathLike[str] | None = None) -> RuleSet:
    """The rules of a file or a pack; by default, of the pack `default`. Raises RuleError."""
    from fp8guard.rules.loader import Loader  # the only part that needs pydantic

    return Loader().load("default" if source is None else source)


def parse_rules(text: str) -> RuleSet:
    """The rules in YAML text. Files that it extends are relative to the working directory."""
    from fp8guard.rules.loader import Loader

    return Loader().parse(text)
