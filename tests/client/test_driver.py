import itertools
import json
import os
import resource
import signal
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from perwatt.analysis.summary import summarize
from perwatt.client import driver
from perwatt.client.driver import run_load
from perwatt.client.server import Server, probe
from perwatt.net.connection import tls
from perwatt.records.errors import PerwattError
from perwatt.records.load import Load, RequestClass
from tests.doctor.runs import run_findings
from tests.standins.server import GENERATING, Fault, scripted


@pytest.fixture(autouse=True)
def quick_watch(monkeypatch):
    monkeypatch.setattr(driver, "WATCH_EVERY_S", 0.02)


def load_of(requests=None, duration_s=None, warmup_s=0, stall_s=300, processes=None, **kind):
    classes = {"main": RequestClass(**{"prompt_tokens": 40, "output_tokens": 6} | kind)}
    return Load(
        classes=classes,
        requests=requests,
        duration_s=duration_s,
        warmup_s=warmup_s,
        stall_s=stall_s,
        processes=processes,
    )


def bench(server, watch=None, **options):
    return run_load(probe(server.url), load_of(**options), metrics_urls=[server.url], watch=watch)


def codes(run):
    return {finding.code for finding in run_findings(run)} - {"client-bound"}  # the tests share the CPU


def on_generation(*faults):
    """A script that gives these faults to the first generation requests."""
    left = iter(faults)
    return lambda seen: next(left, None) if seen.path in GENERATING else None


def texts(server):
    return [seen.body["messages"][0]["content"] for seen in server.requests]


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_counts_are_exact_and_equal_the_servers_own(api):
    with scripted(tokens_per_chunk=3) as server:
        run = bench(server, requests=70, api=api)
    summary, samples = summarize(run), run.engines[0].samples
    assert (summary.requests.ok, summary.prompt_tokens, summary.output_tokens) == (70, 2800, 420)
    assert (samples[0].output_tokens, samples[-1].output_tokens) == (0, 420)
    assert len(server.requests) == 70
    assert codes(run) == set()


def test_warmup_adds_nothing_to_a_counted_run():
    with scripted(token_s=0.002) as server:
        summary = summarize(bench(server, requests=5, warmup_s=0.05))
    assert (summary.requests.sent, summary.prompt_tokens, summary.output_tokens) == (5, 200, 30)
    assert len(server.requests) > 5


def test_300_streams_are_all_in_flight_despite_a_low_limit_on_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with scripted(script=lambda seen: Fault(stall_after=1)) as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
        try:
            run = bench(server, lambda _: server.running == 300, concurrency=300, duration_s=60)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert run.cut_short
    assert [request.status for request in run.requests] == ["unfinished"] * 300


def test_an_open_loop_keeps_its_schedule_and_the_queue_counts_as_latency():
    with scripted(slots=1, ttft_s=0.02) as server:
        run = bench(server, requests=30, rate=200, arrivals="constant")
    assert run.requests[-1].scheduled_s - run.window_start_s == pytest.approx(29 / 200)
    assert summarize(run).ttft_s.max >= 30 * 0.02 - 29 / 200


def test_two_runs_with_one_seed_share_no_prompt_prefix():
    with scripted() as server:
        for _ in range(2):
            bench(server, requests=10, warmup_s=0.001)
    assert len({tuple(text.split()[:6]) for text in texts(server)}) == len(server.requests) > 20


def test_a_shared_prefix_is_shared_within_a_run_and_not_between_runs():
    with scripted() as server:
        for _ in range(2):
            bench(server, requests=5, shared_prefix=25)
    assert len({tuple(text.split()[:25]) for text in texts(server)}) == 2
    assert len({tuple(text.split()[25:]) for text in texts(server)}) == 10


def test_a_traces_prefix_blocks_become_shared_text(tmp_path):
    rows = [(0, 1100, [1, 2, 3]), (1, 600, [1, 9])]
    lines = [{"timestamp": t, "input_length": n, "output_length": 2, "hash_ids": ids} for t, n, ids in rows]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with scripted() as server:
        bench(server, trace=str(tmp_path / "t.jsonl"), prompt_tokens=None, concurrency=1)
    first, second = (text.split() for text in texts(server))
    assert (len(first), len(second)) == (1100, 600)
    assert first[:512] == second[:512]
    assert first[512:520] != second[512:520]


def test_a_files_prompts_get_one_tag_for_each_pass(tmp_path):
    (tmp_path / "p.txt").write_text('Say "é".\nWhy?\n')
    with scripted() as server:
        bench(server, requests=4, concurrency=1, prompts=str(tmp_path / "p.txt"), prompt_tokens=None)
    tags, prompts = zip(*(text.split("\n") for text in texts(server)), strict=True)
    assert prompts == ('Say "é".', "Why?") * 2
    assert tags[0] == tags[1] != tags[2] == tags[3]


def test_a_later_turn_carries_the_conversation_with_the_servers_own_reply():
    with scripted() as server:
        bench(server, requests=2, concurrency=1, turns=2, output_tokens=2)
    first, second = (seen.body["messages"] for seen in server.requests)
    assert second[:2] == [*first, {"role": "assistant", "content": " w0 w1"}]
    assert server.requests[1].prompt_tokens == 40 + 2 + 40


def test_fields_headers_tenant_and_key_are_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-for-this-test")
    with scripted(api_key="key-for-this-test") as server:
        bench(server, requests=1, fields={"priority": -1, "ignore_eos": None}, headers={"X-A": "b"}, tenant="acme")
    (seen,) = server.requests
    assert (seen.body["priority"], seen.headers["x-a"], seen.headers["x-tenant"]) == (-1, "b", "acme")
    assert "ignore_eos" not in seen.body


def test_each_kind_of_fault_is_a_failure_with_its_cause_and_adds_no_tokens():
    faults = [
        ("http", 500, Fault(status=500)),
        ("closed", None, Fault(raw=b"")),
        ("http", 307, Fault(status=307, headers={"Location": "/v1/completions"})),
        ("server-error", None, Fault(error_after=2)),
        ("closed", None, Fault(cut_after=2)),
        ("malformed", None, Fault(raw=b"hello\r\n\r\n")),
    ]
    with scripted(script=on_generation(*(fault for _, _, fault in faults))) as server:
        run = bench(server, requests=7, concurrency=1)
    assert [(r.failure.kind, r.failure.status) for r in run.requests[:6]] == [fault[:2] for fault in faults]
    assert (summarize(run).requests.failed, summarize(run).output_tokens) == (6, 6)
    assert "requests-failed" in codes(run)


def test_a_hung_server_ends_in_stalled_failures():
    with scripted(script=on_generation(Fault(stall_after=0), Fault(stall_after=2))) as server:
        run = bench(server, requests=2, stall_s=0.2)
    assert [request.failure.kind for request in run.requests] == ["stalled"] * 2


def test_a_kept_connection_that_the_server_has_closed_costs_no_failure():
    with scripted(script=on_generation(None, Fault(raw=b""))) as server:
        assert summarize(bench(server, requests=2, concurrency=1)).requests.ok == 2


def test_a_server_that_is_gone_gives_failures():
    with scripted() as server:
        found = probe(server.url)
        server.kill()
        run = run_load(found, load_of(requests=2))
    assert all(request.failure.kind == "connect" for request in run.requests)
    assert summarize(run).output_tokens_per_s is None


def test_a_request_that_never_starts_counts_against_the_tail():
    with scripted(token_s=0.005, script=on_generation(Fault(stall_after=0))) as server:
        run = bench(server, duration_s=0.5, concurrency=2)
    assert summarize(run).duration_s == pytest.approx(0.5)
    assert summarize(run).ttft_s.max >= run.window_end_s - run.requests[0].scheduled_s


@pytest.mark.parametrize(("tokenize", "source", "tokens"), [(True, "tokenizer", 24), (False, "chunks", 8)])
def test_without_usage_tokens_are_estimated_and_the_run_says_so(tokenize, source, tokens):
    with scripted(usage=False, tokenize=tokenize, tokens_per_chunk=3) as server:
        run = bench(server, requests=4)
    assert (summarize(run).token_source, summarize(run).output_tokens) == (source, tokens)
    assert summarize(run).prompt_tokens == (160 if tokenize else None)
    assert "tokens-estimated" in codes(run)
    assert ("tokens-disagree" in codes(run)) == (not tokenize)


def test_without_usage_or_an_endpoint_the_models_tokenizer_counts(tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}))
    with scripted(usage=False, tokenize=False, tokens_per_chunk=3) as server:
        summary = summarize(run_load(probe(server.url, tokenizer=str(tmp_path)), load_of(requests=4)))
    assert (summary.token_source, summary.output_tokens) == ("tokenizer", 24)


def test_a_stream_in_flight_is_scaled_by_those_that_finished_both_live_and_afterwards():
    faults = on_generation(None, Fault(stall_after=3))

    def no_running_usage(seen):
        (seen.body or {}).get("stream_options", {}).pop("continuous_usage_stats", None)
        return faults(seen)

    with scripted(tokens_per_chunk=3, script=no_running_usage) as server:
        run = bench(server, lambda progress: progress.output_tokens == 9, duration_s=60, concurrency=1)
    assert (summarize(run).token_source, summarize(run).output_tokens) == ("usage", 9)


@pytest.mark.parametrize("tokenize", [True, False])
def test_prompts_have_the_asked_length_under_a_template_and_a_dearer_tokenizer(tokenize):
    def count(seen):
        seen.prompt_tokens = 31 + round(seen.prompt_tokens * 1.25)

    with scripted(script=count, tokenize=tokenize) as server:
        run = bench(server, requests=3, prompt_tokens=1000)
    assert [request.prompt_tokens for request in run.requests] == pytest.approx([1000] * 3, abs=1)


@pytest.mark.parametrize("refused", ["ignore_eos", "stream_options", "max_tokens"])
def test_a_server_that_refuses_a_field_gets_requests_without_it(refused):
    def strict(seen):
        return Fault(status=400) if refused in (seen.body or {}) else None

    with scripted(owned_by="gateway", script=strict) as server:
        summary = summarize(bench(server, requests=3))
    assert (summary.requests.ok, summary.output_tokens) == (3, 18)


def test_replies_that_stop_early_are_noted():
    with scripted(script=lambda seen: seen.body and seen.body.update(max_tokens=2)) as server:
        run = bench(server, requests=3)
    assert summarize(run).output_tokens == 6
    assert run.notes[0].code == "replies-short"


def workers():
    """`process_iter` gives no command for one that was killed a moment ago, where `cmdline` would raise."""
    return [
        c
        for c in psutil.process_iter(["ppid", "cmdline"])
        if c.info["ppid"] == os.getpid() and "perwatt.client.workers" in (c.info["cmdline"] or [])
    ]


def test_two_processes_keep_one_exact_count_and_are_gone_afterwards():
    with scripted(token_s=0.002) as server:
        summary = summarize(bench(server, requests=21, turns=2, warmup_s=0.02, processes=2))
    assert (summary.requests.ok, summary.output_tokens) == (21, 126)
    assert workers() == []


def test_a_process_that_dies_ends_the_run_with_an_error():
    with scripted(token_s=1) as server, pytest.raises(PerwattError, match="client process died"):
        bench(server, lambda _: workers()[0].kill(), duration_s=60, processes=2)
    assert workers() == []


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGTERM, 2)])
def test_a_signal_ends_the_run_and_its_workers(number, processes):
    sent = itertools.count()
    earlier = signal.signal(number, signal.default_int_handler)
    try:
        with scripted(token_s=0.002) as server, pytest.raises(KeyboardInterrupt):
            bench(
                server, lambda _: not next(sent) and os.kill(os.getpid(), number), duration_s=100, processes=processes
            )
    finally:
        signal.signal(number, earlier)
    assert workers() == []


def test_an_error_in_watch_reaches_the_caller():
    with scripted(token_s=0.01) as server, pytest.raises(ZeroDivisionError):
        bench(server, lambda _: 1 / 0, duration_s=100)


class EndsByClosing(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            b'data: {"choices": [{"text": "a", "finish_reason": "stop"}], "usage": {"completion_tokens": 1}}\n'
        )

    def log_message(self, *_):
        pass


def test_https_works_with_a_trusted_certificate_only(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command = [*make.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), EndsByClosing) as httpd:
        httpd.socket = context.wrap_socket(httpd.socket, server_side=True)
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        server, errors = Server(url=f"https://127.0.0.1:{httpd.server_port}/v1", model="m"), []
        for trusted in (key, certificate):
            monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
            tls.cache_clear()
            errors.append(run_load(server, load_of(requests=1)).requests[0].error)
        httpd.shutdown()
    tls.cache_clear()
    assert "certificate verify failed" in errors[0]
    assert errors[1] is None


def test_a_reply_that_is_cut_off_keeps_the_length_that_was_asked_for(monkeypatch):
    monkeypatch.setattr(driver, "MAX_OVERTIME_S", 0)
    with scripted(token_s=0.1) as server:
        run = run_load(probe(server.url), load_of(duration_s=0.2, concurrency=2, output_tokens=500))
    assert [(request.status, request.asked_tokens) for request in run.requests] == [("unfinished", 500)] * 2
