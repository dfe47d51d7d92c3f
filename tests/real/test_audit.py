"""`perwatt audit` on a real Prometheus: backfilled from a simulated fleet, and scraping real engines."""

import time

import pytest
from pytest import approx

from perwatt import api
from perwatt.audit.history import open_source, read_history
from perwatt.audit.prometheus import Prometheus
from perwatt.audit.series import Grid
from perwatt.net.http import address_of, ask, call
from tests.audit.fleets import Pod, save_reply, scraped, two_models
from tests.real.installed import running
from tests.real.prometheus import backfill, prometheus
from tests.watch.running import eventually

pytestmark = pytest.mark.engines
LENGTH_S = 7200


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Two models, with a rollout, a restart, an idle replica and a gap in the scrapes."""
    folder, models = tmp_path_factory.mktemp("fleet"), two_models(LENGTH_S, load=0.7)
    runs = [model.runs(folder) for model in models]
    series = [each for pair in zip(models, runs, strict=True) for each in scraped(*pair, gap_s=(5500, 5900))]
    backfill(folder, series, start_s := int(time.time()) // 600 * 600 - LENGTH_S - 600)
    truth = {model.name: (model, model.kwh_per_day(own)) for model, own in zip(models, runs, strict=True)}
    with prometheus(folder, "--query.max-samples=20000") as url:  # so low that the histograms are read in parts
        yield url, truth, save_reply(folder / "reply.json", series, start_s)


def test_replicas_gpus_energy_and_savings_are_those_of_the_true_fleet(fleet, tmp_path):
    url, truth, _ = fleet
    # With no SLO, the limit on TTFT is so tight that the sampled lengths can decide whether a replica may go.
    result = api.audit(url, match='namespace="llm"', slo="ttft_p95=2s,tpot_p95=50ms", out=tmp_path / "out")
    assert [(model.replicas, model.gpus) for model in result.models] == [(3, 6), (4, 4)]
    for found in result.models:
        model, kwh = truth[found.model]
        assert found.kwh_per_day == approx(kwh, rel=0.03)
        assert found.mean_rate_per_s == approx(model.trace.shape[1] / LENGTH_S, rel=0.03)
        flat, fewer = (next(o for o in found.options if o.name == name) for name in ("flat-latency", "fewer-replicas"))
        pods = [Pod(name) for name in "abcd"[: round(found.replicas * fewer.gpus / found.gpus)]]
        replays = [model.runs(tmp_path, flat.settings), model.runs(tmp_path, pods=pods)]
        assert [flat.gain, fewer.gain] == approx([1 - model.kwh_per_day(runs) / kwh for runs in replays], abs=0.05)


def test_a_saved_reply_gives_the_same_load_as_prometheus(fleet):
    url, _, reply = fleet
    live, saved = (read_history(open_source([str(given)], None), []).models for given in (url, reply))
    for one, other in zip(live, saved, strict=True):
        assert one.mean(one.total("output_tokens")) == approx(other.mean(other.total("output_tokens")), rel=0.03)
        assert one.sampled.cached_share == approx(other.sampled.cached_share, abs=0.02)


@pytest.mark.parametrize("since_s", [86400, 200_000, 7 * 86400])
def test_all_replicas_count_where_the_scrapes_ended_a_while_ago(fleet, since_s):
    models = read_history(open_source([fleet[0]], since_s), [], with_gpus=False).models
    assert [len(model.current) for model in models] == [3, 4]


def test_more_than_11000_points_of_a_series_are_read(fleet):
    source, grid = Prometheus(fleet[0], 2 * LENGTH_S), Grid(int(time.time()) - 12_000, 1, 12_000)
    assert source.read("last", ["vllm:num_requests_running"], [], ["namespace"], grid)[0].values.size == 12_000


def test_a_quote_in_a_matchers_value_stays_in_the_value(fleet, tmp_path):
    with pytest.raises(api.Error, match="no vLLM or SGLang metrics that match"):
        api.audit(fleet[0], match="""namespace='llm"} or vllm:num_requests_running{job="vllm'""", out=tmp_path / "out")


def audit_of(url, folder):
    """Of an engine that serves replies of 12 tokens, one at a time, while Prometheus scrapes it."""
    job = {"job_name": "engine", "static_configs": [{"targets": [url.removeprefix("http://")]}]}
    request = {
        "model": ask(address_of(url), "/v1/models")["data"][0]["id"],
        "prompt": "Once upon a time",
        "max_tokens": 12,
        "ignore_eos": True,
        "stream": True,
    }
    with prometheus(folder, jobs=[job]) as address:
        assert call(address_of(url), "/v1/completions", request, timeout_s=120)[0] == 200
        eventually(lambda: ask(address_of(address), "/api/v1/query?query=up==1").get("data", {}).get("result"))
        until_s = time.monotonic() + 25
        while time.monotonic() < until_s:
            call(address_of(url), "/v1/completions", request, timeout_s=120)
        (model,) = api.audit(address, out=folder / "out").models
    print(model.engine, model.mean_rate_per_s, model.tpot_mean_s, model.idle_share, model.simulator_error)
    assert "SmolLM2" in model.model and model.replicas == 1 and model.mean_rate_per_s > 0 and model.ttft_p95_s > 0
    assert model.mean_output_tokens == approx(12, rel=0.5)
    # No GPU is as slow as this CPU, so nothing may be simulated.
    assert model.simulator_error["tpot"] < -0.3 and (model.kwh_per_day, model.options) == (None, [])
    return model


def test_a_prometheus_that_scrapes_vllm_gives_a_result(vllm_url, tmp_path):
    assert audit_of(vllm_url, tmp_path).engine == "vllm"


@pytest.mark.isolated
def test_a_prometheus_that_scrapes_sglang_gives_a_result(sglang_command, tmp_path):
    with running(sglang_command, tmp_path) as url:
        assert audit_of(url, tmp_path).engine == "sglang"
