"""What a GPU is, and what it did over time. `None` means not measured."""

from msgspec import Struct, field


class Gpu(Struct, frozen=True, kw_only=True, omit_defaults=True):
    uuid: str
    name: str
    host: str
    index: int | None = None
    memory_bytes: int | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    min_power_limit_w: float | None = None
    max_power_limit_w: float | None = None
    min_sm_clock_mhz: int | None = None
    max_sm_clock_mhz: int | None = None
    locked_clock_mhz: int | None = None  # only a lock that perwatt set: NVML can't read one back

    @property
    def label(self) -> str:
        return f"GPU {self.uuid if self.index is None else self.index} ({self.name}) on {self.host}"


class GpuSample(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    t_s: float  # on the run's clock
    power_w: float | None = None
    energy_j: float | None = None  # the GPU's counter: only its growth means anything
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None  # only from rocm-smi, which has no memory utilisation
    temperature_c: float | None = None
    utilization_pct: float | None = None
    memory_utilization_pct: float | None = None
    memory_used_bytes: int | None = None
    # Clock events are named idle, sw_power_cap, hw_slowdown, sync_boost, sw_thermal, hw_thermal and power_brake.
    events: tuple[str, ...] | None = None
    event_totals_s: dict[str, float] | None = None  # counters since driver load


class GpuHistory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    info: Gpu = field(name="card")  # with the limit and the lock that were in force
    samples: list[GpuSample]
    idle_power_w: float | None = None  # only from a time when the GPU was idle
    refresh_s: float | None = None  # through dcgm-exporter only: the longest time between two updates of its readings
