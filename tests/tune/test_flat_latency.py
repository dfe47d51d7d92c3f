"""How tune speeds an engine up and fits a pace to it."""

import pytest
from msgspec.structs import replace

from perwatt import api
from perwatt.knobs.pace import pace_s
from perwatt.records.errors import InputError
from perwatt.records.load import RequestClass
from perwatt.study.file import study_of as checked_study_of
from perwatt.tune.flat.simulated import flat_latency
from tests.tune.scripted_rig import FACTS, ScriptedRig, study_of, tune

pytestmark = pytest.mark.slow
PACE, DRAFTS, FP8, CLOCK = "pace.tpot", "engine.speculative-config", "engine.quantization", "gpu.clock"
NO_ROOT = replace(FACTS, model="Qwen/Qwen3-8B", permitted=(DRAFTS, FP8, "pace.*", "client.*"))
SPEED_BY_LENGTH = {0: 1.0, 1: 1.5, 2: 2.4, 3: 2.0, 4: 1.7, 6: 1.2, 8: 1.0}


def engine(settings, speeds=SPEED_BY_LENGTH):
    """Unpaced it takes 10 ms a token, and is always busy however fast it is. Only a rest saves energy."""
    length = settings.get(DRAFTS, {}).get("num_speculative_tokens", 0)
    step_s = 0.01 / speeds[length] / (1.5 if FP8 in settings else 1)
    tpot = max(step_s, pace_s(settings, "main"))
    return {"tpot": tpot, "e2e": 0.2 + 100 * tpot, "energy": 0.1 + 0.2 * step_s / tpot + 0.002 * bool(length)}


def study(knobs=None, slo=None, **fields):
    return study_of(knobs or {}, workload={"main": RequestClass(rate=1, slo=slo or {})}, budget_s=3600, **fields)


def rig(truth=engine, facts=NO_ROOT):
    return ScriptedRig(truth, facts=facts, start_s=60)


def test_speculation_and_a_pace_are_found_together_with_the_best_draft_length(tmp_path):
    result = tune(study(draft="acme/head"), machine := rig(), tmp_path)
    best = result.best.settings
    assert (best[DRAFTS]["model"], best[DRAFTS]["num_speculative_tokens"]) == ("acme/head", 2)
    assert 0.0103 <= pace_s(best, "main") <= 0.011 and best["pace.unstreamed"] is True
    assert result.gain.estimate == pytest.approx(1 - (0.102 + 0.2 / 2.4 / 1.05) / 0.3, abs=0.01)
    speculation, pace, both = result.interactions[0].parts
    assert (speculation.name, both.name) == ("speculation alone", "both")
    assert speculation.gain < 0 < pace.gain < 0.05 and speculation.p95_changes["tpot"] == pytest.approx(1 / 2.4 - 1)
    first_with_drafts = next(settings for settings, _, _ in machine.runs if DRAFTS in settings)
    assert PACE in first_with_drafts


def test_without_consent_nothing_is_quantized_or_downloaded_and_both_are_offered(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    result = tune(study(), machine := rig(), tmp_path)
    assert not any(FP8 in start or "model" in start.get(DRAFTS, {}) for start in machine.starts)
    notes = {note.code: note.text for note in result.note_details}
    assert notes["could-quantize"].endswith("--quantize")
    assert notes["could-draft"].endswith("--draft RedHatAI/Qwen3-8B-speculator.eagle3")


def test_where_one_speedup_does_not_start_the_other_is_still_found(tmp_path):
    machine = rig(lambda settings: {"refuses": "No such head."} if DRAFTS in settings else engine(settings))
    assert tune(study(draft="acme/head", quantize=True), machine, tmp_path).best.settings.keys() >= {FP8, PACE}


def test_drafts_that_are_seldom_right_stay_out_of_the_recipe(tmp_path):
    slower = {length: 1 - 0.04 * length for length in SPEED_BY_LENGTH}
    result = tune(study(draft="acme/head", quantize=True), rig(lambda settings: engine(settings, slower)), tmp_path)
    assert FP8 in result.best.settings and DRAFTS not in result.best.settings


def test_the_clock_falls_as_far_as_ttft_allows_on_one_start(tmp_path):
    def clocked(settings):
        share, truth = settings.get(CLOCK, 2000) / 2000, engine(settings)
        return truth | {"energy": truth["energy"] * share, "ttft": 0.2 * max(1, 0.64 / share)}

    machine = rig(clocked, replace(NO_ROOT, permitted=(DRAFTS, CLOCK, "pace.*")))
    assert tune(study(draft="acme/head"), machine, tmp_path).best.settings[CLOCK] in (1200, 1305)
    first = [(start, settings[CLOCK]) for settings, _, start in machine.runs if CLOCK in settings][:3]
    assert [clock for _, clock in first] == [1395, 1305, 1200] and len({start for start, _ in first}) == 1


def test_auto_fits_the_pace_beside_a_named_knob_and_adds_no_other(tmp_path):
    knobs = {PACE: ["auto"], FP8: ["fp8"]}
    result = tune(study(knobs), rig(), tmp_path)
    assert result.best.settings[FP8] == "fp8" and 0.0103 <= pace_s(result.best.settings, "main") <= 0.011
    assert not any(DRAFTS in trial.settings for trial in result.trials)


def test_a_pace_backs_off_until_a_limit_that_it_does_not_set_holds(tmp_path):
    def crowded(settings):
        """Slower replies fill the batch, and from 30 ms on new requests wait."""
        return engine(settings) | {"ttft": 3.0 if pace_s(settings, "main") > 0.03 else 0.2}

    slo = {"ttft_p95": 2.0, "tpot_p95": 0.05, "e2e_p95": None}
    result = tune(study(slo=slo), rig(crowded, replace(FACTS, permitted=("pace.*",))), tmp_path)
    assert 0.025 < pace_s(result.best.settings, "main") <= 0.03


def test_a_server_that_is_paced_too_slowly_gets_a_faster_pace(tmp_path):
    machine = rig(lambda settings: engine({PACE: "80ms"} | settings), replace(FACTS, permitted=("pace.*",)))
    result = tune(study(slo={"tpot_p95": 0.02, "e2e_p95": None}), machine, tmp_path)
    assert (result.verdict, result.best.settings) == ("improved", {PACE: "19.4ms"})


def test_a_pace_that_fails_its_proof_is_tried_again_faster(tmp_path):
    machine = rig(facts=replace(FACTS, permitted=("pace.*",)))

    def lagging(settings):
        """The proof's requests lag the pace by a tenth, and the search's do not."""
        truth, in_proof = engine(settings), any(seed for _, seed, _ in machine.runs)
        return truth | {"tpot": truth["tpot"] * 1.1} if settings and in_proof else truth

    machine.truth = lagging
    result = tune(study(slo={"tpot_p95": 0.05, "e2e_p95": None}), machine, tmp_path)
    assert result.verdict == "improved" and 0.04 < pace_s(result.best.settings, "main") <= 0.05 / 1.1


def test_auto_is_refused_where_nothing_would_fit_it(tmp_path):
    given = {"engine": {"simulate": "h200", "model": "qwen3-8b"}, "workload": {"main": {"rate": 1}}}
    with pytest.raises(InputError, match="is for tune"):
        api.bench(given, settings={PACE: "auto"}, out=tmp_path)
    with pytest.raises(InputError, match="not both"):
        checked_study_of(given | {"knobs": {PACE: ["auto", "25ms"]}})


def simulated(stream=True, acceptance="70%", **more):
    main = {"rate": 4, "prompt_tokens": 600, "output_tokens": 150, "acceptance": acceptance, "stream": stream}
    engine = {"simulate": "h200", "model": "qwen3-8b"}
    return {"engine": engine, "workload": {"main": main}, "gpu_control": False, "duration": "15s"} | more


@pytest.mark.parametrize("stream", [True, False])
def test_the_simulator_alone_finds_a_saving_that_keeps_replies_as_fast(stream):
    found = flat_latency(checked_study_of(simulated(stream)))
    assert found.gain > 0.15 and found.settings.keys() >= {DRAFTS, PACE, "pace.unstreamed"}
    assert found.best[""].e2e_s.p95 <= 1.1 * found.baseline[""].e2e_s.p95
    assert DRAFTS not in flat_latency(checked_study_of(simulated(stream, "5%"))).settings


def test_a_simulated_study_offers_fp8_with_about_the_gain_that_consent_then_finds(tmp_path):
    result = api.tune(simulated(budget="30m"), out=tmp_path)
    assert result.gain.estimate > 0.15 and not any(FP8 in trial.settings for trial in result.trials)
    (offer,) = (offer for offer in result.offers if offer.flag == "--quantize")
    assert offer.gain == pytest.approx(flat_latency(checked_study_of(simulated(quantize=True))).gain, abs=0.04)
