"""The status as Prometheus series. A figure that is not known has no series."""

from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from perwatt.records.watch_status import Rates, WatchStatus

# Name, the field that holds it, and its meaning. A name that ends in _total is a counter's.
_OF_ALL = [
    ("output_tokens_total", "output_tokens", "Tokens made by all engines since the watch began."),
    ("prompt_tokens_total", "prompt_tokens", "Prompt tokens of all engines since the watch began."),
    ("estimated_saved_joules", "estimated_saved_joules", "Estimate: the baseline's energy at like load, less ours."),
]
_OF_THE_WINDOW = [
    ("joules_per_output_token", "joules_per_output_token", "GPU energy for each output token, over the window."),
    ("mean_ttft_seconds", "ttft_s", "Mean time to first token, over the window."),
    ("mean_tpot_seconds", "tpot_s", "Mean time for each later token, over the window."),
]
_OF_A_GPU = [
    ("gpu_energy_joules_total", "joules", "Energy of a GPU since the watch began."),
    ("gpu_power_watts", "power_w", "Power of a GPU."),
    ("gpu_sm_clock_megahertz", "sm_clock_mhz", "Clock of a GPU."),
]
_OF_AN_ENGINE = [
    ("engine_output_tokens_total", "output_tokens", "Tokens made by an engine since the watch began."),
    ("engine_restarts_total", "restarts", "Restarts of an engine since the watch began."),
    ("engine_running_requests", "running", "Requests that an engine is serving."),
    ("engine_waiting_requests", "waiting", "Requests in an engine's queue."),
    ("engine_kv_cache_ratio", "kv_usage", "Share of an engine's KV cache in use."),
    ("engine_pace_seconds", "pace_s", "An engine's own pace for each token."),
]


def series_of(status: WatchStatus) -> Iterator[Metric]:
    gpus, engines, findings = status.gpus, status.engines, status.findings
    for table, owner in ((_OF_ALL, status), (_OF_THE_WINDOW, status.window or Rates(seconds=0))):
        for name, field, meaning in table:
            yield from family(name, meaning, [], [([], getattr(owner, field))])
    for name, field, meaning in _OF_A_GPU:
        yield from family(name, meaning, ["uuid"], (([gpu.uuid], getattr(gpu, field)) for gpu in gpus))
    for name, field, meaning in _OF_AN_ENGINE:
        yield from family(name, meaning, ["engine"], (([each.name], getattr(each, field)) for each in engines))
    answering = (
        ([gpu.uuid, gpu.name, gpu.host, "" if gpu.index is None else str(gpu.index)], gpu.joules is not None)
        for gpu in gpus
    )
    yield from family("gpu_up", "1 while a GPU answers.", ["uuid", "model", "host", "gpu"], answering)
    yield from family("engine_up", "1 while an engine answers.", ["engine"], (([e.name], not e.fault) for e in engines))
    off = (([e.name, reason], share) for e in engines for reason, share in (e.pace_off or {}).items())
    yield from family(
        "engine_pace_off_ratio", "Share of an engine's busy time that pacing was off.", ["engine", "reason"], off
    )
    codes = sorted({finding.code for finding in findings})
    problems = sorted({finding.code for finding in findings if finding.severity == "problem"})
    yield from family("finding", "1 for each of the doctor's findings.", ["code"], (([code], 1) for code in codes))
    yield from family("problem", "1 for each finding that is a problem.", ["code"], (([code], 1) for code in problems))
    drifted = (([each.figure], each.drifted) for each in status.drift)
    yield from family("drift", "1 where a figure has parted from the study's, else 0.", ["figure"], drifted)
    ratios = (([each.figure], each.ratio) for each in status.drift)
    yield from family("study_ratio", "A figure now, over the study's at like load.", ["figure"], ratios)


def family(
    name: str, meaning: str, labels: list[str], values: Iterable[tuple[list[str], float | None]]
) -> Iterator[Metric]:
    series = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
        f"perwatt_{name}", meaning, labels=labels
    )
    for names, value in values:
        if value is not None:
            series.add_metric(names, float(value))
    if series.samples:
        yield series
