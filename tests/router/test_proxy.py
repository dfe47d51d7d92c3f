import http.client
import json
import socket
import time

import pytest

from perwatt.router.config import TenantLimits
from tests.router.harness import CHAT, call, chat, connect, exchange_bytes, metric, router, start, until
from tests.standins.server import Fault, scripted


def on_chat(fault):
    return lambda seen: fault if seen.path == CHAT else None


def stall_if_asked(seen):
    return Fault(stall_after=seen.body["stall"]) if seen.body and "stall" in seen.body else None


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_and_its_reply_pass_byte_for_byte(stream):
    body = b'{ "messages":[{"content":"\\u00e9 1.10"}],\n"x": 1.10, "stream": %b}' % json.dumps(stream).encode()
    with scripted(api_key="k") as direct, scripted(api_key="k") as behind, router(behind, window_s=0.001) as url:
        expected, got = (call(to, body, {"Authorization": "Bearer k"}, f"{CHAT}?a=%20") for to in (direct.url, url))
    assert (got.status, got.getheaders(), got.body) == (200, expected.getheaders(), expected.body)
    assert (behind.requests[0].raw, behind.requests[0].path) == (body, f"{CHAT}?a=%20")


def test_a_token_arrives_before_its_stream_ends_and_leaving_cancels_it():
    with scripted(script=stall_if_asked) as server, router(server) as url:
        client = start(url, chat(stream=True, stall=1))
        reply = client.getresponse()
        assert b"w0" in reply.readline() + reply.readline() + reply.readline()
        client.close()
        until(lambda: server.requests[0].cancelled)
        assert metric(url, "in_flight") == metric(url, "buffered_bytes") == 0


def test_a_client_that_leaves_the_queue_is_never_sent():
    with scripted(script=stall_if_asked) as server, router(server, max_in_flight=1) as url:
        first = start(url, chat(stall=0))
        until(lambda: server.running)
        second = start(url, chat())
        until(lambda: metric(url, "waiting") == 1)
        assert call(url, path="/v1/models").status == 200  # other paths do not wait
        second.close()
        until(lambda: metric(url, "waiting") == 0)
        first.close()
        assert call(url, chat(user="third")).status == 200
    assert [seen.body.get("user") for seen in server.requests] == [None, "third"]


def test_a_flood_neither_stalls_nor_crowds_out_another_key():
    with scripted(script=stall_if_asked) as server, router(server, max_in_flight=1, max_queue=5) as url:
        flood = [start(url, chat(stall=0), {"Authorization": "Bearer flooding-key"})]
        until(lambda: server.running)
        for count in range(1, 6):
            flood.append(start(url, chat(stall=0), {"Authorization": "Bearer flooding-key"}))
            until(lambda: metric(url, "waiting") == count)  # noqa: B023
        other = start(url, chat(), {"Authorization": "Bearer other-key"})
        refused = flood[-1].getresponse()
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert json.load(refused)["error"]["code"] == "queue_full"
        flood[0].close()
        assert other.getresponse().status == 200
        assert server.requests[1].headers["authorization"] == "Bearer other-key"
        assert b"-key" not in call(url, path="/metrics").body


def test_the_window_holds_a_request_but_not_a_clamped_tenants():
    with scripted() as server, router(server, window_s=9.0, tenants={"live": TenantLimits(window_s=0.002)}) as url:
        held = start(url, chat(2000))
        until(lambda: metric(url, "waiting") == 1)
        assert call(url, chat(), {"X-Tenant": "live"}).status == 200
        assert len(server.requests) == 1
        assert call(url, chat(2000), {"X-Tenant": "live"}).status == held.getresponse().status == 200


def test_a_slow_client_holds_the_replica_back_and_then_gets_everything():
    tokens = 2_400_000  # 21 MB, well beyond the sockets' own buffers
    with scripted(tokens_per_chunk=20_000, max_model_len=1 << 30) as server, router(server) as url:
        reply = start(url, chat(stream=True, max_tokens=tokens)).getresponse()
        until(lambda: any(connection.paused for connection in list(server.connections)))
        time.sleep(0.3)
        assert server.requests[0].output_tokens < tokens
        assert reply.read().count(b" w") == tokens


def test_when_a_replica_dies_only_its_begun_streams_fail():
    with (
        scripted(slots=1, script=on_chat(Fault(stall_after=1))) as dying,
        scripted() as good,
        router(dying, good, policy="round-robin") as url,
    ):
        clients = []
        for count in range(1, 7):
            clients.append(start(url, chat(stream=True)))
            until(lambda: len(dying.requests + good.requests) == count)  # noqa: B023
        begun = clients[0].getresponse()
        dying.kill()
        with pytest.raises(http.client.IncompleteRead):
            begun.read()
        assert all(client.getresponse().read().endswith(b"[DONE]\n\n") for client in clients[1:])
        assert len(good.requests) == 5


def test_a_replica_is_left_out_while_it_is_down_and_used_when_it_is_back():
    with scripted() as first, router(first, health_interval_s=0.02) as url:
        first.kill()
        assert call(url, chat()).status == call(url, path="/health").status == 503
        with scripted(first.port):
            until(lambda: call(url, path="/health").status == 200)
            assert call(url, chat()).status == 200


def test_a_failing_health_check_takes_a_replica_out():
    sick = scripted(script=lambda seen: Fault(503) if seen.path == "/health" else None)
    with sick as sick, scripted() as good, router(sick, good) as url:
        assert [call(url, chat()).status for _ in range(3)] == [200] * 3
    assert sick.requests == []


def test_requests_leave_a_replica_that_hangs(monkeypatch):
    monkeypatch.setattr("perwatt.router.checks.SILENCES", 1)
    with scripted() as hung, scripted() as good, router(hung, good, health_interval_s=0.02) as url:
        until(lambda: metric(url, "backend_healthy") == 2)
        hung.loop.call_soon_threadsafe(until, lambda: good.requests)  # its loop stands still until then
        assert call(url, chat()).status == 200
        assert metric(url, "requests_total", "retried") == 1


@pytest.mark.parametrize(("status", "attempts"), [(503, 2), (500, 1), (400, 1), (429, 1), (307, 1)])
def test_an_engines_error_passes_through_and_only_unavailable_is_retried(status, attempts):
    script = on_chat(Fault(status, b"its own words", {"Location": "/elsewhere"}))
    with scripted(script=script) as a, scripted(script=script) as b, router(a, b) as url:
        reply = call(url, chat())
    assert (reply.status, reply.body, reply.headers["Location"]) == (status, b"its own words", "/elsewhere")
    assert len(a.requests + b.requests) == attempts


def test_a_kept_connection_that_closes_costs_the_client_nothing():
    hang_ups = iter([None, Fault(raw=b""), None])
    with scripted(script=lambda seen: next(hang_ups) if seen.path == CHAT else None) as server, router(server) as url:
        assert [call(url, chat()).status for _ in range(2)] == [200, 200]


def test_a_post_with_side_effects_is_never_repeated():
    script = lambda seen: Fault(raw=b"") if seen.method == "POST" else None  # noqa: E731
    with scripted(script=script) as a, scripted(script=script) as b, router(a, b) as url:
        assert call(url, {}, path="/v1/load_lora_adapter").status == 502
    assert [seen.method for seen in a.others + b.others].count("POST") == 1


@pytest.mark.parametrize(
    ("raw", "status", "body"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nuntil the close", 200, b"until the close"),
        (b"HTTP/1.1 103 Hints\r\nA: b\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", 200, b"ok"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nno", 200, b"ok"),
        (b"HTTP/1.1 204 No Content\r\n\r\n", 204, b""),
        (b"SSH-2.0-OpenSSH\r\n", 502, None),
    ],
)
def test_every_framing_of_a_reply_is_understood(raw, status, body):
    with scripted(script=on_chat(Fault(raw=raw))) as server, router(server) as url:
        reply = call(url, chat())
    assert (reply.status, reply.body) == (status, reply.body if body is None else body)


def post(headers=b"", body=b'{"prompt": "a"}', sized=True):
    length = b"Content-Length: %d\r\n" % len(body) * sized
    return b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n%b%b\r\n%b" % (length, headers, body)


CLOSE = b"Connection: close\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (post(CHUNKED), 400),
        (post(b"Content-Length: 3\r\n"), 400),
        (post(b"Transfer-Encoding: gzip, chunked\r\n", b"0\r\n\r\n", sized=False), 400),
        (post(b"A: b\nC: d\r\n"), 400),
        (b"GET http://REPLICA/ HTTP/1.1\r\n\r\n", 400),
        (b"CONNECT REPLICA HTTP/1.1\r\n\r\n", 400),
        (b"GET /v1/%2e%2e/admin HTTP/1.1\r\n" + CLOSE + b"\r\n", 400),
        (b"\x16\x03\x01", 400),
        (b"GET / HTTP/1.1\r\nA: " + b"a" * 70_000, 431),
        (b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 20_000 + b"\r\n", 431),
        (post(body=b"a" * 3_000_000), 413),
        (post(CHUNKED, b"ffff\r\n%b\r\n" % (b"a" * 0xFFFF) * 20, sized=False), 413),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_refused_and_reaches_no_replica(data, status):
    with scripted() as server, router(server, max_body_mb=1.0) as url:
        checks, data = len(server.others), data.replace(b"REPLICA", b"127.0.0.1:%d" % server.port)
        head, _, body = exchange_bytes(url, data).partition(b"\r\n\r\n")
        assert (int(head.split()[1]), "message" in json.loads(body)["error"]) == (status, True)
        assert metric(url, "buffered_bytes") == 0
    assert server.requests == []
    assert {seen.path for seen in server.others[checks:]} <= {"/health"}


def test_bodies_together_are_bounded():
    with scripted(script=stall_if_asked) as server, router(server, max_body_mb=0.1, max_buffer_mb=0.1) as url:
        first = start(url, chat(20_000, stall=0))
        until(lambda: server.running)
        assert call(url, chat(20_000)).status == 429
        first.close()
        until(lambda: metric(url, "buffered_bytes") == 0)
        assert call(url, chat(20_000)).status == 200


def test_headers_of_one_connection_and_trailers_go_no_further():
    headers = CHUNKED + b"Connection: close, X-Hop\r\nX-Hop: 1\r\nTE: trailers\r\nX-Kept: 1\r\n"
    with scripted() as server, router(server) as url:
        reply = exchange_bytes(url, post(headers, b'5\r\n{"pro\r\na\r\nmpt": "a"}\r\n0\r\nX-Late: 1\r\n\r\n', False))
    assert reply.startswith(b"HTTP/1.1 200")
    assert set(server.requests[0].headers) == {"host", "x-kept", "via", "x-forwarded-for", "content-length"}


def test_an_offer_to_upgrade_is_declined_and_the_body_kept():
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    with scripted() as server, router(server) as url:
        assert exchange_bytes(url, post(offer) + post(CLOSE)).count(b"HTTP/1.1 200") == 2
    assert [seen.body for seen in server.requests] == [{"prompt": "a"}] * 2


def test_pipelined_requests_are_answered_in_order():
    data = post() + b"HEAD /v1/models HTTP/1.1\r\n\r\nGET /nowhere HTTP/1.1\r\n\r\nGET /health HTTP/1.0\r\n\r\n"
    with scripted(ttft_s=0.02) as server, router(server) as url:
        replies = exchange_bytes(url, data).split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"200", b"404", b"200"]
    assert replies[1].endswith(b"\r\n\r\n")


def test_a_client_that_expects_100_continue_gets_it():
    with scripted() as server, router(server) as url, connect(url) as client:
        head, end, body = post(b"Expect: 100-continue\r\n" + CLOSE).partition(b"\r\n\r\n")
        client.sendall(head + end)
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert client.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"


def test_silence_ends_a_connection_on_either_side():
    with scripted(script=stall_if_asked) as server:
        with router(server, idle_timeout_s=0.05) as url:
            assert exchange_bytes(url, b"GET / HT") == b""
        with router(server, stall_timeout_s=0.05) as url:
            assert call(url, chat(stall=0)).status == 504


def test_a_router_that_is_its_own_backend_says_so():
    with scripted() as gone:
        pass
    with router(gone, port=gone.port) as url:
        assert call(url, chat()).status == 508


@pytest.mark.parametrize(("policy", "warnings"), [("affinity", 1), ("gather", 0)])
def test_an_slo_that_the_policy_ignores_gets_a_warning(caplog, policy, warnings):
    with scripted() as server, router(server, policy=policy, slo={"ttft_p95": 0.3}):
        assert [record.levelname for record in caplog.records].count("WARNING") == warnings
