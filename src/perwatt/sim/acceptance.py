"""How many draft tokens a speculative step keeps. The simulator makes no text, so this is assumed, and drawn by chance.

A class's `acceptance` is the mean chance that a draft token is kept, given that those before it were. Each request
draws a chance of its own around that mean, and each of its steps then draws how many tokens it gains.
"""

from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from perwatt.records.load import RequestClass


class Assumed(NamedTuple):
    """An acceptance, and the range in which a real one plausibly lies."""

    low: float
    mean: float
    high: float


# For chat. docs/figures.md has the published figures behind those of the trained heads. A look-up's is a guess: it
# hardly ever hits in fresh prose, and often where a reply copies its prompt.
DEFAULTS = {
    "ngram": Assumed(0.0, 0.2, 0.4),
    "eagle": Assumed(0.5, 0.65, 0.8),
    "draft_model": Assumed(0.5, 0.65, 0.8),
    "mtp": Assumed(0.55, 0.7, 0.85),
}
GIVEN_ERROR = 0.05  # An acceptance that the user gives was measured on some text, and other days bring other text.
# Requests' chances follow a beta distribution of this concentration: a standard deviation of 0.1 around a mean of 0.7.
CONCENTRATION = 20
# A head's later drafts rest on its own guesses. Those after the third keep this share of the chance.
EARLY_DRAFTS, LATE_DRAFT_SHARE = 3, 0.88


def assumed_for(request_class: RequestClass, method: str) -> Assumed:
    if (given := request_class.acceptance) is None:
        return DEFAULTS[method]
    return Assumed(max(0.0, given - GIVEN_ERROR), given, min(1.0, given + GIVEN_ERROR))


def draw_chance(draws: Random, mean: float) -> float:
    """One request's own acceptance."""
    return draws.betavariate(CONCENTRATION * mean, CONCENTRATION * (1 - mean)) if 0 < mean < 1 else mean


def kept_shares(chance: float, drafts: int) -> list[float]:
    """For each draft token, the share of steps that keep it."""
    shares, share = [], 1.0
    for position in range(drafts):
        share *= chance if position < EARLY_DRAFTS else chance * LATE_DRAFT_SHARE
        shares.append(share)
    return shares


def draw_path(draws: np.random.Generator, chance: float, drafts: int, tokens: int) -> NDArray[np.int64]:
    """The tokens that a reply has gained after 0, 1, 2, ... steps, up to the step that makes the last of `tokens`."""
    gains = drafts + 1 - np.array(kept_shares(chance, drafts)[::-1]).searchsorted(draws.random(tokens + 1), "right")
    gains[0] = 0
    path = gains.cumsum()
    path = path[: path.searchsorted(tokens) + 1]
    path[-1] = tokens
    return path
