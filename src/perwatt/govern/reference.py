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
# A load is three logarithms: of the requests a second, the prompt length, and the output tokens a second. Two windows
# are alike within about these differences.
LIKE_LOAD = np.array([0.5, 0.3, 0.55])
FEWEST_LIKE_WINDOWS = 3.0  # each weighted by its likeness
FURTHEST_OUTSIDE = 1.0  # in LIKE_LOAD, from the middle of those windows
# Where the windows show no slope, the ridge keeps it near zero, or near this guess: TTFT grows almost as prompts do.
RIDGE = 0.02
PROMPT_SLOPES = {"ttft": 0.85, "ttft_p95": 0.3}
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
        apart, logs = self._loads[: self._seen] - load, self._logs[: self._seen]
        weights = np.exp(-0.5 * ((apart / LIKE_LOAD) ** 2).sum(axis=1))
        total = weights.sum()
        if total < FEWEST_LIKE_WINDOWS or np.linalg.norm(weights @ apart / LIKE_LOAD) > FURTHEST_OUTSIDE * total:
            return None
        rate, prompt, output = apart.T
        # Prompts and contexts each take a share of the engine's time, so a stream's speed falls in line with them.
        for_speed = _intercept_weights(np.column_stack([np.expm1(rate + prompt), prompt, np.expm1(output)]), weights)
        for_ttft, found = _intercept_weights(apart, weights), {}
        for name, own in zip(MEANS + TAILS, logs.T, strict=True):
            if name in PROMPT_SLOPES:
                found[name] = math.exp(for_ttft @ (own - PROMPT_SLOPES[name] * prompt))
            elif (speed := for_speed @ np.exp(-own)) > 0:
                found[name] = 1 / speed
        return {name: seconds for name, seconds in found.items() if seconds > 0} if "tpot" in found else None


def _intercept_weights(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What each row's value counts for in a weighted linear fit, at the point where all features are zero."""
    terms = np.column_stack([np.ones(len(features)), features])
    weighted, ridge = terms.T * weights, np.diag([0.0, *[RIDGE] * features.shape[1]])
    return np.asarray(np.linalg.solve(weighted @ terms + ridge, np.eye(len(ridge))[0]) @ weighted)


def _load_of(window: Traffic) -> np.ndarray | None:
    if not (window.requests and window.prompt_tokens and window.output_tokens):
        return None
    rate, tokens_per_s = window.requests / window.seconds, window.output_tokens / window.seconds
    return np.array([math.log(each) for each in (rate, window.prompt_tokens / window.requests, tokens_per_s)])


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
