import math

from perwatt.analysis.capacity import next_rate, shortfall
from perwatt.analysis.summary import summarize
from perwatt.records.load import Load, RequestClass
from perwatt.records.run import RequestRecord, Run


def run_with(*, failed=0, **slo):
    """A hundred requests, each with one token after 0.1 s."""
    common = {"class_name": "main", "scheduled_s": 1, "sent_s": 1, "ended_s": 1.1}
    served = RequestRecord(**common, status="ok", first_token_s=1.1, last_token_s=1.1, output_tokens=1)
    requests = [served] * (100 - failed) + [RequestRecord(**common, status="failed")] * failed
    load = Load(classes={"main": RequestClass(rate=10, slo=slo)})
    return Run(load=load, window_start_s=0, window_end_s=10, requests=requests)


def test_the_rate_strides_until_it_is_bracketed_and_is_then_bisected():
    assert [next_rate(4, math.inf), next_rate(0, 9, stride=3), next_rate(4, 9)] == [8, 3, 6]


def test_a_rate_is_not_blamed_for_the_usual_failures():
    baseline = summarize(run_with(failed=3))
    assert shortfall(run_with(failed=5))
    assert not shortfall(run_with(failed=5), baseline)
    assert shortfall(run_with(failed=8), baseline)


def test_a_latency_that_the_traffic_never_yields_is_excused_only_by_a_baseline():
    run = run_with(tpot_p95=1.0)
    assert shortfall(run)
    assert not shortfall(run, summarize(run))


def test_a_missed_slo_is_never_excused():
    run = run_with(ttft_p95=0.05)
    assert shortfall(run, summarize(run))
