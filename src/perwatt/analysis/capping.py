"""Is a GPU capped? The answer is the clock that its power limit costs: the flag flickers even far below the limit."""

from collections.abc import Sequence
from itertools import islice, pairwise
from statistics import fmean, median

from msgspec.structs import replace

from perwatt.analysis.energy import window_of
from perwatt.analysis.gpu_series import within
from perwatt.analysis.gpu_state import NOTABLE_SHARE, GpuState, gpu_states, is_working
from perwatt.analysis.series import FEWEST_READINGS, MOSTLY, column
from perwatt.records.gpu import GpuSample
from perwatt.records.run import Run

CAP = "sw_power_cap"
COSTLY = 0.03  # of the clock. An H200 at 80% of its limit loses 2.7% in bursts
NEGLIGIBLE = 0.001  # above this, a cap may still slow the prefills that it falls on
MOST_READINGS = 5000  # more would not move a median or a share
AT_LIMIT, WELL_BELOW = 0.97, 0.9  # shares of the limit


def is_capped(gpu: GpuState) -> bool | None:
    """None where the readings can't tell."""
    if not gpu.working:  # some GPUs report the cap while idle, where it costs nothing
        return False
    if (cost := clock_cost(gpu)) is not None:
        return cost >= COSTLY
    share, limit, power = gpu.share(CAP), gpu.info.power_limit_w, gpu.column("power_w", gpu.working)
    has_room = bool(limit and power and max(power) < AT_LIMIT * limit and fmean(power) < WELL_BELOW * limit)
    if share is None:
        return True if _share_at_limit(gpu) >= MOSTLY else False if has_room else None
    return False if share < NOTABLE_SHARE else None if has_room else True


def costs_nothing(gpu: GpuState) -> bool:
    return is_capped(gpu) is False and (clock_cost(gpu) or 0) < NEGLIGIBLE


def clock_cost(gpu: GpuState) -> float | None:
    """The share of its clock that the limit took while the GPU worked."""
    share, clock = gpu.share(CAP), gpu.working_clock_mhz
    if not clock or not (held := _share_at_limit(gpu) if share is None else share):
        return None
    free_mhz = _free_clock_mhz(gpu)
    return max(0.0, min(held * len(gpu.samples) / len(gpu.working), 1 - clock / free_mhz)) if free_mhz else None


def _free_clock_mhz(gpu: GpuState) -> float | None:
    """What it runs at while the limit lets it be. Many GPUs never reach their nominal top, so that comes second."""
    pairs = islice(pairwise(gpu.samples), 0, None, len(gpu.samples) // MOST_READINGS + 1)
    free = (now for before, now in pairs if is_working(now) and not _held(gpu, before, now))
    clocks = column(free, "sm_clock_mhz")
    if len(clocks) >= FEWEST_READINGS:
        return median(clocks)
    past_the_rise = [clock for clock in clocks if clock >= (gpu.working_clock_mhz or 0)]
    return gpu.info.locked_clock_mhz or gpu.info.max_sm_clock_mhz or max(past_the_rise, default=None)


def _held(gpu: GpuState, before: GpuSample, now: GpuSample) -> bool:
    if now.events is None and gpu.events:
        return True  # another listing has the flag, so this reading can't be cleared
    counted = (before.event_totals_s or {}).get(CAP) != (now.event_totals_s or {}).get(CAP)
    return counted or CAP in (now.events or ()) or _at_limit(gpu, now.power_w or 0)


def _at_limit(gpu: GpuState, watts: float) -> bool:
    return gpu.info.power_limit_w is not None and watts >= AT_LIMIT * gpu.info.power_limit_w


def _share_at_limit(gpu: GpuState) -> float:
    power = gpu.column("power_w", gpu.working) if gpu.info.power_limit_w else []
    power = power[:: len(power) // MOST_READINGS + 1]
    return sum(_at_limit(gpu, watts) for watts in power) / len(power) if power else 0


def peak_under_unused_cap_w(runs: Sequence[Run], cap_w: float) -> float | None:
    """The highest power drawn, if the cap slowed no GPU in these runs. None if it did, or if that is unknown."""
    histories = [within(history, window_of(run)) for run in runs for history in run.gpus if history.refresh_s is None]
    gpus = gpu_states([replace(history, info=replace(history.info, power_limit_w=cap_w)) for history in histories])
    if not gpus or not all(costs_nothing(gpu) and gpu.column("power_w") for gpu in gpus):
        return None
    return max(max(gpu.column("power_w")) for gpu in gpus)
