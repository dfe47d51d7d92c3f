import csv
import io
import math
import random

import pytest
from msgspec.structs import replace

from perwatt.analysis.capacity import highest_rate
from perwatt.analysis.export import requests_csv
from perwatt.analysis.summary import pool, summarize
from perwatt.records.engine import EngineHistory, EngineSample
from perwatt.records.errors import InputError
from perwatt.records.load import Load, RequestClass
from perwatt.records.run import RequestRecord, Run
from perwatt.workload.trace import read_trace
from tests.doctor.runs import run_findings


def request(at=0.0, ttft=1.0, **changes):
    """Eleven tokens, 0.1 s apart."""
    record = RequestRecord(
        class_name="main",
        status="ok",
        scheduled_s=at,
        sent_s=at,
        first_token_s=at + ttft,
        last_token_s=at + ttft + 1,
        ended_s=at + ttft + 1,
        prompt_tokens=100,
        output_tokens=11,
        window_tokens=11,
    )
    return replace(record, **changes)


def waiting(at, **changes):
    nothing = {"first_token_s": None, "last_token_s": None, "output_tokens": 0, "window_tokens": 0}
    return request(at, **{"status": "unfinished", "ended_s": 100} | nothing | changes)


def run_of(requests, kind=None, **more):
    load = Load(classes={"main": kind or RequestClass()})
    return Run(**{"load": load, "window_start_s": 0, "window_end_s": 100, "requests": requests} | more)


def findings(run):
    return {finding.code: finding for finding in run_findings(run)}


def queue(rate, serves_per_s, kind=None, seed=0):
    """100 s of Poisson arrivals at a server that starts one request at a time."""
    rng, at, free, requests = random.Random(seed), 0.0, 0.0, []
    while (at := at + rng.expovariate(rate)) < 100:
        free = max(free, at) + 1 / serves_per_s
        requests.append(request(at, free - at) if free < 100 else waiting(at))
    return run_of(requests, kind or RequestClass(rate=rate))


def test_the_figures_are_the_arithmetic_of_the_records():
    summary = summarize(run_of([request(0, 1), request(10, 3, sent_s=12)]))
    assert (summary.prompt_tokens, summary.output_tokens, summary.output_tokens_per_s) == (200, 22, 0.22)
    assert (summary.ttft_s.mean, summary.ttft_s.max, summary.e2e_s.p50, summary.tpot_s.p95) == (2, 3, 3, 0.1)
    assert summary.classes["main"].ttft_s == summary.ttft_s


def test_what_was_not_measured_is_none():
    summary = summarize(run_of([request(status="failed", error="x")]))
    assert (summary.ttft_s.p50, summary.output_tokens_per_s, summary.prompt_tokens, summary.energy) == (None,) * 4


def test_warmup_adds_its_tokens_inside_the_window_and_no_latency():
    summary = summarize(run_of([request(-9.5, 9, measured=False, window_tokens=5), request()]))
    assert (summary.requests.sent, summary.output_tokens, summary.prompt_tokens, summary.ttft_s.max) == (1, 16, 100, 1)


def test_a_request_that_waits_from_warmup_to_the_end_counts_against_the_tail():
    assert summarize(run_of([waiting(-2, measured=False), request()])).ttft_s.max == 102


def test_requests_too_long_to_fit_inside_the_window_count_where_they_finish():
    summary = summarize(run_of([request(-1, 60, measured=False), waiting(60)]))
    assert (summary.requests.ok, summary.requests.unfinished, summary.ttft_s.p50) == (1, 1, 60)


def test_a_request_sent_just_before_the_end_is_no_fast_one():
    summary = summarize(run_of([request(0, 5), request(1, 5), *[waiting(99.9)] * 5]))
    assert (summary.ttft_s.p50, summary.e2e_s.mean) == (5, 6)


def test_pooled_percentiles_are_of_all_requests():
    pooled = pool([run_of([request()] * 99), run_of([request(ttft=50)])])
    assert (pooled.ttft_s.p95, pooled.ttft_s.max, pooled.duration_s, pooled.output_tokens) == (1, 50, 200, 1100)


def test_goodput_counts_the_requests_within_each_slo_and_within_all():
    requests = [request(ttft=1), request(ttft=3), request(ttft=1, last_token_s=9), request(status="failed")]
    figures = summarize(run_of(requests, RequestClass(slo={"ttft_p95": 2, "e2e_max": 9}))).classes["main"]
    ttft, e2e = figures.slo.values()
    assert (ttft.met, ttft.share_within, e2e.met, e2e.share_within) == (False, 0.5, True, 0.75)
    assert (ttft.goodput_per_s, e2e.goodput_per_s, figures.goodput_per_s) == pytest.approx((0.02, 0.03, 0.02))


def test_a_request_that_finishes_after_the_window_leaves_goodput_alone():
    run = run_of([request(), request(99, 5)], RequestClass(slo={"ttft_p95": 2}))
    assert summarize(run).goodput_per_s == 1 / 100


def test_the_export_replays_as_a_trace(tmp_path):
    failed = waiting(2, status="failed", prompt_tokens=None, error="x")
    requests = [request(-3, measured=False), request(1), failed, request(4), waiting(5)]
    (tmp_path / "requests.csv").write_text(requests_csv([run_of(requests)]))
    trace = read_trace(str(tmp_path / "requests.csv"))
    assert (list(trace.times_s), list(trace.prompt_tokens), list(trace.output_tokens)) == ([1, 4], [100] * 2, [11] * 2)


def counters(**growth):
    return [
        EngineHistory(
            name="e", samples=[EngineSample(t_s=0, **dict.fromkeys(growth, 0)), EngineSample(t_s=100, **growth)]
        )
    ]


@pytest.mark.parametrize(
    ("changes", "more", "codes"),
    [
        ({}, {"engines": counters(output_tokens=1100, cache_hits=0, cache_queries=10_000)}, []),
        ({}, {"engines": counters(output_tokens=3300)}, ["tokens-disagree"]),
        ({}, {"engines": counters(cache_hits=9000, cache_queries=10_000)}, ["cache-warm"]),
        ({"cached_tokens": 90}, {}, ["cache-warm"]),
        ({"cached_tokens": 90, "shared_tokens": 90}, {}, []),
        ({"sent_s": 0.5}, {}, ["client-bound"]),
        ({}, {"client_cpu_share": 0.97}, ["client-bound"]),
        ({}, {"client_lag_s": 0.3}, ["client-bound"]),
        ({"token_source": "chunks"}, {}, ["tokens-estimated"]),
    ],
)
def test_each_check_fires_on_its_own_fault_alone(changes, more, codes):
    assert list(findings(run_of([request(**changes)] * 100, **more))) == codes


def test_a_p95_from_20_requests_is_flagged():
    assert "20 of class" in findings(run_of([request()] * 20))["few-samples"].evidence


def test_failures_are_grouped_by_cause():
    errors = ["HTTP 400: 5000 tokens", "HTTP 400: 6000 tokens", "HTTP 500: died"]
    found = findings(run_of([request(status="failed", error=error) for error in errors]))
    assert found["requests-failed"].evidence.endswith("2 × HTTP 400: 5000 tokens; 1 × HTTP 500: died.")


@pytest.mark.parametrize(("rate", "overloaded"), [(5, False), (9, False), (13, True), (40, True)])
def test_a_server_is_overloaded_past_its_capacity_and_not_when_merely_busy(rate, overloaded):
    assert ["overloaded" in findings(queue(rate, 10, seed=seed)) for seed in range(5)] == [overloaded] * 5


def test_the_export_has_a_row_for_each_request_and_no_formula():
    run = run_of([request(10, 2), waiting(20, status="failed", error='=1+1, "x"\ny')], window_start_s=10)
    first, second = csv.DictReader(io.StringIO(requests_csv([run])))
    assert [first[name] for name in ("scheduled_s", "ttft_s", "tpot_s", "prompt_tokens")] == ["0", "2", "0.1", "100"]
    assert (second["ttft_s"], second["error"]) == ("", '\'=1+1, "x"\ny')


def search(slo, ttft_at):
    def run(load):
        kind = load.classes["main"]
        return run_of([request(at, ttft_at(kind.rate or 0)) for at in range(0, 90, 10)] * 10, kind)

    return highest_rate(Load(classes={"main": RequestClass(rate="auto", slo=slo)}), run)


@pytest.mark.parametrize("limit", [0.3, 2, 37])
def test_rate_auto_finds_the_highest_rate_within_five_percent(limit):
    rate, run, _ = search({"ttft_p95": 1}, lambda rate: 0.5 if rate <= limit else 2)
    assert limit / 1.05 <= rate <= limit
    assert run.load.classes["main"].rate == rate


def test_rate_auto_stops_at_capacity_under_a_lenient_slo():
    def run(load):
        return queue(load.classes["main"].rate or 4, 4, load.classes["main"])

    kind = RequestClass(rate="auto", slo={"ttft_p95": math.inf})
    assert highest_rate(Load(classes={"main": kind}), run)[0] == pytest.approx(4, rel=0.15)


def test_rate_auto_says_when_no_rate_will_do_and_needs_an_slo():
    assert search({"ttft_p95": 1}, lambda _: 2)[0] is None
    with pytest.raises(InputError, match="needs an SLO"):
        search({}, lambda _: 2)
