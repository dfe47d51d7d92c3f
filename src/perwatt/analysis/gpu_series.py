"""One GPU's readings inside a window: their means, their peaks, and the joules that they add up to."""

from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from perwatt.records.gpu import GpuHistory

Floats = NDArray[np.float64]
Window = tuple[float, float]

FROZEN_S = 0.6  # NVML's counter ticks at least every 100 ms, and no GPU draws nothing
BLIND_S = 2.0  # the longest stretch without a reading that is bridged
MIN_REFRESHES = 10  # dcgm-exporter's readings are dated only to within one refresh, so a window needs this many.
LOCK_SLACK_MHZ = 30  # The driver rounds a locked clock to a supported one, and those lie up to 15 MHz apart.


class GpuEnergy(Struct, frozen=True, kw_only=True):
    """A GPU's joules by each method. A method that can't be trusted gives None."""

    by_counter: float | None
    by_power: float | None
    counter_fault: Literal["is missing", "reset", "froze", "gave too few readings"] | None

    @property
    def joules(self) -> float | None:
        return self.by_power if self.by_counter is None else self.by_counter


def gpu_energy(history: GpuHistory, window: Window) -> GpuEnergy:
    start, end = window
    times, joules = _around(history, "energy_j", window)
    by_power = _integral(*_around(history, "power_w", window), window, _blind_s(history))
    if len(times) == 0:
        return GpuEnergy(by_counter=None, by_power=by_power, counter_fault="is missing")
    steps = np.diff(joules)
    if (steps < 0).any():
        return GpuEnergy(by_counter=None, by_power=by_power, counter_fault="reset")
    # A repeated value is an old one, so only the first sight of each says when the counter stood there.
    ticks = np.flatnonzero(np.r_[True, steps > 0])
    stood_s = times[np.r_[ticks[1:] - 1, len(times) - 1]] - times[ticks]
    if stood_s.max() > max(FROZEN_S, history.refresh_s or 0) or len(ticks) == 1 < len(times):
        return GpuEnergy(by_counter=None, by_power=by_power, counter_fault="froze")
    times, joules = times[ticks], joules[ticks]
    # The reading before the window may itself be a repeat.
    earlier_s, earlier_j = inside(history, "energy_j", (times[0] - FROZEN_S, times[0]))
    times[0] = earlier_s[earlier_j == joules[0]].min(initial=times[0])
    if len(times) < 2 or max(times[0] - start, end - times[-1]) > _blind_s(history):
        return GpuEnergy(by_counter=None, by_power=by_power, counter_fault="gave too few readings")
    # Where the readings stop short of the window's edge, their mean power fills the rest.
    edges = np.clip(window, times[0], times[-1])
    uncovered_s = (end - start) - (edges[1] - edges[0])
    first, last = np.interp(edges, times, joules)
    grown = last - first + uncovered_s * (joules[-1] - joules[0]) / (times[-1] - times[0])
    return GpuEnergy(by_counter=float(grown), by_power=by_power, counter_fault=None)


def mean(history: GpuHistory, field: str, window: Window) -> float | None:
    """Over time, not over samples, which come unevenly."""
    total = _integral(*_around(history, field, window), window, np.inf)
    return None if total is None else total / (window[1] - window[0])


def peak(history: GpuHistory, field: str, window: Window) -> float | None:
    _, values = inside(history, field, window)
    return float(values.max()) if len(values) else None


def rise(history: GpuHistory, field: str, window: Window) -> float | None:
    """The change from the window's first reading to its last, along a fitted line: single readings flicker."""
    times, values = inside(history, field, window)
    if len(times) < 3 or times[0] == times[-1]:
        return None
    return float(np.polyfit(times - times[0], values, 1)[0] * (times[-1] - times[0]))


def within(history: GpuHistory, window: Window) -> GpuHistory:
    return replace(history, samples=[sample for sample in history.samples if window[0] <= sample.t_s <= window[1]])


def inside(history: GpuHistory, field: str, window: Window) -> tuple[Floats, Floats]:
    times, values = _around(history, field, window)
    kept = (times >= window[0]) & (times <= window[1])
    return times[kept], values[kept]


def _around(history: GpuHistory, field: str, window: Window) -> tuple[Floats, Floats]:
    """The readings inside the window, and the nearest one on each side."""
    samples = [sample for sample in history.samples if getattr(sample, field) is not None]
    times = np.array([sample.t_s for sample in samples], dtype=np.float64)
    first = max(int(np.searchsorted(times, window[0], "right")) - 1, 0)
    last = int(np.searchsorted(times, window[1], "left")) + 1
    return times[first:last], np.array([getattr(s, field) for s in samples[first:last]], dtype=np.float64)


def _blind_s(history: GpuHistory) -> float:
    gaps = np.diff([sample.t_s for sample in history.samples])
    usual_s = history.refresh_s or (float(np.median(gaps)) if len(gaps) else 0.0)
    return max(BLIND_S, 2 * usual_s)


def _integral(times: Floats, values: Floats, window: Window, blind_s: float) -> float | None:
    start, end = window
    if len(times) == 0 or end <= start:
        return None
    knots = np.r_[start, times[(times > start) & (times < end)], end]
    if max(np.diff(knots).max(), times[0] - start, end - times[-1]) > blind_s:
        return None
    heights = np.asarray(np.interp(knots, times, values))
    return float(((heights[1:] + heights[:-1]) / 2 * np.diff(knots)).sum())


def is_coarse(history: GpuHistory, window: Window) -> bool:
    return history.refresh_s is not None and history.refresh_s * MIN_REFRESHES > window[1] - window[0]
