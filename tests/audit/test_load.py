import json

import numpy as np
import pytest
from pytest import approx

from perwatt import api
from perwatt.study.flags import study_from
from perwatt.workload.trace import read_trace
from tests.audit.steady import HOUR_S, MODEL, engine, saved, times
from tests.audit.test_command import MANIFEST

pytestmark = pytest.mark.slow

DAYS = times((0, 72 * HOUR_S), every_s=600)
RATES = np.where((30 * HOUR_S < DAYS) & (DAYS < 32 * HOUR_S), 0.5, 0.05)


@pytest.fixture
def reply(tmp_path):
    """Two replicas of `helper`, with two busy hours on the second of three days, and another model."""
    series = engine({"pod": "other"}, DAYS, model="gemma-3-12b")
    for pod in "ab":
        series += (own := engine({"pod": pod}, DAYS, RATES, model="helper"))
        _, labels, _, requests = own[1]
        counters = {"prefix_cache_queries": 500, "prefix_cache_hits": 200, "spec_decode_num_drafts": 100}
        counters |= {"spec_decode_num_draft_tokens": 200, "spec_decode_num_accepted_tokens": 100 * (0.6 + 0.6**2)}
        series += [(f"vllm:{name}_total", labels, DAYS, each * requests) for name, each in counters.items()]
    (tmp_path / "fleet.yaml").write_text(MANIFEST)
    return saved(tmp_path, series)


def study_with(reply, *command, **flags):
    flags = {"prometheus": reply, "simulate": "h100-sxm"} | flags
    return study_from(None, command, [], {name: [str(value)] for name, value in flags.items()})


def test_one_replica_gets_its_share_of_the_busiest_day_with_its_prefix_hits_and_acceptance(reply, tmp_path):
    study = api._study(study_with(reply, "vllm", "serve", MODEL, model="helper"), tmp_path / "out", progress=False)
    traffic = study.workload["main"]
    trace = read_trace(traffic.trace)
    assert (trace.span_s, len(trace)) == approx((24 * HOUR_S, (22 * 0.05 + 2 * 0.5) * HOUR_S), rel=0.04)
    assert (trace.prompt_tokens.mean(), trace.output_tokens.mean()) == approx((500, 100), rel=0.04)
    assert np.minimum(trace.prompt_tokens, traffic.shared_prefix).mean() == approx(200, rel=0.04)
    assert (traffic.acceptance, study.peak_rate, study.engine.model) == (0.6, approx(1.2 * 0.5), None)


def test_a_files_replicas_get_the_whole_load_and_a_sweep_sizes_for_the_whole_peak(reply, tmp_path):
    fleet = api._study(study_with(reply, from_=tmp_path / "fleet.yaml"), tmp_path / "all", progress=False)
    assert (fleet.engine.replicas, fleet.peak_rate) == (3, approx(1.2))
    one = study_with(reply, from_=tmp_path / "fleet.yaml", simulate="h100-sxm:1", slo="tpot_p95=20ms")
    assert api.sweep(one, rates=[1], out=tmp_path / "one").peak_rate_per_s == approx(1.2)


def test_a_study_resumes_with_its_first_trace_and_never_writes_into_another_result(reply, tmp_path):
    study, out = study_with(reply, "vllm", "serve", MODEL, model="helper", budget="20m"), tmp_path / "out"
    first = api.tune(study, out=out)
    trace = (out / "prometheus-traces/main.csv").read_bytes()
    reply.write_text("gone")
    assert api.tune(study, out=out).baseline == first.baseline
    with pytest.raises(api.Error, match="nothing is overwritten"):
        api.bench(study, out=out)
    assert (out / "prometheus-traces/main.csv").read_bytes() == trace
    assert any("scrape interval" in note for note in json.loads((out / "result.json").read_text())["notes"])


def test_among_several_models_one_must_be_named(reply, tmp_path):
    with pytest.raises(api.Error, match=r"gemma-3-12b, helper\. Choose one with --model"):
        api.bench(study_with(reply, model="qwen3-8b"), out=tmp_path / "out")


@pytest.mark.parametrize("flag", ["rate", "trace", "prompt_tokens"])
def test_a_second_load_is_refused(reply, flag):
    with pytest.raises(api.Error, match="--prometheus"):
        study_with(reply, model="qwen3-8b", **{flag: 4})
