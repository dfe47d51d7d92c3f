"""What one replica served in a stretch of time."""

from collections.abc import Mapping

from msgspec import Struct

from perwatt.pace.latency import edge_of


class Histogram(Struct):
    """Requests by the buckets of `pace/latency.py`. Counts are fractions once they have faded."""

    figure: str
    counts: dict[int, float] = {}
    count: float = 0.0
    total: float = 0.0

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count and self.total > 0 else None

    def add(self, other: "Histogram") -> None:
        counts = self.counts
        for bucket, count in other.counts.items():
            counts[bucket] = counts.get(bucket, 0) + count
        self.count += other.count
        self.total += other.total

    def fade(self, kept: float) -> None:
        self.counts = {bucket: count * kept for bucket, count in self.counts.items() if count * kept > 1e-3}
        self.count, self.total = sum(self.counts.values()), self.total * kept

    def quantile(self, share: float) -> float | None:
        """Requests are taken to lie evenly within a bucket."""
        above = (1 - share) * self.count
        for bucket in sorted(self.counts, reverse=True):
            if (count := self.counts[bucket]) > above:
                return edge_of(self.figure, bucket - above / count)
            above -= count
        return None

    def count_above(self, bucket: int) -> float:
        return sum(count for each, count in self.counts.items() if each > bucket)


class Traffic(Struct, kw_only=True):
    seconds: float = 0.0
    # Requests and prompt tokens are counted at the first token, which a pace does not delay.
    requests: float = 0.0
    prompt_tokens: float = 0.0
    output_tokens: float = 0.0
    latency: dict[str, Histogram] = {}  # by figure
    coarse: bool = False  # The engine's own buckets were used, each at its upper edge. The means are still exact.

    @property
    def finished(self) -> float:
        return self.of("e2e").count

    def of(self, figure: str) -> Histogram:
        return self.latency.get(figure) or Histogram(figure)

    def add(self, other: "Traffic") -> None:
        self.seconds += other.seconds
        self.requests += other.requests
        self.prompt_tokens += other.prompt_tokens
        self.output_tokens += other.output_tokens
        self.coarse |= other.coarse
        for figure, histogram in other.latency.items():
            if figure not in self.latency:
                self.latency[figure] = Histogram(figure)
            self.latency[figure].add(histogram)


class Reading(Struct, frozen=True, kw_only=True):
    """One replica in one round."""

    traffic: Traffic  # since the last round
    running: float
    waiting: float
    can_pace: bool = True
    gpu_busy: bool = False


def histograms_of(counts: Mapping[tuple[str, int], float], sums: Mapping[str, float]) -> dict[str, Histogram]:
    found: dict[str, Histogram] = {}
    for (figure, bucket), count in counts.items():
        if figure not in found:
            found[figure] = Histogram(figure, total=sums.get(figure, 0.0))
        found[figure].counts[bucket] = count
        found[figure].count += count
    return found
