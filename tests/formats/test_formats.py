"""What a release stored must open in every later one. Never change the files under `1/`: migrate them in the source.

Their figures are simulated or scripted. Each folder's report.html is left out for its size.
"""

import json
import shutil
from pathlib import Path

import pytest

from perwatt.router.config import load_config
from tests.formats.reading import document, holds_all_of
from tests.standins.server import scripted


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("1"), tmp_path / "1"))


@pytest.mark.parametrize("folder", ["bench", "tune"])
def test_a_result_folder_opens_whole(folder):
    stored = json.loads(Path(folder, "result.json").read_text())
    assert stored["format"] == 1
    assert holds_all_of(document("report", folder, "--html", "page.html"), stored)
    assert "simulated" in Path("page.html").read_text()
    assert document("doctor", folder)["unreadable"] == []


def test_a_study_resumes_without_measuring_again():
    stored, runs = json.loads(Path("tune/result.json").read_text()), sorted(Path("tune/runs").iterdir())
    resumed = document("tune", "study.yaml", "--out", "tune")
    assert (resumed["verdict"], resumed["best"]["settings"]) == ("improved", {"gpu.clock": 1380})
    assert holds_all_of(resumed["best"]["summary"], stored["best"]["summary"])
    assert sorted(Path("tune/runs").iterdir()) == runs


@pytest.mark.parametrize("events_kept", [2, 3, 6])
def test_a_study_that_was_stopped_part_way_goes_on_to_the_same_recipe(events_kept):
    events = sorted(Path("tune/journal").glob("0*.json"))
    kept = {path: path.read_bytes() for path in events[:events_kept]}
    for path in [*events[events_kept:], Path("tune/result.json")]:
        path.unlink()
    shutil.rmtree("tune/recipe")
    resumed = document("tune", "study.yaml", "--out", "tune")
    assert (resumed["verdict"], resumed["best"]["settings"]) == ("improved", {"gpu.clock": 1380})
    assert {path: path.read_bytes() for path in kept} == kept


def test_a_router_file_opens():
    config = load_config(Path("router.yaml"), {})
    assert (config.policy, config.window_s, config.max_in_flight, len(config.rules)) == ("length", 0.003, 64, 1)


def test_a_feed_goes_on_after_its_stored_output():
    stored = Path("results.jsonl").read_text()
    with scripted() as server:
        document("feed", "requests.jsonl", "--url", server.url, "--out", "results.jsonl")
    text = Path("results.jsonl").read_text()
    assert text.startswith(stored)
    assert [json.loads(line)["custom_id"] for line in text.splitlines()] == ["a", "b"]
