"""Read every delayed-scaling amax, with the scale it was cast with, just before TE replaces both.

The patch is shared by all guards in the process, and lasts until the last one closes.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from fp8guard.hooks.samples import table
from fp8guard.hooks.te import private

# Updates kept one by one for a rerun. Beyond this they are folded into their extremes.
_MOST_UPDATES = 256
ROWS = 4
PEAK, HIGHEST, LOWEST, LAST = range(ROWS)


@dataclass
class Updates:
    """One buffer's amaxes and scales at each update of a step."""

    amaxes: list[torch.Tensor] = field(default_factory=list)
    scales: list[torch.Tensor] = field(default_factory=list)

    @property
    def garbled(self) -> bool:
        """A change of history length has put backward histories in the forward buffer."""
        return self.amaxes[-1].shape != self.scales[-1].shape

    def add(self, buffer: private.Buffer) -> None:
        if len(self.amaxes) >= _MOST_UPDATES and not self.garbled:
            self.amaxes, self.scales = (list(rows) for rows in self.extremes())
        self.amaxes.append(torch.cat(buffer.amaxes))
        self.scales.append(torch.cat(buffer.scales))

    def extremes(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Amaxes and scales in the rows PEAK (amax), HIGHEST and LOWEST (amax x scale) and LAST."""
        # Modules register at their first forward, so a buffer can grow within a step.
        amax, scale = table(self.amaxes, 0), table(self.scales, 0)
        used, product = amax != 0, amax * scale
        order = torch.arange(1, len(amax) + 1, device=amax.device)[:, None]
        lowest = product.masked_fill(~used, torch.inf).argmin(0)
        rows = torch.stack([amax.argmax(0), product.argmax(0), lowest, (used * order).argmax(0)])
        return amax.gather(0, rows), scale.gather(0, rows)


class Listener:
    """One model's view of the updates."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.updates: dict[str, Updates] = {}
        self._trained = self._evaluated = self._in_train_mode = False
        self._read_train_mode: bool | None = None  # the mode of the forward passes in `updates`

    def note_pass(self, *, training: bool, train_mode: bool) -> None:
        self._trained |= training
        self._evaluated |= not training
        self._in_train_mode |= training and train_mode

    def begin_pass(self) -> None:
        self._trained = self._evaluated = self._in_train_mode = False

    def take(self) -> dict[str, Updates]:
        updates, self.updates, self._read_train_mode = self.updates, {}, None
        return updates

    def read(self, buffers: dict[str, private.Buffer], *, forward: bool) -> None:
        if forward and self._evaluated and not self._trained:
            return  # `no_grad` inside the autocast: TE updates its scales, but this was no training pass
        if forward and self._trained:
            # A model may train in eval mode. Beside a pass in train mode, though, one in eval mode is an
            # evaluation without `no_grad`.
            if self._read_train_mode and not self._in_train_mode:
                return
            if self._read_train_mode is False and self._in_train_mode:
                self.updates = {key: kept for key, kept in self.updates.items() if key not in buffers}
            self._read_train_mode = self._in_train_mode
        for key, buffer in buffers.items():
            updates = self.updates.setdefault(key, Updates())
            updates.add(buffer)
            if updates.garbled:
                self._warn(
                    "amax_history_len has changed, and Transformer Engine now pairs its scales with the "
                    "wrong histories. Change it only when the model is built"
                )


class Tap:
    def __init__(self) -> None:
        self._listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._undo: Callable[[], None] | None = None
        self.evaluated = False  # an evaluation's amax is waiting in the buffers
        self._held: list[tuple[list[torch.Tensor], torch.Tensor]] = []
        self._rerun: tuple[Listener, dict[str, list[torch.Tensor]]] | None = None

    def listen(self, listener: Listener) -> None:
        self._listeners.add(listener)
        if self._undo is None:
            self._undo = private.intercept(self._on_enter, self._on_update)

    def leave(self, listener: Listener) -> None:
        self._listeners.discard(listener)
        if self._undo is not None and not self._listeners:
            self.release()
            self._undo()
            self._undo, self.evaluated = None, False

    def _on_enter(self) -> None:
        for listener in self._listeners:
            listener.begin_pass()
        if not torch.is_grad_enabled() and not private.in_checkpoint():
            self.evaluated = True
        elif self.evaluated:
            self._hold()

    def _hold(self) -> None:
        # TE adds an evaluation's amax to the next training pass's. Set it aside so that we read the
        # training value alone; `release` puts it back before TE looks, so training is unchanged.
        self.evaluated = False
        for buffer in private.buffers(forward=True).values():
            self._held.append((list(buffer.amaxes), torch.cat(buffer.amaxes)))
            torch._foreach_zero_(buffer.amaxes)

    def release(self) -> None:
        for rows, held in self._held:
            torch._foreach_maximum_(rows, held.split([len(row) for row in rows]))
        self._held = []

    def _on_update(self, forward: bool, update: Callable[[], None]) -> None:
        buffers = private.buffers(forward)
        if self._rerun is not None:
            listener, scales = self._rerun
            listener.read(buffers, forward=forward)
            for key, buffer in buffers.items():
                _advance(buffer, scales.get(key, []))
            return
        for listener in self._listeners:
            listener.read(buffers, forward=forward)
        if forward:
            self.release()
            self.evaluated = False
        update()

    @contextlib.contextmanager
    def rerun(self, listener: Listener, used: dict[str, Updates]) -> Iterator[None]:
        """Step through the scales in `used` in place of TE's updates, then put everything back.

        No history is rolled and no amax is reduced meanwhile, so ranks need not agree on precision.
        """
        self.release()
        evaluated, self.evaluated = self.evaluated, False
        buffers = private.buffers()
        live = [tensor for buffer in buffers.values() for tensor in (*buffer.amaxes, *buffer.scales)]
        saved = [tensor.clone() for tensor in live]
        scales = {key: list(updates.scales) for key, updates in used.items()}
        for key, buffer in buffers.items():
            _advance(buffer, scales.get(key, []))
        self._rerun = listener, scales
        try:
            yield
        finally:
            self._rerun, self._held, self.evaluated = None, [], evaluated
            for buffer in private.buffers().values():  # includes modules that first ran just now
                torch._foreach_zero_(buffer.amaxes)
            if live:
                torch._foreach_copy_(live, saved)


def _advance(buffer: private.Buffer, scales: list[torch.Tensor]) -> None:
    torch._foreach_zero_(buffer.amaxes)
    if scales:
        recorded, start = scales.pop(0), 0
        for scale in buffer.scales:
            if start + len(scale) <= len(recorded):
                scale.copy_(recorded[start : start + len(scale)])
            start += len(scale)


TAP = Tap()
