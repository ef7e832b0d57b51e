"""What the rule engine costs on a healthy step, and how soon a hostile file is refused.

python benchmarks/rule_engine.py
"""

import contextlib
import time
from collections.abc import Sequence

import numpy as np

from fp8guard.rules import RuleError, load_rules, parse_rules
from fp8guard.rules.catalog import SAMPLED_SIGNALS, TENSOR_KINDS
from fp8guard.rules.engine import Engine
from fp8guard.rules.ruleset import Rule, RuleSet
from fp8guard.rules.verdict import Frame

SPIKE = "loss > {} * median(loss, 16) and loss > median(loss, 16) + {} * noise(loss, 64)"
RUN_RULES = [
    *(SPIKE.format(rise, sigmas) for rise, sigmas in ((1.1, 2), (1.15, 8), (1.5, 8), (2, 10))),
    "loss > median(loss, 16) + 12 * noise(loss, 64)",
    "grad_norm > 10 * median(grad_norm, 32) and loss > 1.1 * median(loss, 16)",
    "nonfinite or not isfinite(loss)",
    "val_loss > 1.01 * min(val_loss, 8)",
]
TENSOR_RULES = [
    *(f"overflow_ratio > {limit} and step > 2" for limit in (4, 16, 64)),
    *(f"range_bits < {limit} and amax > 0" for limit in (0, 0.1)),
    *(f"underflow_fraction > {limit} or overflow_fraction > {limit}" for limit in (2, 3)),
    "not isfinite(amax)",
    "scale_mismatch or nonfinite_scale",
    "zscore(amax, 128, 32) > 8",
    "overflow_ratio > 4 and amax > 10 * median(amax, 64)",
    "kurtosis > 10 * median(kurtosis, 16)",
]


def alerts(conditions: Sequence[str]) -> RuleSet:
    return RuleSet(tuple(Rule(f"r{i}", when, ("alert",), streak=2) for i, when in enumerate(conditions)))


def healthy_frames(size: int, count: int) -> list[Frame]:
    """Every tensor has the dense signals, and 24 in rotation have the sampled ones."""
    rng = np.random.default_rng(0)
    frames = []
    for step in range(count):
        tensors = {}
        if size:
            level = rng.uniform(0.5, 1, size).astype(np.float32)
            sampled = np.full(size, np.nan, np.float32)
            sampled[np.arange(step * 24, step * 24 + 24) % size] = 0
            tensors = dict.fromkeys(("amax", "scale", "overflow_ratio", "next_overflow_ratio"), level)
            tensors |= dict.fromkeys(("range_bits", "next_range_bits"), level + 16)
            tensors |= dict.fromkeys(("scale_mismatch", "nonfinite_scale"), level * 0)
            tensors |= dict.fromkeys(SAMPLED_SIGNALS, sampled) | {"layer_expert_usage": 1 - sampled}
        more = {"grad_norm": 1.0, "lr": 1e-3, "nonfinite": 0.0} if size else {}
        frames.append(Frame(step, {"loss": float(rng.uniform(2.45, 2.55)), **more}, tensors))
    return frames


def step_seconds(rules: RuleSet, size: int) -> float:
    """Median CPU time over batches of 100 steps, with full windows."""
    engine = Engine(rules, [(f"layer{i // 3}", TENSOR_KINDS[i % 3], "") for i in range(size)])
    frames, times = healthy_frames(size, 200), []
    for batch in range(12):
        start = time.process_time()
        for frame in frames[batch % 2 :: 2]:
            assert not engine.step(frame)
        times.append((time.process_time() - start) / 100)
    return float(np.median(times[2:]))


def refusal_seconds(text: str) -> float:
    start = time.process_time()
    with contextlib.suppress(RuleError):
        parse_rules(text)
        raise SystemExit("a hostile file was accepted")
    return time.process_time() - start


def main() -> None:
    print(f"{'rules':28}{'tensors':>8}{'us a step':>11}{'x the row above':>17}")
    for name, rules, sizes in (
        ("8 run rules, loss only", alerts(RUN_RULES), [0]),
        ("those and 12 tensor rules", alerts(RUN_RULES + TENSOR_RULES), [300, 3000, 30000]),
        ("default pack, loss only", load_rules(), [0]),
        ("default pack", load_rules(), [300, 3000, 30000]),
    ):
        before = None
        for size in sizes:
            seconds = step_seconds(rules, size)
            print(f"{name:28}{size:8}{seconds * 1e6:11.0f}" + (f"{seconds / before:17.1f}" if before else ""))
            before = seconds
    hostile = {
        "alias bomb": "a0: &a0 x\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 30)),
        "deep nesting": "[" * 200_000,
        "100,000 values": "rules: [" + "a," * 100_000 + "]",
        "huge window": "rules: [{name: a, when: 'loss > mean(loss, 1000000000000)', action: skip}]",
    }
    print(f"\n{'refusing':28}{'ms':>8}")
    for name, text in hostile.items():
        print(f"{name:28}{refusal_seconds(text) * 1e3:8.0f}")


if __name__ == "__main__":
    main()
