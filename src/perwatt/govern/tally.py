"""The result of a run so far, from its blocks. It keeps a few numbers of each, so a run can go on for years."""

import math

from msgspec import Struct

from perwatt.analysis.energy import JOULES_PER_KWH
from perwatt.govern.limits import FIGURES, FLAT_SHARE
from perwatt.govern.paired import FEWEST_PAIRS
from perwatt.govern.plan import Plan
from perwatt.govern.proof import NAMES, Block, Proof, misses
from perwatt.govern.traffic import Traffic
from perwatt.records.govern_result import Arm, Estimate, GovernResult, GovernVerdict, Period
from perwatt.records.units import format_seconds
from perwatt.tune.catalogue.idle_switch import BUSY_AFTER_ARRIVAL_S

SMALLEST_GAIN = 0.02  # as in `tune`
LONGEST_REPLY_WASHOUTS = 1.5  # for the mean reply
MOST_PERIODS = 400
YEAR_S = 365 * 86400
MOSTLY_IDLE = (
    "The server mostly idles, and a pace saves nothing then. Start it with CUDA_DISABLE_PERF_BOOST=1, or add"
    " --gpu-control. With either, the first request after a rest waits longer: see docs/idle.md."
)


class _Sums(Struct):
    """Of the measured parts of some blocks."""

    requests: float = 0.0
    seconds: float = 0.0
    joules: float = 0.0
    metered_s: float = 0.0

    @property
    def power_w(self) -> float | None:
        return self.joules / self.metered_s if self.metered_s else None

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))


class Tally:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.proof = plan, Proof(plan)
        self.seconds, self.next_block = 0.0, 0
        self.stopped: str | None = None  # the harm
        # Each of these pairs is the holdout's, and then the governed arm's.
        self._blocks, self._traffic, self._joules = [0, 0], (Traffic(), Traffic()), [0.0, 0.0]
        self._periods: list[tuple[float, list[_Sums]]] = []
        self._period_s = plan.block_s

    def add(self, block: Block) -> None:
        arm, traffic = block.governed, block.traffic
        self.proof.add(block)
        self._blocks[arm] += block.whole
        self._traffic[arm].add(traffic)
        self._joules[arm] += block.joules or 0.0
        if len(self._periods) >= MOST_PERIODS:
            self._period_s *= 2
            halves = zip(self._periods[::2], self._periods[1::2], strict=True)
            self._periods = [(start_s, [a[0] + b[0], a[1] + b[1]]) for (start_s, a), (_, b) in halves]
        if not self._periods or self.seconds - self._periods[-1][0] >= self._period_s - self.plan.block_s / 2:
            self._periods.append((self.seconds, [_Sums(), _Sums()]))
        metered_s = traffic.seconds if block.power_w else 0.0
        self._periods[-1][1][arm] += _Sums(
            traffic.requests, traffic.seconds, (block.power_w or 0) * metered_s, metered_s
        )
        self.seconds, self.next_block = self.seconds + block.seconds, block.number + 1

    def result(self, price_per_kwh: float | None, notes: list[str]) -> GovernResult:
        plan, gain = self.plan, self.proof.gain()
        verdict, reason = self._verdict(gain)
        holdout_kwh, governed_kwh = (joules / JOULES_PER_KWH for joules in self._joules)
        saved = yearly = None
        if gain and gain.high < 1:
            shares = gain.estimate, gain.low, gain.high
            saved = Estimate(*(governed_kwh * share / (1 - share) for share in shares))
            yearly = Estimate(*((holdout_kwh + governed_kwh / (1 - s)) * s * YEAR_S / self.seconds for s in shares))
        price = price_per_kwh
        return GovernResult(
            simulated=plan.simulated,
            verdict=verdict,
            reason=reason,
            duration_s=self.seconds,
            kwh=holdout_kwh + governed_kwh or None,
            gain=gain,
            governed=self._arm(governed=True),
            holdout=self._arm(governed=False),
            pairs=self.proof.pairs,
            saved_kwh=saved,
            saved_cost=Estimate(saved.estimate * price, saved.low * price, saved.high * price)
            if saved and price
            else None,
            saved_kwh_per_year=yearly,
            price_per_kwh=price,
            slo_s={slo.name: slo.seconds for slo in plan.limits.slos},
            flat=[f"{figure}_p95" for figure in plan.limits.flat],
            tolerance=plan.limits.tolerance,
            block_s=plan.block_s,
            timeline=[
                Period(start_s=at_s, rate_per_s=both.requests / both.seconds, governed_w=b.power_w, holdout_w=a.power_w)
                for at_s, (a, b) in self._periods
                if (both := a + b).seconds
            ],
            notes=[*notes, *([MOSTLY_IDLE] if not plan.gpu_control and self._mostly_idles() else [])],
        )

    def _mostly_idles(self) -> bool:
        sums = [arms[0] + arms[1] for _, arms in self._periods]
        rates = [each.requests / each.seconds / self.plan.replicas for each in sums if each.seconds]
        return sum(math.exp(-rate * BUSY_AFTER_ARRIVAL_S) for rate in rates) > len(rates) / 2

    def _arm(self, *, governed: bool) -> Arm:
        traffic = self._traffic[governed]
        ttft_s, tpot_s, e2e_s = (None if traffic.coarse else traffic.of(f).quantile(FLAT_SHARE) for f in FIGURES)
        return Arm(
            blocks=self._blocks[governed],
            requests=round(traffic.requests),
            mean_power_w=sum((arms[governed] for _, arms in self._periods), _Sums()).power_w,
            ttft_p95_s=ttft_s,
            tpot_p95_s=tpot_s,
            e2e_p95_s=e2e_s,
        )

    def _verdict(self, gain: Estimate | None) -> tuple[GovernVerdict, str]:
        if self.stopped:
            return "stopped", f"{self.stopped} The server runs by itself again."
        if not self.plan.holdout:
            return "inconclusive", "With no holdout, the saving is not measured."
        if not self.plan.gpus:
            return "inconclusive", "No GPU is metered, so the saving is not measured: see --gpus and --dcgm."
        if gain is None:
            return (
                "inconclusive",
                f"An interval needs {FEWEST_PAIRS} whole pairs of blocks, and has {self.proof.pairs}.",
            )
        if gain.high < SMALLEST_GAIN:
            return "no-change", f"Governing saves less than {SMALLEST_GAIN:.0%} within these limits."
        if gain.low <= 0 or gain.estimate < SMALLEST_GAIN:
            return "inconclusive", "The saving can't be told from noise yet. More blocks will narrow the interval."
        if doubt := self._doubt():
            return "inconclusive", f"Energy fell, but {doubt}."
        return "improved", "Governed blocks used less energy than the holdout at like load, and kept the limits."

    def _doubt(self) -> str | None:
        """A flaw in the design, or a limit that seems to be broken though that is not proved."""
        limits, (holdout, governed) = self.plan.limits, self._traffic
        if (reply_s := governed.of("e2e").mean or 0) > LONGEST_REPLY_WASHOUTS * self.plan.washout_s:
            block = format_seconds(10 * reply_s).replace(" ", "")
            return f"replies run on into the next block, which flatters the saving. Start anew with --block {block}"
        for slo in limits.slos:
            if misses(governed, slo) and not misses(holdout, slo):
                return f"the governed blocks missed the SLO for {slo.name}, which the holdout met"
        for figure in limits.flat:
            if (slower := self.proof.slowdown(figure)) and slower.estimate > limits.tolerance:
                return f"{NAMES[figure]} p95 seems {slower.estimate:.0%} higher than in the holdout"
        return None
