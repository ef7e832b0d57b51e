"""Turn an error in a measurement into a warning, since no measurement is worth the run."""

from collections.abc import Callable


class Tolerating:
    def __init__(self, doing: str, warn: Callable[[str], None]) -> None:
        self._doing, self._warn = doing, warn

    def __enter__(self) -> None:
        return

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._warn(f"cannot {self._doing} ({type(error).__name__}: {error})")
        return True
