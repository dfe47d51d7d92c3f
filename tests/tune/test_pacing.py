"""How tune picks, proves and offers a pace."""

import pytest
from msgspec.structs import replace

from perwatt import api
from perwatt.knobs.pace import pace_s
from perwatt.records.errors import Crashed
from perwatt.records.load import RequestClass
from tests.tune.scripted_rig import FACTS, ScriptedRig, study_of, tune

PACE, SEQS = "pace.tpot", "engine.max-num-seqs"
PACES_ONLY = replace(FACTS, permitted=("pace.*", "client.*"))
LOOSE = {"ttft_p95": 1.0, "tpot_p95": 0.05, "e2e_p95": None}


def pacing(settings):
    """Unpaced, 100 tokens take 10 ms each."""
    tpot = max(0.01, pace_s(settings, "main"))
    return {"tpot": tpot, "e2e": 0.2 + 100 * tpot, "energy": 0.1 + 0.002 / tpot}


class Rig(ScriptedRig):
    def __init__(self, truth=pacing, facts=PACES_ONLY):
        super().__init__(truth, facts=facts, start_s=60)
        self.applied = []

    def apply(self, settings, *, fresh_start=False, live_pace=False):
        self.applied.append((dict(settings), live_pace))
        super().apply(settings, fresh_start=fresh_start, live_pace=live_pace)


def study(slo, knobs=None):
    return study_of(knobs or {}, workload={"main": RequestClass(rate=1, slo=slo)})


def test_with_slos_the_pace_goes_as_far_as_they_allow(tmp_path):
    result = tune(study(LOOSE), Rig(), tmp_path)
    assert (result.verdict, result.best.settings, result.offers) == ("improved", {PACE: "48.5ms"}, [])


def test_an_slo_on_the_whole_reply_bounds_the_pace(tmp_path):
    result = tune(study(LOOSE | {"e2e_p95": 3.2}), Rig(), tmp_path)
    assert 0.026 < pace_s(result.best.settings, "main") < 0.03


def test_under_the_tolerance_it_keeps_every_p95_and_its_offer_can_be_taken(tmp_path):
    result = tune(study({}), Rig(), tmp_path / "flat")
    assert 0.01 < pace_s(result.best.settings, "main") <= 0.011
    (offer,) = result.offers
    assert (offer.settings, offer.gain) == ({PACE: "25ms"}, pytest.approx(0.4))
    assert offer.text.startswith("At 40 tokens/s a stream: 40% less energy, replies take 2.7 s instead of 1.2 s")
    assert offer.slo == "tpot_p95=27ms,e2e_p95=3.4s" and offer.text.endswith(f"--slo {offer.slo}")
    assert tune(study({"tpot_p95": 0.027, "e2e_p95": 3.4}), Rig(), tmp_path / "loose").gain.estimate >= offer.gain


def test_paces_come_before_any_restart_and_the_proof_is_as_deployed(tmp_path):
    rig = Rig(facts=replace(FACTS, makes_text=False))
    tune(replace(study(LOOSE), budget_s=1800), rig, tmp_path)
    (_, _, first_start), (settings, _, start) = rig.runs[:2]
    assert (settings, start) == ({PACE: "48.5ms"}, first_start) and rig.applied[0] == ({}, True)
    proof = [(run, live) for run, (_, live) in zip(rig.runs, rig.applied, strict=True) if run[1]]
    assert proof and not any(live for _, live in proof)
    assert len({start for (_, _, start), _ in proof}) == len(proof)


def test_a_pace_that_had_no_effect_is_no_win_whatever_was_measured(tmp_path):
    result = tune(study(LOOSE), Rig(lambda settings: {"tpot": 0.01, "energy": 0.2 if settings else 0.3}), tmp_path)
    assert result.verdict == "no-change" and "the pace had no effect" in result.trials[1].reason
    assert any(note.startswith("In every trial that had one, the pace had no effect") for note in result.notes)


def test_a_pace_that_works_only_in_trials_fails_its_proof(tmp_path):
    rig = Rig(lambda settings: pacing(settings) | ({} if rig.applied[-1][1] else {"tpot": 0.01}))
    result = tune(study(LOOSE, {PACE: ["40ms"]}), rig, tmp_path)
    assert result.verdict == "no-change" and "as it would be deployed" in result.trials[1].reason


def test_an_engine_that_cannot_load_the_file_is_still_tuned(tmp_path):
    class Refusing(Rig):
        def apply(self, settings, *, fresh_start=False, live_pace=False):
            if live_pace or PACE in settings:
                raise Crashed("ModuleNotFoundError: No module named 'perwatt_pace'", "pacing-file")
            super().apply(settings, fresh_start=fresh_start)

    rig = Refusing(lambda settings: {"energy": 0.2} if SEQS in settings else {}, FACTS)
    assert tune(study(LOOSE, {PACE: ["40ms"], SEQS: [8]}), rig, tmp_path).best.settings == {SEQS: 8}


def test_a_class_that_may_wait_longer_gets_a_pace_of_its_own(tmp_path):
    classes = {"main": RequestClass(rate=1, slo=LOOSE | {"tpot_p95": 0.02}), "batch": RequestClass(rate=1, slo=LOOSE)}
    result = tune(study_of({}, workload=classes), Rig(), tmp_path)
    assert {PACE: "19.4ms", "client.batch.pace": "48.5ms"} in [trial.settings for trial in result.trials]


def test_a_closed_loop_is_not_paced(tmp_path):
    rig = Rig()
    assert tune(study_of({}), rig, tmp_path).verdict == "no-change" and rig.applied == [({}, False)]


def test_a_lightly_loaded_h200_saves_with_no_root_and_no_knob(tmp_path):
    slo = {"ttft_p95": "500ms", "tpot_p95": "25ms", "e2e_p95": "none"}
    main = {"rate": 4, "prompt_tokens": 512, "output_tokens": 128, "slo": slo}
    engine = {"simulate": "h200", "model": "qwen3-8b"}
    given = {"engine": engine, "workload": {"main": main}, "gpu_control": False, "duration": "20s", "budget": "15m"}
    result = api.tune(given, out=tmp_path)
    assert result.verdict == "improved" and result.gain.estimate >= 0.42
    assert not any(knob.startswith("gpu.") for trial in result.trials for knob in trial.settings)
    assert list(result.best.summary.classes["main"].slo) == ["ttft_p95", "tpot_p95"]


def test_a_pace_without_headroom_gives_way_to_a_faster_one(tmp_path):
    class Strained(Rig):
        """Above the study's rate, a paced stream falls 30% behind."""

        lag = 1.0

        def __init__(self):
            super().__init__(lambda settings: pacing(settings) | {"tpot": self.lag * pacing(settings)["tpot"]})

        def run(self, load, watch=None):
            self.lag = 1.3 if load.classes["main"].rate > 1 else 1.0
            return super().run(load, watch)

    result = tune(study(LOOSE), Strained(), tmp_path)
    assert result.verdict == "improved" and 0.03 < pace_s(result.best.settings, "main") < 0.05 / 1.3
    assert [offer.flag for offer in result.offers if not offer.slo] == ["--headroom 0%"]
