"""Studies on a rig that passes for real, and is the simulator with other coefficients."""

import math

import pytest
from msgspec.structs import replace

from perwatt.hardware.gpus import find_profile
from perwatt.knobs.families import restart_part
from perwatt.records.listener import Listener
from perwatt.records.load import RequestClass
from perwatt.records.metric import THROUGHPUT
from perwatt.records.settings import without
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig
from perwatt.sim.startup import Machine
from perwatt.tune.search.simulator import fit_simulator
from perwatt.tune.tuner import GUIDED, UNGUIDED, Tuner
from tests.tune.scripted_rig import ScriptedRig, study_of

SEQS, THRESHOLD, BACKEND = "engine.max-num-seqs", "engine.long-prefill-token-threshold", "env.BACKEND"
FLAT = {THRESHOLD: [64, 128], "engine.stream-interval": [2, 4], "engine.api-server-count": [2, 4]}


class Disguised(SimulatedRig):
    """`instead(settings)` gives what it truly runs."""

    def __init__(self, study, instead=lambda settings: settings, slower=1.2, **facts):
        gpu = find_profile("h100-sxm")
        fit = replace(gpu.fit, weight_bandwidth=gpu.fit.weight_bandwidth / slower)
        super().__init__(study, Machine(gpu=replace(gpu, fit=fit)))
        self.instead, self.facts = instead, replace(self.facts, simulated=False, **facts)

    def apply(self, settings, **keys):
        super().apply(self.instead(settings), **keys)


def study_with(knobs, flags="--max-num-seqs 2", streams=8, **keys):
    keys = {"goal": "throughput", "tolerance": 0.5, "duration_s": 2, "warmup_s": 0.5, "budget_s": 3600} | keys
    workload = {"main": RequestClass(concurrency=streams, prompt_tokens=600, output_tokens=30)}
    target = Target(command=("vllm", "serve", "qwen3-8b", *flags.split()))
    return Study(engine=target, workload=workload, knobs=knobs, gpu_control=False, **keys)


def begun(study, rig, folder):
    (tuner := Tuner(study, rig, folder)).begin()
    return tuner


def test_the_simulator_is_scaled_to_the_measured_baseline(tmp_path):
    study = study_with(FLAT, duration_s=6)
    history = begun(study, Disguised(study, slower=1.4), tmp_path).history
    (score,) = fit_simulator(history).scores({}, [THROUGHPUT])
    assert math.exp(score) == pytest.approx(history.baseline.output_tokens_per_s, rel=0.05)


def test_the_first_start_goes_to_the_knob_in_which_the_simulator_sees_a_gain(tmp_path):
    study = study_with(FLAT | {"engine.max-model-len": [8192, 16384], SEQS: [1, 3, 8]}, tolerance=3.0)
    assert begun(study, Disguised(study), tmp_path).next_trial()[SEQS] == 8


def test_a_knob_that_the_simulator_cannot_see_gets_a_start_before_those_it_sees_nothing_in(tmp_path):
    study = study_with(FLAT | {"engine.max-model-len": [8192, 16384], BACKEND: ["x"]}, streams=1)
    assert BACKEND in begun(study, Disguised(study), tmp_path).next_trial()


def test_the_catalogues_knobs_get_one_start_in_all_where_it_sees_no_gain_and_a_note_says_so(tmp_path):
    study = study_with({}, flags="--max-cudagraph-capture-size 2048", streams=2, goal="energy", tolerance=0.1)
    tuner = Tuner(study, Disguised(study), tmp_path)
    result, flags = tuner.run(), list(restart_part(dict.fromkeys(tuner.history.space.knobs)))
    started = [trial.settings for trial in result.trials if restart_part(trial.settings)]
    (spared,) = [flag for flag in flags if flag not in started[0]]
    assert (result.verdict, len(started)) == ("no-change", 1)
    assert f"No start was spent on {spared}:" in " ".join(result.notes)


def test_a_guide_that_is_wrong_is_dropped_and_the_true_gain_is_still_found(tmp_path):
    def instead(settings):
        """The flag that should help hurts, and one that should do nothing helps."""
        seqs = 8 if settings.get("engine.stream-interval") == 4 else 1 if SEQS in settings else 2
        return {**settings, SEQS: seqs}

    study = study_with(FLAT | {"engine.max-model-len": [8192, 16384], SEQS: [8]}, tolerance=3.0)
    tuner = begun(study, Disguised(study, instead), tmp_path)
    listener, said = Listener(), []
    listener.say = said.append
    tuner.report_to(listener)
    tuner.try_out(tuner.next_trial())
    tuner.next_trial()
    assert said == [GUIDED, UNGUIDED]
    result = tuner.run()
    assert (result.verdict, result.best.settings) == ("improved", {"engine.stream-interval": 4})


@pytest.mark.parametrize(
    "keys", [{"engine": "sglang"}, {"command": ("vllm", "serve", "unheard-of")}, {"gpus": []}, {"slower": 30}]
)
def test_there_is_no_guide_for_a_rig_that_the_simulator_does_not_know_or_cannot_match(tmp_path, keys):
    study = study_with(FLAT, duration_s=10)
    assert fit_simulator(begun(study, Disguised(study, **keys), tmp_path).history) is None


def test_a_start_is_planned_as_quick_where_its_graphs_have_been_compiled(tmp_path):
    seen = []

    def truth(settings):
        return {"start_s": 50 if without(settings, THRESHOLD) in seen else 130}

    tuner = begun(study_of(FLAT | {SEQS: [4, 8]}), ScriptedRig(truth), tmp_path)
    for settings in ({THRESHOLD: 64}, {SEQS: 4}):
        seen.append({})
        tuner.try_out(settings)
    times = [tuner.budget.start_s(settings) for settings in ({}, {SEQS: 4, THRESHOLD: 128}, {SEQS: 8})]
    assert times == [50, 50, 130]


def test_where_noise_hides_every_flag_each_value_gets_several_starts(tmp_path):
    knobs = FLAT | {SEQS: [32, 64, 128], "engine.max-num-batched-tokens": [512, 1024, 8192]}
    tuner = begun(study_of(knobs), rig := ScriptedRig(lambda settings: {}, noise=0.03, requests=3), tmp_path)
    for _ in range(13):
        tuner.try_out(tuner.next_trial())
    counts = [sum(start.get(knob) == value for start in rig.starts) for knob in knobs for value in knobs[knob]]
    assert min(counts) >= 2


def test_starts_under_noise_go_to_the_value_that_seems_to_gain_and_part_it_from_the_others(tmp_path):
    knobs = FLAT | {SEQS: [32, 64, 128]}
    rig = ScriptedRig(lambda settings: {"energy": 0.27} if settings.get(SEQS) == 64 else {}, noise=0.03, requests=3)
    tuner = begun(study_of(knobs), rig, tmp_path)
    for _ in range(14):
        tuner.try_out(tuner.next_trial())
    lucky = [start for start in rig.starts if start.get(SEQS) == 64]
    assert len(lucky) >= 3
    assert all(len({start.get(knob) for start in lucky}) > 1 for knob in FLAT)
