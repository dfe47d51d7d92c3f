import json
import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.router.config import RouterConfig
from perwatt.router.policies import MOST_PASSED, Dispatcher, Ticket
from perwatt.router.prefixes import Recent, prefix_of_blocks, prefix_of_json
from tests.router.harness import call, chat, router
from tests.standins.server import scripted


def dispatcher(replicas=4, **config):
    return Dispatcher(RouterConfig(**{"policy": "affinity"} | config), replicas)


def send(router, *blocks, **fields):
    ticket = Ticket(None, sum(size for _, size in blocks), prefix=prefix_of_blocks(blocks), **fields)
    router.submit(ticket, 0.0)
    router.release(0.0)
    router.first_token(ticket, 0.0)
    return ticket


def served(router, *blocks, **fields):
    replica = (ticket := send(router, *blocks, **fields)).replica
    router.finish(ticket)
    return replica


@pytest.mark.parametrize("streams", [1, 8, 40])
@pytest.mark.parametrize("system", [(), (("system", 8000),)])
def test_conversations_stay_and_the_replicas_share_the_load(system, streams):
    router, rng, places = dispatcher(), random.Random(0), [[] for _ in range(80)]
    waiting, running = list(range(80)), {}
    while waiting or running:
        if waiting and len(running) < streams:
            number = waiting.pop(0)
            running[number] = send(router, *system, *((f"{number}/{t}", 20) for t in range(len(places[number]) + 1)))
            places[number].append(running[number].replica)
        else:
            router.finish(running.pop(number := rng.choice(list(running))))
            waiting[:0] = [number] if len(places[number]) < 6 else []
    moved = sum(before != after for turns in places for before, after in pairwise(turns))
    assert moved < 0.05 * 80 * 5
    assert max(Counter(place for turns in places for place in turns).values()) < 1.5 * 80 * 6 / 4


def test_requests_that_share_a_long_prefix_go_together():
    router, rng, places = dispatcher(), random.Random(0), {group: Counter() for group in "abcdefgh"}
    for number in range(400):
        group = rng.choice("abcdefgh")
        places[group][served(router, ("template", 30), (group, 2000), (str(number), 50))] += 1
    assert sum(map(len, places.values())) <= 12  # copies of a prefix; spread evenly, there would be 32


def test_a_session_outranks_the_prefix():
    router = dispatcher()
    other, home = served(router, ("a", 500)), served(router, ("b", 500), session=1)
    assert other != home == served(router, ("a", 500), ("c", 9), session=1)


@pytest.mark.parametrize("trouble", ["down", "crowded", "reading", "full"])
def test_a_conversation_leaves_a_replica_in_trouble_and_stays_at_its_new_one(trouble):
    router = dispatcher(2, max_in_flight=3 if trouble == "full" else None)
    home = served(router, ("a", 500), session=1)
    replica = router.replicas[home]
    replica.healthy = trouble != "down"
    replica.in_flight = {"crowded": 7, "full": 3}.get(trouble, 0)
    replica.unread_tokens = 20_000 if trouble == "reading" else 0
    assert served(router, ("a", 500), ("b", 9), session=1) == 1 - home
    replica.healthy, replica.in_flight, replica.unread_tokens = True, 0, 0
    assert served(router, ("a", 500), ("b", 9), ("c", 9), session=1) == 1 - home


def test_a_free_place_goes_to_a_request_whose_cache_is_there_but_none_is_passed_for_ever():
    router = dispatcher(2, max_in_flight=1)
    stuck, running = send(router, ("a", 500)), send(router, ("b", 500))
    first = send(router, ("a", 500), ("x", 9))
    for count in range(MOST_PASSED + 1):
        later = send(router, ("b", 500), (str(count), 9))
        router.finish(running)
        (running,) = router.release(0.0)
        assert running is (later if count < MOST_PASSED else first)
    assert running.replica != stuck.replica


def test_neither_a_lower_priority_nor_another_tenant_passes_for_its_cache():
    for fields in ({"rank": 1}, {"tenant": "other"}):
        router = dispatcher(2, max_in_flight=1)
        _, running = send(router, ("a", 500), tenant="other"), send(router, ("b", 500), tenant="other")
        first, _ = send(router, ("a", 500), ("x", 9)), send(router, ("b", 500), ("y", 9), **fields)
        router.finish(running)
        assert router.release(0.0) == [first]


@given(st.lists(st.text(max_size=600), min_size=2, max_size=5), st.booleans(), st.sampled_from([None, 2]))
def test_a_later_turn_begins_with_all_the_keys_of_the_one_before(texts, role_first, indent):
    def keys(count):
        messages = [{"role": "user", "content": text} for text in texts[:count]]
        return prefix_of_json(json.dumps(messages, sort_keys=not role_first, indent=indent).encode(), 100, 0).keys

    earlier, later = keys(len(texts) - 1), keys(len(texts))
    same = earlier if role_first else earlier[:-1]  # its last piece is then only the role's name
    assert later[: len(same)] == same
    assert len(later) > len(earlier)


def test_what_is_remembered_is_bounded():
    recent = Recent(100)
    for key in range(10_000):
        recent.update({key: key})
    assert [recent.get(key) for key in (9_799, 9_900, 9_999)] == [None, 9_900, 9_999]
    assert len(prefix_of_json(b'{"role":1},' * 1_000_000, 1, 0).keys) < 2500


@pytest.mark.parametrize("policy", ["affinity", "gather"])
def test_through_the_proxy_turns_stay_by_their_prefix_and_by_their_header(policy):
    system = {"role": "system", "content": "Be brief. " * 500}
    with scripted() as a, scripted() as b, router(a, b, policy=policy) as url:
        for turn in range(4):
            for name in "vwxyz":
                said = [{"role": "user", "content": f"{name} {each}"} for each in range(turn + 1)]
                call(url, chat(user=name, messages=[system, *said]))
                call(url, chat(turn + 1, user=name.upper()), {"X-Session-Id": name})
    first, second = ({seen.body["user"] for seen in server.requests} for server in (a, b))
    assert (len(first) + len(second), bool(second)) == (10, policy == "affinity")
