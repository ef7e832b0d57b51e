"""Read this node's GPUs through NVML. A reading that the driver or the device lacks is None."""

import contextlib
import ctypes
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pynvml

from fp8guard.daemon import xids
from fp8guard.daemon.catalogue import THROTTLE_REASONS

_THROTTLE_BITS = dict(zip(THROTTLE_REASONS, (0x4, 0x8, 0x20 | 0x40, 0x80), strict=True))
_ERROR_KINDS = {
    "corrected": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
    "uncorrected": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
}
_FAILED = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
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
    recovery_action: int | None = None
    """What the driver asks for, such as a reset or a reboot. 0 is nothing."""
    xid_errors: dict[str, int] = field(default_factory=dict)
    """By class. Empty if the driver reports none."""
    xid_times: dict[int, float] = field(default_factory=dict)
    """When each code was last reported."""

    @property
    def last_xid(self) -> int | None:
        """The latest of the most serious class, since a fault is followed by the codes of its clean-up."""
        times = self.xid_times
        return max(times, key=lambda xid: (xids.CLASSES.index(xids.class_of(xid)), times[xid]), default=None)

    @property
    def needs_reset(self) -> bool:
        errors = self.ecc_errors.get("uncorrected") or self.xid_errors.get("fatal")
        return bool(self.lost or self.recovery_action or self.remap_pending or errors)


class _Device:
    def __init__(self, index: int) -> None:
        self.index, self.visible = index, True
        self.handle: Any = None
        self.listening = False
        self._uuid = self._model = ""
        self._xid_errors: dict[str, int] = {}
        self._xid_times: dict[int, float] = {}
        self._replies: Counter[int] = Counter()  # NVML's return codes in this reading

    def open(self, events: Any) -> None:
        self._replies.clear()
        self.handle = self._ask(lambda: pynvml.nvmlDeviceGetHandleByIndex(self.index))
        self.visible = not self._replies[pynvml.NVML_ERROR_NO_PERMISSION]  # to this user or container
        if self.handle is not None:
            self._uuid = self._ask(lambda: pynvml.nvmlDeviceGetUUID(self.handle)) or self._uuid
            self._model = self._ask(lambda: pynvml.nvmlDeviceGetName(self.handle)) or self._model
            if events is not None:
                self._ask(lambda: self._listen(events))

    def _listen(self, events: Any) -> None:
        pynvml.nvmlDeviceRegisterEvents(self.handle, pynvml.nvmlEventTypeXidCriticalError, events)
        self.listening, self._xid_errors = True, self._xid_errors or dict.fromkeys(xids.CLASSES, 0)

    def count(self, xid: int) -> None:
        self._xid_errors[xids.class_of(xid)] += 1
        self._xid_times[xid] = time.time()

    def _ask(self, *ways: Callable[[], Any]) -> Any:
        """The first answer. Later `ways` are for older drivers, and for bindings that lack the name."""
        for way in ways:
            try:
                answer = way()
            except AttributeError:
                continue
            except pynvml.NVMLError as error:
                self._replies[error.value] += 1
            else:
                self._replies[pynvml.NVML_SUCCESS] += 1
                return answer
        return None

    def read(self) -> Gpu:
        gpu = Gpu(self.index, self._uuid, self._model)
        gpu.xid_errors, gpu.xid_times = dict(self._xid_errors), dict(self._xid_times)
        replies = self._replies = Counter()
        if self.handle is not None:
            self._read_load(gpu)
            self._read_faults(gpu)
        # A failed GPU often answers "Unknown Error", but so can a sound one to a single call.
        mute = self.handle is None or replies[pynvml.NVML_ERROR_UNKNOWN] > replies[pynvml.NVML_SUCCESS]
        gpu.lost = mute or any(replies[code] for code in _FAILED) or xids.FELL_OFF_THE_BUS in gpu.xid_times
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
        gpu.recovery_action = ask(self._recovery_action)

    def _recovery_action(self) -> int:
        (reply,) = pynvml.nvmlDeviceGetFieldValues(self.handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        if reply.nvmlReturn != pynvml.NVML_SUCCESS:
            raise pynvml.NVMLError(reply.nvmlReturn)
        return int(reply.value.uiVal)


def _address(handle: Any) -> int | None:
    return None if handle is None else ctypes.cast(handle, ctypes.c_void_p).value


class Nvml:
    """XID errors count only from the first `read`, and not after a `release`: NVML keeps no earlier ones."""

    def __init__(self) -> None:
        self._devices: list[_Device] = []
        self._open = False
        self._events: Any = None

    def read(self) -> list[Gpu]:
        """Raises NoDriver."""
        if not self._open:
            self._connect()
        for device in self._devices:
            if device.handle is None:
                device.open(self._events)
        if any(device.listening for device in self._devices):
            self._count_xids()
        return [device.read() for device in self._devices if device.visible]

    def _connect(self) -> None:
        try:
            pynvml.nvmlInit()
            self._open, count = True, pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self.release()
            raise NoDriver(str(error)) from error
        # A GPU that the driver no longer counts stays, and reads as lost.
        self._devices += [_Device(index) for index in range(len(self._devices), count)]
        with contextlib.suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()

    def release(self) -> None:
        """Let go of the GPUs until the next `read`. One that a program holds cannot be reset."""
        with contextlib.suppress(pynvml.NVMLError):
            if self._events is not None:
                pynvml.nvmlEventSetFree(self._events)
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
        self._open, self._events = False, None
        for device in self._devices:
            device.handle, device.listening = None, False

    def _count_xids(self) -> None:
        by_address = {_address(device.handle): device for device in self._devices if device.listening}
        for _ in range(_MAX_EVENTS):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
            except pynvml.NVMLError:  # a timeout, as a rule: there are no more
                return
            if device := by_address.get(_address(event.device)):
                device.count(event.eventData)
