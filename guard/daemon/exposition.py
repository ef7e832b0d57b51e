"""A collector's samples in Prometheus's text format.

The text is that of `prometheus_client.generate_latest`, which checks and escapes every label of every
sample at every scrape. That was most of a scrape's time, and labels hardly ever change.
"""

from collections.abc import Callable
from functools import lru_cache

from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_number: Callable[[float], str] = floatToGoString
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


@lru_cache(maxsize=32768)
def _labels(pairs: tuple[tuple[str, str], ...]) -> str:
    return ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in sorted(pairs))


def render(collector: Collector) -> bytes:
    """For the catalogue's kind of metric: gauges and counters, with labels and one line of help."""
    lines = []
    for family in collector.collect():
        name = family.samples[0].name
        lines += [f"# HELP {name} {family.documentation}\n", f"# TYPE {name} {family.type}\n"]
        lines += [
            f"{name}{{{_labels(tuple(sample.labels.items()))}}} {_number(sample.value)}\n"
            for sample in family.samples
        ]
    return "".join(lines).encode()
