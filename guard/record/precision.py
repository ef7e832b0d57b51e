"""Which layers ran in BF16 or in a safer recipe, and when: `precision.jsonl`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from fp8guard.record.jsonfiles import Json


@dataclass(frozen=True)
class PrecisionSpan:
    """`layer` ran in `precision` from step `start` up to but not including `stop`; None: it still does."""

    layer: str
    start: int
    stop: int | None
    precision: str = "bf16"  # or a recipe, such as "mxfp8"


def change(step: int, before: Mapping[str, str] | None, after: Mapping[str, str]) -> Json:
    """One line. A process's first line (`before` is None) replaces all that is said of later steps."""
    old = before or {}
    entered = {layer: to for layer, to in after.items() if old.get(layer) != to}
    recipes = {layer: to for layer, to in entered.items() if to != "bf16"}
    return {
        "step": step,
        **({"start": True} if before is None else {}),
        "bf16": sorted(entered.keys() - recipes.keys()),
        "fp8": sorted(
            layer for layer, was in old.items() if after.get(layer) != was and after.get(layer) != "bf16"
        ),
        **({"recipes": recipes} if recipes else {}),
    }


def spans(lines: Iterable[Json]) -> list[PrecisionSpan]:
    closed: list[PrecisionSpan] = []
    still: dict[str, PrecisionSpan] = {}
    for line in lines:
        step, bf16, left, recipes = (
            line.get("step"),
            line.get("bf16"),
            line.get("fp8"),
            line.get("recipes", {}),
        )
        if not isinstance(step, int) or [type(each) for each in (bf16, left, recipes)] != [list, list, dict]:
            continue
        entered = {n: str(to) for n, to in recipes.items()} | dict.fromkeys(map(str, line["bf16"]), "bf16")
        ended = [
            *map(str, line["fp8"]),
            *(n for n, to in entered.items() if n in still and still[n].precision != to),
        ]
        if line.get("start"):
            closed = [replace(span, stop=min(span.stop or step, step)) for span in closed]
            ended = [n for n, span in still.items() if entered.get(n) != span.precision or span.start > step]
        closed += [replace(still.pop(layer), stop=step) for layer in ended if layer in still]
        closed = [span for span in closed if span.start < (span.stop or 0)] if line.get("start") else closed
        for layer, to in entered.items():
            still.setdefault(layer, PrecisionSpan(layer, step, None, to))
    return sorted([*closed, *still.values()], key=lambda span: (span.start, span.layer))
