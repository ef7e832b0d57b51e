"""Parse an expression into a tree. Python's parser reads the text; only whitelisted nodes get through."""

import ast
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from fp8guard.rules import tree
from fp8guard.rules.catalog import CAUSES, TENSOR_SIGNALS
from fp8guard.rules.spelling import suggest

MAX_CHARACTERS = 1000
MAX_DEPTH = 40
MAX_RUN_WINDOW = 10_000
MAX_TENSOR_WINDOW = 1024
WARM_UP = 8

# Each with the fewest values for which it means something.
WINDOW_FUNCTIONS = {
    "mean": 1, "median": 1, "min": 1, "max": 1, "previous": 1, "std": 2, "zscore": 2, "mad": 2, "noise": 3,
}  # fmt: skip
_ARITIES = {"abs": 1, "log": 1, "sqrt": 1, "greater": 2, "lesser": 2}
_TESTS = ("isfinite", "isinf")
FUNCTIONS = (*WINDOW_FUNCTIONS, *_ARITIES, *_TESTS)

_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%"}
_COMPARISONS = {ast.Gt: ">", ast.GtE: ">=", ast.Lt: "<", ast.LtE: "<=", ast.Eq: "==", ast.NotEq: "!="}
_OPPOSITE = {">": "<=", ">=": "<", "<": ">=", "<=": ">", "==": "!=", "!=": "=="}
_MIRRORED = {">": "<", ">=": "<=", "<": ">", "<=": ">=", "==": "==", "!=": "!="}
_HABITS = {
    r"&+": "Write `and`.",
    r"\|+": "Write `or`.",
    r"!(?!=)|~": "Write `not`.",
    r"=>": "Write `>=`.",
    r"=<": "Write `<=`.",
    r"<>": "Write `!=`.",
    r"(?<![<>=!])=(?!=)": "Compare with `==`; functions take no named arguments.",
    r"%\s*($|\)|and\b|or\b)": "Write a share as a fraction: 0.6, not 60%.",
    r"\*\*|\^": "There are no powers: write 1e-3, or use `sqrt` and `*`.",
    r"[^\x20-\x7e]": "Use plain ASCII, such as `>=`, `-` and straight quotes.",
}
_UNKNOWN = tree.Number(math.nan)  # stands in for a faulty part, so that the rest is checked too

T = TypeVar("T")


@dataclass(frozen=True)
class Parsed(Generic[T]):
    """`tree` is usable only if there are no `mistakes`. Offsets count characters of the text."""

    tree: T
    mistakes: list[tuple[int, str]]
    signals: dict[str, int]  # where each is first read


def parse_condition(text: str) -> Parsed[tree.Condition]:
    parser = _Parser(text)
    return parser.run(lambda node: parser.condition(node, False), tree.AnyOf(()))


def parse_quantity(text: str) -> Parsed[tree.Quantity]:
    parser = _Parser(text)
    return parser.run(parser.quantity, _UNKNOWN)


def _depth(root: ast.AST) -> int:
    depth, level = 0, [root]
    while level:
        depth, level = depth + 1, [child for node in level for child in ast.iter_child_nodes(node)]
    return depth


class _Parser:
    def __init__(self, text: str) -> None:
        # Both substitutions keep every offset.
        text = re.sub(r"\b(AND|OR|NOT)\b", lambda word: word[0].lower(), re.sub(r"\s", " ", text))
        self.text = text.strip()
        self.indent = len(text) - len(text.lstrip())
        self.mistakes: list[tuple[int, str]] = []
        self.signals: dict[str, int] = {}

    def run(self, build: Callable[[ast.expr], T], fallback: T) -> Parsed[T]:
        root = self._read()
        return Parsed(fallback if root is None else build(root), self.mistakes, self.signals)

    def _read(self) -> ast.expr | None:
        if not 0 < len(self.text) <= MAX_CHARACTERS:
            self._refuse(0, f"an expression takes 1 to {MAX_CHARACTERS} characters, not {len(self.text)}.")
            return None
        for habit, remedy in _HABITS.items():
            if found := re.search(habit, self.text):
                self._refuse(found.start(), f"{found[0]!r} is not part of the rule language. {remedy}")
                return None
        try:
            root = ast.parse(self.text, mode="eval").body
            if _depth(root) <= MAX_DEPTH:
                return root
        except SyntaxError as error:
            offset = error.offset - 1 if error.offset else len(self.text)
            self._refuse(
                offset, f"cannot read the expression: {error.msg}. Example: `loss > 2 * mean(loss, 64)`."
            )
            return None
        except (RecursionError, MemoryError):  # how Python's parser reports its own depth limit
            pass
        self._refuse(0, f"the expression is nested more than {MAX_DEPTH} deep. Split it into several rules.")
        return None

    def _refuse(self, where: ast.expr | int, message: str) -> tree.Number:
        mistake = (self.indent + (where if isinstance(where, int) else where.col_offset), message)
        if mistake not in self.mistakes:
            self.mistakes.append(mistake)
        return _UNKNOWN

    def _source(self, node: ast.expr) -> str:
        return " ".join(self.text[node.col_offset : node.end_col_offset].split())

    def condition(self, node: ast.expr, negated: bool) -> tree.Condition:
        match node:
            case ast.UnaryOp(op=ast.Not()):
                return self.condition(node.operand, not negated)
            case ast.BoolOp():
                parts = tuple(self.condition(value, negated) for value in node.values)
                return tree.AllOf(parts) if isinstance(node.op, ast.And) != negated else tree.AnyOf(parts)
            case ast.Compare():
                links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
                parts = tuple(self._comparison(*link, negated) for link in links)
                return parts[0] if len(parts) == 1 else tree.AnyOf(parts) if negated else tree.AllOf(parts)
            case ast.Call(func=ast.Name(id=name), args=[argument]) if name in _TESTS:
                return self._test(name, argument, negated)
        known = len(self.mistakes)
        flag = self.quantity(node)
        if len(self.mistakes) == known and not isinstance(flag, tree.Signal):
            self._refuse(
                node, f"`{self._source(node)}` is a number, not a condition. Compare it with something."
            )
        text = "not " * negated + self._source(node)
        return tree.Compare("==" if negated else "!=", flag, tree.Number(0.0), text, None)

    def _test(self, name: str, argument: ast.expr, negated: bool) -> tree.Condition:
        value = self.quantity(argument)
        finite = (name == "isfinite") != negated
        text = f"{self._source(argument)} is {'finite' if finite else 'infinite'}"
        test = tree.Compare(
            "<" if finite else ">=", tree.Apply("abs", (value,)), tree.Number(math.inf), text, None
        )
        if (
            name == "isfinite"
            and negated
            and isinstance(value, tree.Signal)
            and not tree.reads_tensors(value)
        ):
            return tree.AnyOf((test, tree.IsNan(value.name)))
        return test

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr, negated: bool) -> tree.Condition:
        if "cause" in (self._source(left), self._source(right)):
            return self._cause(op, right if self._source(left) == "cause" else left, negated)
        if type(op) not in _COMPARISONS:
            self._refuse(left, "compare numbers with one of > >= < <= == !=.")
            return tree.AnyOf(())
        operator = _OPPOSITE[_COMPARISONS[type(op)]] if negated else _COMPARISONS[type(op)]
        a, b = self.quantity(left), self.quantity(right)
        if tree.present_signals(b) and not tree.present_signals(a):  # a reason leads with the measured value
            return tree.Compare(_MIRRORED[operator], b, a, self._source(right), self._source(left))
        return tree.Compare(operator, a, b, self._source(left), self._source(right))

    def _cause(self, op: ast.cmpop, other: ast.expr, negated: bool) -> tree.Condition:
        names: list[ast.expr] = []
        if isinstance(op, ast.Eq | ast.NotEq):
            names = [other]
        elif isinstance(op, ast.In | ast.NotIn) and isinstance(other, ast.Tuple | ast.List):
            names = other.elts
        if not names:
            self._refuse(other, 'test `cause` with `==`, `!=` or `in`, as in `cause == "data"`.')
        causes = frozenset(self._source(name).strip("'\"").lower() for name in names)
        for cause in sorted(causes.difference(CAUSES)):
            self._refuse(other, f"unknown cause `{cause}`.{suggest(cause, CAUSES)}")
        excluded = isinstance(op, ast.NotEq | ast.NotIn) != negated
        return tree.CauseIn(frozenset(CAUSES) - causes if excluded else causes)

    def quantity(self, node: ast.expr) -> tree.Quantity:
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                return tree.Number(float(value) if value < 1e308 else math.inf)
            case ast.Name():
                return self._name(node)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.quantity(node.operand)
            case ast.UnaryOp(op=ast.USub()):
                inner = self.quantity(node.operand)
                return (
                    tree.Number(-inner.value)
                    if isinstance(inner, tree.Number)
                    else tree.Apply("neg", (inner,))
                )
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                return tree.Apply(
                    _ARITHMETIC[type(node.op)], (self.quantity(node.left), self.quantity(node.right))
                )
            case ast.Call(func=ast.Name(id=name)):
                return self._call(node, name)
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp():
                return self._refuse(
                    node, f"`{self._source(node)}` is a condition, but a number is needed here."
                )
            case ast.Tuple():
                return self._refuse(
                    node, "unexpected comma. Write numbers as 1000 or 0.5; join tests with `and`."
                )
        allowed = "Use numbers, signals, + - * / %, comparisons, and, or, not and the built-in functions."
        return self._refuse(node, f"`{self._source(node)}` is not part of the rule language. {allowed}")

    def _name(self, node: ast.Name) -> tree.Quantity:
        if node.id.lower() == "inf":
            return tree.Number(math.inf)
        if node.id.lower() == "nan":
            return self._refuse(
                node, "a comparison with NaN never holds. Use `nonfinite` or `not isfinite(x)`."
            )
        if node.id.lower() in ("true", "false"):
            return self._refuse(
                node, f"there is no `{node.id}`. A flag is a condition itself: `when: nonfinite`."
            )
        if node.id == "cause":
            return self._refuse(node, '`cause` is text. Test it as in `cause == "data"`.')
        if node.id in FUNCTIONS:
            return self._refuse(node, f"`{node.id}` is a function and needs arguments.")
        self.signals.setdefault(node.id, self.indent + node.col_offset)
        return tree.Signal(node.id)

    def _call(self, node: ast.Call, name: str) -> tree.Quantity:
        if name in WINDOW_FUNCTIONS:
            return self._window(node, name)
        parts = tuple(self.quantity(argument) for argument in node.args)
        if name in _TESTS:
            return self._refuse(node, f"`{name}` takes one argument and is a condition, not a number.")
        if name not in _ARITIES:
            return self._refuse(node, f"unknown function `{name}`.{suggest(name, FUNCTIONS)}")
        if len(parts) != _ARITIES[name]:
            return self._refuse(node, f"`{name}` takes {_ARITIES[name]} argument(s), not {len(parts)}.")
        return tree.Apply(name, parts)

    def _window(self, node: ast.Call, name: str) -> tree.Quantity:
        sizes = [a.value for a in node.args[1:] if isinstance(a, ast.Constant) and type(a.value) is int]
        if (
            len(sizes) not in (1, 2)
            or len(sizes) != len(node.args) - 1
            or not isinstance(node.args[0], ast.Name)
        ):
            hint = (
                " For two numbers, use `greater(a, b)` or `lesser(a, b)`." if name in ("min", "max") else ""
            )
            return self._refuse(
                node, f"`{name}` takes a signal and a whole number, as in `{name}(loss, 64)`.{hint}"
            )
        signal = self._name(node.args[0])
        if not isinstance(signal, tree.Signal):
            return signal
        if signal.name == "step":
            return self._refuse(node.args[0], "`step` has no window. Use arithmetic, as in `step - 10`.")
        fewest, length = WINDOW_FUNCTIONS[name], sizes[0]
        most = MAX_TENSOR_WINDOW if signal.name in TENSOR_SIGNALS else MAX_RUN_WINDOW
        if not fewest <= length <= most:
            return self._refuse(
                node.args[1], f"`{name}` of `{signal.name}` takes a length from {fewest} to {most}."
            )
        if name == "previous":
            if len(sizes) == 2:
                return self._refuse(node.args[2], "`previous` takes no third argument.")
            return tree.Statistic(name, signal.name, length, length)
        least = sizes[1] if len(sizes) == 2 else min(length, WARM_UP)
        if not fewest <= least <= length:
            return self._refuse(node.args[2], f"the warm-up must be from {fewest} to the length, {length}.")
        if name == "zscore":
            moments = (tree.Statistic(moment, signal.name, length, least) for moment in ("mean", "std"))
            return tree.Apply("zscore", (signal, *moments))
        return tree.Statistic(name, signal.name, length, least)
