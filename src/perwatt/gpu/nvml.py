"""This host's GPUs, through NVML. A reading that a GPU does not give is None."""

import socket
import time
from collections.abc import Callable
from typing import Any

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from perwatt.records.gpu import Gpu, GpuSample

_EVENT_BITS = {
    "idle": 0x1,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "power_brake": 0x80,
}
# Field ids by number, since older bindings lack their names. The event counters are in nanoseconds.
_EVENT_FIELDS = {"sw_power_cap": 74, "sync_boost": 76, "sw_thermal": 269, "hw_thermal": 270, "power_brake": 271}
READ_BACK_MW = 1000  # some GPUs keep a limit in whole watts
_INSTANT_POWER = 186
_MEMBER_OF_TYPE = ["dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal"]


class Refused(Exception):
    """A GPU did not take a setting."""

    def __init__(self, reason: str, *, no_permission: bool = False) -> None:
        super().__init__(reason)
        self.no_permission = no_permission


class GpuProcess(Struct, frozen=True):
    pid: int  # the host's number for it, which inside a container may name nothing
    memory_bytes: int | None


class Device:
    """One GPU. Its setters raise `Refused`; only `control.py` and `restore.py` call them."""

    period_s = 0.05  # between samples: half of the energy counter's slowest tick, to tell when each tick came
    lags = False

    def __init__(self, handle: Any, index: int) -> None:
        self._handle = handle
        low, high = self._get(pynvml.nvmlDeviceGetPowerManagementLimitConstraints) or (None, None)
        memory = self._get(pynvml.nvmlDeviceGetMemoryInfo)
        self.info = Gpu(
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            name=self._get(pynvml.nvmlDeviceGetName) or "unknown",
            host=socket.gethostname(),
            index=index,
            memory_bytes=memory.total if memory else None,
            power_limit_w=_from_milli(self.power_limit_mw()),
            default_power_limit_w=_from_milli(self._get(pynvml.nvmlDeviceGetPowerManagementDefaultLimit)),
            min_power_limit_w=_from_milli(low),
            max_power_limit_w=_from_milli(high),
            min_sm_clock_mhz=self._lowest_clock_mhz(),
            max_sm_clock_mhz=self._get(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
        )

    @property
    def gpus(self) -> list[Gpu]:
        return [self.info]

    def read(self, origin: float) -> dict[str, GpuSample]:
        return {self.info.uuid: self.sample(time.monotonic() - origin)}

    def sample(self, t_s: float, *, energy: bool = True, event_counters: bool = True) -> GpuSample:
        """On an H200 the energy counter takes 4 ms to read, the event counters 0.8 ms, and the rest next to nothing."""
        # First, so that it is nearest to t_s.
        energy_mj = self._get(pynvml.nvmlDeviceGetTotalEnergyConsumption) if energy else None
        fields = self._fields([_INSTANT_POWER, *_EVENT_FIELDS.values()] if event_counters else [_INSTANT_POWER])
        # From Ampere on, the usual call gives the mean of the last second, which smears a window's edges.
        power_mw = fields.get(_INSTANT_POWER) or self._get(pynvml.nvmlDeviceGetPowerUsage)
        rates = self._get(pynvml.nvmlDeviceGetUtilizationRates)
        memory = self._get(pynvml.nvmlDeviceGetMemoryInfo)
        return GpuSample(
            t_s=t_s,
            power_w=_from_milli(power_mw),
            energy_j=None if energy_mj is None else energy_mj / 1000,
            sm_clock_mhz=self._get(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            temperature_c=self._temperature_c(),
            utilization_pct=rates.gpu if rates else None,
            # A GB10 has no memory of its own, and gives a constant 0 here.
            memory_utilization_pct=rates.memory if rates and memory else None,
            memory_used_bytes=memory.used if memory else None,
            events=self._events(),
            event_totals_s={name: fields[key] / 1e9 for name, key in _EVENT_FIELDS.items() if key in fields} or None,
        )

    def processes(self) -> list[GpuProcess]:
        """Those that compute on the GPU, the clients of an MPS server among them."""
        # By versioned names: on a driver that lacks the newest, the plain ones raise what is no NVMLError.
        calls = "nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetMPSComputeRunningProcesses"
        lists = (self._either((f"{call}_v3", f"{call}_v2")) or [] for call in calls)
        return [GpuProcess(process.pid, process.usedGpuMemory) for found in lists for process in found]

    def utilization_pct(self) -> int | None:
        rates = self._get(pynvml.nvmlDeviceGetUtilizationRates)
        return int(rates.gpu) if rates else None

    def power_limit_mw(self) -> int | None:
        return self._get(pynvml.nvmlDeviceGetPowerManagementLimit) or None

    def refresh_limit(self) -> None:
        """Others may change it while we watch."""
        self.info = replace(self.info, power_limit_w=_from_milli(self.power_limit_mw()))

    def set_power_limit(self, milliwatts: int) -> None:
        """It is read back: a driver can answer success and change nothing."""
        self._set(pynvml.nvmlDeviceSetPowerManagementLimit, milliwatts)
        if abs((self.power_limit_mw() or 0) - milliwatts) >= READ_BACK_MW:
            raise Refused(f"the GPU accepted {milliwatts / 1000:g} W, but does not read it back")

    def lock_clock(self, mhz: int) -> None:
        self._set(pynvml.nvmlDeviceSetGpuLockedClocks, mhz, mhz)

    def unlock_clock(self) -> None:
        self._set(pynvml.nvmlDeviceResetGpuLockedClocks)

    def _set(self, call: Callable[..., Any], *args: Any) -> None:
        try:
            call(self._handle, *args)
        except pynvml.NVMLError as error:
            raise Refused(str(error), no_permission=error.value == pynvml.NVML_ERROR_NO_PERMISSION) from None

    def _get(self, call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(self._handle, *args)
        except pynvml.NVMLError:
            return None

    def _fields(self, ids: list[int]) -> dict[int, float]:
        return {
            field.fieldId: getattr(field.value, _MEMBER_OF_TYPE[field.valueType])
            for field in self._get(pynvml.nvmlDeviceGetFieldValues, ids) or []
            if field.nvmlReturn == pynvml.NVML_SUCCESS and field.valueType < len(_MEMBER_OF_TYPE)
        }

    def _either(self, names: tuple[str, str], *args: Any) -> Any:
        """By a call's present name, else by the name that older drivers and bindings know."""
        readings = (self._get(getattr(pynvml, name), *args) for name in names if hasattr(pynvml, name))
        return next((reading for reading in readings if reading is not None), None)

    def _temperature_c(self) -> Any:
        return self._either(("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"), pynvml.NVML_TEMPERATURE_GPU)

    def _events(self) -> tuple[str, ...] | None:
        bits = self._either(("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"))
        return None if bits is None else event_names(bits)

    def _lowest_clock_mhz(self) -> int | None:
        memory_clocks = self._get(pynvml.nvmlDeviceGetSupportedMemoryClocks)
        clocks = memory_clocks and self._get(pynvml.nvmlDeviceGetSupportedGraphicsClocks, max(memory_clocks))
        return min(clocks) if clocks else None


def devices() -> list[Device]:
    """Every GPU that answers, in NVML's order. None do on a machine without the driver."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    found = []
    for index in range(count):
        try:
            found.append(Device(pynvml.nvmlDeviceGetHandleByIndex(index), index))
        except pynvml.NVMLError:
            continue  # fallen off the bus, or outside this job's cgroup
    return found


def driver_fault() -> str | None:
    """Why NVML does not start, on a machine that has it."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return str(error).rstrip(".")
    return None


def event_names(bits: int) -> tuple[str, ...]:
    return tuple(name for name, bit in _EVENT_BITS.items() if bits & bit)


def _from_milli(value: float | None) -> float | None:
    """Virtual GPUs answer 0 for a sensor or a limit that they lack."""
    return value / 1000 if value else None
