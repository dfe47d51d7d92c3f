"""The settings that the model scores at each step: all of them, or a sample where there are too many."""

import numpy as np

from perwatt.tune.runner import TrialRunner
from perwatt.tune.search.gp import Points
from perwatt.tune.search.space import Space
from perwatt.tune.search.surrogate import Surrogate

MOST_SCORED = 10_000
NEARBY = 4000
FROM_OPTUNA = 8


def shortlist(runner: TrialRunner, space: Space, surrogate: Surrogate) -> Points:
    if space.size <= MOST_SCORED:
        return space.every_point()
    random = np.random.default_rng([runner.study.seed, len(runner.journal.events)])
    tried = space.points(run.settings for run in runner.runs)
    worth = surrogate.gain(tried)[0] + np.log(surrogate.holds(tried) + 1e-6)
    centres = np.vstack(
        [tried[np.argsort(-worth)[:5]], tried[:1], _from_optuna(space, tried, worth, runner.study.seed)]
    )
    # A few knobs change at a time. A quarter of the sample keeps the engine that is up.
    points = centres[random.integers(len(centres), size=NEARBY)]
    changes = random.random(points.shape) < random.integers(1, 5, size=(NEARBY, 1)) / len(space.sizes)
    points = np.where(changes, random.integers(space.sizes, size=points.shape), points)
    points[: NEARBY // 4, space.restarts] = tried[-1, space.restarts]
    return np.unique(np.vstack([centres, points]), axis=0)


def _from_optuna(space: Space, tried: Points, worth: np.ndarray, seed: int) -> Points:
    """Optuna's TPE mixes the values of the good trials, and so reaches regions that are far from each of them."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    choices: dict[str, optuna.distributions.BaseDistribution] = {
        knob: optuna.distributions.CategoricalDistribution(range(size))
        for knob, size in zip(space.knobs, space.sizes, strict=True)
    }
    sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=(seed + len(tried)) % 2**32)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for point, value in zip(tried.tolist(), worth.tolist(), strict=True):
        params = dict(zip(space.knobs, point, strict=True))
        study.add_trial(optuna.trial.create_trial(params=params, distributions=choices, value=value))
    asked = [study.ask(choices).params for _ in range(FROM_OPTUNA)]
    return np.array([[params[knob] for knob in space.knobs] for params in asked], dtype=np.intp)
