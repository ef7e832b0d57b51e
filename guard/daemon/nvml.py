"""Read this node's GPUs through NVML. A reading that the driver or the device lacks is None."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pynvml

from fp8guard.daemon.catalogue import THROTTLE_REASONS

_THROTTLE_BITS = dict(zip(THROTTLE_REASONS, (0x4, 0x8, 0x20 | 0x40, 0x80), strict=True))
_ERROR_KINDS = {
    "corrected": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
    "uncorrected": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
}
_MAX_EVENTS = 1000  # a failing GPU can report XIDs without pause


class NoDriver(Exception):
    """NVML cannot be used on this node."""


@dataclass
class Gpu:
    index: int
    uuid: str
    """Empty if the GPU was already lost when the daemon started."""
    model: str
    lost: bool = False
    memory_used: float | None = None
    memory_capacity: float | None = None
    utilization: float | None = None
    temperature: float | None = None
    power: float | None = None
    power_limit: float | None = None
    energy: float | None = None
    throttled: dict[str, bool] = field(default_factory=dict)
    ecc_errors: dict[str, int] = field(default_factory=dict)
    remapped_rows: dict[str, int] = field(default_factory=dict)
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    xid_errors: int | None = None
    last_xid: int | None = None


class _Device:
    def __init__(self, index: int, events: Any) -> None:
        self.index, self._lost = index, False
        self.handle = self._ask(lambda: pynvml.nvmlDeviceGetHandleByIndex(index))
        self.xid_errors: int | None = None
        self.last_xid: int | None = None
        self._uuid = self._model = ""
        if self.handle is not None:
            self._uuid = self._ask(lambda: pynvml.nvmlDeviceGetUUID(self.handle)) or ""
            self._model = self._ask(lambda: pynvml.nvmlDeviceGetName(self.handle)) or ""
            if events is not None:
                self._ask(lambda: self._listen(events))

    @property
    def visible(self) -> bool:
        """False for a GPU that this user or container may not see."""
        return self.handle is not None or self._lost

    def _listen(self, events: Any) -> None:
        pynvml.nvmlDeviceRegisterEvents(self.handle, pynvml.nvmlEventTypeXidCriticalError, events)
        self.xid_errors = 0

    def _ask(self, *ways: Callable[[], Any]) -> Any:
        """The first answer. Later `ways` are for older drivers, and for bindings that lack the name."""
        for way in ways:
            try:
                return way()
            except AttributeError:
                continue
            except pynvml.NVMLError as error:
                self._lost |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
        return None

    def read(self) -> Gpu:
        gpu = Gpu(self.index, self._uuid, self._model, xid_errors=self.xid_errors, last_xid=self.last_xid)
        if self.handle is not None:
            self._lost = False
            self._read_load(gpu)
            self._read_faults(gpu)
        gpu.lost = self._lost
        return gpu

    def _read_load(self, gpu: Gpu) -> None:
        ask, handle, sensor = self._ask, self.handle, pynvml.NVML_TEMPERATURE_GPU
        memory = ask(
            lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2),
            lambda: pynvml.nvmlDeviceGetMemoryInfo(handle),
        )
        if memory is not None:
            gpu.memory_used, gpu.memory_capacity = memory.used, memory.total
        gpu.utilization = ask(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
        gpu.temperature = ask(
            lambda: pynvml.nvmlDeviceGetTemperatureV(handle, sensor),
            lambda: pynvml.nvmlDeviceGetTemperature(handle, sensor),
        )
        gpu.power = ask(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000)
        gpu.power_limit = ask(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000)
        gpu.energy = ask(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)

    def _read_faults(self, gpu: Gpu) -> None:
        ask, handle = self._ask, self.handle
        reasons = ask(
            lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
            lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
        )
        if reasons is not None:
            gpu.throttled = {reason: bool(reasons & bits) for reason, bits in _THROTTLE_BITS.items()}
        for kind, code in _ERROR_KINDS.items():
            count = ask(partial(pynvml.nvmlDeviceGetTotalEccErrors, handle, code, pynvml.NVML_VOLATILE_ECC))
            if count is not None:
                gpu.ecc_errors[kind] = count
        if (rows := ask(lambda: pynvml.nvmlDeviceGetRemappedRows(handle))) is not None:
            gpu.remapped_rows = dict(zip(_ERROR_KINDS, rows[:2], strict=True))
            gpu.remap_pending, gpu.remap_failed = bool(rows[2]), bool(rows[3])


def _address(handle: Any) -> int | None:
    return None if handle is None else ctypes.cast(handle, ctypes.c_void_p).value


class Nvml:
    """Raises NoDriver. XID errors count from construction: NVML keeps no earlier ones."""

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise NoDriver(str(error)) from error
        try:
            self._events = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError:
            self._events = None
        devices = (_Device(index, self._events) for index in range(count))
        self._devices = [device for device in devices if device.visible]

    def read(self) -> list[Gpu]:
        if any(device.xid_errors is not None for device in self._devices):
            self._count_xids()
        return [device.read() for device in self._devices]

    def _count_xids(self) -> None:
        by_address = {_address(device.handle): device for device in self._devices}
        for _ in range(_MAX_EVENTS):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
            except pynvml.NVMLError:  # a timeout, as a rule: there are no more
                return
            if device := by_address.get(_address(event.device)):
                device.xid_errors, device.last_xid = (device.xid_errors or 0) + 1, event.eventData
