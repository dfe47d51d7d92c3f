import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.feed import rows
from perwatt.feed.rows import Defaults, read_lines, row_of

HI = [{"role": "user", "content": "hi"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def row(value, **defaults):
    return row_of((7, value if isinstance(value, bytes) else json.dumps(value).encode()), Defaults(**defaults))


@pytest.mark.parametrize(
    ("line", "defaults", "expected"),
    [
        (
            {"custom_id": "a", "method": "POST", "url": CHAT, "body": {"model": "own", "messages": HI, "stream": True}},
            {"model": "m"},
            ("a", CHAT, {"model": "own", "messages": HI}),
        ),
        ({"id": 0, "messages": HI, "seed": 1}, {"model": "m"}, ("0", CHAT, {"messages": HI, "seed": 1, "model": "m"})),
        ({"prompt": "hi"}, {"max_tokens": 5}, ("line-7", COMPLETIONS, {"prompt": "hi", "max_tokens": 5})),
        ({"id": 2.0, "messages": None, "prompt": "hi"}, {}, ("2", COMPLETIONS, {"prompt": "hi"})),
        ("hi", {"chat": True}, ("line-7", CHAT, {"messages": HI})),
        (b"{not json", {"text": True}, ("line-7", COMPLETIONS, {"prompt": "{not json"})),
        ({"input": "hi"}, {"max_tokens": 5}, ("line-7", "/v1/embeddings", {"input": "hi"})),
    ],
)
def test_each_form_of_row_becomes_a_request(line, defaults, expected):
    made = row(line, **defaults)
    assert (made.custom_id, made.path, json.loads(made.body)) == expected


@pytest.mark.parametrize(
    ("line", "custom_id", "cause"),
    [
        ('"a"'.encode("utf-16-le"), "line-7", "not UTF-8"),
        (b'{"prompt": ', "line-7", "truncated"),
        (b'{"prompt": "\xe9"}', "line-7", "not UTF-8"),
        (b'{"a":' + b"[" * 9999 + b"]" * 9999 + b"}", "line-7", "nests"),
        ({"custom_id": ["a"], "prompt": "hi"}, "line-7", "custom_id"),
        ({"custom_id": "a", "question": "hi"}, "a", '"prompt"'),
        ({"custom_id": "a", "body": "hi"}, "a", '"body" must'),
        ({"custom_id": "a", "method": "GET", "body": {}}, "a", "POST"),
        *(
            ({"custom_id": "a", "url": url, "body": {}}, "a", '"url" must')
            for url in ("/sleep", "http://a/v1/completions", "/../v1/completions", "/a\r\n/completions", 5)
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_says_what_is_wrong_and_keeps_its_id(line, custom_id, cause):
    made = row(line)
    assert made.custom_id == custom_id
    assert made.fault.startswith("Line 7:")
    assert cause in made.fault


@given(st.binary(), st.sampled_from([b"", b'"', b'{"prompt":', b'{"id":', b'{"body":{},"url":']))
def test_any_line_is_a_request_or_a_fault(data, start):
    made = row(start + data)
    assert bool(made.fault) != bool(made.body)


@given(
    st.lists(st.sampled_from([b"", b" ", b"a", b"a \x85\xff", b"x" * 30])),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.integers(1, 9),
    st.booleans(),
)
def test_lines_are_the_same_however_the_reads_fall(lines, newline, read_bytes, ends_whole):
    reading, writing = os.pipe()
    os.write(writing, b"\xef\xbb\xbf" + newline.join(lines) + newline * ends_whole)
    os.close(writing)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "READ_BYTES", read_bytes)
        patch.setattr(rows, "MAX_LINE_BYTES", 20)
        found = [line for read in read_lines(reading, "a") for line in read]
    os.close(reading)
    assert found == [(n, None if len(line) > 20 else line.strip()) for n, line in enumerate(lines, 1) if line.strip()]
