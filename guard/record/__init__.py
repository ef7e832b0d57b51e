"""The run directory: the only link between the trainer and everything that looks at it.

The trainer writes through `Recorder` and listens through `Inbox`. docs/run-directory.md describes the files.
"""

from typing import TYPE_CHECKING, Any

from fp8guard.record.recorder import Recorder

if TYPE_CHECKING:
    from fp8guard.incidents.reader import RunReader
else:

    def __getattr__(name: str) -> Any:
        """The public reader also judges incidents, and that package imports this one."""
        if name != "RunReader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from fp8guard.incidents.reader import RunReader

        return RunReader


__all__ = ["Recorder", "RunReader"]
