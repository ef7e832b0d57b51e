"""Parse an expression into a tree. Python's parser reads the text; only whitelisted nodes get through."""

import ast
import hashlib
import math
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from fp8guard.rules import tree
from fp8guard.rules.catalog import CAUSES, TENSOR_SIGNALS
from fp8guard.rules.spelling import suggest

MAX_CHARACTERS = 1000
MAX_DEPTH = 40
MAX_EXPANDED_SIZE = 2000
MAX_EXPANDED_DEPTH = 80
MAX_RUN_WINDOW = 10_000
MAX_TENSOR_WINDOW = 1024
WARM_UP = 8

# Each with the fewest values for which it means something.
WINDOW_FUNCTIONS = {
    "mean": 1, "median": 1, "min": 1, "max": 1, "previous": 1, "quantile": 1,
    "std": 2, "zscore": 2, "mad": 2, "noise": 3,
}  # fmt: skip
_ARITIES = {"abs": 1, "log": 1, "sqrt": 1, "greater": 2, "lesser": 2, "fallback": 2}
_TESTS = ("isfinite", "isinf")
FUNCTIONS = (*WINDOW_FUNCTIONS, *_ARITIES, *_TESTS)
WORDS = ("and", "or", "not", "inf", "nan", "true", "false", "cause")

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
# Edits load in a thread, and on Python 3.11.7 two calls of `ast.parse` at once can raise SystemError.
_PARSING = threading.Lock()

T = TypeVar("T")


@dataclass(frozen=True)
class Parsed(Generic[T]):
    """Offsets count characters of the text."""

    tree: T
    mistakes: list[tuple[int, str]]
    signals: dict[str, int]  # those that the text itself names, and where each is first read
    usable: bool  # it has no mistakes, and reads no let that has any


@dataclass(frozen=True)
class Let:
    """A named expression, with the lets that it reads expanded."""

    quantity: tree.Quantity | None = None
    conditions: tuple[tree.Condition, ...] = ()  # as written, and negated
    size: int = 0
    depth: int = 0


FAULTY = Let(_UNKNOWN)


def parse_condition(text: str, lets: Mapping[str, Let]) -> Parsed[tree.Condition]:
    parser = _Parser(text, lets)
    return parser.run(lambda node: parser.condition(node, False), tree.AnyOf(()))


def parse_quantity(text: str, lets: Mapping[str, Let]) -> Parsed[tree.Quantity]:
    parser = _Parser(text, lets)
    return parser.run(parser.quantity, _UNKNOWN)


def parse_let(text: str, lets: Mapping[str, Let]) -> Parsed[Let]:
    parser = _Parser(text, lets)
    return parser.run(parser.let, FAULTY)


def _depth(root: ast.AST) -> int:
    depth, level = 0, [root]
    while level:
        depth, level = depth + 1, [child for node in level for child in ast.iter_child_nodes(node)]
    return depth


class _Parser:
    def __init__(self, text: str, lets: Mapping[str, Let]) -> None:
        # Both substitutions keep every offset.
        text = re.sub(r"\b(AND|OR|NOT)\b", lambda word: word[0].lower(), re.sub(r"\s", " ", text))
        self.text = text.strip()
        self.indent = len(text) - len(text.lstrip())
        self.mistakes: list[tuple[int, str]] = []
        self.signals: dict[str, int] = {}
        self._lets = lets
        self._depth = 0  # with its lets expanded

    def run(self, build: Callable[[ast.expr], T], fallback: T) -> Parsed[T]:
        root = self._read()
        if root is None:
            return Parsed(fallback, self.mistakes, self.signals, False)
        read = self._lets_in(root)
        self._depth = _depth(root) + max((let.depth for let in read), default=0)
        if self._depth > MAX_EXPANDED_DEPTH or sum(let.size for let in read) > MAX_EXPANDED_SIZE:
            limit = f"{MAX_EXPANDED_SIZE:,} terms or {MAX_EXPANDED_DEPTH} levels"
            self._refuse(0, f"with its lets expanded, the expression has more than {limit}. Simplify it.")
            return Parsed(fallback, self.mistakes, self.signals, False)
        built = build(root)
        return Parsed(built, self.mistakes, self.signals, not self.mistakes and not self._reads_faulty(root))

    def _lets_in(self, root: ast.expr) -> list[Let]:
        return [self._lets[n.id] for n in ast.walk(root) if isinstance(n, ast.Name) and n.id in self._lets]

    def _reads_faulty(self, node: ast.expr) -> bool:
        """Such a let has its own error, and another at each use would bury it."""
        return any(let is FAULTY for let in self._lets_in(node))

    def _read(self) -> ast.expr | None:
        if not 0 < len(self.text) <= MAX_CHARACTERS:
            self._refuse(0, f"an expression takes 1 to {MAX_CHARACTERS} characters, not {len(self.text)}.")
            return None
        for habit, remedy in _HABITS.items():
            if found := re.search(habit, self.text):
                self._refuse(found.start(), f"{found[0]!r} is not part of the rule language. {remedy}")
                return None
        try:
            with _PARSING:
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

    def let(self, node: ast.expr) -> Let:
        match node:
            case ast.Name(id=name) if name in self._lets:
                return replace(self._lets[name], depth=self._depth)
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
                is_condition = True
            case ast.Call(func=ast.Name(id=name)):
                is_condition = name in _TESTS
            case _:
                is_condition = False
        if is_condition:
            conditions = self.condition(node, False), self.condition(node, True)
            return Let(None, conditions, max(map(tree.size, conditions)), self._depth)
        quantity = self.quantity(node)
        return Let(quantity, (), tree.size(quantity), self._depth)

    def condition(self, node: ast.expr, negated: bool) -> tree.Condition:
        match node:
            case ast.Name(id=name) if name in self._lets and self._lets[name].conditions:
                return self._lets[name].conditions[negated]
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
        if (
            len(self.mistakes) == known
            and not isinstance(flag, tree.SignalValue)
            and not self._reads_faulty(node)
        ):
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
            and isinstance(value, tree.SignalValue)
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
        if node.id in self._lets:
            return self._lets[node.id].quantity or self._refuse(
                node, f"`{node.id}` is a condition, but a number is needed here."
            )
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
        return tree.SignalValue(node.id)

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

    def _constant(self, node: ast.expr) -> float:
        """The value of a number or of a let that is one, or else NaN."""
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                return float(min(value, 1e308))
            case ast.Name(id=name) if name in self._lets:
                let = self._lets[name].quantity
                return let.value if isinstance(let, tree.Number) else math.nan
        return math.nan

    def _window(self, node: ast.Call, name: str) -> tree.Quantity:
        if self._reads_faulty(node):
            return _UNKNOWN
        arguments, q = node.args[1:], 0.0
        if name == "quantile" and len(arguments) > 1:
            q = self._constant(share := arguments.pop(1))
            if not 0 <= q <= 1:
                return self._refuse(share, "a quantile is a number from 0 to 1, such as 0.98.")
        elif name == "quantile":
            arguments = []
        faulty = [argument for argument in arguments if not self._constant(argument).is_integer()]
        if faulty and self._source(faulty[0]) in self._lets and name not in ("min", "max"):
            return self._refuse(faulty[0], f"`{self._source(faulty[0])}` must be a plain whole number here.")
        if faulty or len(arguments) not in (1, 2) or not isinstance(node.args[0], ast.Name):
            return self._refuse(node, _window_usage(name))
        value = self._name(node.args[0])
        if value is _UNKNOWN:
            return value
        if not tree.all_signals(value):
            return self._refuse(node.args[0], _window_usage(name))
        series, source = node.args[0].id, None
        if series == "step":
            return self._refuse(node.args[0], "`step` has no window. Use arithmetic, as in `step - 10`.")
        if series in self._lets:
            if tree.reads_tensors(value):
                remedy = "Put the window on the tensor signal itself."
                return self._refuse(
                    node.args[0], f"`{series}` reads a tensor signal, so it has no window. {remedy}"
                )
            # Named after its expression, so that saved values are used again exactly if that is unchanged.
            series, source = "let:" + hashlib.sha256(repr(value).encode()).hexdigest()[:16], value
        fewest, length = WINDOW_FUNCTIONS[name], int(self._constant(arguments[0]))
        most = MAX_TENSOR_WINDOW if series in TENSOR_SIGNALS else MAX_RUN_WINDOW
        if not fewest <= length <= most:
            return self._refuse(
                arguments[0], f"`{name}` of `{node.args[0].id}` takes a length from {fewest} to {most}."
            )
        least = length if name == "previous" else min(length, WARM_UP)
        if len(arguments) == 2:
            if name == "previous":
                return self._refuse(arguments[1], "`previous` takes no third argument.")
            least = int(self._constant(arguments[1]))
            if not fewest <= least <= length:
                return self._refuse(
                    arguments[1], f"the warm-up must be from {fewest} to the length, {length}."
                )
        statistic = tree.Statistic(name, series, length, least, q, source)
        if name == "zscore":
            return tree.Apply(name, (value, *(replace(statistic, function=f) for f in ("mean", "std"))))
        return statistic


def _window_usage(name: str) -> str:
    if name == "quantile":
        return (
            "`quantile` takes a signal or a let, a whole number and a share, as in `quantile(loss, 64, 0.9)`."
        )
    hint = " For two numbers, use `greater(a, b)` or `lesser(a, b)`." if name in ("min", "max") else ""
    return f"`{name}` takes a signal or a let, and a whole number, as in `{name}(loss, 64)`.{hint}"
