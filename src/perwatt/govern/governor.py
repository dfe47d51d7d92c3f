"""One round after another: the policies of all replicas, and the blocks that they run in. It has no clock or I/O."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from perwatt.govern.policy import OWN, Policy, Setting
from perwatt.govern.proof import Block
from perwatt.govern.tally import Tally
from perwatt.govern.traffic import Reading, Traffic

ROUNDING = 0.001  # of a block: a round that comes this early still counts as on time
LONGEST_GAP = 0.1  # of a block's measured part. A block in which a source was missing for longer is left out.


class _OpenBlock:
    def __init__(self, number: int, *, governed: bool, start_s: float, due_s: float) -> None:
        self.number, self.governed, self.start_s, self.due_s = number, governed, start_s, due_s
        self.joules: float | None = None
        self.traffic = Traffic()
        self.measuring = False
        self.measured_s = self.measured_j = self.missing_s = self.acted_s = 0.0


class Governor:
    """All replicas are in the same arm at one time, since a router would move load between unlike ones."""

    def __init__(self, tally: Tally, policies: Sequence[Policy], keep: Callable[[Block], None]) -> None:
        """`keep` gets each block as it ends. After a restart, a pair that was cut in two is left out."""
        self.tally, self.policies, self._keep = tally, policies, keep
        self._plan = tally.plan
        self._now_s, self._joules = 0.0, 0.0
        self._block = self._open(tally.next_block + tally.next_block % 2, self._plan.block_s)

    @property
    def governed(self) -> bool:
        return self._block.governed

    def step(self, now_s: float, readings: Sequence[Reading | None], joules: float | None) -> list[Setting]:
        """Time and the joules of all GPUs both count from this object's start. None is a source that did not answer."""
        block, slack_s = self._block, ROUNDING * self._plan.block_s
        self._count(now_s - self._now_s, readings, joules)
        self._now_s = now_s
        if now_s >= block.due_s - slack_s:
            # After a pause, such as a suspended machine, the next block still gets its full length.
            on_time = now_s < block.due_s + self._plan.washout_s
            self._end(whole=on_time)
            self._block = self._open(block.number + 1, (block.due_s if on_time else now_s) + self._plan.block_s)
        elif now_s >= block.start_s + self._plan.washout_s - slack_s:
            block.measuring = True
        governed = self._block.governed
        return [each.step(reading, governed=governed) for each, reading in zip(self.policies, readings, strict=True)]

    def close(self) -> None:
        """Count the block that is under way, for the energy of the whole run."""
        if self._now_s > self._block.start_s:
            self._end(whole=False)

    def _open(self, number: int, due_s: float) -> _OpenBlock:
        governed = not self.tally.stopped and self._plan.is_governed(number)
        return _OpenBlock(number, governed=governed, start_s=self._now_s, due_s=due_s)

    def _count(self, seconds: float, readings: Sequence[Reading | None], joules: float | None) -> None:
        block, used_j = self._block, 0.0
        if joules is not None:
            used_j, self._joules = joules - self._joules, joules
            block.joules = (block.joules or 0.0) + used_j
        if not block.measuring:
            return
        block.measured_s += seconds
        block.measured_j += used_j
        if any(policy.setting != OWN for policy in self.policies):
            block.acted_s += seconds
        if None in readings or (joules is None and self._plan.gpus):
            block.missing_s += seconds
        for reading in filter(None, readings):
            block.traffic.add(reading.traffic)

    def _end(self, *, whole: bool) -> None:
        block, tally = self._block, self.tally
        if tally.stopped:
            return
        seconds = block.measured_s
        heard = block.missing_s < LONGEST_GAP * seconds
        latency = {figure: each for figure, each in block.traffic.latency.items() if figure != "tokens"}
        ended = Block(
            number=block.number,
            governed=block.governed,
            whole=whole and heard,
            seconds=self._now_s - block.start_s,
            joules=block.joules,
            traffic=replace(block.traffic, seconds=seconds, latency=latency),
            power_w=block.measured_j / seconds if heard and block.measured_j else None,
            acted_share=block.acted_s / seconds if seconds else 0.0,
        )
        tally.add(ended)
        tally.stopped = tally.proof.harm()
        self._keep(ended)
