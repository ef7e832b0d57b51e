"""What a layer's patched forward knows about it, and the patches that all guards share.

Hooks will not do: a compiled graph ignores those added after it was traced, and one that differs from
layer to layer gives each compiled block a graph of its own. A patch is the same for all layers of a class
and at all times, and the compiler sees only one flag a layer. It adds nothing to a graph: a compiled layer
is sampled when the guard repeats its call eagerly.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import REPEATING, Tracing, compiled_functions, forget_graphs
from fp8guard.hooks.scaling import Scaling

_ATTRIBUTE = "_fp8guard"
INPUT, WEIGHT, GRAD_OUTPUT = range(3)
Look = Callable[[int, torch.Tensor, torch.Tensor | None], None]
"""Takes the kind of an operand, the operand, and the ends of its groups of rows if it has any."""


@dataclass(frozen=True)
class Site:
    """A function of a class or a Python module, and what makes its replacement from it."""

    owner: Any
    name: str
    wrap: Callable[[Any], Any]


@dataclass(frozen=True)
class Family:
    """How one kind of layer casts, and where it is patched."""

    recipe: str
    scalings: tuple[Scaling | None, ...]  # of the input, the weight and the gradient
    sites: tuple[Site, ...]
    cannot_switch: Callable[[Any], str | None] = lambda _: None
    several_weights: bool = False


class Calls:
    """Whether any of one model's layers has run a training pass eagerly."""

    seen = False


class CastSampler:
    """What a patch knows about one layer."""

    def __init__(self, scalings: tuple[Scaling | None, ...], calls: Calls) -> None:
        self.scalings, self.calls = scalings, calls
        self.switched = self.captured = False
        self.ran_eagerly = self.in_older_graph = False
        self.refusal: str | None = None  # why a pass has shown that the layer cannot be switched
        self.look: Look | None = None  # set while the layer is sampled
        self.gathered: torch.Tensor | None = None  # its whole weight, where FSDP keeps only a quantized one

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model, such as an EMA, is neither watched nor switched


def plain_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if torch.is_autocast_enabled(input.device.type):
        return F.linear(input, weight, bias)
    # In FP8 a layer accepts BF16 inputs with FP32 weights, and returns the input's type.
    return F.linear(input, weight.to(input.dtype), None if bias is None else bias.to(input.dtype))


def watched(
    probe: CastSampler | None,
    input: torch.Tensor,
    weight: torch.Tensor | None,
    output: torch.Tensor,
    ends: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sample one GEMM, and return the output to go on with. A grouped one has the `ends` of its groups."""
    if torch.compiler.is_compiling():
        note_tracing()
    elif probe is not None and (REPEATING.sampled if REPEATING.active else torch.is_grad_enabled()):
        if not REPEATING.active:
            probe.calls.seen = probe.ran_eagerly = True
        if capturing():
            probe.captured = True
        elif (look := probe.look) is not None and not probe.switched:
            look(INPUT, input, ends)
            if weight is not None:
                look(WEIGHT, weight, None)
            if output.requires_grad:
                output.register_hook(lambda grad: look(GRAD_OUTPUT, grad, ends))
    return output


def _replace(site: Site) -> Callable[[], None]:
    """Returns the undo. A layer of a patched class finds None for a probe, unless it has its own."""
    owner, name = site.owner, site.name
    before = vars(owner)[name]
    ours = functools.update_wrapper(site.wrap(before), before)
    setattr(owner, name, ours)
    if is_class := isinstance(owner, type):
        setattr(owner, _ATTRIBUTE, None)

    def undo() -> None:
        if vars(owner)[name] is ours:  # a patch that someone else has wrapped since stays, and idles
            setattr(owner, name, before)
            if is_class:
                delattr(owner, _ATTRIBUTE)

    return undo


class Patch:
    """Shared by all guards in the process, and in place until the last one closes."""

    def __init__(self) -> None:
        self.tracing = Tracing()
        self.probes: dict[Any, CastSampler] = {}
        self.predated = False
        """Graphs from before the patches may be in use. They serve until a layer is switched."""
        self._users = 0
        self._undo: dict[tuple[Any, str], Callable[[], None]] = {}

    def attach(self, probes: dict[Any, CastSampler], sites: Iterable[Site]) -> None:
        self._users += 1
        if new := {
            (site.owner, site.name): site for site in sites if (site.owner, site.name) not in self._undo
        }:
            self._undo |= {key: _replace(site) for key, site in new.items()}
            self.predated = bool(compiled_functions())
        self.probes = self.probes | probes
        for module, probe in probes.items():
            vars(module)[_ATTRIBUTE] = probe

    def reach_graphs(self) -> None:
        if self.predated:
            forget_graphs()
            self.predated = False

    def detach(self, probes: dict[Any, CastSampler]) -> None:
        for module, probe in probes.items():
            if vars(module).get(_ATTRIBUTE) is probe:
                del vars(module)[_ATTRIBUTE]
        self.probes = {
            module: probe for module, probe in self.probes.items() if probes.get(module) is not probe
        }
        self._users -= 1
        if not self._users:
            while self._undo:
                self._undo.popitem()[1]()
            if self.tracing.happened:
                forget_graphs()
            self.tracing.happened = self.predated = False


PATCH = Patch()
note_tracing = PATCH.tracing.note
