"""Traces that parse without trouble, but mean something other than their first reading."""

import json
from random import Random

import pytest

from perwatt.records.errors import InputError
from perwatt.records.load import Load, RequestClass
from perwatt.workload.sharing import repeated_share
from perwatt.workload.trace import read_trace
from perwatt.workload.trace_notes import trace_notes

MONDAY = 1_767_571_200  # a Unix time, on the minute


@pytest.fixture
def saved(tmp_path):
    def save(rows):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return str(path)

    return save


def shared_share(path):
    return repeated_share(Load(classes={"main": RequestClass(trace=path)}), {"main": len(read_trace(path))})


def codes(path):
    return [note.code for note in trace_notes(RequestClass(trace=path))]


def arrivals(start_s, count=200):
    rng = Random(start_s)
    return [{"ts": start_s + 3 * row + rng.random(), "isl": 50, "osl": 5} for row in range(count)]


@pytest.mark.parametrize("size", [1, 16, 48, 64, 512, 2048])
@pytest.mark.parametrize("with_remainder", [True, False])
def test_the_block_size_follows_from_the_ids_and_the_lengths(saved, size, with_remainder):
    lengths = Random(0).sample(range(2100, 9000), 12)
    counts = [-(-tokens // size) if with_remainder else tokens // size for tokens in lengths]
    rows = [{"ts": 0, "isl": t, "osl": 1, "hash_ids": list(range(n))} for t, n in zip(lengths, counts, strict=True)]
    assert read_trace(saved(rows)).blocks(0)[0] == ("0", size)


def test_ids_for_only_the_start_of_each_prompt_keep_the_default_size(saved):
    rows = [{"ts": 0, "isl": tokens, "osl": 1, "hash_ids": [1, 2]} for tokens in (3000, 3500, 4000)]
    assert read_trace(saved(rows)).blocks(0) == [("1", 512), ("2", 512)]


@pytest.mark.parametrize(("scope", "share"), [("local", 0), ("global", 0.5)])
def test_sessions_number_their_blocks_apart_unless_they_say_otherwise(saved, scope, share):
    requests = [{"t": 0, "in": 200, "out": 1, "hash_ids": [1, 2]}]
    path = saved([{"id": name, "block_size": 100, "hash_id_scope": scope, "requests": requests} for name in "ab"])
    assert [tokens for _, tokens in read_trace(path).blocks(0)] == [100, 100]
    assert shared_share(path) == share


@pytest.mark.parametrize("seed", range(5))
def test_logged_cache_hits_are_replayed_whichever_api_logged_them(saved, seed):
    rng, conversations, turns = Random(seed), [0] * 6, []
    for _ in range(120):
        cached = conversations[which := rng.randrange(6)] or (800 if turns else 0)  # 800 are a system prompt.
        conversations[which] = max(cached, 800) + rng.randrange(50, 900)
        turns.append((conversations[which], cached))
    chat = [{"prompt_tokens": p, "prompt_tokens_details": {"cached_tokens": c}} for p, c in turns]
    messages = [
        {"input_tokens": 3, "cache_read_input_tokens": c, "cache_creation_input_tokens": p - c - 3} for p, c in turns
    ]
    for usages in (chat, messages):
        path = saved({"ts": at, "usage": usage | {"output_tokens": 9}} for at, usage in enumerate(usages))
        trace = read_trace(path)
        assert list(trace.prompt_tokens) == [prompt for prompt, _ in turns]
        assert shared_share(path) == pytest.approx(sum(c // 16 * 16 for _, c in turns) / sum(p for p, _ in turns))
        assert codes(path) == []


def test_hits_that_no_earlier_row_can_explain_get_a_note(saved):
    assert codes(saved([{"ts": 0, "isl": 1000, "cached_tokens": 900, "osl": 1}])) == ["trace-hits-lost"]


@pytest.mark.parametrize("extra", [{"Requests/s": 2.5}, {"num_requests": 700}, {"QPS": "3 req/s"}, {}])
def test_a_dashboards_history_is_refused(saved, extra):
    rows = [{"time": MONDAY + 120 * step, "isl": 700.5 + step, "osl": 90} | extra for step in range(50)]
    with pytest.raises(InputError, match="every 2"):
        read_trace(saved(rows))


@pytest.mark.parametrize(
    "rows",
    [
        [{"time": 120 * step, "isl": 7, "osl": 9} for step in range(50)],
        [{"time": MONDAY + 2 * step, "isl": 7, "osl": 9, "request_rate": 0.5} for step in range(50)],
        [row | {"rpm": 600} for row in arrivals(MONDAY, 50)],
    ],
)
def test_regular_requests_and_logged_limits_are_no_dashboard(saved, rows):
    assert len(read_trace(saved(rows))) == 50


@pytest.mark.parametrize("stray_s", [0, MONDAY - 4 * 86400, MONDAY + 86400])
@pytest.mark.parametrize("per_second", [1, 1000])
def test_a_stray_row_is_left_out_with_a_note(saved, stray_s, per_second):
    rows = arrivals(MONDAY) + arrivals(stray_s, 1)
    trace = read_trace(path := saved(row | {"ts": row["ts"] * per_second} for row in rows))
    assert (len(trace), trace.strays, codes(path)) == (200, 1, ["trace-stray-rows"])
    assert trace.span_s == pytest.approx(597, abs=1)


def test_a_recording_that_was_resumed_keeps_its_rows_and_names_the_gap(saved):
    trace = read_trace(path := saved(arrivals(MONDAY) + arrivals(MONDAY + 2 * 86400)))
    assert (len(trace), codes(path)) == (400, ["trace-gap"])
    assert codes(saved(arrivals(MONDAY))) == []


def test_the_share_of_estimated_rows_is_noted(saved):
    sources = ["usage", "estimate", "usage", "usage"]
    path = saved({"ts": 0, "isl": 5, "osl": 5, "token_source": source} for source in sources)
    assert (read_trace(path).estimated, codes(path)) == (1, ["trace-estimated"])
