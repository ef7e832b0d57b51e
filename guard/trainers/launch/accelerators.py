"""The accelerators of a launched script, whose guards stand beside any other that the launcher has open."""

from pathlib import Path
from typing import Any

from fp8guard.trainers._accelerate_runs import Family, Runs
from fp8guard.trainers.launch.session import Session


class LaunchedFamily(Family):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        session.make_way = self._rest

    def follow(self, accelerator: Any) -> None:
        if Runs.of(accelerator) is None:
            Runs(accelerator, self._session.options, self)

    def leave(self, accelerator: Any) -> None:
        if (runs := Runs.of(accelerator)) is not None and runs in self.members:
            runs.close()

    def _rest(self) -> None:
        for runs in list(self.members):
            runs.rest()

    def starting(self) -> Any:
        return self._session.beside()

    @property
    def occupied(self) -> bool:
        return self._session.guarded or super().occupied

    def is_anothers(self, run_dir: Path | None) -> bool:
        return run_dir in self._session.run_dirs
