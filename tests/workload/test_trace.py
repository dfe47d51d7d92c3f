# ruff: noqa: E501 (one case a line)
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.records.errors import InputError
from perwatt.workload import trace, trace_rows
from perwatt.workload.trace import read_trace

HEADER = "time,prompt_tokens,output_tokens\n"
ROWS = [(0, 1374, 44), (1.5, 96, 1000)]


@pytest.fixture(params=[trace_rows.BATCH_ROWS, 1], ids=["one batch", "a batch a row"])
def read(tmp_path, request, monkeypatch):
    monkeypatch.setattr(trace_rows, "BATCH_ROWS", request.param)

    def rows(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        got = read_trace(str(path))
        times = [round(time - got.times_s[0], 3) for time in got.times_s]
        return list(zip(times, got.prompt_tokens, got.output_tokens, strict=True))

    return rows


SAME = {
    "azure": "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.6800000,1374,44\r\n2023-11-16 18:15:48.1800000,96,1000\r\n",
    "mooncake": '{"timestamp": 0, "input_length": 1374, "output_length": 44}\n\n{"timestamp": 1500, "input_length": 96, "output_length": 1000}',
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,a,1374,44,1\n6,a,9,0,9\n6.5,a,96,1000,1\n",
    "a list with usage": json.dumps([{"created": 1.7e9 + t, "usage": {"prompt_tokens": p, "completion_tokens": o}} for t, p, o in ROWS], indent=1),
    "tabs, other order": "OSL\tISL\tArrival Time (ms)\n44\t1374\t0\n1000\t96\t1500\n",
    "semicolons": "\ufeffsep=;\nTime;Input Tokens;Output Tokens\n0;1.374;44\n1,5;96;1.000\n;;\n",
    "thousands": HEADER + '0,"1,374",44\n1.5,96,1 000\n',
    "floats": HEADER + "0.0,1374.0,44.000\n1.5e0,96.0,1000.000\n",
    "title, blanks and padding": "Requests, by time\n\n time , prompt_tokens , output_tokens ,\n\n 0 , 1374 , 44 ,\n# note\n1.5,96,1000\n",
    "a total": HEADER + "0,1374,44\n1.5,96,1000\nTotal,1470,1044\n",
    "units in cells": HEADER + "0 s,1374,44\n1500ms,96,1000\n",
    "pasted": '```json\n// two\n{"ts": 0, "isl": 1374, "osl": 44}\n{"ts": 1.5, "isl": 96, "osl": 1000}\n```\n',
    "joined files": f"{HEADER}0,1374,44\n{HEADER}1.5,96,1000\n",
    "newest first": HEADER + "1.5,96,1000\n0,1374,44\n",
    "unix milliseconds": HEADER + "1700000000000,1374,44\n1700000001500,96,1000\n",
    "unix nanoseconds": HEADER + "1700000000000000000,1374,44\n1700000001500000000,96,1000\n",
    "zones": HEADER + "2024-02-01T10:00:00Z,1374,44\n2024-02-01T11:00:01.5+01:00,96,1000\n",
    "day first": HEADER + "12.02.2024 23:59:59,1374,44\n13.02.2024 00:00:00.5,96,1000\n",
    "month first": HEADER + "2/12/24 11:59:59 PM,1374,44\n2/13/24 12:00:00.5 AM,96,1000\n",
    "one day, either way": HEADER + "01/02/2024 10:00:00,1374,44\n01/02/2024 10:00:01.5,96,1000\n",
    "past midnight": HEADER + "23:59:59,1374,44\n00:00:00.5,96,1000\n",
    "prompts like comments": 'text,' + HEADER + '# Title,0,1374,44\n# a note, with commas,,\n"```py\nx = 1,2",1.5,96,1000\n',
    "a prompt called Total": "text," + HEADER + "// a,0,1374,44\nTotal,1.5,96,1000\nTotal,1.5,1470,1044\nSum,,1,1\n",
    "a row that is commented out": HEADER + "0,1374,44\n#1,5,5\n1.5,96,1000\n",
    "a long prompt": f"text,{HEADER}{'word ' * 40_000},0,1374,44\nb,1.5,96,1000\n",
    "Windows-1252 in a column that is not read": f"text,{HEADER}café,0,1374,44\nb,1.5,96,1000\n".encode("cp1252"),
    "no separators": HEADER + "20240201235959000,1374,44\n20240202000000500,96,1000\n",
    "no separators but one": HEADER + "20240201_235959,1374,44\n20240202_000000.5,96,1000\n",
    "date beside time": "Time,ISL,OSL,Start Date\n11:59:59 PM,1374,44,2/12/2024 0:00\n12:00:00.5 AM,96,1000,2/13/2024 0:00\n",
    "past midnight, with AM": HEADER + "11:59:59 PM,1374,44\n12:00:00.5 AM,96,1000\n",
    "summer time ends": HEADER + "2024-11-03 01:59:59 -0700 PDT,1374,44\n2024-11-03 01:00:00.5 -0800 PST,96,1000\n",
    "as JavaScript prints it": HEADER + "Sun Mar 31 2024 01:59:59 GMT+0100 (Central European Time),1374,44\nSun Mar 31 2024 03:00:00.5 GMT+0200 (Central European Summer Time),96,1000\n",
    "as date prints it": HEADER + "Sun Mar 31 02:59:59 BST 2024,1374,44\nSun Mar 31 03:00:00.5 BST 2024,96,1000\n",
    "offsets after GMT": HEADER + "2024-03-31 01:59:59 GMT+1,1374,44\n2024-03-31 03:00:00.5 GMT+2,96,1000\n",
    "one unknown zone": HEADER + "2024-02-01 10:00:00 IST,1374,44\n2024-02-01 10:00:01.5 IST,96,1000\n",
    "every digit, with an exponent": HEADER + "1.7000000000e+09,1374,44\n1.7000000015e+09,96,1000\n",
    "a latency called time": "time_ms,created_at,isl,osl\n900,1700000000,1374,44\n30,1700000001.5,96,1000\n",
    "a prompt beside its length": "ts,prompt,input,osl\n0,Hello,1374,44\n1.5,Bye,96,1000\n",
    "a gateway's marks": "ts,isl,osl,Status,cache_hit,endpoint\n0,1374,44,200,,/chat\n1,5,5,429,,\n1,5,5,200,TRUE,\n1,5,5,200,,/v1/embeddings\n1.5,96,1000,ok,None,\n",
    "Mooncake's names in seconds": "\n".join(json.dumps({"timestamp": t, "input_length": p, "output_length": o}) for t, p, o in ROWS),
    "dotted names": "\n".join(json.dumps({"start_time": t, "gen_ai.usage.input_tokens": p, "gen_ai.usage.output_tokens": o, "gen_ai.usage.cache_read.input_tokens": 9}) for t, p, o in ROWS),
    "nested names": "\n".join(json.dumps({"ts": t, "user": {"timestamp": 7}, "response": {"usage": {"prompt_tokens": p, "completion_tokens": o}}}) for t, p, o in ROWS),
    "the unit first": "created_at,tokens_prompt,tokens_completion,cancelled\n0,1374,44,false\n1,5,5,true\n1.5,96,1000,false\n",
    "an agent with a subagent": json.dumps({"requests": [{"t": 0, "in": 1374, "out": 44}, {"t": 1, "type": "subagent", "requests": [{"t": 0.5, "in": 96, "out": 1000}]}]}),
    "cached tokens beside the input": "ts,input_tokens,cache_read_input_tokens,cache_creation_input_tokens,output_tokens\n0,4,,1370,44\n1.5,0,90,6,1000\n",
    "cached tokens within the prompt": "ts,prompt_tokens,cache_read_input_tokens,output_tokens\n0,1374,0,44\n1.5,96,90,1000\n",
    "cached tokens above the prompt": "ts,prompt_tokens,cached_tokens,output_tokens\n0,1374,0,44\n1.5,6,90,1000\n",
    "pages of a gateway": "\n".join(json.dumps({"page": 1, "results": [{"startTime": t, "isl": p, "osl": o, "cache_hit": False}, {"status": "failure"}]}) for t, p, o in ROWS),
}  # fmt: skip


@pytest.mark.parametrize("form", SAME)
def test_every_way_to_save_a_trace_gives_the_same_requests(read, form):
    assert read(SAME[form]) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "0,1,1\n\n1,many,1\n", 'line 4: prompt_tokens "many" is not a whole number'),
        (HEADER + "0,1,1\n1,1\n", "line 3: output_tokens is empty"),
        (HEADER + "0,1,1\n#DIV/0!,1,1\n", 'line 3: time "#DIV/0!" is not a number'),
        (HEADER + "0,1.5,1\n", "line 2.*not a whole number"),
        (HEADER + "0,-1,1\n", "line 2.*negative"),
        (HEADER + "0,1,1\nnan,1,1\n", "line 3.*not a number"),
        (HEADER + "0,99999999999,1\n", "line 2.*limit of 10,000,000"),
        (HEADER + "0,1,374,44\n", "line 2 has 4 cells"),
        (HEADER + "01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1\n", "line 3.*day or the month first"),
        (HEADER + "15:46.7,1,1\n", "line 2.*lost its date and hour"),
        (HEADER + "45246.76,1,1\n", "line 2.*count of days"),
        (HEADER + "2024-02-01 10:00Z,1,1\n2024-02-01 10:00,1,1\n", "line 3.*time zone"),
        ("time;prompt_tokens;output_tokens\n1,500;1;1\n", "line 2.*decimals or thousands"),
        (HEADER + "1.70001E+12,1,1\n1.70002E+12,1,1\n", "line 2.*lost its last digits"),
        (HEADER + "20240201,1,1\n20240202,1,1\n", "line 2.*time of day"),
        (HEADER + "2024-02-01 10:00 IST,1,1\n2024-02-01 10:00 IDT,1,1\n", "another zone"),
        (
            "logged," + HEADER + "".join(f"2024-02-01 10:0{n},{t},1,1\n" for n, t in enumerate((2, 1, 3))),
            '"time".*"logged"',
        ),
        (HEADER.replace("\n", ",text\n") + '0,1,1,"Hi\n1,1,1,b\n', "line 2: a quote is left open"),
        (HEADER.replace("\n", ",text\n") + '0,1,1,"Hi\n1,1,1,b\n2,1,1,"c\n', "line 2: a quote is left open"),
        (HEADER + "2024-11-03 01:59 PDT,1,1\n2024-11-03 01:00 PST,1,1\n", "line 3.*another zone"),
        ("timestamp,input_length,output_length\n0,1,1\n90000.5,1,1\n", "line 3.*timestamp_s or timestamp_ms"),
        ("ts,isl,osl,status\n0,1,1,failed\n", "all are marked as failed"),
        ("time,prompt_tokens,size\n0,1,1\n", "no column with an output length"),
        ("0,1,1\n", "no header"),
        (HEADER, "no requests"),
        (" \n", "empty"),
        ('{"ts": 0, "isl": 1, "osl": 1}\n{"ts": 1, "isl": 1, "os', "line 2"),
        ('{"ts": 0, "isl": 1, "osl": true}\n', "not a whole number"),
        ('{"ts": 0, "isl": 1, "osl": 1, "hash_ids": 3}\n', "hash_ids"),
        ("[" * 100_000, "nests too deeply"),
        (HEADER.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_trace_is_refused_with_the_place_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_the_days_of_a_date_column_count(read):
    assert read("day,time,isl,osl\n2024-02-01,08:00:00,1,1\n2024-02-03,08:00:01,1,1\n")[1][0] == 2 * 86400 + 1


def test_a_date_late_in_the_file_shows_the_order_of_day_and_month_for_all(read):
    rows = read(HEADER + "".join(f"{day}/02/2024 10:00,1,1\n" for day in (11, 11, 12, 13)))
    assert [time / 86400 for time, _, _ in rows] == [0, 0, 1, 2]


def test_prefix_blocks_stay_with_their_rows(tmp_path):
    (tmp_path / "t.csv").write_text("ts,isl,osl,hash_ids,block_tokens\n2,100,1,a1 b2,64\n0,9,1,,\n1,600,1,a1 c3,\n")
    got = read_trace(str(tmp_path / "t.csv"))
    assert list(map(got.blocks, range(3))) == [[], [("a1", 512), ("c3", 88)], [("a1", 64), ("b2", 36)]]


def test_a_trace_past_a_limit_is_refused(read, tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate((trace.MAX_MB << 20) + 1)
    with pytest.raises(InputError, match="limit of 8,192 MB"):
        read_trace(str(tmp_path / "huge"))
    monkeypatch.setattr(trace, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="limit of 2 rows"):
        read(HEADER + "0,1,1\n" * 3)


@given(st.text('01.,;:-/"e \n{[', max_size=30))
def test_any_rows_are_read_or_refused_never_a_crash(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("trace") / "t.csv"
    path.write_text(f"{HEADER}{rows},1,1")
    try:
        assert min(read_trace(str(path)).prompt_tokens) >= 1
    except InputError as error:
        assert str(path) in str(error)
