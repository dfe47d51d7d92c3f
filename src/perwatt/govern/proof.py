"""From finished blocks to the saving, and to any harm. It has no clock and does no I/O."""

import math
from array import array

import numpy as np
from msgspec import Struct

from perwatt.govern.limits import FIGURES, FLAT_SHARE, Slo
from perwatt.govern.paired import paired_difference
from perwatt.govern.plan import Plan
from perwatt.govern.traffic import Traffic
from perwatt.pace.latency import bucket_of
from perwatt.records.govern_result import Estimate
from perwatt.records.units import format_seconds

NAMES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "end-to-end"}
TAIL_REQUESTS = 20  # A block with fewer has no p95.
MISSED_BLOCKS = 3  # So many governed blocks in a row that clearly miss an SLO stop the governor.
MISS_DEVIATIONS = 2.0
# What is kept of a block: its power, the work that arrived in a second, and then the logarithm of each latency.
POWER, RATE, PROMPT_RATE, LATENCY = range(4)
COLUMNS = LATENCY + len(FIGURES)


class Block(Struct, frozen=True, kw_only=True):
    number: int
    governed: bool
    whole: bool  # It ran to its end, and every server and GPU answered all through its measured part.
    seconds: float
    joules: float | None
    # The rest is of the measured part, after the washout.
    traffic: Traffic  # of all replicas
    power_w: float | None
    acted_share: float = 0.0  # of the time, in which any replica did not run by itself


class Proof:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rows = array("d")  # for each pair, the governed block and then the holdout block
        self._first: Block | None = None
        self._holdout: Block | None = None  # the latest
        self._missed = dict.fromkeys(plan.limits.slos, 0)
        self._harm: str | None = None

    @property
    def pairs(self) -> int:
        return len(self._rows) // (2 * COLUMNS)

    def add(self, block: Block) -> None:
        if block.whole:
            self._count_misses(block)
        first, self._first = self._first, block if block.number % 2 == 0 else None
        is_pair = first and first.number + 1 == block.number and first.governed != block.governed
        if first and is_pair and first.whole and block.whole:
            for each in (first, block) if first.governed else (block, first):
                self._rows.extend(_row(each))

    def gain(self) -> Estimate | None:
        """The share of the energy that governing saves, over the time of the pairs."""
        table = self._table(POWER)
        if not (more_w := _difference(table, POWER)):
            return None
        mean_w = float(table[:, :, POWER].mean())  # Half of these blocks were governed.

        def share(saved_w: float) -> float:
            saved_w = min(max(saved_w, -mean_w), 2 * mean_w)
            return saved_w / (mean_w + saved_w / 2) + 0.0

        return Estimate(share(-more_w.estimate), share(-more_w.high), share(-more_w.low))

    def slowdown(self, figure: str) -> Estimate | None:
        """By what share a latency's p95 is higher under the governor, at like load."""
        column = LATENCY + FIGURES.index(figure)
        if not (log := _difference(self._table(column), column)):
            return None
        return Estimate(*(math.expm1(min(each, 10.0)) for each in (log.estimate, log.low, log.high)))

    def harm(self) -> str | None:
        """In a sentence, what the governor is proved to have made worse."""
        limits = self._plan.limits
        for figure in limits.flat:
            if (slower := self.slowdown(figure)) and slower.low > limits.tolerance:
                return f"{NAMES[figure]} p95 was {slower.estimate:.0%} higher than in the holdout."
        rates = self._table(RATE)[:, :, RATE]
        # Clients that wait for each reply send fewer requests to a slower server, and that is no saving.
        shortfall = paired_difference((1 - limits.tolerance) * rates[:, 1] - rates[:, 0])
        if shortfall and shortfall.low > 0:
            fewer = 1 - rates[:, 0].sum() / rates[:, 1].sum()
            return f"{fewer:.0%} fewer requests arrived than in the holdout: the clients wait for their replies."
        if (gain := self.gain()) and gain.high < 0:
            return f"Governing used {-gain.estimate:.1%} more energy than the holdout."
        return self._harm

    def _count_misses(self, block: Block) -> None:
        if not block.governed:
            self._holdout = block
            return
        for slo, missed in self._missed.items():
            by_itself = self._holdout and misses(self._holdout.traffic, slo)
            ours = block.acted_share > 0 and not by_itself and misses(block.traffic, slo)
            self._missed[slo] = missed + 1 if ours else 0
            if self._missed[slo] >= MISSED_BLOCKS:
                limit = f"{slo.name}={format_seconds(slo.seconds)}"
                self._harm = f"{MISSED_BLOCKS} governed blocks in a row missed the SLO {limit}."

    def _table(self, column: int) -> np.ndarray:
        """By pair, arm and column: the pairs that have this column in both arms."""
        table = np.array(self._rows).reshape(-1, 2, COLUMNS)
        return table.compress(np.isfinite(table[:, :, column]).all(axis=1), axis=0)


def misses(traffic: Traffic, slo: Slo) -> bool:
    """Whether more requests were late than chance explains. The engine's own buckets can't show that."""
    histogram = traffic.of(slo.figure)
    allowed = (1 - slo.share) * histogram.count
    late = histogram.count_above(bucket_of(slo.figure, slo.seconds))
    return not traffic.coarse and late > allowed + MISS_DEVIATIONS * math.sqrt(allowed * slo.share)


def _row(block: Block) -> list[float]:
    traffic = block.traffic
    row = [block.power_w or math.nan, traffic.requests / traffic.seconds, traffic.prompt_tokens / traffic.seconds]
    for histogram in map(traffic.of, FIGURES):
        seconds = histogram.mean if traffic.coarse else histogram.quantile(FLAT_SHARE)
        row.append(math.log(seconds) if seconds and histogram.count >= TAIL_REQUESTS else math.nan)
    return row


def _difference(table: np.ndarray, column: int) -> Estimate | None:
    """Governed less holdout, at like load. Load is only what arrived, never what the governor changes."""
    if not len(table):
        return None
    rate, prompts = (table[:, :, each] / (table[:, :, each].mean() or 1) for each in (RATE, PROMPT_RATE))
    # Power climbs steeply with the first few requests, and then levels off.
    loads = np.stack([np.sqrt(rate), rate / (rate + 0.1), prompts, rate], axis=2)
    apart, level = loads[:, 0] - loads[:, 1], loads.mean(axis=1) - loads.mean(axis=(0, 1))
    covariates = np.stack([apart, level], axis=2).reshape(len(table), -1)
    return paired_difference(table[:, 0, column] - table[:, 1, column], covariates)
