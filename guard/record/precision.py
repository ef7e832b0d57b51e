"""Which layers ran outside FP8, and when: `precision.jsonl`."""

from collections.abc import Iterable
from dataclasses import dataclass

from fp8guard.record.jsonfiles import Json


@dataclass(frozen=True)
class PrecisionSpan:
    """`layer` ran in BF16 from step `start` up to but not including `stop`; None means that it still does."""

    layer: str
    start: int
    stop: int | None


def change(step: int, before: frozenset[str] | None, after: frozenset[str]) -> Json:
    """One line. A process's first line (`before` is None) replaces all that is said of later steps."""
    if before is None:
        return {"step": step, "start": True, "bf16": after, "fp8": []}
    return {"step": step, "bf16": after - before, "fp8": before - after}


def spans(lines: Iterable[Json]) -> list[PrecisionSpan]:
    closed: list[PrecisionSpan] = []
    since: dict[str, int] = {}
    for line in lines:
        step, entered, left = line.get("step"), line.get("bf16"), line.get("fp8")
        if not (isinstance(step, int) and isinstance(entered, list) and isinstance(left, list)):
            continue
        if line.get("start"):
            closed = [PrecisionSpan(s.layer, s.start, min(s.stop or step, step)) for s in closed]
            kept = set(map(str, entered))
            left = [layer for layer, start in since.items() if layer not in kept or start > step]
        for layer in map(str, left):
            if layer in since:
                closed.append(PrecisionSpan(layer, since.pop(layer), step))
        closed = [span for span in closed if span.start < (span.stop or 0)] if line.get("start") else closed
        for layer in map(str, entered):
            since.setdefault(layer, step)
    still = [PrecisionSpan(layer, start, None) for layer, start in since.items()]
    return sorted(closed + still, key=lambda span: (span.start, span.layer))
