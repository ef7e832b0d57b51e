"""Put notices on Grafana's graphs."""

import math
from collections.abc import Iterator, Sequence

from fp8guard.daemon.notices import Notice
from fp8guard.daemon.samples import label
from fp8guard.daemon.watch import Look
from fp8guard.dashboards.grafana import Grafana, GrafanaError
from fp8guard.errors import GuardError


class Annotations:
    """One annotation a notice, kept up to date. Sending one twice is harmless: the client looks first."""

    name = "grafana"
    pause_seconds = 5.0
    history_seconds = math.inf

    def __init__(self, url: str) -> None:
        try:
            self._grafana = Grafana(url)
        except GrafanaError as error:
            raise GuardError(str(error)) from None

    def version(self, notice: Notice) -> str:
        incident = notice.incident
        return f"{notice.stage} {incident.last_step} {len(incident.events)}" if incident else notice.stage

    def deliver(self, look: Look, pending: Sequence[Notice]) -> Iterator[Sequence[Notice]]:
        for notice in pending:
            key, tags = (
                f"{look.reader.id}/{notice.key}",
                ["fp8guard", f"run:{label(look.health.run)}", notice.tag],
            )
            self._grafana.annotate(key, notice.story(look), tags, notice.start, notice.end)
            yield [notice]
