import math
import random
import time
from bisect import bisect_right
from functools import partial
from itertools import pairwise

import pytest

from perwatt.pace.options import Control
from tests.standins.vllm_loop import Engine, Request

STEP_S = 0.005
both_schedulers = pytest.mark.parametrize("overlap", [False, True])


def random_requests(rng):
    rate, at_s, requests = rng.choice([1, 4, 16, 60]), 0.0, []
    paces = rng.sample([0, 4, 7, 10, 25, 25, 50, 200, 1000], rng.randint(1, 4))
    for _ in range(rng.randint(1, 30)):
        at_s += 0 if rng.random() < 0.2 else rng.expovariate(rate)
        yields = rng.choice([1, 1, 3, partial(rng.randint, 1, 4), partial(rng.choice, [1, 1, 1, 8])])
        shape = {"prompt_steps": rng.choice([1, 1, 1, 5]), "tokens_per_step": yields}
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
                next_step_s = ended_s + STEP_S - 1e-6
                chunk = max(request.chunks[: len(set(request.times_s[:made]))])  # 1 without speculation
                assert next_step_s <= request.times_s[0] + (made - 1 + chunk) * period_s, f"seed {seed}: late"
                silent_s = next_step_s - request.times_s[made - 1]
                assert silent_s <= max(0.04, 2 * chunk * period_s), f"seed {seed}: silent"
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
def test_an_unpaced_request_runs_at_full_speed_and_its_neighbour_then_spends_its_lead_slowly(overlap):
    hurried, paced = Request(0, 50, 0), Request(0, 240)
    Engine([hurried, paced], overlap=overlap).run(0.025)
    assert hurried.tpot_s == pytest.approx(STEP_S)
    gaps_s = [later - earlier for earlier, later in pairwise(paced.times_s)]
    assert max(gaps_s) < 0.05
    assert gaps_s[-30:] == pytest.approx([0.025] * 30, abs=1e-4)
    assert paced.tpot_s == pytest.approx(0.025, rel=0.01)


@both_schedulers
@pytest.mark.parametrize("acceptance", [0, 0.05, 0.3, 0.5, 0.7, 0.9, 1])
@pytest.mark.parametrize("period_s", [0.007, 0.025, 1.0])
@pytest.mark.slow
def test_tpot_lands_on_the_pace_for_any_acceptance(overlap, acceptance, period_s):
    rng = random.Random(1)

    def accepted_of_five_drafts():
        return next((tokens for tokens in range(1, 6) if rng.random() >= acceptance), 6)

    requests = [Request(i * 300 * period_s, 250, tokens_per_step=accepted_of_five_drafts) for i in range(8)]
    Engine(requests, overlap=overlap).run(period_s)
    assert [request.tpot_s for request in requests] == pytest.approx([period_s] * 8, rel=0.03)


def test_a_reply_that_ends_at_its_limit_is_not_late_for_a_chunk_that_cannot_come():
    request = Request(0, 10, tokens_per_step=4, max_tokens=10)
    Engine([request]).run(0.025)
    assert request.tpot_s == pytest.approx(0.025)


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
        ({"tools": True}, {}, STEP_S),
        ({"tools": True}, {"unstreamed": True}, 0.025),
        ({"tools": True, "pace_ms": 50}, {}, 0.05),
        ({"streamed": False, "pace_ms": 50}, {}, 0.05),
        *(({"pace_ms": bad}, {}, 0.025) for bad in (-1, math.nan, math.inf, "fast", [50], True)),
    ],
)
def test_a_request_gets_its_own_pace_within_bounds_or_else_the_servers(request_, server, tpot_s):
    request = Request(0, 50, **request_)
    Engine([request]).run(0.025, **server)
    assert request.tpot_s == pytest.approx(tpot_s, rel=0.01)


@pytest.mark.parametrize("event", ["shuts_down_s", "pauses_s"])
def test_a_server_that_shuts_down_or_pauses_drains_at_full_speed(event):
    engine = Engine([Request(0, 100)])
    setattr(engine, event, 1.0)
    assert engine.run(0.1).now_s < 1.1 + 90 * STEP_S
    assert list(engine.loop.off_s) == ["draining"]


@pytest.mark.parametrize("limit", [8, 16, 64])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_under_an_admission_limit_steady_arrivals_and_a_burst_of_half_of_it_all_pass(limit, seed):
    def requests():
        steady = [Request(i * 0.5, 100) for i in range(60)]  # 20 would be in flight at this pace
        return steady + [Request(random.Random(seed).uniform(15, 25), 100) for _ in range(limit // 2)]

    assert not Engine(requests(), admission_limit=limit, prompt_s=0.002).run(0).refused
    paced = Engine(requests(), admission_limit=limit, prompt_s=0.002).run(0.1)
    assert not paced.refused
    assert paced.rests


@pytest.mark.parametrize(
    ("lora_slots", "adapters", "rests"), [(1, 0, True), (1, 1, False), (4, 2, True), (4, 3, False)]
)
def test_pacing_lets_go_before_the_lora_slots_are_full(lora_slots, adapters, rests):
    requests = [Request(0, 50, adapter=number) for number in range(adapters + 1)]
    assert bool(Engine(requests, lora_slots=lora_slots).run(0.025).rests) == rests


@pytest.mark.parametrize(
    ("other", "period_s", "reason"),
    [
        ({"pace_ms": 0}, 0.025, "unpaced-request"),
        ({"streamed": False}, 0.025, "unstreamed-request"),
        ({"tools": True}, 0.025, "tool-request"),
        ({}, 0, "no-pace"),
    ],
)
def test_all_of_the_busy_time_is_counted_as_paused_stepping_or_off_for_a_reason(other, period_s, reason):
    engine = Engine([Request(0, 101, 25), Request(0, 41, **other)]).run(period_s)
    loop = engine.loop
    assert loop.off_s == {reason: pytest.approx(40 * STEP_S)}
    assert loop.paused_s == pytest.approx(sum(ended_s - began_s for began_s, ended_s in engine.rests))
    assert loop.paused_s + loop.stepping_s + loop.off_s[reason] == pytest.approx(engine.now_s)


@pytest.mark.parametrize(("own_s", "controlled_s"), [(0, 0.05), (1.0, 0.01), (0.02, 0)])
def test_a_control_replaces_the_pace_within_half_a_second_until_it_expires(monkeypatch, own_s, controlled_s):
    request = Request(0, 3000)
    engine = Engine([request])
    monkeypatch.setattr(time, "time", lambda: engine.now_s)

    def control_from_the_third_second():
        if engine.now_s >= 3:
            engine.loop.control = Control(controlled_s, expires=6)

    engine.before_turn = control_from_the_third_second
    engine.run(own_s)

    def gaps_s(from_s, until_s):
        return [b - a for a, b in pairwise(request.times_s) if from_s < a and b < until_s]

    for gaps, period_s in [(gaps_s(0.1, 3), own_s), (gaps_s(3.5, 6), controlled_s), (gaps_s(6.5, 10), own_s)]:
        assert gaps
        assert gaps == pytest.approx([max(period_s, STEP_S)] * len(gaps), rel=0.01)


@both_schedulers
def test_after_a_fault_in_pacing_every_request_is_served_at_full_speed(overlap, caplog):
    first, odd = Request(0, 100), Request(0.1, 100)
    odd.sampling_params = "not what this file knows"
    engine = Engine([first, odd], overlap=overlap).run(0.025)
    assert len(first.times_s) == 100
    assert odd.tpot_s == pytest.approx(STEP_S)
    assert (engine.loop.obstacle.code, len(caplog.records)) == ("fault", 1)
