"""All of a model's FP8 layers behind one object, whichever libraries they come from."""

import collections
import contextlib
import importlib
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np
import torch

from fp8guard.hooks.capture import CAPTURED, GraphedModules
from fp8guard.hooks.custom import adapter as custom
from fp8guard.hooks.protocol import Adapter, Array, Numerics, TensorId, attention_among
from fp8guard.hooks.rotation import IN_TURN, IN_TURN_WITH_AMAX, SUSPECTS, Rotation
from fp8guard.hooks.transfer import Transfer

# The library's module, and ours for it, which has `adapter(model, warn)`.
_ADAPTERS = {
    "transformer_engine.pytorch": "fp8guard.hooks.te.adapter",
    "torchao.float8.float8_linear": "fp8guard.hooks.torchao.adapter",
}
# An amax this many times its last value earns a look at the elements.
_JUMP = 8
# By the format's bits: a share of zeroed values that healthy inputs seldom reach.
_UNDERFLOW = {8: 0.05, 4: 0.75}
# After one silent step all layers are listened to, so a second means that none of them runs in Python.
_SILENT_STEPS = 2


def _adapters(model: torch.nn.Module, warn: Callable[[str], None]) -> list[Adapter]:
    found: list[Adapter] = []
    with contextlib.ExitStack() as undo:
        for library, ours in _ADAPTERS.items():
            if library in sys.modules and (adapter := importlib.import_module(ours).adapter(model, warn)):
                found.append(adapter)
                undo.callback(adapter.close)
        taken = {layer for adapter in found for layer, _, _ in adapter.tensors}
        found += filter(None, [custom.adapter(model, warn, taken)])
        undo.pop_all()
    return found


class Fp8Layers:
    def __init__(
        self, model: torch.nn.Module, warn: Callable[[str], None], graphs: GraphedModules | None = None
    ) -> None:
        self._adapters = _adapters(model, warn)
        self._owner = {layer: adapter for adapter in self._adapters for layer, _, _ in adapter.tensors}
        self._starts = [0, *itertools.accumulate(len(adapter.tensors) for adapter in self._adapters)]
        self.tensors: list[TensorId] = [tensor for adapter in self._adapters for tensor in adapter.tensors]
        self.last_amax: Array = np.full(len(self.tensors), np.nan, np.float32)
        self.rotation = Rotation(self.tensors)
        self._list_layers()
        self.attention = attention_among(self.tensors)
        self._tensors_of: dict[str, list[int]] = {}
        for index, (layer, _, _) in enumerate(self.tensors):
            self._tensors_of.setdefault(layer, []).append(index)
        self._chosen: set[int] = set()
        self.listened: set[str] = set()
        self._jumped: list[int] = []
        self._underflowing: set[int] = set()  # inputs, at their last sample
        self._switched: set[str] = set()
        self._returned: list[str] = []
        self._silent_steps = 0
        self.ran_in_fp8 = self.only_in_graphs = False  # on the last step
        self.restores = 0
        self.graphs = graphs or GraphedModules(model)
        self.plan()
        for why, count in collections.Counter(map(self.cannot_switch, self.layers)).items():
            if why is not None:
                warn(f"`bf16` cannot switch {count} of {len(self.layers)} layers, and will escalate: {why}")

    def _list_layers(self) -> None:
        self.unused = {layer for adapter in self._adapters for layer in adapter.unused}
        self.layers = [layer for layer in self._owner if layer not in self.unused]
        self.rotation.leave_out(self.unused)

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return tuple(self._adapters)

    @property
    def attention_in_fp8(self) -> set[str]:
        return self.attention - self.unused - self._switched

    @property
    def sampled(self) -> set[str]:
        return {self.tensors[index][0] for index in self._chosen}

    def plan(
        self,
        tensors: Iterable[int] = (),
        layers: Iterable[str] = (),
        *,
        turn: bool = True,
        sweep: bool = False,
        listen_to_all: bool = False,
    ) -> None:
        """Choose the next step's samples: these `layers`, the likeliest of these `tensors`, those in turn.

        A `sweep` goes through all the others too, in as many steps as that takes.
        """
        if sweep:
            self.rotation.sweep()
        # What sent a layer to BF16 may still be there, and must not wait for the layer's turn.
        likeliest, self._returned = itertools.chain(tensors, self._jumped, self._whole(self._returned)), []
        self._choose(self.rotation.next(likeliest, turn=turn).union(self._whole(layers)), listen_to_all)
        self._jumped = []

    def also_sample(self, layers: Iterable[str]) -> None:
        """After `plan`."""
        self._choose(self._chosen.union(self._whole(layers)), self.listened == set(self.layers))

    def suspects(self, tensors: Iterable[int]) -> set[str]:
        """The layers of these tensors, and those that have just jumped or returned to FP8."""
        return {self.tensors[index][0] for index in (*tensors, *self._jumped)}.union(self._returned)

    def begin_at(self, share: float) -> None:
        """Before the first step: begin the rotation this share of the way round."""
        self.rotation.start, self.rotation.position = share, 0
        self.plan()

    def continue_from(self, position: int, sampled: Iterable[str]) -> None:
        """Take up a saved run's rotation, so that its sampled signals repeat."""
        self.rotation.position = position
        self._choose(set(self._whole(sampled)))

    def _whole(self, layers: Iterable[str]) -> list[int]:
        return [index for layer in layers for index in self._tensors_of.get(layer, ())]

    def _choose(self, tensors: set[int], listen_to_all: bool = False) -> None:
        self._chosen = tensors
        # A step without samples still has to tell whether the layers run, and in what precision.
        named = {self.tensors[index][0] for index in tensors or self.rotation.upcoming}
        self.listened = set(self.layers) if listen_to_all else named
        self._sample(self.listened, tensors)

    def _sample(self, layers: Collection[str], tensors: Collection[int]) -> None:
        # After a leap the first sample is weighed too, or one more spoilt update would land.
        weighed = self._underflowing.union(at for at in self._jumped if self.tensors[at][1] == "input")
        for adapter, (start, end) in zip(self._adapters, itertools.pairwise(self._starts), strict=True):
            own = [layer for layer in layers if self._owner.get(layer) is adapter]
            chosen = {index - start for index in tensors if start <= index < end}
            adapter.sample(own, chosen, {index for index in chosen if index + start in weighed})

    def collect(self, transfer: Transfer) -> None:
        for adapter in self._adapters:
            adapter.collect(transfer)

    def signals_on_device(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        found = [adapter.signals_on_device(names) for adapter in self._adapters]
        if len(found) == 1:
            return found[0]
        joined: dict[str, torch.Tensor] = {}
        for start, part in zip(self._starts, found, strict=False):
            for name, values in part.items():
                if name not in joined:
                    joined[name] = values.new_full((len(self.tensors),), np.nan)
                joined[name][start : start + len(values)] = values
        return joined

    def decode(self, transfer: Transfer) -> Numerics:
        found = [adapter.decode(transfer) for adapter in self._adapters]
        if sum(len(adapter.unused) for adapter in self._adapters) != len(self.unused):
            self._list_layers()
        if len(found) == 1:
            return found[0]
        joined = Numerics(
            fp8_layers=sum(part.fp8_layers for part in found),
            hooks_fired=any(part.hooks_fired for part in found),
            layers_bypassed=any(part.layers_bypassed for part in found),
            only_in_graphs=any(part.only_in_graphs for part in found),
            recomputed_outside_fp8=any(part.recomputed_outside_fp8 for part in found),
            scales_frozen=any(part.scales_frozen for part in found),
            recipe=", ".join(part.recipe for part in found if part.recipe),
        )
        for start, part in zip(self._starts, found, strict=False):
            joined.shared_scales.update(part.shared_scales)
            joined.idle_amax.update({start + index: amax for index, amax in part.idle_amax.items()})
            for name, values in part.signals.items():
                whole = joined.signals.setdefault(name, np.full(len(self.tensors), np.nan, np.float32))
                whole[start : start + len(values)] = values
        return joined

    def remember(self, numerics: Numerics) -> None:
        """Keep each tensor's latest usable amax, and note the sharpest rises."""
        every_amax = "scale" in numerics.signals and len(self._adapters) == 1
        self.rotation.in_turn = IN_TURN_WITH_AMAX if every_amax else IN_TURN
        self.ran_in_fp8, self.only_in_graphs = bool(numerics.fp8_layers), numerics.only_in_graphs
        self._silent_steps = 0 if numerics.hooks_fired else self._silent_steps + 1
        if (amax := numerics.signals.get("amax")) is not None:
            with np.errstate(all="ignore"):
                rise = amax / self.last_amax
            if (jumped := (rise > _JUMP).nonzero()[0]).size:
                self._jumped += jumped[np.argsort(-rise[jumped])][: 3 * SUSPECTS].tolist()
            np.copyto(self.last_amax, amax, where=(amax > 0) & (amax < np.inf))
        self._note_underflow(numerics.signals)
        for index, value in numerics.idle_amax.items():
            if 0 < value < np.inf:
                self.last_amax[index] = value

    def _note_underflow(self, signals: Mapping[str, Array]) -> None:
        """What it does to the output takes more kernels, so that is measured from the next sample on."""
        if (lost := signals.get("underflow_fraction")) is None:
            return
        for index in np.flatnonzero(lost >= 0).tolist():
            much = lost[index] > _UNDERFLOW[int(signals["format_bits"][index])]
            if not much or self.tensors[index][1] != "input":
                self._underflowing.discard(index)
            elif index not in self._underflowing:
                self._underflowing.add(index)
                self._jumped.append(index)

    def can_rescale(self, tensor: int) -> bool:
        adapter = self._owner[self.tensors[tensor][0]]
        return adapter.can_rescale(tensor - self._starts[self._adapters.index(adapter)])

    def rescale(self, amax: Mapping[int, float]) -> None:
        for adapter, (start, end) in zip(self._adapters, itertools.pairwise(self._starts), strict=True):
            adapter.rescale({index - start: value for index, value in amax.items() if start <= index < end})

    def cannot_switch(self, layer: str, kinds: Collection[str] = ()) -> str | None:
        """Why leaving FP8 would not change this layer, or these kinds of its tensors. Else None."""
        if layer not in self._owner:
            return None
        if self.graphs.hold(layer):
            return CAPTURED
        if self._silent_steps >= _SILENT_STEPS:
            return "the hooks have seen no training pass, so a switch would not reach it either"
        return self._owner[layer].cannot_switch(layer, kinds)

    def set_precision(self, layer: str, *, fp8: bool) -> None:
        """A layer that another rank holds is passed over."""
        if layer in self._owner:
            self._owner[layer].set_precision(layer, fp8=fp8)
            (self._switched.discard if fp8 else self._switched.add)(layer)
            if fp8:
                self._returned.append(layer)

    def safer_recipes(self, layer: str) -> dict[str, str | None]:
        """Those that one of this rank's layers could move to, best first, and why it cannot. Else None."""
        fixed = self.cannot_switch(layer)
        return {name: fixed or why for name, why in self._owner[layer].safer_recipes(layer).items()}

    def set_recipe(self, layer: str, recipe: str | None) -> None:
        """None is the layer's own. A layer that another rank holds is passed over."""
        if layer in self._owner:
            self._owner[layer].set_recipe(layer, recipe)
            if recipe is None:
                self._returned.append(layer)

    @property
    def all_switched(self) -> bool:
        return self._switched.issuperset(self.layers)

    @contextlib.contextmanager
    def outside_fp8(self, layers: Iterable[str]) -> Iterator[None]:
        left_alone = self._switched | self.unused
        borrowed = [layer for layer in layers if layer not in left_alone and not self.cannot_switch(layer)]
        for layer in borrowed:
            self.set_precision(layer, fp8=False)
        try:
            yield
        finally:
            returned = list(self._returned)
            for layer in borrowed:
                self.set_precision(layer, fp8=True)
            self._returned = returned

    def state(self) -> dict[str, torch.Tensor]:
        return {name: tensor for adapter in self._adapters for name, tensor in adapter.state().items()}

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        for adapter in self._adapters:
            adapter.restore(state)
        self.restores += 1
        self.collect(Transfer())  # what was seen so far describes a state that is gone

    def refresh_weights(self) -> None:
        """After a write to weights or scales. It only casts, so it is safe before a pending backward pass."""
        for adapter in self._adapters:
            adapter.refresh_weights()

    @contextlib.contextmanager
    def sampling(self, layers: Collection[str]) -> Iterator[None]:
        """Passes inside sample these layers, in place of the step's."""
        try:
            self._sample(layers, set(self._whole(layers)))
            yield
        finally:
            self._sample(self.listened, self._chosen)

    @contextlib.contextmanager
    def rerun(self, *, as_used: bool, sample: Collection[str] = ()) -> Iterator[None]:
        """Extra passes inside leave no trace; `collect` and `decode` inside report on them alone."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.sampling(sample))
            for adapter in self._adapters:
                stack.enter_context(adapter.rerun(as_used=as_used))
            yield

    def close(self) -> None:
        for adapter in self._adapters:
            adapter.close()
