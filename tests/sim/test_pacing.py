"""The simulator follows few streams and takes many paced steps at once. The rule, a step at a time, must agree."""

import random

import pytest

from perwatt.hardware.gpus import find_profile
from perwatt.hardware.models import MODELS
from perwatt.pace.rule import Stream, rest_s
from perwatt.sim.cache_size import CacheSize
from perwatt.sim.engine import Device, Engine
from perwatt.sim.frontend import Frontend
from perwatt.sim.scheduler import Scheduler, SchedulerConfig
from perwatt.sim.sequence import Sequence
from perwatt.sim.step import Cost, StepConfig, StepModel
from tests.sim.studies import run_of, study_of, summary_of

STEP_S, BUSY_W = 0.005, 500.0
PACED = {"pace.tpot": "25ms"}


class EvenSteps(StepModel):
    def cost(self, *_):
        return Cost(STEP_S, BUSY_W, 1980, 1.0, False, 0.0)


def plain_ends_and_steps(requests, paths):
    now_s, steps, ahead, streams, ends = 0.0, 0, list(requests), {}, {}
    while ahead or streams:
        rest_until_s = now_s + rest_s(now_s, (stream.due_s for stream in streams.values()), STEP_S) if streams else 1e9
        now_s = max(now_s, min(rest_until_s, ahead[0][0] if ahead else 1e9))
        new = [ahead.pop(0) for request in list(ahead) if request[0] <= now_s + 1e-9]
        now_s, steps = now_s + STEP_S, steps + 1
        for request, stream in list(streams.items()):
            stream.advance(1 + paths[request][round(stream.steps) + 1], now_s)
            if stream.made == request[1]:
                ends[request] = now_s
                del streams[request]
        streams |= {request: Stream(request[2], now_s) for request in new}
    return [ends[request] for request in requests], steps


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("drafts", [0, 3])
def test_each_request_ends_when_the_rule_says_and_the_gpu_pays_for_each_step(seed, drafts):
    draw = random.Random(seed)
    paces = draw.sample([0, 0.004, 0.011, 0.025, 0.07], draw.randint(1, 3))
    requests = sorted((draw.uniform(0, 4), draw.randint(2, 150), draw.choice(paces)) for _ in range(12))
    model = EvenSteps(StepConfig(gpu=(gpu := find_profile("h200")), model=MODELS["qwen3-8b"], draft_tokens=drafts))
    device, scheduler = (
        Device(model.idle_w, 1980),
        Scheduler(SchedulerConfig(batched_tokens=999, sequences=99, cache=CacheSize(blocks=9999), draft_tokens=drafts)),
    )
    engine, ends, now_s = Engine(scheduler, model, Frontend(gpu.fit, 1, 1), device, overlap=False), {}, 0.0
    ahead, paths = list(enumerate(requests)), {}
    while ahead or engine.load:
        if ahead and ahead[0][1][0] - 0.002 <= engine.wake_s:  # an engine hears of a request only just before it comes
            number, (at_s, tokens, period_s) = ahead.pop(0)
            now_s = max(now_s, at_s - 0.002)
            engine.receive(Sequence(number, 10, tokens, period_s=period_s, acceptance=draw.random()), at_s)
        else:
            now_s = max(now_s, engine.wake_s)
            engine.catch_up(now_s - draw.choice([0.03, 9]))  # as a sample would
            for sequence in engine.wake(now_s)[1]:
                ends[sequence.number] = now_s
                paths[requests[sequence.number]] = sequence.path if drafts else range(999)
    plain_ends, steps = plain_ends_and_steps(requests, paths)
    assert [ends[number] for number in range(12)] == pytest.approx(plain_ends, abs=1e-6)
    assert device.joules == pytest.approx(model.idle_w * now_s + steps * STEP_S * (BUSY_W - model.idle_w))


def test_a_pace_saves_what_it_did_on_a_real_h200():
    study = study_of("h200", rate=4, prompt_tokens=512, output_tokens=128, load={"warmup_s": 4.0, "duration_s": 14.0})
    plain, paced = summary_of(study), summary_of(study, PACED)
    assert paced.energy.mean_power_w / plain.energy.mean_power_w == pytest.approx(247 / 478, abs=0.05)
    assert (paced.tpot_s.p50, paced.itl_s.p50) == pytest.approx((0.025, 0.025), rel=0.02)
    assert paced.itl_s.mean == pytest.approx(paced.tpot_s.mean, rel=0.02)
    assert paced.itl_s.max < 2 * 0.025 + 0.05  # two periods, and a prompt's step


@pytest.mark.parametrize("load", [{"rate": 120}, {"concurrency": 1024}])
@pytest.mark.slow
def test_at_saturation_a_pace_costs_no_throughput(load):
    study = study_of("h200", prompt_tokens=512, output_tokens=128, load={"warmup_s": 5.0, "duration_s": 20.0}, **load)
    assert summary_of(study, PACED).output_tokens_per_s == pytest.approx(
        summary_of(study).output_tokens_per_s, rel=0.02
    )


@pytest.mark.parametrize(
    ("asked", "settings", "tpot_s"),
    [
        (None, {"client.main.pace": "40ms"}, 0.04),
        (None, PACED | {"client.main.pace": "40ms"}, 0.04),
        (40, PACED, 0.04),
        ("slow", PACED, 0.025),
        (0, PACED, 0.0052),
    ],
)
def test_a_class_or_a_request_has_its_own_pace_and_a_bad_one_is_ignored(asked, settings, tpot_s):
    fields = {} if asked is None else {"vllm_xargs": {"perwatt_pace_ms": asked}}
    assert summary_of(study_of("h200", concurrency=1, fields=fields), settings).tpot_s.p50 == pytest.approx(
        tpot_s, rel=0.03
    )


def test_paced_requests_all_end_through_preemption_and_speculation():
    flags = "--max-model-len 2048 --kv-cache-memory-bytes 1G"
    load = {"duration_s": None, "warmup_s": 0}
    study = study_of(flags=flags, rate=30, requests=60, arrivals="bursty", output_tokens=700, load=load)
    run = run_of(study, PACED | {"engine.speculative-config": {"method": "eagle", "num_speculative_tokens": 2}})
    assert run.engines[0].samples[-1].preemptions > 0
    assert {(request.status, request.output_tokens) for request in run.requests} == {("ok", 700)}
