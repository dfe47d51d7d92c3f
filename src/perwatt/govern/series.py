"""The governor's own Prometheus series, which are served beside those of `watch`."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from perwatt.govern.policy import Setting
from perwatt.records.govern_result import Estimate, GovernResult
from perwatt.watch.series import family


def govern_series(result: GovernResult, settings: Mapping[str, Setting], *, governed: bool) -> Iterator[Metric]:
    for name, meaning, estimate in (
        ("measured_saving_ratio", "The share of energy saved against the holdout, and its 95% interval.", result.gain),
        ("measured_saved_kwh", "The energy saved in governed blocks, and its 95% interval.", result.saved_kwh),
    ):
        bounds = (([bound], getattr(estimate, bound, None)) for bound in Estimate.__struct_fields__)
        yield from family(name, meaning, ["bound"], bounds)
    yield from family("govern_active", "1 in a governed block, and 0 in the holdout.", [], [([], governed)])
    stopped = result.verdict == "stopped"
    yield from family("govern_stopped", "1 once harm has stopped the governor.", [], [([], stopped)])
    paces = (([name], setting.pace_s) for name, setting in settings.items())
    yield from family("govern_pace_seconds", "The pace asked of an engine, if any. 0 is full speed.", ["engine"], paces)
    clocks = (([name], setting.clock_mhz) for name, setting in settings.items())
    yield from family("govern_clock_megahertz", "The clock asked for an engine's GPUs, if any.", ["engine"], clocks)
