import inspect
import random
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.analysis.output_checks import OutputSample, Recall, judge_output, loop_start
from tests.analysis.texts import LOOP, prose


def sample(*texts, recalled=4):
    recall = [Recall("48213", "It is 48,213." if place < recalled else "A locker.") for place in range(4)]
    return OutputSample(long=list(texts), recall=recall)


def sound(seed=0):
    return [prose(seed + place) for place in range(4)]


def soup(alphabet, seed=0):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(alphabet, k=draw.randint(4, 9))) for _ in range(400))


@pytest.mark.parametrize("baseline", [None, sample(*sound())])
def test_other_words_are_no_fault(baseline):
    assert judge_output(baseline, sample(*sound(seed=10))) is None


def test_a_loop_that_begins_after_500_tokens_is_caught_with_a_sample():
    reason = judge_output(sample(*sound()), sample(*(text[:2200] + LOOP for text in sound())))
    assert "4 of 4 replies fell into a loop (baseline: 0)" in reason
    assert "The tide comes in" in reason


@pytest.mark.parametrize(
    "loop",
    [
        "!" * 2000,
        "\n" * 2000,
        "潮水又涨了上来。" * 200,
        "".join(f"{n}. Water the beans early each morning.\n" for n in range(60)),
    ],
    ids=["one sign", "blank lines", "Chinese", "numbered"],
)
def test_loops_need_no_sentences_nor_spaces(loop):
    assert 2000 <= loop_start(prose(0)[:2000] + loop) <= 2400


def test_a_model_that_loops_by_itself_is_not_blamed_on_the_setting():
    loopy = [LOOP, LOOP, *sound()[:2]]
    assert judge_output(None, sample(*loopy))
    assert judge_output(sample(*loopy), sample(*reversed(loopy))) is None
    assert judge_output(sample(*sound()), sample(LOOP, *sound()[1:])) is None


def test_a_model_that_always_loops_in_the_end_is_judged_by_how_far_it_gets():
    def looping_after(characters):
        return sample(*(text[:characters] + LOOP for text in sound()))

    assert judge_output(looping_after(2800), looping_after(1600)) is None
    assert "after 400 characters on average (baseline: 2,800)" in judge_output(looping_after(2800), looping_after(300))


@pytest.mark.parametrize("alphabet", ["abcdefghijklmnopqrstuvwxyz", "aeжд漢字ก#\ufffd", "#$%&*+=<>~^"])
@pytest.mark.parametrize("baseline", [None, sample(*sound())])
def test_gibberish_is_caught(alphabet, baseline):
    assert "gibberish" in judge_output(baseline, sample(prose(1)[:1500] + soup(alphabet), *sound()[1:]))


def test_filler_that_never_quite_repeats_is_gibberish():
    draw = random.Random(0)
    filler = "".join(
        draw.choice(["\n", "\n", ","]) * draw.randint(1, 30) + draw.choice(["", " the"]) for _ in range(70)
    )
    assert "gibberish" in judge_output(sample(*sound()), sample(filler, *sound()[1:]))


def test_a_late_fault_of_one_character_tokens_is_caught():
    assert judge_output(sample(*sound()), sample(*(text[:2300] + "!" * 500 for text in sound())))


def test_a_table_or_some_code_among_the_prose_is_no_fault():
    table = "".join(f"| {n:<12} | {n * 37 % 101:>10} kg |\n" for n in range(12))
    code = inspect.getsource(textwrap.TextWrapper._wrap_chunks)
    assert judge_output(sample(*sound()), sample(prose(1)[:2000] + table, prose(2)[:2000] + code, *sound()[2:])) is None


def test_a_language_is_judged_by_the_baselines_own_words():
    def other(seed):
        return [text.translate({code: code + 0x3CF for code in range(97, 123)}) for text in sound(seed)]  # Cyrillic

    assert judge_output(sample(*other(0)), sample(*other(10))) is None


def test_an_empty_reply_is_caught():
    assert "were empty" in judge_output(sample(*sound()), sample(" \n", *sound()[1:]))


@pytest.mark.parametrize(
    ("before", "after", "bad"), [(4, 4, False), (4, 3, True), (3, 2, False), (3, 1, True), (0, 0, False)]
)
def test_recall_is_held_against_the_baselines_own(before, after, bad):
    reason = judge_output(sample(*sound(), recalled=before), sample(*sound(), recalled=after))
    assert ('In place of 48213 it said: "A locker."' in (reason or "")) == bad


@given(
    st.lists(st.tuples(st.text("ab the\n\x00漢ж\ufffd#", max_size=60), st.integers(0, 40)), max_size=3),
    st.integers(0, 4),
)
def test_a_setting_that_changes_nothing_always_passes(parts, recalled):
    same = sample(*(text * times for text, times in parts), recalled=recalled)
    assert judge_output(same, same) is None
