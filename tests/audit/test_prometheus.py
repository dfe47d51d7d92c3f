"""How the client meets failures. tests/real/test_audit.py has a real Prometheus."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest

from perwatt import api
from perwatt.audit import prometheus
from perwatt.audit.prometheus import Prometheus
from perwatt.audit.series import Grid

NAMES = 200, {"status": "success", "data": ["up"]}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(prometheus, "PAUSE_S", 0)
    monkeypatch.delenv("PROMETHEUS_TOKEN", raising=False)


@contextmanager
def answering(answer):
    """`answer` takes the query's parameters, and gives a status and a body."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self)
            status, body = answer(dict(parse_qsl(urlsplit(self.path).query)))
            data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def clock(query, **more):
    """One series, whose value is its time."""
    if "query" not in query:
        return NAMES
    values = [[t, str(t)] for t in range(int(query["start"]), int(query["end"]) + 1, int(query["step"]))]
    return 200, {"status": "success", "data": {"result": [{"metric": {}, "values": values}]}, **more}


def read(url, count):
    source = Prometheus(url, 60)
    (series,) = source.read("mean", ["up"], [], ["pod"], Grid(0, 1, count))
    assert np.array_equal(series.values, np.arange(1, count + 1))
    return source


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, "<html>Grafana</html>", "is not Prometheus"),
        (200, {"status": "success", "data": {"a": 1}}, "is not Prometheus"),
        (404, {"detail": "Not Found"}, "is not Prometheus"),
        (302, "", "login"),
        (403, "no", "PROMETHEUS_TOKEN"),
        (401, "no org id", "PROMETHEUS_TENANT"),
        (503, {"status": "error", "error": "query timed out"}, "timed out"),
        (*NAMES, "no vLLM or SGLang metrics"),
    ],
)
def test_a_wrong_address_a_refusal_and_no_metrics_each_end_in_one_sentence(tmp_path, status, body, cause):
    with answering(lambda _: (status, body)) as (url, asked), pytest.raises(api.Error, match=cause) as error:
        api.audit(url, out=tmp_path / "out")
    assert not re.search(r"\. |\n", str(error.value))
    assert len(asked) <= 2 and not (tmp_path / "out").exists()


def test_a_series_is_read_in_parts_of_at_most_11000_points():
    with answering(clock) as (url, asked):
        read(url, 11_001)
    assert len(asked) == 1 + 2


def test_a_query_that_is_too_large_is_asked_again_in_halves():
    def answer(query):
        if "query" in query and int(query["end"]) - int(query["start"]) >= 30:
            return 422, {"status": "error", "error": "query processing would load too many samples into memory"}
        return clock(query)

    with answering(answer) as (url, asked):
        read(url, 100)
    assert len(asked) == 1 + 2 + 4


def test_a_server_that_keeps_failing_is_left_alone():
    with (
        answering(lambda query: (504, "") if "query" in query else NAMES) as (url, asked),
        pytest.raises(api.Error, match="504"),
    ):
        read(url, 1000)
    assert len(asked) == 1 + prometheus.MOST_FAILURES


def test_a_server_that_never_answers_ends_in_a_time_out(monkeypatch):
    monkeypatch.setattr(prometheus, "TIMEOUT_S", 0.02)
    ended = threading.Event()
    with answering(lambda _: ended.wait() and NAMES) as (url, _), pytest.raises(api.Error, match="no answer"):
        try:
            Prometheus(url, 60)
        finally:
            ended.set()


@pytest.mark.parametrize(
    ("more", "warned"),
    [({"warnings": ["store down"]}, True), ({"isPartial": True}, True), ({"warnings": ["PromQL info: x"]}, False)],
)
def test_a_partial_reply_is_asked_for_again_and_then_reported(more, warned):
    with answering(lambda query: clock(query, **more)) as (url, asked):
        assert bool(read(url, 5).warnings) == warned
    assert len(asked) == 2 + warned


def test_the_token_is_sent_and_never_shown(monkeypatch, tmp_path):
    monkeypatch.setenv("PROMETHEUS_TOKEN", "open-sesame-42")
    with (
        answering(lambda _: (400, {"error": "bad header open-sesame-42"})) as (url, asked),
        pytest.raises(api.Error, match="bad header") as error,
    ):
        api.audit(f"{url}/prometheus/api/v1/query_range", out=tmp_path / "out")
    assert asked[0].headers["Authorization"] == "Bearer open-sesame-42" and "sesame" not in str(error.value)
    assert asked[0].path.startswith("/prometheus/api/v1/label/")
