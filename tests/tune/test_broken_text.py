"""A setting that is faster because it breaks the text never wins."""

import json

import pytest

from tests.standins import server
from tests.tune.scripted_rig import ScriptedRig, study_of, tune

BANGS = "!" * 64


def tuned(tmp_path, knobs, **when_set):
    rig = ScriptedRig(lambda settings: {"energy": 0.15} | when_set if settings else {})
    return tune(study_of(knobs), rig, tmp_path)


@pytest.mark.parametrize(
    ("knob", "value", "fault"),
    [
        ("engine.kv-cache-dtype", "fp8", {"later_text": BANGS}),
        ("engine.enable-prefix-caching", True, {"later_text": BANGS}),
        ("engine.enforce-eager", True, {"text": BANGS}),
        ("layout.tensor-parallel", 2, {"text": BANGS}),
        ("engine.pp", 2, {"text": BANGS}),
        ("engine.max-num-seqs", 8, {"garbage": BANGS}),
        ("client.main.concurrency", 16, {"garbage": BANGS}),
    ],
)
def test_broken_text_loses_and_the_verdict_says_why_while_sound_text_wins(tmp_path, monkeypatch, knob, value, fault):
    monkeypatch.setattr("perwatt.tune.space.invalid", lambda settings, facts: None)  # The rig has one GPU.
    broken, sound = tuned(tmp_path / "broken", {knob: [value]}, **fault), tuned(tmp_path / "sound", {knob: [value]})
    assert (broken.verdict, broken.trials[1].status) == ("no-change", "bad-output")
    assert "rejected for bad output" in broken.reason and "never improved" not in broken.reason
    assert "!!!!" in broken.trials[1].reason
    assert (sound.verdict, sound.best.settings) == ("improved", {knob: value})


def test_a_sound_setting_wins_beside_a_faster_broken_one(tmp_path):
    figures = {8: {"energy": 0.1, "garbage": BANGS}, 16: {"energy": 0.24}}
    rig = ScriptedRig(lambda settings: figures.get(settings.get("engine.max-num-seqs"), {}))
    result = tune(study_of({"engine.max-num-seqs": [8, 16]}), rig, tmp_path)
    assert (result.verdict, result.best.settings) == ("improved", {"engine.max-num-seqs": 16})


def test_bench_and_a_comparison_say_that_a_server_writes_garbage(perwatt, tmp_path):
    frames = [{"choices": [{"delta": {"content": "!"}}]}] * 30 + [{"choices": [{"delta": {}, "finish_reason": "stop"}]}]
    stream = "".join(f"data: {json.dumps(frame)}\n\n" for frame in frames).encode()

    def garbage(seen):
        return server.Fault(status=200, body=stream) if seen.path in server.GENERATING else None

    def bad_output(done):
        return [
            (f["severity"], f["evidence"]) for f in json.loads(done.stdout)["findings"] if f["code"] == "bad-output"
        ]

    found = {}
    for name, script in (("a", None), ("b", garbage)):
        with server.scripted(script=script) as running:
            load = ["--requests", 4, "--warmup", 0, "--prompt-tokens", 20, "--output-tokens", 30]
            found[name] = bad_output(perwatt("bench", "--url", running.url, *load, "--out", name, "--json"))
    evidence = f'4 of 4 replies were garbage from their start, such as "{"!" * 30}".'
    assert found == {"a": [], "b": [("problem", evidence)]}
    assert bad_output(perwatt("report", "a", "b", "--json")) == [("problem", f"In B: {evidence}")]
    assert "bad-output" in perwatt("report", "b", "a").stdout
