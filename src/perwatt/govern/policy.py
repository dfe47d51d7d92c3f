"""The controller of one replica. It has no clock and does no I/O: the command and the simulator both run it.

All its settings lie on one ladder. From level 0 to 1 the pace goes from full speed to the slowest that the limits
allow, and from 1 to 2 the clock goes from the top to its floor. The policy climbs slowly while every limit has room,
steps back when one is at risk, and jumps to the bottom under a burst.
"""

import math

from msgspec import Struct

from perwatt.govern.alarms import Bursts, LateRequests, Staleness
from perwatt.govern.flat import AIM, FlatLatency
from perwatt.govern.idle import Idling
from perwatt.govern.limits import Limits
from perwatt.govern.reference import Learned, Reference, Studied
from perwatt.govern.traffic import Reading, Traffic
from perwatt.pace.rule import SLOWEST_S

# Below this share of the top clock the voltage falls no further, so a busy GPU would save little and lose headroom.
CLOCK_FLOOR = 0.55
CLOCK_STEP_MHZ = 15
PACE_AIM = {"tpot": 0.95, "e2e": 0.9}  # of an SLO
FLAT_PACE_RANGE = 0.2
SMALLEST_PACE_CHANGE = 0.015  # Each change restarts the schedules of the streams.
PACE_CLIMB, CLOCK_CLIMB = 0.2, 0.06  # levels in one window
WINDOW_REQUESTS, FEWEST_REQUESTS, LONGEST_WINDOWS = 20, 5, 4
RECENT_REQUESTS = 500
MOST_UNKNOWN_WINDOWS = 2


class Setting(Struct, frozen=True):
    """None is the server's own pace, or the clock as it was found. A pace of 0 is full speed."""

    pace_s: float | None = None
    clock_mhz: int | None = None
    asleep: bool = False  # The clock is the idle one, so call `wake` as soon as the GPU has work.


OWN = Setting()


class Clocks(Struct, frozen=True):
    lowest_mhz: int
    top_mhz: int


class Policy:
    def __init__(
        self,
        limits: Limits,
        clocks: Clocks | None,
        window_s: float,
        start: Setting = OWN,
        reference: Reference | None = None,
    ) -> None:
        """`clocks` is None where the clock is left alone. `start` is a study's recipe, and `reference` its baseline."""
        self._limits, self._clocks, self._window_s = limits, clocks, window_s
        self._reference = (reference or Learned()) if limits.flat else None
        self._flat, self._late = FlatLatency(limits), [LateRequests(slo) for slo in limits.slos]
        self._bursts, self._staleness, self._idling = Bursts(), Staleness(), Idling(limits)
        self._flat_decoding = bool({"tpot", "e2e"} & set(limits.flat))
        # A lower clock saves more than a pace does with the few percent that flat latency leaves.
        self._paces = not (self._flat_decoding and clocks and not isinstance(reference, Studied))
        self._bottom, self._top = 0.0 if self._paces else 1.0, 2.0 if clocks else 1.0
        self._level = 1.0 + (self._level_of(start.clock_mhz) if start.clock_mhz else 0.0)
        self._window, self._recent = Traffic(), Traffic()
        self._unknown_windows = MOST_UNKNOWN_WINDOWS if limits.flat and start == OWN else 0
        self._own_tpot_s: float | None = None  # the reference's, at the latest load
        self._proved_pace_s = start.pace_s or 0.0
        self._slowest_pace_s = self._slowest_allowed_s() or start.pace_s
        self._pace_s: float | None = None
        self._hold_s = 0.0  # until the next climb
        self._settling_s = 0.0  # until the replies that end are those of the setting in force
        self._can_pace = True
        self.setting = OWN

    def step(self, reading: Reading | None, *, governed: bool) -> Setting:
        """The setting for the next round. `reading` is None where the replica's metrics could not be read."""
        if reading is None or self._staleness.is_stale(reading):
            self._give_way(math.inf)
            self._idling.wake()
            return self._put(OWN)
        self._can_pace = reading.can_pace
        self._hold_s -= reading.traffic.seconds
        if self._bursts.sees_one(reading):
            self._give_way(math.inf)
        if self.setting != OWN or governed:
            for late in self._late:
                if step := late.step_back(reading.traffic):
                    self._give_way(step if step < 1 else math.inf)
        self._add_to_window(reading.traffic, governed=governed)
        sleeps = self._idling.sleeps(reading, self._recent, governed=governed) if self._clocks else False
        if not governed:
            return self._put(OWN)
        setting = self._on_the_ladder()
        return self._put(Setting(setting.pace_s, self._clocks.lowest_mhz, True) if sleeps and self._clocks else setting)

    def wake(self) -> Setting:
        self._idling.wake()
        return self._put(self._on_the_ladder()) if self.setting.asleep else self.setting

    def _put(self, setting: Setting) -> Setting:
        if (setting == OWN) != (self.setting == OWN):
            self._window, self._settling_s = Traffic(), self._window_s
        self.setting = setting
        return setting

    def _give_way(self, levels: float) -> None:
        self._level = max(self._bottom, self._level - levels)
        self._hold_s = self._window_s
        if levels == math.inf:
            self._flat = FlatLatency(self._limits)

    def _add_to_window(self, traffic: Traffic, *, governed: bool) -> None:
        if self._settling_s > 0 and self._reference:
            self._settling_s -= traffic.seconds
            return
        window = self._window
        window.add(traffic)
        windows = window.seconds / self._window_s
        enough = FEWEST_REQUESTS if self._reference else 1
        if windows >= 1 and window.finished >= (enough if windows >= LONGEST_WINDOWS else WINDOW_REQUESTS):
            self._window = Traffic()
            self._judge(window, governed=governed)
        elif not (window.requests or window.latency or window.output_tokens):
            window.seconds = min(window.seconds, self._window_s)  # A silent night is no part of the morning's load.

    def _judge(self, window: Traffic, *, governed: bool) -> None:
        for histogram in self._recent.latency.values():
            histogram.fade(math.exp(-window.finished / RECENT_REQUESTS))
        self._recent.add(window)
        highest = self._top
        if self._reference:
            if self.setting == OWN:
                self._reference.learn(window)
            expected = self._reference.expected(window)
            self._unknown_windows = 0 if expected else self._unknown_windows + 1
            self._own_tpot_s = expected["tpot"] if expected else self._own_tpot_s
            if expected and governed:
                level = self._level if self.setting != OWN else self._bottom
                highest = min(highest, self._flat.fitting_level(window, expected, level))
            else:
                highest = self._level if self._flat_decoding or self._level > 1 else 1.0
        self._slowest_pace_s = self._slowest_allowed_s() or self._slowest_pace_s
        if governed:
            has_room = self._hold_s <= 0 and all(late.has_room for late in self._late)
            level = self._level
            if has_room:
                level = min(1.0, level + PACE_CLIMB) if level < 1 else level + CLOCK_CLIMB
            self._level = max(self._bottom, min(level, highest))

    def _slowest_allowed_s(self) -> float | None:
        """None where no limit says how slow a stream may be, or too little has been seen to tell."""
        paces = []
        if self._flat_decoding:
            if self._own_tpot_s is None:
                return None
            # Under speculation most streams run ahead of their pace, so a proved pace may be slower than the mean.
            paces.append(max(self._own_tpot_s * (1 + AIM * self._limits.tolerance), self._proved_pace_s))
        for slo in self._limits.slos:
            if slo.figure == "tpot":
                paces.append(PACE_AIM["tpot"] * slo.seconds)
            elif slo.figure == "e2e":
                share = (1 + slo.share) / 2
                tokens, ttft_s = (self._recent.of(figure).quantile(share) for figure in ("tokens", "ttft"))
                if not tokens:
                    return None
                paces.append(max(0.0, PACE_AIM["e2e"] * slo.seconds - (ttft_s or 0.0)) / tokens)
        return min(*paces, SLOWEST_S) if paces else None

    def _on_the_ladder(self) -> Setting:
        # At a load that the reference does not know, the server runs by itself, and so shows it. A pace hardly moves
        # TTFT, so it does not wait for that figure alone.
        unknown = self._unknown_windows >= MOST_UNKNOWN_WINDOWS
        if unknown and (self._flat_decoding or not self._slowest_pace_s):
            return OWN
        pace_s = None
        if self._paces and self._can_pace and self._slowest_pace_s is not None:
            share = min(1.0, self._level)
            if self._flat_decoding and share:  # Only a pace near the server's own speed changes anything.
                share = 1 - FLAT_PACE_RANGE * (1 - share)
            pace_s = share * self._slowest_pace_s
            if self._pace_s and 0 <= pace_s / self._pace_s - 1 < SMALLEST_PACE_CHANGE:
                pace_s = self._pace_s
        self._pace_s = pace_s
        return Setting(pace_s, None if unknown else self._clock_at(self._level - 1))

    def _clock_at(self, level: float) -> int | None:
        """Equal steps of level make a step of the engine equally longer."""
        if not self._clocks or level <= 0:
            return None
        top_mhz = self._clocks.top_mhz
        below_mhz = top_mhz - top_mhz / (1 + level * (1 / CLOCK_FLOOR - 1))
        clock_mhz = max(self._clocks.lowest_mhz, top_mhz - int(below_mhz // CLOCK_STEP_MHZ) * CLOCK_STEP_MHZ)
        return clock_mhz if clock_mhz < top_mhz else None

    def _level_of(self, clock_mhz: int) -> float:
        if not self._clocks:
            return 0.0
        return min(1.0, max(0.0, (self._clocks.top_mhz / clock_mhz - 1) / (1 / CLOCK_FLOOR - 1)))
