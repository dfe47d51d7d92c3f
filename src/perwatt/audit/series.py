"""Series on an even grid of times, and what the audit asks of wherever they come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from perwatt.audit.selector import Matcher

Labels = dict[str, str]
Values = NDArray[np.floating]  # one for each step, and NaN where nothing was scraped
Mask = NDArray[np.bool_]
# What a step holds: a counter's growth a second, a gauge's mean, or a gauge as the last scrape of the step saw it.
Reading = Literal["rate", "mean", "last"]

STEPS_S = (5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200)
MOST_STEPS = 2200  # a week in steps of five minutes
MOST_FINE_STEPS = 22_000  # two weeks in minutes
FINE_STEP_S = 60  # The peak is that of a minute, as it is for a trace.


@dataclass(frozen=True)
class Grid:
    """Step `i` ends at `start_s + (i + 1) * step_s`, in Unix time."""

    start_s: int
    step_s: int
    count: int
    sampled_s: int | None = None  # Only so much of the end of each step is read.

    @property
    def ends_s(self) -> NDArray[np.int64]:
        return self.start_s + self.step_s * np.arange(1, self.count + 1)

    @property
    def length_s(self) -> int:
        return self.step_s * self.count

    @property
    def span_s(self) -> int:
        return self.sampled_s or self.step_s

    def blank(self) -> Values:
        return np.full(self.count, np.nan, np.float32)


@dataclass(frozen=True)
class Series:
    labels: Labels
    values: Values


@dataclass(frozen=True)
class Period:
    """When the engines were scraped, and how often."""

    start_s: float
    end_s: float
    scrape_s: float
    shortest_step_s: float


class Source(Protocol):
    """A Prometheus, or saved replies of one."""

    name: str  # for messages
    metrics: set[str]  # the names that it has
    warnings: list[str]  # its own words on replies that lack data

    def find_period(self, names: Sequence[str], only: Sequence[Matcher]) -> Period | None:
        """The part of the period asked for in which these series were scraped. Call it before `read`."""

    def labels(self, name: str, only: Sequence[Matcher]) -> list[Labels]:
        """The labels of each series of a metric."""

    def read(
        self, reading: Reading, names: Sequence[str], only: Sequence[Matcher], by: Sequence[str], grid: Grid
    ) -> list[Series]:
        """Sums over the series that agree in the labels `by`. Where two names have a value, the first counts."""


def added(one: Values, other: Values) -> Values:
    """NaN only where both are."""
    return np.where(np.isnan(one), other, one + np.nan_to_num(other))


def grid_for(period: Period) -> Grid:
    """Steps end at multiples of their length, since the caches of Thanos and Mimir move them there anyway."""
    length_s = period.end_s - period.start_s
    least_s = max(period.shortest_step_s, length_s / MOST_STEPS, min(FINE_STEP_S, length_s / 60))
    step_s = next((step for step in STEPS_S if step >= 0.95 * least_s), round(least_s))
    first, last = int(period.start_s // step_s), int(period.end_s // step_s)
    return Grid(first * step_s, step_s, max(1, last - first))


def fine_grid(grid: Grid, period: Period) -> Grid:
    """The same time, with each step cut into minutes, or into the shortest parts that the scrapes can show."""
    least_s = max(FINE_STEP_S, 0.95 * period.shortest_step_s, grid.length_s / MOST_FINE_STEPS)
    step_s = next((step for step in STEPS_S if step >= least_s and grid.step_s % step == 0), grid.step_s)
    return Grid(grid.start_s, step_s, grid.length_s // step_s)
