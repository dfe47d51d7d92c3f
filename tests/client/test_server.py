import pytest

from perwatt.client.once import generate, try_request
from perwatt.client.server import probe
from perwatt.net.http import Unreachable, address_of
from perwatt.records.errors import Crashed, InputError, OutOfTime
from tests.standins.server import Fault, scripted

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("url", "host", "target"),
    [
        ("http://a:8000", "a:8000", "/v1/models"),
        ("a:8000/v1/", "a:8000", "/v1/models"),
        ("HTTPS://A/llm/v1/chat/completions", "a", "/llm/v1/models"),
        ("http://[::1]:1/v1?version=2", "[::1]:1", "/v1/models?version=2"),
    ],
)
def test_a_url_may_be_written_in_any_usual_way(url, host, target):
    address = address_of(url)
    assert (address.headers["Host"], address.target("/v1/models")) == (host, target)


@pytest.mark.parametrize("url", ["", "ftp://a", "http://a:port", "http://a b/", "http://[::1"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(InputError, match="not the URL of a server"):
        address_of(url)


def test_a_probe_finds_the_model_and_the_engine_without_generating():
    with scripted(max_model_len=999) as server:
        found = probe(f"{server.url}/v1")
    assert (found.model, found.kind, found.version, found.context_tokens) == ("scripted", "vllm", "0.30.0", 999)
    assert server.requests == []


@pytest.mark.parametrize(
    ("options", "model", "error", "message"),
    [
        ({"api_key": "k"}, None, InputError, "needs an API key"),
        ({}, "scriptd", InputError, 'Did you mean "scripted"'),
        ({"script": lambda _: Fault(status=404)}, None, InputError, "--model"),
        ({"script": lambda _: Fault(status=302, headers={"Location": "/health"})}, None, InputError, "redirect"),
        ({"script": lambda _: Fault(status=503, body="Loading model")}, None, Unreachable, "Loading model"),
        ({"script": lambda _: Fault(raw=b"")}, None, Unreachable, "No answer"),
    ],
)
def test_a_probe_says_what_is_wrong(options, model, error, message):
    with scripted(**options) as server, pytest.raises(error, match=message):
        probe(server.url, model=model)


def test_one_real_request_tells_a_healthy_server_from_one_that_fails_or_hangs():
    with scripted() as server:
        found = probe(server.url)
        assert try_request(found) is None
        server.options.script = lambda _: Fault(error_after=1)
        assert try_request(found).kind == "server-error"
        server.options.script = lambda _: Fault(stall_after=0)
        assert try_request(found, timeout_s=0.05).kind == "timeout"


def test_generate_is_greedy_lets_the_model_stop_and_reports_failures():
    with scripted() as server:
        found = probe(server.url)
        assert generate(found, [HELLO] * 10, {"max_tokens": 2}) == [" w0 w1"] * 10
        assert server.requests[0].body["temperature"] == 0
        assert "ignore_eos" not in server.requests[0].body
        server.options.script = lambda _: Fault(status=500)
        with pytest.raises(Crashed, match="HTTP 500"):
            generate(found, [HELLO], {})
        server.options.script = lambda _: Fault(stall_after=0)
        with pytest.raises(OutOfTime):
            generate(found, [HELLO], {}, timeout_s=0.05)
