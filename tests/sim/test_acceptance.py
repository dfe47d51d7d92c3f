import numpy as np
import pytest

from perwatt import api
from perwatt.sim.acceptance import draw_path
from tests.sim.studies import run_of, study_of, summary_of

EAGLE = {"method": "eagle3", "num_speculative_tokens": 3}
KNOB = "engine.speculative-config"


def test_a_step_keeps_its_drafts_up_to_the_first_that_fails():
    gains = np.diff(draw_path(np.random.default_rng(1), 0.5, 3, 40_000))
    assert np.bincount(gains) / len(gains) == pytest.approx([0, 1 / 2, 1 / 4, 1 / 8, 1 / 8], abs=0.01)


@pytest.mark.parametrize(("acceptance", "tokens"), [(0, 1), (0.6, 1 + 0.6 + 0.36 + 0.216), (1, 4)])
def test_the_summary_gives_the_tokens_a_step(acceptance, tokens):
    study = study_of(rate=30, output_tokens=401, acceptance=acceptance)
    assert summary_of(study, {KNOB: EAGLE}).tokens_per_step == pytest.approx(tokens, rel=0.03)
    assert summary_of(study).tokens_per_step is None


def test_requests_differ_and_a_pace_holds_the_unluckiest_to_it():
    study = study_of(rate=8, output_tokens=400, load={"duration_s": 40.0})
    free, paced = (summary_of(study, {KNOB: EAGLE} | pace).tpot_s for pace in ({}, {"pace.tpot": "10ms"}))
    assert free.p95 > 1.2 * free.p50
    assert paced.p50 < 0.009 < paced.p95 < 0.0102
    assert run_of(study, {KNOB: EAGLE}) == run_of(study, {KNOB: EAGLE})


@pytest.mark.parametrize(("streams", "tokens"), [(4, 4), (12, 2), (40, 1)])
def test_the_draft_length_follows_the_batch_size(streams, tokens):
    by_batch = EAGLE | {"num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 16, 1], [17, 20, 0]]}
    study = study_of(concurrency=streams, output_tokens=5000, acceptance=1)
    assert summary_of(study, {KNOB: by_batch}).tokens_per_step == pytest.approx(tokens, rel=0.02)


@pytest.mark.slow
def test_a_gains_interval_holds_the_gains_at_other_plausible_acceptances(tmp_path):
    """A look-up's drafts may all miss, so its interval must reach a loss."""
    ngram = {"method": "ngram_gpu", "num_speculative_tokens": 2}
    study = {"engine": {"simulate": "h200", "model": "qwen3-8b"}, "workload": {"main": {"concurrency": 2}}}
    result = api.tune(study | {"knobs": {KNOB: [ngram]}, "budget": "1h"}, out=tmp_path / "out")
    assert result.gain.low < 0 < result.gain.estimate
    (caveat,) = (note for note in result.note_details if "unchecked" in note.text)
    assert (caveat.importance, "acceptance of drafts is assumed" in caveat.text) == ("warning", True)
