"""The mean difference within randomised pairs, adjusted for load, with an interval that is valid at every look.

The estimate is the intercept of a regression of the pairs' differences on their differences in load, and on their
centred mean loads (Fogarty, Biometrika 2018). The first terms remove the luck of the draw. The second keep an effect
that varies with load from passing for noise. The interval is the confidence sequence of a t statistic under a normal
mixture (Lindon, Ham, Tingley and Bojinov, "Anytime-valid linear models", 2022).
"""

import math

import numpy as np

from perwatt.records.govern_result import Estimate

ALPHA = 0.05
MIXTURE_PAIRS = (
    0.25  # The mixture's precision. A small one gives a first interval at four pairs, for a wider one later.
)
FEWEST_PAIRS = 4
PAIRS_PER_TERM = 4
RIDGE = 0.002  # Without it, the first busy pair after a quiet night is fitted exactly, and its noise goes unseen.


def paired_difference(differences: np.ndarray, covariates: np.ndarray | None = None) -> Estimate | None:
    """`covariates` has a column for each term, the most useful first: as many are used as the pairs can carry."""
    pairs = len(differences)
    if pairs < FEWEST_PAIRS:
        return None
    terms = np.ones((pairs, 1))
    if covariates is not None:
        terms = np.column_stack([terms, covariates[:, : (pairs - 2) // PAIRS_PER_TERM]])
    squares = terms.T @ terms
    ridge = RIDGE * squares.diagonal() + 1e-12
    ridge[0] = 0.0
    solver = np.linalg.solve(squares + np.diag(ridge), terms.T)
    fitted = solver @ differences
    residuals = differences - terms @ fitted
    freedom = pairs - terms.shape[1]
    leverage = np.einsum("ij,ji->i", terms, solver)
    # The usual variance fails where noise grows with load. The robust one (HC3) fits each pair from the rest.
    usual = (solver[0] ** 2).sum() * (residuals**2).sum() / freedom
    robust = ((solver[0] * residuals / (1 - leverage)) ** 2).sum()
    reach = _critical_t(pairs, freedom) * math.sqrt(max(usual, robust))
    return Estimate(float(fitted[0]), float(fitted[0] - reach), float(fitted[0] + reach))


def _critical_t(pairs: int, freedom: int) -> float:
    """The t at which the mixture's likelihood ratio reaches 1 / ALPHA."""
    shrunk = MIXTURE_PAIRS / (MIXTURE_PAIRS + pairs)
    root = (ALPHA**2 * shrunk) ** (1 / (freedom + 1))
    return math.sqrt(freedom * (1 - root) / (root - shrunk))
