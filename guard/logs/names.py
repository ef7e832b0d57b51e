"""What a column, tag or label stands for, judged by its words."""

import functools
import re
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from fp8guard.logs.numbers import MULTIPLES


class Role(NamedTuple):
    signal: str  # a run signal, or "counter", "epoch", "rank" or "loss_scale"
    order: int = 0  # of two names for one signal, the lower is the better
    scale: float = 1.0  # to the signal's unit
    run: str = ""  # W&B writes "run name - metric"


class Loss(IntEnum):
    """The `order` of a loss."""

    CHOSEN = -1
    PLAIN = 0
    MAIN = 1
    QUALIFIED = 2
    DERIVED = 3
    UNNAMED = 4
    AUXILIARY = 5


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRAINING = _set("train training trn tr")
VALIDATION = _set(
    "val valid validation validate validating eval evaluate evaluation evaluating dev test testing heldout"
)
_FILLER = TRAINING | _set("metrics metric stats value current cur global optim optimizer trainer perf")
_PLAIN = _FILLER | _set("loss step batch iter reduced raw scalar")
_MAIN = _PLAIN | _set("lm total ce cross entropy crossentropy nll xent main language")
_DERIVED = _set("avg average mean smooth smoothed ema running moving epoch final last median")
_AUXILIARY = _set(
    "z aux auxiliary balancing balance lb router moe mtp kl reg min max best std var delta diff"
)
_NOT_A_LOSS = _set(
    "scale scaler scaling weight coef coeff coefficient factor ppl perplexity time vs count fn"
)
_OUT_OF = re.compile(
    r"(.*(?:step|iter|epoch)\w*) ?/ ?(?:max|total|num)[ _]?(?:step|iter|epoch)\w*", re.IGNORECASE
)
_SCALED = re.compile(r"(.+?) ?\((1e-?\d+)\)")  # verl's lr(1e-3) is in thousandths
_METRIC_KEYS = ("metric", "metric_name", "tag", "key", "variable", "name")
_NO_MEASURES = (None, "counter", "epoch", "rank")
VALUE_KEYS = _set("value metric_value")
_SHORTHAND = {"trl": "train loss", "tel": "val loss", "vloss": "val loss", "losses": "loss"}

# Each in order of preference, as words without filler.
_SPELLINGS = {
    "counter": "step|iteration|iter|itr|it|update|num updates|steps|iterations|iters|updates|step num|"
    "step number|iter num|step id|step idx|step count|batch|batch idx|time batch|micro step|s|progress",
    "epoch": "epoch|epochs|ep",
    "rank": "rank|local rank",
    "loss_scale": "loss scale",
    "grad_norm": "grad norm|gradient norm|gradnorm|total grad norm|grad norm total|gnorm|g norm|norm|gn|"
    "total norm|preclip grad norm|pre clip grad norm|unclipped grad norm|raw grad norm|"
    "grad norm before clip|grad norm pre clip|grad l2 norm|l2 norm grad|grad 2 0 norm total|grad",
    "lr": "lr|learning rate|learningrate|lrm|lr mult",
    "tokens_per_second": "tokens per second|tokens per sec|tokens per s|tokens sec|tokens s|tokens second|"
    "tok per sec|tok sec|tok s|toks s|token s|tps|wps|tokens per second per gpu|tokens per sec per gpu|"
    "tokens s gpu|tokens s device|tokens per second per device|"
    "tokens sec gpu|device tokens per second|device tokens per sec|device tps|tgs",
    "mfu": "mfu|device mfu",
    "step_seconds": "step|step time|step timing|iter time|iteration time|time per iteration|time per step|"
    "elapsed time per iteration|time end to end|dt",
    "memory_bytes": "memory|mem|peak memory|peak mem|max memory|max mem|gpu memory|gpu mem|mem max allocated|"
    "max memory allocated|memory max reserved|peak memory reserved|system peak gpu memory|mem allocated",
}
_ORDER = {
    signal: {spelling: order for order, spelling in enumerate(spellings.split("|"))}
    for signal, spellings in _SPELLINGS.items()
}
_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0}
_BYTES = {"bytes": 1.0, "mb": 1e6, "gb": 1e9, "mib": 2.0**20, "gib": 2.0**30}
UNITS = frozenset({*_SECONDS, *_BYTES, *MULTIPLES, "%"})


def words(name: str) -> list[str]:
    """`train/CrossEntropyLoss` is train, cross, entropy, loss."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()
    found = " ".join(_SHORTHAND.get(word, word) for word in re.findall(r"[^\W_]+|%", spaced))
    return re.sub(r"(?<=\w)loss\b", " loss", found).split()


def _loss(parts: list[str]) -> Role | None:
    present = set(parts)
    if present & _NOT_A_LOSS:
        return None
    held_out = present & VALIDATION
    rest = present - held_out
    if rest & _AUXILIARY:
        order = Loss.AUXILIARY
    elif rest & _DERIVED:
        order = Loss.DERIVED
    else:
        order = Loss.PLAIN if rest <= _PLAIN else Loss.MAIN if rest <= _MAIN else Loss.QUALIFIED
    return Role("val_loss", order + ("test" in held_out)) if held_out else Role("loss", order)


def _measure(parts: list[str]) -> Role | None:
    """A signal with a unit, which is the name's last word."""
    parts = sorted(parts, key="%".__eq__)
    unit = parts[-1] if parts[-1] in UNITS else ""
    bare = " ".join(word for word in parts[: -1 if unit else None] if word not in ("in", "bf16", "fp8"))
    if unit in _BYTES and bare in _ORDER["memory_bytes"]:
        return Role("memory_bytes", _ORDER["memory_bytes"][bare], _BYTES[unit])
    if bare in _ORDER["step_seconds"] and (unit in _SECONDS or (not unit and "tim" in bare)):
        return Role("step_seconds", _ORDER["step_seconds"][bare], _SECONDS.get(unit, 1.0))
    if (unit, bare) in (("ms", ""), ("ms", "time"), ("seconds", "")):
        return Role("step_seconds", len(_ORDER["step_seconds"]), _SECONDS[unit])
    if bare in _ORDER["mfu"]:
        return Role("mfu", _ORDER["mfu"][bare], 0.01 if unit == "%" else 1.0)
    for signal in ("tokens_per_second", "grad_norm", "counter"):
        if unit in MULTIPLES and bare in _ORDER[signal]:
            return Role(signal, _ORDER[signal][bare], MULTIPLES[unit])
    return None


def _metric(name: str) -> Role | None:
    if (scaled := _SCALED.fullmatch(name)) and (role := _metric(scaled[1])):
        return role._replace(scale=role.scale * float(scaled[2]))
    parts = words(out_of[1] if (out_of := _OUT_OF.fullmatch(name)) else name)  # step/max_steps
    if "loss" in parts and (role := _loss(parts)):
        return role
    if parts == ["value"]:  # a single exported curve
        return Role("loss", Loss.UNNAMED)
    core = list(dict.fromkeys(word for word in parts if word not in _FILLER and word != "throughput"))
    if core.count("per") < parts.count("per"):
        core = [word for word in parts if word not in _FILLER]
    if not core:
        return None
    spelling = " ".join(core)
    for signal in ("counter", "epoch", "rank", "loss_scale", "grad_norm", "lr", "tokens_per_second"):
        if (order := _ORDER[signal].get(spelling)) is not None:
            # A global step outranks a step within the epoch. W&B's `_step` counts calls, not steps.
            return Role(signal, order - 100 * ("global" in parts) + 100 * name.startswith("_"))
    if re.match(r"(lr|learning rate) (adam|sgd|decoupled|muon|group|pg|\d)", spelling):
        return Role("lr", len(_ORDER["lr"]))
    return (
        None if spelling == "time ms" and TRAINING.intersection(parts) else _measure(core)
    )  # a running total


class Vocabulary:
    """Roles by name. `loss_column` is the user's choice, and `signals` are further ones that rules read."""

    def __init__(self, loss_column: str | None = None, signals: Iterable[str] = ()) -> None:
        self.loss_column = loss_column
        self._chosen = None if loss_column is None else words(loss_column)
        self._signals = {tuple(words(name)): name for name in signals if name not in ("loss", "step")}
        self.role = functools.lru_cache(maxsize=1 << 14)(self._role)

    def _role(self, name: str) -> Role | None:
        run, _, metric = name.rpartition(" - ")
        role, parts = _metric(metric), words(metric)
        if self._chosen is not None and self._chosen in (words(name), parts):
            return Role("loss", Loss.CHOSEN, run=run)
        for key in (tuple(parts), tuple(word for word in parts if word not in TRAINING)):
            if key in self._signals and (role is None or role.signal != self._signals[key]):
                return Role(self._signals[key], run=run)
        return role and role._replace(run=run)

    def signal(self, name: str) -> str | None:
        role = self.role(name)
        return role and role.signal

    def is_loss(self, name: str) -> bool:
        return self.signal(name) in ("loss", "val_loss")

    def counts(self, name: str) -> bool:
        return self.signal(name) in ("counter", "epoch")

    def named_metric(self, texts: Iterable[tuple[str, str]]) -> str | None:
        """What a record's value measures, going by its text fields. `name` may be the run's name."""
        fields = {key.lower(): text for key, text in texts}
        named = [fields[key] for key in _METRIC_KEYS if key in fields]
        if "metric" in fields:
            return named[0]
        known = (text for text in named or fields.values() if self.signal(text) not in _NO_MEASURES)
        return next(known, named[0] if named else None)

    def held_out(self, name: str) -> str:
        """The name that a field takes in a row which is marked as an evaluation."""
        return name if self.signal(name) in ("counter", "epoch", "rank", "val_loss") else f"val {name}"
