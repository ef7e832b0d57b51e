"""Say why a condition held: which tensor was worst, and which comparisons decided."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fp8guard.rules import tree
from fp8guard.rules.vectors import VectorCompiler
from fp8guard.rules.verdict import Floats, Frame, Indices

_LONGEST_FORMULA = 40  # a longer one would bury the numbers; the rule's name leads to it
_NAME = re.compile(r"\b(?!inf\b)[a-z_]", re.IGNORECASE)


@dataclass(frozen=True)
class Reason:
    text: str
    value: float | None = None
    threshold: float | None = None
    relevance: int = 0  # the most relevant comparison gives a verdict its value and threshold
    subject: str | None = None  # what is compared
    step_only: bool = False  # says when a rule applies, not why it fired
    signals: tuple[str, ...] = ()


def _numbers(value: float, threshold: float) -> tuple[str, str]:
    """Both in few digits, but enough to tell them apart."""
    digits = 3
    while value != threshold and digits < 17 and f"{value:.{digits}g}" == f"{threshold:.{digits}g}":
        digits += 1
    a, b = (f"{x:.0f}" if abs(x) < 1e5 and x.is_integer() else f"{x:.{digits}g}" for x in (value, threshold))
    return a, b


class Explainer:
    """Mirrors one node of a condition. A run rule is explained as if it had one tensor."""

    def __init__(self, node: tree.Condition, compiler: VectorCompiler) -> None:
        self._node = node
        self._holds = compiler.condition(node)
        self._per_tensor = tree.reads_tensors(node)
        parts = node.parts if isinstance(node, tree.AllOf | tree.AnyOf) else ()
        self._parts = [Explainer(part, compiler) for part in parts]
        sides = (node.left, node.right) if isinstance(node, tree.Compare) else ()
        self._sides = [compiler.quantity(side) for side in sides]
        self._relevance = 2 if self._per_tensor else int(bool(tree.all_signals(node) - {"step"}))

    def worst_first(self, frame: Frame, tensors: Indices) -> Indices:
        if len(tensors) == 1:
            return tensors
        return tensors[np.argsort(-self._margin(frame, tensors), kind="stable")]

    def _margin(self, frame: Frame, tensors: Indices) -> Floats:
        """How far past its threshold each tensor is, relatively; -1 where the condition does not hold."""
        margin: Floats = np.zeros(len(tensors))
        if self._per_tensor and self._sides:
            value, threshold = (np.asarray(side(frame, tensors), np.float64) for side in self._sides)
            margin = np.nan_to_num(np.abs(value - threshold) / np.maximum(np.abs(threshold), 1e-30))
        elif self._per_tensor and isinstance(self._node, tree.AllOf):
            margin = next(part for part in self._parts if part._per_tensor)._margin(frame, tensors)
        elif self._per_tensor:
            margin = np.max([part._margin(frame, tensors) for part in self._parts], axis=0)
        return np.where(np.isin(tensors, self._holds(frame, tensors)), margin, -1.0)

    def explain(self, frame: Frame, tensor: Indices) -> Reason:
        """For one tensor on which the condition holds."""
        node = self._node
        match node:
            case tree.IsNan(signal):
                return Reason(f"{signal} is NaN", signals=(signal,))
            case tree.CauseIn():
                return Reason(f"cause is {frame.cause}", signals=("cause",))
            case tree.AnyOf():
                return next(part for part in self._parts if part._holds(frame, tensor).size).explain(
                    frame, tensor
                )
            case tree.AllOf():
                reasons = list(self._clauses(frame, tensor))
                reasons = [reason for reason in reasons if not reason.step_only] or reasons
                shown = [reason for reason in reasons if reason is _tightest(reason, reasons)]
                main = max(shown, key=lambda reason: (reason.value is not None, reason.relevance))
                signals = tuple(dict.fromkeys(name for reason in reasons for name in reason.signals))
                return replace(main, text=" and ".join(reason.text for reason in shown), signals=signals)
        read = (*sorted(tree.all_signals(node.left)), *sorted(tree.all_signals(node.right)))
        return replace(self._compare(node, frame, tensor), signals=tuple(dict.fromkeys(read)))

    def _clauses(self, frame: Frame, tensor: Indices) -> Iterator[Reason]:
        """The single tests that together make the condition hold."""
        if not self._parts:
            yield self.explain(frame, tensor)
        holding = [part for part in self._parts if part._holds(frame, tensor).size]
        for part in holding[:1] if isinstance(self._node, tree.AnyOf) else holding:
            yield from part._clauses(frame, tensor)

    def _compare(self, node: tree.Compare, frame: Frame, tensor: Indices) -> Reason:
        value, threshold = (float(np.asarray(side(frame, tensor)).item()) for side in self._sides)
        if node.right_text is None:
            return Reason(node.left_text, value, None, self._relevance - 2)
        shown, limit = _numbers(value, threshold)
        text = f"{node.left_text} {shown} {node.operator} {limit}"
        is_literal = isinstance(node.right, tree.Number) and not _NAME.search(node.right_text)
        source = "" if is_literal or len(node.right_text) > _LONGEST_FORMULA else f" ({node.right_text})"
        step_only = tree.all_signals(node) == {"step"}
        subject = None if step_only else node.left_text
        return Reason(text + source, value, threshold, self._relevance, subject, step_only)


def _tightest(reason: Reason, among: Sequence[Reason]) -> Reason:
    """Of several bounds on one value, the nearest says it all."""
    alike = [
        other for other in among if other is reason or (other.subject and other.subject == reason.subject)
    ]
    return min(alike, key=lambda other: abs((other.value or 0.0) - (other.threshold or 0.0)))
