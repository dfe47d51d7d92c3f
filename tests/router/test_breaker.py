from typing import get_args

import pytest

from perwatt.router.breaker import FAILURES_TO_OPEN, Breaker
from perwatt.router.config import Policy, RouterConfig
from perwatt.router.exchange import status_of
from perwatt.router.policies import Dispatcher, Ticket
from tests.router.harness import call, chat, metric, router
from tests.standins.server import Fault, scripted


def opened(breaker, now_s=10.0):
    for _ in range(FAILURES_TO_OPEN):
        breaker.failed(now_s)
    return breaker


def test_only_failures_in_a_row_open_it():
    breaker = Breaker()
    for _ in range(3):
        for _ in range(FAILURES_TO_OPEN - 1):
            breaker.failed(0.0)
        assert not breaker.is_open
        breaker.succeeded(0.0)
    assert opened(breaker).is_open


def test_only_a_request_sent_since_it_opened_closes_it():
    breaker = opened(Breaker(), now_s=10.0)
    breaker.succeeded(sent_s=9.0)
    assert breaker.is_open
    breaker.succeeded(sent_s=11.0)
    assert not breaker.is_open


@pytest.mark.parametrize("policy", get_args(Policy))
def test_an_open_replica_gets_only_trials_at_doubling_intervals(policy):
    dispatcher, trials_s = Dispatcher(RouterConfig(policy=policy, window_s=0.0), 2), []
    opened(dispatcher.replicas[0].breaker, now_s=0.0)
    for now_s in range(100):
        dispatcher.submit(Ticket(None, 10, ""), now_s)
        (ticket,) = dispatcher.release(now_s)
        trials_s += [now_s] * (ticket.replica == 0)
        dispatcher.finish(ticket)
    assert trials_s == [1, 3, 7, 15, 31, 61, 91]


def test_with_every_breaker_open_the_healthy_replicas_are_still_used():
    dispatcher = Dispatcher(RouterConfig(), 3)
    dispatcher.replicas[2].healthy = False
    for replica in dispatcher.replicas[:2]:
        opened(replica.breaker)
    assert dispatcher.usable() == [0, 1]


def test_an_error_as_a_streams_first_event_counts_by_its_code():
    event = b'data: {"error": {"message": "no", "type": "InternalServerError", "param": null, "code": %d}}\n\n'
    assert [status_of(200, event % code) for code in (500, 400)] == [500, 400]
    assert status_of(200, b'data: {"choices": [{"text": "\\"error\\""}]}') == 200


@pytest.mark.parametrize(("status", "failures"), [(500, FAILURES_TO_OPEN - 1), (503, 0), (400, 10), (429, 10)])
def test_a_replica_that_gives_5xx_is_out_until_it_serves_again(monkeypatch, status, failures):
    monkeypatch.setattr("perwatt.router.breaker.FIRST_WAIT_S", 0.0)  # Every request is a trial.
    faults = [Fault(status)]
    broken = scripted(script=lambda seen: faults[0] if seen.body else None)
    with broken as bad, scripted() as good, router(bad, good, policy="round-robin") as url:
        assert sum(call(url, chat()).status != 200 for _ in range(20)) == failures
        assert metric(url, "breaker_open", bad.url) == 1 - metric(url, "backend_healthy", bad.url) == (status >= 500)
        faults[0] = None
        assert call(url, chat()).status == 200
        assert (metric(url, "breaker_open"), metric(url, "breaker_trips_total")) == (0, status >= 500)
