"""The settings that the model scores at each step: all of them, or a sample where there are too many."""

import numpy as np

from perwatt.tune.model.gp import Points
from perwatt.tune.model.surrogate import Surrogate

MOST_SCORED = 10_000  # Scoring so many takes a fraction of a second.
NEARBY = 4000
LEADERS = 5
CROSSES = 8  # Mixing the leaders' values reaches regions that are far from each of them.


def shortlist(surrogate: Surrogate) -> Points:
    runner, space = surrogate.runner, surrogate.space
    if space.size <= MOST_SCORED:
        return space.every_point()
    random = np.random.default_rng([runner.study.seed, len(runner.journal.events)])
    tried = space.points(run.settings for run in runner.runs)
    worth = surrogate.gain(tried)[0] + np.log(surrogate.holds(tried) + 1e-6)
    leaders = tried[np.argsort(-worth)[:LEADERS]]
    crosses = np.take_along_axis(leaders, random.integers(len(leaders), size=(CROSSES, len(space.sizes))), axis=0)
    centres = np.vstack([leaders, tried[:1], crosses])
    # A few knobs change at a time. A quarter of the sample keeps the engine that is up.
    points = centres[random.integers(len(centres), size=NEARBY)]
    changes = random.random(points.shape) < random.integers(1, 5, size=(NEARBY, 1)) / len(space.sizes)
    points = np.where(changes, random.integers(space.sizes, size=points.shape), points)
    points[: NEARBY // 4, space.restarts] = tried[-1, space.restarts]
    return np.unique(np.vstack([centres, points]), axis=0)
