"""Put notices on Grafana's graphs."""

import math
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from fp8guard.daemon.notices import Notice
from fp8guard.daemon.notifier import Refused
from fp8guard.daemon.samples import label
from fp8guard.daemon.watch import RunView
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

    def deliver(self, look: RunView, pending: Sequence[Notice]) -> Iterator[Sequence[Notice]]:
        # Grafana cuts a tag at its second colon, so the dashboards look for the name without any.
        name = label(look.health.run)
        tags = ["fp8guard", f"run:{name}", f"name:{quote(name, safe='')}"]
        for notice in pending:
            key, story = f"{look.reader.id}/{notice.key}", notice.story(look)
            try:
                self._grafana.annotate(key, story, [*tags, notice.tag], notice.start, notice.end)
            except GrafanaError as error:
                if error.status is None:
                    raise
                raise Refused(str(error).rstrip("."), error.status) from None
            yield [notice]
