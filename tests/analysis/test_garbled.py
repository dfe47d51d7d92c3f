from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.analysis.garbled import Garbled, garbage_in


@pytest.mark.parametrize(
    "text",
    [
        "!" * 16,
        "The" + "!" * 60,
        " the" * 20,
        "Sure, " + "and so " * 30,
        "的" * 40,
        "0" * 32,
        ". , ; . - , . : , . ; , - . , ; : . ,",
        "ab\ufffd\ufffd c\ufffd\ufffdd e\ufffdfg\ufffd hij",
        "ungs тель 时间 ال การ 하는 ment ξη שלום orum",
    ],
)
def test_garbage_is_told_from_the_start_of_one_reply(text):
    assert garbage_in(text) == " ".join(text.split())[:40]


@pytest.mark.parametrize(
    "text",
    [
        "Yes." + "\n" * 200,
        "42",
        '{"a": [1, 2, 3], "b": {"c": null}}',
        "| name | size |\n|---|---|\n| bolt | 4 |\n| nut | 5 |",
        "def f(x):\n                if x:\n                        return [[x]]",
        "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12",
        "GPU 的 KV cache 用 FP8 存储, 而 vLLM 的 API 用 HTTP 和 JSON 传输。",
        "サーバーの GPU は α 版で、動作はとても安定しています。",
        "Ha ha ha, that is a good one! 😀😀",
    ],
)
def test_short_answers_code_tables_and_mixed_scripts_are_sound(text):
    assert garbage_in(text, tokens=200) is None


def test_no_stretch_of_real_prose_is_garbage():
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    assert [at for at in range(0, len(text), 7) for size in (20, 200) if garbage_in(text[at : at + size])] == []


def test_many_tokens_without_any_text_are_garbage():
    assert (garbage_in(" \n", tokens=64), garbage_in("", tokens=2)) == ("", None)


@given(st.text())
@pytest.mark.slow
def test_a_sample_is_short_and_printable(text):
    sample = garbage_in(text * 20) or ""
    assert len(sample) <= 40 and sample.isprintable()


@pytest.mark.parametrize(
    ("own", "usual", "worse"),
    [
        ((50, 100), (0, 100), True),
        ((3, 100), (0, 100), False),
        ((45, 100), (30, 100), False),
        ((100, 100), (30, 100), True),
        ((3, 4), (1, 4), False),
        ((100, 100), (100, 100), False),
    ],
)
def test_a_run_is_worse_only_beyond_what_the_baseline_garbles_by_itself(own, usual, worse):
    assert Garbled(*own).exceeds(Garbled(*usual)) == worse
