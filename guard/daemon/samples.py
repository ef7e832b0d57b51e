"""Gather samples into the catalogue's metric families."""

from collections.abc import Iterable, Mapping

from prometheus_client.metrics_core import Metric
from prometheus_client.samples import Sample

from fp8guard.daemon.catalogue import METRICS

_LONGEST_LABEL = 200


def label(text: object) -> str:
    """User text as a label value: valid UTF-8, of bounded length."""
    value = "" if text is None else str(text).encode(errors="backslashreplace").decode()
    half = _LONGEST_LABEL // 2
    return value if len(value) <= _LONGEST_LABEL else f"{value[:half]}...{value[-half:]}"


class Samples:
    def __init__(self) -> None:
        self._values: dict[str, dict[tuple[str, ...], float]] = {}

    def add(self, name: str, labels: tuple[str, ...], value: float | None) -> None:
        """`name` is without the prefix, and `labels` are values in the catalogue's order. None is absent."""
        if value is not None:
            self._values.setdefault(name, {})[labels] = float(value)

    def add_all(self, name: str, values: Mapping[tuple[str, ...], float]) -> None:
        if values:
            self._values.setdefault(name, {}).update(values)

    def families(self) -> Iterable[Metric]:
        for name, values in self._values.items():
            entry = METRICS[f"fp8guard_{name}"]
            family = Metric(
                entry.name.removesuffix("_total"), entry.help, "counter" if entry.is_counter else "gauge"
            )
            family.samples = [
                Sample(entry.name, dict(zip(entry.labels, labels, strict=True)), value)
                for labels, value in values.items()
            ]
            yield family
