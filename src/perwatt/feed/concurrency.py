"""How many requests one replica should have at once. No I/O and no clock of its own.

Three things set it. The engine's gauges say directly whether it has a queue. Where they are missing, or account for
too few of our requests, a search compares the throughput of rounds at different limits. Refusals put a cap on both.
"""

import math
from dataclasses import dataclass

FIRST_LIMIT = 8
QUEUE_SHARE = 1 / 3  # extra requests kept queued, as a share of those running, so that no slot idles
MIN_ELASTICITY = 0.07  # raise the limit only above this elasticity of throughput; it stops at 93% of saturation
CLEAR_ELASTICITY = 0.85  # an elasticity this high is accepted without a second round
NOISE = 0.6  # the relative noise in throughput is this over the square root of a round's requests
LEAP, PROBE = 3, 1.5  # the largest and the smallest step
LONGEST_HOLD = 16  # rounds between probes
QUICK_ROUND_S, SETTLED_ROUND_S = 0.05, 0.5  # minimum lengths, so that a brief stall cannot decide a round
ROUNDS_BEFORE_RAISING_CAP = 4  # rounds without a refusal before the cap rises
SETTLED_REQUESTS = 24  # the minimum number of requests in a settled round
ENOUGH_ENDED = 0.87  # judge a round once this share has ended, without waiting for the longest requests
# A large step is judged early from these shares of its round: see `rear_is_through`.
REAR, REAR_ENDED, LEAP_ENDED = 0.25, 0.1, 0.4
SEEN_SHARE = 0.7  # trust the gauges only if they account for this share of our requests
ABOVE_FLOOR = 1.2  # nearer than this to the floor, a step down would be lost in the noise


@dataclass(slots=True)
class _Round:
    """The requests sent in a stretch of time. Judging by whichever end first would overlook those that queue."""

    until_s: float
    wanted: int
    sent: int = 0
    ended: int = 0
    closed: bool = False
    work: float = 0.0
    share_s: float = 0.0
    rear_ended: int = 0

    def in_rear(self, place: int) -> bool:
        return (1 - REAR) * self.wanted < place <= self.wanted

    @property
    def rear_is_through(self) -> bool:
        return self.rear_ended >= REAR_ENDED * self.wanted and self.ended >= LEAP_ENDED * self.sent


Mark = tuple[_Round | None, int, float]  # a request's round, its place there, and the shares when it was sent


class ConcurrencySearch:
    def __init__(self, most: int, fixed: int | None = None) -> None:
        self.in_flight = 0
        self.busy_s = 0.0  # in_flight, summed over time
        self._most, self._fixed = most, fixed
        self._wanted = FIRST_LIMIT
        self._cap, self._cap_step, self._ended_since_refusal = most, 1, 0
        self._queued_once = False
        # Each moment is shared among the requests in flight. Work over shares is then the throughput (Little's law),
        # with no error from replies that come in waves.
        self._share_s = self._now_s = 0.0
        self._round: _Round | None = None
        self._before: tuple[int, float] | None = None  # the limit that the one in force is compared with, and its rate
        self._best_rate_per_request = 0.0
        self._settled = False  # a whole round has passed at this limit
        self._hold, self._next_hold, self._probes_down = 0, 2, True

    @property
    def limit(self) -> int:
        return self._fixed or max(1, min(self._wanted, self._cap))

    def sent(self, now_s: float) -> Mark:
        self._advance(now_s)
        self.in_flight += 1
        if self._round is None:
            self._round = self._new_round(now_s)
        current = self._round
        current.closed |= current.sent >= current.wanted and now_s >= current.until_s
        current.sent += not current.closed
        return None if current.closed else current, current.sent, self._share_s

    def ended(self, mark: Mark, now_s: float, work: float | None) -> None:
        """`work` grows with a request's tokens, and is None for one that failed."""
        self._advance(now_s)
        self.in_flight -= 1
        if work is not None:
            self._raise_cap()
        current, place, share_at_s = mark
        if current is None or current is not self._round:
            return
        current.ended += 1
        current.rear_ended += current.in_rear(place)
        if work is not None:
            current.work += work
            current.share_s += self._share_s - share_at_s
        # A leap is judged early, once its last requests are seen to get through: they would be the ones to queue.
        # A smaller step would drown in the error of that.
        leaping = not self._settled and self._before is not None and self.limit > 2 * self._before[0]
        enough = current.ended >= ENOUGH_ENDED * current.sent or (leaping and current.rear_is_through)
        if enough and current.sent >= current.wanted and now_s >= current.until_s:
            self._round = None
            if current.share_s:
                self._judge(current.work / current.share_s, current.ended)

    def refused(self) -> None:
        """Call it after `ended`. What is still in flight is what the replica was willing to take."""
        self._cap, self._cap_step, self._ended_since_refusal = max(1, min(self._cap, self.in_flight)), 1, 0

    def saw(self, running: float, waiting: float) -> None:
        """The engine's own gauges, which count other clients' requests too."""
        ours = min(running, self.in_flight)
        if not waiting and ours <= SEEN_SHARE * self.in_flight:
            return  # they are stale, or the time goes by outside the engine: the search decides
        self._queued_once |= waiting > 0
        if self._before and not self._hold:  # a step that the search can no longer judge must not stay
            self._wanted = self._before[0]
        spare = max(2, math.ceil(max(ours, self.in_flight - waiting) * QUEUE_SHARE))
        if waiting > 2 * spare:
            self._wanted = round(max(self.in_flight - waiting, 0)) + spare
        else:
            self._wanted = max(self._wanted, round(ours + spare if self._queued_once else 2 * ours))
        self.forget()

    def forget(self) -> None:
        """Discard the throughput measurements, which no longer apply."""
        self._round, self._before, self._hold, self._settled = None, None, 0, False

    def _new_round(self, now_s: float) -> _Round:
        if self._settled:
            return _Round(now_s + SETTLED_ROUND_S, max(SETTLED_REQUESTS, self.limit))
        return _Round(now_s + QUICK_ROUND_S, max(FIRST_LIMIT, self.limit // 2))

    def _judge(self, rate: float, count: int) -> None:
        limit, settled, self._settled = self.limit, self._settled, True
        self._best_rate_per_request = max(self._best_rate_per_request, rate / limit)
        # With no queueing, a limit of rate / best_rate_per_request would give this rate. Far below it, slots idle.
        floor = math.ceil(PROBE * rate / self._best_rate_per_request) + 1
        if self._hold:
            self._rest(limit, rate, floor)
        elif self._before is None or self._before[0] == limit:
            self._try(limit, rate, limit * (PROBE if self._queued_once or self._before else LEAP))
        else:
            earlier, earlier_rate = self._before
            gain, step = math.log(rate / earlier_rate), math.log(limit / earlier)
            # Just after a rise, requests have less of a queue before them than they will. Only a clear gain counts.
            if not settled and (step < 0 or gain < CLEAR_ELASTICITY * step):
                return
            pays = gain * math.copysign(1, step) > max(MIN_ELASTICITY * abs(step), NOISE / math.sqrt(count))
            if pays and step > math.log(2) and limit > ABOVE_FLOOR * floor:
                # The large step helped but mostly added queueing. It may have overshot, so try a lower limit first.
                self._probes_down = False
                self._try(limit, rate, max(floor, limit / PROBE))
            elif step > 0 and pays:
                self._next_hold = 2
                self._try(limit, rate, limit * min(LEAP, max(PROBE, LEAP * gain / step)))
            elif step < 0 and not pays and limit > floor:
                self._try(limit, rate, max(floor, limit / PROBE))
            else:
                self._stay(limit if step < 0 and not pays else max(earlier, min(floor, limit)))

    def _rest(self, limit: int, rate: float, floor: int) -> None:
        self._hold -= 1
        rate = (rate + self._before[1]) / 2 if self._before else rate
        self._before = limit, rate
        if not self._hold:
            down, self._probes_down = self._probes_down and limit > ABOVE_FLOOR * floor, not self._probes_down
            self._try(limit, rate, max(floor, limit / PROBE) if down else limit * PROBE)

    def _try(self, limit: int, rate: float, wanted: float) -> None:
        self._before, self._wanted, self._settled = (limit, rate), math.ceil(wanted), False

    def _stay(self, limit: int) -> None:
        self._before, self._wanted = None, limit
        self._hold, self._next_hold = self._next_hold, min(2 * self._next_hold, LONGEST_HOLD)

    def _raise_cap(self) -> None:
        self._ended_since_refusal += 1
        if self._cap < self._most and self._ended_since_refusal >= self.limit * (
            ROUNDS_BEFORE_RAISING_CAP if self._cap_step == 1 else 1
        ):
            self._cap, self._cap_step, self._ended_since_refusal = (
                min(self._cap + self._cap_step, self._most),
                2 * self._cap_step,
                0,
            )

    def _advance(self, now_s: float) -> None:
        if self.in_flight:
            self._share_s += (now_s - self._now_s) / self.in_flight
            self.busy_s += (now_s - self._now_s) * self.in_flight
        self._now_s = now_s
