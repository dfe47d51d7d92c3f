import re

import pytest

from perwatt import api
from tests.doctor.pastes import ask_about, codes, dmon, finding, log, metrics, problems

LIGHT = [(running, 0, 1, 180 * running) for running in (2, 4, 3, 5, 2, 3)]
RESTING = dmon([(0, 240, 50, busy, 18, 1980) for busy in (22, 25, 29, 24)])


def bench(folder, pace=None, **load):
    kind = {"prompt_tokens": 512, "output_tokens": 128} | load
    study = {"engine": {"simulate": "h100-sxm", "model": "qwen3-8b"}, "workload": {"chat": kind}, "duration": "40s"}
    return api.bench(study, out=folder, settings={"pace.tpot": pace} if pace else {})


@pytest.mark.parametrize("rate", [1, 4, 12])
def test_the_estimate_is_near_what_pacing_then_saves(tmp_path, rate):
    plain, paced = bench(tmp_path / "a", rate=rate), bench(tmp_path / "b", "25ms", rate=rate)
    text = finding(plain, "could-pace").evidence
    saved = 1 - paced.energy.mean_power_w / plain.energy.mean_power_w
    assert int(re.search(r"estimated (\d+)% of the GPUs' \d+ W", text)[1]) / 100 == pytest.approx(saved, abs=0.1)
    assert float(re.search(r"stream for ([\d.]+) s instead", text)[1]) == pytest.approx(128 * 0.025, rel=0.15)
    assert "25 ms" in finding(paced, "paced").evidence and not {"underfed", "could-pace"} & set(codes(paced))
    assert "paced" in codes(api.doctor(tmp_path / "b"))


@pytest.mark.parametrize("load", [{"concurrency": 2}, {"rate": 60}], ids=["closed loop", "near capacity"])
def test_pacing_is_not_offered_where_it_saves_nothing(tmp_path, load):
    assert "could-pace" not in codes(bench(tmp_path / "a", **load))


def test_a_log_of_light_traffic_gets_an_estimate_and_its_cost(tmp_path):
    text = finding(ask_about(tmp_path, log(*LIGHT)), "could-pace").evidence
    assert "% of the GPUs' power above idle" in text and "times as long" in text


@pytest.mark.parametrize(
    "rows",
    [[(8, 0, 1, 1400)] * 6, [(n, 0, 1, 15 * n) for n, *_ in LIGHT], [(n, 0, 8 * n, rate) for n, _, _, rate in LIGHT]],
    ids=["fixed streams", "already slow", "the cache would fill"],
)
def test_a_log_that_pacing_does_not_suit(tmp_path, rows):
    assert "could-pace" not in codes(ask_about(tmp_path, log(*rows)))


@pytest.mark.parametrize(
    "sign",
    [
        'perwatt_pace_seconds{fixed="false",unstreamed="false"} 0.025\n',
        "INFO 03-02 09:00:00 [perwatt_pace.py:1] perwatt pace: on, 25 ms a token for streamed requests\n",
        "vllm serve a/b --scheduler-cls perwatt_pace.scheduler\n",
    ],
    ids=["gauge", "log", "command"],
)
def test_a_paced_server_is_not_underfed(tmp_path, sign):
    diagnosis = ask_about(tmp_path, metrics((13, 0, 0.01)) + sign, RESTING)
    assert finding(diagnosis, "paced").confidence == "certain" and "underfed" not in codes(diagnosis)


def test_resting_with_no_sign_may_be_a_pace_unless_the_command_or_the_log_denies_it(tmp_path):
    assert finding(ask_about(tmp_path, metrics((13, 0, 0.01)), RESTING), "paced").confidence == "possible"
    refused = "vllm serve a/b --scheduler-cls perwatt_pace.scheduler\nperwatt pace: off, serving at full speed: no\n"
    for denial in ("vllm serve a/b\n", refused):
        assert problems(ask_about(tmp_path, metrics((13, 0, 0.01)) + denial, RESTING)) == ["underfed"]


@pytest.mark.parametrize(("tokens", "code"), [(128, "could-pace"), (5, "idle-draw")])
def test_a_finding_quotes_the_power_that_the_result_shows(tmp_path, tokens, code):
    workload = {"chat": {"rate": 1, "output_tokens": tokens}}
    study = {"engine": {"simulate": "h100-sxm", "model": "qwen3-8b"}, "workload": workload, "duration": "5s"}
    result = api.bench(study, out=tmp_path)
    quoted = re.search(r"(?:GPUs'|against) (\d+) W", finding(result, code).evidence)[1]
    assert int(quoted) == pytest.approx(result.energy.mean_power_w, abs=1)


def pacing_metrics(paused_s, stepping_s, **off_s):
    lines = ['seconds{engine="0"} 0.025', f'paused_seconds_total{{engine="0"}} {paused_s}']
    lines += [f'stepping_seconds_total{{engine="0"}} {stepping_s}']
    lines += [f'off_seconds_total{{engine="0",reason="{r.replace("_", "-")}"}} {s}' for r, s in off_s.items()]
    return metrics((13, 0, 0.01)) + "".join(f"perwatt_pace_{line}\n" for line in lines)


def test_a_client_that_keeps_the_server_at_full_speed_is_a_problem_with_its_share(tmp_path):
    off = finding(ask_about(tmp_path, pacing_metrics(10, 10, unpaced_request=75, prefill=5)), "pace-off")
    assert off.severity == "problem" and "--fixed" in off.advice
    assert re.findall(r"\d+%", off.evidence) == ["80%", "75%", "5%"]


def test_short_spells_at_full_speed_are_only_mentioned(tmp_path):
    diagnosis = ask_about(tmp_path, pacing_metrics(70, 20, kv_cache=10))
    assert "pace-off" not in codes(diagnosis) and "kv-cache 10%" in finding(diagnosis, "paced").evidence


@pytest.mark.parametrize(
    "sign",
    [
        'perwatt_pace_enabled{engine="0",reason="connector"} 0\n',
        "PERWATT_PACE_MS=25 vllm serve a/b --kv-offloading-size 8\n",
        "perwatt pace 25ms -- vllm serve a/b -pp 2\n",
    ],
)
def test_a_pace_that_cannot_work_is_a_problem(tmp_path, sign):
    assert "pace-off" in problems(ask_about(tmp_path, metrics((13, 0, 0.01)) + sign))


def test_pacing_is_not_offered_to_a_server_that_cannot_be_paced(tmp_path):
    assert "could-pace" not in codes(ask_about(tmp_path, log(*LIGHT), "vllm serve a/b --kv-offloading-size 8\n"))
