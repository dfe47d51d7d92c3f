import csv
import os
import time
from itertools import takewhile
from operator import eq

import pytest

from perwatt.client.driver import run_load
from perwatt.client.server import probe
from perwatt.records.errors import InputError
from perwatt.records.load import Load, RequestClass
from perwatt.router.usage import Usage
from tests.router.harness import call, chat, metric, router, until
from tests.standins.server import Fault, scripted

SYSTEM = {"role": "system", "content": "confidential wording " * 320}


def asking(text, **fields):
    return chat(messages=[SYSTEM, {"role": "user", "content": text}], **fields)


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_recording_has_times_lengths_and_sharing_and_nothing_of_the_users(tmp_path):
    path, headers = tmp_path / "day.csv", {"Authorization": "Bearer confidential", "X-Session-Id": "confidential"}
    script = lambda seen: Fault(500) if seen.body and seen.body.get("user") else None  # noqa: E731
    with scripted(script=script) as server, router(server, record=path) as url:
        call(url, asking("a " * 640, max_tokens=7), headers)
        call(url, asking("lengthier " * 320, max_tokens=5, stream=True, stream_options={"include_usage": True}))
        call(url, asking("c", user="fails"))
        call(url, path="/v1/models")
    rows = rows_of(path)
    assert [(row["prompt_tokens"], row["output_tokens"]) for row in rows[:2]] == [("1280", "7"), ("960", "5")]
    assert [row["status"] for row in rows] == ["ok", "ok", "500"]
    assert all(abs(float(row["timestamp"]) - time.time()) < 60 for row in rows)
    assert rows[0]["hash_ids"].split()[: 640 // 64] == rows[1]["hash_ids"].split()[: 640 // 64]
    assert rows[0]["hash_ids"].split()[-1] not in rows[1]["hash_ids"]
    assert not any(text in path.read_text() for text in ("confidential", "lengthier", "127.0.0.1"))


def test_a_second_start_adds_to_a_recording_under_other_hashes_and_leaves_any_other_file_alone(tmp_path):
    with scripted() as server:
        for _ in range(2):
            with router(server, record=tmp_path / "day.csv") as url:
                call(url, asking("a"))
        (notes := tmp_path / "notes.csv").write_text("mine")
        with pytest.raises(InputError, match="is no recording"), router(server, record=notes):
            pass
    first, second = (set(row["hash_ids"].split()) for row in rows_of(tmp_path / "day.csv"))
    assert (bool(first), first & second, notes.read_text()) == (True, set(), "mine")


def test_a_full_disk_fails_no_request_and_tears_no_row(tmp_path, monkeypatch):
    path, write, room = tmp_path / "day.csv", os.write, [10]

    def limited(descriptor, data):
        if not room[0]:
            raise OSError(28, "No space left on device")
        written = write(descriptor, data[: room[0]])
        room[0] -= written
        return written

    with scripted() as server, router(server, record=path) as url:
        monkeypatch.setattr("perwatt.router.record.os.write", limited)
        assert [call(url, asking("a")).status for _ in range(3)] == [200] * 3
        until(lambda: metric(url, "unrecorded_total") == 3)
        assert path.read_text().endswith("hash_ids\n")
        monkeypatch.undo()
        path.write_text("")  # to make room
        call(url, asking("b", max_tokens=9))
    assert [row["output_tokens"] for row in rows_of(path)] == ["9"]


@pytest.mark.parametrize(
    ("parts", "tokens"),
    [
        ([b'{"usage": {"prompt_tokens": 12, "completion_tok', b'ens": 34}}'], (12, 34)),
        ([b'data: {"usage":{"input_tokens":5,"output_tokens":0}}\n\n', b'data: {"usage":{"output_tokens":6}}'], (5, 6)),
        ([b"data: {}\n\n" * 4, b'data: {"text": "\\"completion_tokens\\": 99"}\n\ndata: [DONE]\n\n'], (None, 4)),
    ],
)
def test_tokens_come_from_the_usage_and_else_from_the_events(parts, tokens):
    usage = Usage()
    for part in parts:
        usage.feed(part)
    assert usage.tokens() == tokens


def test_a_replay_of_a_recording_has_its_lengths_and_shares_its_prefixes(tmp_path):
    def shared_words(server):
        texts = [" ".join(m["content"] for m in seen.body["messages"]).split() for seen in server.requests]
        return [
            max(len(list(takewhile(bool, map(eq, text, other)))) for other in texts[:n])
            for n, text in enumerate(texts)
            if n
        ]

    kind = RequestClass(concurrency=1, prompt_tokens=900, shared_prefix=600, prefix_groups=2, turns=2, output_tokens=3)
    with scripted() as live, router(live, record=tmp_path / "day.csv") as url:
        run_load(probe(url), Load(classes={"a": kind}, requests=12, duration_s=None, warmup_s=0))
    with scripted() as replayed:
        kind = RequestClass(trace=str(tmp_path / "day.csv"), concurrency=1)
        run_load(probe(replayed.url), Load(classes={"a": kind}, duration_s=None, warmup_s=0))
    assert [(s.prompt_tokens, s.output_tokens) for s in replayed.requests] == [
        (s.prompt_tokens, s.output_tokens) for s in live.requests
    ]
    assert shared_words(replayed) == pytest.approx(shared_words(live), abs=64 + 50)  # a block, and a piece of 256 bytes


@pytest.mark.parametrize("rotate", [os.remove, lambda path: path.rename(path.with_suffix(".1"))], ids=["rm", "mv"])
def test_a_recording_follows_its_path(tmp_path, rotate):
    path = tmp_path / "day.csv"
    with scripted() as server, router(server, record=path) as url:
        call(url, asking("a", max_tokens=3))
        until(lambda: rows_of(path))
        rotate(path)
        call(url, asking("a", max_tokens=4))
    assert [row["output_tokens"] for row in rows_of(path)] == ["4"]


def test_another_file_in_the_recordings_place_is_left_alone_and_the_loss_is_counted(tmp_path):
    with scripted() as server, router(server, record=(path := tmp_path / "day.csv")) as url:
        path.unlink()
        path.write_text("mine")
        assert call(url, asking("a")).status == 200
        until(lambda: metric(url, "unrecorded_total") == 1)
    assert path.read_text() == "mine"


def test_a_messages_reply_is_recorded_with_its_cached_tokens():
    usage = Usage()
    usage.feed(b'{"usage":{"input_tokens":5,"output_tokens":9,"cache_creation_input_tokens":70,')
    usage.feed(b'"cache_read_input_tokens":800}}')
    assert usage.tokens() == (875, 9)
