"""The energy of a run's GPUs, and each GPU's means. Other hardware is not counted."""

from collections import defaultdict
from collections.abc import Sequence

from perwatt.analysis.gpu_series import Window, gpu_energy, mean, peak
from perwatt.records.gpu import GpuHistory
from perwatt.records.run import Run
from perwatt.records.summary import Energy, GpuSummary

JOULES_PER_KWH = 3.6e6


def window_of(run: Run) -> Window:
    return run.window_start_s, run.window_end_s


def pool_energy(
    runs: Sequence[Run], output_tokens: float, prompt_tokens: float | None, requests: float
) -> Energy | None:
    """The energy of these runs together. The counts are totals over all of them.

    None unless every GPU was measured: the joules of some would pass for the joules of all.
    """
    runs = [run for run in runs if _seconds(run) > 0]
    if not runs or not all(run.gpus for run in runs):
        return None
    hosts: defaultdict[str, float] = defaultdict(float)
    sources = set()
    for run in runs:
        for history in run.gpus:
            found = gpu_energy(history, window_of(run))
            if found.joules is None:
                return None
            hosts[history.info.host] += found.joules
            method = "integrated power" if found.by_counter is None else "counter"
            sources.add("simulated" if run.simulated else method if history.refresh_s is None else f"dcgm {method}")
    joules, seconds = sum(hosts.values()), sum(map(_seconds, runs))
    idle_w = _weighted([(_idle_w(run), _seconds(run)) for run in runs])
    per_token = joules / output_tokens if output_tokens else None
    kwh = None if per_token is None else per_token * 1e6 / JOULES_PER_KWH
    price = runs[0].price_per_kwh
    all_tokens = None if prompt_tokens is None else prompt_tokens + output_tokens
    return Energy(
        joules=joules,
        joules_per_output_token=per_token,
        mean_power_w=joules / seconds,
        idle_power_w=idle_w,
        source=" and ".join(sorted(sources)),
        joules_above_idle=None if idle_w is None else max(joules - idle_w * seconds, 0.0),
        joules_per_request=joules / requests if requests else None,
        joules_per_total_token=joules / all_tokens if all_tokens else None,
        kwh_per_million_output_tokens=kwh,
        cost_per_million_output_tokens=None if kwh is None or price is None else kwh * price,
        hosts=dict(hosts) if len(hosts) > 1 else {},
    )


def pool_gpus(runs: Sequence[Run]) -> list[GpuSummary]:
    by_gpu = defaultdict(list)
    for run in runs:
        for history in run.gpus:
            by_gpu[history.info.host, history.info.uuid].append((history, window_of(run)))
    return [_summary(parts) for parts in by_gpu.values()]


def _summary(parts: list[tuple[GpuHistory, Window]]) -> GpuSummary:
    def overall(field: str) -> float | None:
        return _weighted([(mean(history, field, window), window[1] - window[0]) for history, window in parts])

    gpu = parts[-1][0].info
    seconds = sum(end - start for _, (start, end) in parts)
    each = [gpu_energy(history, window).joules for history, window in parts]
    joules = None if None in each or seconds <= 0 else sum(filter(None, each))
    return GpuSummary(
        uuid=gpu.uuid,
        host=gpu.host,
        name=gpu.name,
        utilization_pct=overall("utilization_pct"),
        mean_power_w=None if joules is None else joules / seconds,
        sm_clock_mhz=overall("sm_clock_mhz"),
        joules=joules,
        peak_power_w=max(filter(None, (peak(history, "power_w", window) for history, window in parts)), default=None),
        power_limit_w=gpu.power_limit_w,
        temperature_c=overall("temperature_c"),
    )


def _seconds(run: Run) -> float:
    return run.window_end_s - run.window_start_s


def _idle_w(run: Run) -> float | None:
    each = [history.idle_power_w for history in run.gpus]
    return None if None in each else sum(filter(None, each))


def _weighted(pairs: list[tuple[float | None, float]]) -> float | None:
    known = [(value, weight) for value, weight in pairs if value is not None]
    total = sum(weight for _, weight in known)
    return sum(value * weight for value, weight in known) / total if total > 0 else None
