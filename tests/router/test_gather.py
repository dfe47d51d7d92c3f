import random

import pytest

from perwatt.analysis.summary import summarize
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig
from perwatt.router.config import RouterConfig
from perwatt.router.gather import DRAIN_S
from perwatt.router.policies import Dispatcher, Ticket
from tests.router.harness import call, chat, metric, router, start, until
from tests.standins.server import scripted

SLO = {"ttft_p95": 0.5, "tpot_p95": 0.025}


def dispatcher():
    return Dispatcher(RouterConfig(policy="gather", slo=SLO), 4)


def wave(router, now_s, count, tpot_s, pace_s=0.0):
    """So many at once, each with 101 tokens. Returns the replicas used."""
    tickets = [Ticket(None, 10, pace_s=pace_s) for _ in range(count)]
    for ticket in tickets:
        router.submit(ticket, now_s)
    used = {ticket.replica for ticket in router.release(now_s)}
    ends_s = [now_s + 0.01 + 100 * tpot_s(router.replicas[ticket.replica].in_flight) for ticket in tickets]
    for ticket in tickets:
        router.first_token(ticket, now_s + 0.01)
    for ticket, end_s in zip(tickets, ends_s, strict=True):
        router.finish(ticket, end_s, 101)
    return used


def test_long_prompts_spill_at_once_and_replicas_are_let_go_one_at_a_time():
    router, tickets = dispatcher(), [Ticket(None, 4000) for _ in range(4)]
    for ticket in tickets:
        router.submit(ticket, 0.0)
    assert {ticket.replica for ticket in router.release(0.0)} == {0, 1, 2, 3}
    for ticket in tickets:
        router.finish(ticket)
    assert [router.gather.needed(periods * DRAIN_S, 4, 0) for periods in (0.9, 1.1, 2.1, 99)] == [4, 3, 2, 1]


def test_a_replica_that_gives_no_first_token_gets_no_more():
    router = dispatcher()
    for now_s in (0.0, 0.1, 0.4):
        router.submit(ticket := Ticket(None, 10), now_s)
        router.release(now_s)
    assert (router.replicas[0].in_flight, ticket.replica) == (2, 1)


def test_it_uses_more_replicas_where_one_misses_the_limit_and_asks_for_more_than_there_are():
    router = dispatcher()
    used = [wave(router, 10.0 * number, 30, lambda crowd: 0.002 * crowd) for number in range(8)]
    assert (len(used[0]), min(map(len, used[3:]))) in [(1, 3), (1, 4)]  # a replica holds 12 inside 25 ms
    wave(router, 80.0, 80, lambda crowd: 0.002 * crowd)
    assert router.gather.needed(81.0, 4, 0) > 4


@pytest.mark.parametrize(("tpot_s", "pace_s"), [(0.0245, 0.0), (0.1, 0.1)], ids=["the server's", "the request's"])
def test_a_pace_is_not_taken_for_load(tpot_s, pace_s):
    router = dispatcher()
    assert [wave(router, 20.0 * number, 30, lambda _: tpot_s, pace_s) for number in range(6)] == [{0}] * 6


def test_the_first_healthy_replica_takes_light_traffic():
    router = dispatcher()
    router.replicas[0].healthy = False
    assert wave(router, 0.0, 5, lambda _: 0.01) == {1}


def test_the_proxy_spreads_when_replies_miss_the_limit_and_exports_the_need():
    with scripted(token_s=0.004) as a, scripted() as b, router(a, b, policy="gather", slo={"tpot_p95": 1e-6}) as url:
        assert metric(url, "replicas_needed") == 1
        for _ in range(8):
            call(url, chat(stream=True, max_tokens=4))
        assert b.requests == []
        a.options.slots = 0
        waiting = start(url, chat(stream=True))
        until(lambda: a.waiting)
        assert call(url, chat()).status == 200
        assert (len(b.requests), metric(url, "replicas_needed")) == (1, 2)
        waiting.close()


@pytest.mark.slow
def test_simulated_it_saves_energy_and_holds_the_studys_limits_through_a_burst(tmp_path):
    rng, lines, at_s = random.Random(0), ["timestamp,prompt_tokens,output_tokens"], 0.0
    while (at_s := at_s + rng.expovariate(100 if 25 < at_s < 30 else 20)) < 30:
        lines.append(f"{1_700_000_000 + at_s:.4f},512,128")
    (trace := tmp_path / "trace.csv").write_text("\n".join(lines))

    def measured(policy, slo):
        target, workload = (
            Target(simulate="h100-sxm:4", model="qwen3-8b"),
            {"a": RequestClass(trace=str(trace), slo=slo)},
        )
        rig = SimulatedRig(study := Study(engine=target, workload=workload, warmup_s=0))
        rig.apply({"layout.tensor-parallel": 1, "layout.replicas": 4, "router.policy": policy})
        return summarize(rig.run(study.load))

    spread, loose, tight = measured("least-load", SLO), measured("gather", SLO), measured("gather", {"tpot_p95": 0.008})
    assert [result.met for result in loose.classes["a"].slo.values()] == [True, True]
    assert loose.energy.joules < 0.65 * spread.energy.joules < tight.energy.joules
