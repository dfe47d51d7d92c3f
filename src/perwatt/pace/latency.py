"""The latency of requests in fine buckets, for `perwatt govern`. The engines' own buckets are too wide to show 10%."""

import math
from collections import defaultdict

from perwatt.pace.metrics import REQUESTS_METRIC, SUM_METRIC, MetricFiles

# Paced streams all lie just under their limit, so TPOT needs the finest buckets: 3% wide. `tokens` is a reply's length.
BUCKETS_PER_DOUBLING = {"ttft": 12, "tpot": 24, "e2e": 12, "tokens": 8}
SMALLEST_VALUE, LARGEST_VALUE = 1e-4, 1e6  # These bound the number of series.


def bucket_of(figure: str, value: float) -> int:
    """The number of the lowest bucket whose upper edge is at least this value."""
    return math.ceil(math.log2(min(max(value, SMALLEST_VALUE), LARGEST_VALUE)) * BUCKETS_PER_DOUBLING[figure])


def edge_of(figure: str, bucket: float) -> float:
    return float(2 ** (bucket / BUCKETS_PER_DOUBLING[figure]))


class LatencyCounts:
    """Only buckets that a request fell into exist, so a server has two or three hundred."""

    def __init__(self) -> None:
        self.counts: defaultdict[tuple[str, int], int] = defaultdict(int)
        self.sums: defaultdict[str, float] = defaultdict(float)
        self._published: dict[tuple[str, int], int] = {}

    def first_token(self, ttft_s: float) -> None:
        self._add("ttft", ttft_s)

    def last_token(self, ttft_s: float, decode_s: float, tokens: int) -> None:
        self._add("e2e", ttft_s + decode_s)
        self._add("tokens", tokens)
        if tokens > 1:
            self._add("tpot", decode_s / (tokens - 1))

    def publish(self, metrics: MetricFiles) -> None:
        """Another thread calls it, so it works on copies."""
        counts, sums = dict(self.counts), dict(self.sums)
        for (figure, bucket), count in counts.items() - self._published.items():
            metrics.set(REQUESTS_METRIC, count, {"figure": figure, "up_to": f"{edge_of(figure, bucket):.4g}"})
        for figure, total in sums.items():
            metrics.set(SUM_METRIC, total, {"figure": figure})
        self._published = counts

    def _add(self, figure: str, value: float) -> None:
        self.counts[figure, bucket_of(figure, value)] += 1
        self.sums[figure] += value
