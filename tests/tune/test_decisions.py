"""The tuner's decisions are pure functions of a History and a Budget. Only its loop touches the rig."""

import dataclasses

import pytest

from perwatt.records.settings import settings_key
from perwatt.results.journal import InterimTest, Measured
from perwatt.tune.budget import Budget
from perwatt.tune.proof.confirm import judge, next_proof_run
from perwatt.tune.propose import propose
from perwatt.tune.search.state import OtherLanes
from perwatt.tune.tuner import Tuner
from tests.tune.scripted_rig import ScriptedRig, study_of

SEQS, CLOCK = "engine.max-num-seqs", "gpu.clock"
KNOBS = {SEQS: [8, 16, 32, 64], "engine.stream-interval": [2, 4, 8], CLOCK: [1800, 1500, 1200]}


def truth(settings):
    return {"energy": 0.3 * settings.get(CLOCK, 2000) / 2000}


def searched(folder, trials):
    tuner = Tuner(study_of(KNOBS), rig := ScriptedRig(truth, noise=0.02, requests=3), folder)
    tuner.begin()
    for _ in range(trials):
        tuner.try_out(tuner.next_trial())
    return tuner, rig


def test_a_proposal_is_repeatable_and_touches_neither_the_rig_nor_the_folder(tmp_path):
    tuner, rig = searched(tmp_path, 4)
    history, budget, files = tuner.history, tuner.budget, sorted(tmp_path.rglob("*"))
    vars(rig).clear()  # Any use of the rig now raises.
    assert propose(history, budget) == propose(history, budget) is not None
    assert sorted(tmp_path.rglob("*")) == files


def test_a_history_is_unchanged_by_later_trials(tmp_path):
    tuner, _ = searched(tmp_path, 2)
    history, budget = tuner.history, tuner.budget
    tuner.try_out(proposed := propose(history, budget))
    assert (len(history.runs), len(tuner.history.runs)) == (3, 4)
    assert propose(history, budget) == proposed
    with pytest.raises(dataclasses.FrozenInstanceError):
        history.plan = None


def test_the_journal_and_the_budget_are_all_that_a_proposal_depends_on(tmp_path):
    tuner, _ = searched(tmp_path, 5)
    reopened = Tuner(study_of(KNOBS), ScriptedRig(dict), tmp_path).history
    assert propose(reopened, dataclasses.replace(tuner.budget, history=reopened)) == tuner.next_trial()


def test_nothing_is_proposed_that_does_not_fit_or_that_another_lane_has(tmp_path):
    tuner, _ = searched(tmp_path, 0)
    history, first = tuner.history, tuner.next_trial()
    assert propose(history, Budget(history, spent_s=history.budget_s - 30)) is None
    assert propose(history, tuner.budget, None, OtherLanes(1, frozenset([settings_key(first)]))) not in (first, None)


def test_a_proof_can_be_replayed_from_its_history_alone(tmp_path):
    study = study_of({CLOCK: [1200]})
    (tuner := Tuner(study, ScriptedRig(truth, noise=0.01), tmp_path)).run()
    whole, (test,) = tuner.history, tuner.history.all(InterimTest)
    proof = [n for n, event in enumerate(whole.events) if isinstance(event, Measured) and event.stage == "confirm"]
    asked = [next_proof_run(dataclasses.replace(whole, events=whole.events[:n]), test) for n in proof]
    assert [run[:2] for run in asked] == [(whole.events[n].settings, whole.events[n].seed) for n in proof] != []
    assert judge(dataclasses.replace(whole, events=whole.events[: proof[-1] + 1]), test).gain == whole.winner.gain
