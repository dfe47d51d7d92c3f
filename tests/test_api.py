"""`perwatt.api`, as a script or a notebook uses it."""

import asyncio
import copy
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest

from perwatt import api
from tests.standins.server import scripted

SIMULATED = {"engine": {"simulate": "h100-sxm", "model": "qwen3-8b"}, "duration": "3s", "warmup": 0}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def served(url):
    return {"engine": {"url": url}, "workload": {"main": {"output_tokens": 3}}, "requests": 4, "warmup": 0}


def test_a_mapping_a_file_and_the_command_give_one_result(perwatt, capfd):
    Path("study.yaml").write_text(json.dumps(SIMULATED))
    result = api.bench(SIMULATED, out="mapping", settings={"gpu.clock": 1200})
    assert result == api.bench(Path("study.yaml"), settings={"gpu.clock": 1200}) == api.load("mapping")
    assert capfd.readouterr() == ("", "")
    printed = perwatt("bench", "study.yaml", "--set", "gpu.clock=1200", "--json").stdout
    assert msgspec.to_builtins(result) == json.loads(printed)


def test_tune_takes_pythons_own_values_and_leaves_the_mapping_alone(capfd):
    Path("day.csv").write_text("timestamp,prompt_tokens,output_tokens\n0,300,20\n1,400,70\n")
    knobs = {"gpu.clock": range(1200, 1600, 300), "engine.max-num-seqs": [np.int64(64)]}
    study = SIMULATED | {"workload": {"main": {"trace": Path("day.csv")}}, "knobs": knobs}
    before = copy.deepcopy(study)
    result = api.tune(study, out="out")
    assert {trial.settings.get("gpu.clock") for trial in result.trials} == {None, 1200, 1500}
    assert (study, api.load("out"), capfd.readouterr()) == (before, result, ("", ""))


def test_it_works_inside_an_event_loop_and_off_the_main_thread_and_leaves_signals_alone():
    async def cell():
        return api.bench(served(server.url), out="loop")

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    with scripted() as server, ThreadPoolExecutor() as pool:
        results = [asyncio.run(cell()), pool.submit(api.bench, served(server.url), out="thread").result()]
    assert [result.output_tokens for result in results] == [12, 12]
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]


def test_doctor_takes_the_commands_flags(capfd):
    Path("gpu.csv").write_text("power.draw [W], utilization.gpu [%]\n47, 96\n")
    diagnosis = api.doctor("gpu.csv", command="vllm serve M --disable-log-stats")
    assert (diagnosis.gpus[0].power_w, capfd.readouterr()) == (47, ("", ""))
    assert "stats-disabled" in [finding.code for finding in diagnosis.findings]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.bench(SIMULATED | {"durations": "1s"}), 'Did you mean "duration"'),
        (lambda: api.bench(SIMULATED, settings={"gpu.clock": "fast"}), "gpu.clock takes a number"),
        (lambda: api.tune("absent.yaml"), "No such file"),
        (lambda: api.tune({"engine": object()}), "only text, numbers"),
        (lambda: api.tune(None), "is not a study"),
        (lambda: api.load("absent"), "No such folder"),
        (lambda: api.doctor(command="vllm serve M", concurrency=0), "must be a number"),
        (lambda: api.bench({"engine": {"url": "ftp://me:hunter22@host"}}), "ftp://<redacted>@host"),
    ],
)
def test_bad_input_raises_the_one_error(call, message):
    with pytest.raises(api.Error, match=message) as raised:
        call()
    assert raised.value.exit_status == 2


def test_the_page_names_all_that_is_public_and_its_example_runs(capsys):
    page = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)", page, re.M)) == api.__all__
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert capsys.readouterr().out.split()[0] in ("improved", "no-change")


@pytest.mark.parametrize("settings", ["gpu.clock=1200", ["gpu.clock=1200"]])
def test_settings_written_as_the_flag_is_are_refused_with_an_example(settings):
    with pytest.raises(api.Error, match="must map each knob to its value"):
        api.bench(SIMULATED, settings=settings)


def test_a_sweep_takes_one_rate_without_a_list():
    assert [point.rate_per_s for point in api.sweep(SIMULATED, rates=2).points] == [2]


def test_the_error_says_why_no_file_could_be_used():
    with pytest.raises(api.Error, match=r"absent\.log: No such file"):
        api.doctor("absent.log")


def test_one_failed_row_of_a_recording_is_counted_in_the_singular(capfd):
    Path("t.csv").write_text("timestamp,prompt_tokens,output_tokens,status\n0,9,2,ok\n1,9,0,404\n2,9,2,ok\n")
    api.bench(SIMULATED | {"workload": {"main": {"trace": "t.csv"}}}, progress=True)
    assert "1 row is left out" in " ".join(capfd.readouterr().err.split())
