"""Match this node's GPUs to ranks, export their health, and hand it to the trainers as `gpu_*` signals."""

import hashlib
import logging
import os
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

from fp8guard.daemon import xids
from fp8guard.daemon.log_once import LogOnce
from fp8guard.daemon.nvml import Gpu, NoDriver, Nvml
from fp8guard.daemon.run_metrics import ranks_of
from fp8guard.daemon.samples import Samples, label
from fp8guard.daemon.settings import NODE_VARIABLE
from fp8guard.daemon.watch import RunFollower, Runs, RunView
from fp8guard.record import directory, inbox
from fp8guard.record.jsonfiles import Json, write_json
from fp8guard.record.worker import Worker

_RETRY_SECONDS = 60.0
_RELEASED_SECONDS = 10.0  # less than the time for which a reading is fresh
_COUNTS = ("gpu_ecc_errors", "gpu_xid_errors", "gpu_fatal_xid_errors")


def _bare(uuid: object) -> str:
    """torch leaves out NVML's prefix."""
    return str(uuid).lower().removeprefix("gpu-")


def _fraction(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _xid_errors(gpu: Gpu) -> int | None:
    return sum(gpu.xid_errors.values()) if gpu.xid_errors else None


def _signals(gpu: Gpu) -> dict[str, float]:
    # Running at the power cap is how a busy GPU is meant to run.
    slowed = (
        any(on for reason, on in gpu.throttled.items() if reason != "power_cap") if gpu.throttled else None
    )
    signals = {
        "gpu_temperature": gpu.temperature,
        "gpu_power_fraction": _fraction(gpu.power, gpu.power_limit),
        "gpu_memory_fraction": _fraction(gpu.memory_used, gpu.memory_capacity),
        "gpu_utilization": gpu.utilization,
        "gpu_throttled": slowed,
        "gpu_ecc_errors": gpu.ecc_errors.get("uncorrected"),
        "gpu_xid_errors": _xid_errors(gpu),
        "gpu_fatal_xid_errors": gpu.xid_errors.get("fatal"),
        "gpu_remap_pending": gpu.remap_pending,
        "gpu_remap_failed": gpu.remap_failed,
        "gpu_lost": gpu.lost,
    }
    return {name: float(value) for name, value in signals.items() if value is not None}


class _Feed:
    """Writes the latest readings to one run's inbox. Nothing waits, so a stalled run delays no other."""

    def __init__(self, unwritable: LogOnce) -> None:
        self._unwritable = unwritable
        self._worker = Worker(self._write, "fp8guard-gpus")

    def send(self, path: Path, readings: Json) -> None:
        self._latest = path, readings
        self._worker.request()

    def _write(self) -> None:
        try:
            write_json(*self._latest)
        except FileNotFoundError:
            return  # the trainer has no inbox yet
        except OSError as error:
            self._unwritable.make(
                f"rules will not see gpu_* signals: {error}. Run the daemon as the trainer's user."
            )


class GpuWatch:
    """`poll` may hang in the driver, so it gets a thread of its own and its readings expire."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self._host = runs, os.environ.get(NODE_VARIABLE) or socket.gethostname()
        self._nvml, self._due = Nvml(), 0.0
        self._readings: tuple[float, list[Gpu], list[tuple[Gpu, str, str]]] = (0.0, [], [])
        self._baselines: dict[tuple[str, float], dict[tuple[int, str], float]] = {}
        self._feeds: WeakKeyDictionary[RunFollower, _Feed] = WeakKeyDictionary()
        self._no_driver, self._unwritable = LogOnce(), LogOnce()

    def poll(self) -> None:
        # The last look, so that a stall does not reset the baselines and hide the errors that came during it.
        watches = self._runs.watches().values()
        looks = [(watch, look) for watch in watches if (look := watch.last_look) and look.alive]
        if time.monotonic() < self._due and not any(
            self._match(self._readings[1], look) for _, look in looks
        ):
            return
        gpus = self._read()
        taken, users = time.time(), []
        sessions = [(watch.name, look.state.get("started", 0.0)) for watch, look in looks]
        self._baselines = {session: self._baselines.get(session, {}) for session in sessions}
        for (watch, look), session in zip(looks, sessions, strict=True):
            if matched := self._match(gpus, look):
                users += [(gpu, look.health.run, rank) for gpu, rank in matched]
                self._feed(watch, (gpu for gpu, _ in matched), self._baselines[session], taken)
        self._readings = (taken, gpus, users)
        if not users and any(gpu.needs_reset for gpu in gpus):
            self._nvml.release()
            self._due = time.monotonic() + _RELEASED_SECONDS

    def _read(self) -> list[Gpu]:
        try:
            return self._nvml.read()
        except NoDriver as error:
            self._due = time.monotonic() + _RETRY_SECONDS
            self._no_driver.make(f"no GPU readings on this node: {error}", logging.INFO)
            return []

    def _match(self, gpus: list[Gpu], look: RunView) -> list[tuple[Gpu, str]]:
        by_uuid = {_bare(gpu.uuid): gpu for gpu in gpus if gpu.uuid}
        nameless = next((gpu for gpu in gpus if gpu.lost and not gpu.uuid), None)
        ranks = [rank for rank in ranks_of(look.info) if rank.get("gpu_uuid")] if gpus else []
        # A trainer's pod has a name of its own, but its other GPUs show that it is on this node.
        here = {self._host, *(str(rank.get("host")) for rank in ranks if _bare(rank["gpu_uuid"]) in by_uuid)}
        matched = []
        for rank in ranks:
            # A rank of this node whose GPU is nowhere to be found had the lost one.
            gpu = by_uuid.get(_bare(rank["gpu_uuid"])) or (
                nameless if str(rank.get("host")) in here else None
            )
            matched += [(gpu, str(rank.get("rank")))] if gpu else []
        return matched

    def _feed(
        self, watch: RunFollower, gpus: Iterable[Gpu], baseline: dict[tuple[int, str], float], taken: float
    ) -> None:
        readings, uuids = [], []
        for gpu in gpus:
            signals = _signals(gpu)
            for name in _COUNTS:  # errors from before this process are not its own
                if name in signals:
                    signals[name] = max(
                        0.0, signals[name] - baseline.setdefault((gpu.index, name), signals[name])
                    )
            readings.append(signals)
            uuids.append(gpu.uuid)
        node = hashlib.sha256(" ".join([self._host, *uuids]).encode()).hexdigest()[
            :16
        ]  # pods may share a name
        self._feeds.setdefault(watch, _Feed(self._unwritable)).send(
            watch.path / directory.INBOX / f"{node}{inbox.READINGS}",
            {"time": taken, "host": self._host, "signals": inbox.worst_readings(readings)},
        )

    def add_metrics(self, samples: Samples) -> None:
        taken, gpus, users = self._readings
        if time.time() - taken > inbox.FRESH_SECONDS:
            return
        for gpu, run, rank in users:
            samples.add("gpu_rank_info", (*self._labels(gpu), label(run), label(rank)), 1)
        for gpu in gpus:
            labels = self._labels(gpu)
            samples.add("gpu_info", (*labels, label(gpu.model)), 1)
            for name, value in {
                "gpu_lost": gpu.lost,
                "gpu_memory_used_bytes": gpu.memory_used,
                "gpu_memory_capacity_bytes": gpu.memory_capacity,
                "gpu_utilization_ratio": gpu.utilization,
                "gpu_temperature_celsius": gpu.temperature,
                "gpu_power_watts": gpu.power,
                "gpu_power_limit_watts": gpu.power_limit,
                "gpu_energy_joules_total": gpu.energy,
                "gpu_row_remap_pending": gpu.remap_pending,
                "gpu_row_remap_failed": gpu.remap_failed,
                "gpu_recovery_action": gpu.recovery_action,
                "gpu_xid_errors_total": _xid_errors(gpu),
                "gpu_last_xid": gpu.last_xid,
            }.items():
                samples.add(name, labels, value)
            for name, values in (
                ("gpu_throttled", gpu.throttled),
                ("gpu_ecc_errors_total", gpu.ecc_errors),
                ("gpu_remapped_rows", gpu.remapped_rows),
                ("gpu_xids_total", gpu.xid_errors),
            ):
                for key, count in values.items():
                    samples.add(name, (*labels, key), count)
            for xid, when in gpu.xid_times.items():
                samples.add("gpu_xid_timestamp_seconds", (*labels, str(xid), xids.class_of(xid)), when)

    def _labels(self, gpu: Gpu) -> tuple[str, str, str]:
        return label(self._host), str(gpu.index), label(gpu.uuid)
