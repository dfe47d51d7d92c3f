"""What a model's requests were like: their lengths, latencies, prefix hits and acceptance.

Histograms have a hundred series a replica, so they are read only in short windows that are spread over the period.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

import numpy as np

from perwatt.audit import names
from perwatt.audit.replicas import Service
from perwatt.audit.selector import Matcher
from perwatt.audit.series import Grid, Source
from perwatt.records.load import Distribution
from perwatt.sim.acceptance import kept_shares
from perwatt.sim.traffic import TEMPLATE_TOKENS
from perwatt.workload.length_counters import Counters, lengths_in
from perwatt.workload.lengths import draw

WINDOWS = 53  # A prime, so that the windows fall on different hours of the day.
WINDOW_S = 900
_TOTALS = (
    *(
        "first_tokens",
        "ttft_total_s",
        "e2e_count",
        "e2e_total_s",
        "decode_total_s",
        "timed_tokens",
        "prompt_tokens",
        "cache_queries",
        "cache_hits",
    ),
    *("drafts", "draft_tokens", "accepted_tokens"),
)
_HISTOGRAMS = ("prompt_buckets", "output_buckets", "ttft_buckets", "e2e_buckets")


@dataclass
class Sampled:
    """Sums over the windows. Only their ratios mean anything."""

    totals: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    buckets: defaultdict[str, dict[float, float]] = field(default_factory=lambda: defaultdict(dict))  # cumulative

    def ratio(self, part: str, whole: str) -> float | None:
        return self.totals[part] / self.totals[whole] if self.totals[whole] else None

    @property
    def cached_share(self) -> float:
        """Of the prompt tokens. SGLang counts no queries."""
        return min(1.0, self.ratio("cache_hits", "cache_queries") or self.ratio("cache_hits", "prompt_tokens") or 0.0)

    @property
    def draft_tokens(self) -> int:
        """The length of a draft, or 0 without speculation."""
        return round(self.ratio("draft_tokens", "drafts") or 0)

    @property
    def acceptance(self) -> float | None:
        """The chance that a draft token is accepted, given that all before it were."""
        if not self.draft_tokens:
            return None
        chances = np.linspace(0, 1, 101)
        accepted = [sum(kept_shares(chance, self.draft_tokens)) for chance in chances]
        return round(float(np.interp(self.ratio("accepted_tokens", "drafts") or 0, accepted, chances)), 2)

    def p95_s(self, histogram: str) -> float | None:
        """Interpolated inside its bucket, as Prometheus's histogram_quantile does."""
        counts = self.buckets[histogram]
        if not counts.get(math.inf) or len(counts) < 2:
            return None
        bounds = sorted(counts)[:-1]
        below = np.maximum.accumulate([0, *(counts[bound] for bound in bounds)])
        return float(np.interp(0.95 * counts[math.inf], below, [0, *bounds]))

    def lengths(self, side: str, mean: float) -> int | Distribution:
        """Of "prompt" or "output". Without a histogram, they vary as lengths in public chat traces do."""
        counts = self.buckets[f"{side}_buckets"]
        if not (count := counts.get(math.inf)):
            return Distribution(distribution="lognormal", mean=max(mean, 1), stddev=0.8 * mean)
        counters = Counters(float, {(side, bound): 1e6 * below / count for bound, below in counts.items()})
        counters[side, "count"], counters[side, "sum"] = 1e6, 1e6 * mean
        return lengths_in(counters, side)


def shared_prefix(prompt_tokens: int | Distribution, cached_share: float) -> int | None:
    """The length of a prefix that gives this share of cache hits, where shorter prompts hit with all they have."""
    draws = Random(0)
    lengths = np.sort([draw(prompt_tokens, draws) for _ in range(2000)])
    prefixes = np.concatenate([[0], lengths[::20]])
    shares = np.minimum(lengths, prefixes[:, None]).sum(axis=1) / lengths.sum()
    tokens = round(float(np.interp(cached_share, shares, prefixes)))
    return tokens if tokens > TEMPLATE_TOKENS else None  # A chat template's first block hits in any case.


def sample_traffic(source: Source, only: Sequence[Matcher], grid: Grid) -> defaultdict[Service, Sampled]:
    if (step_s := grid.length_s // WINDOWS) > grid.step_s:
        grid = Grid(grid.start_s, step_s, WINDOWS, max(grid.step_s, min(step_s, WINDOW_S)))
    found: defaultdict[Service, Sampled] = defaultdict(Sampled)
    for name in (*_TOTALS, *_HISTOGRAMS):
        for series in source.read("rate", names.metrics_for(name, source.metrics), only, (*names.OF_MODEL, "le"), grid):
            sampled, total = found[Service.of(series.labels)], float(np.nansum(series.values))
            if name in _TOTALS:
                sampled.totals[name] += total
            elif (bound := _bound(series.labels.get("le", ""))) > 0:
                sampled.buckets[name][bound] = sampled.buckets[name].get(bound, 0) + total
    return found


def _bound(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return 0.0
