"""STAND-IN, DO NOT COMMIT: `ranks` overwrote lead's file by accident. This only keeps judge.py importable."""

from typing import Any

from fp8guard.training.tracer import Origin

__all__ = ["Origin", "OriginFinder"]


class OriginFinder:
    def __init__(self, *_: Any) -> None: ...
    def find(self, *_: Any, **__: Any) -> None: ...
    def watch_next_step(self) -> None: ...
    def stop(self) -> None: ...
