"""The trainer's side of a run directory."""

import copy
import os
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fp8guard.errors import GuardError
from fp8guard.record import precision
from fp8guard.record.backlog import MAX_RUN_SIGNALS
from fp8guard.record.ending import status_after, uncaught_error
from fp8guard.record.state import loss_threshold
from fp8guard.record.store import Limits
from fp8guard.record.table import Array, TensorName
from fp8guard.record.totals import Totals
from fp8guard.record.writer import Writer

_MAX_PRECISION_LINES = 1000
_LONGEST_ERROR = 300


class Recorder:
    """Writes one run directory, or appends to the one that is there.

    Only construction raises (GuardError). Later, trouble with the disk costs one call of `warn`, which may
    come from another thread, and recording goes on when it can. No later call touches the disk itself, or
    waits for it without a limit.

    Args:
        info: What does not change while this process runs, such as `world_size` and `ranks`.
        tensors: The `(layer, tensor, part)` that each position in a tensor signal stands for.
        lead: False on a rank that holds layers which no lower rank holds. It records tensor signals only.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        *,
        info: Mapping[str, Any],
        tensors: Sequence[TensorName],
        rank: int = 0,
        lead: bool = True,
        warn: Callable[[str], None],
        limits: Limits | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.path = Path(run_dir).absolute()
        # There may be many other ranks, each with a small part of the model.
        limits = limits or (Limits() if lead else Limits(tier_bytes=Limits.tier_bytes // 4))
        names = [(str(layer), str(tensor), str(part)) for layer, tensor, part in tensors]
        try:
            self._writer = Writer(
                self.path,
                info=info,
                tensors=names,
                rank=rank,
                lead=lead,
                limits=limits,
                clock=clock,
                warn=warn,
            )
        except (FileExistsError, NotADirectoryError) as error:
            raise GuardError(
                f"cannot use {run_dir} as run_dir: {error.filename} is not a directory. Choose another path."
            ) from error
        except OSError as error:
            raise GuardError(
                f"cannot write to run_dir {run_dir}: {error}. Choose a writable directory with free space."
            ) from error
        self._clock, self._margin = clock, limits.margin
        self._incident_steps, self._calm_steps = 0, 0
        self._switched: dict[str, str] = {}  # the precision of each layer that has left its own recipe
        self._recorded: dict[str, str] | None = None
        self._deferred: dict[str, str] | None = None
        self._latest: dict[str, float] = {}
        self._threshold = loss_threshold({})
        self._finalizer = weakref.finalize(self, _close_unclosed, self._writer)

    def event(
        self, step: int, rule: str | None, action: str | None, layers: Iterable[str] = (), **fields: Any
    ) -> None:
        """Add a journal line. It is in the file on return, unless it is folded or the disk is stalled."""
        writer = self._writer
        if writer.closed or not writer.lead:
            return
        try:
            line = {"time": self._clock(), "step": int(step), "rule": rule, "action": action}
            writer.journal.add({**line, "layers": list(layers), **fields})
            applied = fields.get("applied") is not False
            writer.write_journal(intervention=applied and action not in (None, "alert"))
        except Exception as error:
            writer.failed(error)

    def record(
        self,
        step: int,
        run: Mapping[str, float],
        tensors: Mapping[str, Array],
        *,
        incident: bool,
        ranks: Mapping[str, Array] | None = None,
    ) -> None:
        """Queue one step's signals. They are copied, so the caller may reuse its arrays.

        `incident` keeps full detail around this step. Of `ranks`, arrays over all ranks, only the latest
        are kept.
        """
        writer = self._writer
        if writer.closed:
            return
        try:
            now = self._clock()
            writer.tensors.add(step, now, tensors, self._deserves_detail(incident))
            if writer.lead:
                self._record_run(step, now, run, incident, ranks)
            if writer.tensors.pressing or writer.signals.pressing:
                writer.hurry()
            writer.check_delay()
        except Exception as error:
            writer.failed(error)

    def _deserves_detail(self, incident: bool) -> bool:
        """An endless incident keeps only its start in full, or it would push out all earlier ones."""
        self._calm_steps = 0 if incident else self._calm_steps + 1
        self._incident_steps = 0 if self._calm_steps > self._margin else self._incident_steps + incident
        return incident and self._incident_steps <= 2 * self._margin

    def _record_run(
        self, step: int, now: float, run: Mapping[str, Any], incident: bool, ranks: Mapping[str, Array] | None
    ) -> None:
        writer, state = self._writer, self._writer.state
        values = {
            name: float(value)
            for name, value in run.items()
            if name != "step" and value is not None and not isinstance(value, str)
        }
        if not writer.signals.add(step, now, values):
            writer.warn_once("names", f"only the first {MAX_RUN_SIGNALS} run signals are recorded")
        if step == 0 and "first_step" not in state:  # a new run, whatever the directory held
            writer.totals = Totals(None)
        writer.totals.add(values, self._threshold)
        self._record_precision(step)
        if len(self._latest) < MAX_RUN_SIGNALS:
            self._latest = {**self._latest, **values}
        else:
            self._latest = {name: values.get(name, old) for name, old in self._latest.items()}
        if ranks is not None:
            state["ranks"] = {name: np.array(signal) for name, signal in ranks.items()}
        pace = writer.pace.step(now)
        state.setdefault("first_step", step)
        state["usual_step_seconds"] = writer.pace.usual_seconds
        state.update(step=step, step_time=now, slowest_step_seconds=pace, incident=incident, run=self._latest)

    def _record_precision(self, step: int, *, last: bool = False) -> None:
        writer = self._writer
        if self._switched is self._recorded:
            return
        if self._switched != self._recorded:
            if len(writer.precision) >= _MAX_PRECISION_LINES and not last:
                # The first line that fits again holds the sum of the changes that did not.
                writer.dropped_precision += self._switched != self._deferred
                self._deferred = self._switched
                return
            writer.precision.append(precision.change(step, self._recorded, self._switched))
        self._recorded, self._deferred = self._switched, None

    def update(self, **state: Any) -> None:
        """Set parts of the live state. A change of `bf16_layers` or `recipes` dates from the next step."""
        try:
            now = self._writer.state
            now.update({name: copy.copy(value) for name, value in state.items()})
            if "loss_threshold" in state:
                self._threshold = loss_threshold(state)
            if "bf16_layers" in state or "recipes" in state:
                self._switched = now.get("recipes", {}) | dict.fromkeys(now.get("bf16_layers", ()), "bf16")
        except Exception as error:
            self._writer.failed(error)

    def flush(self) -> None:
        """Write everything queued, and wait for that unless the disk is stalled."""
        self._writer.flush()

    def save_evidence(self, step: int) -> None:
        """Write everything queued now, and keep full detail of the steps around the latest one."""
        self._writer.state["evidence_step"] = step
        self._writer.flush(mark=True)

    def close(self, status: str) -> None:
        """Write everything, set the status to "finished", "stopped" or "failed", and release the lock.

        A run that has failed keeps the exception that is being handled, as its error.
        """
        self._finalizer.detach()
        if status == "failed":
            _keep_error(self._writer)
        if self._recorded is not None:
            self._record_precision(self._writer.state.get("step", 0) + 1, last=True)
        self._writer.close(status)


def _keep_error(writer: Writer) -> None:
    if not writer.closed and (error := sys.exc_info()[1] or uncaught_error()):
        line = " ".join("".join(traceback.format_exception_only(error)).split())
        writer.state["error"] = line if len(line) <= _LONGEST_ERROR else f"{line[:_LONGEST_ERROR]}..."


def _close_unclosed(writer: Writer) -> None:
    # Python keeps no trace of the exception of a `stop`, since that sets the exit code.
    if (
        status := "stopped" if "evidence_step" in writer.state else status_after(uncaught_error())
    ) == "failed":
        _keep_error(writer)
    writer.close(status)
