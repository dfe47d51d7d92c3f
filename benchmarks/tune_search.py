"""Machine time to come within 3% of the best setting: perwatt's search against Optuna's TPE and GP samplers.

    python -m benchmarks.tune_search

Each sees a simulated study only through one rig: 120 s a restart, 60 s a run (never cut short), 3% noise on every
figure. Each measures the baseline first, since the limits are relative to it. The guide's CPU time is charged, and
confirmation is left out. The GP sampler needs torch, which perwatt does not.
"""

import argparse
import itertools
import shelve
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from benchmarks.tune_rivals import MOST_S, TableRig, rival_s
from benchmarks.tune_tables import tables
from perwatt.analysis.score import score
from perwatt.records.settings import settings_key
from perwatt.tune.search.next_trial import try_out
from perwatt.tune.search.twin import Twin
from perwatt.tune.tuner import Tuner

BUDGET_S = 2 * MOST_S  # The search keeps up to half of it for a proof.


def perwatt_s(table, seed, guide):
    """`guide` is `right`, `none`, `wrong` or `exact`.

    A wrong one gives the baseline, and calls each gain a loss of that size. An exact one is the best that a simulator
    could be: the true rig, less the two effects that no model knows.
    """
    rig, simulate = TableRig(table, seed), Twin.scores

    def scores(twin, settings, metrics):
        if guide == "exact":
            row = table.modelled(settings)
            return np.array([score(m, row.get(m.name.removesuffix("_p95"), np.nan)) for m in metrics])
        if (key := f"{twin.scales} {settings_key(settings)} {[m.name for m in metrics]}") not in kept:
            began_s = time.process_time()
            kept[key] = simulate(twin, settings, metrics), time.process_time() - began_s
        found, took_s = kept[key]
        rig.clock_s += took_s
        return 2 * scores(twin, {}, metrics) - found if guide == "wrong" and settings else np.array(found)

    with (
        tempfile.TemporaryDirectory() as folder,
        shelve.open(str(table.path.with_suffix(".forecasts"))) as kept,
        patch.object(Twin, "scores", scores),
    ):
        tuner = Tuner(replace(table.study, budget_s=BUDGET_S), rig, Path(folder))
        tuner.begin()
        if guide == "none":
            tuner.guide = None
        while rig.now_s() < MOST_S and (settings := tuner.next_trial()) is not None:
            try_out(tuner.runner, settings)
            if table.near_best(settings):
                return rig.now_s()
    return MOST_S


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-study", type=int, default=0, help="the search was developed on those from 1000")
    parser.add_argument("--studies", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print(f"Simulated. Minutes of machine time, the median of {args.seeds} seeds, and at most {MOST_S / 60:.0f}.")
    rows = []
    for table in itertools.islice(tables(args.first_study), args.studies):
        searches = {guide: partial(perwatt_s, table, guide=guide) for guide in ("right", "none", "wrong", "exact")}
        searches |= {name: partial(rival_s, table, name) for name in ("TPE", "GP")}
        row = {name: median(map(search, range(args.seeds))) / 60 for name, search in searches.items()}
        grid, times = list(table.grid()), ", ".join(f"{name} {minutes:.0f}" for name, minutes in row.items())
        print(f"{table.name}; {sum(map(table.near_best, grid))} of {len(grid)} near the best: {times}", flush=True)
        rows.append(row)
    for guide in ("right", "none", "exact"):
        share = median(row[guide] / min(row["TPE"], row["GP"]) for row in rows)
        print(f"Guide {guide}: {share:.2f} of the better sampler's time, in the median study.")
    print(f"Guide wrong: {median(row['wrong'] / row['none'] for row in rows):.2f} of the time with none.")


if __name__ == "__main__":
    main()
