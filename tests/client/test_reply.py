# ruff: noqa: E501 (one case a line)
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.analysis.latency import latency_s
from perwatt.client.outcome import Ledger, outcome_of
from perwatt.client.reply import MAX_FRAME_BYTES, Reply, Window
from perwatt.client.server import Scale
from perwatt.workload.request import Request

DONE = b"data: [DONE]\n\n"


def frame(value):
    return b"data: %b\n\n" % json.dumps(value, ensure_ascii=False).encode()


def usage(tokens):
    return {} if tokens is None else {"usage": {"prompt_tokens": 7, "completion_tokens": tokens}}


def chat(content=None, finish=None, total=None, **delta):
    return frame({"choices": [{"delta": {"content": content, **delta}, "finish_reason": finish}], **usage(total)})


def completion(text, finish=None, total=None):
    return frame({"choices": [{"text": text, "finish_reason": finish}], **usage(total)})


def last(total):
    return frame({"choices": [], **usage(total)})


def read(*reads, status=200, whole=True, window=None, close=True):
    """Read number n arrives at n seconds."""
    reply = Reply(window or Window(start_s=0))
    reply.status = status
    for second, data in enumerate(reads, 1):
        reply.feed(data, second)
    if close:
        reply.close(len(reads), whole=whole)
    return reply


def record(reply):
    return outcome_of(Request(class_name="c", prompt_tokens=9, output_tokens=9), reply, Scale(), 0, 99).record


def tool(**function):
    return chat(tool_calls=[{"index": 0, "function": function}])


ROLE = chat("", role="assistant")
# In each, the first token arrives in the second read and the third in the fourth.
THREE_TOKENS = {
    "usage in a chunk of its own": [ROLE, chat("a"), chat("b"), chat("c", "length"), last(3), DONE],
    "a role chunk with null": [chat(role="assistant"), chat("a"), chat("b"), chat("c"), chat(finish="stop"), last(3)],
    "running usage": [chat("", total=0), *(chat("a", total=n) for n in (1, 2, 3)), chat("", "stop", 3), DONE],
    "usage beside the last choice": [b":\n", *map(completion, "abc"), completion("", "length", 3), DONE],
    "usage inside the choice": [ROLE, *map(chat, "abc"), frame({"choices": [{"finish_reason": "stop", **usage(3)}]})],
    "reasoning": [ROLE, chat(reasoning="a"), chat(reasoning="b"), chat("c"), last(3), DONE],
    "reasoning_content": [ROLE, chat(reasoning_content="a"), chat("b"), chat("c"), last(3), DONE],
    "tool calls": [ROLE, tool(name="f"), tool(arguments="{"), tool(arguments="}"), last(3), DONE],
    "special tokens without text": [ROLE, *(chat("", total=n) for n in (1, 2, 3)), last(3), DONE],
    "comments and fields": [b": ping\n\nretry: 5\n", b"event: message\nid: 1\n" + chat("a"), *map(chat, "bc"), last(3), DONE],
    "no space after data": [part.replace(b"data: ", b"data:") for part in (ROLE, *map(chat, "abc"), last(3), DONE)],
    "a frame over two lines": [ROLE, chat("a").replace(b" [", b"\ndata: ["), chat("b"), chat("c"), last(3), DONE],
    "half a character": [ROLE, chat("@").replace(b"@", b"\xe2\x82"), chat("@").replace(b"@", b"\\ud83d"), chat("c"), last(3), DONE],
    "no line end at the end": [ROLE, *map(chat, "abc"), last(3), b"data: [DONE]"],
}  # fmt: skip


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("shape", THREE_TOKENS)
def test_every_shape_of_stream_gives_the_same_record(shape, line_end):
    got = record(read(*(part.replace(b"\n", line_end) for part in THREE_TOKENS[shape])))
    assert (got.status, got.prompt_tokens, got.output_tokens, got.token_source) == ("ok", 7, 3, "usage")
    assert (got.first_token_s, got.last_token_s, latency_s(got, "tpot")) == (2, 4, 1)


@given(
    texts=st.lists(st.text('a é€😀\n\r"\\:\u2028', min_size=1, max_size=4), min_size=1, max_size=6),
    running=st.booleans(),
    line_end=st.sampled_from([b"\n", b"\r\n"]),
    steps=st.lists(st.integers(1, 90), min_size=1, max_size=8),
)
def test_any_cutting_of_a_stream_into_reads_gives_the_same_tokens(texts, running, line_end, steps):
    frames = [chat(text, total=2 * n if running else None) for n, text in enumerate(texts, 1)]
    rest = b"".join([b": hello\n\n", ROLE, *frames, last(2 * len(texts)), DONE]).replace(b"\n", line_end)
    reads = []
    while rest:
        step = steps[len(reads) % len(steps)]
        reads.append(rest[:step])
        rest = rest[step:]
    reply = read(*reads)
    assert (reply.failure, reply.texts, record(reply).output_tokens) == (None, texts, 2 * len(texts))


@given(st.lists(st.sampled_from([b"data:", b" ", b"\n", b"{", b"}", b'"choices":', b"[", b"]", b"1", b"\xff", DONE])))
def test_no_jumble_of_bytes_is_a_success_or_an_exception(parts):
    assert read(*parts).failure


@pytest.mark.parametrize("running", [True, False])
def test_four_tokens_a_chunk_count_as_four_in_the_total_and_in_tpot_the_first_chunk_included(running):
    chunks = [chat(" a b c d", total=4 * n if running else None) for n in (1, 2, 3)]
    got = record(read(*chunks, last(12), DONE))
    assert (got.output_tokens, got.first_chunk_tokens) == (12, 4)
    assert latency_s(got, "tpot") == 2 / 8


def test_usage_beside_an_empty_last_choice_is_no_running_total():
    got = record(read(chat(" a b"), chat(" c d"), chat(total=4), DONE))
    assert (got.output_tokens, got.first_chunk_tokens, got.last_token_s) == (4, 2, 2)


def test_a_first_chunk_of_one_token_before_longer_ones_counts_as_one():
    got = record(read(chat(" the"), chat(" one two six ten"), chat(" one two six ten"), last(9), DONE))
    assert latency_s(got, "tpot") == 2 / 8


@pytest.mark.parametrize("running", [True, False])
def test_tokens_count_by_when_they_arrive_in_the_window(running):
    chunks = [chat("abc", total=3 * n if running else None) for n in range(1, 7)]
    assert record(read(*chunks, last(18), DONE, window=Window(2.5, 4.5))).window_tokens == 6


def test_reasoning_under_both_names_is_read_once():
    assert read(chat(reasoning="a", reasoning_content="a"), DONE).texts == ["a"]


def test_a_reply_that_is_not_streamed_has_no_tpot():
    body = json.dumps({"choices": [{"message": {"content": "a b"}, "finish_reason": "stop"}], **usage(2)}, indent=1)
    got = record(read(body.encode()))
    assert (got.status, got.output_tokens, latency_s(got, "tpot")) == ("ok", 2, None)


def test_a_usage_of_zero_beside_text_is_no_usage():
    got = record(read(chat("a", total=0), chat("b", total=0), last(0), DONE))
    assert (got.output_tokens, got.token_source) == (2, "chunks")


@pytest.mark.parametrize(
    ("reads", "options", "cause"),
    [
        ([chat("a"), frame({"error": {"message": "engine died"}}), DONE], {}, "server-error: engine died"),
        ([frame({"object": "error", "message": "bad"}), DONE], {}, "server-error: bad"),
        ([chat("a"), b'error: {"message": "full"}\n\n', DONE], {}, "server-error: full"),
        ([chat("a"), b"event: error\ndata: overloaded\n\n", DONE], {}, "server-error: overloaded"),
        ([b'{"error": "no such model"}'], {}, "server-error: no such model"),
        ([b'{"error": {"message": "too long"}}'], {"status": 400}, "http: too long"),
        ([b"<h1>Bad\n\x1b[2J</h1>"], {"status": 502}, "http: <h1>Bad?[2J</h1>"),
        ([b"<html>Sign in</html>"], {}, "malformed"),
        ([ROLE, chat("a")], {}, "closed"),
        ([ROLE, chat("a", "length")], {"whole": False}, "closed"),
        ([ROLE, DONE], {}, "no-tokens"),
        ([chat("a"), chat("", "abort"), DONE], {}, "server-error"),
        ([chat("a"), b'data: {"choices": oops}\n\n', DONE], {}, "malformed"),
        ([chat("a"), b'data: {"choices": [\n\n', DONE], {}, "malformed"),
        ([b"data: " + b"x" * MAX_FRAME_BYTES], {}, "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_reply_is_a_failure_with_its_cause(reads, options, cause):
    got = record(read(*reads, **options))
    assert got.status == "failed"
    kind, _, quoted = cause.partition(": ")
    assert (got.failure.kind, got.failure.status) == (kind, options.get("status"))
    assert quoted in got.failure.text
    assert latency_s(got, "ttft") is None


def with_reasoning(total, reasoning):
    details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
    return frame({"choices": [], "usage": {"completion_tokens": total} | details}) + DONE


@pytest.mark.parametrize(
    ("thoughts", "total", "reasoning", "ttft_s"),
    [
        ([b"\n"] * 6, 10, 6, 7),
        ([chat(reasoning_details=[{"type": "reasoning.encrypted", "data": "AA"}])] * 6, 10, 6, 7),
        ([chat(reasoning_details=[{"type": "reasoning.text", "text": "so"}])] * 6, 10, 6, 1),
        ([chat(reasoning="so", reasoning_details=[{"text": "so"}])] * 6, 10, 6, 1),
        ([chat("so")] * 5 + [chat("</think>")], 10, 6, 1),
        ([b"\n"] * 6, 4, 6, 7),
    ],
    ids=["hidden", "encrypted", "details", "under two names", "as content", "counted apart"],
)
def test_a_token_a_second_is_a_tpot_of_a_second_however_reasoning_is_sent(thoughts, total, reasoning, ttft_s):
    got = record(read(*thoughts, *[chat("ok")] * 4, with_reasoning(total, reasoning)))
    assert (got.output_tokens, latency_s(got, "ttft"), latency_s(got, "tpot")) == (total, ttft_s, 1)


def test_the_hidden_reasoning_of_finished_replies_does_not_flatter_an_unfinished_one():
    request, ledger = Request(class_name="c", prompt_tokens=9, output_tokens=9), Ledger()
    ledger.add(outcome_of(request, read(*[chat("ok")] * 4, with_reasoning(20, 16)), Scale(), 0, 5))
    ledger.add(outcome_of(request, read(*[chat("ok")] * 3, close=False), Scale(), 0, 3))
    ledger.settle(None)
    assert [latency_s(each, "tpot") for each in ledger.records] == [1, 1]
