"""TensorBoard's event files, in the run directory."""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from fp8guard.trackers.protocol import Row


class TensorBoardTracker:
    pause_seconds = 2.0

    def __init__(self, name: str, run_dir: Path, warn: Callable[[str], None]) -> None:
        self._folder = run_dir / "tensorboard"
        self._writer: SummaryWriter | None = None

    def follow(self) -> None:
        pass

    def write(self, rows: Sequence[Row]) -> None:
        if self._writer is None:
            # TensorBoard then hides the steps that a restart has taken back.
            self._writer = SummaryWriter(str(self._folder), purge_step=rows[0].step, max_queue=1000)
        for row in rows:
            for key, value in row.values.items():
                self._writer.add_scalar(f"{row.section}/{key}", value, row.step, row.time)
            for key, text in row.texts.items():
                # As a block of code, since TensorBoard reads a text as Markdown.
                block = textwrap.indent(text, "    ")
                self._writer.add_text(f"{row.section}/{key}", block, row.step, row.time)
        self._writer.flush()

    def close(self, *, failed: bool) -> None:
        if self._writer is not None:
            self._writer.close()
