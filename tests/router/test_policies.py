from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.router.config import RouterConfig, TenantLimits
from perwatt.router.policies import Dispatcher, Ticket


def dispatcher(replicas=2, **config):
    return Dispatcher(RouterConfig(**config), replicas)


def send(router, now_s=0.0, tokens=10, tenant="", rank=0):
    ticket = Ticket(None, tokens, tenant, rank)
    router.submit(ticket, now_s)
    router.release(now_s)
    return ticket


def test_least_load_picks_the_emptier_replica_and_round_robin_the_next():
    for policy, expected in [("least-load", 1), ("round-robin", 0)]:
        router = dispatcher(policy=policy)
        _, second = send(router), send(router)
        router.finish(second)
        assert send(router).replica == expected


def test_idle_replicas_share_requests_that_come_one_at_a_time():
    router, seen = dispatcher(3), []
    for _ in range(6):
        seen.append((ticket := send(router)).replica)
        router.finish(ticket)
    assert seen == [0, 1, 2, 0, 1, 2]


def test_similar_lengths_leave_together_when_the_first_one_is_due():
    router = dispatcher(window_s=0.003)
    first, long, second = send(router, 0.0, 50), send(router, 0.001, 5000), send(router, 0.002, 60)
    assert router.due_s == 0.003
    assert router.release(0.0029) == []
    assert router.release(0.003) == [first, second]
    assert router.release(0.004) == [long]
    assert first.replica == second.replica != long.replica


def test_prompts_all_of_one_size_are_spread_evenly():
    router = dispatcher(window_s=0.003)
    tickets = [send(router, tokens=5000) for _ in range(4)]
    router.release(1.0)
    assert Counter(ticket.replica for ticket in tickets) == {0: 2, 1: 2}


def test_a_short_prompt_avoids_a_replica_until_it_has_read_its_long_one():
    router = dispatcher(policy="length", window_s=0.0)
    long = send(router, tokens=8000)
    assert long.replica not in {send(router).replica for _ in range(10)}
    router.first_token(long)
    assert send(router).replica == long.replica


def test_short_prompts_pass_a_queued_long_one_but_not_for_ever():
    router = dispatcher(1, policy="length", window_s=0.0, max_in_flight=1)
    running, long = send(router), send(router, 0.0, 2000)
    soon, late = send(router, 1.0), send(router, 3.0)
    for expected in (soon, long, late):
        router.finish(running)
        (running,) = router.release(4.0)
        assert running is expected


def test_priority_orders_a_tenants_own_queue():
    router = dispatcher(1, max_in_flight=1)
    running, _, urgent = send(router), send(router), send(router, 1.0, rank=-1)
    router.finish(running)
    assert router.release(1.0) == [urgent]


@pytest.mark.parametrize("places", [1, 4])
def test_another_tenant_takes_the_next_free_place_from_a_flood(places):
    router = dispatcher(1, max_in_flight=places)
    flood = [send(router, tenant="flood", rank=-5) for _ in range(100)]
    other = send(router, 1.0, tenant="other")
    router.finish(flood[0])
    assert router.release(1.0) == [other]


def test_a_stream_of_new_tenants_does_not_starve_an_old_one():
    router = dispatcher(1, max_in_flight=1)
    running, waiting = send(router, tenant="old"), send(router, tenant="old")
    for name in "ab":
        send(router, tenant=name)
        router.finish(running)
        (running,) = router.release(0.0)
    assert running is waiting


def test_a_full_queue_sheds_the_floods_request_not_the_newcomers():
    router = dispatcher(1, max_in_flight=1, max_queue=3)
    flood = [send(router, tenant="flood") for _ in range(4)]
    assert router.shed() == []
    send(router, tenant="other")
    assert router.shed() == [flood[-1]]


def test_an_unhealthy_replica_gets_nothing_unless_all_are():
    router = dispatcher()
    router.replicas[0].healthy = False
    assert {send(router).replica for _ in range(4)} == {1}
    router.replicas[1].healthy = False
    assert send(router).replica == 0


def test_a_retry_goes_to_another_replica_without_a_second_hold():
    router = dispatcher(window_s=1.0)
    ticket = send(router)
    router.release(1.0)
    failed = ticket.replica
    router.retry(ticket)
    assert router.release(1.0) == [ticket]
    assert ticket.replica != failed


arrivals = st.lists(st.tuples(st.floats(0, 0.004), st.integers(0, 9000), st.sampled_from(["a", "b", "tight"])))


@given(arrivals)
def test_no_request_is_held_beyond_its_tenants_window(arrivals):
    router = dispatcher(window_s=0.003, tenants={"tight": TenantLimits(window_s=0.001)})
    now_s, left = 0.0, []
    for gap_s, tokens, tenant in [*arrivals, (1.0, None, None)]:
        now_s += gap_s
        while (due_s := router.due_s) is not None and due_s <= now_s:
            left += [(ticket, due_s) for ticket in router.release(due_s)]
        if tenant:
            router.submit(Ticket(now_s, tokens, tenant), now_s)
    assert len(left) == len(arrivals)
    assert all(at_s <= ticket.item + (0.001 if ticket.tenant == "tight" else 0.003) for ticket, at_s in left)


steps = st.lists(
    st.tuples(st.sampled_from(["submit", "submit", "finish", "retry", "token", "flip"]), st.integers(0, 9000)),
    max_size=120,
)


@given(st.sampled_from(["least-load", "round-robin", "length"]), steps)
def test_limits_hold_and_nothing_is_kept_whatever_the_order_of_events(policy, steps):
    router, live = dispatcher(policy=policy, max_in_flight=2, max_queue=5), []
    for now_s, (step, n) in enumerate(steps):
        if step == "submit":
            live.append(Ticket(None, n, str(n % 7)))
            router.submit(live[-1], now_s * 0.001)
        elif step == "flip":
            router.replicas[n % 2].healthy ^= True
        elif live and step == "finish":
            router.finish(live.pop(n % len(live)))
        elif live and (ticket := live[n % len(live)]).replica is not None:
            (router.retry if step == "retry" else router.first_token)(ticket)
        router.release(now_s * 0.001)
        for ticket in router.shed():
            live.remove(ticket)
        places = Counter(ticket.replica for ticket in live)
        assert [replica.in_flight for replica in router.replicas] == [places[0], places[1]]
        assert max(places[0], places[1]) <= 2
        assert router.waiting == places[None]
    for ticket in live * 2:
        router.finish(ticket)
    assert (router.waiting, router.due_s, router._turns._tenants) == (0, None, {})
    assert not any(replica.in_flight or +replica.reading_tokens for replica in router.replicas)
