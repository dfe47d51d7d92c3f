"""The pace against model servers on a virtual clock."""

import heapq
import itertools
import random
from collections import deque

import pytest

from perwatt.feed.concurrency import ConcurrencySearch


def run(slots, *, gauges, seconds=60.0, spread=0.0, token_s=lambda running: 0.01, max_queue=None):
    """The share of the slots in use over the last half, the most in flight, and the number refused."""
    pace, rng, numbers = ConcurrencySearch(20_000), random.Random(1), itertools.count()
    running, queue, now_s, scrape_s = [], deque(), 0.0, 0.0
    tokens_done = peak = refused = 0
    while now_s < seconds:
        places = slots(now_s) if callable(slots) else slots
        for _ in range(pace.limit - pace.in_flight):
            queue.append(pace.sent(now_s))
        peak = max(peak, pace.in_flight)
        while queue and len(running) < places:
            tokens = round(100 * rng.lognormvariate(0, spread))
            ends_s = now_s + 0.02 + tokens * token_s(min(places, pace.in_flight))
            heapq.heappush(running, (ends_s, next(numbers), tokens, queue.popleft()))
        while max_queue is not None and len(queue) > max_queue:
            pace.ended(queue.pop(), now_s, None)
            pace.refused()
            refused += 1
        if gauges and scrape_s <= running[0][0]:
            now_s, scrape_s = scrape_s, scrape_s + 0.1
            pace.saw(len(running), len(queue))
        else:
            now_s, _, tokens, mark = heapq.heappop(running)
            pace.ended(mark, now_s, tokens)
            tokens_done += tokens * (now_s > seconds / 2)
    return tokens_done * token_s(places) / (seconds / 2) / places, peak, refused


@pytest.mark.parametrize("gauges", [True, False])
@pytest.mark.parametrize("spread", [0.0, 0.6])
@pytest.mark.parametrize("slots", [1, 4, 16, 80, 256])
def test_it_fills_the_slots_without_flooding(slots, spread, gauges):
    used, peak, _ = run(slots, gauges=gauges, spread=spread, seconds=60 if slots > 16 else 400)
    assert used > 0.93
    assert peak <= (max(8, 2.7 * slots) if gauges else max(36, 4.5 * slots))


def test_gauges_reach_thousands_before_the_first_reply():
    assert 4096 <= run(4096, gauges=True, seconds=1.0)[1] <= 8192


def test_timings_reach_thousands_in_a_few_replies_time():
    assert run(4096, gauges=False, seconds=8.0)[1] >= 4096


def test_timings_climb_a_curve_that_flattens_as_a_gpus_does():
    assert run(512, gauges=False, seconds=200, spread=0.3, token_s=lambda running: 0.01 + running / 4000)[0] > 0.9


@pytest.mark.parametrize("gauges", [True, False])
def test_it_follows_a_server_that_gains_slots(gauges):
    assert run(lambda now_s: 8 if now_s < 40 else 64, gauges=gauges, seconds=240, spread=0.3)[0] > 0.9


@pytest.mark.parametrize("gauges", [True, False])
def test_it_stays_just_under_a_limit_that_refuses(gauges):
    used, _, refused = run(20, gauges=gauges, seconds=100, spread=0.3, max_queue=0)
    assert used > 0.9
    assert refused < 0.03 * 20 * 100


def test_stale_gauges_and_other_clients_do_not_raise_the_limit():
    pace = ConcurrencySearch(20_000)
    for _ in range(pace.limit):
        pace.sent(0.0)
    for running, waiting in [(0, 0), (3, 0), (0, 0)]:
        pace.saw(running, waiting)
    assert pace.limit == 8
    pace.saw(500, 300)
    assert pace.limit < 8


def test_gauges_that_speak_only_now_and_then_do_not_ratchet_the_search_up():
    pace, now_s, marks = ConcurrencySearch(20_000), 0.0, deque()
    for count in range(20_000):
        marks.extend(pace.sent(now_s) for _ in range(pace.limit - pace.in_flight))
        now_s += 0.001  # whatever the limit, as where the client or the front end is the bottleneck
        pace.ended(marks.popleft(), now_s, 1.0)
        if count % 200 == 0:
            pace.saw(2, 1)
    assert pace.limit <= 24
