"""The tree of a parsed expression. It has no `not`: the parser pushes negation into the comparisons."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from fp8guard.rules.catalog import TENSOR_SIGNALS

Measure = tuple[str, float]  # a window function, and its `q` if it is `quantile`


@dataclass(frozen=True)
class Number:
    value: float


@dataclass(frozen=True)
class SignalValue:
    """A signal's present value."""

    name: str


@dataclass(frozen=True)
class Statistic:
    """A function of a signal's last `length` values, missing until there are `least`."""

    function: str
    signal: str
    length: int
    least: int
    q: float = 0.0
    # For a window over a let: its expression. `signal` is then a digest of that, and no real signal.
    source: Quantity | None = field(default=None, compare=False, repr=False)

    @property
    def measure(self) -> Measure:
        return self.function, self.q


@dataclass(frozen=True)
class Apply:
    """An arithmetic operator or a function of present values."""

    function: str
    parts: tuple[Quantity, ...]


@dataclass(frozen=True)
class Compare:
    operator: str
    left: Quantity
    right: Quantity
    left_text: str
    right_text: str | None  # None for a test such as a bare flag, which `left_text` describes in full


@dataclass(frozen=True)
class IsNan:
    """A run signal that was given, as NaN. Only `not isfinite(...)` can tell this from a missing one."""

    signal: str


@dataclass(frozen=True)
class CauseIn:
    causes: frozenset[str]


@dataclass(frozen=True)
class AllOf:
    parts: tuple[Condition, ...]


@dataclass(frozen=True)
class AnyOf:
    parts: tuple[Condition, ...]


Quantity = Number | SignalValue | Statistic | Apply
Condition = Compare | IsNan | CauseIn | AllOf | AnyOf
Node = Quantity | Condition


def walk(node: Node) -> Iterator[Node]:
    """Every node, without the expressions behind windows over lets."""
    yield node
    if isinstance(node, Compare):
        yield from walk(node.left)
        yield from walk(node.right)
    elif isinstance(node, Apply | AllOf | AnyOf):
        for part in node.parts:
            yield from walk(part)


def present_signals(node: Node) -> set[str]:
    return {part.name for part in walk(node) if isinstance(part, SignalValue)}


def optional_signals(node: Node) -> set[str]:
    """Those that `fallback` stands in for. A step without them is still an observation."""
    firsts = (part.parts[0] for part in walk(node) if isinstance(part, Apply) and part.function == "fallback")
    return {name for first in firsts for name in present_signals(first)}


def statistics(node: Node) -> list[Statistic]:
    return [part for part in walk(node) if isinstance(part, Statistic)]


def windowed_signals(node: Node) -> set[str]:
    """The real signals that reach a window, also through a let."""
    return {name for s in statistics(node) for name in (all_signals(s.source) if s.source else (s.signal,))}


def all_signals(node: Node) -> set[str]:
    return present_signals(node) | windowed_signals(node)


def size(node: Node) -> int:
    """The number of nodes, with the expressions behind windows over lets."""
    return sum(1 + (size(p.source) if isinstance(p, Statistic) and p.source else 0) for p in walk(node))


def reads_tensors(node: Node) -> bool:
    return not all_signals(node).isdisjoint(TENSOR_SIGNALS)


def reads_cause(node: Node) -> bool:
    return any(isinstance(part, CauseIn) for part in walk(node))


def can_hold(node: Node, present: Container[str], past: Container[str]) -> bool:
    """Whether a condition can hold, or a quantity have a value, if this step and earlier ones have these."""
    match node:
        case SignalValue(name) | IsNan(name):
            return name in present
        case Statistic():
            return can_hold(node.source, past, past) if node.source else node.signal in past
        case CauseIn():
            return "cause" in present
        case Compare():
            return can_hold(node.left, present, past) and can_hold(node.right, present, past)
        case AnyOf(parts) | Apply("fallback", parts):
            return any(can_hold(part, present, past) for part in parts)
        case AllOf(parts) | Apply(_, parts):
            return all(can_hold(part, present, past) for part in parts)
    return True
