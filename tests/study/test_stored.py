"""The study.json of a result folder runs again."""

import json
from pathlib import Path

import pytest

from perwatt import api
from perwatt.host.files import write_json
from perwatt.study.file import study_of
from tests.standins.server import scripted

STUDY = {
    "engine": {"simulate": "l4", "model": "llama-3.1-8b", "start_timeout": "3m"},
    "workload": {
        "chat_s": {
            "rate": 2,
            "turns": 2,
            "think_time": "20us",
            "slo": {"ttft_p95": "1s", "tpot_p99": "70ms", "e2e_p95": "none"},
            "fields": {"wait_s": 3},
        }
    },
    "duration": "4s",
    "warmup": 0,
    "tolerance": "130%",
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_stored_study_is_the_study_that_was_given():
    study = study_of(STUDY | {"knobs": {"engine.wait_s": [1, 1.5]}})
    write_json(Path("copy.json"), study)
    assert study_of("copy.json") == study_of(json.loads(Path("copy.json").read_text())) == study


def test_a_bench_runs_again_with_what_it_had_set():
    first = api.bench(STUDY, out="first", settings={"engine.max-num-seqs": 1})
    assert api.bench("first/study.json", out="again") == first
    assert api.bench("first/study.json", settings={"engine.max-num-seqs": "default"}).settings == {}
    released = json.loads(Path("first/study.json").read_text())
    del released["settings"]
    Path("first/study.json").write_text(json.dumps(released))
    assert api.bench("first/study.json", out="as-released") == first


def test_a_header_that_was_left_out_comes_from_the_environment(monkeypatch):
    with scripted(api_key="k3y-0f-ours") as server:
        workload = {"main": {"headers": {"Authorization": "Bearer k3y-0f-ours"}}}
        monkeypatch.setenv("OPENAI_API_KEY", "k3y-0f-ours")
        api.bench({"engine": {"url": server.url}, "workload": workload, "requests": 1, "warmup": 0}, out="first")
        with pytest.raises(api.Error, match="Set AUTHORIZATION "):
            api.bench("first/study.json")
        monkeypatch.setenv("AUTHORIZATION", "Bearer k3y-0f-ours")
        assert api.bench("first/study.json").requests.ok == 1
