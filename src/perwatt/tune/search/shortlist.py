"""The settings that the model scores before each trial: all of them, or a sample where there are too many."""

import numpy as np

from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.space import Points

MAX_SCORED = 10_000  # Scoring this many takes a fraction of a second.
SAMPLE_SIZE = 4000
LEADERS = 5
CROSSOVERS = 8  # Mixing the leaders' values reaches regions that are far from each of them.


def shortlist(surrogate: Surrogate) -> Points:
    history, space = surrogate.history, surrogate.space
    if space.size <= MAX_SCORED:
        return space.every_point()
    random = np.random.default_rng([history.study.seed, len(history.events)])
    tried = space.points(run.settings for run in history.runs)
    scores = surrogate.gain(tried)[0] + np.log(surrogate.feasibility(tried) + 1e-6)
    leaders = tried[np.argsort(-scores)[:LEADERS]]
    crossed = np.take_along_axis(leaders, random.integers(len(leaders), size=(CROSSOVERS, len(space.sizes))), axis=0)
    centres = np.vstack([leaders, tried[:1], crossed])
    # A few knobs change at a time. A quarter of the sample keeps the engine that is up.
    points = centres[random.integers(len(centres), size=SAMPLE_SIZE)]
    changes = random.random(points.shape) < random.integers(1, 5, size=(SAMPLE_SIZE, 1)) / len(space.sizes)
    points = np.where(changes, random.integers(space.sizes, size=points.shape), points)
    points[: SAMPLE_SIZE // 4, space.restarts] = tried[-1, space.restarts]
    return np.unique(np.vstack([centres, points]), axis=0)
