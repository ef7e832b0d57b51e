"""Where a NaN or an Inf first appeared.

By the end of a step, collectives have carried it to every rank, and TE's amax ignores a NaN. So a few
layers keep a sum of what passes through them, which stays on the device unless the step goes wrong.
"""

import contextlib
import functools
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import REPEATING, Tracing, at_each_compile, starts_graph, untraced
from fp8guard.hooks.names import clean, named_modules, unwrapped
from fp8guard.hooks.protocol import Array, TensorId
from fp8guard.hooks.samples import modeless
from fp8guard.hooks.storage import plain_parts
from fp8guard.hooks.transfer import Transfer
from fp8guard.training.measure.checks.linears import is_te

_FORWARD, _LOSS, _BACKWARD, _GRADIENT = range(4)
# After a non-finite step every layer is watched for this long, so that a lasting fault is placed exactly.
_WIDE_STEPS = 8


@dataclass(frozen=True)
class NanLocation:
    order: tuple[int, ...]  # the least came first, across ranks
    place: str
    layer: str | None = None
    after: str | None = None  # the last watched layer at which all was well


@dataclass(frozen=True)
class Origin:
    rank: int
    layer: str | None
    text: str


def first_of(locations: Mapping[int, NanLocation]) -> Origin | None:
    """From each rank's earliest location."""
    if not locations:
        return None
    rank, first = min(locations.items(), key=lambda each: each[1].order)
    tied = sum(each.order == first.order for each in locations.values())
    since = f", after {first.after}" if first.after else ""
    doubt = f", on {tied} ranks at once, so any of them may be the source" if tied > 1 else ""
    return Origin(rank, first.layer, f"first seen in {first.place}{since}{doubt}")


def _sum(tensor: torch.Tensor) -> torch.Tensor | None:
    plain = plain_parts(tensor).get("")
    if plain is None or not plain.is_floating_point():
        return None
    return (plain.coalesce().values() if plain.is_sparse else plain).sum(dtype=torch.float32)


def _finite(sums: Sequence[torch.Tensor]) -> list[bool]:
    transfer = Transfer()
    tickets = [transfer.add(each) for each in sums]
    transfer.run()
    return [math.isfinite(transfer[ticket][0]) for ticket in tickets]


def _first(seen: Sequence[tuple[tuple[str, str], bool]], phase: int, stage: int) -> NanLocation | None:
    for position, ((layer, what), finite) in enumerate(seen):
        if not finite:
            sound = seen[position - 1][0][0] if position else layer
            after = None if sound == layer else sound
            return NanLocation((phase, stage, position), f"the {what} of {layer}", layer, after)
    return None


def _source_of(blank: str, sound: Sequence[tuple[str, float]]) -> tuple[str, str]:
    """A layer that is given NaN has not made it. `sound` are the earlier layers, with their inputs' amax."""
    last, amax = sound[-1] if sound else (blank, math.nan)
    # Experts take their tokens from a router, and not from the layer that is listed before them.
    routed = "expert" in (last + blank).lower() and last.rpartition(".")[0] != blank.rpartition(".")[0]
    if last == blank or routed:
        return f"the input of {blank}", blank
    # Layers that read the same input, such as those for queries, keys and values, cannot be told apart.
    fed = list(dict.fromkeys(layer for layer, its in sound[-3:] if its == amax))
    parent = posixpath.commonpath([each.replace(".", "/") for each in fed]).replace("/", ".")
    return f"the output of {' or '.join(fed)}, or on its way to {blank}", parent or last


def _compiled(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The modules that run inside a graph. TE's run between the graphs."""
    if starts_graph(module):
        yield from (each for each in module.modules() if not is_te(type(each)))
    else:
        for child in module.children():
            yield from _compiled(child)


class NanTracer:
    def __init__(
        self, model: torch.nn.Module, tensors: Sequence[TensorId], stage: int, *, always: bool
    ) -> None:
        """`always` watches the first and the last layer on every step, which tells the ranks apart."""
        self._model, self._tensors, self._stage = model, tensors, stage
        modules = dict(named_modules(model))
        self._modules = {layer: modules[layer] for layer, _, _ in tensors if layer in modules}
        self._ends = {*list(self._modules)[:1], *list(self._modules)[-1:]} if always else set()
        self._handles: dict[str, RemovableHandle] = {}
        self._sums: dict[tuple[str, str], torch.Tensor] = {}  # in the order of the first micro-batch
        self._wide = 0
        self._tracing, self._undo = Tracing(), contextlib.ExitStack()
        self._sent: tuple[Transfer, dict[tuple[str, str], int]] = Transfer(), {}
        self._watch(self._ends)
        self._undo.enter_context(at_each_compile(self._leave_graphs))

    def _leave_graphs(self) -> None:
        self._watch(set(self._handles))

    def _watch(self, layers: set[str]) -> None:
        if layers:  # a hook would not run in a compiled block, and would give it a graph of its own
            compiled = set(_compiled(self._model))
            layers = {layer for layer in layers if self._modules[layer] not in compiled}
        for layer in self._handles.keys() - layers:
            self._handles.pop(layer).remove()
        for layer in layers - self._handles.keys():
            hook = untraced(functools.partial(self._see_call, layer), self._tracing)
            self._handles[layer] = self._modules[layer].register_forward_hook(hook)

    def _see_call(self, layer: str, module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if REPEATING.active or capturing() or not (module.training or torch.is_grad_enabled()):
            return
        result = output[0] if isinstance(output, tuple) else output
        # A recompute repeats what was seen, and under torchtitan's remat its tensors may hold no data.
        if torch._C._current_graph_task_id() == -1:
            self._see(layer, "input", args[0] if args else None)
            self._see(layer, "output", result)
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.register_hook(functools.partial(self._see, layer, "grad_output"))

    def _see(self, layer: str, what: str, tensor: Any) -> None:
        with modeless():
            if isinstance(tensor, torch.Tensor) and (total := _sum(tensor)) is not None:
                before = self._sums.get((layer, what))
                self._sums[layer, what] = total if before is None else before + total

    def collect(self, transfer: Transfer) -> None:
        sums, self._sums = self._sums, {}
        self._sent = transfer, {place: transfer.add(total) for place, total in sums.items()}

    def location(self, loss: float, signals: Mapping[str, Array], *, gradients: bool) -> NanLocation | None:
        """The earliest non-finite value on this rank. With `gradients`, it may wait to look at those too."""
        transfer, tickets = self._sent
        seen = [(place, math.isfinite(transfer[ticket][0])) for place, ticket in tickets.items()]
        forward = [each for each in seen if each[0][1] != "grad_output"]
        found = _first(forward, _FORWARD, self._stage)
        # In a layer that is not watched, only an input that is NaN throughout leaves a trace.
        vague = bool(found.after) if found else not forward and not math.isfinite(loss)
        if vague and not self._wide and (guess := self._before_blank_input(signals)):
            return NanLocation(found.order if found else (_FORWARD,), *guess)
        if found is not None:
            return found
        if not math.isfinite(loss):
            return NanLocation((_LOSS,), "the loss")
        backward = [each for each in seen if each[0][1] == "grad_output"]
        return _first(backward, _BACKWARD, -self._stage) or (self._last_bad_gradient() if gradients else None)

    def _before_blank_input(self, signals: Mapping[str, Array]) -> tuple[str, str] | None:
        """The place and the layer. Where amaxes are only sampled, the first blank one says nothing."""
        if "scale" not in signals or "amax" not in signals:
            return None
        amax = dict(zip(self._tensors, signals["amax"].tolist(), strict=False))
        sound: list[tuple[str, float]] = []
        for (layer, kind, part), value in amax.items():
            if kind == "input" and not math.isnan(amax.get((layer, "weight", part), math.nan)):  # it ran
                if math.isfinite(value):
                    sound.append((layer, value))
                elif not part.isdigit():  # no idle expert
                    return _source_of(layer, sound)
        return None

    def _last_bad_gradient(self) -> NanLocation | None:
        named = reversed(list(unwrapped(self._model).named_parameters()))
        sums = {clean(n): s for n, p in named if p.grad is not None and (s := _sum(p.grad)) is not None}
        for position, (name, finite) in enumerate(zip(sums, _finite(list(sums.values())), strict=True)):
            if not finite:
                order = (_GRADIENT, -self._stage, position)
                return NanLocation(order, f"the gradient of {name}", name.rpartition(".")[0] or None)
        return None

    def largest_weight(self, layer: str) -> float:
        """In this rank's shard of a layer. For flagged steps."""
        parameters = self._modules[layer].parameters() if layer in self._modules else ()
        parts = (part for parameter in parameters for part in plain_parts(parameter).values())
        peaks = (part.abs().max() for part in parts if part.numel() and part.element_size() > 1)
        return max((float(peak.float().nan_to_num(math.inf)) for peak in peaks), default=0.0)

    def end_step(self, *, nonfinite: bool) -> None:
        if nonfinite or self._wide:
            self._wide = _WIDE_STEPS if nonfinite else self._wide - 1
            self._watch(set(self._modules) if self._wide else self._ends)

    def close(self) -> None:
        self._undo.close()
        self._watch(set())
