"""A GPU's readings, boiled down to what the rules ask about."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from perwatt.analysis.gpu_series import gpu_energy
from perwatt.analysis.series import column, growth, mean, span_s
from perwatt.records.gpu import GpuHistory, GpuSample

IDLE_PCT = 5
BUSY_PCT = 80
# Brief throttling is normal: boost overshoots, and the controller pulls it back.
NOTABLE_SHARE = 0.05
# A healthy GB10 holds 2,280 to 2,530 MHz under load.
GB10_HEALTHY_MHZ, GB10_TOP_MHZ = 2200, 3003


def is_working(sample: GpuSample) -> bool:
    return sample.utilization_pct is None or sample.utilization_pct > IDLE_PCT


class GpuState:
    def __init__(self, history: GpuHistory, label: str) -> None:
        self.info, self.samples, self.label = history.info, history.samples, label
        self._history, self.idle_power_w = history, history.idle_power_w
        self.is_gb10 = "GB10" in self.info.name.upper()
        self._columns: dict[str, list[float]] = {}
        self.utilization = self.column("utilization_pct")
        self._extremes = min(self.utilization, default=math.inf), max(self.utilization, default=math.inf)
        self.is_idle = self._extremes[1] <= IDLE_PCT

    def column(self, field: str, samples: list[GpuSample] | None = None) -> list[float]:
        """The known values of a field, in all readings or in some."""
        if samples is not None and samples is not self.samples:
            return column(samples, field)
        if field not in self._columns:
            self._columns[field] = column(self.samples, field)
        return self._columns[field]

    def at_utilization(self, low_pct: float, high_pct: float = 1000) -> list[GpuSample]:
        """Readings taken in this range. One without a utilisation counts where all the others lie in it."""
        lowest, highest = self._extremes
        if lowest > high_pct or highest < low_pct:
            return []
        if low_pct <= lowest and highest <= high_pct:
            return self.samples
        return [s for s in self.samples if (u := s.utilization_pct) is not None and low_pct <= u <= high_pct]

    @cached_property
    def busy(self) -> list[GpuSample]:
        return self.at_utilization(BUSY_PCT)

    @cached_property
    def working(self) -> list[GpuSample]:
        """Readings that are not known to be idle."""
        if self.is_idle or self._extremes[0] > IDLE_PCT:
            return [] if self.is_idle else self.samples
        return list(filter(is_working, self.samples))

    @cached_property
    def idle(self) -> list[GpuSample]:
        return [sample for sample in self.samples if not is_working(sample)]

    @cached_property
    def _loaded(self) -> list[GpuSample]:
        return [sample for sample in self.working if sample.utilization_pct is not None]

    def working_mean(self, field: str) -> float | None:
        """The mean under load. Readings without a utilisation may be idle ones, so they count only as a last resort."""
        return mean(column(self._loaded, field) or self.column(field, self.working))

    @cached_property
    def working_utilization_pct(self) -> float | None:
        return mean(self.column("utilization_pct", self.working))

    @cached_property
    def mean_power_w(self) -> float | None:
        """From the joules, as a result's own figure is. Readings come unevenly, so their mean is the last resort."""
        start, end = (self.samples[0].t_s, self.samples[-1].t_s) if self.samples else (0, 0)
        joules = gpu_energy(self._history, (start, end)).joules if end > start else None
        return joules / (end - start) if joules else mean(self.column("power_w"))

    @cached_property
    def working_power_w(self) -> float | None:
        return self.working_mean("power_w")

    @cached_property
    def working_clock_mhz(self) -> float | None:
        return self.working_mean("sm_clock_mhz")

    @cached_property
    def memory_utilization(self) -> list[float]:
        """A GB10 prints 0 for this missing sensor, and so may a busy GPU whose name we don't know."""
        values = self.column("memory_utilization_pct")
        if self.is_gb10 or (not self.info.name and self.busy and not any(values)):
            return []
        return values

    @property
    def seems_gb10(self) -> bool:
        """A GPU without a name that has its top clock, or its clock, power and missing memory sensor."""
        no_sensor = self.column("memory_utilization_pct") and not self.memory_utilization
        frugal = (self.working_clock_mhz or 0) >= GB10_HEALTHY_MHZ and 0 < (self.working_power_w or 0) < 100
        return not self.info.name and (bool(no_sensor and frugal) or self.info.max_sm_clock_mhz == GB10_TOP_MHZ)

    @cached_property
    def events(self) -> Counter[tuple[str, ...]]:
        """How many readings showed each set of clock events."""
        return Counter(s.events for s in self.samples if s.events is not None)

    @cached_property
    def _counted(self) -> list[GpuSample]:
        return [s for s in self.samples if s.event_totals_s]

    def counter(self, event: str) -> tuple[list[float], float | None]:
        """The readings of an event's counter, and the time between the first and the last."""
        pairs = [(s.t_s, totals[event]) for s in self._counted if event in (totals := s.event_totals_s or {})]
        span, values = span_s([t for t, _ in pairs]), [value for _, value in pairs]
        return values if span else sorted(values), span

    def share(self, *events: str) -> float | None:
        """The share of the time that any of these events held the clock down, or None where that was not reported."""
        shares = []
        for event in events:
            # The counter runs from driver load, so only its growth says anything about now.
            values, span = self.counter(event)
            if (grown := growth(values)) is not None and (span or not grown):
                shares.append(min(1.0, grown / span) if span else 0.0)
        if self.events:
            active = sum(count for seen, count in self.events.items() if not set(seen).isdisjoint(events))
            shares.append(active / self.events.total())
        return max(shares, default=None)

    def held_by(self, *events: str) -> bool:
        return (self.share(*events) or 0) >= NOTABLE_SHARE

    @property
    def braked(self) -> bool:
        return self.held_by("power_brake", "hw_slowdown")

    def how_long(self, *events: str) -> str:
        share = self.share(*events)
        return "in the one reading" if self.events.total() == 1 == share else f"for {share:.0%} of the time"

    def clock_text(self) -> str:
        """The end of a sentence, such as `, at 86 of 1,980 MHz`."""
        clock = self.working_clock_mhz or mean(self.column("sm_clock_mhz"))
        top = f" of {self.info.max_sm_clock_mhz:,}" if self.info.max_sm_clock_mhz else ""
        return "" if clock is None else f", at {clock:,.0f}{top} MHz"


def gpu_states(gpus: Sequence[GpuHistory]) -> list[GpuState]:
    several_hosts = len({history.info.host for history in gpus}) > 1
    states = []
    for history in gpus:
        gpu = history.info
        number = "GPU" if gpu.index is None else f"GPU {gpu.index}"
        name = f" ({gpu.name.removeprefix('NVIDIA ')})" if gpu.name else ""
        states.append(GpuState(history, f"{number}{name}" + (f" on {gpu.host}" if several_hosts else "")))
    return states


def listed(sentences: Sequence[str], most: int = 3) -> str:
    """A sentence for each GPU, cut short where many say much the same."""
    rest = len(sentences) - most
    if rest <= 1:
        return " ".join(sentences)
    return " ".join([*sentences[:most], f"The same holds for {rest} more GPUs."])
