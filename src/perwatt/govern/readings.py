"""From one scrape of a replica after another to what it served between them. It has no clock and does no I/O."""

import math
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from perwatt.govern.traffic import Reading, Traffic, histograms_of
from perwatt.net.prometheus import pattern_of, series_in
from perwatt.pace.latency import BUCKETS_PER_DOUBLING, bucket_of
from perwatt.pace.metrics import REQUESTS_METRIC, SUM_METRIC
from perwatt.watch.ledger import Scrape, counters_fell

# For a server without the pacing plugin, whose clock alone is governed.
OWN_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": "ttft",
    "vllm:request_time_per_output_token_seconds": "tpot",
    "vllm:e2e_request_latency_seconds": "e2e",
    "sglang:time_to_first_token_seconds": "ttft",
    "sglang:inter_token_latency_seconds": "tpot",
    "sglang:e2e_request_latency_seconds": "e2e",
}
_FINE = pattern_of([REQUESTS_METRIC, SUM_METRIC])
_OWN = pattern_of([f"{name}_{part}" for name in OWN_HISTOGRAMS for part in ("bucket", "sum")])

Counts = defaultdict[tuple[str, int], float]
Sums = defaultdict[str, float]


class Reader:
    def __init__(self, *, controlled: bool) -> None:
        """`controlled` says that the governor writes a control file for this replica."""
        self._controlled = controlled
        self._last: Scrape | None = None
        self._lines: set[str] = set()
        self._values: dict[tuple[str, ...], float] = {}

    def read(self, scrape: Scrape, text: str, *, gpu_busy: bool) -> Reading | None:
        """None where the replica did not answer. The first scrape of each of its processes shows no traffic."""
        if not scrape.ranks:
            return None
        last, self._last = self._last, scrape
        if last and (
            last.started != scrape.started or last.ranks.keys() != scrape.ranks.keys() or counters_fell(last, scrape)
        ):
            last, self._lines, self._values = None, set(), {}
        ranks = scrape.ranks.values()
        can_pace = self._controlled and all(rank.pace_s is not None and not rank.pace_obstacle for rank in ranks)
        fine = _part_with(text, REQUESTS_METRIC) + _part_with(text, SUM_METRIC)
        latency = histograms_of(*(self._fine(fine) if fine or can_pace else self._coarse(text)))
        running, waiting = (sum(getattr(rank, gauge) or 0 for rank in ranks) for gauge in ("running", "waiting"))
        now = Reading(traffic=Traffic(), running=running, waiting=waiting, can_pace=can_pace, gpu_busy=gpu_busy)
        if last is None:
            return now

        def grown(counter: str) -> float:
            after, before = (
                sum(getattr(rank, counter) or 0 for rank in each.ranks.values()) for each in (scrape, last)
            )
            return float(after - before)

        traffic = Traffic(
            seconds=scrape.t_s - last.t_s,
            requests=grown("first_tokens"),
            prompt_tokens=grown("prompt_tokens"),
            output_tokens=grown("output_tokens"),
            latency=latency,
            coarse=bool(latency) and not fine,
        )
        return replace(now, traffic=traffic)

    def _fine(self, text: str) -> tuple[Counts, Sums]:
        counts, sums = Counts(float), Sums(float)
        lines = set(text.split("\n"))
        changed, self._lines = lines - self._lines, lines  # Most buckets stay as they were, and parsing costs most.
        for name, labels, grown in self._growth(series_in("\n".join(changed), _FINE)):
            if (figure := labels.get("figure", "")) not in BUCKETS_PER_DOUBLING:
                continue
            if name == SUM_METRIC:
                sums[figure] += grown
            elif grown > 0 and 0 < (edge := _number(labels.get("up_to"))) < math.inf:
                counts[figure, round(math.log2(edge) * BUCKETS_PER_DOUBLING[figure])] += grown
        return counts, sums

    def _coarse(self, text: str) -> tuple[Counts, Sums]:
        """Each request counts at its bucket's upper edge, so no limit seems to have more room than it has."""
        counts, sums = Counts(float), Sums(float)
        at_most: defaultdict[tuple[str, float], float] = defaultdict(float)
        for name, labels, grown in self._growth(series_in(text, _OWN)):
            family, _, part = name.rpartition("_")
            if part == "sum":
                sums[OWN_HISTOGRAMS[family]] += grown
            elif (edge := _number(labels.get("le"))) > 0:
                at_most[OWN_HISTOGRAMS[family], edge] += grown
        below = Sums(float)
        for (figure, edge), count in sorted(at_most.items()):
            if count > below[figure]:
                counts[figure, bucket_of(figure, edge)] += count - below[figure]
                below[figure] = count
        return counts, sums

    def _growth(
        self, series: Iterator[tuple[str, dict[str, str], float]]
    ) -> Iterator[tuple[str, dict[str, str], float]]:
        for name, labels, value in series:
            key = (name, *labels.values())
            yield name, labels, value - self._values.get(key, 0.0)
            self._values[key] = value


def _part_with(text: str, name: str) -> str:
    """From the first line of a series to its last."""
    if (start := text.find(f"\n{name}{{")) < 0:
        return ""
    end = text.find("\n", text.rfind(f"\n{name}{{") + 1)
    return text[start:end] if end > 0 else text[start:]


def _number(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return math.nan
