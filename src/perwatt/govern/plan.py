"""The design of the experiment, which is fixed before it starts: which block is governed, and what counts."""

import math
import random

from msgspec import Struct

from perwatt.govern.limits import Limits


class Plan(Struct, frozen=True, kw_only=True):
    """A run goes on after a restart only under the same plan."""

    seed: int
    block_s: float
    holdout: float  # the share of the blocks, at most a half
    limits: Limits
    gpu_control: bool
    replicas: int
    gpus: int
    simulated: bool = False

    @property
    def washout_s(self) -> float:
        """The start of each block does not count, since replies that began under the other arm are still running."""
        return min(self.block_s / 3, max(60.0, self.block_s / 10))

    @property
    def window_s(self) -> float:
        """The policy judges latency this often, where there are enough requests."""
        return min(20.0, self.block_s / 10)

    def is_tested(self, pair: int) -> bool:
        """Whether this pair of blocks has a holdout block. The first always has, and the others are spread evenly."""
        if not self.holdout:
            return False
        spacing = 1 / (2 * self.holdout)
        near = math.floor(pair / spacing)
        return any(self._tested_in(cycle, spacing) == pair for cycle in (near, near + 1))

    def is_governed(self, block: int) -> bool:
        pair, place = divmod(block, 2)
        return not self.is_tested(pair) or place == random.Random(f"{self.seed} order {pair}").randrange(2)

    def _tested_in(self, cycle: int, spacing: float) -> int:
        """A random pair of each cycle, so that the holdout can't keep step with traffic that repeats."""
        first, end = math.floor(cycle * spacing), math.floor((cycle + 1) * spacing)
        return random.Random(f"{self.seed} cycle {cycle}").randrange(first, max(end, first + 1)) if cycle else 0
