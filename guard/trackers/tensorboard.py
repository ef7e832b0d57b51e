"""TensorBoard's event files, in the run directory."""

import textwrap
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from fp8guard.incidents.reader import RunReader
from fp8guard.trackers.protocol import INCIDENTS, RUN, Row


class TensorBoardTracker:
    pause_seconds = 2.0

    def __init__(self, name: str, run_dir: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._started = run_dir / "tensorboard", time.time()
        self._writer: SummaryWriter | None = None

    def follow(self) -> None:
        pass

    def write(self, rows: Sequence[Row]) -> None:
        if self._writer is None:
            step = rows[0].step
            rows = [*(self._taken_back(step) if self._folder.is_dir() else ()), *rows]
            self._writer = SummaryWriter(str(self._folder), purge_step=step, max_queue=1000)
        for row in rows:
            for key, value in row.values.items():
                self._writer.add_scalar(f"{row.section}/{key}", value, row.step, row.time)
            for key, text in row.texts.items():
                # As a block of code, since TensorBoard reads a text as Markdown.
                block = textwrap.indent(text, "    ")
                self._writer.add_text(f"{row.section}/{key}", block, row.step, row.time)
        self._writer.flush()

    def _taken_back(self, step: int) -> list[Row]:
        """TensorBoard's default loader ignores `purge_step`, and drops a series' later points only when
        that series gets an earlier one. A series of marks may never get one, so each is given a zero."""
        reader = RunReader(self._folder.parent)
        incidents = [*(reader.earlier_incidents() or ()), *reader.incidents()]
        told = [one for one in incidents if one.start_time < self._started and one.first_step >= step]
        lines = (line for line in reader.events() if line["time"] < self._started and line["step"] >= step)
        actions = {f"actions/{line['action']}": 0.0 for line in lines if line["action"]}
        texts = {f"step {one.first_step}": f"A restart from step {step} took this back." for one in told}
        return [
            Row(RUN, step, self._started, actions),
            Row(INCIDENTS, step, self._started, {one.rule: 0.0 for one in told}, texts),
        ]

    def close(self, *, failed: bool) -> None:
        if self._writer is not None:
            self._writer.close()
