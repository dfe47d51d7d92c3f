import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from perwatt import api
from perwatt.cli.app import app
from perwatt.host.secrets import without_secrets
from perwatt.measure.check.target import settings_to_apply
from perwatt.records.check_result import CheckResult
from perwatt.records.study import Study, Target
from perwatt.report.check import markdown
from perwatt.results.read import read_folder
from tests.standins import server as standin

STUDY = {"engine": {"simulate": "h100-sxm", "model": "qwen3-8b"}, "workload": {"main": {"rate": 4}}, "duration": "10s"}


def check(*words, command=()):
    return CliRunner().invoke(app, ["check", *map(str, words), "--", *command], catch_exceptions=False)


def document(*words, **how):
    done = check(*words, "--json", **how)
    return done.exit_code, json.loads(done.stdout)


@pytest.fixture
def stored(tmp_path):
    api.bench(STUDY, settings={"gpu.clock": 1400}, out=tmp_path / "stored")
    return tmp_path / "stored"


@pytest.mark.parametrize("raw_runs", [True, False])
def test_an_unchanged_target_is_the_same_under_the_stored_settings(stored, raw_runs):
    if not raw_runs:
        shutil.rmtree(stored / "runs")
    status, found = document(stored)
    assert (status, found["kind"], found["verdict"], found["settings"]) == (0, "check", "same", {"gpu.clock": 1400})
    energy = found["figures"][0]
    assert energy["now"] == pytest.approx(energy["stored"]) == api.load(stored).energy.joules_per_output_token
    assert energy["low"] < 0 < energy["high"]


def test_a_slower_gpu_is_worse_and_the_hardware_is_named(stored):
    status, found = document(stored, "--simulate", "a100")
    assert (status, found["verdict"]) == (3, "worse")
    assert "The hardware differs" in found["notes"][0] and "A100" in found["notes"][0]
    assert check(stored, "--simulate", "a100", "--tolerance", "900%").exit_code == 0
    shown = check(stored, "--simulate", "a100", "--markdown").stdout
    assert shown.startswith("### perwatt check: worse") and "| TPOT p95 of main |" in shown and "simulated" in shown


def test_real_gpus_get_a_simulated_clock_only_when_asked(stored):
    with pytest.raises(api.Error, match="--gpu-control"):
        check(stored, command=("vllm", "serve", "m"))


def test_a_released_tune_is_checked_on_the_requests_of_its_proof(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "formats/1/tune", tmp_path / "tune")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    _, found = document(folder, "--tolerance", "100%")
    assert (found["verdict"], found["settings"]) == ("same", {"gpu.clock": 1380})
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def test_a_day_is_checked_at_its_usual_level_and_its_peak(tmp_path):
    result = api.tune(STUDY | {"peak_rate": 12, "knobs": {"gpu.clock": [1700]}}, out=tmp_path / "day")
    status, found = document(tmp_path / "day")
    assert (status, found["verdict"], found["settings"]) == (0, "same", result.best.settings)
    assert {figure["level"] for figure in found["figures"]} == {"usual", "peak"}


def test_broken_text_fails_the_check_however_fast_it_comes(tmp_path, monkeypatch):
    with standin.scripted(token_s=0.002) as server:
        workload = {"main": {"concurrency": 4, "output_tokens": 30}}
        api.bench({"engine": {"url": server.url}, "workload": workload, "requests": 8, "warmup": 0}, out=tmp_path / "o")
        monkeypatch.setattr(standin, "text_of", lambda first, last: "!" * (last - first))
        status, found = document(tmp_path / "o", "--tolerance", "100000%")
    assert (status, found["verdict"]) == (3, "worse")
    assert "bad-output" in [finding["code"] for finding in found["findings"]]


def test_a_models_text_stays_text_in_markdown():
    notes = ["[a](http://x.example) @team <img> | `b`\n# c"]
    result = CheckResult(simulated=False, verdict="same", tolerance=0.1, rounds=2, settings={}, figures=[], notes=notes)
    shown = markdown(result).rstrip().partition("\n- ")[2]
    assert "team" in shown
    assert not any(mark in shown for mark in ("[a]", "http://", "@team", "<img>", " | ", "\n", " `b"))


def test_a_folder_that_is_named_after_its_engine_is_no_command(stored, perwatt):
    assert perwatt("check", stored.rename(stored.with_name("vllm"))).returncode == 0


def test_the_stored_server_is_the_same_one_when_its_login_is_given_again(stored):
    def study_at(url):
        return Study(engine=Target(url=url), workload={}, gpu_control=True)

    given = study_at("http://me:a-long-password@127.0.0.1:8000")
    saved = replace(read_folder(stored), study=without_secrets(given))
    assert saved.study != given
    assert settings_to_apply(saved, given) == {"gpu.clock": 1400}
    assert settings_to_apply(saved, study_at("http://127.0.0.1:8001")) == {}


def test_a_sweep_of_traffic_without_a_rate_stores_none_that_was_made_up(tmp_path):
    lengths = {"prompt": 250, "generation": 25}
    scrape = tmp_path / "one.prom"
    scrape.write_text(
        "".join(
            f"vllm:request_{side}_tokens_count 1\nvllm:request_{side}_tokens_sum {n}\n" for side, n in lengths.items()
        )
    )
    api.sweep(STUDY | {"workload": {"main": {"traffic_of": [scrape]}}}, rates=[2], out=tmp_path / "swept")
    assert read_folder(tmp_path / "swept").study.workload["main"].rate == "auto"
    assert document(tmp_path / "swept")[1]["verdict"] == "same"
