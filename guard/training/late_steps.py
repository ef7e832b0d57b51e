"""Begin a step, and judge it at once or while the next one runs.

A step that is judged late is measured and its update is queued. It goes through the other stages when it is
settled, which the next step does first of all.
"""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fp8guard.rules.catalog import ACTIONS
from fp8guard.rules.intervention import Intervention
from fp8guard.training.actions.planner import Late
from fp8guard.training.callbacks import Callback, LossClosure, Step
from fp8guard.training.checkpoint.restore_points import RestorePoints
from fp8guard.training.decision import Decision, LateDecision, resolve
from fp8guard.training.flags import Flag, Flags
from fp8guard.training.measure.collector import Measurement
from fp8guard.training.progress import Progress
from fp8guard.training.state.data_loader import DataCursor
from fp8guard.training.step import OpenStep, StepRunner
from fp8guard.training.update_queue import QueuedStep, UpdateQueue
from fp8guard.training.waiting import Waiting

# Once the next step's passes have begun, these wait for its end.
_CHANGES = frozenset(ACTIONS) - {"alert", "skip"}


@dataclass
class LateStep:
    """A step whose update comes before it is judged."""

    decision: Decision
    queued: QueuedStep
    flags: Flags
    batches: tuple[int, ...]
    seconds: float  # that the guard has taken so far
    thread: int = field(default_factory=threading.get_ident)
    autograd_nodes: int = 0  # when its update was over


@dataclass(kw_only=True, eq=False)
class LateSteps:
    runner: StepRunner
    progress: Progress
    cursor: DataCursor
    callbacks: Callback
    waiting: Waiting
    queue: UpdateQueue
    restore_points: RestorePoints
    _open: LateStep | None = None
    _settled: Step | None = None  # the last one
    _read: set[int] = field(default_factory=set)  # steps whose decision was read since the last began

    def begin(self, loss: Any, grad_norm: Any, replay: LossClosure | None) -> OpenStep | LateStep:
        """Collective. A `LateStep` goes on with `queue.updating`, and then with `launched`."""
        runner = self.runner
        runner.update.require_control()
        self.settle_without_changes()
        started = time.perf_counter()
        measurement, flags = runner.measure(loss, grad_norm, replay)
        number, owed, batches = self.progress.step, bool(runner.planner.postponed), tuple(self.cursor.drawn)
        waits, flags = self.waiting.decide(
            number, flags, self.callbacks, owed=owed, read=number - 1 in self._read
        )
        self._read.clear()
        if not waits:
            return self._send(runner.collector.timed(measurement), flags, batches, started)
        before = time.perf_counter()
        measurement.transfer.run()
        started += time.perf_counter() - before  # on a GPU, that is mostly the backward pass finishing
        return runner.decide(runner.collector.timed(measurement), flags, batches, started, replay=replay)

    def _send(
        self, measurement: Measurement, flags: Flags, batches: tuple[int, ...], started: float
    ) -> LateStep:
        number, device = self.progress.step, self.waiting.device
        assert device is not None
        flags = {**flags, **self.callbacks.flags(), Flag.SNAPSHOT_DUE: self.restore_points.due_next}
        queued = self.queue.send(number, measurement, flags, device)
        decision = LateDecision(number, lambda: self._on_read(queued))
        return LateStep(decision, queued, flags, batches, time.perf_counter() - started)

    def launched(self, late: LateStep) -> None:
        """Its update is queued, and the next passes will follow."""
        started = time.perf_counter()
        self.callbacks.post_launch(late.flags)
        late.autograd_nodes = torch._C._autograd._get_sequence_nr()
        late.seconds += time.perf_counter() - started
        self._open, self.progress.unjudged, self.runner.intact = late, 1, True

    def settle(self, postpones: Collection[str] = ()) -> Step | None:
        """Collective. Judge the step that is open, if there is one."""
        if (late := self._open) is None:
            return None
        runner, queued = self.runner, late.queued
        limits, started = Late(queued.wait(), postpones), time.perf_counter() - late.seconds
        self._open, self.progress.unjudged, runner.intact = None, 0, False
        decided = runner.decide(queued.measurement, queued.sent, late.batches, started, late=limits)
        self._settled, decision = runner.finish(decided)
        resolve(late.decision, decision)
        return self._settled

    def settle_without_changes(self) -> None:
        """Collective. Whatever the step asks for is left to the next one."""
        self.settle(_CHANGES)

    def owed_stop(self) -> Step | None:
        """No step follows. Returns the last one with the `stop` that it has left to the next, if any."""
        stop = next((each for each in self.runner.planner.postponed if each.actions == ("stop",)), None)
        if stop is None or self._settled is None:
            return None
        done = self.runner.executor.by_hand(Intervention(stop, "stop", applied=True))
        return replace(self._settled, plan=[done])

    def settle_alone(self) -> None:
        """For a caller that the other ranks may not follow, or that may come between two passes.

        A `stop` is left to the next step or to `close`, which can raise it.
        """
        late = self._open
        if late is None or not self.queue.alone or late.thread != threading.get_ident():
            return
        # A graph's replay makes no autograd nodes.
        idle = late.autograd_nodes == torch._C._autograd._get_sequence_nr()
        self.settle(
            {"stop"} if idle and not (self.runner.update.is_graphed or self.cursor.drawn) else _CHANGES
        )

    def preview(self) -> Decision | None:
        """Of the step that is open, if there is one."""
        return None if self._open is None else self.queue.preview(self._open.queued)

    def _on_read(self, queued: QueuedStep) -> Decision:
        self._read.add(queued.step)
        if self._open is not None and self._open.queued is queued:
            self.settle_alone()
        return self.queue.preview(queued)

    def watched(self, decision: Decision) -> Decision:
        """A decision that has been made, such that the guard notices when it is read."""
        if self.queue.alone or self.waiting.reason is not None:
            return decision
        read = self._read  # and not `self`, through which a decision that is kept would keep the model

        def on_read() -> Decision:
            read.add(decision.step)
            return decision

        return LateDecision(decision.step, on_read)
