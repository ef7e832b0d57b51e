"""Short ways to build a rule engine and feed it series."""

import numpy as np
import yaml

from fp8guard.rules import parse_rules
from fp8guard.rules.engine import Engine
from fp8guard.rules.verdict import Frame

TENSORS = [("a.up", "input", ""), ("a.up", "weight", ""), ("b.down", "input", "")]


def ruleset(*rules, **top):
    """A rule is a condition or a dict. Names default to r0, r1, ... and the action to alert."""
    rules = [{"when": rule} if isinstance(rule, str) else rule for rule in rules]
    named = [{"name": f"r{index}", "action": "alert", **rule} for index, rule in enumerate(rules)]
    return parse_rules(yaml.safe_dump({"rules": named, **top}))


def engine_for(*rules, **top):
    return Engine(ruleset(*rules, **top), TENSORS)


def frame(step, cause=None, **signals):
    """A list is a tensor signal, and None is missing."""
    run = {name: float(v) for name, v in signals.items() if v is not None and not isinstance(v, list)}
    tensors = {name: np.array(v, np.float32) for name, v in signals.items() if isinstance(v, list)}
    return Frame(step, run, tensors, cause)


def play(engine, start=0, **series):
    """Every (step, verdict) for series of equal length."""
    rows = (dict(zip(series, row, strict=True)) for row in zip(*series.values(), strict=True))
    return [(step, v) for step, row in enumerate(rows, start) for v in engine.step(frame(step, **row))]


def fired(engine, start=0, **series):
    return [step for step, _ in play(engine, start, **series)]
