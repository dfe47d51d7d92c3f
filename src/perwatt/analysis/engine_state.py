"""An engine's readings, its replicas added up."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, pairwise
from statistics import median
from typing import Any

from msgspec.structs import replace

from perwatt.analysis.series import MOSTLY, column, growth, mean, rate, span_s
from perwatt.records.engine import EngineHistory, EngineSample
from perwatt.records.run import Run

PASSING_QUEUE = 0.1  # of those that run: a few requests always wait for the next step
GAP = 5  # times the usual interval between readings
_ADDED: tuple[str, ...] = ("running", "waiting", "prompt_tokens", "output_tokens", "finished", "preemptions")
_ADDED += ("first_tokens", "ttft_total_s", "decode_total_s")


def in_flight(sample: EngineSample) -> float:
    return (sample.running or 0) + (sample.waiting or 0)


def has_queue(sample: EngineSample) -> bool:
    return (sample.waiting or 0) > PASSING_QUEUE * (sample.running or 0)


class EngineState:
    def __init__(self, samples: list[EngineSample], replicas: int = 1) -> None:
        self.samples, self.replicas = _without_lag(samples), replicas
        self.busy = [sample for sample in self.samples if in_flight(sample)]

    def grown(self, counter: str) -> float | None:
        return growth(column(self.samples, counter))

    def busy_mean(self, gauge: str) -> float | None:
        return mean(column(self.busy, gauge))

    def busy_rate(self, counter: str) -> float | None:
        """A counter's growth a second while there were requests. Gaps in a log are left out."""
        pairs = [(a, b) for a, b in pairwise(self.samples) if span_s([a.t_s, b.t_s]) and in_flight(a) and in_flight(b)]
        usual_s = median(b.t_s - a.t_s for a, b in pairs) if pairs else 0
        steps = [(b.t_s - a.t_s, growth(column((a, b), counter))) for a, b in pairs if b.t_s - a.t_s < GAP * usual_s]
        known = [(elapsed_s, grown) for elapsed_s, grown in steps if grown is not None]
        return sum(grown for _, grown in known) / sum(elapsed_s for elapsed_s, _ in known) if known else None

    @cached_property
    def is_idle(self) -> bool:
        known = column(self.samples, "running")
        return bool(known) and not self.busy and not self.grown("output_tokens") and not self.grown("prompt_tokens")

    @cached_property
    def queued_share(self) -> float:
        return sum(map(has_queue, self.busy)) / len(self.busy) if self.busy else 0.0

    @property
    def is_queueing(self) -> bool:
        return self.queued_share >= MOSTLY

    def load_text(self) -> str:
        kv = self.busy_mean("kv_usage")
        counts = f"{self.busy_mean('running') or 0:,.0f} running and {self.busy_mean('waiting') or 0:,.0f} waiting"
        return counts if kv is None else f"{counts}, with the KV cache {kv:.0%} full"


def engine_state(replicas: Sequence[EngineHistory]) -> EngineState | None:
    series = [_without_lag(replica.samples) for replica in replicas if replica.samples]
    if len(series) < 2:
        return EngineState(series[0]) if series else None
    lead = max(series, key=len)
    aligned = [samples if len(samples) == len(lead) else _nearest(samples, lead) for samples in series]
    return EngineState([_added(moment) for moment in zip(*aligned, strict=True)], len(series))


def _without_lag(samples: list[EngineSample]) -> list[EngineSample]:
    """While lagging gauges stand still, the seconds that streams spend decoding in each second say how many run."""
    if not any(sample.gauges_lag for sample in samples):
        return samples
    corrected = []
    for _, group in groupby(samples, lambda sample: (sample.running, sample.kv_usage)):
        still = list(group)
        streams = round(rate(still, "decode_total_s") or 0)
        corrected += [replace(each, running=max(each.running or 0, streams), gauges_lag=False) for each in still]
    return corrected


def _nearest(samples: list[EngineSample], lead: list[EngineSample]) -> list[EngineSample]:
    times = [sample.t_s for sample in samples]
    places = (bisect_left(times, moment.t_s) for moment in lead)
    return [
        min(samples[max(0, place - 1) : place + 1], key=lambda sample: abs(sample.t_s - moment.t_s))
        for place, moment in zip(places, lead, strict=True)
    ]


def _added(moment: Sequence[EngineSample]) -> EngineSample:
    sums: dict[str, Any] = {field: sum(values) for field in _ADDED if (values := column(moment, field))}
    return EngineSample(t_s=moment[0].t_s, kv_usage=mean(column(moment, "kv_usage")), **sums)


def counter_growth(run: Run, counter: str) -> float | None:
    """Summed over all engines, warm-up included. None if an engine lacks the counter or has restarted."""
    series = [[getattr(sample, counter) for sample in engine.samples] for engine in run.engines]
    if not series or any(len(values) < 2 or None in values or values != sorted(values) for values in series):
        return None
    return float(sum(values[-1] - values[0] for values in series))
