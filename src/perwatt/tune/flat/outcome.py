"""What one run says about its settings: the gain, and how much room is left under each limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from perwatt.records.load import RequestClass
from perwatt.tune.limits import Limit

# The margin that is kept inside a limit, in score, so that the proof's other requests keep it too.
PACED_MARGIN = 0.03  # under an SLO on TPOT, which a pace holds to within about 1%
SIMULATED_MARGIN = 0.04
REAL_MARGIN = 0.05  # A real baseline also differs from one start to the next.
MARGIN_SDS = 2  # A margin is taken for this many standard deviations of the noise.


@dataclass(frozen=True)
class Outcome:
    settings: dict[str, Any]
    gain: float  # in score, over the baseline
    slack: Mapping[Limit, float]  # in score; negative where the limit is broken
    simulated: bool

    def room(self, limit: Limit) -> float:
        """The slack beyond the margin."""
        return self.slack[limit] - margin(limit, self.simulated)

    def is_safe(self, limit: Limit) -> bool:
        return self.slack[limit] >= margin(limit, self.simulated) / 2

    @property
    def value(self) -> float:
        """The gain, discounted by the chance of failing a proof, less the worst violation of a limit."""
        sds = [MARGIN_SDS * slack / margin(limit, self.simulated) for limit, slack in self.slack.items()]
        chance = NormalDist().cdf(min(sds)) if sds else 1.0
        return min(self.gain, self.gain * chance) + min([0.0, *self.slack.values()])


def margin(limit: Limit, simulated: bool) -> float:
    if limit.slo_s is not None and limit.metric.quantity == "tpot":
        return PACED_MARGIN
    return SIMULATED_MARGIN if simulated else REAL_MARGIN


def distinct_limits(limits: Sequence[Limit], classes: Mapping[str, RequestClass]) -> list[Limit]:
    """An unstreamed reply's TTFT is its whole time, so its tolerance only repeats that of the end-to-end latency."""
    unstreamed = {name for name, request_class in classes.items() if not request_class.stream}
    return [
        limit
        for limit in limits
        if limit.slo_s is not None or limit.metric.quantity != "ttft" or limit.metric.request_class not in unstreamed
    ]
