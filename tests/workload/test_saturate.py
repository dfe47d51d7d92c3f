import pytest

from perwatt.records.load import Load, RequestClass
from perwatt.records.rig_facts import RigFacts
from perwatt.workload.saturate import saturating


@pytest.mark.parametrize(
    ("flags", "knobs", "streams"),
    [
        ({"max-num-seqs": "4"}, {"engine.max-num-seqs": [1, 8]}, 10),
        ({}, {"engine.max-num-seqs": [64]}, 320),
        ({"max-num-seqs": "8", "data-parallel-size": "2"}, {"layout.replicas": [2]}, 40),
    ],
)
def test_an_open_loop_becomes_a_quarter_more_streams_than_the_widest_setting_runs(flags, knobs, streams):
    load, note = saturating(Load(classes={"main": RequestClass(rate=4)}), RigFacts(engine="vllm", flags=flags), knobs)
    assert load.classes["main"] == RequestClass(concurrency=streams)
    assert f"{streams} streams" in note.text


def test_a_concurrency_that_the_user_gave_stays():
    load = Load(classes={"main": RequestClass(concurrency=3)})
    assert saturating(load, RigFacts(engine="vllm"), {}) == (load, None)
