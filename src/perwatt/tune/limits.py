"""What a setting may not do: break an SLO, or worsen a class's p95 or the throughput past the tolerance."""

from collections.abc import Sequence

from msgspec import Struct

from perwatt.analysis.latency import latency_interval
from perwatt.analysis.score import from_share, lead, score, score_of
from perwatt.records.metric import TAILS, THROUGHPUT, Metric
from perwatt.records.reasons import Breach
from perwatt.records.run import Run
from perwatt.records.study import Study
from perwatt.records.summary import Summary


class Limit(Struct, frozen=True):
    metric: Metric
    slo_s: float | None = None
    tolerance: float = 0.0  # of the baseline's metric, where there is no SLO

    def floor(self, baseline: float) -> float:
        """The lowest score that is allowed beside a baseline of this score."""
        if self.slo_s is not None:
            return score(self.metric, self.slo_s)
        return baseline + from_share(self.metric, -self.tolerance)

    def slack(self, summary: Summary, baseline: Summary) -> float | None:
        """The score to spare: negative where the limit is broken, None where a metric is missing."""
        own, base = score_of(summary, self.metric), score_of(baseline, self.metric)
        return None if own is None or (base is None and self.slo_s is None) else own - self.floor(base or 0.0)

    def broken(self, summary: Summary, baseline: Summary) -> bool:
        slack = self.slack(summary, baseline)
        return slack is not None and slack < -1e-9

    def breach(self, summary: Summary, baseline: Summary) -> Breach:
        seen, gained = self.metric.value(summary) or 0.0, lead(self.metric, baseline, summary)
        return Breach(self.metric.name, seen, gained, self.slo_s, self.tolerance)


def limits_of(study: Study) -> list[Limit]:
    limits = [Limit(THROUGHPUT, tolerance=study.tolerance)]
    for name, request_class in study.workload.items():
        limits += [Limit(Metric.parse(metric, name), slo_s=bound) for metric, bound in request_class.limits.items()]
        limits += [
            Limit(Metric.parse(tail, name), tolerance=study.tolerance)
            for tail in TAILS
            if tail not in request_class.slo
        ]
    return limits


def breaches(limits: Sequence[Limit], summary: Summary, baseline: Summary) -> list[Breach]:
    """The furthest past its limit first."""
    broken = [limit for limit in limits if limit.broken(summary, baseline)]
    broken.sort(key=lambda limit: limit.slack(summary, baseline) or 0.0)
    return [limit.breach(summary, baseline) for limit in broken]


def latency_bounds(run: Run, limits: list[Limit]) -> dict[Metric, tuple[float, float]]:
    """The 95% interval of each latency that has a limit, from this run's requests alone."""
    latencies = [limit.metric for limit in limits if limit.metric != THROUGHPUT]
    return {metric: interval for metric in latencies if (interval := latency_interval(run, metric))}
