"""What release c236fc2 stored must open in every later one. Never change the files under `1-c236fc2/`.

That release wrote them in one project folder, whose path was then replaced by /srv/llm. So each test here also shows
that a project can be moved. The figures are simulated, and each report.html is left out for its size.
"""

import json
import shutil
from pathlib import Path

import pytest

from perwatt import api
from perwatt.records.errors import InputError
from perwatt.study.file import read_study
from perwatt.workload.trace import read_trace
from tests.formats.reading import document, holds_all_of

FROM_FILE = (
    "--from compose.yaml --simulate h100-sxm --goal throughput --concurrency 6 --prompt-tokens 200 --output-tokens 40 "
    "--requests 12 --warmup 0 --tolerance 100% --knob engine.max-num-seqs=8"
)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("1-c236fc2"), tmp_path / "project"))


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("[0-9]*")}


@pytest.mark.parametrize(("folder", "kind"), [("sweep", "sweep"), ("from-file", "tune"), ("day", "tune")])
def test_a_result_folder_opens_whole(folder, kind):
    opened = document("report", folder, "--html", "page.html")
    assert holds_all_of(opened, json.loads(Path(folder, "result.json").read_text()))
    assert opened["kind"] == kind
    assert [note["text"] for note in opened["note_details"]] == opened["notes"]
    assert document("doctor", folder)["unreadable"] == []


def test_old_notes_get_their_codes_and_importance():
    notes = {note.code: note.importance for note in api.load("day").note_details}
    assert notes == dict.fromkeys(["default-goal", "trace-levels", "profile-basis", "output-unchecked"], "detail")


def test_an_interrupted_study_goes_on_and_keeps_what_it_had_measured():
    before = files_in("unfinished/journal") | files_in("unfinished/runs")
    resumed = document("tune", "unfinished.yaml", "--out", "unfinished")
    assert (resumed["verdict"], list(resumed["best"]["settings"])) == ("improved", ["gpu.clock"])
    assert before.items() < (files_in("unfinished/journal") | files_in("unfinished/runs")).items()


@pytest.mark.parametrize(("folder", "words"), [("from-file", FROM_FILE), ("day", "day.yaml")])
def test_a_finished_study_resumes_without_measuring_again(folder, words):
    stored, runs = json.loads(Path(folder, "result.json").read_text()), files_in(f"{folder}/runs")
    resumed = document("tune", *words.split(), "--out", folder)
    assert (resumed["verdict"], resumed["best"]["settings"]) == ("improved", stored["best"]["settings"])
    assert resumed["gain"]["estimate"] == pytest.approx(stored["gain"]["estimate"])
    assert files_in(f"{folder}/runs") == runs
    assert not list(Path(folder, "recipe").glob("*.edited"))


def test_check_finds_the_deployment_file_that_moved_with_the_result():
    checked = document("check", "from-file")
    assert (checked["verdict"], checked["settings"]) == ("same", {"engine.max-num-seqs": 8})


def test_a_stored_study_finds_the_trace_that_moved_with_it():
    assert read_study(Path("day/study.json")).workload["chat"].trace == str(Path("day.csv").resolve())


def test_a_file_of_the_same_name_and_other_contents_is_not_taken_for_the_one_that_moved():
    for name, old, new in [("compose.yaml", "seqs 2", "seqs 3"), ("day.csv", ",45", ",46")]:
        Path(name).write_text(Path(name).read_text().replace(old, new))
    assert read_study(Path("from-file/study.json")).engine.file == "/srv/llm/compose.yaml"
    assert read_study(Path("day/study.json")).workload["chat"].trace == "/srv/llm/day.csv"
    with pytest.raises(InputError, match=r"workload\.chat\.trace"):
        api.tune("day.yaml", out="day")


def test_a_recording_replays_as_a_trace():
    trace = read_trace("recording.csv")
    assert (list(trace.prompt_tokens), list(trace.output_tokens)) == ([7, 263, *[50] * 6], [1, 1, *[20] * 6])
