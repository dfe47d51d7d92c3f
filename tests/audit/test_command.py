import json
import shlex

import numpy as np
import pytest
from pytest import approx

from perwatt import api
from perwatt.audit import options, twin
from perwatt.report.audit import answer_lines
from tests.audit.steady import H100, HOUR_S, MODEL, engine, pod, saved, times

pytestmark = pytest.mark.slow

DAY = times((0, 24 * HOUR_S), every_s=300)
MANIFEST = f"""apiVersion: apps/v1
kind: Deployment
metadata: {{name: chat}}
spec:
  replicas: 3
  template:
    spec:
      containers:
        - {{name: vllm, image: "vllm/vllm-openai:v0.31.0", args: ["--model={MODEL}", "--served-model-name=helper"]}}
"""


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """With short runs, and without the search for flat latency, which only the command's test pays for."""
    monkeypatch.setattr(twin, "REQUESTS_A_RUN", 200)
    monkeypatch.setattr(options.Forecast, "_flat_latency", lambda self, quantize: {})
    monkeypatch.chdir(tmp_path)
    return lambda series, **flags: api.audit(saved(tmp_path, series), **flags)


def pods(count, *figures, **keywords):
    return [series for number in range(count) for series in pod(f"chat-{number}", DAY, *figures, **keywords)]


def option(result, name):
    return next((each for each in result.models[0].options if each.name == name), None)


def codes(result):
    return {note.code for note in result.note_details}


def test_the_command_gives_gpus_and_money_first_and_a_page_that_keeps_labels_as_text(perwatt, tmp_path):
    reply = saved(tmp_path, pods(3) + pod("x", DAY, model="<script>alert(1)</script>"))
    done = perwatt("audit", "--prometheus", reply, "--price-per-gpu-hour", "2", "--price-per-kwh", "0.1", "--out", "a")
    assert "4 GPUs, 192 in rent and 2.59 in electricity a day, 25.9 kWh" in done.stdout.splitlines()[0], done.stderr
    result = json.loads((tmp_path / "a/result.json").read_text())
    chat, unknown = result["models"]
    assert (result["kind"], chat["replicas"], chat["gpus"], chat["gpu"], unknown["options"]) == (
        "audit",
        3,
        3,
        H100,
        [],
    )
    flat, quantized, reading, fewer, _ = chat["options"]
    assert 0.1 < flat["gain"] < quantized["gain"] and max(flat["latency_change"].values()) < 0.15
    assert reading["latency_change"]["tpot_p95"] > 2 and reading["settings"] == {"pace.tpot": "25ms"}
    assert (fewer["gpus"], fewer["rent_per_day"], result["total"]["options"][-1]["gpus"]) == (2, 96, 3)
    assert "--quantize" in quantized["command"] and "--draft" in flat["command"]
    assert "<script>alert" not in (tmp_path / "a/report.html").read_text()


@pytest.mark.parametrize(("figures", "name"), [({"watts": 500.0}, "power"), ({"tpot_s": 0.02}, "tpot")])
def test_a_simulator_that_is_far_off_gives_no_options_and_the_measured_figures_stay(audit, figures, name):
    result = audit(pods(3, **figures))
    (model,) = result.models
    assert model.simulator_error[name] < -0.3 and not model.options and "not-simulated" in codes(result)
    assert model.kwh_per_day == approx(3 * 24 * figures.get("watts", 270) / 1000)


def test_savings_are_scaled_to_the_measured_power(audit):
    low, high = (option(audit(pods(1, watts=watts)), "reading-speed") for watts in (240.0, 300.0))
    assert (high.gain, high.kwh_per_day) == approx((low.gain, low.kwh_per_day * 300 / 240))


def test_without_gpu_metrics_the_power_is_simulated_and_says_so(audit):
    series = engine({"pod": "a"}, DAY)
    guessed, given = audit(series), audit(series, simulate="h100-sxm:1")
    assert [each.models[0].gpu_source for each in (guessed, given)] == ["guessed", "given"]
    assert guessed.total.kwh_per_day == given.total.kwh_per_day == approx(24 * 0.27, rel=0.15)
    assert "power-simulated" in codes(given) and "(simulated)" in answer_lines(given)[0]


def test_a_served_name_is_found_in_the_deployment_file_or_given_by_hand(audit, tmp_path):
    (tmp_path / "fleet.yaml").write_text(MANIFEST)
    series = pods(3, model="helper")
    assert not audit(series).models[0].options
    assert shlex.split(option(audit(series, files="fleet.yaml"), "fewer-replicas").command)[2:4] == [
        "--from",
        "fleet.yaml:chat/vllm",
    ]
    assert option(audit(series, model="helper=qwen3-8b"), "fewer-replicas").replicas == 2


def test_replicas_follow_the_hours_with_headroom_and_never_fall_below_two(audit):
    busy = (12 * HOUR_S < DAY) & (DAY < 14 * HOUR_S)
    series = pods(8, np.where(busy, 10, 0.5), np.where(busy, 560, 200), tpot_s=0.0078)
    loose, tight = (audit(series, slo=f"ttft_p95=1s,tpot_p95={ms}ms") for ms in (20, 11))
    table = option(loose, "replicas-by-hour").replicas_by_hour
    assert (
        set(table[:11] + table[15:]) == {2} and table[11] == table[12] == option(loose, "fewer-replicas").replicas > 2
    )
    assert max(option(tight, "replicas-by-hour").replicas_by_hour) > max(table)
    assert "bursts-unseen" in codes(loose)


def test_an_autoscaled_fleet_that_ends_at_its_low_is_still_sized_for_its_peak(audit):
    busy = (12 * HOUR_S < DAY) & (DAY < 18 * HOUR_S)
    series = pods(2, np.where(busy, 10, 0.5), np.where(busy, 560, 200), tpot_s=0.0078)
    series += [each for number in range(6) for each in pod(f"more-{number}", DAY[busy], 10, 560, tpot_s=0.0078)]
    result = audit(series, slo="ttft_p95=1s,tpot_p95=20ms")
    assert result.models[0].replicas == 2 < option(result, "fewer-replicas").replicas < 8


def test_a_model_that_generates_no_text_gets_no_options(audit):
    series = [(name, *rest, 0 * values if "generation" in name else values) for name, *rest, values in pods(3)]
    assert not audit(series).models[0].options


def test_idle_draw_comes_first_where_it_is_most_of_the_energy(audit):
    result = audit(pods(3, 0, 115.0))
    assert answer_lines(result)[0].startswith("Idle draw") and result.models[0].idle_share == 1
    assert option(result, "fewer-replicas").gain == approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,rate\n1,2\n", "not a reply"),
        ('{"status": "error", "error": "too many samples"}', "too many samples"),
        (
            '{"status": "success", "data": {"result": [{"metric": {}, "values": [[1, "2"]]}]}}',
            "lost their metrics' names",
        ),
        ('{"status": "success", "data": {"result": [{"metric": {}, "value": [1, "2"]}]}}', "query_range"),
    ],
)
def test_a_file_that_holds_no_raw_series_names_the_cause(tmp_path, text, cause):
    (tmp_path / "reply.json").write_text(text)
    with pytest.raises(api.Error, match=cause):
        api.audit(tmp_path / "reply.json", out=tmp_path / "out")


def test_a_model_that_is_left_out_is_counted_in_the_answer_and_the_note_fits_what_was_given(audit, tmp_path):
    (tmp_path / "fleet.yaml").write_text(MANIFEST)
    result = audit(pods(1, model="other"), files="fleet.yaml")
    assert answer_lines(result)[-1].startswith("No saving is counted for 1 of 1 model")
    assert "no engine of --from serves that name" in result.notes[0] and "other=MODEL" in result.notes[0]


def test_a_release_that_is_too_old_for_a_pace_is_named(audit, tmp_path):
    (tmp_path / "fleet.yaml").write_text(MANIFEST.replace("v0.31.0", "v0.11.0"))
    result = audit(pods(1, model="helper"), files="fleet.yaml")
    assert not result.models[0].options
    assert "0.11.0" in next(note.text for note in result.note_details if note.code == "not-paceable")


def test_an_sglang_fleet_is_proved_on_sglang(audit):
    command = option(audit(pods(1, prefix="sglang:")), "reading-speed").command
    assert f"-- python3 -m sglang.launch_server --model-path={MODEL}" in command


def test_a_file_that_no_trial_can_start_is_proved_by_its_own_command_without_secrets(audit, tmp_path):
    (tmp_path / "kserve.yaml").write_text(
        "{kind: InferenceService, metadata: {name: chat}, spec: {predictor: {model: {modelFormat: {name: huggingface}, "
        f"storageUri: 'hf://{MODEL}', args: [--model_name=helper, --max-num-seqs=64, --api-key, opensesame]}}}}}}}}"
    )
    command = option(audit(pods(1, model="helper"), files="kserve.yaml"), "reading-speed").command
    assert "--from" not in command and "opensesame" not in command
    assert f"-- vllm serve --model {MODEL} --served-model-name=helper --max-num-seqs=64" in command
