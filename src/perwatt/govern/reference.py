"""The latency that a server shows by itself at a given load, which flat latency is held against."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from perwatt.govern.limits import FLAT_SHARE
from perwatt.govern.traffic import Traffic
from perwatt.records.watch_status import Rates
from perwatt.watch.proved import work

# Means are exact and have little noise, so they do the steering. The tails catch what a mean hides.
MEANS, TAILS = ("ttft", "tpot"), ("ttft_p95", "tpot_p95")
KEPT_WINDOWS = 1500
# Two windows are alike within about these factors, as logarithms: in requests, prompt length and output tokens.
LIKE_LOAD = np.array([0.35, 0.3, 0.4])
FEWEST_LIKE_WINDOWS = 3.0  # each weighted by its likeness
# Where the windows show no slope, the ridge keeps it near this guess: TTFT grows almost as the prompts do.
RIDGE = 0.05
GUESSED_SLOPES = np.array([[0, 0, 0, 0], [0.85, 0, 0.3, 0], [0, 0, 0, 0]]) * LIKE_LOAD[:, None]
PAST_THE_STUDY = 1.15  # A study's heaviest load stands for loads up to this many times as heavy.

Latency = dict[str, float]  # seconds, by the names in MEANS and TAILS


def latency_of(window: Traffic) -> Latency:
    means = {figure: window.of(figure).mean for figure in MEANS}
    tails = {name: window.of(figure).quantile(FLAT_SHARE) for figure, name in zip(MEANS, TAILS, strict=True)}
    return {name: value for name, value in (means if window.coarse else means | tails).items() if value}


class Reference(Protocol):
    def learn(self, window: Traffic) -> None:
        """The server ran by itself in this window."""

    def expected(self, window: Traffic) -> Latency | None:
        """None where this load is not known."""


class Learned:
    """A local regression over the latest windows in which the server ran by itself."""

    def __init__(self) -> None:
        self._loads = np.zeros((KEPT_WINDOWS, len(LIKE_LOAD)))
        self._logs = np.zeros((KEPT_WINDOWS, len(MEANS + TAILS)))
        self._seen = 0

    def learn(self, window: Traffic) -> None:
        latency = latency_of(window)
        if (load := _load_of(window)) is not None and latency.keys() >= set(MEANS):
            row, self._seen = self._seen % KEPT_WINDOWS, self._seen + 1
            self._loads[row] = load
            self._logs[row] = [math.log(latency.get(name, math.nan)) for name in MEANS + TAILS]

    def expected(self, window: Traffic) -> Latency | None:
        if (load := _load_of(window)) is None:
            return None
        apart = self._loads[: self._seen] - load
        weights = np.exp(-0.5 * (apart**2).sum(axis=1))
        if weights.sum() < FEWEST_LIKE_WINDOWS:
            return None
        terms = np.column_stack([np.ones(len(apart)), apart])
        weighted = terms.T * weights
        ridge = np.diag([0.0, *[RIDGE] * len(LIKE_LOAD)])
        unexplained = self._logs[: self._seen] - apart @ GUESSED_SLOPES
        logs = np.linalg.solve(weighted @ terms + ridge, weighted @ unexplained)[0]
        return {name: math.exp(log) for name, log in zip(MEANS + TAILS, logs, strict=True) if math.isfinite(log)}


def _load_of(window: Traffic) -> np.ndarray | None:
    if not (window.requests and window.prompt_tokens and window.output_tokens):
        return None
    rate, tokens_per_s = window.requests / window.seconds, window.output_tokens / window.seconds
    return np.asarray(np.log([rate, window.prompt_tokens / window.requests, tokens_per_s]) / LIKE_LOAD)


class Studied:
    """The baseline of a study, at its levels of load. The live server may be faster, since it runs the recipe."""

    def __init__(self, levels: Sequence[Rates]) -> None:
        known = [(work(level), level.ttft_s, level.tpot_s) for level in levels if level.ttft_s and level.tpot_s]
        self._table = np.array(sorted(known)).reshape(-1, 3)

    def learn(self, window: Traffic) -> None:
        pass

    def expected(self, window: Traffic) -> Latency | None:
        seconds, loads = window.seconds, self._table[:, 0]
        per_s = {"prompt_tokens_per_s": window.prompt_tokens, "output_tokens_per_s": window.output_tokens}
        load = work(Rates(seconds=seconds, **{name: tokens / seconds for name, tokens in per_s.items()}))
        if not loads.size or load > PAST_THE_STUDY * loads[-1]:
            return None
        return {name: float(np.interp(load, loads, self._table[:, 1 + place])) for place, name in enumerate(MEANS)}
