"""The client against real engines, their recorded replies, and public traces."""

import csv
import re

import pytest

from perwatt.analysis.summary import summarize
from perwatt.client.driver import run_load
from perwatt.client.reply import Reply
from perwatt.client.server import probe
from perwatt.records.load import Load, RequestClass
from perwatt.workload.prompts import read_prompts
from perwatt.workload.trace import read_trace
from tests.doctor.runs import run_findings
from tests.real.installed import running

pytestmark = pytest.mark.engines


def replayed(path, step):
    head, body = re.split(rb"\r?\n\r?\n", path.read_bytes().removeprefix(b"HTTP/1.1 100 Continue\r\n\r\n"), maxsplit=1)
    reply = Reply()
    reply.status = int(head.split()[1])
    for start in range(0, len(body), step):
        reply.feed(body[start : start + step], start)
    reply.close(len(body))
    return reply, body


@pytest.mark.parametrize("step", [1, 7, 1 << 20])
@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_every_recorded_reply_gives_the_servers_own_count_or_its_error(shared, engine, step):
    names = r"chat-|completions-|err-|ngram-chat|priority-|stream-cut|unknown-field"
    paths = [path for path in (shared / "data/servers" / engine).glob("*.http") if re.match(names, path.name)]
    assert len(paths) >= 18
    for path in paths:
        reply, body = replayed(path, step)
        counts = re.findall(rb'"completion_tokens":(\d+)', body)
        if reply.status != 200:
            message = re.search(rb'"message":"([^"\\]{1,40})', body)[1].decode()
            assert reply.failure.text.startswith(f"HTTP {reply.status}: {message.strip()}"), path
        elif path.stem == "stream-cut-by-sigterm":
            assert reply.failure.kind == "closed"
        elif counts:
            assert (reply.failure, reply.usage.completion_tokens) == (None, int(counts[-1])), path
        else:
            assert (reply.failure, reply.count) == (None, len(re.findall(rb'"content":"[^"]', body))), path


def test_speculation_is_counted_by_tokens_and_not_by_chunks(shared):
    reply, _ = replayed(shared / "data/servers/vllm/ngram-chat-stream.http", 1 << 20)
    assert (reply.count, reply.count_at_first) == (48, 1)
    assert len(reply.texts) < 20


@pytest.mark.parametrize(
    ("name", "rows", "minutes"),
    [
        ("AzureLLMInferenceTrace_code.csv", 2000, 14),
        ("AzureLLMInferenceTrace_conv.csv", 2000, 7),
        ("mooncake_conversation_trace.jsonl", 2000, 11),
        ("burstgpt_3_rows.csv", 3, 2),
    ],
)
def test_public_traces_have_their_published_size(shared, name, rows, minutes):
    trace = read_trace(str(shared / "data/traces" / name))
    assert (len(trace), round(trace.span_s / 60)) == (rows, minutes)


@pytest.mark.parametrize(("name", "count"), [("openai_example_batch.jsonl", 2), ("sharegpt_format.json", 10)])
def test_public_prompt_files_are_read_whole(shared, name, count):
    assert len(read_prompts(str(shared / "data/traces" / name))) == count


def test_llama_cpp_counts_the_lengths_of_azure_rows_template_included(shared, llama_command, tmp_path):
    path = shared / "data/traces/AzureLLMInferenceTrace_conv.csv"
    rows = list(csv.DictReader(path.read_text().splitlines()))[:5]
    load = Load(classes={"main": RequestClass(trace=str(path), speedup=5)}, duration_s=None, requests=5, warmup_s=0)
    with running([*llama_command, "-c", "8192", "-np", "4", "--metrics"], tmp_path) as url:
        run = run_load(probe(url), load, metrics_urls=[url])
    assert [r.prompt_tokens for r in run.requests] == pytest.approx([int(r["ContextTokens"]) for r in rows], rel=0.03)
    assert [r.output_tokens for r in run.requests] == [int(row["GeneratedTokens"]) for row in rows]
    assert not {"tokens-disagree", "cache-warm"} & {finding.code for finding in run_findings(run)}


def test_natural_prompts_have_about_the_length_that_was_asked_for(llama_command, tmp_path):
    classes = {"main": RequestClass(concurrency=2, prompt_tokens=500, output_tokens=4, text="natural")}
    with running([*llama_command, "-c", "2048", "-np", "2"], tmp_path) as url:
        run = run_load(probe(url), Load(classes=classes, duration_s=None, requests=4, warmup_s=0))
    assert [r.prompt_tokens for r in run.requests] == pytest.approx([500] * 4, rel=0.08)


def test_token_totals_equal_vllms_counters_and_a_repeated_seed_finds_a_cold_cache(vllm_url):
    classes = {api: RequestClass(prompt_tokens=200, output_tokens=8, api=api) for api in ("chat", "completions")}
    load = Load(classes=classes, duration_s=None, requests=2, warmup_s=0)
    for _ in range(2):
        run = run_load(probe(vllm_url), load, metrics_urls=[vllm_url])
        summary, (first, *_, last) = summarize(run), run.engines[0].samples
        assert summary.output_tokens == last.output_tokens - first.output_tokens == 32
        assert summary.prompt_tokens == last.prompt_tokens - first.prompt_tokens == pytest.approx(800, rel=0.01)
        assert last.cache_hits - first.cache_hits <= 2 * 32  # at most the chat template
