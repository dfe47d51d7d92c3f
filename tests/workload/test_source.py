import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.records.load import Distribution, Load, RequestClass
from perwatt.workload.source import RequestSource


def play(load, takes_s=1.0, ok=True):
    """Serve every request in a fixed time. Returns the requests as sent, and the window."""
    source, now, sent, ending = RequestSource(load), 0.0, [], []
    while not source.done(now):
        for request in source.due(now):
            sent.append(request)
            ending.append((now + takes_s, request))
        now = min(source.wake_s, ending[0][0] if ending else math.inf)
        assert now < math.inf
        while ending and ending[0][0] <= now:
            source.ended(ending.pop(0)[1], now, ok=ok)
    return sent, source.window(now)


def load_of(duration_s=None, requests=None, warmup_s=0, seed=0, **kind):
    classes = {"main": RequestClass(**kind)}
    return Load(classes=classes, duration_s=duration_s, requests=requests, warmup_s=warmup_s, seed=seed)


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("time,prompt_tokens,output_tokens\n100,10,1\n102,20,2\n106,30,3\n")
    return str(path)


@given(
    requests=st.integers(1, 30),
    warmup_s=st.sampled_from([0, 0.5, 3]),
    turns=st.integers(1, 4),
    ok=st.booleans(),
    how=st.sampled_from([{"concurrency": 1}, {"concurrency": 7}, {"rate": 0.3}, {"rate": 40, "arrivals": "bursty"}]),
)
def test_a_counted_window_holds_exactly_the_count_and_nothing_of_the_warmup(requests, warmup_s, turns, ok, how):
    sent, (start, end) = play(load_of(requests=requests, warmup_s=warmup_s, turns=turns, **how), ok=ok)
    times = [request.scheduled_s for request in sent if request.measured]
    assert len(times) == requests
    assert (start, end) == pytest.approx((times[0], times[-1] + 1))
    assert all(request.scheduled_s + 1 <= start for request in sent if not request.measured)
    assert (len(sent) > requests) == bool(warmup_s)


def test_steady_traffic_runs_from_warmup_into_the_window():
    sent, window = play(load_of(duration_s=4, warmup_s=1.5, concurrency=2))
    assert window == (1.5, 5.5)
    assert [(r.scheduled_s, r.measured) for r in sent] == [(t, t >= 2) for t in range(6) for _ in range(2)]


def test_a_trace_plays_once_at_its_own_pace_times_the_speedup(trace):
    sent, window = play(load_of(trace=trace, speedup=2))
    assert [(r.scheduled_s, r.prompt_tokens, r.output_tokens) for r in sent] == [(0, 10, 1), (1, 20, 2), (3, 30, 3)]
    assert window == (0, 4)


def test_requests_takes_the_first_rows_of_a_trace_and_warmup_uses_none(trace):
    sent, _ = play(load_of(trace=trace, requests=2, warmup_s=2))
    assert [r.prompt_tokens for r in sent if r.measured] == [10, 20]


def test_a_trace_that_ends_before_the_duration_closes_the_window(trace):
    assert play(load_of(trace=trace, duration_s=60))[1] == (0, 7)


def test_a_trace_with_a_concurrency_is_a_closed_loop_that_cycles_only_with_a_duration(trace):
    once, _ = play(load_of(trace=trace, concurrency=1))
    cycled, _ = play(load_of(trace=trace, concurrency=1, duration_s=5))
    assert [(r.scheduled_s, r.prompt_tokens) for r in once] == [(0, 10), (1, 20), (2, 30)]
    assert [r.prompt_tokens for r in cycled] == [10, 20, 30, 10, 20]


def test_an_uncounted_class_runs_until_the_counted_one_ends(trace):
    classes = {"code": RequestClass(trace=trace), "docs": RequestClass(concurrency=1)}
    sent, window = play(Load(classes=classes, duration_s=None, warmup_s=0))
    assert window == (0, 7)
    assert sum(r.class_name == "docs" for r in sent) == 7


def test_traces_cut_from_one_log_keep_their_distance(trace, tmp_path):
    (tmp_path / "later.csv").write_text("time,prompt_tokens,output_tokens\n103,5,5\n")
    classes = {"a": RequestClass(trace=trace), "b": RequestClass(trace=str(tmp_path / "later.csv"))}
    sent, _ = play(Load(classes=classes, duration_s=None, warmup_s=0))
    assert [r.scheduled_s for r in sent if r.class_name == "b"] == [3]


@pytest.mark.parametrize(("arrivals", "variation"), [("constant", 0), ("poisson", 1), ("bursty", 2)])
def test_arrivals_have_the_asked_rate_and_spread(arrivals, variation):
    sent, _ = play(load_of(requests=5000, rate=50, arrivals=arrivals))
    gaps = [b.scheduled_s - a.scheduled_s for a, b in zip(sent, sent[1:], strict=False)]  # noqa: RUF007
    assert statistics.fmean(gaps) == pytest.approx(0.02, rel=0.08)
    assert statistics.stdev(gaps) / statistics.fmean(gaps) == pytest.approx(variation, abs=0.15)


@pytest.mark.parametrize("shape", ["normal", "lognormal"])
def test_a_distribution_has_the_asked_mean_and_deviation(shape):
    lengths = Distribution(distribution=shape, mean=1000, stddev=300)
    drawn = [r.prompt_tokens for r in play(load_of(requests=3000, prompt_tokens=lengths))[0]]
    assert (statistics.fmean(drawn), statistics.stdev(drawn)) == pytest.approx((1000, 300), rel=0.05)


def test_one_seed_gives_the_same_window_however_long_the_warmup():
    def window(**options):
        lengths = Distribution(distribution="uniform", min=1, max=999)
        sent, (start, _) = play(load_of(duration_s=5, rate=4, output_tokens=lengths, **options))
        return [(round(r.scheduled_s - start, 6), r.output_tokens) for r in sent if r.measured]

    assert window(seed=1) == window(seed=1, warmup_s=3) != window(seed=2)


def test_each_turn_follows_the_last_reply_and_holds_all_before_it():
    load = load_of(requests=3, concurrency=1, turns=3, think_time_s=2, prompt_tokens=100, output_tokens=10)
    first, second, third = play(load)[0]
    assert [(r.scheduled_s, r.prompt_tokens) for r in (first, second, third)] == [(0, 100), (3, 210), (6, 320)]
    assert third.blocks[:4] == (*second.blocks, second.reply_block)
    assert sum(tokens for _, tokens in third.blocks) == 320


def test_shared_prefixes_come_in_the_asked_number_of_groups():
    sent, _ = play(load_of(requests=60, shared_prefix=200, prefix_groups=3))
    assert len({r.blocks for r in sent}) == 3
    assert {r.blocks[0][1] for r in sent} == {200}
