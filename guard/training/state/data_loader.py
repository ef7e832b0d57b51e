"""The data position, and a loader's way back to an earlier one.

A position counts the batches drawn from the loader since the run began, over all epochs.
"""

import collections
import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import torch

from fp8guard.errors import GuardError
from fp8guard.training.callbacks import Callback, Step
from fp8guard.training.flags import Flags
from fp8guard.training.state import rng


@dataclass
class Mark:
    """Where the data stood between two steps."""

    position: int = 0
    epoch: int = 0  # of the last batch drawn
    exhausted: bool = False  # the loader has said that this epoch is over
    complete: bool = False  # this epoch has no batch left
    loader: Any = None  # its state, if it has begun and can be rewound
    generators: list[torch.Tensor] = field(default_factory=list)
    share: float = 0.0  # of this epoch that has been drawn, if the loader has a length


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _generators(loader: Any) -> list[torch.Generator]:
    """They shuffle the next epoch, and loading a loader's state leaves them elsewhere than they were."""
    owners = (loader, getattr(loader, "sampler", None))
    return [g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)]


def _sampler(loader: Any) -> Any:
    """The part of a loader that is told the epoch, if there is one."""
    batched = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    owners = (getattr(loader, "sampler", None), batched, getattr(loader, "dataset", None), loader)
    return next((owner for owner in owners if hasattr(owner, "set_epoch")), None)


class DataCursor(Callback):
    def __init__(self, *, keep_boundary: bool, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.loader: Any = None
        self.position = 0
        self.left_out: list[tuple[int, int]] = []  # ranges of positions
        self.drawn: list[int] = []  # by the step under way
        self.epoch = 0
        """The epoch that the user's loop is in, or begins next. A rollback does not turn it back."""
        self._keep_boundary = keep_boundary
        self.untrained = True
        """Whether no update has landed since the start or a load."""
        self._boundary: tuple[Mark, dict[str, Any]] | None = None
        self._iterator: Iterator[Any] | None = None
        self._drawing = 0  # the epoch being drawn from, which is earlier while a rollback is caught up
        self._exhausted = False
        self._starts: list[tuple[int, int | None]] = []  # of each epoch: position, and the sampler's epoch
        self._pending: Mark | None = None
        self._share_to_pass = 0.0  # of the next epoch that is opened
        self._first: Mark | None = None  # this loader's earliest
        self._told: int | None = None  # the sampler's epoch, as the user's loop set it

    def mark(self) -> Mark:
        if self._pending is not None:
            return self._pending
        mark = Mark(self.position, self._drawing, self._exhausted, self._exhausted)
        if self._iterator is not None or self._exhausted:
            with contextlib.suppress(TypeError):  # a loader over an iterable dataset may have no length
                drawn = self.position - self._starts[self._drawing][0]
                mark.complete |= isinstance(self.loader, Sized) and drawn == len(self.loader)
                mark.share = drawn / max(len(self.loader), 1)
            if _is_stateful(self.loader):
                try:
                    mark.loader = copy.deepcopy(self.loader.state_dict())
                except Exception as error:  # such as a wrapper around a loader that has no state
                    self._warn(f"the loader cannot be rewound ({type(error).__name__}: {error})")
                mark.generators = [generator.get_state() for generator in _generators(self.loader)]
        return mark

    @property
    def in_use(self) -> bool:
        return bool(self._starts)

    def can_rewind(self, mark: Mark) -> bool:
        if self._first is None:
            return mark.loader is not None  # resumed, and no batch drawn since
        if mark.loader is None:
            return self._first.loader is not None and mark.position == self._first.position
        return _is_stateful(self.loader) and mark.epoch >= self._first.epoch

    def rewind(self, mark: Mark) -> None:
        """It takes effect when the next batch is drawn."""
        self._pending, self.position, self._boundary = mark, mark.position, None
        self.drawn = []

    @contextlib.contextmanager
    def taken_back(self) -> Iterator[None]:
        """As before the draws of the step under way. A loop may also break off after drawing a batch."""
        now, pending = rng.full_state(), self._pending
        if self._boundary is not None and self.drawn:
            self._pending, then = self._boundary
            rng.restore(then)
        try:
            yield
        finally:
            self._pending = pending
            rng.restore(now)

    def leave_out(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.left_out = merged([*self.left_out, *ranges])

    def post_launch(self, flags: Flags) -> None:
        self.drawn, self._boundary = [], None

    def post_update(self, step: Step) -> None:
        if not step.late:
            self.drawn, self._boundary = [], None
        self.untrained &= not step.updated

    def begin_epoch(self, loader: Any, *, tell_sampler: bool) -> None:
        if self._pending is None and self._iterator is not None:  # the last pass was broken off
            self.epoch, self._iterator, self._exhausted = self.epoch + 1, None, True
        if loader is not self.loader:
            if self._first is not None:  # the old loader's state means nothing to this one
                self._pending = self._iterator = None
            self.loader, self._first = loader, None
        if (sampler := _sampler(loader)) is not None and tell_sampler:
            sampler.set_epoch(self.epoch)
        self._told = getattr(sampler, "epoch", None)

    def draw(self) -> Any:
        """The next batch that is not left out. Raises StopIteration at the end of the user's epoch."""
        if (self._keep_boundary or self.untrained) and not self.drawn:
            self._boundary = self.mark(), rng.full_state()
        if self._pending is not None:
            self._go_back(self._pending)
        while True:
            if self._iterator is None:
                self._open()
            assert self._iterator is not None
            following = self._starts[self._drawing + 1 :][:1]
            try:
                if following and self.position >= following[0][0]:
                    raise StopIteration  # as far as this epoch went the first time
                batch = next(self._iterator)
            except StopIteration:
                self._iterator, self._exhausted = None, True
                if self._drawing < self.epoch:
                    continue
                self.epoch += 1
                raise
            self.position += 1
            if not any(start < self.position <= end for start, end in self.left_out):
                self.drawn.append(self.position - 1)
                return batch

    def _open(self) -> None:
        self._drawing, self._exhausted = self._drawing + self._exhausted, False
        share, self._share_to_pass = self._share_to_pass, 0.0
        passed = round(share * len(self.loader)) if share else 0
        if self._drawing >= len(self._starts):
            self._starts.append((self.position - passed, self._told))
        self._iterate()
        assert self._iterator is not None
        collections.deque(itertools.islice(self._iterator, passed), maxlen=0)
        self._first = self._first or self.mark()

    def _iterate(self) -> None:
        if (told := self._starts[self._drawing][1]) is not None and (sampler := _sampler(self.loader)):
            sampler.set_epoch(told)
        self._iterator = iter(self.loader)

    def _go_back(self, mark: Mark) -> None:
        self._pending, self._iterator = None, None
        # A mark from before the first batch has no state, and its generators have yet to seed an iterator.
        unbegun = mark.loader is None
        if unbegun and self._first is not None:
            mark = self._first
        if mark.loader is None or not _is_stateful(self.loader):
            if mark.position and not mark.complete and not self._share_to_pass:
                self._warn(
                    f"the loader's position in epoch {mark.epoch} cannot be restored, so it begins where it "
                    "stands. A StatefulDataLoader on the same number of ranks continues exactly"
                )
            del self._starts[self.epoch :]
            self._drawing, self._exhausted = self.epoch, False
            return
        self._drawing, self._exhausted = mark.epoch, mark.exhausted
        generators = rng.full_state()
        try:
            self.loader.load_state_dict(copy.deepcopy(mark.loader))
            self._iterate()
        except Exception as error:
            self._pending = mark
            raise GuardError(
                f"The loader cannot return to its saved position ({type(error).__name__}: {error}). "
                "Build it as it was built then, with the same dataset and num_workers."
            ) from error
        if not unbegun:
            rng.restore(generators)
        for generator, state in zip(_generators(self.loader), mark.generators, strict=False):
            generator.set_state(state)
        if mark.exhausted:
            self._iterator = None
        self._first = self._first or dataclasses.replace(mark, epoch=0)

    def state_dict(self) -> dict[str, Any]:
        mark = self.mark()
        return {"mark": vars(mark), "left_out": self.left_out, "starts": self._starts[: mark.epoch + 1]}

    def load_state_dict(self, state: Mapping[str, Any], *, same_ranks: bool) -> None:
        mark = Mark(**state["mark"])
        self.left_out = [(start, end) for start, end in state["left_out"]]
        self._starts = [(position, told) for position, told in state["starts"]]
        if not same_ranks:  # each rank now has other batches, so the old positions name nothing
            mark.loader, self.left_out = None, []
        # A distributed sampler deals out one order, so the same share of the batches is the same data.
        self._share_to_pass = 0.0 if same_ranks or mark.complete else mark.share
        self.epoch, self._first, self.untrained = mark.epoch + mark.complete, None, True
        self.rewind(mark)


def merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        elif start < end:
            found.append((start, end))
    return found


class Batches(Iterator[Any]):
    """One pass over a loader, or passes until `epochs` are done. Iterating again starts another."""

    def __init__(
        self, cursor: DataCursor, loader: Any, epochs: int | None, check: Callable[[], None]
    ) -> None:
        self._cursor, self._loader, self._epochs, self._check = cursor, loader, epochs, check
        self._begun = self._ended = False

    def __iter__(self) -> "Batches":
        self._ended = False
        return self

    def __next__(self) -> Any:
        self._check()
        cursor = self._cursor
        while not self._ended:
            if not self._begun:
                if self._epochs is not None and cursor.epoch >= self._epochs:
                    break
                cursor.begin_epoch(self._loader, tell_sampler=self._epochs is not None)
                self._begun = True
            try:
                return cursor.draw()
            except StopIteration:
                self._begun, self._ended = False, self._epochs is None
        raise StopIteration
