"""Machine time to come within 3% of the best setting: perwatt's search, Optuna's TPE and random search.

    python -m benchmarks.tune_search AzureLLMInferenceTrace_conv.csv

Each sees a simulated study only through one rig: 120 s a restart, 60 s a run (never cut short), 3% noise on every
figure. Each measures the baseline first, since the limits are relative to it. Confirmation is left out.
"""

import argparse
import math
import random
import tempfile
from pathlib import Path
from statistics import median

import optuna
from msgspec.structs import replace

from benchmarks.tune_tables import Table, studies
from perwatt.analysis.merit import merit_of
from perwatt.analysis.summary import summarize
from perwatt.knobs.catalogue.defaults import default_value
from perwatt.knobs.catalogue.plan import Plan
from perwatt.knobs.families import restart_part
from perwatt.records.errors import Crashed
from perwatt.records.settings import DEFAULT, without_defaults
from perwatt.tune.limits import limits_of
from perwatt.tune.search.next_trial import try_out
from perwatt.tune.tuner import Tuner
from tests.tune.scripted_rig import ScriptedRig

RESTART_S, RUN_S, NOISE, WITHIN = 120.0, 60.0, 0.03, 0.03
MOST_TRIALS = 300  # A search that has not arrived by then counts as never arriving.


class TableRig(ScriptedRig):
    def __init__(self, table, seed):
        super().__init__(table, noise=NOISE, start_s=RESTART_S, seed=seed, facts=table.facts, requests=3)

    def run(self, load, watch=None):
        return super().run(replace(load, duration_s=RUN_S))


def near_best(table):
    """Whether settings truly keep the limits and lie within 3% of the best that do."""
    study, base = table.study, table({})
    goal, sign = study.goal.removesuffix("_p95"), -1 if study.goal == "throughput" else 1

    def keeps_limits(row):
        tails = [figure for figure in base if "." in figure]
        fast = "throughput" in row and row["throughput"] >= base["throughput"] * (1 - study.tolerance)
        return fast and all(row[figure] <= base[figure] * (1 + study.tolerance) for figure in tails)

    best = min(sign * row[goal] for row in table.rows.values() if keeps_limits(row))
    return sign * best, lambda s: keeps_limits(row := table(s)) and sign * row[goal] <= best + WITHIN * abs(best)


def perwatt_s(table, good, seed, guided):
    rig = TableRig(table, seed)
    with tempfile.TemporaryDirectory() as folder:
        tuner = Tuner(replace(table.study, budget_s=MOST_TRIALS * (RESTART_S + RUN_S), seed=seed), rig, Path(folder))
        runner = tuner.runner
        if not guided:  # no first guesses, and knobs and values in no useful order
            draw = random.Random(seed)
            knobs = [replace(one, values=draw.sample(one.values, len(one.values))) for one in runner.plan.knobs]
            runner.plan = Plan(knobs=draw.sample(knobs, len(knobs)))
        tuner.begin()
        while len(runner.runs) < MOST_TRIALS / 3 and (settings := tuner.next_trial()) is not None:
            try_out(runner, settings)
            if good(settings):
                return rig.now_s()
    return math.inf


def rival_s(table, good, seed, sampler):
    """With a restart for every trial, and with only those that are needed."""
    rig, study, limits = TableRig(table, seed), table.study, limits_of(table.study)
    search = optuna.create_study(direction="maximize", sampler=sampler(seed=seed))
    choices = {knob: _in_order(knob, values, table.facts) for knob, values in study.knobs.items()}
    search.enqueue_trial({knob: values.index(DEFAULT) for knob, values in choices.items()})
    baseline, up, needless = None, None, 0
    for _ in range(MOST_TRIALS):
        trial = search.ask()
        settings = without_defaults(
            {k: values[trial.suggest_int(k, 0, len(values) - 1)] for k, values in choices.items()}
        )
        needless += restart_part(settings) == up
        try:
            rig.apply(settings, fresh_start=True)
            summary, up = summarize(rig.run(study.load)), restart_part(settings)
        except Crashed:
            up = None
            trial.set_constraint("limits", 100.0)
            search.tell(trial, -100.0)
            continue
        if good(settings):
            return rig.now_s(), rig.now_s() - needless * RESTART_S
        baseline = baseline or summary
        trial.set_constraint("limits", -min(limit.slack(summary, baseline) for limit in limits))
        search.tell(trial, merit_of(summary, study.goal))
    return math.inf, math.inf


def _in_order(knob, values, facts):
    """The rivals, too, know that numbers have an order, and where the default lies in it."""
    default = default_value(knob, facts)
    if default is None or not all(type(value) is int for value in values):
        return [DEFAULT, *values]
    return sorted([DEFAULT, *values], key=lambda value: default if value == DEFAULT else value)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("azure_trace", type=Path)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", help="one study's name")
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seeds = range(args.first_seed, args.first_seed + 10)
    print("Simulated. Minutes of machine time, the median of 10 seeds.")
    for name, study in studies(args.azure_trace.resolve()).items():
        if args.only not in (None, name):
            continue
        table = Table(name, study)
        (best, good), grid = near_best(table), list(table.grid())
        ours, unguided = (median(perwatt_s(table, good, seed, guesses) for seed in seeds) for guesses in (True, False))
        tpe, tpe_skipping = map(
            median, zip(*(rival_s(table, good, s, optuna.samplers.TPESampler) for s in seeds), strict=True)
        )
        chance = median(rival_s(table, good, seed, optuna.samplers.RandomSampler)[0] for seed in seeds)
        met = 3 * ours <= min(tpe, chance) and ours < tpe_skipping
        print(
            f"{name}: {len(grid)} settings ({len(table.rows)} distinct), {sum(map(good, grid))} near the best; "
            f"{study.goal} {table({})[study.goal.removesuffix('_p95')]:.4g} to {best:.4g}\n"
            f"  perwatt {ours / 60:.0f} (without the catalogue {unguided / 60:.0f}), TPE {tpe / 60:.0f}, "
            f"TPE skipping restarts {tpe_skipping / 60:.0f}, random {chance / 60:.0f}: {'met' if met else 'NOT MET'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
