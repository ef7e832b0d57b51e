"""A collector's samples in Prometheus's text format.

The text is that of `prometheus_client.generate_latest`, which checks and escapes every label of every
sample at every scrape. That was most of a scrape's time, and labels hardly ever change.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import cast

from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_number: Callable[[float], str] = floatToGoString
_PLAIN_BELOW = 1e6  # below this, Go writes a number as Python does
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class Labels(dict[str, str]):
    """A sample's labels, with their text. Samples and scrapes share them, so they must not be changed."""

    def __init__(self, names: tuple[str, ...], values: tuple[str, ...]) -> None:
        super().__init__(zip(names, values, strict=True))
        self.text = ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in sorted(self.items()))


shared_labels = lru_cache(maxsize=32768)(Labels)


def render(collector: Collector) -> bytes:
    """For the catalogue's kind of metric: gauges and counters, with `Labels` and one line of help."""
    lines = []
    for family in collector.collect():
        name = family.samples[0].name
        lines += [f"# HELP {name} {family.documentation}\n", f"# TYPE {name} {family.type}\n"]
        for sample in family.samples:
            value = sample.value
            number = repr(value) if abs(value) < _PLAIN_BELOW else _number(value)
            lines.append(f"{name}{{{cast(Labels, sample.labels).text}}} {number}\n")
    return "".join(lines).encode()
