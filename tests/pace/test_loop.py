import math
import random
from bisect import bisect_right
from itertools import pairwise

import pytest

from tests.standins.vllm_loop import Engine, Request

STEP_S = 0.005
both_schedulers = pytest.mark.parametrize("overlap", [False, True])


def random_requests(rng):
    rate, at_s, requests = rng.choice([1, 4, 16, 60]), 0.0, []
    paces = rng.sample([0, 4, 7, 10, 25, 25, 50, 200, 1000], rng.randint(1, 4))
    for _ in range(rng.randint(1, 30)):
        at_s += 0 if rng.random() < 0.2 else rng.expovariate(rate)
        shape = {"prompt_steps": rng.choice([1, 1, 1, 5]), "tokens_per_step": rng.choice([1, 1, 1, 3])}
        requests.append(Request(0.1 + at_s, rng.randint(1, 60), rng.choice(paces), **shape))
    return requests


@both_schedulers
@pytest.mark.slow
def test_under_any_traffic_a_rest_makes_no_request_wait_run_late_or_fall_silent(overlap):
    rests = 0
    for seed in range(150):
        rng = random.Random(seed)
        requests = random_requests(rng)
        warm_up = Request(0, 4, 0)  # shows how long a step takes
        limits = {"slots": rng.choice([2, 8, 256]), "kv_tokens": rng.choice([10**6, 10**4])}
        engine = Engine([warm_up, *requests], overlap=overlap, **limits).run(0)
        rests += len(engine.rests)
        for began_s, ended_s in engine.rests:
            for request in requests:
                if request.arrives_s >= ended_s or request.times_s[-1] <= began_s:
                    continue
                made, period_s = bisect_right(request.times_s, began_s), request.pace_ms / 1000
                assert made, f"seed {seed}: a request waited for its first token through a rest"
                next_token_s = ended_s + STEP_S - 1e-6
                assert next_token_s <= request.times_s[0] + made * period_s, f"seed {seed}: late"
                assert next_token_s <= request.times_s[made - 1] + 2 * period_s, f"seed {seed}: silent"
    assert rests > 5000


@both_schedulers
def test_a_light_load_keeps_its_pace_in_under_a_third_of_the_steps(overlap):
    def serve(period_s):
        requests = [Request(i * 0.26, 128) for i in range(40)]
        return requests, Engine(requests, overlap=overlap).run(period_s).steps

    (free, free_steps), (paced, paced_steps) = serve(0), serve(0.025)
    assert [request.tpot_s for request in paced] == pytest.approx([0.025] * 40, rel=0.03)
    assert paced_steps < free_steps / 3
    assert max(r.times_s[0] - r.arrives_s for r in paced) <= max(r.times_s[0] - r.arrives_s for r in free) + STEP_S


@both_schedulers
def test_an_unpaced_request_runs_at_full_speed_and_its_neighbour_then_goes_on_at_its_pace(overlap):
    hurried, paced = Request(0, 200, 0), Request(0, 240)
    Engine([hurried, paced], overlap=overlap).run(0.025)
    assert hurried.tpot_s == pytest.approx(STEP_S)
    gaps_s = [later - earlier for earlier, later in pairwise(paced.times_s)]
    assert max(gaps_s) < 0.05
    assert gaps_s[-30:] == pytest.approx([0.025] * 30, abs=1e-4)


@both_schedulers
def test_a_stream_that_a_long_prompt_stalled_catches_up(overlap):
    stalled = Request(0, 100)
    Engine([stalled, Request(1.0, 1)], prompt_s=0.5, overlap=overlap).run(0.025)
    assert stalled.tpot_s == pytest.approx(0.025, rel=0.01)


@both_schedulers
def test_pacing_lets_go_before_anyone_queues_for_a_slot(overlap):
    requests = [Request(i * 0.2, 100) for i in range(100)]  # 50 would be in flight at this pace
    engine = Engine(requests, overlap=overlap, slots=16).run(0.1)
    assert max(request.times_s[0] - request.arrives_s for request in requests) <= 0.02 + 3 * STEP_S + 1e-9
    assert engine.rests


@pytest.mark.parametrize(("prompt_tokens", "tokens"), [(3000, 400), (20, 1000)])
def test_pacing_lets_go_before_long_prompts_or_growing_replies_fill_the_cache(prompt_tokens, tokens):
    requests = [Request(i * 1.0, tokens, prompt_tokens=prompt_tokens) for i in range(60)]
    engine = Engine(requests, kv_tokens=20_000).run(0.1)
    assert engine.most_kv_usage < 1
    assert engine.rests


def test_short_replies_teach_it_to_keep_less_room_for_growth():
    requests = [Request(i * 0.1, 100, prompt_tokens=20) for i in range(400)]  # 25 in flight
    Engine(requests, kv_tokens=10_000).run(0.025)
    assert requests[0].tpot_s < 0.02
    assert requests[-30].tpot_s == pytest.approx(0.025, rel=0.1)


@both_schedulers
def test_an_engine_that_is_mostly_reading_prompts_stops_resting(overlap):
    requests = [Request(i * 0.032, 20) for i in range(600)]
    engine = Engine(requests, overlap=overlap).run(0.1)
    assert [began_s for began_s, _ in engine.rests if 8 < began_s < requests[-1].arrives_s] == []


@pytest.mark.parametrize(
    ("request_", "server", "tpot_s"),
    [
        ({}, {}, 0.025),
        ({"pace_ms": 50.0}, {}, 0.05),
        ({"pace_ms": 0}, {}, STEP_S),
        ({"pace_ms": 10**400}, {}, 1.0),
        ({"pace_ms": 0}, {"fixed": True}, 0.025),
        ({"streamed": False}, {}, STEP_S),
        ({"streamed": False}, {"unstreamed": True}, 0.025),
        ({"streamed": False, "pace_ms": 50}, {}, 0.05),
        *(({"pace_ms": bad}, {}, 0.025) for bad in (-1, math.nan, math.inf, "fast", [50], True)),
    ],
)
def test_a_request_gets_its_own_pace_within_bounds_or_else_the_servers(request_, server, tpot_s):
    request = Request(0, 50, **request_)
    Engine([request]).run(0.025, **server)
    assert request.tpot_s == pytest.approx(tpot_s, rel=0.01)


def test_a_server_that_shuts_down_drains_at_full_speed():
    engine = Engine([Request(0, 100)])
    engine.shuts_down_s = 1.0
    assert engine.run(0.1).now_s < 1.1 + 90 * STEP_S


@both_schedulers
def test_after_a_fault_in_pacing_every_request_is_served_at_full_speed(overlap, caplog):
    first, odd = Request(0, 100), Request(0.1, 100)
    odd.sampling_params = "not what this file knows"
    Engine([first, odd], overlap=overlap).run(0.025)
    assert len(first.times_s) == 100
    assert odd.tpot_s == pytest.approx(STEP_S)
    assert caplog.text.count("off, serving at full speed") == 1
