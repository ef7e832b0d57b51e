"""The prometheus-client collector: everything in the catalogue, as it is at the scrape."""

import threading
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

import fp8guard
from fp8guard.daemon.gpu_watch import GpuWatch
from fp8guard.daemon.layer_metrics import LayerMetrics
from fp8guard.daemon.log_once import LogOnce
from fp8guard.daemon.notifier import Notifier
from fp8guard.daemon.run_metrics import add_run
from fp8guard.daemon.samples import Samples, label
from fp8guard.daemon.settings import Settings
from fp8guard.daemon.watch import RunFollower, Runs

_RUNS_WITH_LAYERS = 4  # all runs together get this many times one run's cap on layers


class GuardCollector(Collector):
    def __init__(self, settings: Settings, runs: Runs, gpus: GpuWatch, notifiers: Sequence[Notifier]) -> None:
        self._settings, self._runs, self._gpus, self._notifiers = settings, runs, gpus, notifiers
        self._layers: WeakKeyDictionary[RunFollower, LayerMetrics] = WeakKeyDictionary()
        self._mutex = threading.Lock()
        self._complaint = LogOnce()

    def collect(self) -> Iterable[Metric]:
        samples = Samples()
        samples.add("daemon_info", (fp8guard.__version__,), 1)
        self._gpus.add_metrics(samples)
        for notifier in self._notifiers:
            samples.add("notifications_total", (notifier.sink.name,), notifier.delivered)
            samples.add("notification_failures_total", (notifier.sink.name,), notifier.failures)
            samples.add("notifications_refused", (notifier.sink.name,), notifier.refused)
        if not self._settings.gpus_only:
            with self._mutex:
                self._add_runs(samples)
        return samples.families()

    def _add_runs(self, samples: Samples) -> None:
        looks = [(watch, watch.look) for watch in self._runs.refresh()]
        live = [watch for watch, look in looks if look and look.alive]
        cap = self._settings.max_layers
        budget = _RUNS_WITH_LAYERS * cap
        share = min(cap, budget // max(1, len(live)))
        for watch, look in sorted(looks, key=lambda pair: pair[0] not in live):
            run = label(watch.title or watch.name)
            samples.add("run_readable", (run,), look is not None)
            if look is None:
                continue
            try:
                add_run(samples, run, look)
                layers = self._layers.setdefault(watch, LayerMetrics())
                budget -= layers.add(samples, run, look, min(share, budget))
            except Exception as error:  # damage that the reader could not see must not fail the scrape
                samples.add("run_readable", (run,), 0)
                self._complaint.make(f"cannot export {watch.path}: {error!r}")
