import pytest

from perwatt.analysis.latency import latencies
from perwatt.analysis.losses import lost_requests
from perwatt.analysis.settling import longer_timing, needed_duration_s
from perwatt.analysis.summary import summarize
from perwatt.records.load import Load, RequestClass
from perwatt.records.run import RequestRecord, Run
from perwatt.records.study import Study, Target

TOKEN_S = 0.01


def run_of(lengths, window_s, warmup_s=0.0, gap_s=0.1, stream=True, **load):
    """A server with no queue that makes a token every 10 ms. The replies have these lengths in turn."""
    end_s, records = warmup_s + window_s, []
    for number in range(round(end_s / gap_s)):
        at_s, asked = number * gap_s, lengths[number % len(lengths)]
        last_s = min(at_s + asked * TOKEN_S, end_s)
        done, made = at_s + asked * TOKEN_S <= end_s, round((last_s - at_s) / TOKEN_S)
        times = (at_s + TOKEN_S, last_s) if stream else (last_s, last_s) if done else (None, None)
        records.append(
            RequestRecord(
                class_name="main",
                status="ok" if done else "unfinished",
                scheduled_s=at_s,
                sent_s=at_s,
                first_token_s=times[0],
                last_token_s=times[1],
                ended_s=last_s,
                measured=at_s >= warmup_s,
                output_tokens=made if stream or done else 0,
                asked_tokens=None if done else asked,
                window_tokens=max(0, last_s - max(at_s, warmup_s)) / TOKEN_S,
            )
        )
    classes = {"main": RequestClass(rate=1 / gap_s, stream=stream)}
    load = Load(classes=classes, warmup_s=warmup_s, **{"duration_s": window_s} | load)
    return Run(load=load, window_start_s=warmup_s, window_end_s=end_s, requests=records)


def study(**given):
    return Study(engine=Target(), workload={}, **given)


@pytest.mark.parametrize("stream", [True, False])
def test_replies_that_the_window_cut_off_count_with_their_whole_time(stream):
    run = run_of([20] * 7 + [3000], window_s=10, stream=stream)  # No long reply finishes.
    assert summarize(run).e2e_s.p95 == pytest.approx(30, rel=0.01)
    assert lost_requests(run) == {"main": 0}
    assert needed_duration_s(run) >= 90


def test_a_reply_of_unknown_length_counts_with_its_time_so_far():
    requests = run_of([3000], window_s=10).requests
    for request in requests:
        request.asked_tokens = None
    assert latencies(requests, "e2e").max() == pytest.approx(10)


@pytest.mark.parametrize(
    ("lengths", "window_s", "warmup_s", "enough"),
    [
        ([30], 2, 0, True),
        ([900], 10, 10, False),  # about as long as the window
        ([500], 10, 0, False),  # The window lacks a quarter of the steady work.
        ([500], 10, 5, True),
        ([10] * 39 + [1500], 10, 0, False),  # too rare for the p95, but four fifths of the work
    ],
)
def test_a_window_is_too_short_only_where_the_run_shows_it(lengths, window_s, warmup_s, enough):
    needed_s = needed_duration_s(run_of(lengths, window_s, warmup_s))
    assert (needed_s is None) == enough
    if needed_s:
        assert needed_duration_s(run_of(lengths, needed_s, warmup_s)) is None


def test_a_run_that_ends_by_its_count_is_not_too_short():
    assert needed_duration_s(run_of([900], 10, duration_s=None, requests=100)) is None


def test_a_hung_request_is_lost_and_asks_for_no_longer_run():
    run = run_of([20], window_s=60, warmup_s=5, gap_s=1)
    for request in run.requests[5:15]:
        request.status, request.first_token_s, request.last_token_s, request.ended_s = "unfinished", None, None, 65
    assert lost_requests(run) == {"main": 10}
    assert needed_duration_s(run) is longer_timing(study(), [run]) is None


def test_only_what_the_study_leaves_open_is_chosen():
    run = run_of([4000], window_s=60, warmup_s=5, gap_s=1)
    chosen = longer_timing(study(), [run])
    assert chosen.warmup_s >= 40 and chosen.duration_s >= 120
    assert longer_timing(study(), [run_of([4000], chosen.duration_s, chosen.warmup_s, gap_s=1)]) is None
    assert longer_timing(study(duration_s=60), [run]).duration_s == 60
    assert longer_timing(study(warmup_s=5), [run]).warmup_s == 5
    assert longer_timing(study(duration_s=60, warmup_s=5), [run]) is None
