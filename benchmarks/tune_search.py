"""Machine time that the search takes to try a setting within 3% of the best.

    python -m benchmarks.tune_search
    python -m benchmarks.tune_search --first-study 1000 --without screen_flags

The search sees each simulated study only through a rig: 120 s a restart, 60 s a run, and 3% noise on every metric. It
measures the baseline first. The simulator's CPU time is charged, and the proof is left out. Tables and forecasts are
kept in ~/.cache/perwatt, so only the first run of a study is slow. `--rivals` needs Optuna, and its GP needs torch.
"""

import argparse
import itertools
import shelve
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from benchmarks.tune_rivals import MOST_S, TableRig, rival_s
from benchmarks.tune_tables import tables
from perwatt.analysis.score import score
from perwatt.records.settings import settings_key
from perwatt.tune import propose
from perwatt.tune.search.simulator import FittedSimulator
from perwatt.tune.tuner import Tuner

BUDGET_S = 2 * MOST_S  # The search keeps up to half of it for a proof.
GUIDES = {
    "right": "the simulator, as in a real study",
    "none": "no simulator",
    "wrong": "a simulator that turns each gain into a loss of that size",
    "exact": "the true rig, less the two effects that no model knows",
}


def open_forecasts(table):
    return shelve.open(str(table.path.with_suffix(".forecasts")))


def perwatt_s(table, forecasts, guide, seed):
    rig, simulate = TableRig(table, seed), FittedSimulator.scores

    def scores(simulator, settings, metrics):
        names = [metric.name for metric in metrics]
        if guide == "exact":
            row = table.modelled(settings)
            return np.array([score(metric, row.get(metric.name.removesuffix("_p95"), np.nan)) for metric in metrics])
        if (key := f"{simulator.scales} {settings_key(settings)} {names}") not in forecasts:
            began_s = time.process_time()
            forecasts[key] = simulate(simulator, settings, metrics), time.process_time() - began_s
        found, took_s = forecasts[key]
        rig.clock_s += took_s
        return 2 * scores(simulator, {}, metrics) - found if guide == "wrong" and settings else np.array(found)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(FittedSimulator, "scores", scores),
        patch("perwatt.tune.tuner.fit_simulator", return_value=None) if guide == "none" else nullcontext(),
    ):
        tuner = Tuner(replace(table.study, budget_s=BUDGET_S), rig, Path(folder))
        tuner.begin()
        while rig.now_s() < MOST_S and (settings := tuner.next_trial()) is not None:
            tuner.try_out(settings)
            if table.near_best(settings):
                return rig.now_s()
    return MOST_S


def main():
    strategies = [strategy.__name__ for strategy in propose.STRATEGIES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-study", type=int, default=5000, help="the search is developed on those from 1000")
    parser.add_argument("--studies", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=5)
    guides = "; ".join(f"{name}: {meaning}" for name, meaning in GUIDES.items())
    parser.add_argument("--guides", nargs="+", choices=GUIDES, default=["right", "none"], help=guides)
    parser.add_argument("--without", nargs="+", choices=strategies, default=[], help="ways to choose a trial to omit")
    parser.add_argument("--rivals", nargs="+", choices=["TPE", "GP"], default=[], help="Optuna's samplers")
    args = parser.parse_args()
    propose.STRATEGIES[:] = [strategy for strategy in propose.STRATEGIES if strategy.__name__ not in args.without]
    print(f"Simulated. Minutes of machine time, the geometric mean of {args.seeds} seeds, at most {MOST_S / 60:.0f}.")
    rows = []
    for table in itertools.islice(tables(args.first_study), args.studies):
        with open_forecasts(table) as forecasts:
            searches = {f"guide {guide}": partial(perwatt_s, table, forecasts, guide) for guide in args.guides}
            searches |= {name: partial(rival_s, table, name) for name in args.rivals}
            row = {name: geometric_mean(map(search, range(args.seeds))) / 60 for name, search in searches.items()}
        grid, times = list(table.grid()), ", ".join(f"{name} {minutes:.0f}" for name, minutes in row.items())
        print(f"{table.name}; {sum(map(table.near_best, grid))} of {len(grid)} near the best: {times}", flush=True)
        rows.append(row)
    print("All studies:", ", ".join(f"{name} {geometric_mean(row[name] for row in rows):.1f}" for name in rows[0]))


if __name__ == "__main__":
    main()
