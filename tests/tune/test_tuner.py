"""Whole studies on a scripted rig."""

import json
import re

import pytest
from msgspec.structs import replace

from perwatt.records.errors import Crashed, InputError, PerwattError
from perwatt.records.load import RequestClass
from perwatt.records.settings import settings_key
from perwatt.tune.model.surrogate import Surrogate
from perwatt.tune.proof.prune import pruned
from perwatt.tune.runner import Lane
from perwatt.tune.tuner import Tuner
from tests.tune.scripted_rig import FACTS, ScriptedRig, study_of, tune

SEQS, STEP, POLICY = "engine.max-num-seqs", "engine.max-num-batched-tokens", "engine.scheduling-policy"
PRIORITY, CAP, CLOCK = "client.chat.priority", "gpu.power-limit", "gpu.clock"
TWO_CLASSES = {"chat": RequestClass(rate=2), "docs": RequestClass(concurrency=2)}


def when(knob, value, **figures):
    return lambda settings: figures if settings.get(knob) == value else {}


def trial(result, settings):
    return next(trial for trial in result.trials if trial.settings == settings)


def test_a_true_gain_is_found_confirmed_and_written_down(tmp_path):
    result = tune(study_of({SEQS: [8, 16]}), ScriptedRig(when(SEQS, 16, energy=0.24), noise=0.01), tmp_path)
    assert (result.verdict, result.best.settings) == ("improved", {SEQS: 16})
    assert 0 < result.gain.low < 0.2 < result.gain.high
    assert f"{result.gain.estimate:.0%} better. Measured in confirmation" in result.knobs[0].text
    assert json.loads((tmp_path / "result.json").read_text())["best"]["settings"] == {SEQS: 16}
    assert "--max-num-seqs 16" in (tmp_path / "recipe/serve.sh").read_text()
    assert [path.name for path in (tmp_path / "recipe").iterdir()] == ["serve.sh"]


def test_where_nothing_matters_it_stops_early_and_the_baseline_stands(tmp_path):
    rig = ScriptedRig(lambda settings: {})
    result = tune(study_of({SEQS: [8, 16]}), rig, tmp_path)
    assert (result.verdict, result.gain, result.best) == ("no-change", None, result.baseline)
    assert rig.clock_s < 3600


def test_a_gain_below_min_gain_is_no_change(tmp_path):
    study = study_of({SEQS: [8]}, min_gain=0.1)
    assert tune(study, ScriptedRig(when(SEQS, 8, energy=0.285)), tmp_path).verdict == "no-change"


def test_a_grid_that_fits_is_tried_whole_with_one_start_for_each_engine_setting(tmp_path):
    rig = ScriptedRig(lambda settings: {"energy": 0.3 * 1.3 ** len(settings)})
    result = tune(study_of({SEQS: [8, 16], CLOCK: [1500, 1200]}), rig, tmp_path)
    assert len(result.trials) == len(rig.runs) == 9
    assert rig.starts == [{}, {SEQS: 8}, {SEQS: 16}]


def test_confirmation_has_fresh_seeds_alternating_order_and_a_start_for_each_run(tmp_path):
    rig = ScriptedRig(when(SEQS, 8, energy=0.25), noise=0.005)
    tune(study_of({SEQS: [8]}), rig, tmp_path)
    proof = [run for run in rig.runs if run[1] != 0]
    assert [bool(settings) for settings, _, _ in proof] == [False, True, True, False] * 2
    assert [seed for _, seed, _ in proof] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert len({start for _, _, start in proof}) == 8


def test_a_clock_lock_is_confirmed_without_a_restart(tmp_path):
    rig = ScriptedRig(when(CLOCK, 1200, energy=0.25))
    assert tune(study_of({CLOCK: [1200]}), rig, tmp_path).verdict == "improved"
    assert rig.starts == [{}]
    assert "-lgc 1200,1200" in (tmp_path / "recipe/gpu.sh").read_text()


def test_a_twofold_gain_takes_few_starts_on_a_noisy_machine(tmp_path):
    study, starts = study_of({SEQS: [8]}, goal="throughput", tolerance=5.0, duration_s=5.0, budget_s=600.0), []
    for seed in range(6):
        rig = ScriptedRig(when(SEQS, 8, throughput=2000), noise=0.08, start_noise=0.08, start_s=40, seed=seed)
        assert tune(study, rig, tmp_path / str(seed)).verdict == "improved"
        starts.append(len(rig.starts))
    assert sorted(starts)[3] <= 8


def test_a_lucky_search_run_does_not_survive_confirmation(tmp_path):
    rig = ScriptedRig(lambda settings: {"energy": 0.2} if settings and len(rig.runs) < 2 else {}, noise=0.005)
    assert tune(study_of({SEQS: [8]}), rig, tmp_path).verdict == "no-change"


def test_a_limit_holds_for_each_class_and_the_note_says_what_relaxing_it_buys(tmp_path):
    rig = ScriptedRig(when(SEQS, 8, **{"energy": 0.15, "chat.ttft": 0.299}))
    result = tune(study_of({SEQS: [8]}, workload=TWO_CLASSES), rig, tmp_path)
    assert (result.verdict, trial(result, {SEQS: 8}).status) == ("no-change", "over-limit")
    assert "TTFT p95 of chat" in trial(result, {SEQS: 8}).reason
    assert "50% better" in result.notes[0] and "tolerance of 50%" in result.notes[0]


def test_a_limit_that_breaks_only_on_fresh_runs_still_blocks(tmp_path):
    rig = ScriptedRig(lambda s: {"energy": 0.15, "tpot": 0.02 if len(rig.runs) < 2 else 0.024} if s else {})
    result = tune(study_of({SEQS: [8]}), rig, tmp_path)
    assert (result.verdict, trial(result, {SEQS: 8}).status) == ("no-change", "over-limit")


def test_an_slo_replaces_the_tolerance_for_its_figure(tmp_path):
    study = study_of({SEQS: [8]}, workload={"main": RequestClass(concurrency=8, slo={"ttft_p95": 1.0})})
    assert tune(study, ScriptedRig(when(SEQS, 8, energy=0.15, ttft=0.8)), tmp_path).verdict == "improved"


@pytest.mark.parametrize(("ttft", "verdict"), [(0.05, "improved"), (0.15, "infeasible")])
def test_where_the_baseline_breaks_an_slo_meeting_it_wins_even_at_a_cost(tmp_path, ttft, verdict):
    study = study_of({SEQS: [8]}, workload={"main": RequestClass(concurrency=8, slo={"ttft_p95": 0.1})})
    result = tune(study, ScriptedRig(when(SEQS, 8, energy=0.33, ttft=ttft)), tmp_path)
    assert (result.verdict, result.baseline.status) == (verdict, "over-limit")


@pytest.mark.parametrize("loss", ["failed", "hung"])
def test_lost_requests_never_make_a_setting_look_good(tmp_path, loss):
    rig = ScriptedRig(when(SEQS, 8, energy=0.1, ttft=0.1, **{loss: 2}), requests=100)
    result = tune(study_of({SEQS: [8]}), rig, tmp_path)
    assert (result.verdict, trial(result, {SEQS: 8}).status) == ("no-change", "over-limit")
    assert "2 of 100" in trial(result, {SEQS: 8}).reason


def test_a_cap_that_does_not_bind_is_no_win_whatever_was_measured(tmp_path):
    result = tune(study_of({CAP: [390]}), ScriptedRig(when(CAP, 390, energy=0.25)), tmp_path)
    assert result.verdict == "no-change"
    assert any("390 W cap is not binding" in finding.evidence for finding in result.findings)


def test_a_hopeless_run_is_cut_short(tmp_path):
    rig = ScriptedRig(when(SEQS, 1, ttft=2.5))
    result = tune(study_of({SEQS: [1]}), rig, tmp_path)
    assert trial(result, {SEQS: 1}).status == "cut-short"
    assert rig.clock_s < 2 * 180


@pytest.mark.parametrize("how", ["refuses", "dies"])
def test_a_crash_is_a_trial_with_its_cause_and_is_never_started_again(tmp_path, how):
    def truth(settings):
        return {how: "out of memory"} if settings.get(SEQS) == 999 else when(SEQS, 8, energy=0.2)(settings)

    study, rig = study_of({SEQS: [999, 8], CLOCK: [1500]}), ScriptedRig(truth)
    result = tune(study, rig, tmp_path)
    tune(replace(study, budget_s=20_000), rig, tmp_path)
    assert (result.verdict, result.best.settings) == ("improved", {SEQS: 8})
    assert (trial(result, {SEQS: 999}).status, trial(result, {SEQS: 999}).reason) == ("crashed", "out of memory")
    assert rig.starts.count({SEQS: 999}) == 1


def test_a_value_that_the_engine_refuses_by_name_is_not_tried_beside_others(tmp_path):
    rig = ScriptedRig(when("engine.block-size", 7, refuses="argument --block-size: invalid choice: 7"))
    tune(study_of({"engine.block-size": [7], SEQS: [8, 16, 32]}), rig, tmp_path)
    assert sum("engine.block-size" in start for start in rig.starts) == 1


def test_a_known_invalid_combination_is_never_started(tmp_path):
    rig = ScriptedRig(lambda settings: {})
    tune(study_of({SEQS: [512], STEP: [300]}), rig, tmp_path)
    assert {SEQS: 512} in rig.starts and {STEP: 300} in rig.starts and {SEQS: 512, STEP: 300} not in rig.starts


def test_a_baseline_that_will_not_start_ends_the_study_and_is_tried_again_next_time(tmp_path):
    study = study_of({SEQS: [8]})
    with pytest.raises(Crashed, match="no such model"):
        tune(study, ScriptedRig(lambda settings: {"refuses": "no such model"}), tmp_path)
    assert tune(study, ScriptedRig(when(SEQS, 8, energy=0.2)), tmp_path).verdict == "improved"


def test_a_baseline_whose_requests_all_fail_is_an_error_with_the_cause(tmp_path):
    with pytest.raises(PerwattError, match="HTTP 500"):
        tune(study_of({SEQS: [8]}), ScriptedRig(lambda settings: {"failed": 20}), tmp_path)


def test_a_faster_setting_that_loops_is_bad_output(tmp_path):
    rig = ScriptedRig(when("engine.kv-cache-dtype", "fp8", energy=0.1, text="It is so. " * 400))
    result = tune(study_of({"engine.kv-cache-dtype": ["fp8"]}), rig, tmp_path)
    assert (result.verdict, result.trials[1].status) == ("no-change", "bad-output")
    assert "It is so." in result.trials[1].reason


def test_sound_text_passes_without_a_restart_to_sample_the_baseline(tmp_path):
    rig = ScriptedRig(when("engine.kv-cache-dtype", "fp8", energy=0.1))
    assert tune(study_of({"engine.kv-cache-dtype": ["fp8"]}), rig, tmp_path).verdict == "improved"
    assert rig.generated and {} not in rig.generated


def bad_alone(settings):
    small, first = settings.get(STEP) == 512, POLICY in settings and PRIORITY in settings
    return {"chat.ttft": 0.008 if small and first else 0.252 if small else 0.268 if first else 0.2}


def test_changes_that_are_bad_alone_are_found_together_pruned_and_explained(tmp_path):
    knobs = {STEP: [512], POLICY: ["priority"], PRIORITY: ["high"], CLOCK: [1900]}
    study = study_of(knobs, workload=TWO_CLASSES, goal="chat.ttft_p95")
    result = tune(study, ScriptedRig(bad_alone), tmp_path)
    assert result.best.settings == {STEP: 512, POLICY: "priority", PRIORITY: "high"}
    assert result.contract == {"chat": {"priority": -1}}
    (interaction,) = result.interactions
    assert interaction.alone[STEP] == pytest.approx(-0.26)
    assert re.search("priority alone: 34% worse; .*512 alone: 26% worse; both: 25 times better", interaction.text)
    assert {verdict.knob: verdict.kept for verdict in result.knobs} == {knob: knob != CLOCK for knob in knobs}
    assert next(v for v in result.knobs if v.knob == STEP).classes["chat"]["ttft_p95"] == pytest.approx(
        0.008 / 0.268 - 1
    )
    assert '"priority": -1' in (tmp_path / "recipe/contract.md").read_text()


def test_a_space_too_large_to_list_is_searched_and_the_recipe_holds_only_what_helps(tmp_path):
    knobs = {f"env.V{number}": [1, 2, 3] for number in range(6)} | {CLOCK: [1800, 1500, 1200]}
    rig = ScriptedRig(
        lambda s: {"energy": 0.3 * (0.8 if "env.V2" in s else 1) * s.get(CLOCK, 2000) / 2000},
        facts=replace(FACTS, makes_text=False),
    )
    result = tune(study_of(knobs, budget_s=5400.0), rig, tmp_path)
    assert result.verdict == "improved" and result.best.settings[CLOCK] == 1200 and "env.V2" in result.best.settings
    assert len(result.best.settings) <= 3 and rig.clock_s <= 5400


@pytest.mark.parametrize("budget_s", [100.0, 200.0, 400.0, 800.0])
def test_a_short_budget_is_kept_and_the_budget_that_it_asks_for_settles_it(tmp_path, budget_s):
    study, rig = study_of({SEQS: [8]}, budget_s=budget_s), ScriptedRig(when(SEQS, 8, energy=0.25), noise=0.005)
    result = tune(study, rig, tmp_path)
    assert (result.verdict, result.best.settings) == ("inconclusive", {}) and rig.clock_s <= budget_s
    asked_s = 60.0 * int(re.search(r"--budget (\d+)m", result.reason)[1])
    assert tune(replace(study, budget_s=asked_s), rig, tmp_path).verdict == "improved"
    assert rig.clock_s <= asked_s


@pytest.mark.parametrize("after_runs", [0, 2, 5, 8])
def test_an_interrupted_study_resumes_without_repeating_a_run(tmp_path, after_runs):
    study, truth = study_of({SEQS: [8, 16]}), when(SEQS, 16, energy=0.24)
    whole, first, second = (ScriptedRig(truth) for _ in range(3))

    def interrupt():
        if len(first.runs) == after_runs:
            raise KeyboardInterrupt

    first.before_run = interrupt
    expected = tune(study, whole, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        tune(study, first, tmp_path / "parts")
    assert tune(study, second, tmp_path / "parts").gain == expected.gain
    assert [(settings_key(s), seed) for s, seed, _ in first.runs + second.runs] == [
        (settings_key(s), seed) for s, seed, _ in whole.runs
    ]


def test_repeating_a_finished_study_starts_nothing_and_gives_the_same_result(tmp_path):
    study, again = study_of({SEQS: [8]}), ScriptedRig(lambda settings: {})
    assert tune(study, ScriptedRig(when(SEQS, 8, energy=0.2), noise=0.01), tmp_path) == tune(study, again, tmp_path)
    assert again.starts == []


def test_resuming_cannot_buy_more_chances_of_a_false_win(tmp_path):
    rig = ScriptedRig(when(SEQS, 8, energy=0.28), noise=0.1, seed=3)
    for budget_s in (1500.0, 3000.0, 6000.0, 12_000.0):
        tune(study_of({SEQS: [8]}, budget_s=budget_s, tolerance=5.0), rig, tmp_path)
    tails = [json.loads(path.read_text())["tail"] for path in sorted(tmp_path.glob("journal/*-look.json"))]
    assert len(tails) > 1 and tails[0] == 0.025 and sum(tails) < 0.05


def test_a_resume_that_can_no_longer_measure_energy_is_refused(tmp_path):
    study = study_of({}, goal=None, budget_s=200.0)
    tune(study, ScriptedRig(lambda settings: {}), tmp_path)
    with pytest.raises(InputError, match="its goal was energy"):
        Tuner(study, ScriptedRig(dict, facts=replace(FACTS, measures_energy=False)), tmp_path)


def test_the_goal_throughput_closes_an_open_loop_and_says_so(tmp_path):
    study = study_of({SEQS: [8]}, goal="throughput", workload={"main": RequestClass(rate=1)})
    tuner = Tuner(study, ScriptedRig(lambda settings: {}), tmp_path)
    assert tuner.history.load.classes["main"].concurrency >= 8
    assert any("closed loop" in note for note in tuner.run().notes)


def test_with_nothing_to_try_the_baseline_is_measured_and_stands(tmp_path):
    rig = ScriptedRig(lambda settings: {}, facts=replace(FACTS, flags={"max-num-seqs": "8"}))
    tuner = Tuner(study_of({SEQS: [8]}), rig, tmp_path)
    assert tuner.outlook() and tuner.run().verdict == "no-change" and len(rig.runs) == 1


def test_one_failed_restart_of_the_baseline_does_not_end_the_study(tmp_path):
    rig = ScriptedRig(lambda s: {"energy": 0.25} if s else {"refuses": "port in use"} if len(rig.starts) == 3 else {})
    assert tune(study_of({SEQS: [8]}), rig, tmp_path).verdict == "improved"
    assert rig.starts[2:4] == [{}, {}]


def test_a_knob_that_holds_a_secret_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds a secret"):
        Tuner(study_of({"env.HF_TOKEN": ["hunter2"]}), ScriptedRig(dict), tmp_path)


def test_a_start_that_hangs_is_a_crash_and_leaves_time_for_the_rest(tmp_path):
    rig = ScriptedRig(lambda s: {"start_s": 1e6} if s.get(SEQS) == 16 else {"energy": 0.1} if s else {}, start_s=10)
    result = tune(study_of({SEQS: [16, 8]}, budget_s=1000.0), rig, tmp_path)
    assert (result.verdict, trial(result, {SEQS: 16}).status) == ("improved", "crashed")


def test_a_knob_that_is_off_at_zero_is_not_taken_for_its_smallest_value(tmp_path):
    threshold = "engine.long-prefill-token-threshold"

    def truth(settings):
        tokens = settings.get(threshold)
        return {"chat.ttft": 0.02 + tokens / 20_000, "docs.ttft": 0.2 * (1 + 256 / tokens)} if tokens else {}

    study = study_of({threshold: [64, 128, 256, 1024]}, workload=TWO_CLASSES, goal="chat.ttft_p95", tolerance=0.5)
    assert tune(study, ScriptedRig(truth), tmp_path).best.settings == {threshold: 1024}
    assert len(list(tmp_path.glob("journal/*-look.json"))) == 1


def test_a_refuted_setting_gets_no_second_chance_beside_a_cap_that_does_not_bind(tmp_path):
    rig = ScriptedRig(lambda s: {"energy": 0.25} if CLOCK in s and (CAP in s or len(rig.runs) < 4) else {})
    assert tune(study_of({CLOCK: [1200], CAP: [390]}), rig, tmp_path).verdict == "no-change"


def test_a_budget_too_small_for_any_proof_is_said_beforehand(tmp_path):
    assert "too little" in Tuner(study_of({SEQS: [8]}, budget_s=300.0), ScriptedRig(dict), tmp_path).outlook()[-1]


@pytest.mark.parametrize("seed", range(4))
def test_a_leader_that_fails_at_a_limit_leaves_time_to_prove_a_safer_setting(tmp_path, seed):
    def truth(settings):
        # The lower clock keeps the tolerance on the search's requests, and on no others.
        edge = {"energy": 0.22, "tpot": 0.0218 if rig.seed == 0 else 0.023}
        return {1200: edge, 1500: {"energy": 0.25}}.get(settings.get(CLOCK), {})

    class Rig(ScriptedRig):
        seed = 0

        def run(self, load, watch=None):
            self.seed = load.seed
            return super().run(load, watch)

    rig = Rig(truth, noise=0.01, seed=seed, requests=3)
    knobs = {CLOCK: [1500, 1200], SEQS: [8, 16, 32, 64], STEP: [512, 1024, 4096], "engine.stream-interval": [4, 16]}
    result = tune(study_of(knobs, budget_s=3600), rig, tmp_path)
    assert (result.verdict, result.best.settings.get(CLOCK)) == ("improved", 1500)


@pytest.mark.parametrize("lucky", [8, 16, 32, 64, 128])
def test_a_gain_at_one_value_between_flat_neighbours_is_found(tmp_path, lucky):
    knobs = {SEQS: [8, 16, 32, 64, 128], STEP: [512, 1024, 4096], CLOCK: [1800, 1500, 1200]}
    result = tune(study_of(knobs), ScriptedRig(when(SEQS, lucky, energy=0.24), noise=0.01, requests=3), tmp_path)
    assert (result.verdict, result.best.settings) == ("improved", {SEQS: lucky})


def test_a_better_setting_at_the_edge_of_a_limit_is_named_and_wins_with_the_budget_given(tmp_path):
    def truth(settings):
        return {1200: {"energy": 0.24, "tpot": 0.02199}, 1500: {"energy": 0.26}}.get(settings.get(CLOCK), {})

    study = study_of({CLOCK: [1500, 1200]}, budget_s=1000)
    result = tune(study, ScriptedRig(truth), tmp_path)
    assert result.best.settings == {CLOCK: 1500}
    minutes = re.match(r"gpu.clock=1200 has .* better than the recipe.* --budget (\d+)m", result.notes[0])[1]
    assert tune(replace(study, budget_s=60 * int(minutes)), ScriptedRig(truth), tmp_path).best.settings == {CLOCK: 1200}


def test_a_change_that_does_nothing_is_dropped_at_the_very_edge_of_a_limit(tmp_path):
    def truth(settings):
        edge = {"energy": 0.24, "tpot": 0.02198} if CLOCK in settings else {"energy": 0.3}
        return edge | {"energy": edge["energy"] * (0.999 if SEQS in settings else 1)}

    assert tune(study_of({CLOCK: [1200], SEQS: [8]}), ScriptedRig(truth), tmp_path).best.settings == {CLOCK: 1200}


def test_changes_that_help_together_are_explained_even_where_another_wins(tmp_path):
    def truth(settings):
        return {"chat.ttft": 0.004} if "env.X" in settings else bad_alone(settings)

    knobs = {STEP: [512], POLICY: ["priority"], PRIORITY: ["high"], "env.X": [1]}
    study = study_of(knobs, workload=TWO_CLASSES, goal="chat.ttft_p95")
    planned = [{STEP: 512, POLICY: "priority", PRIORITY: "high"}]
    lane = Lane("", 0.0, lambda plan: replace(plan, companions=planned))
    result = Tuner(study, ScriptedRig(truth), tmp_path, lane).run()
    assert result.best.settings == {"env.X": 1}
    assert "both: 25 times better" in result.interactions[0].text


def test_an_inconclusive_study_does_not_say_that_its_leader_was_left_out(tmp_path):
    result = tune(
        study_of({SEQS: [8, 16, 32, 64]}, budget_s=600),
        ScriptedRig(lambda s: {"energy": 0.3 - 0.03 * len(s)}),
        tmp_path,
    )
    assert result.verdict == "inconclusive"
    assert ", not proved: " in result.knobs[0].text
    assert any(note.startswith("Not tried") for note in result.notes)


def test_noise_is_not_taken_for_flags_that_interact(tmp_path):
    """A proof is sized by the noise, and one that is too small spends the study's best look."""
    knobs, noises = {SEQS: [32, 64, 128], STEP: [512, 1024, 8192], "engine.stream-interval": [4, 16]}, []
    for seed in range(5):
        rig = ScriptedRig(lambda settings: {}, noise=0.03, start_noise=0.04, seed=seed, requests=3)
        (tuner := Tuner(study_of(knobs), rig, tmp_path / str(seed))).begin()
        for point in tuner.history.space.every_point()[1::3]:
            tuner.try_out(tuner.history.space.settings(point))
        goal = Surrogate(tuner.history).goal
        noises.append((goal.noise_sd, goal.signal_variance**0.5))
    assert all(noise_sd > 0.025 and signal_sd < 0.01 for noise_sd, signal_sd in noises)


def test_pruning_keeps_two_changes_where_no_run_tells_which_has_the_gain(tmp_path):
    rig = ScriptedRig(when(SEQS, 64, energy=0.27), noise=0.03, start_noise=0.04, seed=1, requests=3)
    (tuner := Tuner(study_of({SEQS: [64], STEP: [512]}), rig, tmp_path)).begin()
    both = {SEQS: 64, STEP: 512}
    for settings in (both, {}) * 3:
        tuner.try_out(settings)
    rig.truth = lambda settings: {"energy": 0.285}  # The run of each alone falls halfway.
    rig.noise = rig.start_noise = 0.0
    for knob in both:
        tuner.try_out({knob: both[knob]})
    assert [pruned(Surrogate(tuner.history), both, both, [knob]) for knob in both] == [both, both]


def test_a_gain_beside_an_slo_that_the_baseline_just_misses_is_shown_and_sizes_the_next_test(tmp_path):
    def truth(settings):
        """The recipe halves the energy, under much noise. The baseline's TTFT swings about the SLO."""
        swing = len(rig.runs) // 2 % 2
        return {"energy": 0.11 + 0.1 * swing, "ttft": 0.199} if settings else {"ttft": 0.205 - 0.01 * swing}

    study = study_of({SEQS: [8]}, workload={"main": RequestClass(concurrency=8, slo={"ttft_p95": 0.2})}, budget_s=1150)
    result = tune(study, rig := ScriptedRig(truth), tmp_path)
    assert result.verdict == "inconclusive" and "95% interval" in result.reason
    asked_s = 60 * int(re.search(r"--budget (\d+)m", result.reason)[1])
    result = tune(replace(study, budget_s=asked_s), rig, tmp_path)
    assert result.verdict == "improved" and result.gain.low < 0.5 < result.gain.high and asked_s < 7200


def slow_simulation(folder, **keys):
    """Runs of half an hour, so that two hours hold no proof."""
    rig = ScriptedRig(when(SEQS, 8, energy=0.2), facts=replace(FACTS, simulated=True))
    return tune(study_of({SEQS: [8]}, duration_s=1800, **keys), rig, folder), rig


def test_a_simulated_study_with_no_budget_goes_on_until_it_is_settled_and_then_rests(tmp_path):
    result, rig = slow_simulation(tmp_path)
    assert result.verdict == "improved" and rig.clock_s > 7200
    again, rig = slow_simulation(tmp_path)
    assert again == result and rig.runs == []


def test_a_budget_that_was_given_never_grows_and_nor_does_a_real_rigs(tmp_path):
    result, rig = slow_simulation(tmp_path / "given", budget_s=7200.0)
    assert result.verdict == "inconclusive" and rig.clock_s <= 7200
    rig = ScriptedRig(when(SEQS, 8, energy=0.2))
    assert tune(study_of({SEQS: [8]}, duration_s=1800), rig, tmp_path / "real").verdict == "inconclusive"


def test_a_simulated_budget_stops_growing_at_the_bound_on_real_time(tmp_path, monkeypatch):
    monkeypatch.setattr("perwatt.tune.open_budget.MAX_REAL_S", 0.0)
    assert slow_simulation(tmp_path)[0].verdict == "inconclusive"
