import itertools
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from perwatt import api
from perwatt.cli.app import app
from perwatt.engines.address import free_port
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


def test_inconclusive_fails_unless_it_is_allowed(tmp_path):
    api.bench(STUDY | {"duration": "1s"}, out=tmp_path / "short")
    assert check(tmp_path / "short").exit_code == 4
    allowed = check(tmp_path / "short", "--allow-inconclusive")
    assert allowed.exit_code == 0 and "--duration" in allowed.stdout


@pytest.mark.parametrize(
    ("fault", "load"),
    [
        (standin.Fault(status=500), {"requests": 30}),
        (standin.Fault(stall_after=0), {"duration": "3s"}),
    ],
    ids=["failed", "hung"],
)
def test_one_lost_request_in_many_is_worse(fault, load, tmp_path):
    with standin.scripted() as server:
        workload = {"main": {"concurrency": 2, "output_tokens": 3}}
        server.options.ttft_s = 0.02
        api.bench({"engine": {"url": server.url}, "workload": workload, "warmup": 0, **load}, out=tmp_path / "o")
        asked = itertools.count(1)
        server.options.script = lambda seen: fault if seen.path in standin.GENERATING and next(asked) == 12 else None
        result = api.check(tmp_path / "o", tolerance="100000%")
    assert result.verdict == "worse" and result.reason.startswith("1 of ")


def test_an_slo_that_is_missed_now_is_worse_inside_the_tolerance(tmp_path):
    tpot_s = api.bench(STUDY, out=tmp_path / "plain").tpot_s.p95
    workload = {"main": {"rate": 4, "slo": {"tpot_p95": f"{1.01 * tpot_s:.6f}s"}}}
    api.bench(STUDY | {"workload": workload}, out=tmp_path / "o")
    assert api.check(tmp_path / "o").verdict == "same"
    done = check(tmp_path / "o", "--simulate", "h100-pcie", "--tolerance", "900%")
    assert done.exit_code == 3 and "past the SLO" in " ".join(done.stdout.split())


def test_a_deployment_file_is_checked_as_it_is_written(tmp_path):
    def write(name, slots):
        command = f"--model Qwen/Qwen3-8B --max-num-seqs {slots}"
        service = {"image": "vllm/vllm-openai:v0.30.0", "command": command}
        (tmp_path / name).write_text(json.dumps({"services": {"chat": service}}))
        return str(tmp_path / name)

    study = {"engine": {"from": write("a.yaml", 4), "simulate": "h200"}, "workload": {"main": {"concurrency": 12}}}
    api.bench(study | {"duration": "10s"}, settings={"engine.max-num-seqs": 16}, out=tmp_path / "o")
    same = api.check(tmp_path / "o")
    assert same.verdict == "same" and "--max-num-seqs 16 replaced the command's own 4" in same.notes[0]
    assert api.check(tmp_path / "o", from_=write("b.yaml", 16), simulate="h200").notes == []
    undone = api.check(tmp_path / "o", from_=write("b.yaml", 4), simulate="h200")
    assert undone.verdict == "worse" and "without engine.max-num-seqs=16" in undone.notes[0]
    write("a.yaml", 3)
    assert api.check(tmp_path / "o").verdict == "worse"


@pytest.mark.parametrize("command", [api.bench, partial(api.sweep, rates=[2])], ids=["bench", "sweep"])
def test_a_trace_that_has_changed_is_refused(command, tmp_path):
    def write(name, tokens):
        rows = [f"{n * 0.37:.2f},200,{tokens}" for n in range(40)]
        (tmp_path / name).write_text("\n".join(["timestamp,prompt_tokens,output_tokens", *rows]))
        return tmp_path / name

    command(STUDY | {"workload": {"main": {"trace": write("t.csv", 60)}}}, out=tmp_path / "o")
    write("t.csv", 6)
    with pytest.raises(api.Error, match="has changed") as refused:
        api.check(tmp_path / "o")
    assert refused.value.exit_status == 2
    assert api.check(tmp_path / "o", trace=write("original.csv", 60)).verdict == "same"


def test_a_stored_command_is_shown_first_and_the_log_of_its_failure_is_kept(tmp_path, perwatt):
    api.bench(STUDY, out=tmp_path / "o")
    study = json.loads((tmp_path / "o/study.json").read_text())
    engine = {"command": ["false", "--port", str(free_port())], "kind": "vllm"}
    (tmp_path / "o/study.json").write_text(json.dumps(study | {"engine": engine, "gpus": ["none"]}))
    done = perwatt("check", "o", env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 1 and done.stderr.startswith("Starting the stored command: false --port")
    assert Path(done.stderr.rpartition("Full log: ")[2].strip()).is_file()


def test_a_real_start_for_a_simulated_result_is_announced(stored, tmp_path, perwatt):
    command = ["--kind", "vllm", "--gpus", "none", "--no-gpu-control", "--", "false", "--port", str(free_port())]
    done = perwatt("check", str(stored), *command, env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 1 and done.stderr.startswith("The stored result is simulated, but this starts a real")


def test_a_keyword_that_would_change_the_load_is_refused(stored):
    with pytest.raises(api.Error, match='no keyword "rate"'):
        api.check(stored, rate=9)
