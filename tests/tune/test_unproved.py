"""A change stays in a recipe on evidence that it helps. Where there is none either way, the answer says so."""

import pytest
from msgspec.structs import replace

from perwatt.report.tune_answer import show_tune
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.unproved import unproved_changes
from perwatt.tune.tuner import Tuner
from tests.tune.scripted_rig import FACTS, ScriptedRig, study_of

pytestmark = pytest.mark.slow
SEQS, STEP = "engine.max-num-seqs", "engine.max-num-batched-tokens"
BOTH = {SEQS: 64, STEP: 512}


def after(trials, truth, folder, budget_s=7200.0, **rig):
    study = study_of({knob: [value] for knob, value in BOTH.items()}, budget_s=budget_s)
    (tuner := Tuner(study, ScriptedRig(truth, requests=3, **rig), folder)).begin()
    for settings in trials:
        tuner.try_out(settings)
    return tuner


def only_seqs_helps(settings):
    return {"energy": 0.21} if SEQS in settings else {}


def test_changes_that_never_ran_apart_are_both_unproved(tmp_path):
    tuner = after([BOTH, {}] * 3, only_seqs_helps, tmp_path, noise=0.01)
    assert unproved_changes(Surrogate(tuner.history), BOTH) == [SEQS, STEP]


def test_a_change_is_proved_by_its_gain_or_by_a_limit_that_needs_it(tmp_path):
    def step_makes_room(settings):
        return only_seqs_helps(settings) | ({"ttft": 0.32} if settings == {SEQS: 64} else {})

    trials = [BOTH, {SEQS: 64}, {STEP: 512}, {}] * 2
    for truth, unproved in ((only_seqs_helps, [STEP]), (step_makes_room, [])):
        tuner = after(trials, truth, tmp_path / truth.__name__, noise=0.01)
        assert unproved_changes(Surrogate(tuner.history), BOTH) == unproved


def test_one_simulated_run_proves_a_small_gain(tmp_path):
    facts = replace(FACTS, simulated=True)
    tuner = after([BOTH, {SEQS: 64}, {STEP: 512}], lambda s: {"energy": 0.3 * 0.985 ** len(s)}, tmp_path, facts=facts)
    assert unproved_changes(Surrogate(tuner.history), BOTH) == []


def test_an_idle_change_that_luck_favoured_is_measured_again_and_dropped(tmp_path):
    def truth(settings):
        unlucky = settings == {SEQS: 64} and not tuner.history.runs_of(settings)
        return {"energy": 0.28} if unlucky else {"energy": 0.255} if SEQS in settings else {}

    tuner = after([], truth, tmp_path, noise=0.02, start_noise=0.02, seed=3)
    result = tuner.run()
    assert (result.verdict, result.best.settings) == ("improved", {SEQS: 64})
    assert [run.stage for run in tuner.history.runs_of({SEQS: 64})[:2]] == ["search", "prune"]


def test_a_win_with_no_time_to_tell_its_changes_apart_marks_them_on_the_screen(tmp_path, capsys):
    result = after([BOTH], lambda s: {"energy": 0.1} if s else {}, tmp_path, budget_s=1150.0).run()
    assert (result.verdict, result.best.settings) == ("improved", BOTH)
    assert {verdict.knob for verdict in result.knobs if verdict.unproved} == set(BOTH)
    (note,) = (note for note in result.note_details if note.code == "change-unproved")
    show_tune(result)
    assert note.text in " ".join(capsys.readouterr().out.split())
