import json
import re
from html.parser import HTMLParser

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from perwatt.cli.app import app
from perwatt.host.files import write_file, write_json
from perwatt.records.errors import InputError, PerwattError
from perwatt.records.gpu import Gpu, GpuHistory, GpuSample
from perwatt.records.load import Load, RequestClass
from perwatt.records.run import RequestRecord, Run
from perwatt.records.study import Study, Target
from perwatt.report.charts import undominated
from perwatt.report.html import write_report
from perwatt.report.timelines import timelines
from perwatt.results.read import read_folder
from tests.report import samples


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.words, self.charts = [], [], []
        write_report(folder)
        self.source = (folder / "report.html").read_text()
        self.feed(re.sub(r"(<script>|<style>).*?(</script>|</style>)", r"\1\2", self.source, flags=re.S))
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self.charts += [json.loads(value) for name, value in attrs if name == "data-chart"]

    def handle_data(self, data):
        self.words.append(data)


def run(name="chat", count=10, watts=(100.0, 50.0)):
    """A request each second that waits half a second for its first token; the last waits two."""
    waits = [0.5] * (count - 1) + [2.0]
    requests = [
        RequestRecord(class_name=name, status="ok", scheduled_s=t, sent_s=t, first_token_s=t + w, ended_s=t + w + 1)
        for t, w in enumerate(waits)
    ]
    gpus = [
        GpuHistory(info=Gpu(uuid="u", name="A10", host="h"), samples=[GpuSample(t_s=t, power_w=w) for t in (0, count)])
        for w in watts
    ]
    load = Load(classes={name: RequestClass()})
    return Run(load=load, window_start_s=0, window_end_s=count, requests=requests, gpus=gpus)


def saved(folder, result, workload=None):
    write_json(folder / "result.json", result)
    write_json(folder / "study.json", Study(engine=Target(url="http://h"), workload=workload or {"a": RequestClass()}))
    write_json(folder / "runs/000.json.gz", run())
    return folder


def with_runs(result, name="runs/000.json.gz"):
    return replace(result, baseline=replace(result.baseline, runs=[name]), best=replace(result.best, runs=[name]))


def report(*args):
    return CliRunner().invoke(app, ["report", *map(str, args)], catch_exceptions=False)


def test_a_tunes_page_leads_with_the_verdict_and_has_every_part(tmp_path):
    write_file(tmp_path / "recipe/serve.sh", "vllm serve m --api-key ${VLLM_API_KEY:?}")
    page = Page(saved(tmp_path, with_runs(samples.tune(simulated=True, profile_grade="estimated"))))
    parts = ["Verdict: improved", "simulated (profile grade: estimated)", "Replies", "power-capped"]
    parts += ["What to change", "Before and after", "The frontier", "Alone and together", "Over time"]
    parts += ["Every knob", "${VLLM_API_KEY:?}", "bad-output"]
    places = [page.text.index(part) for part in parts]
    assert places == sorted(places)
    assert len(page.charts) == 6  # two classes by two latencies, an interaction, the timelines


def test_hostile_text_stays_text_and_the_page_refers_to_nothing_outside(tmp_path):
    write_file(tmp_path / "recipe/contract.md", samples.HOSTILE)
    result = samples.tune(samples.HOSTILE, notes=[samples.HOSTILE], reason=samples.HOSTILE)
    result = replace(result, best=replace(result.best, settings={samples.HOSTILE: samples.HOSTILE}))
    page = Page(saved(tmp_path, result))
    assert page.text.count("<img src=x onerror=alert(1)>") >= 6
    assert [tag for tag, _ in page.tags].count("script") == 2
    assert [attrs for _, attrs in page.tags if "src" in attrs or attrs.get("href", "data:,") != "data:,"] == []
    assert "<img" not in json.dumps(page.charts)  # Plotly would read it as markup
    assert "default-src 'none'" in next(attrs["content"] for _, attrs in page.tags if "http-equiv" in attrs)


def test_a_page_takes_in_no_file_from_outside_its_folder(tmp_path):
    folder = saved(tmp_path / "result", with_runs(samples.tune(), "../other.json.gz"))
    write_json(tmp_path / "other.json.gz", run("private"))
    write_file(tmp_path / "notes", "private")
    (folder / "recipe").mkdir()
    (folder / "recipe/serve.sh").symlink_to(tmp_path / "notes")
    page = Page(folder)
    assert "private" not in page.text + json.dumps(page.charts)


def test_a_tune_in_which_nothing_was_measured_still_has_a_page(tmp_path):
    nothing = samples.trial({}, summary=None, status="cut-short")
    result = samples.tune(verdict="inconclusive", gain=None, baseline=nothing, best=nothing, trials=[nothing])
    assert "Verdict: inconclusive" in Page(saved(tmp_path, result)).text


def test_a_benchs_page_shows_what_was_not_measured_as_such(tmp_path):
    page = Page(saved(tmp_path, samples.bench(None, goal="throughput")))
    assert "Throughput: 100 tokens/s" in page.text
    assert "Energy not measured" in page.text


def test_timelines_add_up_the_gpus_and_leave_out_what_was_not_read():
    chart = timelines({"": run()})
    assert set(chart["data"][0]["y"]) == {150.0}
    assert "clock" not in json.dumps(chart["layout"])
    assert "power" not in json.dumps(timelines({"": run(watts=(100.0, None))})["layout"])


def test_thinning_a_long_run_keeps_its_worst_wait():
    waits = timelines({"": run(count=5000)})["data"][-1]["y"]
    assert len(waits) <= 600
    assert max(waits) == 2.0


def test_the_frontier_holds_only_points_that_nothing_beats():
    assert undominated([(3, 1), (1, 5), (2, 6), (2, 3), (4, 1)]) == [(1, 5), (2, 3), (3, 1)]


def test_one_folder_as_json_is_its_result(tmp_path):
    folder = saved(tmp_path, samples.tune())
    assert json.loads(report(folder, "--json").stdout) == json.loads((folder / "result.json").read_text())
    assert "Verdict: improved" in report(folder / "result.json").stdout


def test_a_bench_is_compared_with_a_tunes_recipe(tmp_path):
    a = saved(tmp_path / "a", samples.bench(3.0, simulated=True))
    b = saved(tmp_path / "b", samples.tune(), {"b": RequestClass()})
    document = json.loads(report(a, b, "--json", "--html", tmp_path / "both.html").stdout)
    assert document["change"]["joules_per_output_token"] == -0.5
    assert document["class_changes"]["chat"]["ttft_p95"] == -0.75
    assert document["simulated"] is True
    assert "B against A" in (tmp_path / "both.html").read_text()
    text = report(a, b).stdout
    assert re.search(r"3.00 J +1.50 J +-50%", text)
    assert all(doubt in text for doubt in ("One side is simulated", "workloads differ"))


def test_a_change_from_an_unmeasured_figure_is_null(tmp_path):
    a, b = saved(tmp_path / "a", samples.bench(None)), saved(tmp_path / "b", samples.bench(classes=["other"]))
    document = json.loads(report(a, b, "--json").stdout)
    assert (document["change"]["joules_per_output_token"], document["class_changes"]) == (None, {})


@pytest.mark.parametrize(
    ("files", "status", "words"),
    [
        ({}, 2, "No such folder"),
        ({"study.json": "{}"}, 1, "resumes"),
        ({"first/result.json": "{}"}, 2, "Did you mean one inside it"),
        ({"result.json": '{"accuracy": 1}'}, 2, "not written by"),
        ({"result.json": '{"format": 2}'}, 2, "format 2"),
        ({"result.json": '{"format": 1}'}, 2, "not a whole result"),
        ({"result.json": '{"format": 1, "verd'}, 2, "Can't read"),
        ({"result.json": "[" * 100_000}, 2, "Can't read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfinished_or_foreign_folder_gets_a_clear_message(tmp_path, files, status, words):
    for name, text in files.items():
        write_file(tmp_path / "folder" / name, text)
    with pytest.raises(PerwattError, match=words) as raised:
        read_folder(tmp_path / "folder")
    assert raised.value.exit_status == status


def test_the_page_is_never_written_over_a_result(tmp_path):
    with pytest.raises(InputError, match="ends in"):
        report(saved(tmp_path, samples.bench()), "--html", tmp_path / "result.json")
