"""Paces on the local rig. The stand-in engine takes the flags, but never rests."""

import shlex

import pytest

from perwatt import api
from perwatt.knobs.parse import checked_knob
from perwatt.pace import file
from perwatt.records.engine import EngineSample
from perwatt.records.errors import InputError
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.choose import open_rig
from tests.standins.engine import starts
from tests.standins.server import scripted

SHORT = {"concurrency": 1, "prompt_tokens": 20, "output_tokens": 4}
WORKLOAD = {"chat": RequestClass(**SHORT, fields={"vllm_xargs": {"mine": 1}}), "agent": RequestClass(**SHORT)}
LOAD = Study(engine=Target(), workload=WORKLOAD, requests=8, warmup_s=0).load


def rig_for(folder, command="", url=None):
    study = Study(engine=Target(command=tuple(shlex.split(command)), url=url), workload=WORKLOAD, requests=8)
    return open_rig(study, folder, tuning=True, say=print)


def paces_started(standins):
    return [start["env"].get("PERWATT_PACE_MS") for start in starts(standins)]


def sent(run):
    return {name: kind.fields.get("vllm_xargs") for name, kind in run.load.classes.items()}


def test_a_search_changes_the_pace_with_no_restart(tmp_path, standins):
    with rig_for(tmp_path, "vllm serve M") as rig:
        rig.apply({}, live_pace=True)
        assert sent(rig.run(LOAD)) == {"chat": {"mine": 1}, "agent": None}
        rig.apply({"pace.tpot": "25ms", "client.agent.pace": "0ms"}, live_pace=True)
        assert sent(rig.run(LOAD)) == {"chat": {"mine": 1, "perwatt_pace_ms": 25}, "agent": {"perwatt_pace_ms": 0}}
    assert paces_started(standins) == ["0"]
    assert (tmp_path / "logs" / file.NAME).read_text() == file.source()


def test_a_proof_gets_the_users_own_server_and_the_deployed_one(tmp_path, standins):
    with rig_for(tmp_path, "vllm serve M") as rig:
        rig.apply({})
        assert rig.run(LOAD).notes == []
        rig.apply({"pace.tpot": "1000ms"})
        run = rig.run(LOAD)
    assert paces_started(standins) == [None, "1000"]
    assert sent(run) == {"chat": {"mine": 1}, "agent": None}
    assert run.notes[0].code == "pace-idle"


@pytest.mark.parametrize("knob", ["pace.tpot", "client.chat.pace"])
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("llama-server -m M", "this is llama.cpp"),
        ("sglang serve --model-path M --tp-size 2", "tensor parallelism"),
        ("vllm serve M --scheduler-cls my.Own", "my.Own"),
    ],
)
def test_an_engine_that_cannot_pace_refuses_the_knob(tmp_path, standins, knob, command, cause):
    with rig_for(tmp_path, command) as rig, pytest.raises(InputError, match=cause):
        assert "pace.*" not in rig.facts.permitted
        rig.check(knob, ["25ms"])


def test_a_running_server_that_does_not_pace_refuses_the_knob(tmp_path):
    with scripted() as server, rig_for(tmp_path, url=server.url) as rig, pytest.raises(InputError, match="not pace"):
        rig.check("client.chat.pace", ["25ms"])


def test_a_running_servers_pace_can_be_swept_and_not_tuned(tmp_path, monkeypatch):
    monkeypatch.setattr("perwatt.rigs.pacing.scrape", lambda *_: {"0": EngineSample(t_s=0, pace_s=0)})
    with scripted() as server:
        study = {"engine": {"url": server.url}, "workload": {"chat": SHORT}, "requests": 4, "warmup": 0, "gpus": "none"}
        swept = api.sweep(study, rates=[20], settings={"pace.tpot": "25ms"}, out=tmp_path / "swept")
        assert swept.points[0].summary.requests.ok
        with pytest.raises(InputError, match="is in the server's command"):
            api.tune(study | {"knobs": {"pace.tpot": ["25ms"]}}, out=tmp_path / "tuned")


def test_a_pace_has_one_spelling_and_a_bound():
    assert checked_knob("pace.tpot", ["25 ms", "0.025s", 0, "1s"], [], "--knob")[1] == ["25ms", "0ms", "1000ms"]
    with pytest.raises(InputError, match="to 1s"):
        checked_knob("client.chat.pace", ["2s"], ["chat"], "--knob")


def test_a_search_asks_sglang_for_a_pace_in_its_own_field(tmp_path, standins):
    with rig_for(tmp_path, "sglang serve --model-path M") as rig:
        rig.apply({"pace.tpot": "25ms"}, live_pace=True)
        assert rig.run(LOAD).load.classes["agent"].fields == {"custom_params": {"perwatt_pace_ms": 25}}


def test_an_unstreamed_class_is_sent_and_measured_as_one(tmp_path):
    with scripted() as server:
        chat = SHORT | {"stream": False, "concurrency": 1}
        study = {"engine": {"url": server.url}, "workload": {"chat": chat}, "requests": 4, "warmup": 0, "gpus": "none"}
        result = api.bench(study, out=tmp_path)
        body = server.requests[-1].body
    assert body["stream"] is False and "stream_options" not in body
    assert (result.requests.ok, result.output_tokens) == (4, 4 * SHORT["output_tokens"])
    assert (result.ttft_s.p50, result.tpot_s.p50) == (result.e2e_s.p50, None)
