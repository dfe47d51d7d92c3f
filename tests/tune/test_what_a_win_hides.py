"""What a result must say beside `improved`: what was never tried, and how far a simulated gain can be trusted."""

import re

import pytest

from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.report.tune_answer import show_tune
from perwatt.rigs.simulated import SimulatedRig
from perwatt.tune.wording.reasons import UNCHECKED_CLOCKS
from tests.tune.scripted_rig import ScriptedRig, study_of, tune


def simulated(gpu="h200", model="qwen3-8b", **keys):
    workload = {"main": RequestClass(concurrency=2, prompt_tokens=100, output_tokens=20)}
    keys = {"goal": "energy", "tolerance": 1.0, "duration_s": 2, "warmup_s": 0.5} | keys
    return Study(engine=Target(simulate=gpu, model=model), workload=workload, **keys)


def shown(result, capsys, folder=None):
    show_tune(result, folder)
    return " ".join(capsys.readouterr().out.split())


def test_a_win_names_the_users_values_that_had_no_run_and_a_budget_that_reaches_them(tmp_path, capsys):
    knobs = {"engine.max-num-seqs": [8], **{f"env.FLAG_{letter}": ["1", "2"] for letter in "ABCD"}}
    budgets_s, counts = [1300], []
    for budget_s in budgets_s:
        rig = ScriptedRig(lambda settings: {"energy": 0.1} if settings else {})
        result = tune(study_of(knobs, budget_s=budget_s), rig, tmp_path)
        assert result.verdict == "improved"
        counts.append(len({pair for trial in result.trials for pair in trial.settings.items()}))
        if advice := re.search(r"The budget left no room for .* --budget (\d+)m", shown(result, capsys)):
            assert len(budgets_s) == 1
            budgets_s.append(60 * int(advice[1]))
    assert counts[0] < counts[-1] == 9


@pytest.mark.parametrize(("gpu", "checked"), [("h200", False), ("h100-sxm", True)])
def test_a_simulated_clock_has_the_simulators_error_and_says_where_nothing_checked_it(tmp_path, capsys, gpu, checked):
    study = simulated(gpu, knobs={"gpu.clock": [1200]})
    result = tune(study, SimulatedRig(study), tmp_path)
    out = shown(result, capsys, tmp_path)
    assert result.gain.low < result.gain.estimate / 1.3
    assert "includes the simulator's own error" in out
    assert (UNCHECKED_CLOCKS.text in out) != checked
    assert re.search(r"Next: sudo sh \S*gpu\.sh && sh \S*serve\.sh$", out)


@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "qwen3-0.6b"])
def test_models_unlike_those_measured_get_a_wider_error(model):
    usual, own = (SimulatedRig(simulated(model=name)).facts.gain_errors["pace"] for name in ("qwen3-8b", model))
    assert own > 1.5 * usual
