import pytest

from perwatt.analysis.summary import pool, summarize
from perwatt.records.engine import EngineHistory, EngineSample
from perwatt.records.load import Load, RequestClass
from perwatt.records.run import RequestRecord, Run


def request(cached, name="a", status="ok", measured=True):
    times = {"scheduled_s": 1, "sent_s": 1, "first_token_s": 2, "last_token_s": 3, "ended_s": 3}
    return RequestRecord(
        class_name=name, status=status, measured=measured, prompt_tokens=100, cached_tokens=cached, **times
    )


def run(*requests, counters=()):
    samples = [EngineSample(t_s=t_s, cache_hits=hits, cache_queries=queries) for t_s, hits, queries in counters]
    load = Load(classes={each.class_name: RequestClass() for each in requests})
    engines = [EngineHistory(name="e", samples=samples)]
    return Run(load=load, window_start_s=1, window_end_s=4, requests=list(requests), engines=engines)


def test_the_share_is_of_tokens_by_class_and_leaves_out_warmup_and_streams_with_no_usage_yet():
    others = request(100, measured=False), request(None, status="unfinished")
    summary = pool([run(request(90), request(None), *others), run(request(30, "b"))])
    assert [part.cached_prompt_share for part in (summary, *summary.classes.values())] == pytest.approx(
        [0.4, 0.45, 0.3]
    )


def test_without_usage_the_engines_counters_give_it_for_the_whole_run():
    counters = [(0, 0, 0), (0.9, 50, 50), (2, 60, 150), (4.1, 100, 250)]
    summary = summarize(run(request(None), request(None, "b"), counters=counters))
    assert (summary.cached_prompt_share, summary.classes["a"].cached_prompt_share) == (0.25, None)


@pytest.mark.parametrize("counters", [[], [(0, 500, 900), (5, 10, 20)]], ids=["not reported", "restarted"])
def test_it_is_null_where_it_is_not_known(counters):
    assert summarize(run(request(None), counters=counters)).cached_prompt_share is None
