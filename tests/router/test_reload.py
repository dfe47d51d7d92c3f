from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from perwatt.router.config import load_config
from tests.router.harness import call, chat, metric, router, start, until
from tests.standins.server import scripted


@pytest.fixture
def following(tmp_path, monkeypatch):
    monkeypatch.setattr("perwatt.router.reload.EVERY_S", 0.005)
    path = tmp_path / "router.yaml"

    def write(*servers, more=""):
        path.with_suffix(".new").write_text(f"port: 0\nbackends: {[server.url for server in servers]}\n{more}")
        path.with_suffix(".new").replace(path)

    @contextmanager
    def running(*servers, **config):
        write(*servers, more="".join(f"{key}: {value}\n" for key, value in config.items()))
        with router(*servers, reload=(path, partial(load_config, path, {})), **config) as url:

            def edit(*servers, more="", outcome="applied"):
                before = metric(url, "reloads_total", outcome)
                write(*servers, more=more)
                until(lambda: metric(url, "reloads_total", outcome) > before)

            yield url, edit

    return running


@pytest.mark.parametrize("policy", ["least-load", "length", "affinity", "gather"])
def test_a_removed_replica_finishes_its_stream_and_queued_requests_go_to_the_new_one(following, policy):
    with scripted(slots=0) as old, scripted() as new, following(old, max_in_flight=1) as (url, edit):
        clients = [start(url, chat(stream=True)) for _ in range(2)]
        until(lambda: old.waiting == metric(url, "waiting") == 1)
        edit(new, more=f"policy: {policy}")
        assert call(url, chat()).status == 200
        assert (metric(url, "backend_healthy"), metric(url, "in_flight", old.url)) == (1, 1)
        old.options.slots = 1
        old.loop.call_soon_threadsafe(old.admit)
        assert all(client.getresponse().read().endswith(b"[DONE]\n\n") for client in clients)
    assert (len(old.requests), len(new.requests)) == (1, 2)


@pytest.mark.parametrize("more", ["polcy: length", "[", "host: localhost", "window: 3", "a: !!bool x", "\0"])
def test_a_bad_edit_leaves_the_old_file_in_force_until_it_is_mended(following, more):
    with scripted() as old, scripted() as new, following(old) as (url, edit):
        edit(new, more=more, outcome="refused")
        call(url, chat())
        edit(new)
        call(url, chat())
    assert len(old.requests) == len(new.requests) == 1


def test_conversations_stay_where_they_were_when_replicas_are_added_and_reordered(following):
    with scripted() as a, scripted() as b, scripted() as c, following(a, b, policy="affinity") as (url, edit):
        for _ in range(2):
            for words, name in enumerate("wxyz", 1):
                call(url, chat(words, user=name), {"X-Session-Id": name})
            if not c.others:
                edit(c, b, a, more="policy: affinity")
    assert [[seen.body["user"] for seen in server.requests] for server in (a, b, c)] == [[*"wywy"], [*"xzxz"], []]


def test_replicas_that_came_and_went_leave_no_series_behind(following):
    with ExitStack() as stack:
        first, *later = (stack.enter_context(scripted()) for _ in range(4))
        url, edit = stack.enter_context(following(first))
        for server in later:
            call(url, chat())
            edit(server)
        assert f'{first.url}"'.encode() not in call(url, path="/metrics").body
        edit(first)
        assert (call(url, chat()).status, len(first.requests)) == (200, 2)
