"""Weights & Biases: the user's run, or else one of the guard's own.

A W&B run has one row counter, and drops whatever is logged for an earlier row. If the guard ended rows in
the user's run, their own `log(step=...)` would be lost. So there it only adds to the row that is open, and
each section has a step axis of its own.
"""

import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import wandb

from fp8guard.trackers.protocol import RUN, Row
from fp8guard.trackers.run_ids import RunId
from fp8guard.trackers.thinning import merged

_MAX_HELD = 20_000
_SILENT_ROWS = 500
_SPREAD = 64
_RESUME_ATTEMPTS = 3  # the earlier run may have been deleted


class WandbTracker:
    pause_seconds = 0.05  # short, to join each of the user's rows

    def __init__(self, name: str, run_dir: Path, warn: Callable[[str], None]) -> None:
        self._name, self._run_dir, self._warn = name, run_dir, warn
        self._users: Any = None
        self._own: Any = None
        self._id, self._attempts = RunId(run_dir, "wandb"), 0
        self._defined: set[tuple[str, str]] = set()
        self._open: tuple[int, dict[str, Row]] = (0, {})  # the user's row, and what has been added to it
        self._held: deque[Row] = deque(maxlen=_MAX_HELD)  # until the user has opened a row for them

    def follow(self) -> None:
        self._users = wandb.run or self._users

    def write(self, rows: Sequence[Row]) -> None:
        if self._users is None and self._own is None:
            self._own = self._start(rows[0].step)
        run = self._users or self._own
        if run is self._own or run.settings.mode == "shared":  # a shared run has no row counter
            self._log_each(run, rows)
        elif run is wandb.run:
            self._join(run, rows)
        else:
            if self._held:
                self._warn(
                    "W&B lacks some of the guard's rows: close the guard before you call wandb.finish()"
                )
            return
        if texts := {f"{row.section}/{key}": text for row in rows for key, text in row.texts.items()}:
            run.summary.update(texts)

    def _start(self, first_step: int) -> Any:
        """The id is always given, since one in `WANDB_RUN_ID` belongs to the user's run."""
        self._attempts += 1
        earlier = self._id.earlier(first_step) if self._attempts <= _RESUME_ATTEMPTS else None
        run = wandb.init(
            id=earlier or uuid.uuid4().hex[:12],
            resume="allow",
            name=self._name,
            dir=self._run_dir,
            reinit="create_new",  # which leaves `wandb.run` to the user
            settings=wandb.Settings(console="off"),
        )
        self._id.keep(run.id)
        return run

    def _join(self, run: Any, rows: Sequence[Row]) -> None:
        """With no `rows`, add all that is held."""
        if (number := run.step) == 0:
            self._held.extend(rows)
            if len(self._held) > _SILENT_ROWS:
                self._warn(
                    "the guard's values join the rows that you log to W&B, and you have logged none. "
                    "Call wandb.log({}) each step, or they are written when the guard closes"
                )
            return
        added = self._open[1] if self._open[0] == number else {}
        waiting = [*self._held, *rows]
        self._held.clear()
        # Layers and incidents come in bursts, so they are spread over the user's next rows.
        counts = Counter(row.section for row in waiting)
        room = {name: 0 if name in added else 1 + count // _SPREAD for name, count in counts.items()}
        for row in waiting:
            if row.section == RUN or room[row.section] > 0 or not rows:
                added[row.section] = merged(added[row.section], row) if row.section in added else row
                room[row.section] -= 1
            else:
                self._held.append(row)
        self._open = (number, added)
        run.log(self._data(run, added.values()), commit=False)

    def _log_each(self, run: Any, rows: Iterable[Row]) -> None:
        for row in rows:
            run.log(self._data(run, [row]))

    def _data(self, run: Any, rows: Iterable[Row]) -> dict[str, float]:
        data: dict[str, float] = {}
        for row in rows:
            axis = f"{row.section}/step"
            values = {f"{row.section}/{key.replace('*', '_')}": value for key, value in row.values.items()}
            for key in (axis, *values):
                # One by one, since trainers define "*" with an axis of their own.
                if (run.id, key) not in self._defined:
                    self._defined.add((run.id, key))
                    run.define_metric(key, **({"hidden": True} if key == axis else {"step_metric": axis}))
            data |= {**values, axis: row.step}
        return data

    def close(self, *, failed: bool) -> None:
        run: Any = wandb.run
        if self._held and run is self._users:
            if run.step:
                self._join(run, [])
            else:
                self._log_each(run, self._held)
        if self._own is not None:
            self._own.finish(exit_code=int(failed))
