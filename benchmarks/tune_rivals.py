"""Optuna's samplers on a table, through the same rig as perwatt's search. Their times are kept beside it."""

import json

from msgspec.structs import replace

from perwatt.analysis.score import score_of
from perwatt.analysis.summary import summarize
from perwatt.engines.defaults import default_value
from perwatt.records.errors import Crashed
from perwatt.records.metric import Metric
from perwatt.records.settings import DEFAULT, without_defaults
from perwatt.tune.limits import limits_of
from tests.tune.scripted_rig import ScriptedRig

RESTART_S, RUN_S, NOISE = 120.0, 60.0, 0.03
MOST_S = 3 * 3600.0  # A search that has not arrived by then is given this time.


class TableRig(ScriptedRig):
    def __init__(self, table, seed):
        super().__init__(table, noise=NOISE, start_s=RESTART_S, seed=seed, facts=table.facts, requests=21)

    def run(self, load, watch=None):
        return replace(super().run(replace(load, duration_s=RUN_S)), load=load)

    def _requests(self, load, name, truth, figures, tokens):
        """Under the baseline, the quicker half have the true medians, to which the guide is scaled."""
        slow = super()._requests(load, name, truth, figures, tokens)
        if self.settings:
            return slow
        medians = {k: seen * self.random.lognormvariate(0, NOISE) for k, seen in self.truth.medians.items()}
        return super()._requests(load, name, truth, figures | medians, tokens)[:11] + slow[11:]


def rival_s(table, sampler, seed):
    path = table.path.with_suffix(f".{sampler}-{seed}.json")
    if not path.exists():
        path.write_text(json.dumps(_search_s(table, sampler, seed)))
    return json.loads(path.read_text())


def _search_s(table, sampler, seed):
    """With the same knobs, the limits as a constraint, the baseline first, and no restart that is not needed."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rig, study, limits = TableRig(table, seed), table.study, limits_of(table.study)
    search = optuna.create_study(direction="maximize", sampler=getattr(optuna.samplers, f"{sampler}Sampler")(seed=seed))
    choices = {knob: _in_order(knob, values, table.facts) for knob, values in study.knobs.items()}
    search.enqueue_trial({knob: values.index(DEFAULT) for knob, values in choices.items()})
    baseline = None
    while rig.now_s() < MOST_S:
        trial = search.ask()
        chosen = {knob: values[trial.suggest_int(knob, 0, len(values) - 1)] for knob, values in choices.items()}
        try:
            rig.apply(settings := without_defaults(chosen))
            summary = summarize(rig.run(study.load))
        except Crashed:
            # Plainly bad, but no outlier: one would flatten a Gaussian process's view of all the rest.
            trial.set_constraint("limits", 1.0)
            search.tell(trial, score_of(baseline, Metric.parse(study.goal)) - 0.5)
            continue
        if table.near_best(settings):
            return rig.now_s()
        baseline = baseline or summary
        trial.set_constraint("limits", -min(limit.slack(summary, baseline) for limit in limits))
        search.tell(trial, score_of(summary, Metric.parse(study.goal)))
    return MOST_S


def _in_order(knob, values, facts):
    """The rivals, too, know that numbers have an order, and where the default lies in it."""
    default = default_value(knob, facts)
    if default is None or not all(type(value) is int for value in values):
        return [DEFAULT, *values]
    return sorted([DEFAULT, *values], key=lambda value: default if value == DEFAULT else value)
