import json

import pytest

from perwatt.records.errors import InputError
from perwatt.records.load import Distribution, Load, RequestClass
from perwatt.workload.check import check_load, too_long
from perwatt.workload.prompts import read_prompts

ASKED = [{"role": "user", "content": "Why\u2028é?"}]


@pytest.fixture
def saved(tmp_path):
    def save(name, *rows):
        lines = [row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows]
        (tmp_path / name).write_text("\ufeff" + "\r\n\r\n".join(lines), newline="")
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("p.txt", "Why\u2028é? "),
        ("p.jsonl", '"Why\u2028é?"'),
        ("p.jsonl", {"Prompt": "Why\u2028é?"}),
        ("p.jsonl", {"messages": [ASKED[0] | {"role": "User "}, {"role": "Assistant", "content": "So."}]}),
        ("p", {"messages": [*ASKED, {"role": "assistant", "content": "So."}]}),
        ("p.jsonl", {"custom_id": "1", "body": {"model": "other", "messages": ASKED}}),
        ("p.jsonl", {"conversations": [{"from": "gpt", "value": "Hi"}, {"from": "Human", "value": "Why\u2028é?"}]}),
    ],
)
def test_each_format_gives_the_same_prompts(saved, name, row):
    assert [prompt.messages for prompt in read_prompts(saved(name, row, row))] == [ASKED, ASKED]


def test_a_batch_file_keeps_its_fields_and_its_limit(saved):
    (prompt,) = read_prompts(saved("b.jsonl", {"body": {"messages": ASKED, "max_tokens": 9, "temperature": 0}}))
    assert (prompt.output_tokens, prompt.stops_itself, prompt.fields) == (9, True, {"temperature": 0})


TOOL = {"name": "weigh", "parameters": {}}


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Why?"},
        {"Question": "Why?"},
        {"messages": [{"role": "user", "content": "Why?"}]},
        {"conversations": [{"from": "human", "value": "Why?"}]},
    ],
)
@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: {"body": row}, lambda row: {"data": [row], "page": 1}])
def test_a_rows_system_prompt_context_and_tools_are_sent_in_every_form(saved, row, wrap):
    beside = {"system_prompt": "Be brief.", "context": ["It rained.", "It froze."], "tools": json.dumps([TOOL])}
    (prompt,) = read_prompts(saved("p.jsonl", wrap(row | beside)))
    assert [tuple(message.values()) for message in prompt.messages] == [
        ("system", "Be brief."),
        ("user", "Why?\n\nIt rained.\n\nIt froze."),
    ]
    assert prompt.fields == {"tools": [{"type": "function", "function": TOOL}]}


def test_sharegpt_gives_the_answers_length_and_the_later_questions(saved):
    turns = [{"from": who, "value": text} for who, text in [("human", "One"), ("gpt", "x" * 80), ("human", "Two")]]
    (prompt,) = read_prompts(saved("s.json", [{"conversations": turns}, {"conversations": []}]))
    assert (prompt.output_tokens, prompt.follow_ups) == (20, ["Two"])


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("p.jsonl", [{"prompt": "a"}, {"title": "b"}], "line 3 has no text"),
        ("p.jsonl", [{"prompt": "a"}, "{oops"], "line 3"),
        ("p.jsonl", [{"prompt": "a", "max_tokens": 0}], "whole number from 1"),
        ("p.json", ['[\n{"prompt": "a"},\n]'], "line 3"),
        ("p.json", [[{"conversations": [{"from": "humen", "value": "a"}]}]], 'item 1.*Did you mean "human"'),
        ("p.txt", [" "], "is empty"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(saved, name, rows, message):
    with pytest.raises(InputError, match=message):
        read_prompts(saved(name, *rows))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ({"trace": "no-such-file.csv"}, "No such file"),
        ({"prompt_tokens": Distribution(distribution="normal", mean=5)}, "needs mean and stddev"),
        ({"output_tokens": Distribution(distribution="uniform", min=5, max=2)}, "above max"),
        ({"shared_prefix": 300}, "part of prompt_tokens"),
        ({"fields": {"stream": False}}, "stream"),
        ({"headers": {"X A": "b"}}, "as a name"),
        ({"tenant": "a\r\nb"}, "line break"),
        ({"rate": 1e6}, "above the limit"),
    ],
)
def test_a_bad_class_is_refused_before_anything_starts(kind, message):
    with pytest.raises(InputError, match=message):
        check_load(Load(classes={"main": RequestClass(**kind)}))


def test_times_that_are_taken_for_milliseconds_are_said_to_be(saved):
    def notes(time):
        trace = saved(f"{time}.csv", f"{time},input_length,output_length", "0,1,1", "2,1,1")
        return check_load(Load(classes={"main": RequestClass(trace=trace)}, duration_s=None))

    assert "milliseconds" in notes("timestamp")[0]
    assert notes("timestamp_s") == []


def test_requests_too_long_for_the_model_are_reported_and_refused_if_none_fits(saved):
    trace = saved("t.csv", "time,isl,osl", "0,90,10", "1,91,10", "2,500,1")
    load = Load(classes={"main": RequestClass(trace=trace)}, duration_s=None)
    assert too_long(load, 501) == too_long(load, None) == []
    assert too_long(load, 100)[0].startswith('2 of 3 requests of class "main" are too long')
    with pytest.raises(InputError, match="the longest has 501"):
        too_long(load, 99)
